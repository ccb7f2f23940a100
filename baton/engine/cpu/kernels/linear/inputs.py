"""How a matmul's inputs are stored, and the phases that prepare them for a quantized matrix.

Inputs lie in strips of float32, bfloat16 or int8. In int8, one row of one strip is its 32 values, and then their scale
and their sum as float32. So a scale belongs to one token, and no row depends on another.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.dots import LARGEST_INPUT
from baton.engine.cpu.kernels.base.jit import F32, I8, I16, I32, I64, Array, call, emitted
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import (
    BFLOAT16,
    FLOATS,
    WIDTH,
    broadcast,
    fold,
    larger,
    load,
    narrow,
    shift,
    splat,
    total,
    vector,
    write,
)
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of

INT8 = "int8"
SCALE_AT = STRIP  # bytes
SUM_AT = STRIP + 4
INT8_WIDTH = STRIP + 8
# NVFP4 has a scale for each half of a strip. In place of the sum, its inputs have that of each half, times its zero.
HALF = STRIP // 2
HALVES_WIDTH = INT8_WIDTH + 4
FLOAT4_ZERO = 12  # added to twice a float of four bits, it makes a whole number that is not negative


class Rounding(NamedTuple):
    inputs: np.ndarray  # in strips of floats
    per_row: int  # rows of inputs for each of the step's
    rounded: np.ndarray  # in strips of int8


class Ordering(NamedTuple):
    inputs: np.ndarray  # in strips of floats
    per_row: int
    orders: np.ndarray  # [experts, columns]: the input that each of a packed matrix's columns takes
    used: np.ndarray  # [experts, (expert, first row, rows)]; empty without experts
    ordered: np.ndarray


class Summing(NamedTuple):
    inputs: np.ndarray  # in strips of floats
    per_row: int
    edges: np.ndarray  # of the runs of strips that share one of the matrix's scales
    totals: np.ndarray  # [runs, rows]


@emitted(types.void)
def put_inputs(b: ir.IRBuilder, low: ir.Value, high: ir.Value, inputs: Array, strip: ir.Value, row: ir.Value) -> None:
    """Store one row of one strip, in the form that the next matmul reads."""
    first = inputs.at(strip, row)
    if inputs.dtype != INT8:
        for at, half in ((0, low), (WIDTH, high)):
            write(b, b.gep(first, [I64(at)]), narrow(b, half, inputs.dtype))
        return
    rounded = _put_rounded(b, low, high, first)
    write(b, shift(b, first, SUM_AT), fold(b, b.fadd(*rounded), ir.IRBuilder.fadd))  # it carries a NaN on, too


@emitted(types.void)
def _put_halves(b: ir.IRBuilder, low: ir.Value, high: ir.Value, inputs: Array, strip: ir.Value, row: ir.Value) -> None:
    first = inputs.at(strip, row)
    for index, half in enumerate(_put_rounded(b, low, high, first)):
        write(b, shift(b, first, SUM_AT + 4 * index), b.fmul(fold(b, half, ir.IRBuilder.fadd), F32(FLOAT4_ZERO)))


def _put_rounded(b: ir.IRBuilder, low: ir.Value, high: ir.Value, first: ir.Value) -> list[ir.Value]:
    """Store a strip's values in int8, and their scale. Return the two halves of those values, as floats."""
    peak = fold(b, larger(b, *(call(b, "llvm.fabs.v16f32", FLOATS, half) for half in (low, high))), larger)
    scale = b.fdiv(larger(b, peak, F32(1e-30)), F32(LARGEST_INPUT))
    inverse = broadcast(b, b.fdiv(F32(1), scale), WIDTH)
    rounded = [call(b, "llvm.rint.v16f32", FLOATS, b.fmul(half, inverse)) for half in (low, high)]
    for at, half in zip((0, WIDTH), rounded, strict=True):
        write(b, shift(b, first, at), b.trunc(b.fptosi(half, ir.VectorType(I16, WIDTH)), ir.VectorType(I8, WIDTH)))
    write(b, shift(b, first, SCALE_AT), scale)
    return rounded


@emitted(vector)
def splat_input(b: ir.IRBuilder, inputs: Array, *index: ir.Value) -> ir.Value:
    """Fill a vector with one input, from strips of float32 or bfloat16."""
    value = b.load(inputs.at(*index))
    if inputs.dtype == BFLOAT16:
        value = b.bitcast(b.shl(b.zext(value, I32), I32(16)), F32)
    return broadcast(b, value, WIDTH)


@phase_kernel
def round_to_int8(given: Any, batch: StepRows, task: Task) -> None:
    inputs, per_row, rounded = given[0]
    rows = rows_of(task)
    for strip in range(len(inputs)):
        for row in range(rows.start * per_row, rows.stop * per_row):
            low, high = load(inputs, strip, row, 0), load(inputs, strip, row, WIDTH)
            if rounded.shape[2] == HALVES_WIDTH:
                _put_halves(low, high, rounded, strip, row)
            else:
                put_inputs(low, high, rounded, strip, row)


@phase_kernel
def put_in_order(given: Any, batch: StepRows, task: Task) -> None:
    """Gather the inputs of a matrix whose columns were sorted by group. A task is some rows, or those of one expert."""
    inputs, per_row, orders, used, ordered = given[0]
    if len(used):
        expert, first = used[task.number, 0], used[task.number, 1]
        stop = first + used[task.number, 2]
    else:
        expert, first, stop = 0, rows_of(task).start * per_row, rows_of(task).stop * per_row
    width = np.uint64(STRIP)
    for column in range(np.uint64(orders.shape[1])):
        source = np.uint64(orders[expert, column])
        for row in range(np.uint64(first), np.uint64(stop)):
            ordered[column // width, row, column % width] = inputs[source // width, row, source % width]


@phase_kernel
def sum_runs(given: Any, batch: StepRows, task: Task) -> None:
    inputs, per_row, edges, totals = given[0]
    rows = rows_of(task)
    for row in range(rows.start * per_row, rows.stop * per_row):
        for run in range(len(totals)):
            sums = splat(0.0)
            for strip in range(edges[run], edges[run + 1]):
                for at in (0, WIDTH):
                    sums += load(inputs, strip, row, at)
            totals[run, row] = total(sums)
