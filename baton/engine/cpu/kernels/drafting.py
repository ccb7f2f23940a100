"""The phases that drafts need: filling the first block of a tree's side branch, and keeping hidden states."""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.vector import WIDTH, load, store
from baton.engine.cpu.kernels.mixers.attention import KEYS, PAGE, Layer
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of


class Tapping(NamedTuple):
    hidden: np.ndarray
    layer: Layer  # a page is [PAGE, padded size]


@phase_kernel
def copy_slots(given: Any, batch: StepRows, task: Task) -> None:
    """A task is one of the step's copies."""
    cache, table, layer = given[0]
    copy = batch.copies[table, task.number]
    first, stop = np.uint64(copy[2]), np.uint64(copy[3])
    size = np.uint64(cache.shape[4] // PAGE)
    for head in range(cache.shape[2]):
        for part in range(cache.shape[3]):
            source = cache[copy[0], layer, head, part]
            target = cache[copy[1], layer, head, part]
            if part == KEYS and cache.shape[3] > 1:
                for dim in range(size):
                    for at in range(dim * np.uint64(PAGE) + first, dim * np.uint64(PAGE) + stop):
                        target[at] = source[at]
            else:
                for at in range(first * size, stop * size):
                    target[at] = source[at]


@phase_kernel
def keep_tap(given: Any, batch: StepRows, task: Task) -> None:
    hidden, (cache, table, layer) = given[0]
    size = cache.shape[4] // PAGE
    for row in rows_of(task):
        position = batch.positions[row]
        page = cache[batch.pages[batch.tables[table, row] + position // PAGE], layer, 0, 0]
        for at in range(0, size, WIDTH):
            store(load(hidden, row, at), page, position % PAGE * size + at)
