"""Paged attention, with one arithmetic for prompts and for decoding.

The cache is [pages, layers, kv heads, 2, PAGE * head_dim]. A page holds `PAGE` consecutive
positions of one sequence: keys as [head_dim, PAGE], then values as [PAGE, head_dim]. A score adds
over the head's dimensions in order, and an output adds over positions in order. Slots past the
last that a row sees are selected out or never read, so whatever they hold cannot reach a result.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import I64, Array, emitted, inlined, kernel
from baton.engine.cpu.kernels.base.tiles import LANES, PANEL, STRIP, TILE_ROWS, Sums, each_height, loop
from baton.engine.cpu.kernels.base.vector import (
    WIDTH,
    exp,
    keep_first,
    largest,
    load,
    maximum,
    prefetch_line,
    read_floats,
    sigmoid,
    splat,
    store,
    store_column,
    total,
)
from baton.engine.cpu.kernels.linear.inputs import put_inputs
from baton.engine.cpu.kernels.norms import inverse_rms
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of

PAGE = WIDTH
KEYS = 0
VALUES = 1
PAGES_AHEAD = 3 * STRIP // PAGE  # how far past its last page a sequence's table may be read, to no effect
_RUN = 4 * STRIP  # positions whose values stay in the first-level cache while every row adds them


class HeadNorms(NamedTuple):
    gains: np.ndarray  # [the first heads of a row, padded head_dim]; no rows if there are no norms of single heads
    head_dim: int
    eps: float


class Layer(NamedTuple):
    """Where a layer keeps what it keeps."""

    cache: np.ndarray
    table: int  # which of the step's tables is that cache's
    number: int  # among the cache's layers


class Rotation(NamedTuple):
    qkv: np.ndarray  # [rows, (heads + 2 * kv heads) * head_dim], and then any gates
    norms: HeadNorms
    angles: np.ndarray  # [positions, (cos, sin), the start of half a head]: the rest is not turned
    num_heads: int
    scale: float  # of the queries
    kv_scales: np.ndarray  # [kv heads, (keys, values)], which are kept divided by these; empty for none
    layer: Layer


class Attending(NamedTuple):
    qkv: np.ndarray
    layer: Layer
    window: int
    num_ahead: np.ndarray | None  # [rows]: the later tokens that each sees. None in a layer that is always causal
    sharing: int  # query heads of one task
    sinks: np.ndarray  # [heads]; -inf for none
    first_gate: int  # a column of `qkv`; 0 for no gates
    value_scales: np.ndarray  # [heads]: what each one's values were divided by
    # Scratch, by thread. Row `token * sharing + i` belongs to the i-th of those heads.
    queries: np.ndarray
    scores: np.ndarray
    outputs: np.ndarray
    sums: np.ndarray
    target: np.ndarray  # in strips


def _page(b: ir.IRBuilder, head: list[Any], index: ir.Value, part: ir.Value | int) -> ir.Value:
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
    head_dim = b.udiv(head[0].size(4), I64(PAGE))
    last_part = b.sub(head[0].size(3), I64(1))  # the values, or a latent
    first = outputs.at(b.udiv(dim, I64(STRIP)), row, b.urem(dim, I64(STRIP)))
    end_page = b.udiv(b.add(stop, I64(PAGE - 1)), I64(PAGE))
    for height in each_height(b, num_rows, TILE_ROWS):
        sums = Sums(b, height, 2)
        sums.load(first, STRIP)
        with loop(b, end_page, b.udiv(start, I64(PAGE))) as index:
            base = b.mul(index, I64(PAGE))
            values = b.gep(_page(b, head, index, last_part), [dim])
            weights = scores.at(b.udiv(base, I64(STRIP)), row, b.urem(base, I64(STRIP)))
            low, high = b.sub(start, base), b.sub(stop, base)
            low = b.select(b.icmp_signed(">", low, I64(0)), low, I64(0))
            with loop(b, b.select(b.icmp_signed("<", high, I64(PAGE)), high, I64(PAGE)), low) as slot:
                lanes = [b.gep(values, [b.add(b.mul(slot, head_dim), I64(at))]) for at in (0, LANES)]
                sums.add_products(b.gep(weights, [slot]), [read_floats(b, p, head[0].dtype, LANES) for p in lanes])
        sums.store(first, STRIP)


@emitted(types.int64)
def _last_seen(
    b: ir.IRBuilder, num_ahead: Array | None, first_row: ir.Value, position: ir.Value, token: ir.Value
) -> ir.Value:
    """Return the last position that a token of a span sees. It is never less for a later token."""
    own = b.add(position, token)
    return own if num_ahead is None else b.add(own, b.load(num_ahead.at(b.add(first_row, token))))


@kernel
def _exponentiate(scores: np.ndarray, row: int, start: int, length: int, sink: float) -> float:
    """Replace a row's scores from `start` up to `length` with e ** (score - their maximum).

    Returns their sum. The sink counts as one of them.
    """
    first, last = start // STRIP, (length - 1) // STRIP
    for at in range(start % STRIP):
        scores[first, row, at] = -np.inf
    for at in (0, WIDTH):
        store(keep_first(load(scores, last, row, at), length - last * STRIP - at, -np.inf), scores, last, row, at)
    peaks = splat(sink)
    for strip in range(first, last + 1):
        peaks = maximum(maximum(load(scores, strip, row, 0), load(scores, strip, row, WIDTH)), peaks)
    peak = splat(largest(peaks))
    sums = splat(0.0)
    for strip in range(first, last + 1):
        low, high = exp(load(scores, strip, row, 0) - peak), exp(load(scores, strip, row, WIDTH) - peak)
        store(low, scores, strip, row, 0)
        store(high, scores, strip, row, WIDTH)
        sums += low + high
    return total(sums) + largest(exp(splat(sink) - peak))


@inlined
def take_queries(attending: Attending, batch: StepRows, task: Task) -> tuple[int, int, int]:
    """Copy the task's queries to its thread's scratch. Returns its first row, its tokens and its group of heads."""
    queries = attending.queries[task.thread]
    sharing = attending.sharing
    group, span = divmod(task.number, task.size)
    first_row = batch.spans[span, 0]
    num_tokens = batch.spans[span, 1]
    for row in range(num_tokens * sharing):
        first_part = (group * sharing + row % sharing) * len(queries)
        for part in range(len(queries)):
            for at in (0, WIDTH):
                query = load(attending.qkv, first_row + row // sharing, (first_part + part) * STRIP + at)
                store(query, queries, part, row, at)
    return first_row, num_tokens, group


@inlined
def score_panel(attending: Attending, thread: int, head: Any, num_rows: int, start: int) -> None:
    for row in range(0, num_rows, TILE_ROWS):
        _score(head, attending.queries[thread], attending.scores[thread], (row, min(TILE_ROWS, num_rows - row)), start)


@inlined
def weigh_values(attending: Attending, thread: int, head: Any, position: int, work: tuple[int, int, int]) -> None:
    """From the scores to the target. `work` is what `take_queries` returned."""
    qkv, _, window, num_ahead, sharing, sinks, first_gate, value_scales, _, scores, outputs, sums, out = attending
    scores, outputs, sums = scores[thread], outputs[thread], sums[thread]
    first_row, num_tokens, group = work
    num_parts = len(outputs)
    for row in range(num_tokens * sharing):
        oldest = max(position + row // sharing + 1 - window, 0)
        length = _last_seen(num_ahead, first_row, position, row // sharing) + 1
        sums[row] = _exponentiate(scores, row, oldest, length, sinks[group * sharing + row % sharing])
        for part in range(num_parts):
            for at in (0, WIDTH):
                store(splat(0.0), outputs, part, row, at)

    # Each position goes to the rows that see it. Positions that the same rows see are added in runs.
    start = max(position + 1 - window, 0)
    first_token = 0  # that sees as far as `start`
    while first_token < num_tokens:
        end = _last_seen(num_ahead, first_row, position, first_token) + 1
        if start >= end:
            first_token += 1
            continue
        is_in_every_window = start >= position + num_tokens - window
        stop = min(start + _RUN, end) if is_in_every_window else start + 1
        end_row = min(start - position + window, num_tokens) * sharing
        for row in range(first_token * sharing, end_row, TILE_ROWS):
            for dim in range(0, num_parts * STRIP, PANEL):
                _add_values(head, scores, outputs, (row, min(TILE_ROWS, end_row - row)), (start, stop, dim))
        start = stop

    for row in range(num_tokens * sharing):
        first_part = (group * sharing + row % sharing) * num_parts
        token = first_row + row // sharing
        divisor = splat(sums[row] / value_scales[group * sharing + row % sharing])
        for part in range(num_parts):
            low, high = load(outputs, part, row, 0) / divisor, load(outputs, part, row, WIDTH) / divisor
            if first_gate:
                at = first_gate + (first_part + part) * STRIP
                low, high = low * sigmoid(load(qkv, token, at)), high * sigmoid(load(qkv, token, at + WIDTH))
            put_inputs(low, high, out, first_part + part, token)


@phase_kernel
def attend(given: Any, batch: StepRows, task: Task) -> None:
    """A task is a span of tokens, and the query heads of one KV head."""
    attending = given[0]
    cache, table, layer = attending.layer
    work = first_row, num_tokens, kv_head = take_queries(attending, batch, task)
    position = batch.positions[first_row]
    head = (cache, batch.pages, batch.tables[table, first_row], layer, kv_head)
    oldest = max(position + 1 - attending.window, 0)
    end = _last_seen(attending.num_ahead, first_row, position, num_tokens - 1) + 1
    for start in range(oldest // PANEL * PANEL, end, PANEL):
        score_panel(attending, task.thread, head, num_tokens * attending.sharing, start)
    weigh_values(attending, task.thread, head, position, work)


@inlined
def turned(rows: np.ndarray, row: int, first: int, half: int, dim: int, angles: np.ndarray) -> tuple[Any, Any]:
    """One vector of each half of the head that starts at column `first`, turned by a position's angles."""
    x = load(rows, row, first + dim)
    y = load(rows, row, first + dim + half)
    if dim < angles.shape[1]:
        cos, sin = load(angles, 0, dim), load(angles, 1, dim)
        x, y = x * cos - y * sin, y * cos + x * sin
    return x, y


