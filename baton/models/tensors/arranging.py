"""A rank's share of a mixer's weights, in the order in which every runner takes them."""

from typing import NamedTuple

import numpy as np

from baton.models.architecture import Attention, DeltaNet, LatentAttention
from baton.models.formats.matrix import Matrix, take
from baton.models.tensors.sharding import Shard
from baton.models.tensors.weights import Weights


def places(count: int, size: int, multiple: int) -> np.ndarray:
    """The indices of `count` runs of `size`, each padded with -1 to a multiple."""
    indices = np.full((count, size + -size % multiple), -1)
    indices[:, :size] = np.arange(count * size).reshape(count, size)
    return indices.ravel()


def shifted(indices: np.ndarray, by: int | np.ndarray) -> np.ndarray:
    """Padding stays padding."""
    return np.where(indices < 0, -1, indices + by)


def queries_and_gates(part: Attention, weights: Weights, shard: Shard = Shard()) -> tuple[Matrix, Matrix | None]:
    if not part.gated:
        return weights.matrix(part.query, shard.of(part.num_heads, part.head_dim)), None
    both = weights.matrix(part.query, shard.of(part.num_heads, 2 * part.head_dim))
    rows = np.arange(len(both.values)).reshape(-1, 2, part.head_dim)
    return both.rows(rows[:, 0].ravel()), both.rows(rows[:, 1].ravel())


def head_matrices(part: LatentAttention, weights: Weights, shard: Shard = Shard()) -> tuple[np.ndarray, np.ndarray]:
    """[heads, latent, plain] takes a query into the latent's space, and [heads, value, latent] an output out of it.

    They are widened if they were quantized, since the first lies across its scales.
    """
    expand = weights.matrix(part.expand, shard.of(part.num_heads, part.expand.features // part.num_heads))
    floats = expand.values if expand.scales is None else expand.widened().values
    by_head = floats.reshape(shard.count(part.num_heads), -1, part.latent_dim)
    return by_head[:, : part.plain_dim].swapaxes(1, 2), by_head[:, part.plain_dim :]


class DeltaWeights(NamedTuple):
    """A key head's channels are its query, its key and its values, each padded. Its gates follow them."""

    projection: Matrix
    features: np.ndarray  # the order of those: [heads * (channels + gates)]
    controls: Matrix  # every value head's beta, then every one's decay
    taps: np.ndarray  # [heads, TAPS, channels], the oldest input's first
    decays: np.ndarray  # [value heads, (rate, bias)]
    gains: np.ndarray  # [padded value]

    @classmethod
    def of(cls, part: DeltaNet, weights: Weights, shard: Shard = Shard()) -> "DeltaWeights":
        num_heads = shard.count(part.num_heads)
        keys = shard.of(part.num_heads, part.key_dim)
        values = shard.of(part.num_heads, part.sharing * part.value_dim)
        value_heads = shard.of(part.num_heads, part.sharing)
        inputs = [(part.query, keys), (part.key, keys), (part.value, values), (part.gate, values)]
        firsts = np.cumsum([0, *(rows.stop - rows.start for _, rows in inputs[:-1])])
        of_keys = places(num_heads, part.key_dim, part.STRIP)
        of_values = places(num_heads * part.sharing, part.value_dim, part.STRIP)
        orders = [
            shifted(order, first).reshape(num_heads, -1)
            for order, first in zip((of_keys, of_keys, of_values, of_values), firsts, strict=True)
        ]
        taps = weights.vector(part.convolution)[:, 0]
        taps = np.concatenate([taps[linear.first :][rows] for linear, rows in inputs[:-1]])
        taps = take(np.pad(taps, ((0, 0), (part.TAPS - taps.shape[1], 0))), np.hstack(orders[:-1]))
        rates = np.exp(weights.vector(part.log_rates).astype(np.float64)).astype(np.float32)
        return cls(
            projection=Matrix.join([weights.matrix(*each) for each in inputs]),
            features=np.hstack(orders).ravel(),
            controls=Matrix.join([weights.matrix(linear, value_heads) for linear in (part.beta, part.decay)]),
            taps=np.ascontiguousarray(taps.swapaxes(1, 2)),
            decays=np.stack([rates, weights.vector(part.decay_bias)], axis=1)[value_heads],
            gains=take(weights.gains(part.norm), places(1, part.value_dim, part.STRIP)),
        )
