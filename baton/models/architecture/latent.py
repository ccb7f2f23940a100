"""Attention over a latent that all heads share."""

from dataclasses import dataclass, field

from baton.models.architecture.layers import NO_WINDOW, Kept, KvScale, Linear, Norm, Vector
from baton.models.rope import Rope


@dataclass(frozen=True)
class Indexer:
    """Scores every token that a token could attend to, with one small key for each:

    score = sum over the heads of weight * relu(query . key)

    Only the order of the scores counts, so the positive factors of the published formula are left out.
    """

    query: Linear  # from the normed outputs of the attention's `query_down`
    key: Linear
    key_norm: Norm  # a layer norm: a key loses its mean before it, and gains `key_bias` after it
    key_bias: Vector
    head_weights: Linear
    rope: Rope

    @property
    def kept(self) -> Kept:
        return Kept(NO_WINDOW - 1, 1, (1, self.size))

    @property
    def size(self) -> int:
        return self.key.features

    @property
    def num_heads(self) -> int:
        return self.head_weights.features


@dataclass(frozen=True)
class LatentAttention:
    """All heads' keys and values are linear in one latent, beside a rotated key that they share. Only those are kept.

    Runners never expand them. They move each query into the latent's space, and each head's output out of it.

    With `top_k`, a token attends only to so many tokens: those that the indexer scores highest, and of equal ones the
    earlier. A layer without an indexer takes the choice of the last layer that has one.
    """

    query: Linear  # each head's plain rows, then its rotated ones
    latent: Linear  # the latent's rows, then the rotated key's
    latent_norm: Norm
    expand: Linear  # from the latent to each head's plain key, then its value
    out: Linear
    num_heads: int
    rope: Rope
    scale: float
    query_down: Linear | None = None  # with its norm, it comes before `query`
    query_norm: Norm | None = None
    # As in `Attention`. The keys' scale holds for all that is kept, as it does in vLLM.
    kv_scales: tuple[KvScale, KvScale] | None = field(default=None, repr=False)
    top_k: int | None = None
    indexer: Indexer | None = None

    @property
    def shares_choice(self) -> bool:
        """Tell whether it attends to the tokens that an earlier layer has chosen."""
        return self.top_k is not None and self.indexer is None

    @property
    def kept(self) -> Kept:
        return Kept(NO_WINDOW - 1, 1, (1, self.latent.features))

    @property
    def latent_dim(self) -> int:
        return self.expand.depth

    @property
    def rotated_dim(self) -> int:
        return self.latent.features - self.latent_dim

    @property
    def plain_dim(self) -> int:
        return self.query.features // self.num_heads - self.rotated_dim
