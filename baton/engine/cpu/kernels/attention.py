"""Paged attention, with one arithmetic for prompts and for decoding.

The cache is [pages, layers, kv heads, 2, PAGE * head_dim]. A page holds `PAGE` consecutive
positions of one sequence: keys as [head_dim, PAGE], then values as [PAGE, head_dim]. A score adds
over the head's dimensions in order, and an output adds over positions in order. Slots past a
row's position are selected out or never read, so whatever they hold cannot reach a result.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.formats import put_inputs
from baton.engine.cpu.kernels.jit import I64, Array, emitted, kernel
from baton.engine.cpu.kernels.tiles import LANES, PANEL, STRIP, TILE_ROWS, Sums, each_height, loop
from baton.engine.cpu.kernels.vector import (
    WIDTH,
    exp,
    keep_first,
    largest,
    load,
    maximum,
    prefetch_line,
    read_floats,
    splat,
    store,
    store_column,
    total,
)

PAGE = WIDTH
KEYS = 0
VALUES = 1
PAGES_AHEAD = 3 * STRIP // PAGE  # how far past its last page a sequence's table may be read, to no effect
_RUN = 4 * STRIP  # positions whose values stay in the first-level cache while every row adds them


def _page(b: ir.IRBuilder, head: list[Any], index: ir.Value, part: int) -> ir.Value:
    cache, pages, table, layer, kv_head = head
    return cache.at(b.load(pages.at(b.add(table, index))), layer, kv_head, part)


@emitted(types.void)
def _score(
    b: ir.IRBuilder, head: list[Any], queries: Array, scores: Array, rows: list[ir.Value], position: ir.Value
) -> None:
    """Score `PANEL` positions for some rows, and prefetch the keys and values two strips on."""
    row, num_rows = rows
    first_page = b.udiv(position, I64(PAGE))
    strip = b.udiv(position, I64(STRIP))
    indices = [b.add(first_page, I64(p)) for p in range(PANEL // PAGE)]
    keys = [_page(b, head, index, KEYS) for index in indices]
    aheads = [_page(b, head, b.add(index, I64(2 * STRIP // PAGE)), KEYS) for index in indices]
    for height in each_height(b, num_rows, TILE_ROWS):
        sums = Sums(b, height, 2)
        with loop(b, queries.size(0)) as part, loop(b, STRIP) as k:
            at = b.mul(b.add(b.mul(part, I64(STRIP)), k), I64(PAGE))
            for ahead in aheads:
                prefetch_line(b, b.gep(ahead, [b.mul(at, I64(2))]))
            lanes = [b.gep(page, [b.add(at, I64(lane))]) for page in keys for lane in range(0, PAGE, LANES)]
            sums.add_products(queries.at(part, row, k), [read_floats(b, p, head[0].dtype, LANES) for p in lanes])
        sums.store(scores.at(strip, row, b.urem(position, I64(STRIP))), STRIP)


@emitted(types.void)
def _add_values(
    b: ir.IRBuilder, head: list[Any], scores: Array, outputs: Array, rows: list[ir.Value], span: list[ir.Value]
) -> None:
    """Add the weighted values of some positions to `PANEL` dimensions of some rows' outputs."""
    row, num_rows = rows
    start, stop, dim = span
    head_dim = b.mul(outputs.size(0), I64(STRIP))
    first = outputs.at(b.udiv(dim, I64(STRIP)), row, b.urem(dim, I64(STRIP)))
    end_page = b.udiv(b.add(stop, I64(PAGE - 1)), I64(PAGE))
    for height in each_height(b, num_rows, TILE_ROWS):
        sums = Sums(b, height, 2)
        sums.load(first, STRIP)
        with loop(b, end_page, b.udiv(start, I64(PAGE))) as index:
            base = b.mul(index, I64(PAGE))
            values = b.gep(_page(b, head, index, VALUES), [dim])
            weights = scores.at(b.udiv(base, I64(STRIP)), row, b.urem(base, I64(STRIP)))
            low, high = b.sub(start, base), b.sub(stop, base)
            low = b.select(b.icmp_signed(">", low, I64(0)), low, I64(0))
            with loop(b, b.select(b.icmp_signed("<", high, I64(PAGE)), high, I64(PAGE)), low) as slot:
                lanes = [b.gep(values, [b.add(b.mul(slot, head_dim), I64(at))]) for at in (0, LANES)]
                sums.add_products(b.gep(weights, [slot]), [read_floats(b, p, head[0].dtype, LANES) for p in lanes])
        sums.store(first, STRIP)


