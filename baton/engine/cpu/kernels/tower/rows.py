"""The phases of a tower that take one patch, or one group of patches, at a time."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import Array, emitted, inlined, kernel
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import WIDTH, fma, keep_first, load, prefetch_line, splat, store, total
from baton.engine.cpu.kernels.linear.inputs import put_inputs
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of

NO_NORM, RMS_NORM, LAYER_NORM = range(3)


class RowNorm(NamedTuple):
    """Each kind ends by multiplying by the gains and adding the bias, which are both padded with zeros."""

    kind: int
    size: int
    eps: float
    gains: np.ndarray
    bias: np.ndarray


class Scaling(NamedTuple):
    patches: np.ndarray  # [rows, depth] of bytes
    values: np.ndarray  # [256 * 3]: what each byte stands for in each channel
    channels: np.ndarray  # [depth]
    scratch: np.ndarray  # [threads, padded depth], whose padding stays zero
    target: np.ndarray  # in strips


class Norming(NamedTuple):
    source: np.ndarray  # [rows, padded size]
    norm: RowNorm
    target: np.ndarray  # in strips


class Pooling(NamedTuple):
    patches: np.ndarray  # [groups * group_size, padded size]
    norm: RowNorm  # of each patch
    group_size: int
    stride: int  # from one patch's place in its group's row to the next one's; 0 to add them up
    # A group's row then becomes (row * scale - bias) * gains.
    scale: float
    bias: np.ndarray
    gains: np.ndarray
    target: np.ndarray  # [groups, its row and at least `WIDTH` more]


@emitted(types.void)
def prefetch(b: ir.IRBuilder, array: Array, *index: ir.Value) -> None:
    """Start to load the line of an element, which may lie past the array's end."""
    prefetch_line(b, array.at(*index), level=1)


@kernel
def _statistics(rows: np.ndarray, row: int, norm: RowNorm) -> tuple[Any, Any]:
    """Return what the norm takes from each of a row's values, and what it then multiplies them by."""
    mean = splat(0.0)
    if norm.kind == NO_NORM:
        return mean, splat(1.0)
    if norm.kind == LAYER_NORM:
        sums = splat(0.0)
        for at in range(0, norm.size, WIDTH):
            sums += load(rows, row, at)
        mean = splat(total(sums) / norm.size)
    squares = splat(0.0)
    for at in range(0, norm.size, WIDTH):
        centered = keep_first(load(rows, row, at) - mean, norm.size - at, 0.0)
        squares += centered * centered
    return mean, splat(1 / np.sqrt(total(squares) / norm.size + norm.eps))


@inlined
def _normed(rows: np.ndarray, row: int, at: int, norm: RowNorm, statistics: tuple[Any, Any]) -> Any:
    mean, scale = statistics
    return fma((load(rows, row, at) - mean) * scale, load(norm.gains, at), load(norm.bias, at))


@phase_kernel
def scale_pixels(given: Any, batch: StepRows, task: Task) -> None:
    patches, values, channels, scratch, target = given[0]
    scaled = scratch[task.thread]
    for row in rows_of(task):
        for column in range(np.uint64(len(channels))):
            scaled[column] = values[np.uint64(3 * patches[row, column] + channels[column])]
        for at in range(0, len(target) * STRIP, STRIP):
            put_inputs(load(scaled, at), load(scaled, at + WIDTH), target, at // STRIP, row)


@phase_kernel
def normalize(given: Any, batch: StepRows, task: Task) -> None:
    source, norm, target = given[0]
    for row in rows_of(task):
        statistics = _statistics(source, row, norm)
        for at in range(0, len(target) * STRIP, STRIP):
            low, high = _normed(source, row, at, norm, statistics), _normed(source, row, at + WIDTH, norm, statistics)
            put_inputs(low, high, target, at // STRIP, row)
            prefetch(source, row + 2, at)
            prefetch(source, row + 2, at + WIDTH)
            prefetch(target, at // STRIP, row + 2)


@phase_kernel
def pool(given: Any, batch: StepRows, task: Task) -> None:
    """Make one row of each group of patches."""
    patches, norm, group_size, stride, scale, bias, gains, target = given[0]
    for group in rows_of(task):
        target[group] = 0
        for index in range(group_size):
            row = group * group_size + index
            statistics = _statistics(patches, row, norm)
            for at in range(0, norm.size, WIDTH):
                place = index * stride + at
                store(load(target, group, place) + _normed(patches, row, at, norm, statistics), target, group, place)
        for at in range(0, len(gains), WIDTH):
            store((load(target, group, at) * splat(scale) - load(bias, at)) * load(gains, at), target, group, at)
