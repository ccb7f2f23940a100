"""The controller's workers: keeping each one alive, and bringing it the weights and adapters that it should have.

A worker takes one *step* at a time, such as starting a process or loading weights. A step is a task, so the control
loop never waits for it. When it ends, the next turn compares the worker with the `Target` and picks the next step.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from baton.config import Role
from baton.deploy.control.changes import Change
from baton.deploy.control.journal import Deployments, Journal
from baton.deploy.control.processes.runtime import Runtime
from baton.deploy.control.processes.starting import Starter
from baton.deploy.control.processes.state import Contents, Target, Unknown, Worker
from baton.deploy.control.processes.supervision import all_or_first_error, answers_of_the_living, backoff_s
from baton.deploy.control.store import Peer, Store
from baton.deploy.hosts.stage import StageProcessHost
from baton.deploy.hosts.worker import WorkerHost
from baton.deploy.staging import StoredAdapter, WeightSet
from baton.errors import BatonError, StartupError, UnavailableError

logger = logging.getLogger(__name__)

_CLEAN_UP_TIMEOUT_S = 5


class WorkerSet:
    """Owns the workers, whose processes `Starter` starts.

    The control loop calls `advance`, and `Resizer` adds and drains workers.
    """

    def __init__(
        self, journal: Journal, deployments: Deployments, runtime: Runtime, store: Store, wake: Callable[[], None]
    ) -> None:
        self._journal = journal
        self._deployments = deployments
        self._runtime = runtime
        self._store = store
        self._wake = wake
        self.all = [Worker(record) for record in journal.workers]
        self.starter = Starter(journal, deployments, runtime, workers=self.all, wake=wake)
        for worker in self.all:
            self.starter.attach(worker)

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

    def add(self, workers: Sequence[Worker]) -> None:
        """Start processes for workers that have been placed on nodes."""
        for worker in workers:
            self.assign_role(worker, worker.role)
            self.all.append(worker)
        self._begin_step(workers, self.starter.start(workers))

    def assign_role(self, worker: Worker, role: Role) -> None:
        """Give the worker the role's first free id. Its process serves both roles, so its open calls go on."""
        taken = {each.id for each in self.all}
        worker.record.id = next(name for index in count() if (name := f"{role}-{index}") not in taken)
        worker.record.demand = replace(worker.record.demand, role=role)

    def remove(self, worker: Worker) -> None:
        self.all.remove(worker)
        self._end_process(worker, "it was removed")
        self.starter.release_gpus(worker)

    async def shut_down(self) -> None:
        calls = [peer.process.call(WorkerHost.clean_up) for peer in self.peers]
        calls += [each.call(StageProcessHost.clean_up) for worker in self.all for each in worker.stage_processes]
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
            self.starter.note_silence(worker)
            self._end_process(worker, str(fault))
            self._begin_step([worker], self.starter.start_again(worker))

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
            self._begin_step([worker], self.starter.start_again(worker))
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

    async def _adopt(self, worker: Worker, target: Target) -> None:
        """Tell a process that an earlier controller started to obey this one, and learn which weights it has."""
        ours = self._deployments.first
        weights = await worker.own_process.call(
            WorkerHost.adopt, self._runtime.epoch, ours.controller_address, ours.controller_node
        )
        if weights and weights.has_first_files and (loaded := worker.record.loaded):  # the journal may lack it
            self._journal.first_fingerprints.setdefault((weights.id, loaded.processor), loaded.fingerprint)
        worker.contents.weights = weights
        worker.contents.knows_controller = True
        await self._store.refill(target.keys, self.peers)

    async def _stage(self, worker: Worker, weights: WeightSet) -> None:
        if worker.contents.kept_keys is Unknown.UNKNOWN:  # as when one update follows another without a gap
            await self._tidy(worker, worker.keys_of_step)
        worker.contents.kept_keys = Unknown.UNKNOWN
        await worker.own_process.call(WorkerHost.stage, self._runtime.epoch, weights)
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
        loaded = await worker.own_process.call(WorkerHost.load, self._runtime.epoch, worker.role, engine, weights)
        if weights.has_first_files:  # those lie outside Baton's folders, where anyone may have overwritten them
            kind = weights.id, loaded.processor
            if self._journal.first_fingerprints.setdefault(kind, loaded.fingerprint) != loaded.fingerprint:
                hosts = " or ".join(dict.fromkeys(stage.node.ip for stage in record.stages))
                raise StartupError(
                    f"the files of {self._deployments.first.model.name} on {hosts} are not the weights that "
                    "the cluster started with: put those back, or update the weights"
                )
        processors = await all_or_first_error(each.call(StageProcessHost.processor) for each in worker.stage_processes)
        worker.stage_processors = tuple(processors)
        record.loaded = loaded
        contents.weights = weights

    async def _unload(self, worker: Worker) -> None:
        worker.contents.weights = Unknown.UNKNOWN
        await worker.own_process.call(WorkerHost.unload, self._runtime.epoch)
        worker.contents = Contents()

    async def _set_adapters(self, worker: Worker, adapters: frozenset[StoredAdapter]) -> None:
        worker.contents.adapters = Unknown.UNKNOWN
        await worker.own_process.call(WorkerHost.set_adapters, self._runtime.epoch, adapters)
        worker.contents.adapters = adapters

    async def _tidy(self, worker: Worker, keys: frozenset[str]) -> None:
        worker.contents.staged = None
        worker.contents.kept_keys = keys
        with suppress(BatonError):  # a file that stays is no reason to replace a worker
            await worker.own_process.call(WorkerHost.tidy, self._runtime.epoch, keys)

    async def _leave(self, worker: Worker, target: Target) -> None:
        """This worker may have the only copy of a folder. If the store cannot take that back, it stays on the node."""
        still_missing = await self._store.refill(target.keys, self.peers)
        if isinstance(weights := worker.contents.weights, WeightSet) and weights.keys:
            await self._unload(worker)  # or tidying would find the packed weights in use, and leave them on the node
        await self._tidy(worker, still_missing)
        worker.record.is_up = False

    def _end_process(self, worker: Worker, reason: str) -> None:
        if worker.step:
            worker.step.cancel()
        if worker.process:
            worker.process.end(reason)
        for process in worker.stage_processes:
            process.end(reason)
        worker.process = None
        worker.stage_processes = []
        worker.step = None
        worker.step_error = None
        worker.contents = Contents()
        worker.record.is_up = False
        worker.record.address = ""
