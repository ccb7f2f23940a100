"""The life of a request.

1. It waits in the queue until a generation worker has room for it.
2. `Prefill` on a context worker gives a handoff: the first tokens and a KV source. If the generation worker has more of
   the prompt cached, such as an earlier reply, a `Prefill` of that part comes first, and is its source. If a long
   prompt's KV has to cross a link, `ReceiveKv` has the generation worker pull it while it is computed.
3. `Decode` on a generation worker judges those tokens, pulls the KV itself and streams the rest.
4. Both streams are stitched into one reply, and `Prefill` is closed once the KV has arrived.

If a worker is lost, or the client falls far behind, the attempt ends. The next is `Decode` with the tokens so far.
An update that keeps running replies ends the attempt too, and the next is under the new weights.
"""

import asyncio
import logging
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import grpc

from baton.concurrency import Interruptible, run_sized
from baton.config import RouterConfig
from baton.errors import BatonError, DeadlineError, NotFoundError, StepError, TransferError, UnavailableError
from baton.outputs import Piece
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.router.metrics import Metrics
from baton.router.metrics.spans import SpanSender
from baton.router.reply import Reply
from baton.router.scheduling.admission import Admission, QueueOrder, Ticket
from baton.router.scheduling.placement import Route
from baton.router.scheduling.suspects import PROBATION_STRIKES, Suspects
from baton.router.stitching import KnownTokens, Stitcher
from baton.router.workers import Worker
from baton.transport import rpc, wire
from baton.transport.members import View
from baton.v1 import workers_pb2 as pb
from baton.v1.inference_pb2 import Resumption

logger = logging.getLogger(__name__)

_LOSSES_PER_RETRY = 8  # a request that gains a token between losses is given up too, but this many times later
_BEAM_PROGRESS_S = 5  # beams show no token until the end, so lasting this long counts as one


class _AbortedError(Exception):
    pass


class _KeptError(Exception):
    pass


@dataclass
class Shared:
    """What all of a router's requests use."""

    config: RouterConfig
    admission: Admission
    suspects: Suspects
    metrics: Metrics
    view: View
    spans: SpanSender | None = None
    unpaused: asyncio.Event = field(default_factory=asyncio.Event)


