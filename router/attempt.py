"""One attempt at a request on the workers that the queue chose for it, and when the request gets another.

1. A Prefill on the context worker computes the prompt, and answers with a handoff: the first tokens and a KV source.
2. A Decode on the generation worker judges those tokens, pulls the KV from the context worker, and streams the rest.
3. The attempt cancels the Prefill once the KV has arrived. `ctx_worker/service.py` then frees the prompt's blocks.

An unsplit request and a recovery have only the Decode. Two things make a split request faster. If the generation worker
has more of the prompt cached than the context worker, a Prefill there first offers that part. And if a long prompt's KV
has to cross a network, the Decode opens early and pulls the KV while it is being computed.

Neither command carries pixels. A worker that has to encode a tile asks for them on its stream (`router/pixels.py`).

However the attempt ends, it cancels every stream that is still open. So the workers free all that they hold for a
request whose client has left.
"""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from baton.concurrency import run_sized
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.outputs import Piece
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.router.metrics.tracing import Trace
from baton.router.pixels import PixelSender
from baton.router.reply import KnownTokens, Stitcher
from baton.router.scheduling import Admission, Ticket
from baton.router.workers import SilenceError, Stream, Worker
from baton.transport import wire
from baton.v1 import workers_pb2 as pb

_PROBATION_STRIKES = 2
_LOSSES_PER_RETRY = 8  # a request that gains a token between losses is given up too, but this many times later
_MEMORY_S = 600
_MOST_REMEMBERED = 10_000


@dataclass(frozen=True)
class Fault:
    """The worker on which an attempt failed."""

    worker: Worker
    may_be_caused: bool  # by this request; false if the worker was lost before the request reached it


