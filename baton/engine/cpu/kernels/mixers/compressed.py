"""Attention over a window of tokens and over compressed entries, and the phases that fill its caches.

Every cache here has one vector in each slot. A page has `PAGE` tokens, or all the entries of one block. A token's
softmax takes its sink, then its entries, and then its window.
"""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.jit import inlined, kernel
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import WIDTH, exp, load, maximum, splat, store
from baton.engine.cpu.kernels.linear.inputs import put_inputs
from baton.engine.cpu.kernels.mixers.attention import Layer
from baton.engine.cpu.kernels.mixers.entries import (
    TASK_HEADS,
    Dots,
    Softmax,
    add_entries,
    entries_of,
    start_softmax,
    take_heads,
)
from baton.engine.cpu.kernels.norms import inverse_rms
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of


class Turning(NamedTuple):
    """How a vector is normed and rotated."""

    size: int  # without its padding
    eps: float
    gains: np.ndarray  # [padded size]
    angles: np.ndarray  # [positions, (cos, sin), at least `num_pairs`]
    num_pairs: int  # of neighbours that are turned, at the vector's end


class Keeping(NamedTuple):
    keys: np.ndarray  # [rows, padded size]
    turning: Turning
    layer: Layer


class Pooling(NamedTuple):
    unpooled: Layer  # a token has its values and then its gates, each padded
    position_bias: np.ndarray  # [stride, a token's gates, padded size]
    turning: Turning
    pooled: np.ndarray  # scratch: [threads, padded size]
    entries: Layer


class Querying(NamedTuple):
    queries: np.ndarray  # [rows, heads * padded size]
    num_heads: int
    turning: Turning  # only its rotation counts


class Reading(NamedTuple):
    heads: np.ndarray  # [rows, heads * padded size]: the queries, with room for a multiple of WIDTH heads
    turning: Turning  # of the queries. Its gains have the scores' scale
    sinks: np.ndarray  # [heads]
    window: Layer
    width: int  # of the window, in tokens
    entries: Layer
    stride: int  # more tokens than there can be, if the layer has no entries
    chosen: np.ndarray  # [rows, top k]; empty without an indexer
    in_order: np.ndarray  # 0, 1, 2 and so on
    dots: Dots
    softmax: Softmax
    target: np.ndarray  # in strips


