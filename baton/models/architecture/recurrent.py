"""The mixers that keep a state of a fixed size, however long the sequence is."""

from dataclasses import dataclass
from typing import ClassVar

from baton.models.architecture.layers import Kept, Linear, Norm, Vector


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet. Queries, keys and values pass a short convolution and SiLU. Keys are scaled to length 1, and
    queries to key_dim ** -0.5. Then, for each token and value head:

    state *= exp(-exp(log_rate) * softplus(decay + decay_bias))
    state += key x sigmoid(beta) * (value - key . state)
    output = norm(query . state) * silu(gate)
    """

    TAPS: ClassVar = 4  # a shorter convolution is padded
    STRIP: ClassVar = 32  # runners pad a head to a multiple of this
    UNIT_EPS: ClassVar = 1e-6  # under the root, where a query or key is scaled to length 1

    query: Linear
    key: Linear
    value: Linear
    gate: Linear
    beta: Linear
    decay: Linear
    convolution: Vector
    log_rates: Vector
    decay_bias: Vector
    norm: Norm
    out: Linear
    key_dim: int

    @property
    def kept(self) -> Kept:
        """For each key head, the convolution's last inputs, then the matrices as [strips of values, keys, STRIP]."""
        keys, values = self.padded_sizes
        floats = (self.TAPS - 1) * (2 * keys + self.sharing * values) + self.sharing * keys * values
        return Kept(1, self.num_heads, (floats,), is_state=True)

    @property
    def num_heads(self) -> int:
        """Of keys."""
        return self.key.features // self.key_dim

    @property
    def sharing(self) -> int:
        """Value heads of one key head."""
        return self.beta.features // self.num_heads

    @property
    def value_dim(self) -> int:
        return self.norm.gains.size

    @property
    def padded_sizes(self) -> tuple[int, int]:
        """Of a key and of a value."""
        return self.key_dim + -self.key_dim % self.STRIP, self.value_dim + -self.value_dim % self.STRIP
