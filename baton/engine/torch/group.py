"""The collectives that a model needs. They only move values, and never add them."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from baton.engine.torch import private

_MEETING = timedelta(seconds=60)  # all ranks have loaded their weights by then


class Alone:
    """The group of a worker with one rank."""

    rank = 0
    degree = 1

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        return part[None]

    def scatter(self, parts: torch.Tensor) -> torch.Tensor:
        return parts

    def broadcast(self, rows: torch.Tensor) -> torch.Tensor:
        return rows


class RankGroup:
    """It has no place in torch's global state, so a process can hold several, and end one and start another."""

    def __init__(self, store_path: str, rank: int, devices: tuple[str, ...]) -> None:
        backends: Any = dist
        store = backends.FileStore(store_path, len(devices))
        self.rank = rank
        self.degree = len(devices)
        store.set_timeout(_MEETING)
        if uses_nccl(devices):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # ranks are always on one machine
            self._backend = backends.ProcessGroupNCCL(store, rank, self.degree, backends.ProcessGroupNCCL.Options())
        else:
            self._backend = private.gloo_group(store, rank, self.degree, _MEETING)

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """Every rank's `part`, as [ranks, ...]."""
        parts = part.new_empty((self.degree, *part.shape))
        private.gather_into(self._backend, parts, part)
        return parts

    def broadcast(self, rows: torch.Tensor) -> torch.Tensor:
        """Overwrite `rows` with those of rank 0, and return them."""
        self._backend.broadcast([rows]).wait()
        return rows

    def scatter(self, parts: torch.Tensor) -> torch.Tensor:
        """Send each rank its one of `parts` [ranks, ...]. Return what each has sent to this one, in the same shape."""
        received = torch.empty_like(parts)
        self._backend.alltoall_base(received, parts, [], []).wait()
        return received

    def abort(self) -> None:
        """Stop waiting for the other ranks. Any thread may call it."""
        self._backend.abort()


def uses_nccl(devices: tuple[str, ...]) -> bool:
    """NCCL wants a GPU for each rank."""
    return devices[0] != "cpu" and len(set(devices)) == len(devices)
