"""Attention over a window of tokens and over compressed entries, and the kernels that fill its caches.

A program has one token, so each span of these caches is one row. It reads the row's entries and then its window, in
tiles that are counted from the first of those. So nothing depends on the other rows.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.batch import LATENT_ROWS, Batch
from baton.engine.torch.kernels.cuda import float8
from baton.engine.torch.kernels.cuda.mixers.attention import _before_any, _read
from baton.engine.torch.kernels.cuda.rows import _keep
from baton.engine.torch.kernels.interface import Entries, Paged, Turning

_TILE = 16  # the fewest keys that tensor cores take. Those of 512 values fill the registers
_NO_NORM = None, 0.0


@triton.jit
def _norm_and_turn(
    values: tl.tensor,
    gains: tl.tensor,
    eps: float,
    angles: tl.tensor,
    position: tl.tensor,
    DIRECTION: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """The last `PAIRS` pairs of neighbours are turned. The padding of `values` is zero."""
    if gains is not None:
        dims = tl.arange(0, PADDED)
        values = values * tl.rsqrt(tl.sum(values * values) / SIZE + eps) * tl.load(gains + dims, dims < SIZE, 0.0)
    x, y = tl.split(tl.reshape(values, (PADDED // 2, 2)))
    pairs = tl.arange(0, PADDED // 2) - (SIZE // 2 - PAIRS)
    is_turned = (pairs >= 0) & (pairs < PAIRS)
    angle = angles + position.to(tl.int64) * 2 * PAIRS + pairs
    cos = tl.load(angle, is_turned, 1.0)
    sin = tl.load(angle + PAIRS, is_turned, 0.0) * DIRECTION
    return tl.reshape(tl.join(x * cos - y * sin, y * cos + x * sin), (PADDED,))


def _shape_of(size: int, turning: Turning) -> dict[str, int | bool]:
    padded = triton.next_power_of_2(size)
    return {"SIZE": size, "PADDED": padded, "PAIRS": turning.angles.shape[2], "enable_fp_fusion": False}


@triton.jit
def _turn_heads(
    heads: tl.tensor,
    gains: tl.tensor,
    eps: float,
    angles: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    DIRECTION: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, PADDED)
    at = (row * tl.num_programs(1) + tl.program_id(1)) * SIZE + dims
    values = tl.load(heads + at, dims < SIZE, 0.0).to(tl.float32)
    turned = _norm_and_turn(values, gains, eps, angles, tl.load(positions + row), DIRECTION, SIZE, PADDED, PAIRS)
    tl.store(out + at, turned, dims < SIZE)


def turn_heads(heads: Tensor, turning: Turning, batch: Batch, dtype: torch.dtype, direction: int = 1) -> Tensor:
    num_rows, num_heads, size = heads.shape
    out = torch.empty_like(heads, dtype=dtype)
    gains, eps = turning.norm or _NO_NORM
    _turn_heads[(num_rows, num_heads)](
        heads, gains, eps, turning.angles, batch.positions, out, direction, num_warps=1, **_shape_of(size, turning)
    )
    return out


@triton.jit
def _keep_keys(
    keys: tl.tensor,
    gains: tl.tensor,
    eps: float,
    angles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    block_stride: int,
    BLOCK_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    dims = tl.arange(0, PADDED)
    values = tl.load(keys + row * SIZE + dims, dims < SIZE, 0.0).to(tl.float32)
    turned = _norm_and_turn(values, gains, eps, angles, tl.load(positions + row), 1, SIZE, PADDED, PAIRS)
    slot = tl.load(slots + row).to(tl.int64)
    cached = cache + slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * SIZE
    _keep(cached + dims, turned, (dims < SIZE) & (slot >= 0))


def keep_keys(keys: Tensor, turning: Turning, window: Paged) -> None:
    cache, batch = window
    assert turning.norm
    _keep_keys[(len(keys),)](
        keys,
        *turning.norm,
        turning.angles,
        batch.positions,
        batch.slots,
        float8.as_bytes(cache),
        cache.stride(0),
        BLOCK_SIZE=cache.shape[3],
        num_warps=1,
        **_shape_of(keys.shape[1], turning),
    )


@triton.jit
def _pool(
    unpooled: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    position_bias: tl.tensor,
    gains: tl.tensor,
    eps: float,
    angles: tl.tensor,
    entries: tl.tensor,
    entry_slots: tl.tensor,
    unpooled_stride: int,
    entries_stride: int,
    BLOCK_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    GATES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Both caches' blocks span `BLOCK_SIZE` tokens. The softmax runs along with the tokens, from first to last."""
    span = spans + 4 * tl.program_id(0)
    stop = tl.load(span + 2) + 1
    if tl.load(span + 1) == 0 or stop % STRIDE != 0:
        return
    table = tables + tl.load(span + 3)
    dims = tl.arange(0, PADDED)
    inside = dims < SIZE
    peak = tl.full((PADDED,), -float("inf"), tl.float32)
    mass = tl.zeros((PADDED,), tl.float32)
    weighted = tl.zeros((PADDED,), tl.float32)
    oldest = stop - GATES * STRIDE  # it lies before the sequence, for the first of overlapping groups
    for token in range(tl.maximum(oldest, 0), stop):
        columns = (token - oldest) // STRIDE * SIZE + dims
        block = tl.load(table + token // BLOCK_SIZE).to(tl.int64)
        slot = unpooled + block * unpooled_stride + token % BLOCK_SIZE * 2 * GATES * SIZE
        gate = tl.load(slot + GATES * SIZE + columns, inside, 0.0)
        gate += tl.load(position_bias + token % STRIDE * GATES * SIZE + columns, inside, 0.0)
        top = tl.maximum(peak, gate)
        old = tl.exp(peak - top)
        weight = tl.exp(gate - top)
        peak = top
        mass = mass * old + weight
        weighted = weighted * old + weight * tl.load(slot + columns, inside, 0.0)
    entry = _norm_and_turn(weighted / mass, gains, eps, angles, stop - STRIDE, 1, SIZE, PADDED, PAIRS)
    last = tl.load(entry_slots + tl.load(span)).to(tl.int64)
    _keep(entries + last // BLOCK_SIZE * entries_stride + last % BLOCK_SIZE // STRIDE * SIZE + dims, entry, inside)


def pool(unpooled: Paged, position_bias: Tensor, turning: Turning, entries: Paged) -> None:
    assert turning.norm
    stride, num_gates, size = position_bias.shape
    _pool[(len(unpooled.batch.spans),)](
        unpooled.cache,
        unpooled.batch.spans,
        unpooled.batch.tables,
        position_bias,
        *turning.norm,
        turning.angles,
        float8.as_bytes(entries.cache),
        entries.batch.slots,
        unpooled.cache.stride(0),
        entries.cache.stride(0),
        BLOCK_SIZE=unpooled.cache.shape[3],
        STRIDE=stride,
        GATES=num_gates,
        **_shape_of(size, turning),
    )


@triton.jit
def _places(
    cache: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    is_seen: tl.tensor,
    block_stride: int,
    SLOTS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Return where some of a sequence's vectors start, in a cache whose blocks have `SLOTS` of them."""
    blocks = tl.load(table + indices // SLOTS, is_seen, 0).to(tl.int64)
    return cache + blocks * block_stride + indices % SLOTS * SIZE


@triton.jit
def _take_tile(
    query: tl.tensor,
    places: tl.tensor,
    is_seen: tl.tensor,
    scale: float,
    peak: tl.tensor,
    mass: tl.tensor,
    sums: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take some vectors into a running softmax. Other slots are never read, because they may hold anything."""
    dims = tl.arange(0, PADDED)[None, :]
    keys = _read(places[:, None] + dims, is_seen[:, None] & (dims < SIZE))
    scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
    scores = tl.where(is_seen[None, :], scores, -float("inf"))
    top = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - top[:, None])
    old = tl.exp2(peak - top)
    sums = tl.dot(weights.to(keys.dtype), keys, sums * old[:, None], input_precision="ieee")
    return top, mass * old + tl.sum(weights, 1), sums


@triton.jit(do_not_specialize=["num_heads", "width"])
def _attend_compressed(
    queries: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    spans: tl.tensor,
    entries: tl.tensor,
    entry_spans: tl.tensor,
    chosen: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    window_stride: int,
    entries_stride: int,
    num_heads: int,
    width: int,
    scale: float,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program has one token and `ROWS` heads. Both caches list a step's spans in the same order."""
    span = 4 * tl.program_id(0)
    if tl.load(spans + span + 1) == 0:
        return
    row = tl.load(spans + span).to(tl.int64)
    stop = tl.load(spans + span + 2) + 1
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, PADDED)[None, :]
    vectors = (row * num_heads + heads[:, None]) * SIZE + dims
    inside = (heads[:, None] < num_heads) & (dims < SIZE)
    query = tl.load(queries + vectors, inside, 0.0)
    peak, mass = _before_any(sinks, tl.minimum(heads, num_heads - 1))
    sums = tl.zeros((ROWS, PADDED), tl.float32)

    if entries is not None:
        entry_table = tables + tl.load(entry_spans + span + 3)
        count = stop // STRIDE
        if chosen is not None:
            count = tl.minimum(count, TOP_K)
        for start in range(0, count, TILE):
            at = start + tl.arange(0, TILE)
            is_seen = at < count
            if chosen is not None:
                at = tl.load(chosen + row * TOP_K + at, is_seen, 0)
            places = _places(entries, entry_table, at, is_seen, entries_stride, BLOCK_ENTRIES, SIZE)
            peak, mass, sums = _take_tile(query, places, is_seen, scale, peak, mass, sums, SIZE, PADDED)

    table = tables + tl.load(spans + span + 3)
    for start in range(tl.maximum(stop - width, 0), stop, TILE):
        at = start + tl.arange(0, TILE)
        places = _places(window, table, at, at < stop, window_stride, BLOCK_SIZE, SIZE)
        peak, mass, sums = _take_tile(query, places, at < stop, scale, peak, mass, sums, SIZE, PADDED)
    tl.store(out + vectors, sums / mass[:, None], inside)


def attend_compressed(
    queries: Tensor, sinks: Tensor, window: Paged, width: int, entries: Entries | None, out: Tensor
) -> None:
    _, num_heads, size = queries.shape
    cache, batch = entries.paged if entries else window
    chosen = entries.chosen if entries else None
    _attend_compressed[(len(batch.spans), triton.cdiv(num_heads, LATENT_ROWS))](
        queries,
        sinks,
        float8.as_bytes(window.cache),
        window.batch.spans,
        float8.as_bytes(cache) if entries else None,
        batch.spans,
        chosen,
        batch.tables,
        out,
        window.cache.stride(0),
        cache.stride(0),
        num_heads,
        width,
        math.log2(math.e) * size**-0.5,
        BLOCK_SIZE=window.cache.shape[3],
        BLOCK_ENTRIES=cache.shape[3],
        STRIDE=entries.stride if entries else 1,
        TOP_K=0 if chosen is None else chosen.shape[1],
        SIZE=size,
        PADDED=max(triton.next_power_of_2(size), 16),
        ROWS=LATENT_ROWS,
        TILE=_TILE,
        num_stages=2,
        enable_fp_fusion=False,
    )
