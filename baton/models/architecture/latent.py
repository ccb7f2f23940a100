"""Attention over a latent that all heads share."""

from dataclasses import dataclass, field

from baton.models.architecture.layers import NO_WINDOW, Kept, KvScale, Linear, Norm
from baton.models.rope import Rope


@dataclass(frozen=True)
class LatentAttention:
    """All heads' keys and values are linear in one latent, beside a rotated key that they share. Only those are kept.

    Runners never expand them. They move each query into the latent's space, and each head's output out of it.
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
