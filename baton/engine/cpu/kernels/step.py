"""One forward pass of the whole model, as one compiled call.

A model is a table of phases. A phase is a kernel, its arguments and a number of independent tasks. Each
thread works through its own range of a phase's tasks, then takes what is left of the others' ranges. A phase
ends when its tasks are done, not when all threads arrive, so a thread may join late, lose its core
or leave between two tasks.

Kernels are called by address, so each is compiled once, and only if a model has it.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba._dispatcher import compute_fingerprint
from numba.core import types
from numba.extending import intrinsic

from baton.engine.cpu.kernels.base.jit import I8, entry, inlined
from baton.engine.cpu.kernels.base.threads import compiled_fair_share, fetch_add, peek, wait_until

# Places in `StepRows.counts`. Each layer of experts has one more, for how many of them it uses.
ROWS, OUTPUT_ROWS, SPANS, OUTPUT_SPANS, CHUNKS, COPIES, TAPPED_ROWS, ADAPTED_ROWS, ONE, IMAGE_ROWS = range(10)
NUM_COUNTS = IMAGE_ROWS + 1
ROWS_PER_TASK = 4

PHASE = np.dtype(
    [
        ("kernel", np.int64),  # an address, as are `arguments` and `weights`
        ("arguments", np.int64),
        ("counted", np.int64),  # which of the step's counts is its size
        ("unit", np.int64),  # each so much of that size gives `width` tasks
        ("width", np.int64),
        ("weights", np.int64),  # of a matmul, whose tasks are groups of features
        ("group_bytes", np.int64),
        ("next_matmul", np.int64),  # the phase to prefetch for
    ]
)

_FETCH_AHEAD_BYTES = 384 * 1024  # well within a second-level cache


class StepRows(NamedTuple):
    """The rows of a step. Those that need logits come first, and so do their spans."""

    positions: np.ndarray  # [rows]
    tables: np.ndarray  # [caches, rows]: where each row's sequence starts in `pages`
    pages: np.ndarray
    spans: np.ndarray  # [spans, (first row, rows)]: consecutive tokens that attend together
    chunks: np.ndarray  # [chunks, (first row, rows, the same of its last tokens, which need logits, drafts)]
    copies: np.ndarray  # [caches, copies, (source page, target page, first slot, end)], for a tree's side branches
    adapters: np.ndarray  # [rows]: an address, or 0
    adapted: np.ndarray  # the rows that have one, sorted by it
    counts: np.ndarray  # each step has its own, since a late thread may still be reading the last one's


class Task(NamedTuple):
    number: int
    size: int  # the phase's
    thread: int
    ahead: int  # the address of the weights that this thread will need next


class Team(NamedTuple):
    taken: np.ndarray  # [threads, phases]: tasks taken from each thread's range
    done: np.ndarray  # [1]: tasks finished, over all phases
    busy: np.ndarray  # [workers of this machine], in shared memory
    worker: int
    num_cores: int


_INTEGERS = np.zeros(1, np.int64)
_TABLE = _INTEGERS[None]
ANY_ROWS = StepRows(_INTEGERS, _TABLE, _INTEGERS, _TABLE, _TABLE, _TABLE[None], *[_INTEGERS] * 3)
_BATCH = numba.typeof(ANY_ROWS)
_TASK = numba.typeof(Task(0, 0, 0, 0))


def phase_kernel(function: Callable[[Any, StepRows, Task], None]) -> Any:
    """Compile a phase's kernel. Its first parameter points at its arguments, so it begins with `given[0]`."""
    return entry(function, no_cpython_wrapper=True)


_addresses: dict[tuple[Any, bytes], int] = {}


def address_of(kernel: Any, arguments: tuple[Any, ...]) -> int:
    """Return the address of the kernel, compiled for arguments of these types.

    Numba takes far longer to name the types than to fingerprint them, and every update asks again for each phase.
    """
    key = kernel, compute_fingerprint(arguments)
    if key not in _addresses:
        _addresses[key] = _compile(kernel, arguments)
    return _addresses[key]


