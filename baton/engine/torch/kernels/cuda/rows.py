"""Kernels with a program for each row: norms, gates, rotation, cache writes and the cap of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.cuda import float8
from baton.engine.torch.kernels.cuda.sums import STEPS, arguments_of, sum_of_parts
from baton.engine.torch.kernels.interface import Gains, Heads, Latents, Parts, query_dtype

_HEADS_PER_PROGRAM = 16
_COLUMNS = 1024
_NO_NORM = None, 0.0


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Return max(x, 0) + log(1 + exp(-|x|)). Adding a small term to 1 would lose its digits, so that takes a series."""
    term = tl.exp(-tl.abs(x))
    series = term * (1 - term * (1 / 2 - term * (1 / 3 - term / 4)))
    return tl.where(x < 0, 0.0, x) + tl.where(term < 0.03, series, tl.log(1 + term))


@triton.jit(do_not_specialize=STEPS)
def _add_and_norm(
    hidden: tl.tensor,
    part_gains: tl.tensor,
    stream_scale: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    part_eps: float,
    scale: float,
    eps: float,
    values: tl.tensor,
    shared: tl.tensor,
    shared_gates: tl.tensor,
    addend_step: int,
    row_step: int,
    shared_step: int,
    shared_row_step: int,
    SIZE: tl.constexpr,
    ADDENDS: tl.constexpr,
    SHARED_ADDENDS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    inside = columns < SIZE
    x = tl.load(hidden + row * SIZE + columns, inside, 0.0)
    whole = sum_of_parts(
        values,
        shared,
        shared_gates,
        addend_step,
        row_step,
        shared_step,
        shared_row_step,
        row,
        columns,
        SIZE,
        ADDENDS,
        SHARED_ADDENDS,
    )
    if part_gains is not None:
        whole = whole * tl.rsqrt(tl.sum(whole * whole) / SIZE + part_eps) * tl.load(part_gains + columns, inside, 0.0)
    x += whole * scale
    if stream_scale is not None:
        x *= tl.load(stream_scale)
    tl.store(hidden + row * SIZE + columns, x, inside)
    if gains is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / SIZE + eps) * tl.load(gains + columns, inside, 0.0)
    tl.store(out + row * SIZE + columns, x, inside)


