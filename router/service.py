"""A router: it follows the controller's view of the cluster, and gives each request a task.

`router/flight.py` is what that task does. With a task of its own, a request never makes a worker wait for its client.
The controller calls `follow` with each new view, and then `report` to learn which requests still stand in its way.
"""

import asyncio
import logging
import re
import uuid
from array import array
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Any

from baton.checks import FieldError
from baton.concurrency import BackgroundTasks, until
from baton.config import RouterConfig
from baton.config.arithmetic import logits_fields
from baton.errors import BatonError, UnavailableError
from baton.requests.builder import Request
from baton.router.attempt import Suspects
from baton.router.flight import Flight, Phase, Resumed, Shared
from baton.router.intake.intake import Intake
from baton.router.metrics import Metrics
from baton.router.metrics.spans import SpanSender
from baton.router.reply import KnownTokens, Pins, Reply
from baton.router.scheduling import Admission
from baton.router.workers import Worker, describe
from baton.transport.members import FORMAT_VERSION, RouterReport, View
from baton.transport.trust import Trust
from baton.v1.inference_pb2 import Resumption

logger = logging.getLogger(__name__)

_CALL_ID = re.compile(r"[ -~]{1,256}")
_REFUSALS = {"asleep": "the cluster is asleep", "draining": "the cluster is shutting down"}


def call_id_of(given: object) -> str:
    """Return a client's x-request-id if it is short plain text, or else a new one."""
    return given if isinstance(given, str) and _CALL_ID.fullmatch(given) else uuid.uuid4().hex