class Flight:
    """One request's task. It owns the request's ticket, its calls to workers and the reply so far.

    The router calls `run` once, and may call `abort` and `keep` meanwhile.
    """

    def __init__(self, shared: Shared, request: Request, reply: Reply, index: int, arrival: int) -> None:
        self._shared = shared
        self.adapter = reply.adapter = shared.view.adapters.get(request.adapter_name or "", "")
        self._request = replace(request, adapter=self.adapter) if self.adapter else request
        self._reply = reply
        self._index = index
        self._arrival = arrival
        self._stitcher = Stitcher(request)
        reply.weights_changes = self._stitcher.weights_changes
        self._trace = shared.metrics.trace(request)
        self._whole = Interruptible()
        self._deadline: float | None = None
        self._version: str | None = None  # that drew its first token
        self._weights_id: str | None = None  # of those that draw its next
        self._attempting = Interruptible()
        self._is_kept = False  # through the update that is under way
        self._arithmetic_version = 0
        self._is_resumed = False
        self._was_admitted = False
        self._given: list[KnownTokens] = []  # by a client whose stream broke at another router
        self._strikes = self._losses = 0
        self._on_probation = False
        self._worker: Worker | None = None  # the one that the attempt is waiting for
        self._lender: Worker | None = None  # from its handoff until the KV has arrived
        self._accepted = False  # whether that worker has seen the request
        self._opened_at = 0.0
        self.running = False  # admitted, so it needs its weights to stay
        self.suspended = False  # waiting for its client

    def resume(self, resumed: Resumption) -> None:
        """Call it before `run`."""
        self._version = self._reply.weights_versions[self._index] = resumed.weights_version
        self._weights_id = self._reply.weights_id = resumed.weights_id
        if resumed.adapter_digest != self.adapter:
            self.abort()
        self._is_resumed = True
        self._arithmetic_version = resumed.arithmetic_version
        self._given = [
            KnownTokens(each.index, array("i", each.token_ids), array("d", each.logprobs))
            for each in resumed.choices
            if each.token_ids
        ]
        lengths = {each.choice: len(each.token_ids) for each in self._given}
        for each in resumed.weights_changes:  # the client may have heard of one before its last tokens of the old
            position = min(each.position, lengths.get(each.choice, 0))
            self._stitcher.weights_changes.setdefault(each.choice, {})[position] = each.weights_version

    def abort(self) -> None:
        """Finish with the tokens so far."""
        self._whole.interrupt(_AbortedError())

    @property
    def can_be_kept(self) -> bool:
        """Other weights would compute other logits and routes for the tokens so far, and a replay is not over."""
        params = self._request.params
        return not (params.return_generation_logits or params.return_routed_experts or self._given)

    def keep(self) -> None:
        """Pause, and go on under whatever weights come next."""
        self._is_kept = True
        self._attempting.interrupt(_KeptError())

    async def run(self, timeout_s: float | None) -> None:
        failure: BaseException | None = None
        try:
            await self._complete(timeout_s)
        except BaseException as error:
            failure = error
            raise
        finally:
            self._trace.close(failure)
            if spans := self._shared.spans:
                spans.send(self._reply.traceparent, self._trace.spans(), self._facts(), failure)
            if self._shared.config.enable_log_requests:
                outcome = type(failure).__name__ if failure else "done"
                counts = len(self._request.prompt_ids), self._stitcher.num_tokens
                logger.info("%s: %s, %d + %d tokens %s", self._name, outcome, *counts, self._trace.describe())

    def _facts(self) -> dict[str, str | int]:
        return {
            "gen_ai.response.id": self._request.id,
            "gen_ai.usage.input_tokens": len(self._request.prompt_ids),
            "gen_ai.usage.output_tokens": self._stitcher.num_tokens,
            "baton.recoveries": self._losses,
            "baton.weights_version": self._version or "",
        }

    @property
    def _name(self) -> str:
        return f"request {self._request.id} (x-request-id {self._reply.call_id!r})"

    async def _complete(self, timeout_s: float | None) -> None:
        timeout_s = min((each for each in (timeout_s, self._request.params.timeout) if each is not None), default=None)
        try:
            async with asyncio.timeout(timeout_s) as limit, self._whole:
                self._deadline = limit.when()
                self._strikes = self._shared.suspects.strikes_of(self._request)
                if self._request.adapter_name and not self.adapter:
                    raise NotFoundError(f"adapter {self._request.adapter_name!r} has been unloaded")
                while not await self._attempt_unless_kept():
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

    async def _attempt_unless_kept(self) -> bool:
        self._attempting = Interruptible()
        try:
            async with self._attempting:
                return await self._attempt()
        except _KeptError:
            self._lender = None
            return False

    async def _await_new_weights(self) -> None:
        self.running = False
        while self._shared.view.state == "paused":
            await self._shared.unpaused.wait()
        self._is_kept = False
        self.running = True
        view = self._shared.view
        self._stitcher.rewind()
        if not self._stitcher.num_tokens:  # it has shown nothing, or is a beam search, and starts over
            self._version = self._weights_id = None
        elif view.weights_id != self._weights_id:
            self._weights_id = self._reply.weights_id = view.weights_id
            self._stitcher.change_weights(view.weights_version)

    async def _attempt(self) -> bool:
        """Returns whether the reply is complete."""
        self._trace.begin("queue")
        await self._wait_for_client()
        if self._is_kept:
            await self._await_new_weights()
        known = self._stitcher.rewind() or self._given
        if self._given:
            self._stitcher.prompt_computed(0)
        admission = self._shared.admission
        with ExitStack() as stack:
            if self._strikes >= PROBATION_STRIKES:
                self._on_probation = await self._shared.suspects.probation.acquire()
                stack.callback(self._end_probation)
                self._shared.suspects.strikes_of(self._request)  # a copy may have gone first
            order = QueueOrder(not self._was_admitted, self._request.params.priority, self._arrival)
            longest = max([self._stitcher.longest, *(len(each.token_ids) for each in known)])
            pinned = self._arithmetic_version if longest or self._is_resumed else 0
            ticket = await admission.admit(self._request, order, longest, pinned)
            self._was_admitted = True
            self._arithmetic_version = self._reply.arithmetic_version = ticket.route.generation.arithmetic_version
            stack.callback(admission.release, ticket)
            self.running = True
            self._pin_version()
            if self._weights_id != self._shared.view.weights_id:  # an update went on without this router
                raise _AbortedError
            try:
                async with Interruptible() as attempt:
                    return await self._call_workers(ticket, known, attempt)
            except (UnavailableError, StepError, TransferError) as error:
                self._count_loss(error)
                return False

    async def _wait_for_client(self) -> None:
        """A request whose client is behind holds nothing on any worker, and no update waits for it."""
        if self._reply.caught_up.is_set() and not self.suspended:
            return
        self.running = False
        self.suspended = True
        await self._reply.caught_up.wait()
        self.suspended = False
        view = self._shared.view
        if self.adapter and self.adapter not in view.adapters.values():
            raise _AbortedError
        if self._version is not None:
            self.running = True
            has_changed = view.state == "paused" or view.weights_id != self._weights_id
            if view.state == "asleep" or (has_changed and not self._is_kept):
                raise _AbortedError

    async def _call_workers(self, ticket: Ticket, known: list[KnownTokens], attempt: Interruptible) -> bool:
        route = ticket.route
        stitcher = self._stitcher
        reader = wire.PieceReader()
        id_lists = [self._request.params.allowed_token_ids or (), *(each.token_ids for each in known)]
        decode = await run_sized(sum(map(len, id_lists)), _decode_request, self._request, known)
        decode.request.weights_version = self._weights_id or ""
        with ExitStack() as holding_kv, ExitStack() as decoding:
            if route.context:
                self._trace.begin("prefill", route.context.member.id)
                handoff = await self._prefill(route, decode.request, attempt, holding_kv)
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

    async def _prefill(
        self, route: Route[Worker], request: pb.WorkerRequest, attempt: Interruptible, holding_kv: ExitStack
    ) -> pb.Handoff:
        assert route.context
        message = pb.PrefillRequest(request=request, offers_early=route.is_early)
        num_computed = 0  # by the generation worker
        with ExitStack() as lending:
            if route.num_lent:
                start = pb.PrefillRequest(request=_start_of(request, route.num_lent), is_loan=True)
                lent = await self._await_handoff(
                    lending.enter_context(self._open(route.generation, "prefill", start, attempt))
                )
                self._lender = route.generation
                message.kv_source.CopyFrom(lent.kv_source)
                message.source_tokens = route.num_lent
                num_computed = route.num_lent - lent.cached_tokens
            call = holding_kv.enter_context(self._open(route.context, "prefill", message, attempt))

            def hear(news: pb.PrefillResponse) -> None:
                if news.kv_released:
                    lending.close()
                if news.HasField("early_source") and route.generation.alive:  # if it fails, Decode fetches it all
                    prompt = _start_of(request, len(request.prompt_token_ids))
                    early = pb.ReceiveKvRequest(request=prompt, early_source=news.early_source)
                    holding_kv.callback(route.generation.receive_kv(early).cancel)

            handoff = await self._await_handoff(call, hear)
        handoff.cached_tokens = max(handoff.cached_tokens - num_computed, 0)
        return handoff

    @contextmanager
    def _open(self, worker: Worker, method: str, message: Any, attempt: Interruptible) -> Iterator[Any]:
        self._worker = worker
        self._accepted = False
        self._opened_at = time.monotonic()
        timeout_s = self._deadline and max(self._deadline - asyncio.get_running_loop().time(), 0)
        if not worker.alive:  # it was lost while the prompt was being read
            raise UnavailableError(f"worker {worker.member.id} does not answer")
        with (
            worker.calls.including(attempt),
            rpc.open_call(getattr(worker, method)(message, timeout=timeout_s)) as call,
        ):
            yield call

    async def _await_handoff(
        self, call: Any, hear: Callable[[pb.PrefillResponse], None] = lambda _: None
    ) -> pb.Handoff:
        reader = wire.PieceReader()
        self._accepted = bool(await call.initial_metadata())
        while (message := await call.read()) is not grpc.aio.EOF:  # an iterator left halfway waits for the collector
            self._stitcher.add(reader.read(message.output))
            hear(message)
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
            raise type(error)(f"{UnavailableError.GIVEN_UP} after {self._losses} attempts: {error}") from None
        logger.warning("%s: resuming after a fault on %s: %s", self._name, worker.member.id, error)
        self._trace.recovered(worker.member.id)

    def _end_probation(self) -> None:
        if self._on_probation:
            self._on_probation = False
            self._shared.suspects.probation.release()

    def _pin_version(self) -> str:
        if self._version is None:
            self._version = self._reply.weights_versions[self._index] = self._shared.view.weights_version
            self._weights_id = self._reply.weights_id = self._shared.view.weights_id
        return self._version

    def _emit(self, pieces: list[Piece]) -> None:
        if pieces:
            self._trace.emitted(pieces)
            self._reply.add(self._index, pieces)


def _decode_request(request: Request, known: list[KnownTokens]) -> pb.DecodeRequest:
    choices = (pb.KnownChoice(index=index, token_ids=ids, logprobs=logprobs) for index, ids, logprobs in known)
    return pb.DecodeRequest(request=wire.request_to_wire(request), known_choices=choices)


def _start_of(request: pb.WorkerRequest, num_tokens: int) -> pb.WorkerRequest:
    """A request for nothing but the KV of a prompt's first tokens."""
    given = request.params
    params = SamplingParams(temperature=0, seed=0, cache_salt=given.cache_salt or None, priority=given.priority)
    return pb.WorkerRequest(
        request_id=request.request_id,
        prompt_token_ids=request.prompt_token_ids[:num_tokens],
        params=wire.params_to_wire(params),
        weights_version=request.weights_version,
        adapter=request.adapter,
    )
