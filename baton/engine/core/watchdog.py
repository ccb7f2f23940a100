"""Tells a stuck step from a long one: a long one uses the processor, in its thread or in a child that compiles."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import psutil

# It counts ticks and not time, so a process that was suspended is not stuck when it wakes.
TICK_S = 1.0
IDLE_TICKS = 20
LONGEST_TICKS = 900  # a thread that waits for a hung GPU or rank spins, and so looks busy
_BUSY_SHARE = 0.01


class Watched(Protocol):
    """A thread that works in turns: the engine's, or the image encoder's."""

    @property
    def turn(self) -> int | None:
        """Return the number of the turn that is under way, or None while the thread waits for work."""

    @property
    def thread_id(self) -> int | None: ...

    @property
    def waits_for_stages(self) -> bool: ...


async def watch(thread: Watched, on_stuck: Callable[[], object], allowance: Callable[[], float] = lambda: 1) -> None:
    """`allowance` tells how many times `LONGEST_TICKS` the present turn may take."""
    await _until_stuck(thread, allowance)
    on_stuck()


async def _until_stuck(thread: Watched, allowance: Callable[[], float]) -> None:
    watched: int | None = None
    used_s: list[float] = []
    while True:
        await asyncio.sleep(TICK_S)
        if thread.turn is None or thread.turn != watched:
            watched = thread.turn
            used_s = []
            continue
        used_s.append(_processor_seconds(thread.thread_id))
        if len(used_s) >= LONGEST_TICKS * allowance():
            return
        if thread.waits_for_stages:  # they may be at work on other machines, and a lost one is reported
            continue
        if len(used_s) > IDLE_TICKS and abs(used_s[-1] - used_s[-1 - IDLE_TICKS]) < _BUSY_SHARE * IDLE_TICKS * TICK_S:
            return


def _processor_seconds(thread_id: int | None) -> float:
    process = psutil.Process()
    threads = [each for each in process.threads() if each.id == thread_id] or process.threads()  # macOS has no ids
    total = sum(each.user_time + each.system_time for each in threads)
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            total += sum(child.cpu_times()[:2])
    return total
