"""Giving each role its desired number of workers, and replacing the workers that a restart has made outdated.

Each turn compares the workers in the journal with the desired numbers, and makes the first of these moves that applies.

1. Start the workers that are missing. They join the cluster together, or not at all.
2. Switch surplus workers to a role that is short, and drain the other surplus workers.
3. In a restart, start a successor for one outdated worker. That makes the outdated worker surplus, for move 2.

New workers start before old ones drain, unless they need the old ones' GPUs or ports. The cluster's own start is a
resize too, from no workers.

Only the workers that are still starting, and two timers, are kept outside the journal. A new controller begins those
anew, and so goes on with the same moves. The head of `../controller.py` tells that story.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from baton.config import ROLES, ClusterConfig, Role
from baton.deploy.control.changes import Change, Resize, RollingRestart, Start
from baton.deploy.control.journal import StageRecord, WorkerRecord
from baton.deploy.control.moves import Cluster
from baton.deploy.control.nodes import demand_of, place
from baton.deploy.control.processes.routers import REACH_TIMEOUT_S
from baton.deploy.control.processes.state import Target, Worker
from baton.deploy.control.processes.supervision import Process, backoff_s
from baton.deploy.hosts.worker import TrialHost
from baton.errors import BatonError, NoRoomError, StartupError
from baton.models.tensors.slices import num_slices
from baton.worker.cores import MAX_WORKERS_PER_NODE

logger = logging.getLogger(__name__)


@dataclass
class _Arrival:
    """New workers on their way in. They are in no journal, so the next controller would end them and start anew."""

    workers: list[Worker]
    in_the_way: list[Worker]  # have to leave before the new ones can start
    # The resize or restart that fails if they do not start. It is None if that change has failed already, and these
    # workers only bring back the ones that had made room for it.
    change: Change | None
    title: str  # names them in the error of a restart
    trial: asyncio.Task[int] | None = None  # of the installed code, before any worker leaves for it
    have_started: bool = False


class Resizer:
    """Decides which workers join, leave and switch roles."""

    def __init__(self, cluster: Cluster) -> None:
        self._journal = cluster.journal
        self._deployments = cluster.deployments
        self._runtime = cluster.runtime
        self._workers = cluster.workers
        self._routers = cluster.routers
        self._wake = cluster.wake
        self._arrival: _Arrival | None = None
        self._joined_at = _now()  # when workers last joined, which may have been just before this controller began
        self._num_failures = 0  # in a row, of arrivals that belong to no change
        self._retry_at = -math.inf

    @property
    def staying(self) -> list[Worker]:
        """List the workers that count towards the desired numbers, whether or not they are up."""
        return [each for each in self._workers.all if not each.is_arriving and not each.record.is_draining]

    @property
    def counts(self) -> dict[Role, int]:
        counts = Counter(worker.role for worker in self.staying)
        return {role: counts[role] for role in ROLES}

    @property
    def has_desired_counts(self) -> bool:
        return self._arrival is None and self.counts == self._journal.desired.counts

    @property
    def outdated(self) -> list[Worker]:
        """List the workers that a restart has yet to replace, with those that it is draining."""
        if (restart := self._journal.under_way(RollingRestart)) is None:
            return []
        members = [worker for worker in self._workers.all if not worker.is_arriving]
        return [worker for worker in members if worker.record.restart_number != restart.number]

    def advance(self, target: Target) -> None:
        if self._arrival is None and target.weights is not None:  # in sleep, no worker could show that it starts
            self._make_next_move()
        if self._arrival:
            self._advance_arrival(self._arrival, target)
        self._finish_resize()

    def _finish_resize(self) -> None:
        """End the resize once its surplus workers have left. It does not wait for those that a restart drains."""
        journal = self._journal
        resize = journal.under_way(Resize)
        if resize is None or not self.has_desired_counts:
            return
        if isinstance(resize, Start):  # the cluster's first resize also waits for the routers
            if journal.served_max_model_len is None:  # the routers open once they have it
                loaded = [worker.record.loaded for worker in self._workers.all]
                journal.served_max_model_len = min(each.max_model_len for each in loaded if each)
            if len(self._routers.up) == len(self._routers.all):
                journal.finish(resize)
        elif all(worker in self.outdated for worker in self._workers.all if worker.record.is_draining):
            journal.finish(resize)
            logger.info("scaled to %s", describe_counts(journal.reached.counts))

    def abandon_arrival(self) -> None:
        if (arrival := self._arrival) is None:
            return
        self._arrival = None
        if arrival.trial:
            arrival.trial.cancel()
        if arrival.have_started:
            for worker in arrival.workers:
                self._workers.remove(worker)
        self._wake()

    def count_fitting(self, roles: Sequence[Role]) -> int:
        """Count how many new workers of these roles the nodes could take now, from the first on."""
        for num_workers in range(len(roles), 0, -1):
            try:
                self.plan(roles[:num_workers], [], self._journal.desired.restart_number)
            except NoRoomError:
                continue
            return num_workers
        return 0

    def plan(self, roles: Sequence[Role], leaving: Sequence[Worker], restart_number: int) -> list[Worker]:
        """Place new workers on the nodes as they will be without the `leaving` ones, or raise. Start nothing."""
        config = self._config_of(restart_number)
        nodes = self._workers.starter.nodes_without(leaving)
        taken = {(each.record.node.ip, each.record.port) for each in self._workers.all if each not in leaving}
        free = [each for each in self._journal.fixed_addresses if (each.ip, each.port) not in taken]
        if self._journal.served_max_model_len is not None:  # only the cluster's start fails for a host that is gone
            free = [each for each in free if any(node.ip == each.ip for node in nodes)]
        model = self._deployments.first.model.architecture
        demands = []
        ports = []
        for role in roles:
            address = next((each for each in free if each.role == role), None)
            if address:
                free.remove(address)
            demands.append(demand_of(role, config.engine_of(role), model, nodes, address.ip if address else None))
            ports.append(address.port if address else 0)
        chosen = place(demands, nodes, avoid=self._workers.starter.distrusted_node_id)
        workers = []
        for demand, (*earlier_nodes, node), port in zip(demands, chosen, ports, strict=True):
            record = WorkerRecord("", demand, node, port=port, restart_number=restart_number)
            record.earlier_stages = [StageRecord(each) for each in earlier_nodes]
            workers.append(Worker(record, is_arriving=True))
        return workers

    def _make_next_move(self) -> None:
        surplus, missing = self._difference()
        num_switched = min(len(surplus), len(missing)) if self._roles_are_alike() else 0
        resize = self._journal.under_way(Resize)
        restart = self._journal.under_way(RollingRestart)
        if roles := missing[num_switched:]:
            if resize or restart or _now() >= self._retry_at:
                title = f"a new {roles[0]} worker"
                self._begin_arrival(roles, leaving=surplus[num_switched:], change=resize or restart, title=title)
        elif surplus:
            if self._routers_reach_all_but(surplus):
                self._switch_roles(surplus[:num_switched], missing)
                self._drain(surplus[num_switched:])
        elif (outdated := self.outdated) and not any(worker.record.is_draining for worker in outdated):
            # Generation workers go first, so that a restart whose options fail does so before it has replaced many.
            role = "generation" if any(worker.role == "generation" for worker in outdated) else "context"
            old = sorted((worker for worker in outdated if worker.role == role), key=_claim_to_stay)[0]
            self._begin_arrival([old.role], leaving=[old], change=restart, title=f"the successor of {old.id}")

    def _difference(self) -> tuple[list[Worker], list[Role]]:
        """Return the workers that are surplus, and the role of each one that is missing."""
        surplus: list[Worker] = []
        missing: list[Role] = []
        desired = self._journal.desired.counts
        for role in reversed(ROLES):  # the first workers on a node get the cores that are left over
            present = sorted((worker for worker in self.staying if worker.role == role), key=_claim_to_stay)
            num_surplus = max(len(present) - desired[role], 0)
            surplus += reversed(present[:num_surplus])
            missing += [role] * (desired[role] - len(present))
        return surplus, missing

    def _roles_are_alike(self) -> bool:
        """A worker may switch roles only if that is right whether or not a restart that is under way succeeds."""
        states = self._journal.reached, self._journal.desired
        return all(self._config_of(state.restart_number).roles_are_alike for state in states)

    def _routers_reach_all_but(self, surplus: Sequence[Worker]) -> bool:
        """Until the routers reach the new workers, draining an old one could leave them with none for requests."""
        addresses = [worker.record.address for worker in self.staying if worker.record.is_up and worker not in surplus]
        return all(map(self._routers.have_reached, addresses)) or _now() > self._joined_at + REACH_TIMEOUT_S

    def _switch_roles(self, workers: Sequence[Worker], roles: Sequence[Role]) -> None:
        for worker, role in zip(workers, roles, strict=True):
            old_id = worker.id
            self._workers.assign_role(worker, role)
            logger.info("worker %s is now %s", old_id, worker.id)

    def _drain(self, workers: Sequence[Worker]) -> None:
        for worker in workers:
            if not worker.record.is_draining:
                logger.info("worker %s is draining", worker.id)
                worker.record.is_draining = True

    def _begin_arrival(self, roles: list[Role], leaving: list[Worker], change: Change | None, title: str) -> None:
        number = self._journal.desired.restart_number
        is_proven = any(worker.record.restart_number == number for worker in self.staying)
        if isinstance(change, Resize) and not is_proven:  # a resize must not fail for a restart's bad options
            number = self._journal.reached.restart_number
        leaving = leaving + [worker for worker in self._workers.all if worker.record.is_draining]
        try:
            workers = self.plan(roles, leaving, number)
        except BatonError as error:
            self._note_failure(change, title, error)
            return
        self._arrival = _Arrival(workers, in_the_way=[], change=change, title=title)
        if self._need_room(workers, leaving):
            self._arrival.in_the_way = leaving
            self._arrival.trial = asyncio.create_task(self._try_code(workers))
            self._arrival.trial.add_done_callback(lambda _: self._wake())

    def _need_room(self, new: Sequence[Worker], leaving: Sequence[Worker]) -> bool:
        """Tell whether the `new` workers can start only once the `leaving` ones have gone."""
        for node in self._workers.starter.nodes_without([]):
            arriving = [worker.record for worker in new for _ in range(worker.record.num_stages_on(node))]
            going = [worker.record for worker in leaving if worker.record.num_stages_on(node)]
            gpus = sum(record.demand.gpus for record in arriving)
            lacks_gpus = gpus > node.free_gpus or 0 < gpus < 1  # a shared GPU's memory is all taken
            lacks_places = len(node.roles) + len(arriving) > MAX_WORKERS_PER_NODE
            taken_ports = {record.port for record in going if record.port and record.node.id == node.id}
            lacks_port = any(record.port in taken_ports for record in arriving if record.node.id == node.id)
            if going and (lacks_gpus or lacks_places or lacks_port):
                return True
        return False

    async def _try_code(self, workers: Sequence[Worker]) -> int:
        """Return the arithmetic's version in the code on the workers' nodes, or raise if that cannot be imported.

        This takes no GPU.
        """
        deployment = self._deployments.of_restart(workers[0].record.restart_number)
        for node_id in {stage.node.id for worker in workers for stage in worker.record.stages}:
            actor = self._runtime.spawn(TrialHost, deployment, node_id=node_id, max_concurrency=2)
            trial = Process[TrialHost](actor, deployment.config.router.worker_timeout, on_loss=self._wake)
            try:
                version = await trial.call(TrialHost.import_backend)
            finally:
                trial.end("its trial is over")
        return version

    def _computes_unlike(self, old: Worker, arrival: _Arrival) -> bool:
        """Tell whether the new workers could not go on with the replies of `old`.

        With Baton's own engine, a restart can change only two of `REPLY_FIELDS`: the version, and the number of slices,
        by way of a degree that is not exact. A new release of TensorRT-LLM changes `backend` too, which the trial does
        not find out.
        """
        engine = old.record.engine
        loaded = old.record.loaded
        if engine is None or loaded is None or arrival.trial is None:
            return False
        new = self._config_of(arrival.workers[0].record.restart_number).engine_of(old.role)
        model = self._deployments.first.model.architecture
        slices = {num_slices(model, each.tensor_parallel_size) for each in (new, engine)}
        return len(slices) > 1 or arrival.trial.result() != loaded.arithmetic_version

    def _advance_arrival(self, arrival: _Arrival, target: Target) -> None:
        if arrival.trial and not arrival.trial.done():
            return
        faults = [arrival.trial.exception() if arrival.trial else None, *(each.fault for each in arrival.workers)]
        if fault := next(filter(None, faults), None):
            self.abandon_arrival()
            self._note_failure(arrival.change, arrival.title, fault)
        elif in_the_way := [worker for worker in arrival.in_the_way if worker in self._workers.all]:
            for worker in in_the_way:
                worker.record.has_unlike_successor = self._computes_unlike(worker, arrival)
            self._drain(in_the_way)
        elif not arrival.have_started:
            arrival.have_started = True
            self._workers.add(arrival.workers)
        elif all(worker.has_caught_up(target) for worker in arrival.workers):
            for worker in arrival.workers:
                worker.is_arriving = False
                worker.record.is_up = True
            self._arrival = None
            self._joined_at = _now()
            self._num_failures = 0

    def _note_failure(self, change: Change | None, title: str, error: BaseException) -> None:
        if isinstance(change, RollingRestart):
            self._journal.fail(change, StartupError(f"{title} did not start: {error}"))
        elif change:
            self._journal.fail(change, error)
        else:
            self._num_failures += 1
            pause_s = backoff_s(self._num_failures)
            self._retry_at = _now() + pause_s
            logger.error("%s did not start, and is tried again in %d s: %s", title, pause_s, error)

    def _config_of(self, restart_number: int) -> ClusterConfig:
        return self._deployments.of_restart(restart_number).config


def describe_counts(counts: Mapping[Role, int]) -> str:
    return " and ".join(f"{counts[role]} {role}" for role in ROLES) + " workers"


def _claim_to_stay(worker: Worker) -> tuple[bool, int, int]:
    """Rank a role's workers, of which the lowest leaves first: one that is down, then outdated, then the last by id."""
    return worker.record.is_up, worker.record.restart_number, -int(worker.id.rpartition("-")[2])


def _now() -> float:
    return asyncio.get_running_loop().time()
