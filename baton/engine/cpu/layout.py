"""How the compiled model lays out a block of each cache."""

import math

from baton.config import EngineConfig
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.mixers.attention import PAGE
from baton.engine.cpu.memory import round_up
from baton.models.architecture import Compressor, LatentAttention, Unpooled
from baton.models.caches import Cache
from baton.models.formats.dtypes import numpy_dtype
from baton.models.tensors.sharding import Shard, dtype_name, rank_block_shape


def block_shape(cache: Cache, degree: int = 1) -> tuple[int, ...]:
    """Return a rank's [pages, layers, KV heads, (K, V) or the latent, PAGE * padded size], or its shape of state."""
    layer = cache.layers[0]
    if layer.kept.is_state:
        return rank_block_shape(cache, degree)
    if isinstance(layer, Compressor):  # a block has few entries, so it is one page
        return 1, len(cache.layers), 1, 1, cache.span // layer.kept.stride * round_up(layer.size, STRIP)
    if isinstance(layer, Unpooled):
        return cache.span // PAGE, len(cache.layers), 1, 1, PAGE * layer.num_parts * round_up(layer.size, STRIP)
    sizes = [layer.latent_dim, layer.rotated_dim] if isinstance(layer, LatentAttention) else [layer.kept.shape[1]]
    width = sum(round_up(size, STRIP) for size in sizes)
    num_heads = Shard(0, degree).count(layer.kept.num_heads)
    return cache.span // PAGE, len(cache.layers), num_heads, layer.kept.shape[0], PAGE * width


def pages_per_block(cache: Cache) -> int:
    return 1 if cache.layers[0].kept.is_state else block_shape(cache)[0]


def head_axis(cache: Cache) -> int:
    return 0 if cache.layers[0].kept.is_state else 2


def block_bytes(cache: Cache, config: EngineConfig, degree: int = 1) -> int:
    return math.prod(block_shape(cache, degree)) * numpy_dtype(dtype_name(cache, config)).itemsize
