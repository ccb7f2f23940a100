"""Every private name of torch's that Baton uses. A test says so when a release of torch drops one."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist


def empty_pinned_cache() -> None:
    torch._C._host_emptyCache()


def gloo_group(
    store: Any,
    rank: int,
    degree: int,
    meeting_timeout: timedelta,
    host: str = "127.0.0.1",
    timeout: timedelta = dist.default_pg_timeout,
) -> Any:
    """The public constructor would listen on the host name's address, and not on the one that it is given."""
    kind: Any = dist.ProcessGroupGloo
    options = kind._Options()
    options._devices = [kind.create_device(hostname=host)]
    options._timeout = meeting_timeout
    group = kind(store, rank, degree, options)
    group._set_default_timeout(timeout)
    return group


def gather_into(group: Any, parts: torch.Tensor, part: torch.Tensor) -> None:
    """The public function takes only groups from torch's global state."""
    group._allgather_base(parts.view(-1), part.view(-1)).wait()


def forward_pre_hooks(module: torch.nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())
