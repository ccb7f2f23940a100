"""Starting a worker's processes: one for each stage, on its node and with its GPUs.

A worker's processes start together and end together. When they are started again, they keep their nodes and GPUs,
unless one of those nodes is gone or in doubt. Then the whole worker is placed anew.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, count
from typing import Any

from baton.config import EngineConfig
from baton.config.engine import ComputeDtype
from baton.deploy.control.journal import Deployments, Journal, StageRecord, WorkerRecord
from baton.deploy.control.nodes import Node, demand_of, place
from baton.deploy.control.processes.runtime import Actor, Runtime
from baton.deploy.control.processes.state import Contents, Unknown, Worker
from baton.deploy.control.processes.supervision import Process, all_or_first_error, backoff_s
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.host import READY, Host
from baton.deploy.hosts.stage import PlacedStage, StageProcessHost
from baton.deploy.hosts.worker import WorkerHost
from baton.models.stages import Stage

_MAX_CALLS_AT_ONCE = 8  # a step, a check, a broadcast and admin calls, and what a lost controller left running
_DISTRUST_S = 120  # of a node on which a worker fell silent. Ray lists a node that is cut off for up to a minute.
_SUSPECT_AFTER_S = 1  # of silence from a stage whose worker fails. A check takes milliseconds.


def _common_dtype(settled: Sequence[EngineConfig]) -> ComputeDtype | None:
    """Return the compute dtype that all CPUs have chosen, or float32 if they differ. Return None without any CPU."""
    chosen = {engine.compute_dtype for engine in settled if engine.device == "cpu"}
    return "float32" if len(chosen) > 1 else next(iter(chosen), None)


class Starter:
    """Owns the workers' places on the nodes, and their GPUs. `workers` is the list that `WorkerSet` keeps."""

    def __init__(
        self,
        journal: Journal,
        deployments: Deployments,
        runtime: Runtime,
        *,
        workers: Sequence[Worker],
        wake: Callable[[], None],
    ) -> None:
        self._journal = journal
        self._deployments = deployments
        self._runtime = runtime
        self._workers = workers
        self._wake = wake
        self._last_silence: tuple[str, float] | None = None  # the node's id, and when it is trusted again

    def attach(self, worker: Worker) -> None:
        """Find the processes that an earlier controller started. Those that were still starting have been ended."""
        record = worker.record
        if not record.is_up:
            for stage in record.stages:
                stage.reservation = None
            record.address = ""
            return
        timeout_s = self._deployment_for(worker).config.router.worker_timeout
        processes: list[Process[Any]] = [
            Process(self._runtime.attach(stage.actor_name), timeout_s, self._wake, is_ready=True)
            for stage in record.stages
        ]
        *worker.stage_processes, worker.process = processes
        worker.contents = Contents(weights=Unknown.UNKNOWN, adapters=Unknown.UNKNOWN, knows_controller=False)

    def note_silence(self, worker: Worker) -> None:
        """Distrust the node on which a lost worker fell silent.

        An engine can fail for its connection to a stage before that stage's silence has lasted long enough to count.
        """
        record = worker.record
        stages = zip(record.earlier_stages, worker.stage_processes, strict=False)
        suspects = [
            stage.node
            for stage, process in stages
            if process.fell_silent or (process.activity == READY and process.silent_s >= _SUSPECT_AFTER_S)
        ]
        if worker.process and worker.process.fell_silent:
            suspects.insert(0, record.node)
        if suspects:
            self._last_silence = suspects[0].id, asyncio.get_running_loop().time() + _DISTRUST_S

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
            here = [(each, stage) for each in self._workers for stage in each.record.stages if stage.node.id == node.id]
            staying = [worker for worker, _ in here if worker not in leaving]
            needed = sum(worker.record.demand.gpus for worker in staying)
            freed = sum(worker.record.demand.gpus for worker, stage in here if worker in leaving and stage.reservation)
            node.roles = [worker.role for worker in staying]
            # Ray's count lags behind ours, and leaves out a worker that is down and has yet to reserve its GPUs again.
            node.free_gpus = min(node.free_gpus + freed, node.gpus - needed)
        return nodes

    def release_gpus(self, worker: Worker) -> None:
        for stage in worker.record.stages:
            if stage.reservation:
                self._runtime.release_gpus(stage.reservation)
                stage.reservation = None

    async def start(self, workers: Sequence[Worker]) -> None:
        """Size the pools of all before any of them loads, because a pool's size depends on the memory that is free."""
        deployment = self._deployment_for(workers[0])
        await all_or_first_error(self._spawn(worker, deployment) for worker in workers)
        unsized = [worker for worker in workers if worker.record.engine is None]
        by_worker = await all_or_first_error(self._size(worker, workers, deployment) for worker in unsized)
        journal = self._journal
        journal.cpu_compute_dtype = journal.cpu_compute_dtype or _common_dtype(list(chain.from_iterable(by_worker)))
        for worker, of_stages in zip(unsized, by_worker, strict=True):
            engine = min(of_stages, key=lambda sized: sized.kv_blocks or 0)
            if engine.device == "cpu" and journal.cpu_compute_dtype:
                engine = replace(engine, compute_dtype=journal.cpu_compute_dtype)
            worker.record.engine = engine
        if not journal.sized_max_model_len:
            lengths = [worker.record.engine.max_model_len or 0 for worker in unsized if worker.record.engine]
            journal.sized_max_model_len = min(lengths)

    async def start_again(self, worker: Worker) -> None:
        """Start new processes for a worker that has lost one. It moves if a node is gone, or may be at fault."""
        await asyncio.sleep(backoff_s(worker.num_failed_starts))
        record = worker.record
        deployment = self._deployment_for(worker)
        nodes = self.nodes_without([worker])
        demand = record.demand
        if record.restart_number != deployment.restart_number:
            engine = deployment.config.engine_of(worker.role)
            demand = demand_of(worker.role, engine, deployment.model.architecture, nodes, demand.ip)
        trusted = {node.id for node in nodes} - {self.distrusted_node_id}
        if demand != record.demand or any(stage.node.id not in trusted for stage in record.stages):
            (chosen,) = place([demand], nodes, avoid=self.distrusted_node_id)
            if demand != record.demand or [node.id for node in chosen] != [stage.node.id for stage in record.stages]:
                self._move(worker, chosen)
                record.demand = demand
        if record.restart_number != deployment.restart_number:
            record.restart_number = deployment.restart_number
            record.engine = None
        await self.start([worker])

    def _move(self, worker: Worker, nodes: Sequence[Node]) -> None:
        """A stage that stays on its node keeps its index there, and with that its copies of the weights."""
        self.release_gpus(worker)
        record = worker.record
        old = record.earlier_stages
        record.earlier_stages = [
            old[index] if index < len(old) and old[index].node.id == node.id else StageRecord(node)
            for index, node in enumerate(nodes[:-1])
        ]
        if record.node.id != nodes[-1].id:
            record.node = nodes[-1]
            record.local_index = None
        record.engine = None

    async def _spawn(self, worker: Worker, deployment: Deployment) -> None:
        record = worker.record
        await all_or_first_error(self._book(stage, record.demand.gpus) for stage in record.stages)
        timeout_s = deployment.config.router.worker_timeout
        placed = []
        for stage in record.earlier_stages:
            actor = self._spawn_actor(StageProcessHost, stage, deployment)
            worker.stage_processes.append(Process(actor, timeout_s, self._wake))
            placed.append(PlacedStage(actor.link(), stage.node.id == record.node.id, record.num_stages_on(stage.node)))
        worker.process = Process(self._spawn_actor(WorkerHost, record, deployment), timeout_s, self._wake)
        engine = deployment.config.engine_of(worker.role)

        async def open_stage(stage: StageRecord, process: Process[StageProcessHost]) -> None:
            stage.pid = await process.call(StageProcessHost.open, engine, stage.node.ip)

        async def open_worker() -> None:
            opened = await worker.own_process.call(WorkerHost.open, engine, record.node.ip, record.port, placed)
            record.pid, record.address = opened

        await all_or_first_error([*map(open_stage, record.earlier_stages, worker.stage_processes), open_worker()])

    async def _book(self, stage: StageRecord | WorkerRecord, gpus: float) -> None:
        if stage.local_index is None:
            stages = [each for worker in self._workers for each in worker.record.stages]
            taken = {each.local_index for each in stages if each.node.id == stage.node.id}
            stage.local_index = next(index for index in count() if index not in taken)
        if gpus and stage.reservation is None:
            stage.reservation = await self._runtime.reserve_gpus(stage.node, gpus)

    def _spawn_actor(self, kind: type[Host], stage: StageRecord | WorkerRecord, deployment: Deployment) -> Actor:
        actor = self._runtime.spawn(
            kind,
            deployment,
            stage.node.id,
            stage.local_index,
            node_id=stage.node.id,
            reservation=stage.reservation,
            max_concurrency=_MAX_CALLS_AT_ONCE,
        )
        stage.actor_name = actor.name
        return actor

    async def _size(self, worker: Worker, starting: Sequence[Worker], deployment: Deployment) -> list[EngineConfig]:
        """Have each of the worker's processes settle the config for its own memory and processor."""
        record = worker.record
        engine = deployment.config.engine_of(worker.role)
        engine = replace(engine, max_model_len=self._journal.sized_max_model_len or engine.max_model_len)
        neighbours = [each for each in self._workers if each.record.node.id == record.node.id]
        offloaded_gib = sum(deployment.config.engine_of(each.role).kv_offloading_size or 0 for each in neighbours)
        sizings = []
        for index, process in enumerate(worker.stage_processes):
            num_sharing, stages = self._sharing(record, index, starting)
            if not any(stage.is_last for stage in stages):  # or else the worker's own process sizes the same memory
                sizings.append(process.call(StageProcessHost.size, engine, num_sharing, stages))
        num_sharing, stages = self._sharing(record, len(record.earlier_stages), starting)
        sizings.append(worker.own_process.call(WorkerHost.size, engine, num_sharing, offloaded_gib, stages))
        return await all_or_first_error(sizings)

    def _sharing(self, record: WorkerRecord, index: int, starting: Sequence[Worker]) -> tuple[int, list[Stage]]:
        """Return how many workers share the memory of a worker's `index`-th stage, and which of its stages take it."""
        stages = Stage.all(len(record.stages))
        if record.demand.gpus >= 1:
            return 1, [stages[index]]
        node = record.stages[index].node
        neighbours = [each for each in self._workers if each.record.num_stages_on(node)]
        if record.demand.gpus:  # the older workers on a shared GPU have taken their pools already
            return sum(each in starting for each in neighbours), stages
        # A pool in host memory is taken only as it is used.
        return len(neighbours), [stage for stage in stages if record.stages[stage.index].node.id == node.id]

    def _deployment_for(self, worker: Worker) -> Deployment:
        return self._deployments.of_restart(self._journal.restart_number_for(worker.record.restart_number))
