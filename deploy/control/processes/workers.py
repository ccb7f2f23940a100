"""The controller's workers: keeping each one alive, and bringing it the weights and adapters that it should have.

A worker takes one *step* at a time, such as starting a process or loading weights. A step is a task, so the control
loop never waits for it. When it ends, the next turn compares the worker with the `Target` and picks the next step.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import count
from typing import Any

from baton.config import EngineConfig, Role
from baton.deploy.control.changes import Change
from baton.deploy.control.journal import Deployments, Journal, WorkerRecord
from baton.deploy.control.nodes import Node, gpus_for, place
from baton.deploy.control.processes.runtime import Runtime
from baton.deploy.control.processes.supervision import Process, all_or_first_error, answers_of_the_living, backoff_s
from baton.deploy.control.store import Peer, Store
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.worker import WorkerHost
from baton.deploy.staging import StoredAdapter, WeightSet
from baton.errors import BatonError, StartupError, UnavailableError
from baton.transport.members import Member

logger = logging.getLogger(__name__)

_MAX_CALLS_AT_ONCE = 8  # a step, a check, a broadcast and admin calls, and what a lost controller left running
_CLEAN_UP_TIMEOUT_S = 5
_DISTRUST_S = 120  # of a node on which a worker fell silent. Ray lists a node that is cut off for up to a minute.


@dataclass(frozen=True)
class Target:
    """What every worker should have now."""

    weights: WeightSet | None  # None in sleep
    weights_change: Change | None  # the update or wake that fails if a worker cannot load them
    staged: WeightSet | None  # what to get ready while the worker still serves
    staging_change: Change | None  # the update that is under way
    adapters: frozenset[StoredAdapter]
    adapters_change: Change | None  # the load that fails if a worker cannot take them
    keys: frozenset[str]  # of the folders that are needed; a worker may delete its copies of the others


class Unknown(Enum):
    """A process is being changed, failed to change, or has not yet told this controller what it has."""

    UNKNOWN = auto()


@dataclass
class Contents:
    """What the controller knows a worker's process to hold. The defaults are those of a new process."""

    weights: WeightSet | Unknown | None = None
    adapters: frozenset[StoredAdapter] | Unknown = frozenset()
    staged: WeightSet | None = None
    kept_keys: frozenset[str] | Unknown = Unknown.UNKNOWN
    last_tried: WeightSet | None = None  # the weights that it last began to load
    knows_controller: bool = True


class Worker:
    """A worker's record in the journal, and all that the next controller has to find out again."""

    def __init__(self, record: WorkerRecord, is_arriving: bool = False) -> None:
        self.record = record
        self.is_arriving = is_arriving  # a resize or a restart is adding it, and it is not in the journal yet
        self.process: Process[WorkerHost] | None = None
        self.contents = Contents()
        self.step: asyncio.Task[None] | None = None
        self.keys_of_step: frozenset[str] = frozenset()  # folders that have to stay until the step ends
        self.step_error: BaseException | None = None
        self.num_failed_starts = 0  # in a row
        self.failed_weights: WeightSet | None = None  # with which its latest new process failed to start
        self.why_it_failed = ""

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def role(self) -> Role:
        return self.record.demand.role

    @property
    def fault(self) -> BaseException | None:
        """Tell why the worker needs a new process, if it does."""
        if self.step_error is None and self.process and self.process.loss is not None:
            return UnavailableError(self.process.loss)
        return self.step_error

    def has_caught_up(self, target: Target) -> bool:
        if self.process is None or self.fault or self.contents.weights != target.weights:
            return False
        if target.weights is None:
            return self.step is None  # a process that is still starting has no weights either
        return self.contents.adapters == target.adapters

    def has_adapter(self, adapter: StoredAdapter) -> bool:
        return not isinstance(self.contents.adapters, Unknown) and adapter in self.contents.adapters

    def member(self) -> Member:
        record = self.record
        return Member(
            id=record.id,
            role=self.role,
            pid=record.pid if record.is_up else 0,
            address=record.address if record.is_up else "",
            max_batch_size=(record.engine or EngineConfig).max_batch_size,
            draining=record.is_draining,
            restarts=record.num_losses,
            restart_number=record.restart_number,
            has_unlike_successor=record.has_unlike_successor,
        )


