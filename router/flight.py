"""The life of a request in the router.

A request waits in the queue until a generation worker has room for it. It then makes an attempt on its workers, which
`router/attempt.py` describes. Most requests end with their first attempt. Three things end an attempt early:

- A worker is lost. The request goes back to the head of the queue.
- The client falls far behind. The request waits for it, and holds nothing on any worker meanwhile.
- An update keeps the running replies. The request waits for the new weights.

In each case the next attempt goes on from the tokens so far.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from baton.concurrency import CancelScope, run_sized
from baton.config import RouterConfig
from baton.errors import BatonError, DeadlineError, NotFoundError, StepError, TransferError, UnavailableError
from baton.outputs import Piece
from baton.requests.builder import Request
from baton.router.attempt import Attempt, Fault, Retries, Suspects
from baton.router.metrics import Metrics
from baton.router.metrics.spans import SpanSender
from baton.router.reply import KnownTokens, Pins, Reply, Stitcher
from baton.router.scheduling import Admission, QueueOrder, Ticket
from baton.router.workers import Worker
from baton.transport.members import View

logger = logging.getLogger(__name__)

_BEAM_PROGRESS_S = 5  # beams show no token until their end, so an attempt that lasts this long counts as progress


class Phase(Enum):
    """Where a request is. A change to the cluster waits for the requests in some of these phases."""

    QUEUED = auto()  # it has never been admitted, so any weights will do
    RUNNING = auto()  # it has been admitted and needs its weights to stay, also between two attempts
    PAUSED = auto()  # it waits for the weights of the update that kept it
    SUSPENDED = auto()  # it waits for its client to read, and no change waits for it


class _Next(Enum):
    """What a request does once its client has caught up."""

    ATTEMPT = auto()
    TAKE_NEW_WEIGHTS = auto()
    ABORT = auto()
    FINISH = auto()


@dataclass
class Shared:
    """What all of a router's requests use."""

    config: RouterConfig
    admission: Admission[Worker]
    suspects: Suspects
    metrics: Metrics
    view: View
    spans: SpanSender | None = None
    unpaused: asyncio.Event = field(default_factory=asyncio.Event)


class Resumed(NamedTuple):
    """What a client sends to go on with a reply that broke off at another router."""

    pins: Pins
    known: list[KnownTokens]