def _compile(kernel: Any, arguments: tuple[Any, ...]) -> int:
    signature = types.CPointer(numba.typeof(arguments)), _BATCH, _TASK
    kernel.compile(signature)
    compiled = kernel.overloads[signature]
    context = compiled.target_context
    assert context.get_abi_sizeof(context.get_data_type(signature[0].dtype)) == len(in_memory(arguments))
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def in_memory(value: Any) -> bytes:
    """Arguments as Numba lays them out: a word for each number, and its own record for each array."""
    if isinstance(value, tuple):
        return b"".join(map(in_memory, value))
    if isinstance(value, np.ndarray):
        words = 0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides
        return struct.pack(f"{len(words)}q", *words)
    return struct.pack({int: "q", float: "d", type(None): "q"}[type(value)], value or 0)


@intrinsic
def call_kernel(typing: Any, kernel: Any, arguments: Any, batch: Any, task: Any) -> Any:
    def lower(context: Any, b: Any, signature: Any, values: Any) -> Any:
        kinds = types.voidptr, _BATCH, _TASK
        function = b.inttoptr(values[0], context.call_conv.get_function_type(types.none, kinds).as_pointer())
        given = b.inttoptr(values[1], I8.as_pointer()), *values[2:]
        return context.call_conv.call_function(b, function, types.none, kinds, given)[1]

    return types.none(types.int64, types.int64, _BATCH, _TASK), lower


@inlined
def rows_of(task: Task) -> range:
    return range(task.number * ROWS_PER_TASK, min((task.number + 1) * ROWS_PER_TASK, task.size))


@inlined
def _num_tasks(phase: Any, batch: StepRows) -> int:
    return (batch.counts[phase.counted] + phase.unit - 1) // phase.unit * phase.width


@inlined
def _weights_of(phase: Any, used: np.ndarray, task: int) -> int:
    expert = used[task // phase.width, 0] if phase.counted >= NUM_COUNTS else 0
    return phase.weights + (expert * phase.width + task % phase.width) * phase.group_bytes


@entry
def run_step(phases: np.ndarray, used: np.ndarray, batch: StepRows, team: Team, thread: int) -> None:
    """Work on the step as `thread`. It is complete when thread 0 returns. `used` lists the present layer's experts."""
    num_threads = len(team.taken)
    num_before = 0
    fetched = fetch_stop = 0  # in the weights of this thread's next matmul tasks
    for number in range(len(phases)):
        phase = phases[number]
        fetched = wait_until(team.done, num_before, fetched, fetch_stop)
        if thread > 0 and thread >= compiled_fair_share(team.busy, team.worker, team.num_cores):
            return
        size = batch.counts[phase.counted]
        num_tasks = _num_tasks(phase, batch)
        following = phases[phase.next_matmul]
        is_known = following.counted < NUM_COUNTS or following.counted == phase.counted  # its experts have been chosen
        next_weights = phase.weights
        if phase.weights and is_known:
            next_weights = _weights_of(following, used, _num_tasks(following, batch) * thread // num_threads)
        num_done = 0
        for turn in range(num_threads):
            owner = (thread + turn) % num_threads
            first, stop = num_tasks * owner // num_threads, num_tasks * (owner + 1) // num_threads
            while first + peek(team.taken, owner, number) < stop:
                task = first + fetch_add(1, team.taken, owner, number)
                if task >= stop:
                    break
                ahead = _weights_of(phase, used, task + 1) if task + 1 < stop else next_weights
                call_kernel(phase.kernel, phase.arguments, batch, Task(task, size, thread, ahead))
                num_done += 1
        if num_done:
            fetch_add(num_done, team.done, 0)
        num_before += num_tasks
        if phase.weights:
            fetched = next_weights
            fetch_stop = next_weights + _FETCH_AHEAD_BYTES * is_known
    if thread == 0:
        wait_until(team.done, num_before, 0, 0)
