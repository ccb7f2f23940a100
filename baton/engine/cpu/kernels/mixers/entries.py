"""Attention of one token over a list of entries, each of which is a key and a value that all heads share.

A page of the cache is [entries, width], and only the listed entries are read. Tokens have lists of their own, so they
cannot share a pass over the keys. A token's heads share it instead: they lie across the lanes of a vector.

A list is taken in runs of `RUN`. Each run fades the sums to the highest score so far, and then adds its entries in
order. No lane reads another, so a head's result does not depend on which heads a rank or a task has.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import F32, I64, Array, emitted, inlined, kernel
from baton.engine.cpu.kernels.base.tiles import LANES, PANEL, REGISTER, STRIP, TILE_ROWS, Sums, each_height, loop
from baton.engine.cpu.kernels.base.vector import (
    WIDTH,
    broadcast,
    exp,
    load,
    maximum,
    multiply_add,
    prefetch_line,
    read,
    read_floats,
    splat,
    store,
    write,
)
from baton.engine.cpu.kernels.linear.inputs import put_inputs
from baton.engine.cpu.kernels.mixers.attention import Layer
from baton.engine.cpu.kernels.mixers.latent import transpose
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel

RUN = 96  # whole tiles on every processor, and few enough that a strip of them stays in the first-level cache
TASK_HEADS = 2 * WIDTH  # widening an entry for so many heads costs little beside multiplying it


class Dots(NamedTuple):
    """Each thread's scratch for the products of some heads' queries with a run of entries."""

    queries: np.ndarray  # [threads, heads / WIDTH, width * WIDTH], each as [width, WIDTH]
    addresses: np.ndarray  # [threads, RUN + TILE_ROWS]: of the run's entries, and of the tile after them
    entries: np.ndarray  # [threads, width / STRIP, RUN + 1, STRIP]: the run in float32
    products: np.ndarray  # [threads, RUN, heads]


class Softmax(NamedTuple):
    """Each thread's running sums for `TASK_HEADS` heads."""

    peaks: np.ndarray  # [threads, heads]: the highest score so far
    masses: np.ndarray  # [threads, heads]: the sum of e ** (score - peak)
    fades: np.ndarray  # [threads, heads]: what the latest run multiplies the earlier sums by
    outputs: np.ndarray  # [threads, value / STRIP, heads, STRIP]. A value is the start of an entry


class ChosenAttending(NamedTuple):
    queries: np.ndarray  # [rows, heads * width], with room for a multiple of WIDTH heads
    num_heads: int
    layer: Layer
    chosen: np.ndarray  # [rows, top k]: the positions of each row, which has fewer near the start of its sequence
    value_scale: float  # what the values were divided by
    dots: Dots
    softmax: Softmax
    target: np.ndarray  # in strips


@emitted(types.int64)
def _address(b: ir.IRBuilder, source: list[Any], entry: ir.Value, width: ir.Value) -> ir.Value:
    cache, pages, table, layer = source
    per_page = b.udiv(cache.size(4), width)
    page = b.load(pages.at(b.add(table, b.udiv(entry, per_page))))
    return b.ptrtoint(cache.at(page, layer, 0, 0, b.mul(b.urem(entry, per_page), width)), I64)


def _strip_of(b: ir.IRBuilder, cache: Array, addresses: Array, slot: ir.Value, strip: ir.Value) -> ir.Value:
    entry = b.inttoptr(b.load(addresses.at(slot)), cache.at().type)
    return b.gep(entry, [b.mul(strip, I64(STRIP))])


@emitted(types.void)
def _widen_tile(b: ir.IRBuilder, cache: Array, addresses: Array, entries: Array, first: ir.Value) -> None:
    with loop(b, b.add(first, I64(TILE_ROWS)), first) as slot, loop(b, entries.size(0)) as strip:
        kept = _strip_of(b, cache, addresses, slot, strip)
        for at in (0, WIDTH):
            write(b, entries.at(strip, slot, at), read_floats(b, b.gep(kept, [I64(at)]), cache.dtype, WIDTH))


