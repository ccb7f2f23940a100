"""One tile through the whole tower, as one compiled call.

The threads divide a table of phases as they do in a step (`kernels/step.py`). But a tile can take minutes, and one of
its phases longer than a whole step. So a thread looks at its share of the cores before every task, and one that has had
to give its core back works again when a core is free.
"""

import numpy as np

from baton.engine.cpu.kernels.base.jit import entry, inlined
from baton.engine.cpu.kernels.base.threads import compiled_fair_share, fetch_add, peek, sleep, wait_until
from baton.engine.cpu.kernels.step import StepRows, Task, Team, call_kernel

_NAP_MICROSECONDS = 2000  # between two looks for a free core. Each look interrupts whoever has that core


@inlined
def _has_core(team: Team, thread: int) -> bool:
    return thread == 0 or thread < compiled_fair_share(team.busy, team.worker, team.num_cores)


@inlined
def _work_on(phases: np.ndarray, number: int, num_tasks: int, batch: StepRows, team: Team, thread: int) -> None:
    """Take tasks of one phase, until none is left or the thread has lost its core."""
    phase = phases[number]
    num_threads = len(team.taken)
    num_done = 0
    for turn in range(num_threads):
        owner = (thread + turn) % num_threads
        first, stop = num_tasks * owner // num_threads, num_tasks * (owner + 1) // num_threads
        while first + peek(team.taken, owner, number) < stop and _has_core(team, thread):
            task = first + fetch_add(1, team.taken, owner, number)
            if task < stop:
                ahead = phase.weights + (task + 1) % phase.width * phase.group_bytes
                call_kernel(phase.kernel, phase.arguments, batch, Task(task, phase.counted, thread, ahead))
                num_done += 1
    if num_done:
        fetch_add(num_done, team.done, 0)


@entry
def run_tile(phases: np.ndarray, batch: StepRows, team: Team, thread: int) -> None:
    """Work on the tile as `thread`. It is complete when thread 0 returns.

    A table is written for one size of tile, so a phase's `counted` is its size itself. No phase reads `batch`.
    """
    num_before = 0
    for number in range(len(phases)):
        phase = phases[number]
        num_tasks = (phase.counted + phase.unit - 1) // phase.unit * phase.width
        num_after = num_before + num_tasks
        while peek(team.done, 0) < num_after:
            _work_on(phases, number, num_tasks, batch, team, thread)
            if _has_core(team, thread):
                wait_until(team.done, num_after, 0, 0)
            else:
                sleep(_NAP_MICROSECONDS)
        num_before = num_after
