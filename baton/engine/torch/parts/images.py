"""What images change in a step of the torch-level model: its first residual stream, and its rotary angles.

All of it is plain torch that only moves values, so the kernels are those of a model without images.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.share import Share
from baton.models.rope import Rope


class StepImages(NamedTuple):
    """The tokens of images among a step's rows."""

    rows: Tensor  # [image tokens] of int64
    embeddings: Tensor  # [image tokens, the stage's levels, size] of float32
    levels: list[int]  # the stage's

    def placed_in(self, stream: Tensor, level: int) -> Tensor:
        """Overwrite the images' rows of a float32 [rows, size] with one level, and return it."""
        return stream.index_copy_(0, self.rows, self.embeddings[:, self.levels.index(level)])


class RowAngles(NamedTuple):
    """The angles of a step's rows under the ropes that have axes. A kernel takes a row's number for its position."""

    by_rope: dict[Rope, Tensor]  # [rows, (cos, sin), frequencies]
    rows: Tensor  # [rows] of int32: 0, 1, 2 and so on


class AxisRopes:
    """Holds the tables of the ropes that have axes, and gathers each step's angles once for all layers."""

    def __init__(self, ropes: set[Rope], share: Share) -> None:
        device = share.like.device
        self._tables = {rope: (share.angles(rope), torch.tensor(rope.axes, device=device)) for rope in ropes}

    def angles_of(self, batch: Batch) -> RowAngles | None:
        """Return None for a batch without offsets, whose rows turn by their own positions."""
        if not len(batch.rope_offsets):
            return None
        positions = (batch.positions[:, None] + batch.rope_offsets).long()  # [rows, axes]
        by_rope = {
            rope: table.gather(0, positions.index_select(1, axes)[:, None].expand(-1, 2, -1))
            for rope, (table, axes) in self._tables.items()
        }
        return RowAngles(by_rope, torch.arange(len(positions), dtype=torch.int32, device=positions.device))