@emitted(types.void)
def _multiply_tile(b: ir.IRBuilder, cache: Array, scratch: list[Array], first: ir.Value, heads: list[ir.Value]) -> None:
    """Multiply `TILE_ROWS` entries by one or two registers of heads, and prefetch the next tile's entries."""
    queries, addresses, entries, products = scratch
    head, num_registers = heads
    for count in each_height(b, num_registers, PANEL // LANES):
        sums = Sums(b, TILE_ROWS, count)
        starts = [b.add(head, I64(index * LANES)) for index in range(count)]
        columns = [queries.at(b.udiv(start, I64(WIDTH)), b.urem(start, I64(WIDTH))) for start in starts]
        with loop(b, entries.size(0)) as strip:
            for row in range(TILE_ROWS):
                prefetch_line(b, _strip_of(b, cache, addresses, b.add(first, I64(TILE_ROWS + row)), strip))
            with loop(b, STRIP) as k:
                at = b.mul(b.add(b.mul(strip, I64(STRIP)), k), I64(WIDTH))
                factors = [read(b, b.gep(each, [at]), REGISTER) for each in columns]
                sums.add_products(entries.at(strip, first, k), factors)
        for row in range(TILE_ROWS):
            for index, start in enumerate(starts):
                write(b, products.at(b.add(first, I64(row)), start), sums.get(row, index))


@emitted(types.void)
def _add_values(b: ir.IRBuilder, given: list[Array], count: ir.Value, heads: list[ir.Value], dim: ir.Value) -> None:
    """Fade `PANEL` dimensions of some heads' outputs, and add the weighted values of a run of `count` entries."""
    weights, entries, fades, outputs = given
    head, num_heads = heads
    strip, column = b.udiv(dim, I64(STRIP)), b.urem(dim, I64(STRIP))

    def of_head(first: ir.Value, row: int) -> ir.Value:
        return broadcast(b, read(b, b.gep(first, [I64(row)]), F32), LANES)

    def fade(row: int, _: int, value: ir.Value) -> ir.Value:
        return b.fmul(value, of_head(fades.at(head), row))

    def add_entry(sums: Sums, height: int, slot: ir.Value) -> None:
        values = [read(b, entries.at(strip, slot, b.add(column, I64(at))), REGISTER) for at in (0, LANES)]
        factors = [of_head(weights.at(slot, head), row) for row in range(height)]
        sums.update(lambda row, index, value: multiply_add(b, factors[row], values[index], value))

    for height in each_height(b, num_heads, TILE_ROWS):
        sums = Sums(b, height, 2)
        sums.load(outputs.at(strip, head, column), STRIP)
        sums.update(fade)
        with loop(b, count) as slot:
            add_entry(sums, height, slot)
        sums.store(outputs.at(strip, head, column), STRIP)


@inlined
def entries_of(layer: Layer, batch: StepRows, row: int) -> tuple[np.ndarray, np.ndarray, int, int]:
    """Return the `source` from which the functions below read the entries of a row's sequence."""
    return layer.cache, batch.pages, batch.tables[layer.table, row], layer.number


@inlined
def take_heads(dots: Dots, thread: int, queries: np.ndarray, num_heads: int) -> None:
    """Lay heads across the lanes. `queries` starts with the first, and has room for a multiple of `WIDTH`."""
    size = dots.queries.shape[2]
    for index in range(-(-num_heads // WIDTH)):
        for dim in range(0, size // WIDTH, WIDTH):
            transpose(queries[index * size : (index + 1) * size], dim, dots.queries[thread, index])


@kernel
def multiply_run(dots: Dots, thread: int, source: Any, listed: np.ndarray, num_heads: int) -> int:
    """Multiply the heads that were taken by the first `RUN` of the listed entries. Return how many those are."""
    addresses = dots.addresses[thread]
    entries = dots.entries[thread]
    scratch = dots.queries[thread], addresses, entries, dots.products[thread]
    count = min(len(listed), RUN)
    for slot in range(min(count + 2 * TILE_ROWS, len(addresses))):  # the last entry also fills up its tile
        addresses[slot] = _address(source, listed[min(slot, len(listed) - 1)], len(entries) * STRIP)
    num_lanes = -(-num_heads // WIDTH) * WIDTH
    for first in range(0, count, TILE_ROWS):
        _widen_tile(source[0], addresses, entries, first)
        for head in range(0, num_lanes, PANEL):
            _multiply_tile(source[0], scratch, first, (head, min(num_lanes - head, PANEL) // LANES))
    return count


@inlined
def start_softmax(softmax: Softmax, thread: int) -> None:
    """Start with no entry. To add a sink, a caller then writes its score as the head's peak."""
    softmax.peaks[thread] = -np.inf
    softmax.masses[thread] = 1
    softmax.outputs[thread] = 0


@kernel
def add_entries(dots: Dots, softmax: Softmax, thread: int, source: Any, listed: np.ndarray, num_heads: int) -> None:
    """Add the listed entries to the softmax of the heads that were taken. Several lists may follow one another."""
    peaks, masses, fades, outputs = softmax
    weights = dots.products[thread]
    given = weights, dots.entries[thread], fades[thread], outputs[thread]
    for first in range(0, len(listed), RUN):
        count = multiply_run(dots, thread, source, listed[first:], num_heads)
        for head in range(0, num_heads, WIDTH):
            peak = load(peaks, thread, head)
            for slot in range(count):
                peak = maximum(load(weights, slot, head), peak)
            fade = exp(load(peaks, thread, head) - peak)
            mass = load(masses, thread, head) * fade
            for slot in range(count):
                weight = exp(load(weights, slot, head) - peak)
                store(weight, weights, slot, head)
                mass += weight
            store(peak, peaks, thread, head)
            store(mass, masses, thread, head)
            store(fade, fades, thread, head)
        for dim in range(0, outputs.shape[1] * STRIP, PANEL):
            for head in range(0, num_heads, TILE_ROWS):
                _add_values(given, count, (head, min(TILE_ROWS, num_heads - head)), dim)


@phase_kernel
def attend_to_chosen(given: Any, batch: StepRows, task: Task) -> None:
    """A task is one row, and `TASK_HEADS` of its heads."""
    queries, all_heads, layer, chosen, value_scale, dots, softmax, target = given[0]
    group, row = divmod(task.number, task.size)
    first_head = group * TASK_HEADS
    num_heads = min(TASK_HEADS, all_heads - first_head)
    take_heads(dots, task.thread, queries[row, first_head * dots.entries.shape[1] * STRIP :], num_heads)
    start_softmax(softmax, task.thread)
    listed = chosen[row, : batch.positions[row] + 1]
    add_entries(dots, softmax, task.thread, entries_of(layer, batch, row), listed, num_heads)
    outputs = softmax.outputs[task.thread]
    for head in range(num_heads):
        divisor = splat(softmax.masses[task.thread, head] / value_scale)
        for strip in range(len(outputs)):
            low, high = load(outputs, strip, head, 0) / divisor, load(outputs, strip, head, WIDTH) / divisor
            put_inputs(low, high, target, (first_head + head) * len(outputs) + strip, row)
