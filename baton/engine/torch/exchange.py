"""How the ranks' addends of a sliced sum reach every rank. `baton/models/tensors/slices.py` defines those sums.

An all-reduce may add in an order that depends on the size of its input. So the collectives only move float32 addends,
and the kernels add them by the tree.
"""

import torch
from torch import Tensor

from baton.engine.torch.group import Alone, RankGroup
from baton.engine.torch.kernels.interface import Kernels, Parts

GATHERED_BYTES = 2**18  # up to here, one collective is taken to be quicker than two that move less


class Exchange:
    """Owns the buffer of one branch's collective. A layer with a shared expert has two sums in it.

    The kernels write this rank's addends of each sum into `rooms`, as [addends, rows, size]. A worker with one rank has
    no `num_addends` and needs no buffer, so each of its rooms is None.
    """

    def __init__(
        self, group: RankGroup | Alone, num_addends: int | None, inputs: Tensor, size: int, num_sums: int = 1
    ) -> None:
        self._group = group
        self._num_rows = len(inputs)
        self._buffer: Tensor | None = None  # [rows, addends, sums, size], with as many rows for each rank
        self.rooms: list[Tensor | None] = [None] * num_sums
        if num_addends:
            padded_rows = self._num_rows + -self._num_rows % group.degree
            self._buffer = inputs.new_empty(padded_rows, num_addends, num_sums, size, dtype=torch.float32)
            self.rooms = list(self._buffer[: self._num_rows].permute(2, 1, 0, 3))

    def of_all_ranks(self, kernels: Kernels, own: Parts) -> Parts:
        """Return parts whose sum is that of all slices. `own` has what the kernels have left in the rooms.

        Of a small buffer, every rank gets all addends. Of a large one, each rank adds up some of the rows, and only
        their sums are gathered. The bits are the same.
        """
        if self._buffer is None:
            return own
        group = self._group
        buffer = self._buffer
        per_row = buffer.shape[1] * buffer.shape[2]
        if buffer.nbytes <= GATHERED_BYTES or group.degree * per_row <= per_row + 1:  # scattering would move no less
            return _as_parts(group.gather(buffer[: self._num_rows]), own.shared_gates)
        gates = own.shared_gates
        if gates is not None:
            gates = torch.nn.functional.pad(gates, (0, 0, 0, len(buffer) - len(gates))).chunk(group.degree)[group.rank]
        scattered = group.scatter(buffer.unflatten(0, (group.degree, -1)))
        sums = group.gather(kernels.add_up(_as_parts(scattered, gates)))
        return Parts(sums.flatten(0, 1)[None, : self._num_rows])


def _as_parts(received: Tensor, shared_gates: Tensor | None) -> Parts:
    """Turn [ranks, rows, addends, sums, size] into parts. That takes a copy only if a rank has several addends."""
    values, *shared = received.permute(3, 0, 2, 1, 4).flatten(1, 2)
    return Parts(values, shared=shared[0] if shared else None, shared_gates=shared_gates)
