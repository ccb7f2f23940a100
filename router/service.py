"""A router: it follows the controller's view of the cluster, and gives each request a task.

`router/flight.py` is what that task does. With a task of its own, a request never makes a worker wait for its client.
"""

import asyncio
import logging
import re
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Any

from baton.concurrency.interrupts import until
from baton.concurrency.tasks import BackgroundTasks
from baton.config import RouterConfig
from baton.errors import BatonError, UnavailableError
from baton.requests.builder import Request
from baton.router.flight import Flight, Shared
from baton.router.intake.intake import Intake
from baton.router.metrics import Metrics
from baton.router.reply import Reply
from baton.router.scheduling.admission import Admission
from baton.router.scheduling.suspects import Suspects
from baton.router.workers import Worker, describe
from baton.transport.members import View
from baton.transport.trust import Trust
from baton.validation.checks import FieldError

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
        self._trust = trust
        self._admission = Admission(config, block_size, intake.info.max_model_len)
        self._shared = Shared(config, self._admission, Suspects(config.max_retries), self.metrics, view)
        self._workers: dict[tuple[int, str], Worker] = {}  # by process and address; an id changes with the role
        self._closing = BackgroundTasks()
        self._flights: set[Flight] = set()
        self._arrivals = count()
        self._replies: set[Reply] = set()
        self._last_digest: dict[str, str] = {}  # by version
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

    @asynccontextmanager
    async def generate(
        self, requests: Sequence[Request], timeout_s: float | None = None, call_id: str = ""
    ) -> AsyncIterator[Reply]:
        """Serve requests as one reply. Leaving the context cancels what still runs. `call_id` is for the log."""
        reply = Reply(len(requests), call_id)
        unfinished = len(requests)

        def ended(flight: Flight, task: asyncio.Task[None]) -> None:
            nonlocal unfinished
            self._flights.remove(flight)
            unfinished -= 1
            error = UnavailableError("the request was cancelled") if task.cancelled() else task.exception()
            if error or not unfinished:
                reply.close(error)

        if refusal := _REFUSALS.get(self.view.state):
            reply.close(error := UnavailableError(refusal))
            self.refused(error, call_id)
        tasks = []
        for index, request in enumerate(() if refusal else requests):
            self._flights.add(flight := Flight(self._shared, request, reply, index, next(self._arrivals)))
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
        version = self.view.weights_version
        if digest := min((each.weights_digest for each in serving), default=""):
            self._last_digest = {version: digest}
        return self._last_digest.get(version, "")

    def follow(self, view: View) -> None:
        if view.serial < self.view.serial:
            return
        self._shared.view = view
        admission = self._admission
        admission.paused = True  # until the workers are in order
        before = self._workers
        self._workers = {}
        for member in (each for each in view.members if each.address):
            key = member.pid, member.address
            worker = before.pop(key, None) or Worker(
                member, self._trust, self._config.worker_timeout, admission.dispatch
            )
            worker.follow(member, view.weights_version)
            self._workers[key] = worker
        for worker in before.values():
            self._closing.spawn(worker.close())
        admission.workers = list(self._workers.values())
        admission.num_routers = max(view.num_living_routers, 1)
        admission.paused = view.state == "paused"
        admission.dispatch()

    async def reach(self, timeout_s: float) -> list[str]:
        """Wait for every worker to be ready. Returns the addresses of those that are not."""

        def missing() -> list[str]:
            members = (worker.member for worker in self._workers.values() if not worker.ready)
            return [member.address for member in members if not member.draining]

        await until(lambda: not missing(), timeout_s)
        return missing()

    async def settle(self, abort: bool = False) -> None:
        """Wait until the view's state holds: no request needs the weights or, when draining, this router."""
        state = self.view.state

        def in_the_way() -> list[Flight]:
            return [each for each in self._flights if (each.running if state == "paused" else not each.suspended)]

        await asyncio.sleep(0)  # a request that has just been admitted counts as running only after its next turn
        for flight in in_the_way() if abort else ():
            flight.abort()
        if state == "draining":
            if not await until(lambda: not self._replies, self._config.drain_timeout):
                for reply in self._replies:
                    reply.close(UnavailableError(_REFUSALS[state]))
        else:
            await until(lambda: not in_the_way())

    async def drain_workers(self) -> None:
        """Wait for the draining workers' requests. Those that are too slow are recovered once their worker has gone."""
        workers = [worker for worker in self._workers.values() if worker.member.draining]
        await until(
            lambda: not any(worker.calls or worker.reserved_sequences or worker.load for worker in workers),
            self._config.drain_timeout,
        )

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
        }

    async def close(self) -> None:
        await asyncio.gather(*self._closing, *(worker.close() for worker in self._workers.values()))
