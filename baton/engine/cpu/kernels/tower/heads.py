"""From the projection's rows to the queries, keys and values that the tower's attention reads.

All three lie as [heads, patches, padded head_dim], in the type of a matmul's inputs. A word of 32 bits has two
bfloat16s, which one instruction multiplies and adds. Attention sums values over the patches, so in bfloat16 each two
rows of values are interleaved: a word has one dimension of both.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import I32, I64, Array, emitted, inlined
from baton.engine.cpu.kernels.base.vector import (
    BFLOAT16,
    WIDTH,
    constant,
    keep_first,
    load,
    shift,
    splat,
    store,
    total,
    vector,
    write,
)
from baton.engine.cpu.kernels.step import ROWS_PER_TASK, StepRows, Task, phase_kernel, rows_of
from baton.engine.cpu.kernels.tower.rows import prefetch

QUERIES, KEYS, VALUES = range(3)
NO_NORM = -1.0  # in place of a norm's eps


class Arranging(NamedTuple):
    qkv: np.ndarray  # [rows, 3 * heads * head_dim, and at least `WIDTH` more]
    head_dim: int
    eps: np.ndarray  # [3]: of the RMS norms of single heads
    gains: np.ndarray  # [3, padded head_dim]. They apply without a norm too
    # [patches, (cos, sin), padded head_dim], or no patches without a rope. Each dimension turns with its neighbour,
    # and the first of each two has its sine negated.
    angles: np.ndarray
    first_patch: int  # the one in the first row
    target: np.ndarray  # [3, heads, patches, padded head_dim]


@emitted(types.void)
def store_two_rows(b: ir.IRBuilder, rows: list[ir.Value], array: Array, row: ir.Value, column: ir.Value) -> None:
    """Store a vector in an even row, and one in the next. As bfloat16s they are interleaved, and ties round up."""
    if array.dtype != BFLOAT16:
        for index, value in enumerate(rows):
            write(b, array.at(b.add(row, I64(index)), column), value)
        return
    low, high = (b.add(b.bitcast(each, ir.VectorType(I32, WIDTH)), constant(I32, WIDTH, 0x8000)) for each in rows)
    words = b.or_(b.lshr(low, constant(I32, WIDTH, 16)), b.and_(high, constant(I32, WIDTH, -(1 << 16))))
    write(b, shift(b, array.at(row), b.mul(column, I64(4))), words)


@emitted(vector)
def _neighbours(b: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return b.shuffle_vector(value, value, ir.VectorType(I32, WIDTH)([lane ^ 1 for lane in range(WIDTH)]))


@inlined
def _read(arranging: Arranging, row: int, first: int, dim: int) -> Any:
    """Read from the head that starts at column `first`. Heads lie without padding, so the next one is masked out."""
    return keep_first(load(arranging.qkv, row, first + dim), arranging.head_dim - dim, 0.0)


@inlined
def _inverse_rms(arranging: Arranging, row: int, first: int, part: int) -> Any:
    if arranging.eps[part] == NO_NORM:
        return splat(1.0)
    squares = splat(0.0)
    for dim in range(0, arranging.head_dim, WIDTH):
        value = _read(arranging, row, first, dim)
        squares += value * value
    return splat(1 / np.sqrt(total(squares) / arranging.head_dim + arranging.eps[part]))


@inlined
def _put_turned(arranging: Arranging, row: int, first: int, part: int, target: np.ndarray) -> None:
    angles = arranging.angles
    patch = arranging.first_patch + row
    scale = _inverse_rms(arranging, row, first, part)
    for dim in range(0, arranging.head_dim, WIDTH):
        value = _read(arranging, row, first, dim) * scale * load(arranging.gains, part, dim)
        if len(angles):
            value = value * load(angles, patch, 0, dim) + _neighbours(value) * load(angles, patch, 1, dim)
        store(value, target, patch, dim)


@inlined
def _put_two_values(arranging: Arranging, row: int, num_rows: int, first: int, target: np.ndarray) -> None:
    """The last of an odd number of rows is stored twice. Attention gives the second no weight."""
    second = min(row + 1, num_rows - 1)
    scale = _inverse_rms(arranging, row, first, VALUES)
    second_scale = _inverse_rms(arranging, second, first, VALUES)
    for dim in range(0, arranging.head_dim, WIDTH):
        both = _read(arranging, row, first, dim) * scale, _read(arranging, second, first, dim) * second_scale
        store_two_rows(both, target, arranging.first_patch + row, dim)


@phase_kernel
def arrange(given: Any, batch: StepRows, task: Task) -> None:
    arranging = given[0]
    target = arranging.target
    num_heads = target.shape[1]
    rows = rows_of(task)
    for part in range(3):
        for head in range(num_heads):
            first = (part * num_heads + head) * arranging.head_dim
            # A task touches too many short runs of memory for the processor to foresee those of the next one.
            for row in range(rows.stop, rows.stop + ROWS_PER_TASK):
                for dim in range(0, arranging.head_dim, WIDTH):
                    prefetch(arranging.qkv, row, first + dim)
                    prefetch(target, part, head, arranging.first_patch + row, dim)
            if part == VALUES:
                for row in range(rows.start, rows.stop, 2):
                    _put_two_values(arranging, row, task.size, first, target[part, head])
            else:
                for row in range(rows.start, rows.stop):
                    _put_turned(arranging, row, first, part, target[part, head])
