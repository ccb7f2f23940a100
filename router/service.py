"""A router: it follows the controller's view of the cluster, and gives each request a task.

`router/flight.py` is what that task does. With a task of its own, a request never makes a worker wait for its client.
"""

import asyncio
import logging
import re
import uuid
from array import array
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Any

from baton.checks import FieldError
from baton.concurrency import BackgroundTasks, until
from baton.config import RouterConfig
from baton.errors import BatonError, UnavailableError
from baton.requests.builder import Request
from baton.router.flight import Flight, Phase, Resumed, Shared
from baton.router.intake.intake import Intake
from baton.router.metrics import Metrics
from baton.router.metrics.spans import SpanSender
from baton.router.reply import KnownTokens, Pins, Reply
from baton.router.scheduling.admission import Admission
from baton.router.scheduling.retries import Suspects
from baton.router.workers import Worker, describe
from baton.transport.members import UpdateMode, View
from baton.transport.trust import Trust
from baton.v1.inference_pb2 import Resumption

logger = logging.getLogger(__name__)

_CALL_ID = re.compile(r"[ -~]{1,256}")
_REFUSALS = {"asleep": "the cluster is asleep", "draining": "the cluster is shutting down"}


def call_id_of(given: object) -> str:
    """A client's x-request-id if it is short plain text, or else a new one."""
    return given if isinstance(given, str) and _CALL_ID.fullmatch(given) else uuid.uuid4().hex


