"""Attention over the keys and values of each head."""

from dataclasses import dataclass, field

from baton.models.architecture.layers import NO_WINDOW, Kept, KvScale, Linear, Norm, Vector
from baton.models.rope import Rope


@dataclass(frozen=True)
class Attention:
    query: Linear  # if `gated`, each head's rows are followed by as many of gates
    key: Linear
    value: Linear  # it may be `key` again. Its heads may be narrower than `head_dim`, and are kept padded to that
    out: Linear
    head_dim: int
    rope: Rope
    scale: float  # of the scores
    window: int = NO_WINDOW  # how many positions a token sees, its own too
    query_norm: Norm | None = None  # before the rotation: of each head, or of all heads together
    key_norm: Norm | None = None
    sinks: Vector | None = None  # each head's score for a position that has no value
    gated: bool = False  # the output is multiplied by the sigmoid of the gates
    norms_values: bool = False  # each head of values is normed too, with the keys' eps and without gains
    value_scale: float = 1.0  # values are multiplied by this before they are kept
    sees_whole_tile: bool = False  # a token of an image also sees the later tokens of its tile, however far they are
    # The keys' scale comes first. The weights' fingerprint covers both, so the model's name leaves them out.
    kv_scales: tuple[KvScale, KvScale] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        query_eps, key_eps = (norm and norm.eps for norm in (self.query_norm, self.key_norm))
        assert query_eps == key_eps, "the runners norm both queries and keys or neither, with one eps"
        has_head_norms = self.key_norm and self.key_norm.gains.size == self.value_dim == self.head_dim
        assert has_head_norms or not self.norms_values, "the runners norm values as they norm each head of keys"

    @property
    def kept(self) -> Kept:
        return Kept(self.window - 1, self.num_kv_heads, (2, self.head_dim))

    @property
    def num_heads(self) -> int:
        return self.out.depth // self.value_dim

    @property
    def value_dim(self) -> int:
        return self.value.features // self.num_kv_heads

    @property
    def num_kv_heads(self) -> int:
        return self.key.features // self.head_dim
