"""The controller's routers: keeping each one alive, sending them the view, and hearing what stands in its way.

Like a worker, a router takes one step at a time, as a task that the control loop does not wait for.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from baton.deploy.control.changes import RollingRestart, Start
from baton.deploy.control.journal import Deployments, Journal, RouterRecord, RouterStage
from baton.deploy.control.nodes import Node
from baton.deploy.control.processes.runtime import Runtime
from baton.deploy.control.processes.supervision import Process, answers_of_the_living, backoff_s
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.router import RouterHost
from baton.errors import BatonError, StartupError, UnavailableError
from baton.transport import rpc
from baton.transport.members import ClusterState, RouterEndpoint, RouterReport, View

logger = logging.getLogger(__name__)

_EVERY_ADDRESS = ("0.0.0.0", "::")
_MAX_CALLS_AT_ONCE = 16  # each view is a call, and a few may come in a burst
# A router reaches a healthy worker within one heartbeat. After this long, a change goes on without that worker.
REACH_TIMEOUT_S = 10


class Router:
    """A router's record in the journal, and all that the next controller has to find out again."""

    def __init__(self, record: RouterRecord) -> None:
        self.record = record
        self.process: Process[RouterHost] | None = None
        self.step: asyncio.Task[None] | None = None
        self.step_error: BaseException | None = None
        self.num_failed_starts = 0  # in a row
        self.following: asyncio.Task[None] | None = None  # sends it the latest view, and collects its reports
        self.report: RouterReport | None = None  # on the latest view

    @property
    def fault(self) -> BaseException | None:
        """Tell why the router needs a new process, if it does."""
        if self.step_error is None and self.process and self.process.loss is not None:
            return UnavailableError(self.process.loss)
        return self.step_error


