"""Attention over a short window of tokens, and over one entry for each earlier group of tokens."""

from dataclasses import dataclass

from baton.models.architecture.layers import NO_WINDOW, Kept, Linear, Norm, Vector
from baton.models.rope import Rope


@dataclass(frozen=True)
class Unpooled:
    """Each token's values and gates, which are kept until the last entry that needs them has been made.

    If groups overlap, a token has two values and two gates. The first counts in the next group, and the second in its
    own.
    """

    value: Linear
    gate: Linear
    stride: int  # the tokens of a group
    overlaps: bool

    @property
    def kept(self) -> Kept:
        """A block holds whole groups. So the block of the next token has all that it needs, apart from an overlap."""
        reach = self.stride if self.overlaps else 0
        return Kept(reach, 1, (1, 2 * self.value.features), stride=self.stride, is_unpooled=True)

    @property
    def num_heads(self) -> int:
        return 1

    @property
    def num_parts(self) -> int:
        """Count a token's values and its gates. Each has the size of an entry."""
        return 4 if self.overlaps else 2

    @property
    def size(self) -> int:
        return 2 * self.value.features // self.num_parts


@dataclass(frozen=True)
class Compressor:
    """Pools each complete group of tokens into one entry. For each dimension:

    entry = norm(sum of value * softmax(gate + position_bias) over the group's tokens)

    An entry is then rotated as the first token of its own group is.
    """

    unpooled: Unpooled
    position_bias: Vector  # for each place in a group, and each of the gate's features
    norm: Norm

    @property
    def kept(self) -> Kept:
        return Kept(NO_WINDOW - 1, 1, (1, self.size), stride=self.unpooled.stride)

    @property
    def num_heads(self) -> int:
        return 1

    @property
    def size(self) -> int:
        """Return the size of an entry."""
        return self.unpooled.size


@dataclass(frozen=True)
class EntryIndexer:
    """Chooses the `top_k` entries that a token attends to. Of equal scores, the earlier entry wins.

    score = sum over the heads of weight * relu(query . key)
    """

    keys: Compressor
    query: Linear  # from the normed outputs of the attention's `query_down`
    head_weights: Linear
    top_k: int

    @property
    def num_heads(self) -> int:
        return self.head_weights.features


@dataclass(frozen=True)
class CompressedAttention:
    """One softmax covers a sink, the last `window` tokens, and the entries of complete groups.

    All heads share one vector for a token or an entry, which is both its key and its value. The rope turns the last
    dimensions of a head, in pairs of neighbours. So the output is turned back by the query's position.

    Each group of heads then has its own rows of `out_down`, which read only that group.
    """

    query_down: Linear
    query_norm: Norm
    query: Linear  # each head is then normed without gains, by the eps of `query_norm`
    key: Linear
    key_norm: Norm
    sinks: Vector
    out_down: Linear
    out: Linear
    rope: Rope
    window: int  # how many tokens a token sees, its own too
    compressor: Compressor | None = None
    indexer: EntryIndexer | None = None  # without it, a token attends to all entries

    @property
    def kept(self) -> Kept:
        return Kept(self.window - 1, 1, (1, self.head_dim))

    @property
    def head_dim(self) -> int:
        return self.key.features

    @property
    def scale(self) -> float:
        return float(self.head_dim**-0.5)

    @property
    def num_heads(self) -> int:
        """Count the groups of heads, because ranks divide those and never split one."""
        return self.query.features // self.out_down.depth

    @property
    def sharing(self) -> int:
        """Count the query heads of one group."""
        return self.out_down.depth // self.head_dim

    @property
    def top_k(self) -> int | None:
        return self.indexer.top_k if self.indexer else None
