"""What every part of a model is made of: vectors, norms and matrices, and what a part keeps of a sequence."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from baton.models.formats.encodings import Encoding

NO_WINDOW = 2**30  # more positions than there can be


@dataclass(frozen=True)
class Vector:
    name: str
    size: int
    inner_shape: tuple[int, ...] = ()  # of each of its entries, if they are not numbers


@dataclass(frozen=True)
class KvScale(Vector):
    """An FP8 cache keeps a layer's keys, or its values, divided by this, so that they fit the range of FP8.

    `size` is the number of KV heads. A checkpoint has one scale for each of them, or one for all.
    """


@dataclass(frozen=True)
class Norm:
    """An RMS norm over each run of `gains.size` values. It multiplies by (gain + offset) * scale."""

    gains: Vector
    eps: float
    offset: float = 0.0
    scale: float = 1.0


@dataclass(frozen=True)
class Linear:
    """A matrix [features, depth]. A fused module holds several, and this one's rows start at `first`."""

    module: str
    features: int
    depth: int
    bias: bool = False
    first: int = 0
    fused_features: int | None = None
    encoding: Encoding = Encoding()

    @property
    def stored_shape(self) -> tuple[int, int]:
        return self.fused_features or self.features, self.depth


class Kept(NamedTuple):
    """What a layer keeps of a sequence. Ranks divide it by heads."""

    reach: int  # how many tokens back the next token needs
    num_heads: int
    shape: tuple[int, ...]  # of a head: (parts, size) for each token, or (floats,) for the whole sequence
    is_state: bool = False
    stride: int = 1  # the tokens of a group. There is one entry for each group, and no block splits a group
    is_unpooled: bool = False  # it has an entry for each token all the same, until the token's group is pooled

    @property
    def tokens_per_slot(self) -> int:
        return 1 if self.is_unpooled else self.stride


class Keeper(Protocol):
    """A part that is one layer of a cache. That is a mixer, a tap, or a part inside a mixer, such as its indexer."""

    @property
    def kept(self) -> Kept: ...

    @property
    def num_heads(self) -> int:
        """Return how many heads of queries read what it keeps."""