class WorkerSet:
    """Owns the workers' processes and GPUs. The control loop calls `advance`, and `Resizer` adds and drains workers."""

    def __init__(
        self, journal: Journal, deployments: Deployments, runtime: Runtime, store: Store, wake: Callable[[], None]
    ) -> None:
        self._journal = journal
        self._deployments = deployments
        self._runtime = runtime
        self._store = store
        self._wake = wake
        self._last_silence: tuple[str, float] | None = None  # the node's id, and when it is trusted again
        self.all = [self._worker_from(record) for record in journal.workers]

    def _worker_from(self, record: WorkerRecord) -> Worker:
        """A process that was still starting has been ended with its reservation, so that worker starts anew."""
        worker = Worker(record)
        if record.is_up:
            timeout_s = self._deployment_for(worker).config.router.worker_timeout
            worker.process = Process(self._runtime.attach(record.actor_name), timeout_s, self._wake, is_ready=True)
            worker.contents = Contents(weights=Unknown.UNKNOWN, adapters=Unknown.UNKNOWN, knows_controller=False)
        else:
            record.reservation = None
            record.address = ""
        return worker

    @property
    def up(self) -> list[Worker]:
        return [worker for worker in self.all if worker.record.is_up]

    @property
    def peers(self) -> list[Peer]:
        """List the workers whose servers listen, whether or not they have weights."""
        return [
            Peer(id=worker.id, node_id=worker.record.node.id, address=worker.record.address, process=worker.process)
            for worker in self.all
            if worker.process and worker.record.address
        ]

    @property
    def distrusted_node_id(self) -> str | None:
        """Name the node that is the last resort for a new process, because a worker has just fallen silent there."""
        if self._last_silence is None:
            return None
        node_id, trusted_at = self._last_silence
        return node_id if asyncio.get_running_loop().time() < trusted_at else None

    def nodes_without(self, leaving: Sequence[Worker]) -> list[Node]:
        """Describe the nodes as they would be once the `leaving` workers have gone."""
        nodes = self._runtime.nodes()
        for node in nodes:
            here = [worker for worker in self.all if worker.record.node.id == node.id]
            staying = [worker for worker in here if worker not in leaving]
            needed = sum(worker.record.demand.gpus for worker in staying)
            freed = sum(each.record.demand.gpus for each in here if each in leaving and each.record.reservation)
            node.roles = [worker.role for worker in staying]
            # Ray's count lags behind ours, and leaves out a worker that is down and has yet to reserve its GPUs again.
            node.free_gpus = min(node.free_gpus + freed, node.gpus - needed)
        return nodes

    def add(self, workers: Sequence[Worker]) -> None:
        """Start processes for workers that have been placed on nodes."""
        for worker in workers:
            self.assign_role(worker, worker.role)
            self.all.append(worker)
        self._begin_step(workers, self._start_processes(workers))

    def assign_role(self, worker: Worker, role: Role) -> None:
        """Give the worker the role's first free id. Its process serves both roles, so its open calls go on."""
        taken = {each.id for each in self.all}
        worker.record.id = next(name for index in count() if (name := f"{role}-{index}") not in taken)
        worker.record.demand = replace(worker.record.demand, role=role)

    def remove(self, worker: Worker) -> None:
        self.all.remove(worker)
        self._end_process(worker, "it was removed")
        self._release_gpus(worker)

    async def shut_down(self) -> None:
        calls = [peer.process.call(WorkerHost.clean_up) for peer in self.peers]
        with suppress(BatonError, TimeoutError):
            await asyncio.wait_for(answers_of_the_living(calls), _CLEAN_UP_TIMEOUT_S)
        for worker in list(self.all):
            self.remove(worker)

    def note_faults(self) -> None:
        """Take the workers whose process is lost out of service. `Resizer` deals with those that are still arriving."""
        for worker in self.all:
            fault = worker.fault
            if fault is None or worker.is_arriving:
                continue
            if worker.record.is_draining:
                self._end_process(worker, str(fault))
                continue
            if worker.record.is_up:
                worker.record.num_losses += 1
                logger.warning("worker %s is restarted: %s", worker.id, fault)
            else:
                worker.num_failed_starts += 1
                worker.failed_weights = worker.contents.last_tried
                worker.why_it_failed = str(fault)
                pause_s = backoff_s(worker.num_failed_starts)
                logger.error("worker %s did not start, and is tried again in %d s: %s", worker.id, pause_s, fault)
            if worker.process and worker.process.fell_silent:
                self._last_silence = worker.record.node.id, asyncio.get_running_loop().time() + _DISTRUST_S
            self._end_process(worker, str(fault))
            self._begin_step([worker], self._replace_process(worker))

    def advance(self, target: Target, is_unused: Callable[[str], bool]) -> None:
        """Give each idle worker its next step. `is_unused` tells whether the routers are done with an address."""
        for worker in list(self.all):
            record = worker.record
            if record.is_draining and not record.is_up:
                self.remove(worker)
                logger.info("worker %s has left", worker.id)
            elif worker.step is None and worker.fault is None:
                worker.keys_of_step = target.keys
                if not worker.is_arriving and worker.has_caught_up(target):
                    record.is_up = True
                    worker.num_failed_starts = 0
                self._take_next_step(worker, target, may_leave=record.is_draining and is_unused(record.address))

    def _take_next_step(self, worker: Worker, target: Target, may_leave: bool) -> None:
        contents = worker.contents
        is_up = worker.record.is_up
        # A worker that keeps failing to start, as on a broken node, must not fail the changes of the others.
        may_fail_a_change = is_up or worker.is_arriving
        if worker.process is None:
            self._begin_step([worker], self._replace_process(worker))
        elif not contents.knows_controller:
            self._begin_step([worker], self._adopt(worker, target))
        elif may_leave:
            self._begin_step([worker], self._leave(worker, target))
        elif target.weights is None and contents.weights is not None:
            self._begin_step([worker], self._unload(worker))
        elif target.weights and contents.weights != target.weights:
            # A new worker may have bad options, so it waits until the serving workers have tried a change's weights.
            others_can_try = any(each.role == "generation" for each in self.up)
            if worker.is_arriving and target.weights_change and others_can_try:
                return
            change = target.weights_change if may_fail_a_change else None
            self._begin_step([worker], self._load(worker, target.weights), change)
        elif target.weights and contents.adapters != target.adapters:
            change = target.adapters_change if may_fail_a_change else None
            self._begin_step([worker], self._set_adapters(worker, target.adapters), change)
        elif is_up and target.staged and contents.staged != target.staged:
            self._begin_step([worker], self._stage(worker, target.staged), target.staging_change)
        elif is_up and contents.kept_keys != target.keys and not target.staging_change:
            # Tidying in an update would undo what the worker has received or staged for it.
            self._begin_step([worker], self._tidy(worker, target.keys))

    def _begin_step(
        self, workers: Sequence[Worker], work: Coroutine[Any, Any, None], change: Change | None = None
    ) -> None:
        """Run `work` as the workers' step. If it is refused, `change` fails. Any other error costs their processes."""

        def ended(step: asyncio.Task[None]) -> None:
            self._wake()
            error = None if step.cancelled() else step.exception()
            if error and change and not isinstance(error, UnavailableError):
                self._journal.fail(change, error)
                error = None
            for worker in workers:
                if worker.step is step:
                    worker.step = None
                    worker.step_error = error

        step = asyncio.create_task(work)
        step.add_done_callback(ended)
        for worker in workers:
            worker.step = step

    async def _replace_process(self, worker: Worker) -> None:
        """Start a new process for a worker that has lost one. It moves if its node is gone, or may be at fault."""
        await asyncio.sleep(backoff_s(worker.num_failed_starts))
        record = worker.record
        deployment = self._deployment_for(worker)
        nodes = self.nodes_without([worker])
        if record.restart_number != deployment.restart_number:
            record.restart_number = deployment.restart_number
            record.engine = None
            gpus = gpus_for(deployment.config.engine_of(worker.role), nodes)
            if gpus != record.demand.gpus:
                self._release_gpus(worker)
                record.demand = replace(record.demand, gpus=gpus)
        if record.node.id == self.distrusted_node_id or record.node.id not in {node.id for node in nodes}:
            (node,) = place([record.demand], nodes, avoid=record.node.id)
            if node.id != record.node.id:
                self._release_gpus(worker)
                record.node = node
                record.local_index = None
                record.engine = None
        await self._start_processes([worker])

    async def _start_processes(self, workers: Sequence[Worker]) -> None:
        """Size the pools of all before any of them loads, because a pool's size depends on the memory that is free."""
        deployment = self._deployment_for(workers[0])
        await all_or_first_error(self._spawn(worker, deployment) for worker in workers)
        unsized = [worker for worker in workers if worker.record.engine is None]
        engines = await all_or_first_error(self._size(worker, workers, deployment) for worker in unsized)
        if not self._journal.sized_max_model_len:
            self._journal.sized_max_model_len = min(engine.max_model_len or 0 for engine in engines)

    async def _spawn(self, worker: Worker, deployment: Deployment) -> None:
        record = worker.record
        if record.local_index is None:
            taken = {each.record.local_index for each in self.all if each.record.node.id == record.node.id}
            record.local_index = next(index for index in count() if index not in taken)
        if record.demand.gpus and record.reservation is None:
            record.reservation = await self._runtime.reserve_gpus(record.node, record.demand.gpus)
        actor = self._runtime.spawn(
            WorkerHost,
            deployment,
            record.node.id,
            record.local_index,
            node_id=record.node.id,
            reservation=record.reservation,
            max_concurrency=_MAX_CALLS_AT_ONCE,
        )
        record.actor_name = actor.name
        worker.process = Process(actor, deployment.config.router.worker_timeout, self._wake)
        engine = deployment.config.engine_of(worker.role)
        record.pid, record.address = await worker.process.call(WorkerHost.open, engine, record.node.ip, record.port)

    async def _size(self, worker: Worker, starting: Sequence[Worker], deployment: Deployment) -> EngineConfig:
        record = worker.record
        neighbours = [each for each in self.all if each.record.node.id == record.node.id]
        if record.demand.gpus >= 1:
            num_sharing = 1
        elif record.demand.gpus:  # the older workers on a shared GPU have taken their pools already
            num_sharing = sum(each in starting for each in neighbours)
        else:  # a pool in host memory is taken only as it is used
            num_sharing = len(neighbours)
        offloaded_gib = sum(deployment.config.engine_of(each.role).kv_offloading_size or 0 for each in neighbours)
        engine = deployment.config.engine_of(worker.role)
        engine = replace(engine, max_model_len=self._journal.sized_max_model_len or engine.max_model_len)
        record.engine = await _process_of(worker).call(WorkerHost.size, engine, num_sharing, offloaded_gib)
        return record.engine

    async def _adopt(self, worker: Worker, target: Target) -> None:
        """Tell a process that an earlier controller started to obey this one, and learn which weights it has."""
        ours = self._deployments.first
        worker.contents.weights = await _process_of(worker).call(
            WorkerHost.adopt, self._runtime.epoch, ours.controller_address, ours.controller_node
        )
        worker.contents.knows_controller = True
        await self._store.refill(target.keys, self.peers)

    async def _stage(self, worker: Worker, weights: WeightSet) -> None:
        if worker.contents.kept_keys is Unknown.UNKNOWN:  # as when one update follows another without a gap
            await self._tidy(worker, worker.keys_of_step)
        worker.contents.kept_keys = Unknown.UNKNOWN
        await _process_of(worker).call(WorkerHost.stage, self._runtime.epoch, weights)
        worker.contents.staged = weights

    async def _load(self, worker: Worker, weights: WeightSet) -> None:
        record = worker.record
        contents = worker.contents
        assert record.engine
        contents.weights = Unknown.UNKNOWN
        contents.last_tried = weights
        contents.staged = None
        if contents.adapters:  # they are lost unless the backend can take the weights in place
            contents.adapters = Unknown.UNKNOWN
        await self._store.refill(worker.keys_of_step, self.peers)
        engine = replace(record.engine, max_model_len=self._journal.sized_max_model_len)
        loaded = await _process_of(worker).call(WorkerHost.load, self._runtime.epoch, worker.role, engine, weights)
        if weights.has_first_files:  # those lie outside Baton's folders, where anyone may have overwritten them
            kind = weights.id, loaded.processor, engine.tensor_parallel_size
            if self._journal.fingerprints.setdefault(kind, loaded.fingerprint) != loaded.fingerprint:
                raise StartupError(
                    f"the files of {self._deployments.first.model.name} on {record.node.ip} are not the weights that "
                    "the cluster started with: put those back, or update the weights"
                )
        record.loaded = loaded
        contents.weights = weights

    async def _unload(self, worker: Worker) -> None:
        worker.contents.weights = Unknown.UNKNOWN
        await _process_of(worker).call(WorkerHost.unload, self._runtime.epoch)
        worker.contents = Contents()

    async def _set_adapters(self, worker: Worker, adapters: frozenset[StoredAdapter]) -> None:
        worker.contents.adapters = Unknown.UNKNOWN
        await _process_of(worker).call(WorkerHost.set_adapters, self._runtime.epoch, adapters)
        worker.contents.adapters = adapters

    async def _tidy(self, worker: Worker, keys: frozenset[str]) -> None:
        worker.contents.staged = None
        worker.contents.kept_keys = keys
        with suppress(BatonError):  # a file that stays is no reason to replace a worker
            await _process_of(worker).call(WorkerHost.tidy, self._runtime.epoch, keys)

    async def _leave(self, worker: Worker, target: Target) -> None:
        """This worker may have the only copy of a folder. If the store cannot take that back, it stays on the node."""
        still_missing = await self._store.refill(target.keys, self.peers)
        await self._tidy(worker, still_missing)
        worker.record.is_up = False

    def _deployment_for(self, worker: Worker) -> Deployment:
        return self._deployments.of_restart(self._journal.restart_number_for(worker.record.restart_number))

    def _end_process(self, worker: Worker, reason: str) -> None:
        if worker.step:
            worker.step.cancel()
        if worker.process:
            worker.process.end(reason)
        worker.process = None
        worker.step = None
        worker.step_error = None
        worker.contents = Contents()
        worker.record.is_up = False
        worker.record.address = ""

    def _release_gpus(self, worker: Worker) -> None:
        if worker.record.reservation:
            self._runtime.release_gpus(worker.record.reservation)
            worker.record.reservation = None


def _process_of(worker: Worker) -> Process[WorkerHost]:
    assert worker.process, "a step is cancelled when its worker loses its process"
    return worker.process
