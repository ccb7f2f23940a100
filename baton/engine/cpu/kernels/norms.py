"""The norms that are phases of their own: of a branch's inputs, of its output, and over all of a layer's heads.

Two other phases keep values in range: one scales the residual stream, and one caps the logits.
"""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.jit import inlined
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import WIDTH, keep_first, load, sigmoid, splat, store, total
from baton.engine.cpu.kernels.linear.inputs import put_inputs
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of


class Norming(NamedTuple):
    source: np.ndarray  # [rows, padded size]
    gains: np.ndarray  # [padded size]; empty for no norm
    size: int
    eps: float
    target: np.ndarray


class WideNorming(NamedTuple):
    """A norm over all query heads, and one over all key heads, of which a rank has only some."""

    qkv: np.ndarray  # [rows, the rank's query heads, then its key heads, then more]
    places: np.ndarray  # of each of those heads in `squares`
    squares: np.ndarray  # [rows, all query heads, then all key heads], which the ranks fill together
    num_queries: int  # of all ranks
    head_dim: int
    gains: np.ndarray  # [the rank's heads, padded head_dim]
    eps: float


class Scaling(NamedTuple):
    rows: np.ndarray
    scale: float


class Capping(NamedTuple):
    logits: np.ndarray
    first: int  # of the rank's columns
    stop: int  # the padding after this column stays -inf
    cap: float


@inlined
def sum_of_squares(rows: np.ndarray, row: int, first: int, stop: int) -> Any:
    squares = splat(0.0)
    for at in range(first, stop, WIDTH):
        x = load(rows, row, at)
        squares += x * x
    return total(squares)


@inlined
def inverse_rms(rows: np.ndarray, row: int, first: int, stop: int, size: int, eps: float) -> Any:
    """Of `size` values, which lie among zeros from column `first` up to `stop`."""
    return splat(1 / np.sqrt(sum_of_squares(rows, row, first, stop) / size + eps))


@phase_kernel
def normalize(given: Any, batch: StepRows, task: Task) -> None:
    """The target is a matmul's strips."""
    source, gains, size, eps, target = given[0]
    for row in rows_of(task):
        scale = inverse_rms(source, row, 0, len(gains), size, eps)
        for at in range(0, len(target) * STRIP, STRIP):
            low, high = load(source, row, at), load(source, row, at + WIDTH)
            if len(gains):
                low, high = low * scale * load(gains, at), high * scale * load(gains, at + WIDTH)
            put_inputs(low, high, target, at // STRIP, row)


@phase_kernel
def add_normalized(given: Any, batch: StepRows, task: Task) -> None:
    """Add to the target's rows, and leave the source zero for the next branch to add to."""
    source, gains, size, eps, target = given[0]
    for row in rows_of(task):
        scale = inverse_rms(source, row, 0, len(gains), size, eps)
        for at in range(0, len(gains), WIDTH):
            store(load(target, row, at) + load(source, row, at) * scale * load(gains, at), target, row, at)
            store(splat(0.0), source, row, at)


@phase_kernel
def scale_rows(given: Any, batch: StepRows, task: Task) -> None:
    rows, scale = given[0]
    for row in rows_of(task):
        for at in range(0, rows.shape[1], WIDTH):
            store(load(rows, row, at) * splat(scale), rows, row, at)


@phase_kernel
def cap_logits(given: Any, batch: StepRows, task: Task) -> None:
    """It takes tanh(x) as 2 * sigmoid(2 * x) - 1."""
    logits, first, stop, cap = given[0]
    for row in rows_of(task):
        for at in range(first, stop, WIDTH):
            capped = (sigmoid(load(logits, row, at) * splat(2 / cap)) - splat(0.5)) * splat(2 * cap)
            store(keep_first(capped, stop - at, -np.inf), logits, row, at)


@phase_kernel
def square_heads(given: Any, batch: StepRows, task: Task) -> None:
    qkv, places, squares, _, _, gains, _ = given[0]
    width = gains.shape[1]
    for row in rows_of(task):
        for head, place in enumerate(places):
            squares[row, place] = sum_of_squares(qkv, row, head * width, (head + 1) * width)


@phase_kernel
def normalize_heads(given: Any, batch: StepRows, task: Task) -> None:
    """The heads' squares are added in the order of the heads, whichever rank has each."""
    qkv, places, squares, num_queries, head_dim, gains, eps = given[0]
    width = gains.shape[1]
    for row in rows_of(task):
        for first, stop in ((0, num_queries), (num_queries, squares.shape[1])):
            whole = 0.0
            for place in range(first, stop):
                whole += squares[row, place]
            scale = splat(1 / np.sqrt(whole / ((stop - first) * head_dim) + eps))
            for head, place in enumerate(places):
                if first <= place < stop:
                    for at in range(0, width, WIDTH):
                        value = load(qkv, row, head * width + at) * scale * load(gains, head, at)
                        store(value, qkv, row, head * width + at)
