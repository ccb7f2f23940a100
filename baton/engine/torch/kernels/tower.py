"""What a vision tower asks of its kernels. `cuda/tower` has them, and the tests have their plain twins.

Each kernel has one shape of launch for a tower, whatever the number of rows. So nothing is compiled after the first
tile, and neither the tuner nor the decoder's work can change a bit.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from baton.engine.torch.kernels.interface import Weight
from baton.models.architecture import Gelu


class RowNorm(NamedTuple):
    """An RMS norm, or a layer norm if it has a bias. Its vectors are float32."""

    eps: float
    gains: Tensor | None = None
    bias: Tensor | None = None


class Pooling(NamedTuple):
    """(the mean of a group of rows * scale - bias) * gains. It has both of those float32 vectors, or neither."""

    group_size: int
    scale: float = 1.0
    bias: Tensor | None = None
    gains: Tensor | None = None


class TowerKernels(Protocol):
    def tower_matmul(self, inputs: Tensor, weight: Weight, out: Tensor, addend: Tensor | None = None) -> Tensor:
        """Fill `out` as the decoder's `matmul` does, and return it. The float32 `addend` may be `out` itself."""

    def norm_rows(self, rows: Tensor, norm: RowNorm, dtype: torch.dtype) -> Tensor:
        """Return the norm of each of the float32 rows, in `dtype`."""

    def apply_gelu(self, ups: Tensor, kind: Gelu, gates: Tensor | None = None) -> None:
        """Replace `ups` with gelu(ups), or with gelu(gates) * ups."""

    def norm_and_turn(self, heads: Tensor, norm: RowNorm | None, angles: Tensor | None) -> None:
        """Give each head of [rows, heads, head_dim] an RMS norm, and then rotate it, in place. Rows may lie apart.

        Dimension i turns with dimension i + half, by the row's float32 `angles`: [rows, (cos, sin), half].
        """

    def attend_both_ways(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """Let every query attend to every key, and return a new tensor in the shape of the queries.

        All three are [rows, heads, head_dim], with the same distance between their rows. The queries may be fewer.
        """

    def pool_rows(self, rows: Tensor, pooling: Pooling) -> Tensor:
        """Make one row of each `pooling.group_size` consecutive rows. Both are float32."""
