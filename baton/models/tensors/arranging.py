"""A rank's share of a mixer's weights, in the order in which every runner takes them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from baton.models.architecture import (
    Attention,
    CompressedAttention,
    DeltaNet,
    LatentAttention,
    Linear,
    Mamba2,
    Unpooled,
)
from baton.models.formats.matrix import Matrix, take
from baton.models.formats.sharded import ShardedFloat8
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


def keys_and_values(part: Attention, weights: Weights, shard: Shard = Shard()) -> tuple[Matrix, Matrix]:
    """Each head of values is padded with zeros to the size of a key."""
    keys = weights.matrix(part.key, shard.of(part.num_kv_heads, part.head_dim))
    rows = shard.of(part.num_kv_heads, part.value_dim)
    values = weights.matrix(part.value, rows)
    if isinstance(encoding := part.value.encoding, ShardedFloat8):
        values = encoding.with_borrowed_scales(values, rows, part.value.features, weights.matrix(part.key))
    if part.value_dim < part.head_dim:
        values = values.rows(places(shard.count(part.num_kv_heads), part.value_dim, part.head_dim))
    return keys, values


def head_gains(part: Attention, weights: Weights, shard: Shard = Shard()) -> np.ndarray:
    """Return the gains of the rank's heads that are normed, as [heads, head_dim]: queries, then keys, then values."""
    if not (part.query_norm and part.key_norm):
        return np.zeros((0, part.head_dim), np.float32)
    gains = [(weights.gains(part.query_norm), part.num_heads), (weights.gains(part.key_norm), part.num_kv_heads)]
    if part.norms_values:
        gains.append((np.ones(1, np.float32), part.num_kv_heads))
    return np.concatenate([np.resize(each, (count, part.head_dim))[shard.of(count)] for each, count in gains])


def cache_divisors(part: Attention, weights: Weights, shard: Shard = Shard()) -> np.ndarray | None:
    """Return what the rank's [KV heads, (keys, values)] are divided by as they are kept, or None for all ones."""
    scales = weights.kv_scales(part.kv_scales)
    if scales is None and part.value_scale == 1:
        return None
    if scales is None:
        scales = np.ones((part.num_kv_heads, 2), np.float32)
    divisors: np.ndarray = scales[shard.of(part.num_kv_heads)] / np.array([1, part.value_scale], np.float32)
    return divisors


