"""Kernels with a program for each row: norms, rotation and cache writes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.interface import Heads

_HEADS_PER_PROGRAM = 16


@triton.jit
def _add_and_norm(
    hidden: tl.tensor,
    parts: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    eps: float,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = columns < SIZE
    x, gain = tl.load(hidden + row * SIZE + columns, inside, 0.0), tl.load(gains + columns, inside, 0.0)
    for rank in tl.static_range(RANKS):
        x += tl.load(parts + (rank * tl.num_programs(0) + row) * SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(hidden + row * SIZE + columns, x, inside)
    tl.store(out + row * SIZE + columns, x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * gain, inside)


def add_and_norm(hidden: Tensor, parts: Tensor, gains: Tensor, eps: float) -> Tensor:
    num_ranks, num_rows, size = parts.shape
    out = torch.empty_like(parts[0])
    padded = triton.next_power_of_2(size)
    _add_and_norm[(num_rows,)](
        hidden, parts, gains, out, eps, size, padded, num_ranks, num_warps=min(max(padded // 512, 1), 16)
    )
    return out


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    block_stride: int,
    head_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Heads are numbered through the queries, the keys and the values. `x` and `y` are the halves of each."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HALF)[None, :]
    heads = tl.program_id(1) * GROUP + tl.arange(0, GROUP)[:, None]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    at, inside = heads * 2 * HALF + dims, (heads < HEADS + 2 * KV_HEADS) & (dims < HALF)
    source = qkv + row * (HEADS + 2 * KV_HEADS) * 2 * HALF + at
    x, y = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + at, inside, 0.0)
        y += tl.load(bias + at + HALF, inside, 0.0)
    u, v = x, y
    if gains is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / (2 * HALF) + eps)[:, None]
        gain = gains + tl.where(is_query, 0, 2 * HALF) + dims
        u, v = x * scale * tl.load(gain, inside, 0.0), y * scale * tl.load(gain + HALF, inside, 0.0)
    angle = angles + tl.load(positions + row).to(tl.int64) * 2 * HALF + dims
    cos, sin = tl.load(angle, dims < HALF, 0.0), tl.load(angle + HALF, dims < HALF, 0.0)
    x, y = tl.where(is_value, x, u * cos - v * sin), tl.where(is_value, y, v * cos + u * sin)

    target = queries + row * HEADS * 2 * HALF + at
    tl.store(target, x, inside & is_query)
    tl.store(target + HALF, y, inside & is_query)
    slot = tl.load(slots + row).to(tl.int64)
    place = tl.where(is_value, BLOCK_SIZE, 0) + slot % BLOCK_SIZE
    cached = cache + slot // BLOCK_SIZE * block_stride + (heads - HEADS) % KV_HEADS * head_stride + place * 2 * HALF
    kept = inside & (heads >= HEADS) & (slot >= 0)
    tl.store(cached + dims, x, kept)
    tl.store(cached + dims + HALF, y, kept)


def rotate_and_cache(qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch) -> Tensor:
    _, num_kv_heads, _, block_size, head_dim = cache.shape
    num_vectors = qkv.shape[1] // head_dim
    queries = cache.new_empty(len(qkv), num_vectors - 2 * num_kv_heads, head_dim)
    _rotate_and_cache[(len(qkv), -(-num_vectors // _HEADS_PER_PROGRAM))](
        qkv,
        heads.bias,
        heads.gains,
        heads.angles,
        batch.positions,
        batch.slots,
        queries,
        cache,
        *cache.stride()[:2],
        heads.eps,
        HEADS=queries.shape[1],
        KV_HEADS=num_kv_heads,
        HALF=head_dim // 2,
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
        BLOCK_SIZE=block_size,
        GROUP=_HEADS_PER_PROGRAM,
    )
    return queries