@inlined
def _slot_of(layer: Layer, batch: StepRows, row: int, index: int, width: int) -> np.ndarray:
    """Return the vector of `width` values that a row's sequence has at an index, which counts tokens or entries."""
    page, slot = divmod(index, layer.cache.shape[4] // width)
    return layer.cache[batch.pages[batch.tables[layer.table, row] + page], layer.number, 0, 0, slot * width :]


@kernel
def _turn(vector: np.ndarray, turning: Turning, position: int, direction: float) -> None:
    """Rotate a vector by a position's angles, or back if `direction` is -1."""
    first = turning.size - 2 * turning.num_pairs
    for pair in range(turning.num_pairs):
        at = np.uint64(first + 2 * pair)
        following = np.uint64(first + 2 * pair + 1)
        cos = turning.angles[position, 0, pair]
        sin = turning.angles[position, 1, pair] * np.float32(direction)
        x, y = vector[at], vector[following]
        vector[at] = x * cos - y * sin
        vector[following] = y * cos + x * sin


@kernel
def _norm_and_turn(rows: np.ndarray, row: int, first: int, turning: Turning, position: int) -> None:
    """Change the vector that starts at column `first` in place."""
    width = len(turning.gains)
    inverse = inverse_rms(rows, row, first, first + width, turning.size, turning.eps)
    for at in range(0, width, WIDTH):
        store(load(rows, row, first + at) * inverse * load(turning.gains, at), rows, row, first + at)
    _turn(rows[row, first:], turning, position, 1.0)


@phase_kernel
def keep_keys(given: Any, batch: StepRows, task: Task) -> None:
    keys, turning, layer = given[0]
    width = len(turning.gains)
    for row in rows_of(task):
        position = batch.positions[row]
        _norm_and_turn(keys, row, 0, turning, position)
        slot = _slot_of(layer, batch, row, position, width)
        for at in range(0, width, WIDTH):
            store(load(keys, row, at), slot, at)


@inlined
def _value_and_gate(pooling: Pooling, batch: StepRows, row: int, token: int, part: int, at: int) -> tuple[Any, Any]:
    """Return one vector of a token's value number `part`, and of its gate with the bias."""
    stride, num_gates, width = pooling.position_bias.shape
    slot = _slot_of(pooling.unpooled, batch, row, token, 2 * num_gates * width)
    gate = load(slot, (num_gates + part) * width + at) + load(pooling.position_bias, token % stride, part, at)
    return load(slot, part * width + at), gate


@phase_kernel
def pool(given: Any, batch: StepRows, task: Task) -> None:
    """Make the entry of each group that ends with one of the rows. Tokens are added in their order."""
    pooling = given[0]
    stride, num_gates, width = pooling.position_bias.shape
    for row in rows_of(task):
        stop = batch.positions[row] + 1
        if stop % stride:
            continue
        oldest = stop - num_gates * stride  # it lies before the sequence, for the first of overlapping groups
        for at in range(0, width, WIDTH):
            peak = splat(-np.inf)
            for token in range(max(oldest, 0), stop):
                _, gate = _value_and_gate(pooling, batch, row, token, (token - oldest) // stride, at)
                peak = maximum(gate, peak)
            mass = splat(0.0)
            weighted = splat(0.0)
            for token in range(max(oldest, 0), stop):
                value, gate = _value_and_gate(pooling, batch, row, token, (token - oldest) // stride, at)
                weight = exp(gate - peak)
                mass += weight
                weighted += weight * value
            store(weighted / mass, pooling.pooled, task.thread, at)
        _norm_and_turn(pooling.pooled, task.thread, 0, pooling.turning, stop - stride)
        entry = _slot_of(pooling.entries, batch, row, stop // stride - 1, width)
        for at in range(0, width, WIDTH):
            store(load(pooling.pooled, task.thread, at), entry, at)


@phase_kernel
def turn_queries(given: Any, batch: StepRows, task: Task) -> None:
    queries, num_heads, turning = given[0]
    for row in rows_of(task):
        for head in range(num_heads):
            _turn(queries[row, head * len(turning.gains) :], turning, batch.positions[row], 1.0)


@phase_kernel
def attend(given: Any, batch: StepRows, task: Task) -> None:
    """A task is one row, and `TASK_HEADS` of its heads. An output is turned back in the place of its query."""
    heads, turning, sinks, window, width, entries, stride, chosen, in_order, dots, softmax, target = given[0]
    thread = task.thread
    group, row = divmod(task.number, task.size)
    position = batch.positions[row]
    size = len(turning.gains)
    first_head = group * TASK_HEADS
    num_heads = min(TASK_HEADS, len(sinks) - first_head)
    start_softmax(softmax, thread)
    for head in range(num_heads):
        _norm_and_turn(heads, row, (first_head + head) * size, turning, position)
        softmax.peaks[thread, head] = sinks[first_head + head]
    take_heads(dots, thread, heads[row, first_head * size :], num_heads)

    num_entries = (position + 1) // stride
    listed = chosen[row, :num_entries] if len(chosen) else in_order[:num_entries]
    add_entries(dots, softmax, thread, entries_of(entries, batch, row), listed, num_heads)
    tokens = in_order[max(position + 1 - width, 0) : position + 1]
    add_entries(dots, softmax, thread, entries_of(window, batch, row), tokens, num_heads)

    for head in range(num_heads):
        first = (first_head + head) * size
        mass = splat(softmax.masses[thread, head])
        for at in range(0, size, WIDTH):
            store(load(softmax.outputs, thread, at // STRIP, head, at % STRIP) / mass, heads, row, first + at)
        _turn(heads[row, first:], turning, position, -1.0)
        for at in range(first, first + size, STRIP):
            put_inputs(load(heads, row, at), load(heads, row, at + WIDTH), target, at // STRIP, row)