@phase_kernel
def rotate_and_cache(given: Any, batch: StepRows, task: Task) -> None:
    rotation = given[0]
    for row in rows_of(task):
        rotate_row(rotation, batch, row, rotation.angles[batch.positions[row]])


@inlined
def _norm_heads(qkv: np.ndarray, row: int, norms: HeadNorms) -> None:
    gains, head_dim, eps = norms
    width = gains.shape[1]
    for head in range(len(gains)):
        scale = inverse_rms(qkv, row, head * width, (head + 1) * width, head_dim, eps)
        for at in range(0, width, WIDTH):
            store(load(qkv, row, head * width + at) * scale * load(gains, head, at), qkv, row, head * width + at)


@inlined
def rotate_row(rotation: Rotation, batch: StepRows, row: int, angles: np.ndarray) -> None:
    """Norm, rotate and scale a row's queries in place, and write its rotated keys and its values to the cache."""
    qkv, norms, _, num_heads, scale, kv_scales, (cache, table, layer) = rotation
    _norm_heads(qkv, row, norms)
    position = batch.positions[row]
    page = batch.pages[batch.tables[table, row] + position // PAGE]
    half = cache.shape[4] // (2 * PAGE)
    num_kv_heads = cache.shape[2]
    slot = position % PAGE
    is_scaled = len(kv_scales) > 0
    for index in range(num_heads + num_kv_heads):
        for dim in range(0, half, WIDTH):
            x, y = turned(qkv, row, 2 * half * index, half, dim, angles)
            if index < num_heads:
                factor = splat(scale)
                if is_scaled:  # the query makes up for its keys' scale
                    factor *= splat(kv_scales[index * num_kv_heads // num_heads, KEYS])
                store(x * factor, qkv, row, 2 * half * index + dim)
                store(y * factor, qkv, row, 2 * half * index + dim + half)
            else:
                if is_scaled:
                    divisor = splat(kv_scales[index - num_heads, KEYS])
                    x, y = x / divisor, y / divisor
                store_column(x, cache, page, layer, index - num_heads, KEYS, dim * PAGE + slot)
                store_column(y, cache, page, layer, index - num_heads, KEYS, (dim + half) * PAGE + slot)
    for index in range(num_kv_heads):
        for dim in range(0, 2 * half, WIDTH):
            value = load(qkv, row, 2 * half * (num_heads + num_kv_heads + index) + dim)
            if is_scaled:
                value = value / splat(kv_scales[index, VALUES])
            store(value, cache, page, layer, index, VALUES, 2 * half * slot + dim)