@kernel
def _exponentiate(scores: np.ndarray, row: int, start: int, length: int) -> float:
    """Replace a row's scores from `start` up to `length` with e ** (score - their maximum). Returns their sum."""
    first, last = start // STRIP, (length - 1) // STRIP
    for at in range(start % STRIP):
        scores[first, row, at] = -np.inf
    for at in (0, WIDTH):
        store(keep_first(load(scores, last, row, at), length - last * STRIP - at, -np.inf), scores, last, row, at)
    peaks = splat(-np.inf)
    for strip in range(first, last + 1):
        peaks = maximum(maximum(load(scores, strip, row, 0), load(scores, strip, row, WIDTH)), peaks)
    peak = splat(largest(peaks))
    sums = splat(0.0)
    for strip in range(first, last + 1):
        low, high = exp(load(scores, strip, row, 0) - peak), exp(load(scores, strip, row, WIDTH) - peak)
        store(low, scores, strip, row, 0)
        store(high, scores, strip, row, WIDTH)
        sums += low + high
    return total(sums)


@kernel
def attend(head: Any, qkv: np.ndarray, span: Any, window: int, sharing: int, scratch: Any, out: Any) -> None:
    """Attention of a `span` (first row, tokens, first position) of tokens, for the query heads of one KV head.

    `head` is (cache, pages, the sequence's offset in pages, layer, KV head), and `sharing` query
    heads share it. Row `token * sharing + i` of the scratch arrays belongs to the i-th of them.
    """
    first_row, num_tokens, position = span
    queries, scores, outputs, sums = scratch
    num_parts = len(queries)
    num_rows = num_tokens * sharing
    for row in range(num_rows):
        first_part = (head[4] * sharing + row % sharing) * num_parts
        for part in range(num_parts):
            for at in (0, WIDTH):
                store(load(qkv, first_row + row // sharing, (first_part + part) * STRIP + at), queries, part, row, at)
                store(splat(0.0), outputs, part, row, at)

    oldest = max(position + 1 - window, 0)
    for start in range(oldest // PANEL * PANEL, position + num_tokens, PANEL):
        for row in range(0, num_rows, TILE_ROWS):
            _score(head, queries, scores, (row, min(TILE_ROWS, num_rows - row)), start)
    for row in range(num_rows):
        length = position + row // sharing + 1
        sums[row] = _exponentiate(scores, row, max(length - window, 0), length)

    # All rows add the positions that all can see in runs. Each other position goes to the rows that see it.
    start = oldest
    while start < position + num_tokens:
        stop = min(start + _RUN, position + 1) if position + num_tokens - window <= start <= position else start + 1
        end_row = min(start - position + window, num_tokens) * sharing
        for row in range(max(start - position, 0) * sharing, end_row, TILE_ROWS):
            for dim in range(0, num_parts * STRIP, PANEL):
                _add_values(head, scores, outputs, (row, min(TILE_ROWS, end_row - row)), (start, stop, dim))
        start = stop

    for row in range(num_rows):
        first_part = (head[4] * sharing + row % sharing) * num_parts
        divisor = splat(sums[row])
        for part in range(num_parts):
            low, high = load(outputs, part, row, 0) / divisor, load(outputs, part, row, WIDTH) / divisor
            put_inputs(low, high, out, first_part + part, first_row + row // sharing)


@kernel
def rotate_and_cache(
    qkv: np.ndarray, row: int, angles: np.ndarray, position: int, num_heads: int, scale: float, where: Any
) -> None:
    """Rotate and scale a row's queries in place, and write its rotated keys and its values to the cache.

    `angles` is [positions, (cos, sin), head_dim / 2], and `where` is (cache, page, layer).
    """
    cache, page, layer = where
    half = angles.shape[2]
    num_kv_heads = cache.shape[2]
    slot = position % PAGE
    for index in range(num_heads + num_kv_heads):
        for dim in range(0, half, WIDTH):
            at = 2 * half * index + dim
            cos, sin = load(angles, position, 0, dim), load(angles, position, 1, dim)
            x = load(qkv, row, at)
            y = load(qkv, row, at + half)
            x, y = x * cos - y * sin, y * cos + x * sin
            if index < num_heads:
                store(x * splat(scale), qkv, row, at)
                store(y * splat(scale), qkv, row, at + half)
            else:
                store_column(x, cache, page, layer, index - num_heads, KEYS, dim * PAGE + slot)
                store_column(y, cache, page, layer, index - num_heads, KEYS, (dim + half) * PAGE + slot)
    for index in range(num_kv_heads):
        for dim in range(0, 2 * half, WIDTH):
            value = load(qkv, row, 2 * half * (num_heads + num_kv_heads + index) + dim)
            store(value, cache, page, layer, index, VALUES, 2 * half * slot + dim)
