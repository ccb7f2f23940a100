"""The mixers that keep a state of a fixed size, however long the sequence is.

Each value head has a matrix as its state. A token decays it, and adds the outer product of a key and an update. Runners
compute that in chunks of `CHUNK` tokens, which lie at fixed positions. Let S be the matrix before a chunk, G[t] the
product of the chunk's decays up to token t, and D[t, s] the product of those after token s. Then:

    output[t] = G[t] query[t] S + sum over s <= t of D[t, s] (query[t] . key[s]) update[s]
    next S    = G[last] S + sum over s of D[last, s] key[s] x update[s]

    Mamba2:    update[t] = step[t] value[t]
    DeltaNet:  update[t] = beta[t] (value[t] - G[t] key[t] S - sum over s < t of D[t, s] (key[t] . key[s]) update[s])

A sequence keeps S, and the tokens of its unfinished chunk. So a token's output is one row of these formulas, with the
same bits whether it comes alone or in a prompt. A prompt's rows are matmuls, and decoding writes S only once a chunk.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from baton.models.architecture.layers import Kept, Linear, Norm, Vector

_MOST_RANKS = 8  # no machine of today has more GPUs


class StateLayout(NamedTuple):
    """Where each part of one head's state starts, in floats. It begins with the convolution's last inputs.

    The first three parts belong to the unfinished chunk. Each runner keeps them in the form that its kernels read.
    """

    keys: int  # CHUNK keys
    values: int  # CHUNK values of each value head
    controls: int  # 2 * CHUNK numbers of each value head
    matrices: int  # [strips of values, padded key, STRIP]
    size: int


@dataclass(frozen=True, kw_only=True)
class Recurrent(ABC):
    """Queries, keys and values pass a short convolution and SiLU. Several value heads share a query and a key.

    A value head's step is softplus(decay + decay_bias), and its matrix decays by exp(-exp(log_rate) * step).
    """

    CHUNK: ClassVar = 16  # a tensor core's tile, and a CPU's vector. It divides every block, so a snapshot ends a chunk
    TAPS: ClassVar = 4  # a shorter convolution is padded
    STRIP: ClassVar = 32  # runners pad a head to a multiple of this

    query: Linear
    key: Linear
    value: Linear
    gate: Linear
    decay: Linear
    convolution: Vector
    log_rates: Vector
    decay_bias: Vector
    norm: Norm
    out: Linear
    key_dim: int

    @property
    @abstractmethod
    def num_heads(self) -> int:
        """Count what ranks divide. Each of these heads has one query and key, and `sharing` value heads."""

    @property
    @abstractmethod
    def convolved(self) -> tuple[Linear, ...]:
        """The matrices whose features are the convolution's channels, in its order."""

    @property
    @abstractmethod
    def heads_per_norm(self) -> int:
        """Count the value heads that one norm spans."""

    @property
    def kept(self) -> Kept:
        return Kept(1, self.num_heads, (self.state_layout.size,), is_state=True)

    @property
    def state_layout(self) -> StateLayout:
        key_size, value_size = self.padded_sizes
        keys = (self.TAPS - 1) * (2 * key_size + self.sharing * value_size)
        values = keys + self.CHUNK * key_size
        controls = values + self.CHUNK * self.sharing * value_size
        matrices = controls + 2 * self.CHUNK * self.sharing
        return StateLayout(keys, values, controls, matrices, size=matrices + self.sharing * key_size * value_size)

    @property
    def num_keys(self) -> int:
        return self.key.features // self.key_dim

    @property
    def num_value_heads(self) -> int:
        return self.decay.features

    @property
    def sharing(self) -> int:
        """Count the value heads of each of the `num_heads`."""
        return self.num_value_heads // self.num_heads

    @property
    def value_dim(self) -> int:
        return self.value.features // self.num_value_heads

    @property
    def padded_sizes(self) -> tuple[int, int]:
        """Return the sizes of a key and of a value, each padded to whole strips."""
        return self.key_dim + -self.key_dim % self.STRIP, self.value_dim + -self.value_dim % self.STRIP

    def place_in_module(self, linear: Linear) -> tuple[int, slice]:
        """Return how many equal runs a fused module's rows form, and which rows of each run are this matrix's.

        Qwen3-Next's `in_proj_ba` has 32 betas and 32 decays in 16 runs of 4 rows. Rows 2 and 3 of each are decays.
        """
        return 1, slice(linear.first, linear.first + linear.features)


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Recurrent):
    """Gated DeltaNet. Keys are scaled to length 1, and queries to key_dim ** -0.5. Then, for each token and value head:

    state *= decay
    state += key x sigmoid(beta) * (value - key . state)
    output = norm(query . state) * silu(gate)
    """

    UNIT_EPS: ClassVar = 1e-6  # under the root, where a query or key is scaled to length 1

    beta: Linear
    interleaved: bool = False  # a fused module has all its rows of one key head together

    @property
    def num_heads(self) -> int:
        return self.num_keys

    @property
    def convolved(self) -> tuple[Linear, ...]:
        return self.query, self.key, self.value

    @property
    def heads_per_norm(self) -> int:
        return 1

    def place_in_module(self, linear: Linear) -> tuple[int, slice]:
        count = self.num_keys if self.interleaved else 1
        return count, slice(linear.first // count, (linear.first + linear.features) // count)


@dataclass(frozen=True, kw_only=True)
class Mamba2(Recurrent):
    """Its paper calls the query C, the key B, the value x, and a key's value heads a group. For each value head:

    state *= decay
    state += key x step * value
    output = norm((query . state + skip * value) * silu(gate))

    The norm has a gain for every feature, and spans one group at a time.
    """

    skips: Vector
    convolution_bias: Vector | None = None

    @property
    def num_heads(self) -> int:
        """Ranks may divide a group. One group of 48 value heads makes 8 heads, which each keep a copy of its keys."""
        return math.lcm(self.num_keys, math.gcd(self.num_value_heads, _MOST_RANKS))

    @property
    def convolved(self) -> tuple[Linear, ...]:
        return self.value, self.key, self.query

    @property
    def heads_per_norm(self) -> int:
        return self.num_value_heads // self.num_keys
