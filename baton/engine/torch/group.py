"""The collectives that a model needs.

An all-reduce may add in an order that depends on the size of its input. So ranks only move values, and a sum is
always taken in float32, in rank order, and rounded once.
"""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from baton.engine.torch import private
from baton.engine.torch.kernels.interface import in_order

_MEETING = timedelta(seconds=60)  # all ranks have loaded their weights by then
_GATHERED_BYTES = 2**18  # up to here, one collective is quicker than two that move less


class Alone:
    """The group of a worker with one rank."""

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        return part[None]

    addends = gather

    def broadcast(self, rows: torch.Tensor) -> torch.Tensor:
        return rows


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

    def broadcast(self, rows: torch.Tensor) -> torch.Tensor:
        """Overwrite `rows` with those of rank 0, and return them."""
        self._backend.broadcast([rows]).wait()
        return rows

    def addends(self, part: torch.Tensor) -> torch.Tensor:
        """[addends, ...] whose sum is that of every rank's `part`.

        Of a large part, each rank adds up one slice, and only the sums are gathered. The bits are the same.
        """
        if self._degree == 2 or part.nbytes <= _GATHERED_BYTES or part.numel() % self._degree:
            return self.gather(part)
        slices = part.new_empty(self._degree, part.numel() // self._degree)
        self._backend.alltoall_base(slices, part.view_as(slices), [], []).wait()
        return self.gather(in_order(slices)).view(1, *part.shape)

    def abort(self) -> None:
        """Stop waiting for the other ranks. Any thread may call it."""
        self._backend.abort()


def uses_nccl(devices: tuple[str, ...]) -> bool:
    """NCCL wants a GPU for each rank."""
    return devices[0] != "cpu" and len(set(devices)) == len(devices)
