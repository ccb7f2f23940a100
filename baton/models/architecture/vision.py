"""A vision tower, which turns pixels into the embeddings of tokens.

An image is first cut into one or more *tiles*, and the tower reads each tile alone. It cuts a tile into square
*patches*, which attend to each other in both directions. A projector then makes one token of each square *group* of
patches. SmolVLM has tiles of 512 by 512 pixels, patches of 16 by 16 pixels and groups of 4 by 4 patches, so a tile
becomes 8 by 8 tokens.
"""

import math
from dataclasses import dataclass
from typing import Literal

from baton.models.architecture.layers import Linear, Norm, Vector

Gelu = Literal["tanh", "erf"]  # the approximation by tanh, or the exact function


@dataclass(frozen=True)
class LayerNorm:
    """(values - mean) / sqrt(variance + eps) * gains + bias"""

    gains: Vector
    bias: Vector
    eps: float


@dataclass(frozen=True)
class BareNorm:
    """An RMS norm of `size` values that has no gains."""

    size: int
    eps: float


TowerNorm = LayerNorm | Norm | BareNorm


@dataclass(frozen=True)
class PlainMatrix:
    """A matrix that is stored otherwise than as [features, depth], such as a convolution's. It is never quantized."""

    weights: Vector
    bias: Vector | None = None
    transposed: bool = False  # it is stored as [depth, features]

    @property
    def features(self) -> int:
        return math.prod(self.weights.inner_shape) if self.transposed else self.weights.size

    @property
    def depth(self) -> int:
        return self.weights.size if self.transposed else math.prod(self.weights.inner_shape)


@dataclass(frozen=True)
class PixelScale:
    """A byte of a channel becomes (byte * factor - mean) / std. These come from the model's image processor."""

    factor: float = 1 / 255
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)


@dataclass(frozen=True)
class PatchEmbedding:
    """The matrix reads a patch as [channels, frames, side, side], or as [side, side, channels] if `channels_last`."""

    matrix: PlainMatrix
    side: int  # in pixels
    num_frames: int = 1  # a tower that also reads video sees an image as this many equal frames
    channels_last: bool = False
    centers: bool = False  # a scaled pixel then becomes 2 * (value - 0.5)


@dataclass(frozen=True)
class GridPositions:
    """An embedding for each place in a square grid, as [side * side, size]. It is stretched over other grids."""

    table: Vector


@dataclass(frozen=True)
class AxisPositions:
    """A patch gets the sum of an embedding of its column and one of its row, from [(columns, rows), places, size]."""

    table: Vector


@dataclass(frozen=True)
class GridRope:
    """Rotary positions on two axes. A quarter of a head's size is the number of frequencies, which both axes use.

    Usually dimension i of a head turns with dimension i + half. The first quarter turns by the patch's row, and the
    second by its column. If it `splits_head`, each half of a head is a rope of its own: the first for the column, and
    the second for the row.
    """

    theta: float
    splits_head: bool = False


@dataclass(frozen=True)
class TowerAttention:
    """Every patch of a tile attends to all of that tile's patches. Nothing is kept afterwards."""

    query: Linear
    key: Linear
    value: Linear
    out: Linear
    head_dim: int
    scale: float  # of the scores
    rope: GridRope | None = None
    # Each of these three norms one head, before the rotation.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: BareNorm | None = None

    @property
    def num_heads(self) -> int:
        return self.query.features // self.head_dim


@dataclass(frozen=True)
class TowerMlp:
    """down(gelu(up(inputs))), or with a gate down(gelu(gate(inputs)) * up(inputs))"""

    up: Linear
    down: Linear
    gelu: Gelu
    gate: Linear | None = None


@dataclass(frozen=True)
class TowerBranch:
    """hidden += after(body(before(hidden)))"""

    before: TowerNorm
    body: TowerAttention | TowerMlp
    after: Norm | None = None


@dataclass(frozen=True)
class Standardizing:
    """(values - bias) * gains"""

    bias: Vector
    gains: Vector


@dataclass(frozen=True, kw_only=True)
class Projector:
    """Makes a token's embedding from a group of patches. Its fields stand in the order in which they apply."""

    patch_norm: LayerNorm | None = None
    averages: bool = False  # it takes the mean of a group's patches. Otherwise it lays them side by side, row by row
    scale: float = 1.0
    standardizing: Standardizing | None = None
    group_norm: TowerNorm | None = None
    body: Linear | PlainMatrix | TowerMlp


@dataclass(frozen=True)
class DeepFeature:
    """What an inner layer of the tower adds to an image's tokens, inside the language model."""

    after_tower_branch: int
    projector: Projector
    after_model_branch: int  # it is added to the residual stream once this branch of the language model has been


@dataclass(frozen=True, kw_only=True)
class Tower:
    """Its result for a tile is [tokens, levels, the language model's size], with the tokens row by row.

    Level 0 takes the place of the tokens' embeddings, and is not multiplied by the model's `embedding_scale`. Each of
    the `deep_features` is one more level.
    """

    token_id: int  # a prompt has this id in each place that a tile's token takes
    pixel_scale: PixelScale = PixelScale()
    patches: PatchEmbedding
    positions: GridPositions | AxisPositions
    branches: tuple[TowerBranch, ...]
    group_side: int  # in patches
    projector: Projector
    deep_features: tuple[DeepFeature, ...] = ()
    name_starts: tuple[str, ...] = ()  # of all tensors in its modules, the projectors' too

    @property
    def hidden_size(self) -> int:
        return self.patches.matrix.features

    @property
    def token_side(self) -> int:
        """Return the side, in pixels, of the square that becomes one token."""
        return self.patches.side * self.group_side

    @property
    def num_levels(self) -> int:
        return 1 + len(self.deep_features)
