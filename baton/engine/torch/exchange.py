"""How the ranks' addends of a sliced sum meet. `baton/models/tensors/slices.py` defines those sums.

An all-reduce may add in an order that depends on the size of its input. So the collectives only move float32 addends,
and the kernels add them by the tree.

In a small step, every rank gathers all addends, and keeps the whole residual stream. That takes one collective for each
branch. In a large step, each rank gets the addends of only some rows, and keeps their stream. It norms those rows, and
the ranks gather the next branch's inputs. That takes two collectives, which move less. The bits are the same.
"""

import torch
from torch import Tensor

from baton.engine.torch.group import Alone, RankGroup
from baton.engine.torch.kernels.interface import Parts

GATHERED_BYTES = 2**18  # of a small step's residual stream. Up to here, a second collective is taken to cost more


class RowShare:
    """The rows of one step whose sums this rank finishes. Of 10 rows in a large step, each of 4 ranks has 3."""

    def __init__(self, group: RankGroup | Alone, num_rows: int, hidden_size: int) -> None:
        self.group = group
        self.num_rows = num_rows
        self.is_divided = group.degree > 1 and 4 * num_rows * hidden_size > GATHERED_BYTES
        self.num_own = -(-num_rows // group.degree) if self.is_divided else num_rows

    def own(self, whole: Tensor) -> Tensor:
        """Return this rank's rows of [rows, size], with zeros for any past the last."""
        if not self.is_divided:
            return whole
        some = whole[self.group.rank * self.num_own :][: self.num_own]
        return torch.cat([some, some.new_zeros(self.num_own - len(some), some.shape[1])])

    def whole(self, own: Tensor) -> Tensor:
        """Return all rows, given this rank's. All ranks call it together."""
        return self.group.gather(own).flatten(0, 1)[: self.num_rows] if self.is_divided else own


class Exchange:
    """Owns the buffer of one branch's addends. A layer with a shared expert has two sums in it.

    The kernels write this rank's addends of each sum into `rooms`, as [addends, rows, size]. A worker with one rank has
    no `num_addends` and needs no buffer, so each of its rooms is None.

    All ranks must fill their `rooms` and then call `of_all_ranks`, at the same point of a step. If one rank leaves out
    an exchange, the others wait for it.
    """

    def __init__(self, rows: RowShare, num_addends: int | None, like: Tensor, size: int, num_sums: int = 1) -> None:
        self._rows = rows
        self._buffer: Tensor | None = None  # [rows, addends, sums, size]
        self.rooms: list[Tensor | None] = [None] * num_sums
        if num_addends:
            padded_rows = rows.num_own * rows.group.degree if rows.is_divided else rows.num_rows
            self._buffer = like.new_empty(padded_rows, num_addends, num_sums, size, dtype=torch.float32)
            self.rooms = list(self._buffer[: rows.num_rows].permute(2, 1, 0, 3))

    def of_all_ranks(self, own: Parts) -> Parts:
        """Return all ranks' addends of this rank's rows. All ranks must call it together.

        `own` has what the kernels have left in the rooms.
        """
        if self._buffer is None:
            return own
        group = self._rows.group
        if self._rows.is_divided:
            received = group.scatter(self._buffer.unflatten(0, (group.degree, -1)))
        else:
            received = group.gather(self._buffer)
        # From [ranks, rows, addends, sums, size]. It takes a copy only if a rank has several addends.
        values, *shared = received.permute(3, 0, 2, 1, 4).flatten(1, 2)
        gates = None if own.shared_gates is None else self._rows.own(own.shared_gates)
        return Parts(values, shared=shared[0] if shared else None, shared_gates=gates)
