"""LoRA around a matmul: a phase narrows each row's inputs by its adapter, and the matmul's tasks widen them again.

A row is computed alone, so its bits do not depend on the step's other rows or adapters. A row names its adapter by the
address of a directory, which has the `FIELDS` of each site.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import I64, emitted, kernel
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import (
    FLOATS,
    WIDTH,
    fma,
    load,
    pointer_to,
    prefetch_line,
    read,
    shift,
    splat,
    store,
    vector,
)
from baton.engine.cpu.kernels.linear.formats import GROUP
from baton.engine.cpu.kernels.linear.inputs import splat_input
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel
from baton.engine.cpu.kernels.sums import add_row, carry, path_of

# DOWN is [NUM_VECTORS, depth, WIDTH], and UP is [groups, NUM_TERMS, GROUP]. FIRSTS has, for each vector of features,
# the first of the narrowed values that it needs: modules that share a matmul have one run of them each.
DOWN, NUM_VECTORS, UP, NUM_TERMS, FIRSTS, FIELDS = range(6)
NO_SITE = -1
_AHEAD = 64  # vectors


class Adapting(NamedTuple):
    site: int
    inputs: np.ndarray  # in strips of float32 or bfloat16
    edges: np.ndarray  # of the matrix's slices, in strips
    tree: np.ndarray  # [threads, LEVELS, at least WIDTH]
    narrowed: np.ndarray  # [rows, enough for any adapter]


@emitted(types.int64)
def _word(b: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    return read(b, shift(b, pointer_to(b, address), b.mul(index, I64(8))), I64)


@emitted(vector)
def _vector(b: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    """Factors are read from start to end, so it also fetches ahead."""
    pointer = shift(b, pointer_to(b, address), b.mul(index, I64(4 * WIDTH)))
    prefetch_line(b, shift(b, pointer, 4 * WIDTH * _AHEAD))
    return read(b, pointer, FLOATS)


@phase_kernel
def narrow(given: Any, batch: StepRows, task: Task) -> None:
    """A task is one row. Rows are sorted by adapter, so a thread finds its factors in the cache again."""
    site, inputs, edges, trees, narrowed = given[0]
    row = batch.adapted[task.number]
    directory = batch.adapters[row] + 8 * FIELDS * site
    down = _word(directory, DOWN)
    num_slices = len(edges) - 1
    for index in range(_word(directory, NUM_VECTORS)):
        total = splat(0.0)
        for part in range(num_slices):
            first = second = third = fourth = splat(0.0)
            for strip in range(np.uint64(edges[part]), np.uint64(edges[part + 1])):
                for k in range(0, STRIP, 4):
                    at = (index * len(inputs) + np.int64(strip)) * STRIP + k
                    first = fma(splat_input(inputs, strip, row, k), _vector(down, at), first)
                    second = fma(splat_input(inputs, strip, row, k + 1), _vector(down, at + 1), second)
                    third = fma(splat_input(inputs, strip, row, k + 2), _vector(down, at + 2), third)
                    fourth = fma(splat_input(inputs, strip, row, k + 3), _vector(down, at + 3), fourth)
            total = carry((first + second) + (third + fourth), path_of(part, num_slices), trees[task.thread], 0)
        store(total, narrowed, row, index * WIDTH)


@phase_kernel
def add_narrowed(given: Any, batch: StepRows, task: Task) -> None:
    """Add up what the ranks have narrowed. A task is one row that has an adapter."""
    add_row(given[0], batch.adapted[task.number], task.thread)


@kernel
def widen(site: int, narrowed: np.ndarray, adapters: np.ndarray, rows: Any, group: int, out: np.ndarray) -> None:
    """Add to one group's products for `rows` (first, count)."""
    for index in range(rows[1]):
        row = np.uint64(rows[0] + index)
        if adapters[row] == 0:
            continue
        directory = adapters[row] + 8 * FIELDS * site
        num_terms = _word(directory, NUM_TERMS)
        if num_terms == 0:
            continue
        up = _word(directory, UP) + 4 * GROUP * num_terms * group
        firsts = _word(directory, FIRSTS) + 8 * 4 * group
        a, b, c, d = _word(firsts, 0), _word(firsts, 1), _word(firsts, 2), _word(firsts, 3)
        first, second = load(out, index, 0), load(out, index, WIDTH)
        third, fourth = load(out, index, 2 * WIDTH), load(out, index, 3 * WIDTH)
        for term in range(num_terms):
            first = fma(splat(narrowed[row, np.uint64(a + term)]), _vector(up, 4 * term), first)
            second = fma(splat(narrowed[row, np.uint64(b + term)]), _vector(up, 4 * term + 1), second)
            third = fma(splat(narrowed[row, np.uint64(c + term)]), _vector(up, 4 * term + 2), third)
            fourth = fma(splat(narrowed[row, np.uint64(d + term)]), _vector(up, 4 * term + 3), fourth)
        store(first, out, index, 0)
        store(second, out, index, WIDTH)
        store(third, out, index, 2 * WIDTH)
        store(fourth, out, index, 3 * WIDTH)
