"""The life of a request.

1. It waits in the queue until a generation worker has room for it.
2. `Prefill` on a context worker gives a handoff: the first tokens and a KV source.
3. `Decode` on a generation worker judges those tokens, pulls the KV itself and streams the rest.
4. Both streams are stitched into one reply, and `Prefill` is closed once the KV has arrived.

If a worker is lost, or the client falls far behind, the attempt ends. The next is `Decode` with the tokens so far.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import grpc

from baton.concurrency.interrupts import Interruptible
from baton.config import RouterConfig
from baton.errors import BatonError, DeadlineError, StepError, TransferError, UnavailableError
from baton.outputs import Piece
from baton.requests.builder import Request
from baton.router.intake.sizes import run_sized
from baton.router.metrics import Metrics
from baton.router.reply import Reply
from baton.router.scheduling.admission import Admission, QueueOrder, Ticket
from baton.router.scheduling.suspects import PROBATION_STRIKES, Suspects
from baton.router.stitching import KnownTokens, Stitcher
from baton.router.workers import Worker
from baton.transport import rpc, wire
from baton.transport.members import View
from baton.v1 import workers_pb2 as pb

logger = logging.getLogger(__name__)

_LOSSES_PER_RETRY = 8  # a request that gains a token between losses is given up too, but this many times later
_BEAM_PROGRESS_S = 5  # beams show no token until the end, so lasting this long counts as one


class _AbortedError(Exception):
    pass


@dataclass
class Shared:
    """What all of a router's requests use."""

    config: RouterConfig
    admission: Admission
    suspects: Suspects
    metrics: Metrics
    view: View


