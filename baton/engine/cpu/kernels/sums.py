"""The tree that adds the slices of a sum (`baton/models/tensors/slices.py`), and the phases in which ranks meet.

Slices come one at a time, and the sums that still wait for a partner lie in a scratch array with a row for each level.
Level 0 has the running sum of an odd count of slices, and level n the sum of 2 ** (n - 1) of those. Of eight slices,
the sixth is added to level 1, which has the fifth, and their sum waits in level 2. Level 3 has the first four by then.
"""

from typing import Any, NamedTuple

import numpy as np

from baton.engine.cpu.kernels.base.jit import inlined, kernel
from baton.engine.cpu.kernels.base.threads import fetch_add, wait_until
from baton.engine.cpu.kernels.base.vector import WIDTH, load, splat, store
from baton.engine.cpu.kernels.step import StepRows, Task, phase_kernel, rows_of

LEVELS = 12  # enough for 1,024 slices


class Meeting(NamedTuple):
    arrivals: np.ndarray  # [ranks, a cache line]: how many meetings each rank has come to
    rank: int


class Adding(NamedTuple):
    addends: np.ndarray  # [all ranks' addends, rows, width]
    tree: np.ndarray  # [threads, LEVELS, width]
    accumulates: int  # if so, `scale` times the sum is added to the target. Otherwise the sum replaces it
    scale: float
    target: np.ndarray


@kernel
def path_of(index: int, count: int) -> tuple[int, int, int]:
    """Return what becomes of slice `index` of `count`: the range of levels that are added to it, and where it waits."""
    odd = count // (count & -count)
    run, place = divmod(index, odd)
    first = 0 if place else 1
    if place < odd - 1:
        return first, 1, 0
    stop = 1
    while run & 1:
        run >>= 1
        stop += 1
    return first, stop, stop


@inlined
def carry(value: Any, path: tuple[int, int, int], tree: np.ndarray, at: int) -> Any:
    """Take one vector of a slice along its path. For the last slice, this returns the whole sum."""
    first, stop, waiting = path
    for level in range(first, stop):
        value = load(tree, level, at) + value
    store(value, tree, waiting, at)
    return value


@kernel
def add_row(adding: Adding, row: int, thread: int) -> None:
    addends, trees, accumulates, scale, target = adding
    tree = trees[thread]
    for index in range(len(addends)):
        path = path_of(index, len(addends))
        for at in range(0, addends.shape[2], WIDTH):
            value = carry(load(addends, index, row, at), path, tree, at)
            if index == len(addends) - 1:
                store(load(target, row, at) + value * splat(scale) if accumulates else value, target, row, at)


@phase_kernel
def add_up(given: Any, batch: StepRows, task: Task) -> None:
    for row in rows_of(task):
        add_row(given[0], row, task.thread)


@phase_kernel
def meet(given: Any, batch: StepRows, task: Task) -> None:
    """One task waits until every rank has come this far. Each rank's earlier phases can then be read by all."""
    arrivals, rank = given[0]
    count = 1 + fetch_add(1, arrivals, rank, 0)
    for other in range(len(arrivals)):
        wait_until(arrivals[other], count, 0, 0)