class Router:
    """Owns the links to the workers, the queue and every request's task. Call it only on the loop that serves."""

    def __init__(self, intake: Intake, view: View, config: RouterConfig, block_size: int, trust: Trust) -> None:
        self.intake = intake
        self.metrics = Metrics(intake.info.model)
        self._config = config
        self.trust = trust
        self._admission = Admission[Worker](config, block_size, intake.info.max_model_len)
        spans = SpanSender(endpoint, intake.info.model) if (endpoint := config.otlp_traces_endpoint) else None
        self._shared = Shared(config, self._admission, Suspects(config.max_retries), self.metrics, view, spans)
        self.is_leaving = False  # a successor has taken its ports
        self._workers: dict[tuple[int, str], Worker] = {}  # by process and address; an id changes with the role
        self._closing = BackgroundTasks()
        self._flights: set[Flight] = set()
        self._arrivals = count()
        self._replies: set[Reply] = set()
        self._conflicts: set[str | None] = set()  # between the roles' arithmetics; each is logged once
        self._last_digest: dict[str, str] = {}  # by the weights' id
        self._num_admin_calls = 0
        self._workers_deadlines: dict[Worker, float] = {}  # when each draining worker's `--drain-timeout` ends
        self._drain_timer: asyncio.TimerHandle | None = None  # for the `--drain-timeout` of the whole cluster
        self._has_cut_off_replies = False
        self.follow(view)

    @property
    def view(self) -> View:
        return self._shared.view

    @property
    def healthy(self) -> bool:
        """An update or sleep counts as healthy, because a probe that failed then would get the cluster restarted."""
        if self.view.state == "serving":
            return any(worker.ready and worker.role == "generation" for worker in self._workers.values())
        return self.view.state != "draining"

    @property
    def refusal(self) -> str | None:
        """Tell why the router takes no requests, if it takes none."""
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
        """Note a call that ends before it is queued. Leave out the error's text, which could quote a prompt."""
        self.metrics.refusals[error.http_status] += 1
        if self._config.enable_log_requests:
            field = f" in {error.field!a:.100}" if isinstance(error, FieldError) and error.field else ""
            logger.info(
                "x-request-id %r: refused with %d, %s%s", call_id, error.http_status, type(error).__name__, field
            )

    @property
    def weights_digest(self) -> str:
        """Return the digest of the weights that are served. It stays the same while the workers restart."""
        serving = (each for each in self._workers.values() if each.ready and each.role == "generation")
        version = self.view.weights_id
        if digest := min((each.arithmetic.weights for each in serving), default=""):
            self._last_digest = {version: digest}
        return self._last_digest.get(version, "")

    @property
    def arithmetic(self) -> dict[str, str]:
        """Return what decides the logits in the workers that have told it, whatever their role."""
        return logits_fields(each.arithmetic for each in self._workers.values() if each.reply_key)

    def follow(self, view: View) -> None:
        """Act on a view of the controller's, unless a later one has come already. Following one twice does no harm."""
        if (view.controller.epoch, view.serial) < (self.view.controller.epoch, self.view.serial):
            return
        self._shared.view = view
        self.intake.set_adapters(view.adapters, view.adapter_templates)
        self.intake.adapter_tower_tensors = view.adapter_tower_tensors
        if view.state == "paused":
            self._shared.unpaused.clear()
        else:
            self._shared.unpaused.set()
        admission = self._admission
        admission.paused = True  # until the workers are in order
        self._follow_members(view)
        admission.workers = list(self._workers.values())
        admission.num_routers = max(view.num_living_routers, 1)
        admission.paused = view.state == "paused"
        admission.dispatch()
        self._clear_the_way(view)

    def _follow_members(self, view: View) -> None:
        """Connect to the workers that are new in the view, and close the channels of those that have left it."""
        before = self._workers
        self._workers = {}
        for member in view.members:
            if not member.address:
                continue
            key = member.pid, member.address
            worker = before.pop(key, None)
            if worker is None:
                worker = Worker(member, self.trust, self._config.worker_timeout, self._worker_changed)
            worker.follow(member, view.weights_id)
            self._workers[key] = worker
        for worker in before.values():
            self._closing.spawn(worker.close())
        deadline = asyncio.get_running_loop().time() + self._config.drain_timeout
        draining = [worker for worker in self._workers.values() if worker.member.draining]
        self._workers_deadlines = {worker: self._workers_deadlines.get(worker, deadline) for worker in draining}

    def _clear_the_way(self, view: View) -> None:
        """Abort or pause the running requests if the view asks for that. Otherwise they finish by themselves."""
        if view.mode == "abort":
            for flight in self._flights_in_the_way():
                flight.abort()
        elif view.mode == "keep":
            for flight in self._flights:
                if flight.can_be_kept and flight.phase in (Phase.RUNNING, Phase.SUSPENDED):
                    flight.keep()
        if view.state == "draining" and self._drain_timer is None:
            self._drain_timer = asyncio.get_running_loop().call_later(self._config.drain_timeout, self._cut_off_replies)

    def _cut_off_replies(self) -> None:
        self._has_cut_off_replies = True
        for reply in self._replies:
            reply.close(UnavailableError(_REFUSALS["draining"]))

    def _worker_changed(self) -> None:
        self._admission.dispatch()
        ready = [each for each in self._workers.values() if each.ready]
        contexts = {each.arithmetic for each in ready if each.role == "context"}
        generations = {each.arithmetic for each in ready if each.role == "generation"}
        conflicts = {context.kv_conflict(each) for context in contexts for each in generations}
        for conflict in conflicts - self._conflicts - {None}:
            logger.warning("no request is split between some context and generation workers, since %s", conflict)
        self._conflicts = conflicts

    def report(self) -> RouterReport:
        """Tell the controller what still stands in the view's way."""
        view = self.view
        in_the_way = self._flights_in_the_way()
        num_requests = len(in_the_way)
        if view.state == "draining" and not self._has_cut_off_replies:
            num_requests = len(self._replies)  # a reply also needs this router until its client has read it
        unreached = [worker for worker in self._workers.values() if not worker.ready and not worker.member.draining]
        adapters = {flight.pins.adapter for flight in self._flights if flight.phase is not Phase.SUSPENDED}
        return RouterReport(
            num_requests=num_requests,
            num_unkeepable=sum(not flight.can_be_kept for flight in in_the_way),
            unreached_workers=frozenset(worker.member.address for worker in unreached if view.state == "serving"),
            busy_workers=frozenset(worker.member.address for worker in self._workers_deadlines if self._needs(worker)),
            old_adapters=frozenset(adapters - {"", *view.adapters.values()}),
        )

    def _flights_in_the_way(self) -> list[Flight]:
        """List the requests that keep the workers from switching their weights, or from giving them back.

        A request whose client has fallen behind holds nothing on any worker, and so is never in the way.
        """
        if self.view.state == "paused":
            return [flight for flight in self._flights if flight.phase is Phase.RUNNING]
        if self.view.state == "asleep":
            return [flight for flight in self._flights if flight.phase is not Phase.SUSPENDED]
        return []

    def _needs(self, draining: Worker) -> bool:
        """Tell whether a draining worker has to stay. After `--drain-timeout`, its requests can move to another.

        That takes a worker with the same arithmetic, so the last one that has it stays for as long as a reply needs it.
        If no other generation worker is up, the controller has told whether the successor will have that arithmetic.
        """
        has_requests = draining.streams or draining.reserved_sequences or draining.load
        if has_requests and asyncio.get_running_loop().time() < self._workers_deadlines[draining]:
            return True
        if draining.role != "generation" or not draining.reply_key:
            return False
        staying = [each for each in self._workers.values() if each.role == "generation" and not each.member.draining]
        if not staying and not draining.member.has_unlike_successor:
            return False
        if any(worker.reply_key == draining.reply_key for worker in staying):
            return False
        begun = [flight for flight in self._flights if flight.phase in (Phase.RUNNING, Phase.PAUSED)]
        return any(flight.pins.reply_key == draining.reply_key for flight in begun)

    @contextmanager
    def staying_open(self) -> Iterator[None]:
        """Mark an admin call, which a router that is leaving answers before it closes its doors."""
        self._num_admin_calls += 1
        try:
            yield
        finally:
            self._num_admin_calls -= 1

    async def await_replies(self, timeout_s: float) -> None:
        """Wait until every request and admin call has been answered."""
        await until(lambda: not self._replies and not self._num_admin_calls, timeout_s)

    async def describe(self) -> dict[str, Any]:
        """Make the body of /cluster_info."""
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
            "format_version": FORMAT_VERSION,
        }

    async def close(self) -> None:
        if self._drain_timer:
            self._drain_timer.cancel()
        await asyncio.gather(*self._closing, *(worker.close() for worker in self._workers.values()))
        await self.intake.close()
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
