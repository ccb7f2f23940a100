"""The inputs of a quantized matrix, in the runs of strips that share one of its scales."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import I8, I32, Array, call, emitted
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import (
    FLOATS,
    WIDTH,
    constant,
    largest,
    load,
    maximum,
    shift,
    splat,
    total,
    write,
)
from baton.engine.cpu.kernels.linear.formats import FourBitsDot
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of

DIGITS = FourBitsDot.digits
SUM, UNIT = range(2)
_LARGEST = np.float32(127 * 256 ** (DIGITS - 1))  # as a whole number


class Runs(NamedTuple):
    inputs: np.ndarray  # in strips of floats
    per_row: int  # rows of inputs for each of the step's
    edges: np.ndarray  # of the runs, in strips
    totals: np.ndarray  # [runs, rows, (SUM, UNIT)]: the sum of the inputs, and what 1 stands for in their digits
    digits: np.ndarray  # in strips of int8, with a row for each digit; empty for a format that takes floats


@emitted(types.void)
def _put_digits(b: ir.IRBuilder, value: ir.Value, digits: Array, *index: ir.Value) -> None:
    """Round to a whole number, and store its digits from -128 to 127, the lowest first."""
    whole = b.fptosi(call(b, "llvm.rint.v16f32", FLOATS, value), ir.VectorType(I32, WIDTH))
    middles = constant(I32, WIDTH, sum(128 << 8 * digit for digit in range(DIGITS - 1)))
    signed = b.xor(b.add(whole, middles), middles)
    for digit in range(DIGITS):
        bits = b.trunc(b.lshr(signed, constant(I32, WIDTH, 8 * digit)), ir.VectorType(I8, WIDTH))
        write(b, shift(b, digits.at(*index), digit * STRIP), bits)


@phase_kernel
def prepare(given: Any, batch: StepRows, task: Task) -> None:
    inputs, per_row, edges, totals, digits = given[0]
    rows = rows_of(task)
    for row in range(rows.start * per_row, rows.stop * per_row):
        for run in range(len(totals)):
            strips = range(edges[run], edges[run + 1])
            sums = splat(0.0)
            peaks = splat(1e-30)
            for strip in strips:
                for at in (0, WIDTH):
                    x = load(inputs, strip, row, at)
                    sums += x
                    peaks = maximum(maximum(x, splat(0.0) - x), peaks)
            totals[run, row, SUM] = total(sums)  # it also carries a NaN on, which integers cannot
            totals[run, row, UNIT] = largest(peaks) / _LARGEST if len(digits) else 1
            if len(digits):
                inverse = splat(_LARGEST / largest(peaks))
                for strip in strips:
                    for at in (0, WIDTH):
                        _put_digits(load(inputs, strip, row, at) * inverse, digits, strip, DIGITS * row, at)
