"""When a request is tried again after a lost worker, and how the router finds a request that kills workers.

Each loss is a strike for every request on the worker, and a new token clears a request's strikes. A request with two
strikes is on probation: such requests run one at a time, until each has a new token. So a third strike points at one
request. That request fails, and the router refuses its copies for a while.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.requests.builder import Request

_PROBATION_STRIKES = 2
_LOSSES_PER_RETRY = 8  # a request that gains a token between losses is given up too, but this many times later
_MEMORY_S = 600
_MOST_REMEMBERED = 10_000


class _Record(NamedTuple):
    strikes: int
    forgotten_at: float


class Suspects:
    """Remembers the requests that one router has given up on."""

    def __init__(self, max_retries: int) -> None:
        self.max_retries = max_retries
        self.probation = asyncio.Lock()
        self._records: dict[bytes, _Record] = {}  # the oldest comes first

    def strikes_of(self, request: Request) -> int:
        """Return the strikes that earlier copies of the request have run up. Refuse it if they are too many."""
        while self._records and next(iter(self._records.values())).forgotten_at < time.monotonic():
            self._forget_oldest()
        record = self._records.get(_digest(request)) if self._records else None
        if record is None:
            return 0
        if record.strikes > max(self.max_retries, _PROBATION_STRIKES):
            raise InvalidRequestError(
                f"workers failed {record.strikes} times in a row on this request, so it is refused for {_MEMORY_S} s"
            )
        return record.strikes

    def remember(self, request: Request, strikes: int) -> None:
        self.forget(request)
        self._records[_digest(request)] = _Record(strikes, time.monotonic() + _MEMORY_S)
        if len(self._records) > _MOST_REMEMBERED:
            self._forget_oldest()

    def forget(self, request: Request) -> None:
        if self._records:
            self._records.pop(_digest(request), None)

    def _forget_oldest(self) -> None:
        del self._records[next(iter(self._records))]


class Retries:
    """Counts one request's lost workers, and decides whether the request gets another attempt."""

    def __init__(self, request: Request, suspects: Suspects) -> None:
        self._request = request
        self._suspects = suspects
        self._is_on_probation = False
        self.strikes = 0  # losses since its last new token, which it may have caused
        self.num_losses = 0

    def recall(self) -> None:
        """Take over the strikes of earlier copies of the request, or refuse it."""
        self.strikes = self._suspects.strikes_of(self._request)

    @asynccontextmanager
    async def attempting(self) -> AsyncIterator[None]:
        """Surround one attempt. A request with two strikes first waits for its turn on probation."""
        try:
            if self.strikes >= _PROBATION_STRIKES:
                self._is_on_probation = await self._suspects.probation.acquire()
                self._suspects.strikes_of(self._request)  # a copy that went first may have been given up
            yield
        finally:
            self._end_probation()

    def made_progress(self) -> None:
        self.strikes = 0
        self._end_probation()

    def succeeded(self) -> None:
        self._suspects.forget(self._request)

    def count_loss(self, error: BatonError, may_be_cause: bool) -> None:
        """Count a lost worker, and raise if the request should not be tried again."""
        self.num_losses += 1
        if may_be_cause:
            self.strikes += 1
        max_retries = self._suspects.max_retries
        has_struck_out = self.strikes > max_retries
        if has_struck_out or self.num_losses > _LOSSES_PER_RETRY * (max_retries + 1):
            if may_be_cause:
                self._suspects.remember(self._request, self.strikes if has_struck_out else self.num_losses)
            raise type(error)(f"{UnavailableError.GIVEN_UP} after {self.num_losses} attempts: {error}") from None

    def _end_probation(self) -> None:
        if self._is_on_probation:
            self._is_on_probation = False
            self._suspects.probation.release()


def _digest(request: Request) -> bytes:
    """Name a request without its id and its seed, which a client changes when it sends the request again."""
    parts = request.prompt_ids, request.adapter, request.params.unchecked(seed=None)
    return hashlib.blake2b(repr(parts).encode()).digest()
