"""One request's timeline, and the tallies that it adds to.

All of it runs on the router's event loop, so it needs none of the locks that prometheus-client's own metrics take.
"""

import asyncio
import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from baton.errors import DeadlineError, InvalidRequestError, OverloadedError
from baton.outputs import ChoiceDelta, Piece, Span
from baton.requests.builder import Request

# The histograms' upper bounds run from 1 ms to 1,000 s, and from 1 token to 500,000.
_STEPS = 1, 1.5, 2, 3, 5, 7.5
SECONDS = (*(round(step * 10**power, 5) for power in range(-3, 3) for step in _STEPS), 1000)
TOKENS = tuple(step * 10**power for power in range(6) for step in (1, 2, 5))
_REFUSAL_STATUSES = 400, 401, 403, 404, 408, 415, 429, 503
# A failure is counted under the first of these reasons that its error fits.
FAILURES: dict[str, type[BaseException]] = {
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


class Metrics:
    """Owns all that one router has counted. Each request adds to it through a `Trace`, and /metrics reads it."""

    def __init__(self, model_name: str, clock: Callable[[], float] = time.perf_counter) -> None:
        self.model_name = model_name
        self._clock = clock
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)  # by worker; the router's own is under ""
        self.refusals = Counter(dict.fromkeys(_REFUSAL_STATUSES, 0))  # by HTTP status
        # A worker that has left keeps its role and its series, or its last requests would never be scraped.
        self.roles = {"": "router"}

    def trace(self, request: Request) -> "Trace":
        return Trace(self.tallies, len(request.prompt_ids), self._clock)


class Trace:
    """One request's timeline: a span for each stage that it has been in, starting with the queue.

    The request's task tells it what happens. Each event is counted for the worker whose span is open.
    """

    def __init__(self, tallies: defaultdict[str, Tally], num_prompt_tokens: int, clock: Callable[[], float]) -> None:
        self._tallies = tallies
        self._num_prompt_tokens = num_prompt_tokens
        self._clock = clock
        self._started_at = clock()
        self._ended: list[Span] = []
        self._stage = "queue"
        self._worker = ""
        self._start_s = 0.0
        self._tally = tallies[""]
        self._sent_at: dict[int, float] = {}  # when each choice's last tokens were sent
        self._finishes: list[str] = []
        self._first_token_s: float | None = None
        self._num_reply_tokens = 0

    def begin(self, stage: str, worker: str = "") -> None:
        """End the open span and open the next, unless the request is in that stage on that worker already."""
        if (stage, worker) != (self._stage, self._worker):
            span = self._end_span()
            self._ended.append(span)
            self._stage = stage
            self._worker = worker
            self._start_s = span.end_s
            self._tally = self._tallies[worker]

    def emitted(self, pieces: Iterable[Piece]) -> None:
        """Count pieces that go to the client. Tokens that are sent together have no gap between them."""
        now = self._clock()
        tally = self._tally
        sent_at = self._sent_at
        for piece in pieces:
            if type(piece) is not ChoiceDelta:
                continue
            if piece.finish:
                self._finishes.append(piece.finish.label)
            count = len(piece.token_ids)
            if not count:
                continue
            gap_s = now - sent_at.get(piece.index, now)
            if gap_s:
                tally.between_tokens.observe(gap_s)
            elif not sent_at:
                self._first_token_s = now - self._started_at
                tally.first_token.observe(self._first_token_s)
                tally.num_prompt_tokens += self._num_prompt_tokens
            sent_at[piece.index] = now
            tally.num_reply_tokens += count
            self._num_reply_tokens += count

    def recovered(self, worker: str) -> None:
        """Count that this worker failed, and that the request goes on elsewhere."""
        self._tallies[worker].num_recoveries += 1

    def describe(self) -> str:
        """Return the times and the workers, as the request's line in the log has them."""
        spans = self.spans()
        queued_s = sum(span.end_s - span.start_s for span in spans if span.stage == "queue")
        first = "none" if self._first_token_s is None else f"{self._first_token_s:.3f} s"
        workers = ", ".join(dict.fromkeys(span.worker for span in spans if span.worker)) or "none"
        return f"in {spans[-1].end_s:.3f} s; queue {queued_s:.3f} s; first token {first}; workers {workers}"

    def spans(self) -> tuple[Span, ...]:
        return *self._ended, self._open_span()

    def close(self, error: BaseException | None) -> None:
        """End the last span, and count the request as complete or as failed."""
        tally = self._tally
        last = self._end_span()
        if error is not None:
            reason = next(reason for reason, kind in FAILURES.items() if isinstance(error, kind))
            tally.failures[reason] += 1
            return
        tally.whole_request.observe(last.end_s)
        tally.prompt_lengths.observe(self._num_prompt_tokens)
        tally.reply_lengths.observe(self._num_reply_tokens)
        tally.finishes.update(self._finishes)

    def _open_span(self) -> Span:
        return Span(self._stage, self._worker, self._start_s, self._clock() - self._started_at)

    def _end_span(self) -> Span:
        span = self._open_span()
        self._tally.stages[span.stage].observe(span.end_s - span.start_s)
        return span
