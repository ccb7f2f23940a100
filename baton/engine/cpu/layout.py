"""How the compiled model lays out a block of each cache, and where a rank's values lie in one."""

import math

import numpy as np

from baton.config import EngineConfig
from baton.engine.cpu.kernels.attention import KEYS, PAGE, VALUES
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.memory import round_up
from baton.models.architecture import LatentAttention, Mixer, Tap
from baton.models.caches import Cache
from baton.models.formats.dtypes import numpy_dtype
from baton.models.tensors.sharding import Shard, dtype_name, rank_block_shape


def block_shape(cache: Cache, degree: int = 1) -> tuple[int, ...]:
    """Return a rank's [pages, layers, KV heads, (K, V) or the latent, PAGE * padded size], or its shape of state."""
    layer = cache.layers[0]
    if layer.kept.is_state:
        return rank_block_shape(cache, degree)
    sizes = [layer.latent_dim, layer.rotated_dim] if isinstance(layer, LatentAttention) else [layer.kept.shape[1]]
    width = sum(round_up(size, STRIP) for size in sizes)
    num_heads = Shard(0, degree).count(layer.kept.num_heads)
    return cache.span // PAGE, len(cache.layers), num_heads, layer.kept.shape[0], PAGE * width


def head_axis(cache: Cache) -> int:
    return 0 if cache.layers[0].kept.is_state else 2


def block_bytes(cache: Cache, config: EngineConfig, degree: int = 1) -> int:
    return math.prod(block_shape(cache, degree)) * numpy_dtype(dtype_name(cache, config)).itemsize


def views(layer: Mixer | Tap, held: np.ndarray, block: np.ndarray, heads: slice) -> list[tuple[np.ndarray, np.ndarray]]:
    """Pairs of views of the same values: in a rank's block `held`, which has these heads, and in `block`."""
    if layer.kept.is_state:
        return [(held, block[heads])]
    outer = block.shape[:3]
    rows = block[:, :, :, -1].reshape(*outer, PAGE, -1).transpose(2, 1, 0, 3, 4)[heads]  # as in a rank, but by pages
    own = held.reshape(*held.shape[:3], len(block), PAGE, -1)
    if isinstance(layer, Tap):
        return [(own[:, :, 0], rows[..., : layer.size])]
    if isinstance(layer, LatentAttention):
        size = layer.latent_dim
        rotated = _halves(own[:, :, 0, ..., size:], rows[..., round_up(size, STRIP) :])
        return [(own[:, :, 0, ..., :size], rows[..., :size]), *rotated]
    keys = block[:, :, :, KEYS].reshape(*outer, -1, PAGE).transpose(2, 1, 0, 4, 3)[heads]
    return [*_halves(own[:, :, KEYS], keys), *_halves(own[:, :, VALUES], rows)]


def _halves(plain: np.ndarray, padded: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each half of a head is padded, since rotation pairs one half with the other."""
    half = plain.shape[-1] // 2
    return [
        (plain[..., :half], padded[..., :half]),
        (plain[..., half:], padded[..., padded.shape[-1] // 2 :][..., :half]),
    ]
