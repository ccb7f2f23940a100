"""What the threads of a step need from the processor: atomics, waiting, and their share of the cores."""

import numpy as np
from llvmlite import ir
from numba.core import types

from baton.engine.cpu.kernels.base.jit import FEATURES, I32, I64, Array, call, emitted, kernel
from baton.engine.cpu.kernels.base.tiles import LINE_BYTES
from baton.engine.cpu.kernels.base.vector import pointer_to, prefetch_line, shift

_PREFETCH_BYTES = 8 * LINE_BYTES
_SPINS = 2000  # about 50 microseconds: longer than a task of a decoding step


@emitted(types.int64)
def peek(b: ir.IRBuilder, array: Array, *index: ir.Value) -> ir.Value:
    return b.load_atomic(array.at(*index), "acquire", 8)


@emitted(types.int64)
def fetch_add(b: ir.IRBuilder, amount: ir.Value, array: Array, *index: ir.Value) -> ir.Value:
    return b.atomic_rmw("add", array.at(*index), amount, "acq_rel")


@emitted(types.void)
def _pause(b: ir.IRBuilder) -> None:
    if "sse2" in FEATURES:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())


@emitted(types.int64)
def sleep(b: ir.IRBuilder, microseconds: ir.Value) -> ir.Value:
    return b.sext(call(b, "usleep", I32, b.trunc(microseconds, I32)), I64)


@emitted(types.void)
def _prefetch(b: ir.IRBuilder, address: ir.Value) -> None:
    for line in range(0, _PREFETCH_BYTES, LINE_BYTES):
        prefetch_line(b, shift(b, pointer_to(b, address), line))


@kernel
def wait_until(counter: np.ndarray, target: int, start: int, stop: int) -> int:
    """Wait for the counter, and prefetch the addresses from `start` to `stop` meanwhile. Returns how far that got.

    A long wait sleeps: the thread that we wait for may have lost its core, and can have ours.
    """
    spins = 0
    while peek(counter, 0) < target:
        if start < stop:
            _prefetch(start)
            start += _PREFETCH_BYTES
        elif spins < _SPINS:
            _pause()
            spins += 1
        else:
            sleep(20)
    return start


def fair_share(busy: np.ndarray, worker: int, num_cores: int) -> int:
    """The threads that `worker` may run now: a machine's busy workers and image encoders divide its cores evenly."""
    num_before = busy[:worker].sum()
    num_after = busy[worker + 1 :].sum()
    return int(max(1, (num_cores + num_after) // (num_before + 1 + num_after)))


compiled_fair_share = kernel(fair_share)
