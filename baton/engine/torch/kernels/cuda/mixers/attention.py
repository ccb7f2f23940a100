"""Paged attention, with one arithmetic for prompts and for decoding.

Positions are cut into segments, and those into tiles, both counted from position 0. Each segment gets
a softmax of its own, tile by tile, and the segments are then merged in order. A tile or a segment that
a row cannot see leaves its sums as they were, so it does not matter which rows share a program.

With many rows, a program merges its segments as it goes. With few, that would leave the GPU idle, so
the segments go to different programs and a second kernel merges them, by the same formula.

A latent is a key's first part and its value at once. The rest of that key, `ROTATED` wide, follows it.
A key that is wider than its value is read in the same two parts, and the value is kept padded to the key's width.

In sparse attention, the places in a row's list of chosen positions take the part of the positions.

A token of an image may see some later positions too, which `num_ahead` counts. Its window still starts where it did.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.batch import ATTENTION_ROWS, LATENT_ROWS, Batch, attention_rows, latent_sharing
from baton.engine.torch.kernels.cuda import float8, limits
from baton.engine.torch.kernels.cuda.tuning import launch_best
from baton.models.architecture import NO_WINDOW

SEGMENT = 512
MAX_SPREAD_ROWS = 32
_TILE_BYTES = 2**14  # of keys
_NUM_STAGES = 3
_SPREAD_PROGRAMS = 1024  # about as many as a spread step is given
_NO_PEAK = tl.constexpr(-1e30)  # finite, so that two of them differ by 0
_ALL_SPANS, _ONE_TOKEN, _MORE_TOKENS = map(tl.constexpr, range(3))
_DECODING_ROWS = 16  # the lowest tile that tensor cores have
_MAX_DECODING_STEP = 512  # larger steps are mostly prompts
_LOG2_E = tl.constexpr(math.log2(math.e))


class Plan(NamedTuple):
    """With `decoding_warps`, spans of one token get a launch of their own, whose tiles have fewer rows."""

    num_warps: int
    num_stages: int
    decoding_warps: int = 0
    decoding_stages: int = 0


def plans_beside(default: Plan, num_rows: int) -> list[Plan]:
    """What `baton tune` tries."""
    if num_rows > _MAX_DECODING_STEP:
        return [Plan(warps, stages) for warps in (4, 8) for stages in (2, 3, 4)]
    return [Plan(*default[:2], warps, stages) for warps in (1, 2, 4) for stages in (2, 3)]


@triton.jit
def _merge(
    peak: tl.tensor, mass: tl.tensor, sums: tl.tensor, new_peak: tl.tensor, new_mass: tl.tensor, new_sums: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.maximum(peak, new_peak)
    old, new = tl.exp2(peak - top), tl.exp2(new_peak - top)
    return top, mass * old + new_mass * new, sums * old[:, None] + new_sums * new[:, None]


@triton.jit
def _before_any(sinks: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The peak and mass that the segments are merged into."""
    if sinks is None:
        peak, mass = tl.full(heads.shape, _NO_PEAK, tl.float32), tl.zeros(heads.shape, tl.float32)
    else:
        peak, mass = tl.load(sinks + heads) * _LOG2_E, tl.full(heads.shape, 1, tl.float32)
    return peak, mass


@triton.jit
def _read(places: tl.tensor, written: tl.tensor) -> tl.tensor:
    kept = tl.load(places, written, 0.0)
    return float8.widen(kept) if kept.dtype == tl.int8 else kept