class RouterSet:
    """Owns the routers' processes. Only the control loop changes it."""

    def __init__(self, journal: Journal, deployments: Deployments, runtime: Runtime, wake: Callable[[], None]) -> None:
        self._journal = journal
        self._deployments = deployments
        self._runtime = runtime
        self._wake = wake
        self.view = View(members=())  # the latest that was published
        self.all = [self._router_from(record) for record in journal.routers]

    def _router_from(self, record: RouterRecord) -> Router:
        router = Router(record)
        if record.stage is not RouterStage.DOWN:
            timeout_s = self._deployment_for(router).config.router.worker_timeout
            is_ready = record.stage is not RouterStage.OPENING
            router.process = Process(self._runtime.attach(record.actor_name), timeout_s, self._wake, is_ready)
        return router

    @property
    def up(self) -> list[Router]:
        return [router for router in self.all if router.record.stage is RouterStage.UP]

    @property
    def endpoints(self) -> tuple[RouterEndpoint, ...]:
        """List where clients find the routers. One that is down stays listed, since it comes back on its ports."""
        staying = [router.record for router in self.all if router.record.stage is not RouterStage.LEAVING]
        return tuple(record.endpoint for record in staying if record.endpoint)

    def place_first_routers(self) -> None:
        """Put one beside the controller. The others spread only if `--host` is an address that every node has.

        They keep off a node without CPUs. That is how Ray marks a head that should run nothing, and may be restarted.
        """
        deployment = self._deployments.first
        config = deployment.config.router
        nodes = [node for node in self._runtime.nodes() if node.cpus or node.id == deployment.controller_node]
        nodes.sort(key=lambda node: node.id != deployment.controller_node)
        if config.host not in _EVERY_ADDRESS:
            nodes = nodes[:1]
        for index in range(deployment.config.routers):
            num_on_node, node_index = divmod(index, len(nodes))
            port, grpc_port = (each + 2 * num_on_node if each else 0 for each in (config.port, config.grpc_port))
            record = RouterRecord(
                f"router-{index}", nodes[node_index], port=port, grpc_port=grpc_port, restart_number=0
            )
            self.all.append(Router(record))

    def publish(self, view: View) -> None:
        """Send `view` to every router that does not have it yet. Call it only once the journal has been saved."""
        is_new = replace(view, serial=self.view.serial) != self.view
        if is_new:
            self.view = replace(view, serial=self.view.serial + 1)
        for router in self.all:
            listens = router.record.stage in (RouterStage.UP, RouterStage.LEAVING)
            if listens and (is_new or router.following is None):
                if router.following:
                    router.following.cancel()
                router.report = None
                router.following = asyncio.create_task(self._collect_reports(router, self.view))

    async def _collect_reports(self, router: Router, view: View) -> None:
        """Ask until nothing stands in the view's way. Each call returns when the router has news, or after a while."""
        try:
            while router.report is None or not router.report.is_clear:
                report = await _process_of(router).call(RouterHost.follow, view, router.report)
                if report != router.report:
                    router.report = report
                    self._wake()
        except BatonError as error:
            router.step_error = error
            self._wake()

    @property
    def report(self) -> RouterReport | None:
        """Add up the reports on the latest view. Return None while a router that may have requests has given none."""
        reports = [router.report for router in self.all if router.record.stage is not RouterStage.DOWN]
        given = [report for report in reports if report is not None]
        return RouterReport.sum(given) if len(given) == len(reports) else None

    def have_no_requests(self, state: ClusterState) -> bool:
        """Tell whether every router is in `state`, and no request stands in that state's way."""
        report = self.report
        return self.view.state == state and report is not None and report.num_requests == 0

    def have_reached(self, address: str) -> bool:
        report = self.report
        is_listed = any(member.address == address for member in self.view.members)
        return is_listed and report is not None and address not in report.unreached_workers

    def are_done_with_worker(self, address: str) -> bool:
        report = self.report
        is_draining = any(member.address == address and member.draining for member in self.view.members)
        return is_draining and report is not None and address not in report.busy_workers

    def are_done_with_adapter(self, digest: str) -> bool:
        report = self.report
        return digest not in self.view.adapters.values() and report is not None and digest not in report.old_adapters

    async def describe(self) -> dict[str, Any]:
        """Return what /cluster_info gives, with the queues of all routers."""
        found = await answers_of_the_living([_process_of(router).call(RouterHost.describe) for router in self.up])
        if not found:
            raise UnavailableError("no router is up yet")
        return found[0] | {"queued": sum(each["queued"] for each in found)}

    def note_faults(self) -> None:
        for router in list(self.all):
            if (fault := router.fault) is None:
                continue
            record = router.record
            stage = record.stage
            self._end_process(router, str(fault))
            if stage is RouterStage.LEAVING:
                self.all.remove(router)
                logger.info("%s has been replaced", record.id)
            elif record.is_successor:
                self.all.remove(router)
                if restart := self._journal.under_way(RollingRestart):
                    self._journal.fail(restart, StartupError(f"the new {record.id} did not start: {fault}"))
            elif start := self._journal.under_way(Start):
                self.all.remove(router)
                self._journal.fail(start, fault)
            elif stage is RouterStage.UP:
                logger.warning("%s is restarted: %s", record.id, fault)
            else:
                router.num_failed_starts += 1
                pause_s = backoff_s(router.num_failed_starts)
                logger.error("%s did not start, and is tried again in %d s: %s", record.id, pause_s, fault)

    def replace_next(self, restart: RollingRestart) -> bool:
        """Start a successor for one router that `restart` has yet to replace. Return whether none is left."""
        if any(each.record.is_successor or each.record.stage is RouterStage.LEAVING for each in self.all):
            return False
        for index, router in enumerate(self.all):
            old = router.record
            if old.restart_number != restart.number:
                new = replace(
                    old, restart_number=restart.number, stage=RouterStage.DOWN, endpoint=None, is_successor=True
                )
                self.all.insert(index + 1, Router(new))
                return False
        return True

    def advance(self) -> None:
        """Give each idle router its next step."""
        for router in self.all:
            if router.step or router.fault:
                continue
            record = router.record
            max_model_len = self._journal.served_max_model_len
            if router.process is None:
                self._begin_step(router, self._spawn(router))
            elif record.stage is RouterStage.LEAVING:
                self._begin_step(router, self._leave(router))
            elif record.stage is not RouterStage.UP and max_model_len is not None:
                record.stage = RouterStage.OPENING
                self._begin_step(router, self._open(router, max_model_len))

    async def shut_down(self) -> None:
        with suppress(BatonError):
            await answers_of_the_living([_process_of(router).call(RouterHost.stop) for router in self.up])
        for router in self.all:
            self._end_process(router, "the cluster is down")
        self.all = []

    def _begin_step(self, router: Router, work: Coroutine[Any, Any, None]) -> None:
        def ended(step: asyncio.Task[None]) -> None:
            self._wake()
            error = None if step.cancelled() else step.exception()
            if router.step is step:
                router.step = None
                router.step_error = router.step_error or error

        router.step = asyncio.create_task(work)
        router.step.add_done_callback(ended)

    async def _spawn(self, router: Router) -> None:
        await asyncio.sleep(backoff_s(router.num_failed_starts))
        record = router.record
        record.node = self._node_now(record.node)
        deployment = self._deployment_for(router)
        actor = self._runtime.spawn(RouterHost, deployment, node_id=record.node.id, max_concurrency=_MAX_CALLS_AT_ONCE)
        record.restart_number = deployment.restart_number
        record.actor_name = actor.name
        router.process = Process(actor, deployment.config.router.worker_timeout, self._wake)
        await router.process.call(RouterHost.prepare)

    async def _open(self, router: Router, max_model_len: int) -> None:
        """Have the router listen. A successor shares the ports of the old router, which then takes no more calls."""
        record = router.record
        pid, record.port, record.grpc_port = await _process_of(router).call(
            RouterHost.open, self.view, max_model_len, record.port, record.grpc_port, record.is_successor
        )
        host = self._deployments.first.config.router.host
        if host in _EVERY_ADDRESS:
            host = record.node.ip
        record.endpoint = RouterEndpoint(
            id=record.id,
            pid=pid,
            http=rpc.join_address(host, record.port),
            grpc=rpc.join_address(host, record.grpc_port),
        )
        record.stage = RouterStage.UP
        record.is_successor = False
        router.num_failed_starts = 0
        for old in [each for each in self.all if each.record.id == record.id and each is not router]:
            if old.record.stage is RouterStage.UP:
                old.record.stage = RouterStage.LEAVING
            else:
                self._end_process(old, "it was replaced")
                self.all.remove(old)

    async def _leave(self, router: Router) -> None:
        process = _process_of(router)
        await process.call(RouterHost.leave)
        process.end("it was replaced")

    def _node_now(self, node: Node) -> Node:
        """A node that has come back has its old address, but a new id."""
        return next((each for each in self._runtime.nodes() if each.ip == node.ip), node)

    def _deployment_for(self, router: Router) -> Deployment:
        return self._deployments.of_restart(self._journal.restart_number_for(router.record.restart_number))

    def _end_process(self, router: Router, reason: str) -> None:
        for task in (router.step, router.following):
            if task:
                task.cancel()
        if router.process:
            router.process.end(reason)
        router.process = None
        router.step = None
        router.step_error = None
        router.following = None
        router.report = None
        router.record.stage = RouterStage.DOWN


def _process_of(router: Router) -> Process[RouterHost]:
    assert router.process, "a step is cancelled when its router loses its process"
    return router.process
