"""One tile through the whole tower, as one compiled call.

The threads divide a table of phases as they do in a step (`kernels/step.py`). But a tile can take minutes, and one of
its phases longer than a whole step. So a thread looks at its share of the cores before every task, and one that has had
to give its core back works again when a core is free. It looks for an interrupt just as often.
"""

from typing import Any

import numpy as np

from baton.engine.cpu.kernels.base.jit import entry, inlined
from baton.engine.cpu.kernels.base.threads import compiled_fair_share, fetch_add, peek, sleep, wait_until
from baton.engine.cpu.kernels.step import StepRows, Task, Team, call_kernel

_NAP_MICROSECONDS = 2000  # between two looks for a free core. Each look interrupts whoever has that core
_ALL_TASKS = 2**48  # more than any tile has


@inlined
def _has_core(team: Team, thread: int) -> bool:
    return thread == 0 or thread < compiled_fair_share(team.busy, team.worker, team.num_cores)


@inlined
def _num_tasks(phase: Any) -> int:
    """A table is written for one size of tile, so a phase's `counted` is its size itself."""
    return (phase.counted + phase.unit - 1) // phase.unit * phase.width


@inlined
def _work_on(phases: np.ndarray, number: int, batch: StepRows, team: Team, interrupt: np.ndarray, thread: int) -> None:
    """Take tasks of one phase, until none is left, the thread has lost its core or the tile is interrupted."""
    phase = phases[number]
    num_tasks = _num_tasks(phase)
    num_threads = len(team.taken)
    num_done = 0
    for turn in range(num_threads):
        owner = (thread + turn) % num_threads
        first, stop = num_tasks * owner // num_threads, num_tasks * (owner + 1) // num_threads
        while first + peek(team.taken, owner, number) < stop and _has_core(team, thread) and not peek(interrupt, 0):
            task = first + fetch_add(1, team.taken, owner, number)
            if task < stop:
                ahead = phase.weights + (task + 1) % phase.width * phase.group_bytes
                call_kernel(phase.kernel, phase.arguments, batch, Task(task, phase.counted, thread, ahead))
                num_done += 1
    if num_done:
        fetch_add(num_done, team.done, 0)


@entry
def run_tile(phases: np.ndarray, batch: StepRows, team: Team, interrupt: np.ndarray, thread: int) -> None:
    """Work on the tile as `thread`. No phase reads `batch`.

    The tile is complete when thread 0 returns, unless `interrupt` is set. Then other threads may still be at a task.
    """
    num_before = 0
    for number in range(len(phases)):
        num_after = num_before + _num_tasks(phases[number])
        while peek(team.done, 0) < num_after:
            _work_on(phases, number, batch, team, interrupt, thread)
            if peek(interrupt, 0):
                fetch_add(_ALL_TASKS, team.done, 0)  # or other threads would wait for tasks that nobody takes
                return
            if _has_core(team, thread):
                wait_until(team.done, num_after, 0, 0)
            else:
                sleep(_NAP_MICROSECONDS)
        num_before = num_after