@triton.jit(do_not_specialize=["window", "num_segments"])
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    sinks: tl.tensor,
    kv_scales: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    chosen: tl.tensor,
    num_ahead: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    stats: tl.tensor,
    block_stride: int,
    head_stride: int,
    window: int,
    num_segments: int,
    scale: float,
    SHARING: tl.constexpr,
    HEADS_PER_SCALE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    ROTATED: tl.constexpr,
    PADDED_ROTATED: tl.constexpr,
    IS_LATENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    SEGMENT: tl.constexpr,
    SPANS: tl.constexpr,
    SPREAD: tl.constexpr,
    FRUGAL: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """If `SPREAD`, each segment's result goes to `parts` and `stats`, which have room for `num_segments`."""
    kv_head, span = tl.program_id(0), spans + 4 * tl.program_id(1)
    first_row, num_tokens, position, table = tl.load(span), tl.load(span + 1), tl.load(span + 2), tl.load(span + 3)
    if SPANS != _ALL_SPANS and (num_tokens == 1) != (SPANS == _ONE_TOKEN):
        return
    if chosen is not None:
        position = tl.minimum(position, TOP_K - 1)
    oldest, end = tl.maximum(position + 1 - window, 0), position + num_tokens
    tokens, dims = tl.arange(0, ROWS) // SHARING, tl.arange(0, PADDED)[None, :]
    vectors = ((first_row + tokens) * tl.num_programs(0) + kv_head) * SHARING + tl.arange(0, ROWS) % SHARING
    vectors, own, live = vectors.to(tl.int64), (position + tokens)[:, None], tokens < num_tokens
    last = own
    if num_ahead is not None:  # the span's last token sees furthest
        last += tl.load(num_ahead + first_row + tokens, live, 0)[:, None]
        end += tl.load(num_ahead + first_row + num_tokens - 1, num_tokens > 0, 0)
    inside = live[:, None] & (dims < HEAD_DIM)
    query = tl.load(queries + vectors[:, None] * (HEAD_DIM + ROTATED) + dims, inside, 0.0)
    if ROTATED > 0:
        more = HEAD_DIM + tl.arange(0, PADDED_ROTATED)[None, :]
        rotated = tl.load(
            queries + vectors[:, None] * (HEAD_DIM + ROTATED) + more, live[:, None] & (more < HEAD_DIM + ROTATED), 0.0
        )

    if kv_scales is not None:  # in float32, since a query times a small scale could vanish in float16
        scale *= tl.load(kv_scales + 2 * (kv_head * SHARING // HEADS_PER_SCALE))
    all_peak, all_mass = _before_any(sinks, kv_head * SHARING + tl.arange(0, ROWS) % SHARING)
    all_sums = tl.zeros((ROWS, PADDED), tl.float32)
    first_segment = oldest // SEGMENT + tl.program_id(2)
    for segment in tl.range(first_segment, tl.cdiv(end, SEGMENT), tl.num_programs(2), disable_licm=FRUGAL):
        peak, mass = tl.full((ROWS,), _NO_PEAK, tl.float32), tl.zeros((ROWS,), tl.float32)
        sums = tl.zeros((ROWS, PADDED), tl.float32)
        first = tl.maximum(segment * SEGMENT, oldest // TILE * TILE)
        for start in range(first, tl.minimum((segment + 1) * SEGMENT, end), TILE):
            at = start + tl.arange(0, TILE)
            written = (at >= oldest) & (at < end)  # other slots are never read: they may hold anything
            read = at if chosen is None else tl.load(chosen + first_row.to(tl.int64) * TOP_K + at, written, 0)
            blocks = tl.load(tables + table + read // BLOCK_SIZE, written, 0).to(tl.int64)
            rows = (
                cache
                + (blocks * block_stride + kv_head * head_stride + read % BLOCK_SIZE * (HEAD_DIM + ROTATED))[:, None]
            )
            keys = _read(rows + dims, written[:, None] & (dims < HEAD_DIM))
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if ROTATED > 0:
                rest = _read(rows + more, written[:, None] & (more < HEAD_DIM + ROTATED))
                scores = tl.dot(rotated, tl.trans(rest), scores, input_precision="ieee")
            if IS_LATENT:
                values = keys
            else:
                values = _read(rows + dims + BLOCK_SIZE * (HEAD_DIM + ROTATED), written[:, None] & (dims < HEAD_DIM))
            scores *= scale
            scores = tl.where((at[None, :] <= last) & (at[None, :] > own - window), scores, -float("inf"))
            top = tl.maximum(peak, tl.max(scores, 1))
            weights, old = tl.exp2(scores - top[:, None]), tl.exp2(peak - top)
            peak, mass = top, mass * old + tl.sum(weights, 1)
            sums = tl.dot(weights.to(values.dtype), values, sums * old[:, None], input_precision="ieee")
        if SPREAD:
            part = vectors * num_segments + segment
            tl.store(stats + 2 * part, peak, live)
            tl.store(stats + 2 * part + 1, mass, live)
            tl.store(parts + part[:, None] * HEAD_DIM + dims, sums, inside)
        else:
            all_peak, all_mass, all_sums = _merge(all_peak, all_mass, all_sums, peak, mass, sums)
    if not SPREAD:
        outputs = all_sums / tl.where(live, all_mass, 1.0)[:, None]
        if kv_scales is not None:
            outputs *= tl.load(kv_scales + 2 * (kv_head * SHARING // HEADS_PER_SCALE) + 1)
        tl.store(out + vectors[:, None] * HEAD_DIM + dims, outputs, inside)


@triton.jit(do_not_specialize=["window", "num_segments"])
def _merge_segments(
    parts: tl.tensor,
    stats: tl.tensor,
    sinks: tl.tensor,
    kv_scales: tl.tensor,
    positions: tl.tensor,
    num_ahead: tl.tensor,
    out: tl.tensor,
    window: int,
    num_segments: int,
    HEADS_PER_SCALE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    row, dims = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    vector, position = (
        (row * tl.num_programs(0) + tl.program_id(0) + tl.arange(0, 1)).to(tl.int64),
        tl.load(positions + row),
    )
    last = position if num_ahead is None else position + tl.load(num_ahead + row)
    peak, mass = _before_any(sinks, tl.program_id(0) + tl.arange(0, 1))
    sums = tl.zeros((1, PADDED), tl.float32)
    for segment in tl.range(tl.maximum(position + 1 - window, 0) // SEGMENT, last // SEGMENT + 1, num_stages=4):
        part = vector * num_segments + segment
        new_sums = tl.load(parts + part[:, None] * HEAD_DIM + dims, dims < HEAD_DIM, 0.0)
        peak, mass, sums = _merge(peak, mass, sums, tl.load(stats + 2 * part), tl.load(stats + 2 * part + 1), new_sums)
    outputs = sums / mass[:, None]
    if kv_scales is not None:
        outputs *= tl.load(kv_scales + 2 * (tl.program_id(0) // HEADS_PER_SCALE) + 1)
    tl.store(out + vector[:, None] * HEAD_DIM + dims, outputs, dims < HEAD_DIM)


def attend(
    queries: Tensor,
    cache: Tensor,
    batch: Batch,
    window: int,
    scale: float,
    out: Tensor,
    sinks: Tensor | None = None,
    kv_scales: Tensor | None = None,
    chosen: Tensor | None = None,
    num_ahead: Tensor | None = None,
) -> None:
    num_rows, num_heads, head_dim = out.shape
    _, num_groups, num_parts, block_size, width = cache.shape
    block_stride, head_stride = cache.stride()[:2]
    rows = max(attention_rows(width), triton.next_power_of_2(num_heads // num_groups))
    rotated = width - head_dim
    is_latent = num_parts == 1
    if is_latent:  # groups of heads all read the one latent
        num_groups = num_heads // latent_sharing(num_heads)
        head_stride = 0
        rows = LATENT_ROWS
    top_k = None if chosen is None else chosen.shape[1]
    num_segments = -(-(top_k or batch.max_positions) // SEGMENT) if num_rows <= MAX_SPREAD_ROWS else 0
    spread = max(min(num_segments, _SPREAD_PROGRAMS // (num_groups * len(batch.spans))), 1)
    parts = queries.new_empty((num_rows, num_heads, num_segments, head_dim), dtype=torch.float32)
    stats = parts.new_empty((num_rows, num_heads, num_segments, 2))
    padded = max(triton.next_power_of_2(head_dim), 16)
    is_frugal = limits.lacks_registers(cache.device)
    tile = min(max(_TILE_BYTES // (1 + is_frugal) // (padded * queries.element_size()), 16), 64)
    shape = {"HEAD_DIM": head_dim, "PADDED": padded, "SEGMENT": SEGMENT, "enable_fp_fusion": False}
    shape["HEADS_PER_SCALE"] = num_heads // cache.shape[1]
    sharing = num_heads // num_groups

    def launch_for(spans: tl.constexpr, rows: int, num_warps: int, num_stages: int, target: Tensor) -> None:
        _attend[(num_groups, len(batch.spans), spread)](
            queries,
            float8.as_bytes(cache),
            sinks,
            kv_scales,
            batch.spans,
            batch.tables,
            chosen,
            num_ahead,
            target,
            parts,
            stats,
            block_stride,
            head_stride,
            window,
            num_segments,
            math.log2(math.e) * scale,
            SHARING=sharing,
            ROTATED=rotated,
            PADDED_ROTATED=max(triton.next_power_of_2(rotated), 16),
            IS_LATENT=is_latent,
            BLOCK_SIZE=block_size,
            ROWS=rows,
            TILE=tile,
            SPANS=spans,
            FRUGAL=is_frugal,
            TOP_K=top_k,
            SPREAD=num_segments > 0,
            num_warps=num_warps,
            num_stages=num_stages,
            **shape,
        )

    def launch(plan: Plan, target: Tensor) -> None:
        launch_for(_MORE_TOKENS if plan.decoding_warps else _ALL_SPANS, rows, plan.num_warps, plan.num_stages, target)
        if plan.decoding_warps:
            low = max(_DECODING_ROWS, triton.next_power_of_2(sharing))
            launch_for(_ONE_TOKEN, low, plan.decoding_warps, plan.decoding_stages, target)
        if num_segments:
            positions = batch.positions.clamp(max=top_k - 1) if top_k else batch.positions
            _merge_segments[(num_heads, num_rows)](
                parts, stats, sinks, kv_scales, positions, num_ahead, target, window, num_segments, num_warps=1, **shape
            )

    num_stages = 2 if is_frugal else _NUM_STAGES
    query_size = padded if is_latent else padded + rotated
    default = Plan(8 if rows * query_size > ATTENTION_ROWS * 128 else 4, num_stages)
    site = f"attention of {max(triton.next_power_of_2(num_rows), 16)} rows, {num_heads} heads, on {cache.dtype}"
    site += (
        f" {tuple(cache.shape[1:])}" + f" within {window}" * (window < NO_WINDOW) + " with sinks" * (sinks is not None)
    )
    site += f" over {top_k} chosen" * bool(top_k)
    launch_best(site, [default, *plans_beside(default, num_rows)], launch, out)