class Flight:
    """One request, through all its attempts. It owns the request's place in the queue and its reply so far.

    The router runs it as a task, and cancels that task when the client leaves. Meanwhile a change to the cluster may
    read `phase`, and call `abort` or `keep`.
    """

    def __init__(
        self, shared: Shared, request: Request, reply: Reply, index: int, arrival: int, resumed: Resumed | None = None
    ) -> None:
        adapter = shared.view.adapters.get(request.adapter_name or "", "")
        self._shared = shared
        self._request = replace(request, adapter=adapter) if adapter else request
        self._reply = reply
        self._index = index
        self._arrival = arrival
        self._resumed = resumed
        self.pins = reply.pins[index] = resumed.pins if resumed else Pins(adapter)
        self.phase = Phase.QUEUED
        self._next = _Next.ATTEMPT if self.pins.adapter == adapter else _Next.ABORT
        self._scope = CancelScope()  # around whatever the request is doing now
        self._stitcher = Stitcher(request, self.pins, resumed.known if resumed else ())
        self._retries = Retries(self._request, shared.suspects)
        self._trace = shared.metrics.trace(request)

    @property
    def can_be_kept(self) -> bool:
        """Tell whether the reply can go on under other weights.

        Those would compute other logits and routes for the tokens so far. And a resumed reply may still be replaying.
        """
        params = self._request.params
        is_replaying = self._resumed and self._resumed.known
        return not (params.return_generation_logits or params.return_routed_experts or is_replaying)

    def abort(self) -> None:
        """End the reply with its tokens so far."""
        if self._next is not _Next.FINISH:
            self._next = _Next.ABORT
            self._scope.cancel()

    def keep(self) -> None:
        """Pause the reply, and go on under whichever weights come next."""
        if self._next is _Next.ATTEMPT:
            self._next = _Next.TAKE_NEW_WEIGHTS
            if self.phase is not Phase.SUSPENDED:
                self._scope.cancel()

    async def run(self, timeout_s: float | None) -> None:
        """Serve the request into its reply, within the call's timeout and the request's own."""
        timeout_s = min((each for each in (timeout_s, self._request.params.timeout) if each is not None), default=None)
        try:
            try:
                async with asyncio.timeout(timeout_s):
                    await self._generate()
            except TimeoutError:
                raise DeadlineError(f"the request did not finish in its {timeout_s:.3g} s") from None
            self._finish()
        except BaseException as error:
            self._record(error)
            raise
        self._record(None)

    async def _generate(self) -> None:
        self._retries.recall()
        if self._request.adapter_name and not self._request.adapter and self._next is _Next.ATTEMPT:
            raise NotFoundError(f"adapter {self._request.adapter_name!r} has been unloaded")
        while self._next not in (_Next.ABORT, _Next.FINISH):
            async with self._scope:
                if not self._reply.caught_up.is_set():
                    await self._wait_for_client()
                elif self._next is _Next.TAKE_NEW_WEIGHTS:
                    await self._wait_for_new_weights()
                else:
                    await self._queue_and_attempt()

    async def _wait_for_client(self) -> None:
        self._trace.begin("queue")
        with self._waiting(Phase.SUSPENDED):
            await self._reply.caught_up.wait()
        view = self._shared.view  # the cluster may have changed in any way meanwhile
        if self.pins.adapter and self.pins.adapter not in view.adapters.values():
            self.abort()
        elif self.pins.weights_id is not None:
            has_other_weights = view.state == "paused" or view.weights_id != self.pins.weights_id
            if view.state == "asleep" or (has_other_weights and self._next is not _Next.TAKE_NEW_WEIGHTS):
                self.abort()

    async def _wait_for_new_weights(self) -> None:
        self._trace.begin("queue")
        with self._waiting(Phase.PAUSED):
            while self._shared.view.state == "paused":
                await self._shared.unpaused.wait()
        if self._next is not _Next.TAKE_NEW_WEIGHTS:
            return
        self._next = _Next.ATTEMPT
        view = self._shared.view
        self._stitcher.rewind()
        if not self._stitcher.num_tokens:  # it has shown nothing, as a beam search never has, so it starts over
            self.pins.weights_id = None
        elif view.weights_id != self.pins.weights_id:
            self.pins.weights_id = view.weights_id
            self._stitcher.change_weights(view.weights_version)

    @contextmanager
    def _waiting(self, phase: Phase) -> Iterator[None]:
        before = self.phase
        self.phase = phase
        try:
            yield
        finally:
            self.phase = before

    async def _queue_and_attempt(self) -> None:
        self._trace.begin("queue")
        known = self._stitcher.rewind()
        async with self._retries.attempting():
            ticket = await self._admit(known)
            try:
                self._pin_weights()
                self.pins.reply_key = ticket.route.generation.reply_key
                if self.pins.weights_id == self._shared.view.weights_id:
                    await self._attempt(ticket, known)
                else:  # an update went ahead while the reply was between two routers
                    self.abort()
            finally:
                self._shared.admission.release(ticket)

    async def _admit(self, known: list[KnownTokens]) -> Ticket[Worker]:
        def start_running() -> None:
            self.phase = Phase.RUNNING

        request = self._request
        admission = self._shared.admission
        num_known = max([self._stitcher.longest, *(len(each.token_ids) for each in known)])
        has_begun = num_known or self._resumed
        return await admission.admit(
            request,
            QueueOrder(self.phase is Phase.QUEUED, request.params.priority, self._arrival),
            num_known,
            reply_key=self.pins.reply_key if has_begun else 0,
            hashes=await run_sized(len(request.prompt_ids), admission.block_hashes, request),
            on_admitted=start_running,
        )

    async def _attempt(self, ticket: Ticket[Worker], known: list[KnownTokens]) -> None:
        stitcher = self._stitcher
        num_before = stitcher.num_tokens
        is_open_ended = self._request.params.max_tokens is None

        def on_output(pieces: list[Piece]) -> None:
            self._emit(stitcher.add(pieces))
            if self._retries.strikes and stitcher.num_tokens > num_before and not self._request.params.use_beam_search:
                self._retries.made_progress()
            if is_open_ended:
                self._shared.admission.extend(ticket, stitcher.longest)
            if not self._reply.caught_up.is_set() and not stitcher.is_ranked:
                self._scope.cancel()

        attempt = Attempt(
            ticket, weights_id=self.pins.weights_id, stitcher=stitcher, trace=self._trace, on_output=on_output
        )
        started_at = time.monotonic()
        was_draining = ticket.route.generation.is_finishing
        try:
            await attempt.run(known)
        except (UnavailableError, StepError, TransferError) as error:
            if attempt.fault is None:  # the router's own source of pixels has failed, and no worker
                raise
            if self._request.params.use_beam_search and time.monotonic() - started_at > _BEAM_PROGRESS_S:
                self._retries.made_progress()
            # A worker that begins to drain is meant to leave, so its loss costs no retry. But a reply that went back to
            # a draining worker would go back again, so without a count it could fail there for ever.
            is_excused = attempt.fault.worker.member.draining and not was_draining
            self._count_loss(attempt.fault, error, is_excused)
        else:
            self._retries.succeeded()
            self._next = _Next.FINISH

    def _count_loss(self, fault: Fault, error: BatonError, is_excused: bool) -> None:
        """Raise if the request should not be tried again."""
        worker = fault.worker
        if isinstance(error, UnavailableError):
            worker.doubt()
        if not is_excused:
            try:
                self._retries.count_loss(error, may_be_cause=fault.may_be_caused)
            except BatonError as given_up:
                logger.error("%s: %s", self._name, given_up)
                raise
        logger.warning("%s: resuming after a fault on %s: %s", self._name, worker.member.id, error)
        self._trace.recovered(worker.member.id)

    def _pin_weights(self) -> None:
        if self.pins.weights_id is None:
            self.pins.weights_id = self._shared.view.weights_id
            self.pins.weights_version = self._shared.view.weights_version
        self._reply.weights_versions[self._index] = self.pins.weights_version

    def _finish(self) -> None:
        self._pin_weights()
        if self._next is _Next.ABORT:
            self._emit(self._stitcher.abort())
        held, usage = self._stitcher.finish()
        self._emit(held)
        timeline = self._trace.spans() if self._request.params.return_timeline else ()
        self._reply.add(self._index, [replace(usage, weights_version=self.pins.weights_version, timeline=timeline)])

    def _emit(self, pieces: list[Piece]) -> None:
        if pieces:
            self._trace.emitted(pieces)
            self._reply.add(self._index, pieces)

    def _record(self, failure: BaseException | None) -> None:
        """Enter the request in the metrics, the traces and the log."""
        num_prompt = len(self._request.prompt_ids)
        num_generated = self._stitcher.num_tokens
        self._trace.close(failure)
        if spans := self._shared.spans:
            facts: dict[str, str | int] = {
                "gen_ai.response.id": self._request.id,
                "gen_ai.usage.input_tokens": num_prompt,
                "gen_ai.usage.output_tokens": num_generated,
                "baton.recoveries": self._retries.num_losses,
                "baton.weights_version": self.pins.weights_version if self.pins.weights_id else "",
            }
            spans.send(self._reply.traceparent, self._trace.spans(), facts, failure)
        if self._shared.config.enable_log_requests:
            outcome = type(failure).__name__ if failure else "done"
            logger.info(
                "%s: %s, %d + %d tokens %s", self._name, outcome, num_prompt, num_generated, self._trace.describe()
            )

    @property
    def _name(self) -> str:
        return f"request {self._request.id} (x-request-id {self._reply.call_id!r})"