class Flight:
    """One request's task. It owns the request's ticket, its calls to workers and the reply so far.

    The router calls `run` once, and may call `abort` meanwhile.
    """

    def __init__(self, shared: Shared, request: Request, reply: Reply, index: int, arrival: int) -> None:
        self._shared = shared
        self._request = request
        self._reply = reply
        self._index = index
        self._arrival = arrival
        self._stitcher = Stitcher(request)
        self._trace = shared.metrics.trace(request)
        self._whole = Interruptible()
        self._deadline: float | None = None
        self._version: str | None = None
        self._strikes = self._losses = 0
        self._on_probation = False
        self._worker: Worker | None = None  # the one that the attempt is waiting for
        self._lender: Worker | None = None  # the context worker, from its handoff until the KV has arrived
        self._accepted = False  # whether that worker has seen the request
        self._opened_at = 0.0
        self.running = False  # admitted, so it needs its weights to stay
        self.suspended = False  # waiting for its client

    def abort(self) -> None:
        """Finish with the tokens so far."""
        self._whole.interrupt(_AbortedError())

    async def run(self, timeout_s: float | None) -> None:
        failure: BaseException | None = None
        try:
            await self._complete(timeout_s)
        except BaseException as error:
            failure = error
            raise
        finally:
            self._trace.close(failure)
            if self._shared.config.enable_log_requests:
                outcome = type(failure).__name__ if failure else "done"
                counts = len(self._request.prompt_ids), self._stitcher.num_tokens
                logger.info("%s: %s, %d + %d tokens %s", self._name, outcome, *counts, self._trace.describe())

    @property
    def _name(self) -> str:
        return f"request {self._request.id} (x-request-id {self._reply.call_id!r})"

    async def _complete(self, timeout_s: float | None) -> None:
        timeout_s = min((each for each in (timeout_s, self._request.params.timeout) if each is not None), default=None)
        try:
            async with asyncio.timeout(timeout_s) as limit, self._whole:
                self._deadline = limit.when()
                self._strikes = self._shared.suspects.strikes_of(self._request)
                while not await self._attempt():
                    pass
        except (TimeoutError, DeadlineError):
            raise DeadlineError(f"the request did not finish in its {timeout_s:.3g} s") from None
        except _AbortedError:
            self._pin_version()
            self._emit(self._stitcher.abort())
        pieces, usage = self._stitcher.finish()
        self._emit(pieces)
        timeline = self._trace.spans() if self._request.params.return_timeline else ()
        self._reply.add(self._index, [replace(usage, weights_version=self._pin_version(), timeline=timeline)])

    async def _attempt(self) -> bool:
        """Returns whether the reply is complete."""
        self._trace.begin("queue")
        await self._wait_for_client()
        known = self._stitcher.rewind()
        admission = self._shared.admission
        with ExitStack() as stack:
            if self._strikes >= PROBATION_STRIKES:
                self._on_probation = await self._shared.suspects.probation.acquire()
                stack.callback(self._end_probation)
                self._shared.suspects.strikes_of(self._request)  # a copy may have gone first
            order = QueueOrder(self._version is None, self._request.params.priority, self._arrival)
            ticket = await admission.admit(self._request, order, self._stitcher.longest)
            stack.callback(admission.release, ticket)
            self.running = True
            if self._pin_version() != self._shared.view.weights_version:  # an update went on without this router
                raise _AbortedError
            try:
                async with Interruptible() as attempt:
                    return await self._call_workers(ticket, known, attempt)
            except (UnavailableError, StepError, TransferError) as error:
                self._count_loss(error)
                return False

    async def _wait_for_client(self) -> None:
        """A request whose client is behind holds nothing on any worker, and no update waits for it."""
        if self._reply.caught_up.is_set():
            return
        self.running = False
        self.suspended = True
        await self._reply.caught_up.wait()
        self.suspended = False
        view = self._shared.view
        if self._version is not None:
            self.running = True
            if view.state in ("paused", "asleep") or view.weights_version != self._version:
                raise _AbortedError

    async def _call_workers(self, ticket: Ticket, known: list[KnownTokens], attempt: Interruptible) -> bool:
        route = ticket.route
        stitcher = self._stitcher
        reader = wire.PieceReader()
        version = self._pin_version()
        id_lists = [self._request.params.allowed_token_ids or (), *(each.token_ids for each in known)]
        decode = await run_sized(sum(map(len, id_lists)), _decode_request, self._request, known)
        decode.request.weights_version = version
        with ExitStack() as holding_kv, ExitStack() as decoding:
            if route.context:
                self._trace.begin("prefill", route.context.member.id)
                call = holding_kv.enter_context(self._open(route.context, "prefill", decode, attempt))
                handoff = await self._await_handoff(call)
                self._shared.admission.release_context(ticket)
                decode.known_tokens.extend(handoff.first_tokens)
                decode.kv_source.CopyFrom(handoff.kv_source)
                stitcher.prompt_computed(handoff.cached_tokens)
                self._lender = route.context

            worker_id = route.generation.member.id
            num_before = stitcher.num_tokens
            self._trace.begin("transfer" if route.context else "decode" if known else "prefill", worker_id)
            call = decoding.enter_context(self._open(route.generation, "decode", decode, attempt))
            self._accepted = bool(await call.initial_metadata())
            async for messages in rpc.read_ahead(call):
                for message in messages:
                    if message.kv_released:
                        self._lender = None
                        holding_kv.close()
                        self._trace.begin("decode", worker_id)
                    if message.HasField("cached_tokens") and not known:
                        stitcher.prompt_computed(message.cached_tokens)
                        self._trace.begin("decode", worker_id)
                    self._emit(stitcher.add(reader.read(message.output)))
                if self._strikes and stitcher.num_tokens > num_before and not self._request.params.use_beam_search:
                    self._strikes = 0
                    self._end_probation()
                if self._request.params.max_tokens is None:
                    self._shared.admission.extend(ticket, stitcher.longest)
                if not self._reply.caught_up.is_set() and not stitcher.is_ranked:
                    return False
        self._shared.suspects.forget(self._request)
        return True

    @contextmanager
    def _open(self, worker: Worker, method: str, decode: pb.DecodeRequest, attempt: Interruptible) -> Iterator[Any]:
        self._worker = worker
        self._accepted = False
        self._opened_at = time.monotonic()
        timeout_s = self._deadline and max(self._deadline - asyncio.get_running_loop().time(), 0)
        message = decode if method == "decode" else pb.PrefillRequest(request=decode.request)
        if not worker.alive:  # it was lost while the prompt was being read
            raise UnavailableError(f"worker {worker.member.id} does not answer")
        with (
            worker.calls.including(attempt),
            rpc.open_call(getattr(worker, method)(message, timeout=timeout_s)) as call,
        ):
            yield call

    async def _await_handoff(self, call: Any) -> pb.Handoff:
        reader = wire.PieceReader()
        self._accepted = bool(await call.initial_metadata())
        while (message := await call.read()) is not grpc.aio.EOF:  # an iterator left halfway waits for the collector
            self._stitcher.add(reader.read(message.output))
            if message.HasField("handoff"):
                handoff: pb.Handoff = message.handoff
                return handoff
        raise BatonError("the context worker ended its call without a handoff")

    def _count_loss(self, error: BatonError) -> None:
        """Raises if the request should not be tried again."""
        lender = self._lender
        self._lender = None
        # A generation worker that waits for a silent peer's KV is not at fault.
        worker = lender if lender and not lender.alive and self._worker and self._worker.alive else self._worker
        assert worker
        if isinstance(error, UnavailableError):
            worker.doubt()
        if self._request.params.use_beam_search and time.monotonic() - self._opened_at > _BEAM_PROGRESS_S:
            self._strikes = 0
        if not worker.member.draining:  # else it was meant to leave
            self._strikes += self._accepted
            self._losses += 1
        max_retries = self._shared.config.max_retries
        if self._strikes > max_retries or self._losses > _LOSSES_PER_RETRY * (max_retries + 1):
            if self._accepted:
                strikes = self._strikes if self._strikes > max_retries else self._losses
                self._shared.suspects.remember(self._request, strikes)
            logger.error("%s: given up after %d attempts: %s", self._name, self._losses, error)
            raise type(error)(f"the request was given up after {self._losses} attempts: {error}") from None
        logger.warning("%s: resuming after a fault on %s: %s", self._name, worker.member.id, error)
        self._trace.recovered(worker.member.id)

    def _end_probation(self) -> None:
        if self._on_probation:
            self._on_probation = False
            self._shared.suspects.probation.release()

    def _pin_version(self) -> str:
        if self._version is None:
            self._version = self._reply.weights_versions[self._index] = self._shared.view.weights_version
        return self._version

    def _emit(self, pieces: list[Piece]) -> None:
        if pieces:
            self._trace.emitted(pieces)
            self._reply.add(self._index, pieces)


def _decode_request(request: Request, known: list[KnownTokens]) -> pb.DecodeRequest:
    choices = (pb.KnownChoice(index=index, token_ids=ids, logprobs=logprobs) for index, ids, logprobs in known)
    return pb.DecodeRequest(request=wire.request_to_wire(request), known_choices=choices)