class Router:
    """Owns the links to the workers, the queue and every request's task. Call it only on the loop that serves."""

    def __init__(self, intake: Intake, view: View, config: RouterConfig, block_size: int, trust: Trust) -> None:
        self.intake = intake
        self.metrics = Metrics(intake.info.model)
        self._config = config
        self.trust = trust
        self._admission = Admission(config, block_size, intake.info.max_model_len)
        spans = SpanSender(endpoint, intake.info.model) if (endpoint := config.otlp_traces_endpoint) else None
        self._shared = Shared(config, self._admission, Suspects(config.max_retries), self.metrics, view, spans)
        self.is_leaving = False  # another has taken its ports
        self._workers: dict[tuple[int, str], Worker] = {}  # by process and address; an id changes with the role
        self._closing = BackgroundTasks()
        self._flights: set[Flight] = set()
        self._arrivals = count()
        self._replies: set[Reply] = set()
        self._conflicts: set[str | None] = set()  # between the roles' arithmetics; each is logged once
        self._last_digest: dict[str, str] = {}  # by the weights' id
        self.follow(view)

    @property
    def view(self) -> View:
        return self._shared.view

    @property
    def healthy(self) -> bool:
        """An update or sleep is no fault, and a probe that said so would get the cluster restarted."""
        if self.view.state == "serving":
            return any(worker.ready and worker.role == "generation" for worker in self._workers.values())
        return self.view.state != "draining"

    @property
    def refusal(self) -> str | None:
        """Why it takes no requests."""
        return _REFUSALS.get(self.view.state)

    @asynccontextmanager
    async def generate(
        self,
        requests: Sequence[Request],
        timeout_s: float | None = None,
        call_id: str = "",
        traceparent: str = "",
        resumed: Resumption | None = None,
    ) -> AsyncIterator[Reply]:
        """Serve requests as one reply. Leaving the context cancels what still runs. `call_id` is for the log."""
        if resumed and not resumed.weights_id:
            field = "resume.weights_id"
            missing = FieldError(f"{field} is missing: send back the whole `resume` that the stream gave", field)
            self.refused(missing, call_id)
            raise missing
        reply = Reply(len(requests), call_id, traceparent)
        unfinished = len(requests)

        def ended(flight: Flight, task: asyncio.Task[None]) -> None:
            nonlocal unfinished
            self._flights.remove(flight)
            unfinished -= 1
            error = UnavailableError("the request was cancelled") if task.cancelled() else task.exception()
            if error or not unfinished:
                reply.close(error)

        if refusal := self.refusal:
            reply.close(error := UnavailableError(refusal))
            self.refused(error, call_id)
        tasks = []
        for index, request in enumerate(() if refusal else requests):
            flight = Flight(self._shared, request, reply, index, next(self._arrivals), _resumed(resumed))
            self._flights.add(flight)
            tasks.append(asyncio.create_task(flight.run(timeout_s)))
            tasks[-1].add_done_callback(partial(ended, flight))
        self._replies.add(reply)
        try:
            yield reply
        finally:
            self._replies.remove(reply)
            for task in tasks:
                task.cancel()

    def refused(self, error: BatonError, call_id: str) -> None:
        """Note a call that ends before it is queued. Not with the error's text, which could quote a prompt."""
        self.metrics.refusals[error.http_status] += 1
        if self._config.enable_log_requests:
            field = f" in {error.field!a:.100}" if isinstance(error, FieldError) and error.field else ""
            logger.info(
                "x-request-id %r: refused with %d, %s%s", call_id, error.http_status, type(error).__name__, field
            )

    @property
    def weights_digest(self) -> str:
        """It stays the same while the workers restart."""
        serving = (each for each in self._workers.values() if each.ready and each.role == "generation")
        version = self.view.weights_id
        if digest := min((each.arithmetic.weights for each in serving), default=""):
            self._last_digest = {version: digest}
        return self._last_digest.get(version, "")

    def follow(self, view: View) -> None:
        if (view.controller.epoch, view.serial) < (self.view.controller.epoch, self.view.serial):
            return
        self._shared.view = view
        self.intake.set_adapters(view.adapters, view.adapter_templates)
        (self._shared.unpaused.clear if view.state == "paused" else self._shared.unpaused.set)()
        admission = self._admission
        admission.paused = True  # until the workers are in order
        before = self._workers
        self._workers = {}
        for member in (each for each in view.members if each.address):
            key = member.pid, member.address
            worker = before.pop(key, None) or Worker(
                member, self.trust, self._config.worker_timeout, self._worker_changed
            )
            worker.follow(member, view.weights_id)
            self._workers[key] = worker
        for worker in before.values():
            self._closing.spawn(worker.close())
        admission.workers = list(self._workers.values())
        admission.num_routers = max(view.num_living_routers, 1)
        admission.paused = view.state == "paused"
        admission.dispatch()

    def _worker_changed(self) -> None:
        self._admission.dispatch()
        ready = [each for each in self._workers.values() if each.ready]
        contexts = {each.arithmetic for each in ready if each.role == "context"}
        generations = {each.arithmetic for each in ready if each.role == "generation"}
        conflicts = {context.kv_conflict(each) for context in contexts for each in generations}
        for conflict in conflicts - self._conflicts - {None}:
            logger.warning("no request is split between some context and generation workers, since %s", conflict)
        self._conflicts = conflicts

    async def reach(self, timeout_s: float) -> list[str]:
        """Wait for every worker to be ready. Returns the addresses of those that are not."""

        def missing() -> list[str]:
            members = (worker.member for worker in self._workers.values() if not worker.ready)
            return [member.address for member in members if not member.draining]

        await until(lambda: not missing(), timeout_s)
        return missing()

    async def settle(self, mode: UpdateMode = "wait") -> None:
        """Wait until the view's state holds: no request needs the weights or, when draining, this router."""
        state = self.view.state

        def in_the_way() -> list[Flight]:
            phases = {Phase.RUNNING} if state == "paused" else {Phase.QUEUED, Phase.RUNNING, Phase.PAUSED}
            return [each for each in self._flights if each.phase in phases]

        for flight in in_the_way() if mode == "abort" else ():
            flight.abort()
        for flight in self._flights if mode == "keep" else ():
            if flight.can_be_kept and flight.phase in (Phase.RUNNING, Phase.SUSPENDED):
                flight.keep()
        if state == "draining":
            if not await self.await_replies(self._config.drain_timeout):
                for reply in self._replies:
                    reply.close(UnavailableError(_REFUSALS[state]))
        else:
            await until(lambda: not in_the_way())

    async def await_unkeepable(self) -> None:
        """For the requests that have to finish before an update, while the others need not pause yet."""
        await until(lambda: all(each.can_be_kept for each in self._flights if each.phase is Phase.RUNNING))

    async def old_adapters_in_use(self) -> set[str]:
        """The digests of those that the view has dropped, and that requests still run on."""
        in_use = {each.pins.adapter for each in self._flights if each.phase is not Phase.SUSPENDED}
        return in_use - {"", *self.view.adapters.values()}

    async def await_replies(self, timeout_s: float) -> bool:
        """Returns whether all have ended."""
        return await until(lambda: not self._replies, timeout_s)

    async def drain_workers(self) -> None:
        """Wait for the draining workers' requests. Those that are too slow are recovered once their worker has gone.

        That takes a worker with the same arithmetic, so the last one that has it gets all the time that it needs.
        """
        draining = [worker for worker in self._workers.values() if worker.member.draining]
        generations = [worker for worker in self._workers.values() if worker.role == "generation"]
        staying_keys = {worker.reply_key for worker in generations if not worker.member.draining}
        last_keys = {worker.reply_key for worker in generations if staying_keys} - staying_keys - {0}

        def is_drained() -> bool:
            return not any(worker.streams or worker.reserved_sequences or worker.load for worker in draining)

        def needs_last_keys() -> bool:
            phases = Phase.RUNNING, Phase.PAUSED
            return any(each.pins.reply_key in last_keys and each.phase in phases for each in self._flights)

        await until(is_drained, self._config.drain_timeout)
        await until(lambda: not needs_last_keys())

    async def describe(self) -> dict[str, Any]:
        """The body of /cluster_info."""
        view = self.view
        workers = list(self._workers.values())
        found = await asyncio.gather(*(worker.status() for worker in workers))
        statuses = {worker.member.id: status for worker, status in zip(workers, found, strict=True)}
        return {
            "state": view.state,
            "weights_version": view.weights_version,
            "queued": self._admission.num_queued,
            "workers": [describe(each, statuses.get(each.id), view.state == "asleep") for each in view.members],
            "routers": [asdict(each) for each in view.routers],
            "controller": {"pid": view.controller.pid, "epoch": view.controller.epoch},
            "restart": asdict(view.restart),
        }

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(worker.close() for worker in self._workers.values()))
        if self._shared.spans:
            await asyncio.to_thread(self._shared.spans.close)


def _resumed(message: Resumption | None) -> Resumed | None:
    if message is None:
        return None
    known = [
        KnownTokens(each.index, array("i", each.token_ids), array("d", each.logprobs))
        for each in message.choices
        if each.token_ids
    ]
    pins = Pins(message.adapter_digest, message.weights_id, message.weights_version, {}, message.arithmetic_version)
    lengths = {each.choice: len(each.token_ids) for each in known}
    for each in message.weights_changes:  # the client may have heard of a change before its last tokens of the old
        position = min(each.position, lengths.get(each.choice, 0))
        pins.weights_changes.setdefault(each.choice, {})[position] = each.weights_version
    return Resumed(pins, known)