def head_matrices(part: LatentAttention, weights: Weights, shard: Shard = Shard()) -> tuple[np.ndarray, np.ndarray]:
    """[heads, latent, plain] takes a query into the latent's space, and [heads, value, latent] an output out of it.

    They are widened if they were quantized, since the first lies across its scales.
    """
    expand = weights.matrix(part.expand, shard.of(part.num_heads, part.expand.features // part.num_heads))
    floats = expand.values if expand.scales is None else expand.widened().values
    by_head = floats.reshape(shard.count(part.num_heads), -1, part.latent_dim)
    return by_head[:, : part.plain_dim].swapaxes(1, 2), by_head[:, part.plain_dim :]


def values_and_gates(part: Unpooled, weights: Weights) -> Matrix:
    return Matrix.join([weights.matrix(part.value), weights.matrix(part.gate)])


def out_down_by_group(part: CompressedAttention, weights: Weights, shard: Shard = Shard()) -> Iterator[Matrix]:
    size = part.out_down.features // part.num_heads
    for group in range(part.num_heads)[shard.of(part.num_heads)]:
        yield weights.matrix(part.out_down, slice(group * size, (group + 1) * size))


class RecurrentWeights(NamedTuple):
    """A head's channels are its query, its key and its values, each padded. Heads of one group share the first two."""

    projection: Matrix
    features: np.ndarray  # the order of those: each query with its key, then all values, then all gates
    columns: np.ndarray  # [heads, (query, values, gates)] of int32: where a head finds each among the features
    controls: Matrix  # every value head's decay, then in DeltaNet every one's beta
    taps: np.ndarray  # [heads, TAPS + 1, channels]: the oldest input's come first, and the bias last
    scalars: np.ndarray  # [value heads, (rate, decay bias, skip)]
    gains: np.ndarray  # [value heads, padded value]

    @classmethod
    def of(cls, part: DeltaNet | Mamba2, weights: Weights, shard: Shard = Shard()) -> "RecurrentWeights":
        heads = np.arange(part.num_heads)[shard.of(part.num_heads)]
        groups = heads * part.num_keys // part.num_heads
        keys = slice(int(groups[0]) * part.key_dim, (int(groups[-1]) + 1) * part.key_dim)
        values = shard.of(part.num_heads, part.sharing * part.value_dim)
        value_heads = shard.of(part.num_heads, part.sharing)
        inputs = [(part.query, keys), (part.key, keys), (part.value, values), (part.gate, values)]
        features, columns = _recurrent_features(part, groups - groups[0])
        key_size, value_size = part.padded_sizes
        channels = [
            np.r_[features[query:][: 2 * key_size], features[value:][: part.sharing * value_size]]
            for query, value, _ in columns
        ]
        by_matrix = _taps_and_biases(part, weights)
        taps = take(np.concatenate([by_matrix[linear][rows] for linear, rows in inputs[:-1]]), np.stack(channels))
        controls = [part.decay, part.beta] if isinstance(part, DeltaNet) else [part.decay]
        rates = np.exp(weights.vector(part.log_rates).astype(np.float64)).astype(np.float32)
        skips = weights.vector(part.skips) if isinstance(part, Mamba2) else np.zeros_like(rates)
        gains = np.resize(weights.gains(part.norm), (part.num_value_heads, part.value_dim))[value_heads]
        return cls(
            projection=Matrix.join([_recurrent_rows(part, weights, *each) for each in inputs]),
            features=features,
            columns=columns,
            controls=Matrix.join([_recurrent_rows(part, weights, linear, value_heads) for linear in controls]),
            taps=np.ascontiguousarray(taps.swapaxes(1, 2)),
            scalars=np.stack([rates, weights.vector(part.decay_bias), skips], axis=1)[value_heads],
            gains=np.pad(gains, ((0, 0), (0, value_size - part.value_dim))),
        )


def _recurrent_features(part: DeltaNet | Mamba2, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `features` and `columns`, given which of a rank's keys each of its heads has."""
    num_keys = int(groups[-1]) + 1
    num_heads = len(groups)
    queries = places(num_keys, part.key_dim, part.STRIP).reshape(num_keys, -1)
    pairs = np.hstack([queries, shifted(queries, num_keys * part.key_dim)])
    values_and_gates = places(2 * num_heads * part.sharing, part.value_dim, part.STRIP)
    features = np.append(pairs, shifted(values_and_gates, 2 * num_keys * part.key_dim))
    firsts = pairs.size + np.arange(2 * num_heads).reshape(2, -1) * part.sharing * part.padded_sizes[1]
    return features, np.stack([groups * pairs.shape[1], *firsts], axis=1).astype(np.int32)


def _taps_and_biases(part: DeltaNet | Mamba2, weights: Weights) -> dict[Linear, np.ndarray]:
    """Return [features, TAPS + 1] for each matrix whose outputs are convolved."""
    taps = weights.vector(part.convolution)[:, 0]
    taps = np.pad(taps, ((0, 0), (part.TAPS - taps.shape[1], 1)))
    if isinstance(part, Mamba2) and part.convolution_bias:
        taps[:, -1] = weights.vector(part.convolution_bias)
    edges = np.cumsum([linear.features for linear in part.convolved[:-1]])
    return dict(zip(part.convolved, np.split(taps, edges), strict=True))


def _recurrent_rows(part: DeltaNet | Mamba2, weights: Weights, linear: Linear, rows: slice) -> Matrix:
    """Read some of a matrix's rows. If its module is interleaved, they are those of whole key heads."""
    num_runs, own = part.place_in_module(linear)
    if num_runs == 1:
        return weights.matrix(linear, rows)
    module = replace(linear, first=0, features=linear.stored_shape[0])
    run_size = module.features // num_runs
    first, stop = (edge // (own.stop - own.start) * run_size for edge in (rows.start, rows.stop))
    runs = weights.matrix(module, slice(first, stop))
    return runs.rows(np.arange(stop - first).reshape(-1, run_size)[:, own].ravel())
