"""The one collective that a model needs.

An all-reduce may add in an order that depends on the size of its input, so ranks gather and add in rank order.
"""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from baton.engine.torch import private

_MEETING = timedelta(seconds=60)  # all ranks have loaded their weights by then


class RankGroup:
    """It has no place in torch's global state, so a process can hold several, and end one and start another."""

    def __init__(self, store_path: str, rank: int, devices: tuple[str, ...]) -> None:
        backends: Any = dist
        store = backends.FileStore(store_path, len(devices))
        self._degree = len(devices)
        store.set_timeout(_MEETING)
        if uses_nccl(devices):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # ranks are always on one machine
            self._backend = backends.ProcessGroupNCCL(store, rank, self._degree, backends.ProcessGroupNCCL.Options())
        else:
            self._backend = private.gloo_group(store, rank, self._degree, _MEETING)

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """Every rank's `part`, as [ranks, ...]."""
        parts = part.new_empty((self._degree, *part.shape))
        private.gather_into(self._backend, parts, part)
        return parts

    def abort(self) -> None:
        """Stop waiting for the other ranks. Any thread may call it."""
        self._backend.abort()


def uses_nccl(devices: tuple[str, ...]) -> bool:
    """NCCL wants a GPU for each rank."""
    return devices[0] != "cpu" and len(set(devices)) == len(devices)
