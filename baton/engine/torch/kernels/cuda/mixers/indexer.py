"""The indexer of sparse attention: it keeps a small key for each entry, scores them all, and chooses the best.

An entry stands for `stride` tokens, so the row at position p can choose among the first (p + 1) // stride. A program
has one row, and tiles count from entry 0. So a score does not depend on the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.runner import MAX_INDEX_SCORES
from baton.engine.torch.kernels.batch import Batch
from baton.engine.torch.kernels.cuda import float8
from baton.engine.torch.kernels.cuda.mixers.attention import _read
from baton.engine.torch.kernels.cuda.rows import _keep, _turn
from baton.engine.torch.kernels.interface import Gains, query_dtype

_TILES = {2: 64, 4: 16}  # the entries that a program scores at a time, by the bytes of a query's values
_SCORING_PROGRAMS = 1024  # about as many as a step of few rows is given
_CHOOSING_TILE = 1024
_CHOOSING_LAUNCH = {"num_warps": 8, "maxnreg": 128}  # left to itself, ptxas takes fewer registers and spills on sm_89
_NO_TABLE = -1  # of a row of padding


@triton.jit
def _index_and_cache(
    queries: tl.tensor,
    keys: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    angles: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    block_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    TURNED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """A program has one query. The one after the last head has the row's key."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, PADDED_HALF)
    inside = dims < HALF
    position = tl.load(positions + row)
    slot = tl.load(slots + row).to(tl.int64)
    if head < HEADS:
        at = (row * HEADS + head) * 2 * HALF + dims
        x = tl.load(queries + at, inside, 0.0).to(tl.float32)
        y = tl.load(queries + at + HALF, inside, 0.0).to(tl.float32)
        x, y = _turn(x, y, angles, position, dims, TURNED)
        tl.store(out + at, x, inside)
        tl.store(out + at + HALF, y, inside)
    elif slot >= 0:
        x = tl.load(keys + row * 2 * HALF + dims, inside, 0.0).to(tl.float32)
        y = tl.load(keys + row * 2 * HALF + HALF + dims, inside, 0.0).to(tl.float32)
        mean = tl.sum(x + y) / (2 * HALF)
        x, y = tl.where(inside, x - mean, 0.0), tl.where(inside, y - mean, 0.0)
        inverse = tl.rsqrt(tl.sum(x * x + y * y) / (2 * HALF) + eps)
        x = x * inverse * tl.load(gains + dims, inside, 0.0) + tl.load(bias + dims, inside, 0.0)
        y = y * inverse * tl.load(gains + HALF + dims, inside, 0.0) + tl.load(bias + HALF + dims, inside, 0.0)
        x, y = _turn(x, y, angles, position, dims, TURNED)
        cached = cache + slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * 2 * HALF + dims
        _keep(cached, x, inside)
        _keep(cached + HALF, y, inside)


