"""Paged attention, with one arithmetic for prompts and for decoding.

Positions are cut into segments, and those into tiles, both counted from position 0. Each segment gets
a softmax of its own, tile by tile, and the segments are then merged in order. A tile or a segment that
a row cannot see leaves its sums as they were, so it does not matter which rows share a program.

With many rows, a program merges its segments as it goes. With few, that would leave the GPU idle, so
the segments go to different programs and a second kernel merges them, by the same formula.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.batch import ATTENTION_ROWS, Batch
from baton.engine.torch.kernels.cuda import limits

SEGMENT = 512
MAX_SPREAD_ROWS = 32
_TILE_BYTES = 2**14  # of keys
_NUM_STAGES = 3
_SPREAD_PROGRAMS = 1024  # about as many as a spread step is given
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that two of them differ by 0


@triton.jit
def _merge(
    peak: tl.tensor, mass: tl.tensor, sums: tl.tensor, new_peak: tl.tensor, new_mass: tl.tensor, new_sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.maximum(peak, new_peak)
    old, new = tl.exp2(peak - top), tl.exp2(new_peak - top)
    return top, mass * old + new_mass * new, sums * old[:, None] + new_sums * new[:, None]


@triton.jit(do_not_specialize=["window", "num_segments"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    stats: tl.tensor,
    block_stride: int,
    head_stride: int,
    window: int,
    num_segments: int,
    scale: float,
    SHARING: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    """With `num_segments`, each segment's result goes to `parts` and `stats`, which have room for that many."""
    kv_head, span = tl.program_id(0), spans + 4 * tl.program_id(1)
    first_row, num_tokens, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    oldest, end = tl.maximum(position + 1 - window, 0), position + num_tokens
    tokens, dims = tl.arange(0, ROWS) // SHARING, tl.arange(0, PADDED)[None, :]
    vectors = ((first_row + tokens) * tl.num_programs(0) + kv_head) * SHARING + tl.arange(0, ROWS) % SHARING
    vectors, own, live = vectors.to(tl.int64), (position + tokens)[:, None], tokens < num_tokens
    inside = live[:, None] & (dims < HEAD_DIM)
    query = tl.load(queries + vectors[:, None] * HEAD_DIM + dims, inside, 0.0)

    all_peak, all_mass = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
    all_sums = tl.zeros((ROWS, PADDED), tl.float32)
    for segment in range(oldest // SEGMENT + tl.program_id(2), tl.cdiv(end, SEGMENT), tl.num_programs(2)):
        peak, mass = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
        sums = tl.zeros((ROWS, PADDED), tl.float32)
        first = tl.maximum(segment * SEGMENT, oldest // TILE * TILE)
        for start in range(first, tl.minimum((segment + 1) * SEGMENT, end), TILE):
            at = start + tl.arange(0, TILE)
            written = (at >= oldest) & (at < end)  # other slots are never read: they may hold anything
            blocks = tl.load(tables + table + at // BLOCK_SIZE, written, 0).to(tl.int64)
            rows = cache + (blocks * block_stride + kv_head * head_stride + at % BLOCK_SIZE * HEAD_DIM)[:, None] + dims
            keys = tl.load(rows, written[:, None] & (dims < HEAD_DIM), 0.0)
            values = tl.load(rows + BLOCK_SIZE * HEAD_DIM, written[:, None] & (dims < HEAD_DIM), 0.0)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
            scores = tl.where((at[None, :] <= own) & (at[None, :] > own - window), scores, -float("inf"))
            top = tl.maximum(peak, tl.max(scores, 1))
            weights, old = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
            peak, mass = top, mass * old + tl.sum(weights, 1)
            sums = tl.dot(weights.to(values.dtype), values, sums * old[:, None], input_precision="ieee")
        if num_segments > 0:
            part = vectors * num_segments + segment
            tl.store(stats + 2 * part, peak, live)
            tl.store(stats + 2 * part + 1, mass, live)
            tl.store(parts + part[:, None] * HEAD_DIM + dims, sums, inside)
        else:
            all_peak, all_mass, all_sums = _merge(all_peak, all_mass, all_sums, peak, mass, sums)
    if num_segments == 0:
        tl.store(out + vectors[:, None] * HEAD_DIM + dims, all_sums / tl.where(live, all_mass, 1.0)[:, None], inside)


@triton.jit(do_not_specialize=["window", "num_segments"])
def _merge_segments(
    parts: tl.tensor,
    stats: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    window: int,
    num_segments: int,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    row, dims = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    vector, position = (
        (row * tl.num_programs(0) + tl.program_id(0) + tl.arange(0, 1)).to(tl.int64),
        tl.load(positions + row),
    )
    peak, mass, sums = (
        tl.full((1,), _NO_PEAK, tl.float32),
        tl.zeros((1,), tl.float32),
        tl.zeros((1, PADDED), tl.float32),
    )
    for segment in tl.range(tl.maximum(position + 1 - window, 0) // SEGMENT, position // SEGMENT + 1, num_stages=4):
        part = vector * num_segments + segment
        new_sums = tl.load(parts + part[:, None] * HEAD_DIM + dims, dims < HEAD_DIM, 0.0)
        peak, mass, sums = _merge(peak, mass, sums, tl.load(stats + 2 * part), tl.load(stats + 2 * part + 1), new_sums)
    tl.store(out + vector[:, None] * HEAD_DIM + dims, sums / mass[:, None], dims < HEAD_DIM)


def attend(queries: Tensor, cache: Tensor, batch: Batch, window: int, out: Tensor) -> None:
    num_rows, num_heads, head_dim = queries.shape
    _, num_kv_heads, _, block_size, _ = cache.shape
    num_segments = -(-batch.max_positions // SEGMENT) if num_rows <= MAX_SPREAD_ROWS else 0
    spread = max(min(num_segments, _SPREAD_PROGRAMS // (num_kv_heads * len(batch.spans))), 1)
    parts = queries.new_empty((num_rows, num_heads, num_segments, head_dim), dtype=torch.float32)
    stats = parts.new_empty((num_rows, num_heads, num_segments, 2))
    sharing = num_heads // num_kv_heads
    padded = max(triton.next_power_of_2(head_dim), 16)
    tile = min(max(_TILE_BYTES // (padded * cache.element_size()), 16), 64)
    shape = {"HEAD_DIM": head_dim, "PADDED": padded, "SEGMENT": SEGMENT, "enable_fp_fusion": False}
    _attend[(num_kv_heads, len(batch.spans), spread)](
        queries,
        cache,
        batch.spans,
        batch.tables,
        out,
        parts,
        stats,
        *cache.stride()[:2],
        window,
        num_segments,
        math.log2(math.e) * head_dim**-0.5,
        SHARING=sharing,
        BLOCK_SIZE=block_size,
        ROWS=max(ATTENTION_ROWS, triton.next_power_of_2(sharing)),
        TILE=tile,
        num_warps=4,
        num_stages=_NUM_STAGES if limits.shared_bytes(cache.device) > 2**17 else 2,
        **shape,
    )
    if num_segments:
        _merge_segments[(num_heads, num_rows)](
            parts, stats, batch.positions, out, window, num_segments, num_warps=1, **shape
        )