def add_and_norm(hidden: Tensor, parts: Parts, norm: Gains | None, dtype: torch.dtype) -> Tensor:
    _, num_rows, size = parts.values.shape
    out = hidden.new_empty(num_rows, size, dtype=dtype)
    padded = triton.next_power_of_2(size)
    part_gains, part_eps = parts.norm or _NO_NORM
    gains, eps = norm or _NO_NORM
    _add_and_norm[(num_rows,)](
        hidden,
        part_gains,
        parts.stream_scale,
        gains,
        out,
        part_eps,
        parts.scale,
        eps,
        **arguments_of(parts),
        PADDED=padded,
        num_warps=min(max(padded // 512, 1), 16),
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["num_vectors", "num_heads"])
def _head_squares(
    qkv: tl.tensor,
    out: tl.tensor,
    num_vectors: int,
    num_heads: int,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[None, :]
    heads = tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    inside = (heads < num_heads)[:, None] & (dims < HEAD_DIM)
    x = tl.load(qkv + (row * num_vectors + heads[:, None]) * HEAD_DIM + dims, inside, 0.0).to(tl.float32)
    tl.store(out + row * num_heads + heads, tl.sum(x * x, 1), heads < num_heads)


def head_squares(qkv: Tensor, num_heads: int, head_dim: int) -> Tensor:
    out = qkv.new_empty(len(qkv), num_heads, dtype=torch.float32)
    _head_squares[(len(qkv), -(-num_heads // _HEADS_PER_PROGRAM))](
        qkv,
        out,
        qkv.shape[1] // head_dim,
        num_heads,
        HEAD_DIM=head_dim,
        PADDED=triton.next_power_of_2(head_dim),
        GROUP=_HEADS_PER_PROGRAM,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def _gate(values: tl.tensor, gates: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < SIZE
    logits = tl.load(gates + row * SIZE + columns, inside, 0.0).to(tl.float32)
    x = tl.load(values + row * SIZE + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * SIZE + columns, x / (1 + tl.exp(-logits)), inside)


def gate(values: Tensor, gates: Tensor) -> Tensor:
    num_rows, size = values.shape
    out = torch.empty_like(values)
    _gate[(num_rows, -(-size // _COLUMNS))](values, gates, out, size, _COLUMNS, enable_fp_fusion=False)
    return out


@triton.jit(do_not_specialize=["row_stride"])
def _cap_logits(logits: tl.tensor, row_stride: int, cap: float, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    places = logits + tl.program_id(0).to(tl.int64) * row_stride + columns
    x = tl.load(places, columns < SIZE, 0.0)
    tl.store(places, (tl.sigmoid(x * (2 / cap)) - 0.5) * (2 * cap), columns < SIZE)  # tanh(x) is 2 sigmoid(2 x) - 1


def cap_logits(logits: Tensor, cap: float) -> None:
    num_rows, size = logits.shape
    _cap_logits[(num_rows, -(-size // _COLUMNS))](
        logits, logits.stride(0), float(cap), size, _COLUMNS, enable_fp_fusion=False
    )


@triton.jit
def _in_head_order(first: tl.tensor, rank_stride: tl.tensor, RANKS: tl.constexpr, HEADS: tl.constexpr) -> tl.tensor:
    """Add the squares of some heads on each of some ranks, from first to last."""
    total = tl.load(first)
    for index in tl.static_range(1, RANKS * HEADS):
        total += tl.load(first + index // HEADS * rank_stride + index % HEADS)
    return total


@triton.jit
def _turn(
    x: tl.tensor, y: tl.tensor, angles: tl.tensor, position: tl.tensor, dims: tl.tensor, TURNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    angle = angles + position.to(tl.int64) * 2 * TURNED + dims
    cos, sin = tl.load(angle, dims < TURNED, 1.0), tl.load(angle + TURNED, dims < TURNED, 0.0)
    return x * cos - y * sin, y * cos + x * sin


@triton.jit
def _keep(places: tl.tensor, floats: tl.tensor, kept: tl.tensor) -> None:
    if places.dtype.element_ty == tl.int8:
        tl.store(places, float8.narrow(floats), kept)
    else:
        tl.store(places, floats, kept)


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    gains: tl.tensor,
    squares: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    kv_scales: tl.tensor,
    block_stride: int,
    head_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    NORMED_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    RANKS: tl.constexpr,
    KV_COPIES: tl.constexpr,
) -> None:
    """Heads are numbered through the queries, the keys and the values. `x` and `y` are the halves of each."""
    row, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_HALF)[None, :]
    heads = tl.program_id(1) * GROUP + tl.arange(0, GROUP)[:, None]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    at, inside = heads * 2 * HALF + dims, (heads < HEADS + 2 * KV_HEADS) & (dims < HALF)
    source = qkv + row * (HEADS + 2 * KV_HEADS) * 2 * HALF + at
    x, y = tl.load(source, inside, 0.0).to(tl.float32), tl.load(source + HALF, inside, 0.0).to(tl.float32)
    u, v = x, y
    if gains is not None:
        if squares is None:
            mean = (tl.sum(x * x + y * y, 1) / (2 * HALF))[:, None]
        else:
            first, rank_stride = squares + row * (HEADS + KV_HEADS), tl.num_programs(0) * (HEADS + KV_HEADS)
            of_queries = _in_head_order(first, rank_stride, RANKS, HEADS) / (RANKS * HEADS * 2 * HALF)
            of_keys = _in_head_order(first + HEADS, KV_COPIES * rank_stride, RANKS // KV_COPIES, KV_HEADS)
            mean = tl.where(is_query, of_queries, of_keys / (RANKS // KV_COPIES * KV_HEADS * 2 * HALF))
        scale = tl.rsqrt(mean + eps)
        normed = inside & (heads < NORMED_HEADS)
        u, v = x * scale * tl.load(gains + at, normed, 0.0), y * scale * tl.load(gains + at + HALF, normed, 0.0)
        if NORMED_HEADS > HEADS + KV_HEADS:  # the values are among them
            x, y = u, v
    u, v = _turn(u, v, angles, tl.load(positions + row), dims, TURNED)
    x, y = tl.where(is_value, x, u), tl.where(is_value, y, v)

    target = queries + row * HEADS * 2 * HALF + at
    tl.store(target, x, inside & is_query)
    tl.store(target + HALF, y, inside & is_query)
    slot = tl.load(slots + row).to(tl.int64)
    place = tl.where(is_value, BLOCK_SIZE, 0) + slot % BLOCK_SIZE
    cached = cache + slot // BLOCK_SIZE * block_stride + (heads - HEADS) % KV_HEADS * head_stride + place * 2 * HALF
    kept = inside & (heads >= HEADS) & (slot >= 0)
    if kv_scales is not None:
        is_kept = (heads >= HEADS) & (heads < HEADS + 2 * KV_HEADS)
        divisor = tl.load(kv_scales + 2 * ((heads - HEADS) % KV_HEADS) + tl.where(is_value, 1, 0), is_kept, 1.0)
        x, y = x / divisor, y / divisor
    _keep(cached + dims, x, kept)
    _keep(cached + dims + HALF, y, kept)


def rotate_and_cache(qkv: Tensor, heads: Heads, cache: Tensor, batch: Batch, kv_scales: Tensor | None = None) -> Tensor:
    _, num_kv_heads, _, block_size, head_dim = cache.shape
    num_vectors = qkv.shape[1] // head_dim
    queries = cache.new_empty(len(qkv), num_vectors - 2 * num_kv_heads, head_dim, dtype=query_dtype(cache))
    gains, eps = heads.norm or _NO_NORM
    _rotate_and_cache[(len(qkv), -(-num_vectors // _HEADS_PER_PROGRAM))](
        qkv,
        gains,
        heads.squares,
        heads.angles,
        batch.positions,
        batch.slots,
        queries,
        float8.as_bytes(cache),
        kv_scales,
        *cache.stride()[:2],
        eps,
        HEADS=queries.shape[1],
        KV_HEADS=num_kv_heads,
        NORMED_HEADS=0 if gains is None else len(gains),
        HALF=head_dim // 2,
        PADDED_HALF=triton.next_power_of_2(head_dim // 2),
        TURNED=heads.angles.shape[2],
        BLOCK_SIZE=block_size,
        GROUP=_HEADS_PER_PROGRAM,
        RANKS=0 if heads.squares is None else len(heads.squares),
        KV_COPIES=heads.kv_copies,
        enable_fp_fusion=False,
    )
    return queries


@triton.jit
def _join_and_cache(
    absorbed: tl.tensor,
    rotated: tl.tensor,
    latents: tl.tensor,
    gains: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    kv_scales: tl.tensor,
    block_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    PADDED: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A program has one query. The one after the last head has the row's latent and key."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns, dims = tl.arange(0, PADDED), tl.arange(0, PADDED_HALF)
    vector = row * HEADS + head
    if head < HEADS:
        first, second = absorbed + vector * LATENT, rotated + vector * 2 * HALF
    else:
        first = latents + row * (LATENT + 2 * HALF)
        second = first + LATENT
    latent = tl.load(first + columns, columns < LATENT, 0.0).to(tl.float32)
    x = tl.load(second + dims, dims < HALF, 0.0).to(tl.float32)
    y = tl.load(second + HALF + dims, dims < HALF, 0.0).to(tl.float32)
    x, y = _turn(x, y, angles, tl.load(positions + row), dims, TURNED)
    slot = tl.load(slots + row).to(tl.int64)
    if head < HEADS:
        query = queries + vector * (LATENT + 2 * HALF)
        tl.store(query + columns, latent, columns < LATENT)
        tl.store(query + LATENT + dims, x, dims < HALF)
        tl.store(query + LATENT + HALF + dims, y, dims < HALF)
    elif slot >= 0:
        normed = (
            latent * tl.rsqrt(tl.sum(latent * latent) / LATENT + eps) * tl.load(gains + columns, columns < LATENT, 0.0)
        )
        if kv_scales is not None:
            divisor = tl.load(kv_scales)
            normed, x, y = normed / divisor, x / divisor, y / divisor
        cached = cache + slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * (LATENT + 2 * HALF)
        _keep(cached + columns, normed, columns < LATENT)
        _keep(cached + LATENT + dims, x, dims < HALF)
        _keep(cached + LATENT + HALF + dims, y, dims < HALF)


def join_and_cache(
    given: Latents, norm: Gains, angles: Tensor, cache: Tensor, batch: Batch, kv_scales: Tensor | None = None
) -> Tensor:
    num_rows, num_heads, size = given.absorbed.shape
    half = given.rotated.shape[2] // 2
    queries = cache.new_empty(num_rows, num_heads, cache.shape[4], dtype=query_dtype(cache))
    _join_and_cache[(num_rows, num_heads + 1)](
        *given,
        norm.values,
        angles,
        batch.positions,
        batch.slots,
        queries,
        float8.as_bytes(cache),
        kv_scales,
        cache.stride(0),
        norm.eps,
        HEADS=num_heads,
        LATENT=size,
        PADDED=triton.next_power_of_2(size),
        HALF=half,
        PADDED_HALF=triton.next_power_of_2(half),
        TURNED=angles.shape[2],
        BLOCK_SIZE=cache.shape[3],
        num_warps=1,
        enable_fp_fusion=False,
    )
    return queries
