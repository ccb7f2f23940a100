"""The phases around a branch: its inputs from the residual stream, and its normed output back into it."""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.jit import inlined
from baton.engine.cpu.kernels.base.tiles import STRIP
from baton.engine.cpu.kernels.base.vector import WIDTH, load, splat, store, total
from baton.engine.cpu.kernels.linear.formats import put_inputs
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of


class Norming(NamedTuple):
    source: np.ndarray  # [rows, padded size]
    gains: np.ndarray  # [padded size]; empty for no norm
    size: int
    eps: float
    target: np.ndarray


@inlined
def inverse_rms(rows: np.ndarray, row: int, first: int, stop: int, size: int, eps: float) -> Any:
    """Of `size` values, which lie among zeros from column `first` up to `stop`."""
    squares = splat(0.0)
    for at in range(first, stop, WIDTH):
        x = load(rows, row, at)
        squares += x * x
    return splat(1 / np.sqrt(total(squares) / size + eps))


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
