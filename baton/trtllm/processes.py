"""TensorRT-LLM's own processes: a start that can hang without a word, and a shutdown that does not wait for them."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import NamedTuple, TypeVar

import psutil

from baton.errors import StartupError

T = TypeVar("T")

TICK_S = 1.0
STALLED_TICKS = 180
EXIT_TIMEOUT_S = 60

_BUSY_SHARE = 0.1  # of a core; an idle worker's heartbeats take far less
_MOVED_BYTES = 2**22
_RANK_MODULE = "mpi4py.futures.server"  # MPI's own daemon is a child too, and must stay for the next start


class _Usage(NamedTuple):
    processor_s: float
    moved_bytes: int  # read from storage, written, or taken as memory


def _usage() -> _Usage:
    """Without the watcher's own work: it reads a file of /proc for every process of the host."""
    processor_s = -time.thread_time()
    moved_bytes = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            processor_s += sum(process.cpu_times()[:2])
            moved_bytes += process.memory_info().rss
            counters = process.io_counters()
            moved_bytes += counters.read_bytes + counters.write_chars
    return _Usage(processor_s, moved_bytes)


def ranks() -> set[psutil.Process]:
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if _RANK_MODULE in process.cmdline():
                found.add(process)
    return found


def start_watched(start: Callable[[], T]) -> tuple[T, set[psutil.Process]]:
    """Returns its result and its ranks. A start may take long, but not while it computes, reads and writes nothing."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(start())
        except BaseException as error:
            result.set_exception(error)

    others = ranks()
    threading.Thread(target=run, name="trtllm-start", daemon=True).start()
    recent: deque[_Usage] = deque(maxlen=STALLED_TICKS + 1)
    while not wait([result], TICK_S).done:
        recent.append(now := _usage())
        computing = abs(now.processor_s - recent[0].processor_s) > _BUSY_SHARE * STALLED_TICKS * TICK_S
        if (
            len(recent) > STALLED_TICKS
            and not computing
            and abs(now.moved_bytes - recent[0].moved_bytes) < _MOVED_BYTES
        ):
            await_exit(ranks() - others, timeout_s=0)
            raise StartupError(
                f"it made no progress for {STALLED_TICKS * TICK_S:g} s; look for an error of MPI's in its log, "
                f"{os.path.realpath('/proc/self/fd/2')}, which `baton serve` also prints"
            )
    return result.result(), ranks() - others


def await_exit(processes: set[psutil.Process], timeout_s: float = EXIT_TIMEOUT_S) -> None:
    """A GPU's memory is free only once they have gone."""
    _, late = psutil.wait_procs(processes, timeout_s)
    for process in late:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(late, EXIT_TIMEOUT_S)