class Attempt:
    """Owns one request's streams on its workers. A flight makes one for each attempt, and runs it once."""

    def __init__(
        self,
        ticket: Ticket[Worker],
        *,
        weights_id: str | None,
        stitcher: Stitcher,
        trace: Trace,
        on_output: Callable[[list[Piece]], None],
    ) -> None:
        self._ticket = ticket
        self._route = ticket.route
        self._weights_id = weights_id
        self._stitcher = stitcher
        self._trace = trace
        self.on_output = on_output  # the channel calls it directly, so no task wakes here for a token
        self._events: asyncio.Queue[tuple[Stream | None, pb.Event | BatonError]] = asyncio.Queue()
        self._pixels: PixelSender | None = None  # made when a worker first asks
        self._streams: dict[Stream, Fault] = {}  # each with whom to blame if it fails
        self._exporting: set[Stream] = set()  # the Prefills that have answered, and now only hold their KV
        self.fault: Fault | None = None

    def on_event(self, stream: Stream, event: pb.Event | BatonError) -> None:
        self._events.put_nowait((stream, event))

    async def run(self, known: list[KnownTokens]) -> None:
        """Carry the reply from its `known` tokens to its end. If that fails on a worker, `fault` names the worker."""
        request = self._ticket.request
        id_lists = [request.params.allowed_token_ids or (), *(each.token_ids for each in known)]
        message = await run_sized(sum(map(len, id_lists)), _decode_request, request, known)
        generation = self._route.generation
        try:
            if self._route.context:
                await self._run_split(self._route.context, message)
            else:
                self._trace.begin("decode" if known else "prefill", generation.member.id)
                self._open(generation, decode=message)
                await self._follow_decode(prefill=None, counts_cached=not known)
        finally:
            for stream in reversed(list(self._streams)):  # the Decode goes first, so that its pull seldom fails
                self._close(stream)
            if self._pixels:
                self._pixels.close()
                self._pixels = None
            # The streams refer back to this attempt. That cycle would keep the whole reply until the collector runs.
            while not self._events.empty():
                self._events.get_nowait()

    async def _run_split(self, context: Worker, decode_request: pb.DecodeRequest) -> None:
        generation = self._route.generation
        self._trace.begin("prefill", context.member.id)
        prefill_request = pb.PrefillRequest(request=decode_request.request, offers_early=self._route.is_early)
        prefix, num_recomputed = await self._offer_cached_prefix(prefill_request)
        prefill = self._open(context, prefill=prefill_request)
        early_decode = None
        while not (event := await self._next_event(prefill)).HasField("handoff"):
            if prefix and event.kv_released:
                self._close(prefix)
            elif event.HasField("early_source"):
                decode_request.early_source.CopyFrom(event.early_source)
                early_decode = self._open(generation, decode=decode_request)
        self._exporting.add(prefill)
        if prefix:
            self._close(prefix)
        Admission.release_context(self._ticket)
        self._stitcher.prompt_computed(max(event.handoff.cached_tokens - num_recomputed, 0))

        self._trace.begin("transfer", generation.member.id)
        if early_decode:
            early_decode.send_handoff(event.handoff)
        else:
            decode_request.handoff.CopyFrom(event.handoff)
            self._open(generation, decode=decode_request)
        await self._follow_decode(prefill, counts_cached=True)

    async def _offer_cached_prefix(self, prefill_request: pb.PrefillRequest) -> tuple[Stream | None, int]:
        """Have the generation worker offer the start of the prompt, and make that the source of `prefill_request`.

        Returns the stream that holds the KV, and how many of its tokens were no longer cached and had to be computed.
        """
        num_tokens = self._route.num_prefix_tokens
        if not num_tokens:
            return None, 0
        start = _start_of(prefill_request.request, num_tokens)
        stream = self._open(self._route.generation, prefill=pb.PrefillRequest(request=start, is_cached_prefix=True))
        event = await self._next_event(stream, sends_pixels=False)
        if event.HasField("pixels_wanted"):  # it has evicted an image's blocks, which the context worker computes anew
            self._close(stream)
            return None, 0
        handoff = event.handoff
        self._exporting.add(stream)
        prefill_request.kv_source.CopyFrom(handoff.kv_source)
        prefill_request.source_tokens = num_tokens
        return stream, num_tokens - handoff.cached_tokens

    async def _follow_decode(self, prefill: Stream | None, counts_cached: bool) -> None:
        """Wait for the end of the Decode. Its tokens go to `on_output` meanwhile."""
        while not (event := await self._next_event()).HasField("end"):
            if prefill and event.kv_released:
                self._close(prefill)
            if counts_cached and event.HasField("cached_tokens"):
                self._stitcher.prompt_computed(event.cached_tokens)
            self._trace.begin("decode", self._route.generation.member.id)

    async def _next_event(self, source: Stream | None = None, sends_pixels: bool = True) -> pb.Event:
        """Return the next event, of `source` if one is given. Raise the error of any stream that the reply needs."""
        while True:
            stream, event = await self._events.get()
            if stream is None:  # the request's source of pixels has failed
                raise cast(BatonError, event)
            if stream not in self._streams:
                continue
            if isinstance(event, pb.Event):
                if sends_pixels and event.HasField("pixels_wanted"):
                    self._send_pixels(stream, event.pixels_wanted)
                elif source in (None, stream):
                    return event
            # If the worker that holds the KV has died, its peer's pull fails and that peer computes the prompt itself.
            # If it is only silent, the pull would hang.
            elif stream not in self._exporting or isinstance(event, SilenceError):
                self.fault = self._streams[stream]
                raise event

    def _send_pixels(self, stream: Stream, wanted: pb.PixelsWanted) -> None:
        if self._pixels is None:
            self._pixels = PixelSender(self._ticket.request, lambda error: self._events.put_nowait((None, error)))
        self._pixels.answer(stream, wanted)

    def _open(self, worker: Worker, **command: Any) -> Stream:
        try:
            stream = worker.open(self, self._weights_id, **command)
        except BatonError:
            self.fault = Fault(worker, may_be_caused=False)
            raise
        self._streams[stream] = Fault(worker, may_be_caused=worker.is_responsive)
        return stream

    def _close(self, stream: Stream) -> None:
        stream.cancel()
        self._streams.pop(stream, None)
        self._exporting.discard(stream)


def _decode_request(request: Request, known: list[KnownTokens]) -> pb.DecodeRequest:
    choices = (pb.KnownChoice(index=index, token_ids=ids, logprobs=logprobs) for index, ids, logprobs in known)
    return pb.DecodeRequest(request=wire.request_to_wire(request), known_choices=choices)


def _start_of(request: pb.WorkerRequest, num_tokens: int) -> pb.WorkerRequest:
    """Make a request for nothing but the KV of a prompt's first tokens, which do not end inside a tile."""
    given = request.params
    params = SamplingParams(temperature=0, seed=0, cache_salt=given.cache_salt or None, priority=given.priority)
    return pb.WorkerRequest(
        request_id=request.request_id,
        prompt_token_ids=request.prompt_token_ids[:num_tokens],
        params=wire.params_to_wire(params),
        adapter=request.adapter,
        image_spans=[span for span in request.image_spans if span.start < num_tokens],
    )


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
    """Counts one request's lost workers, and decides whether the request gets another attempt.

    Each loss is a strike for every request on the worker, and a new token clears a request's strikes. A request with
    two strikes is on probation: such requests run one at a time, until each has a new token. So a third strike points
    at the one request that kills workers. That request fails, and the router refuses its copies for a while.
    """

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
    parts = request.prompt_ids, request.image_spans, request.adapter, request.params.unchecked(seed=None)
    return hashlib.blake2b(repr(parts).encode()).digest()