def index_and_cache(
    queries: Tensor, keys: Tensor, norm: Gains, bias: Tensor, angles: Tensor, cache: Tensor, batch: Batch
) -> Tensor:
    num_rows, num_heads, size = queries.shape
    out = torch.empty_like(queries, dtype=query_dtype(cache))
    _index_and_cache[(num_rows, num_heads + 1)](
        queries,
        keys,
        norm.values,
        bias,
        angles,
        batch.positions,
        batch.slots,
        out,
        float8.as_bytes(cache),
        cache.stride(0),
        norm.eps,
        HEADS=num_heads,
        HALF=size // 2,
        PADDED_HALF=triton.next_power_of_2(size // 2),
        TURNED=angles.shape[2],
        BLOCK_SIZE=cache.shape[3],
        num_warps=1,
        enable_fp_fusion=False,
    )
    return out


@triton.jit
def _find_tables(spans: tl.tensor, row_tables: tl.tensor) -> None:
    """Give each row of a span the place where its sequence starts in the batch's tables."""
    span = spans + 4 * tl.program_id(0)
    first_row = tl.load(span)
    for row in range(first_row, first_row + tl.load(span + 1)):
        tl.store(row_tables + row, tl.load(span + 3))


@triton.jit(do_not_specialize=["first_row", "max_entries"])
def _score_entries(
    queries: tl.tensor,
    head_weights: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    row_tables: tl.tensor,
    tables: tl.tensor,
    scores: tl.tensor,
    block_stride: int,
    first_row: int,
    max_entries: int,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The programs of a row take its tiles in turn. `scores` starts with `first_row`."""
    row = first_row + tl.program_id(0).to(tl.int64)
    table = tl.load(row_tables + row)
    count = (tl.load(positions + row) + 1) // STRIDE
    if count <= TOP_K or table < 0:
        return
    heads, dims = tl.arange(0, PADDED_HEADS), tl.arange(0, PADDED)[None, :]
    vectors = (row * HEADS + heads)[:, None]
    query = tl.load(queries + vectors * SIZE + dims, (heads < HEADS)[:, None] & (dims < SIZE), 0.0)
    weights = tl.load(head_weights + row * HEADS + heads, heads < HEADS, 0.0)
    for start in range(tl.program_id(1) * TILE, count, tl.num_programs(1) * TILE):
        at = start + tl.arange(0, TILE)
        blocks = tl.load(tables + table + at // BLOCK_SIZE, at < count, 0).to(tl.int64)
        kept = cache + (blocks * block_stride + at % BLOCK_SIZE * SIZE)[:, None]
        keys = _read(kept + dims, (at < count)[:, None] & (dims < SIZE))
        products = tl.dot(keys, tl.trans(query), input_precision="ieee")
        totals = tl.sum(tl.maximum(products, 0.0) * weights[None, :], 1)
        tl.store(scores + (row - first_row) * max_entries + at, totals, at < count)


@triton.jit
def _ordered(scores: tl.tensor, at: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Load scores as unsigned numbers that sort as the floats do. Both zeros get the same."""
    bits = tl.load(scores + at, at < count, 0.0).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.uint32, bitcast=True) ^ (1 << 31)


@triton.jit(do_not_specialize=["first_row", "max_entries"])
def _choose_entries(
    scores: tl.tensor,
    positions: tl.tensor,
    chosen: tl.tensor,
    first_row: int,
    max_entries: int,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Find the lowest score that a row takes, a byte at a time, and then list the entries."""
    row = first_row + tl.program_id(0).to(tl.int64)
    count = (tl.load(positions + row) + 1) // STRIDE
    own = scores + (row - first_row) * max_entries
    listed = chosen + row * TOP_K
    if count <= TOP_K:
        for start in range(0, count, TILE):
            at = start + tl.arange(0, TILE)
            tl.store(listed + at, at, at < count)
        return
    lowest = tl.zeros((), tl.uint32)  # its bytes so far
    num_ties = tl.full((), TOP_K, tl.int32)  # how many of the entries whose scores start with those bytes are taken
    for shift in tl.static_range(24, -8, -8):
        counts = tl.zeros((256,), tl.int32)
        for start in range(0, count, TILE):
            at = start + tl.arange(0, TILE)
            digits = _ordered(own, at, count) >> shift
            counts += tl.histogram((digits & 255).to(tl.int32), 256, (at < count) & (digits >> 8 == lowest))
        is_too_high = tl.cumsum(counts, 0, reverse=True) < num_ties  # all entries from such a byte up are too few
        num_ties -= tl.sum(tl.where(is_too_high, counts, 0))
        lowest = lowest << 8 | (255 - tl.sum(is_too_high.to(tl.int32))).to(tl.uint32)
    place = tl.zeros((), tl.int32)
    for start in range(0, count, TILE):
        at = start + tl.arange(0, TILE)
        ordered = _ordered(own, at, count)
        is_tie = (at < count) & (ordered == lowest)
        is_taken = ((at < count) & (ordered > lowest)) | (is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= num_ties))
        tl.store(listed + place + tl.cumsum(is_taken.to(tl.int32), 0) - 1, at, is_taken)
        place += tl.sum(is_taken.to(tl.int32))
        num_ties -= tl.sum(is_tie.to(tl.int32))


def choose_entries(
    queries: Tensor, head_weights: Tensor, cache: Tensor, batch: Batch, top_k: int, stride: int = 1
) -> Tensor:
    num_rows, num_heads, size = queries.shape
    max_entries = max(batch.max_positions // stride, 1)
    tile = _TILES[queries.element_size()]
    row_tables = batch.positions.new_full((num_rows,), _NO_TABLE)
    _find_tables[(len(batch.spans),)](batch.spans, row_tables, num_warps=1)
    chosen = batch.positions.new_empty(num_rows, top_k)
    scores = head_weights.new_empty(min(max(MAX_INDEX_SCORES // max_entries, 1), num_rows), max_entries)
    for first_row in range(0, num_rows, len(scores)):
        count = min(num_rows - first_row, len(scores))
        _score_entries[(count, min(triton.cdiv(_SCORING_PROGRAMS, count), triton.cdiv(max_entries, tile)))](
            queries,
            head_weights,
            float8.as_bytes(cache),
            batch.positions,
            row_tables,
            batch.tables,
            scores,
            cache.stride(0),
            first_row,
            max_entries,
            HEADS=num_heads,
            PADDED_HEADS=max(triton.next_power_of_2(num_heads), 16),
            SIZE=size,
            PADDED=max(triton.next_power_of_2(size), 16),
            BLOCK_SIZE=cache.shape[3],
            STRIDE=stride,
            TOP_K=top_k,
            TILE=tile,
            enable_fp_fusion=False,
        )
        _choose_entries[(count,)](
            scores, batch.positions, chosen, first_row, max_entries, stride, top_k, _CHOOSING_TILE, **_CHOOSING_LAUNCH
        )
    return chosen
