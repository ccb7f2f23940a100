"""Hands the engine's events to their calls, on the event loop."""

import asyncio

from baton.engine.core.jobs import Event, Job
from baton.outputs import ChoiceDelta

# A message takes the loop about a third of this. A loop that is never idle is very slow to accept
# new calls, so with many streams and quick steps each message carries several tokens instead.
_PAUSE_PER_MESSAGE_S = 200e-6


class EventBatcher:
    """Owns the events that wait for their stream's next message."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._held: dict[Job, list[Event]] = {}
        self._pausing = False

    def deliver(self, events: dict[Job, list[Event]]) -> None:
        for job, news in events.items():
            self._held.setdefault(job, []).extend(news)
            last = news[-1] if news else None
            if not (isinstance(last, ChoiceDelta) and last.position > 0):  # only the middle of a stream can wait
                job.receive(self._held.pop(job))
        if not self._pausing:
            self._flush()

    def _flush(self) -> None:
        held = self._held
        self._held = {}
        for job, news in held.items():
            job.receive(news)
        pause_s = len(held) * _PAUSE_PER_MESSAGE_S
        self._pausing = pause_s >= 0.001  # the loop's timers count milliseconds
        if self._pausing:
            self._loop.call_later(pause_s, self._flush)
