"""One request's timeline, and the tallies that it adds to.

All of it runs on the router's event loop, so it needs none of the locks that prometheus-client's own metrics take.
"""

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from baton.errors import DeadlineError, InvalidRequestError, OverloadedError
from baton.outputs import ChoiceDelta, Piece, Span

_STEPS = 1, 1.5, 2, 3, 5, 7.5
SECONDS = (*(round(step * 10**power, 5) for power in range(-3, 3) for step in _STEPS), 1000)
TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))
FAILURES: dict[str, type[BaseException]] = {  # the first that fits
    "refused": OverloadedError,
    "invalid": InvalidRequestError,
    "deadline": DeadlineError,
    "cancelled": asyncio.CancelledError,
    "error": BaseException,
}


class Histogram:
    def __init__(self, bounds: tuple[float, ...] = SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


@dataclass
class Tally:
    """What a router has seen of one worker, or of its own queue."""

    stages: defaultdict[str, Histogram] = field(default_factory=lambda: defaultdict(Histogram))
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    whole_request: Histogram = field(default_factory=Histogram)
    prompt_lengths: Histogram = field(default_factory=lambda: Histogram(TOKENS))
    reply_lengths: Histogram = field(default_factory=lambda: Histogram(TOKENS))
    finishes: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    num_prompt_tokens: int = 0
    num_reply_tokens: int = 0
    num_recoveries: int = 0


class Trace:
    """It starts in the queue. Whatever happens is counted for the worker whose span is open."""

    def __init__(self, tallies: defaultdict[str, Tally], num_prompt_tokens: int, clock: Callable[[], float]) -> None:
        self._tallies = tallies
        self._num_prompt_tokens = num_prompt_tokens
        self._clock = clock
        self._taken_at = clock()
        self._ended: list[Span] = []
        self._stage = "queue"
        self._worker = ""
        self._start_s = 0.0
        self._tally = tallies[""]
        self._sent_at: dict[int, float] = {}  # by choice
        self._finishes: list[str] = []
        self._first_token_s: float | None = None
        self._num_reply_tokens = 0

    def begin(self, stage: str, worker: str = "") -> None:
        """End the open span and open the next, unless that is the same one."""
        if (stage, worker) != (self._stage, self._worker):
            self._ended.append(span := self._end_span())
            self._stage = stage
            self._worker = worker
            self._start_s = span.end_s
            self._tally = self._tallies[worker]

    def emitted(self, pieces: Iterable[Piece]) -> None:
        """Tokens of one choice that are sent together make one gap, as the client sees it."""
        now = self._clock()
        tally = self._tally
        sent_at = self._sent_at
        for piece in pieces:
            if type(piece) is not ChoiceDelta:
                continue
            if piece.finish:
                self._finishes.append(piece.finish.label)
            if not (count := len(piece.token_ids)):
                continue
            if not sent_at:
                self._first_token_s = now - self._taken_at
                tally.first_token.observe(self._first_token_s)
                tally.num_prompt_tokens += self._num_prompt_tokens
            elif (last := sent_at.get(piece.index, now)) != now:
                tally.between_tokens.observe(now - last)
            sent_at[piece.index] = now
            tally.num_reply_tokens += count
            self._num_reply_tokens += count

    def recovered(self, worker: str) -> None:
        """That worker failed, and the request goes on elsewhere."""
        self._tallies[worker].num_recoveries += 1

    def describe(self) -> str:
        """For the request's line in the log."""
        spans = self.spans()
        queued_s = sum(span.end_s - span.start_s for span in spans if span.stage == "queue")
        first = "none" if self._first_token_s is None else f"{self._first_token_s:.3f} s"
        workers = ", ".join(dict.fromkeys(span.worker for span in spans if span.worker)) or "none"
        return f"in {spans[-1].end_s:.3f} s; queue {queued_s:.3f} s; first token {first}; workers {workers}"

    def spans(self) -> tuple[Span, ...]:
        return *self._ended, self._open_span()

    def close(self, error: BaseException | None) -> None:
        tally = self._tally
        last = self._end_span()
        if error is not None:
            tally.failures[next(reason for reason, kind in FAILURES.items() if isinstance(error, kind))] += 1
            return
        tally.whole_request.observe(last.end_s)
        tally.prompt_lengths.observe(self._num_prompt_tokens)
        tally.reply_lengths.observe(self._num_reply_tokens)
        tally.finishes.update(self._finishes)

    def _open_span(self) -> Span:
        return Span(self._stage, self._worker, self._start_s, self._clock() - self._taken_at)

    def _end_span(self) -> Span:
        span = self._open_span()
        self._tally.stages[span.stage].observe(span.end_s - span.start_s)
        return span
