"""Which part of a model each rank holds."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from baton.config import EngineConfig
from baton.config.options import OptionError
from baton.models.architecture import (
    Architecture,
    Attention,
    CompressedAttention,
    Experts,
    ExpertTable,
    HyperConnection,
    LatentAttention,
    Linear,
    Mlp,
    PlainMatrix,
    Tower,
    parts_of,
)
from baton.models.caches import Cache
from baton.models.formats.dtypes import kv_dtype_name, numpy_dtype
from baton.models.formats.encodings import Encoding
from baton.models.stages import Stage
from baton.models.tensors.slices import fitting_degrees


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    degree: int = 1

    def of(self, size: int, unit: int = 1) -> slice:
        """This rank's share of `size` things, each `unit` wide. With fewer things than ranks, neighbours share one."""
        first = size * self.rank // self.degree
        return slice(first * unit, max(size * (self.rank + 1) // self.degree, first + 1) * unit)

    def count(self, size: int) -> int:
        return len(range(size)[self.of(size)])


def check_degree(model: Architecture, degree: int) -> None:
    """Heads divide among the ranks. So do those of keys and values, or several ranks hold each."""
    if degree not in (fitting := fitting_degrees(model)):
        counts = {(mixer.num_heads, mixer.kept.num_heads) for mixer in model.mixers}
        listed = ", and ".join(f"{heads} heads and {kv_heads} KV heads" for heads, kv_heads in sorted(counts))
        raise OptionError(
            "tensor_parallel_size", f"is {degree}, but {listed} allow only {', '.join(map(str, fitting))}"
        )


def rank_block_shape(cache: Cache, degree: int) -> tuple[int, ...]:
    """[heads, layers, (K, V) or the latent, tokens, size], or [heads, layers, floats] of state.

    A block's heads lie one after another, so re-slicing it copies whole runs of memory.
    """
    kept = cache.layers[0].kept
    inner = kept.shape if kept.is_state else (kept.shape[0], cache.span // kept.tokens_per_slot, kept.shape[1])
    return Shard(0, degree).count(kept.num_heads), len(cache.layers), *inner


def dtype_name(cache: Cache, config: EngineConfig) -> str:
    """State is rounded again with every token, a residual stream can outgrow float16, and experts' ids are exact."""
    return cache.policy.dtype or kv_dtype_name(config.kv_dtype)


def rank_block_bytes(cache: Cache, config: EngineConfig, degree: int) -> int:
    return math.prod(rank_block_shape(cache, degree)) * numpy_dtype(dtype_name(cache, config)).itemsize


def whole_bytes(linear: Linear, float_bytes: float, num_slices: int = 1) -> int:
    return int(linear.encoding.held_bytes((linear.features, linear.depth), float_bytes, num_slices))


def tower_bytes(tower: Tower, float_bytes: int) -> int:
    """Return the bytes of a tower's matrices, and of its table of positions in float32. No rank divides them."""
    linears = sum(whole_bytes(linear, float_bytes) for linear in parts_of(tower, Linear))
    plain = sum(matrix.features * matrix.depth for matrix in parts_of(tower, PlainMatrix))
    table = tower.positions.table
    return linears + plain * float_bytes + 4 * table.size * math.prod(table.inner_shape)


@lru_cache(16)  # each update asks several times
def rank_weight_bytes(model: Architecture, degree: int, float_bytes: float, stage: Stage = Stage()) -> int:
    """Return the largest share that a rank has of a stage's matrices, apart from the embedding and the tower.

    A weight that is not quantized takes `float_bytes`. An expert lies whole on one rank, so of 60 experts, one of
    eight ranks holds up to 8.
    """
    own = stage.branches(model)
    head = model.head if stage.is_last else model.embedding
    model = replace(model, branches=model.branches[own.start : own.stop], head=head, tower=None)
    mixtures = list(parts_of(model, Experts))
    counts = {linear: -(-each.count // degree) for each in mixtures for linear in parts_of(each.template, Linear)}
    by_columns = ({mixer.out for mixer in model.mixers} | {mlp.down for mlp in parts_of(model, Mlp)}) - counts.keys()
    num_parts = {linear: 1 for experts in mixtures for linear in (experts.router, experts.shared_gate)}
    num_parts |= dict.fromkeys(parts_of(tuple(experts.latent for experts in mixtures), Linear), 1)
    num_parts |= dict.fromkeys(counts, 1)
    for latent in parts_of(model, LatentAttention):
        num_parts |= dict.fromkeys([latent.latent, latent.query_down, *parts_of(latent.indexer, Linear)], 1)
    for compressed in parts_of(model, CompressedAttention):
        on_every_rank = compressed.query_down, compressed.key, compressed.compressor, compressed.indexer
        num_parts |= dict.fromkeys(parts_of(on_every_rank, Linear), 1)
    for attention in parts_of(model, Attention):
        num_parts |= dict.fromkeys([attention.key, attention.value], min(degree, attention.num_kv_heads))
        if attention.value == attention.key:  # the runners hold it once for each of the two
            counts[attention.key] = 2
    total = 0
    for linear in set(parts_of(model, Linear)) - {model.embedding}:
        each = whole_bytes(linear, float_bytes, degree if linear in by_columns else 1)
        total += counts.get(linear, 1) * each // num_parts.get(linear, degree)
    for latent in parts_of(model, LatentAttention):  # `head_matrices` widens it
        widened = whole_bytes(replace(latent.expand, encoding=Encoding()), max(float_bytes, 2))
        total += (widened - whole_bytes(latent.expand, float_bytes)) // degree
    large_vectors = [*parts_of(model, ExpertTable), *(each.projection for each in parts_of(model, HyperConnection))]
    return total + sum(4 * vector.size * math.prod(vector.inner_shape) for vector in large_vectors)


def overlaps(num_kv_heads: int, target: Shard, source_degree: int) -> list[tuple[int, int, int, int]]:
    """Where a rank finds its KV heads among the ranks of another degree.

    Each entry is (source rank, first head there, first head here, heads).
    """
    wanted = target.of(num_kv_heads)
    found = []
    head = wanted.start
    for rank in range(source_degree):
        held = Shard(rank, source_degree).of(num_kv_heads)
        if (count := min(held.stop, wanted.stop) - head) > 0:
            found.append((rank, head - held.start, head - wanted.start, count))
            head += count
    return found
