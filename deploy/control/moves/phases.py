"""Updates of the weights, sleep and the stop. These change what requests may do, so the cluster goes through phases.

    SERVING -> PAUSING -> SWITCHING -> SERVING                  an update, once every worker has staged its weights
    SERVING -> FALLING_ASLEEP -> ASLEEP -> WAKING -> SERVING    sleep and wake
    any phase -> DRAINING -> STOPPED                            the stop

Only PAUSING, FALLING_ASLEEP and DRAINING wait for requests. Sleep may interrupt PAUSING, and a wake FALLING_ASLEEP.
An update that a worker refuses stays in SWITCHING until every worker has the old weights back.
"""

import asyncio
import logging
from itertools import count

from baton.deploy.control.changes import Change, Resize, RollingRestart, Sleep, Stop, UpdateWeights, Wake
from baton.deploy.control.journal import Phase
from baton.deploy.control.moves import Cluster
from baton.deploy.control.moves.resizing import Resizer
from baton.deploy.control.processes.state import Target
from baton.deploy.staging import WeightSet, overlaid, remove_folder
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.transport.members import MEMORY_TAGS, ClusterState, UpdateMode

logger = logging.getLogger(__name__)

_STATE_IN_PHASE: dict[Phase, ClusterState] = {
    Phase.SERVING: "serving",
    Phase.PAUSING: "paused",
    Phase.SWITCHING: "paused",
    Phase.FALLING_ASLEEP: "asleep",
    Phase.ASLEEP: "asleep",
    Phase.WAKING: "asleep",
    Phase.DRAINING: "draining",
    Phase.STOPPED: "draining",
}


class Phases:
    """Owns the journal's `phase`, and tells which weights the workers and which state the routers should have in it."""

    def __init__(self, cluster: Cluster, resizer: Resizer) -> None:
        self._journal = cluster.journal
        self._deployments = cluster.deployments
        self._runtime = cluster.runtime
        self._store = cluster.store
        self._workers = cluster.workers
        self._routers = cluster.routers
        self._wake = cluster.wake
        self._resizer = resizer
        self._preparing: asyncio.Task[None] | None = None  # an update
        self._shutting_down: asyncio.Task[None] | None = None
        self._generation_last_up_at = asyncio.get_running_loop().time()

    @property
    def state(self) -> ClusterState:
        return _STATE_IN_PHASE[self._journal.phase]

    @property
    def weights_to_load(self) -> WeightSet | None:
        journal = self._journal
        if journal.phase is Phase.SWITCHING:
            return journal.desired.weights
        if journal.phase is Phase.ASLEEP or (journal.reached.is_asleep and journal.phase is not Phase.WAKING):
            return None
        return journal.reached.weights

    @property
    def loading_change(self) -> Change | None:
        """Return the change for which the workers load their weights now, if any."""
        if self._journal.phase is Phase.SWITCHING:
            return self._prepared_update
        if self._journal.phase is Phase.WAKING and not self._journal.desired.is_asleep:
            return self._journal.under_way(Wake)
        return None

    @property
    def weights_to_stage(self) -> WeightSet | None:
        """A worker that comes up during the pause stages nothing, since staging may be what killed its last process."""
        update = self._prepared_update
        if update and self._journal.phase in (Phase.SERVING, Phase.ASLEEP):
            return update.weights
        return None

    @property
    def _prepared_update(self) -> UpdateWeights | None:
        update = self._journal.under_way(UpdateWeights)
        return update if update and update.weights else None

    @property
    def mode(self) -> UpdateMode:
        """Tell the routers what to do with running requests. An abort counts even while its change waits in a queue."""
        if self._journal.phase not in (Phase.PAUSING, Phase.FALLING_ASLEEP):
            return "wait"
        if any(change.aborts_requests for change in self._journal.changes):
            return "abort"
        update = self._journal.under_way(UpdateWeights)
        if self._journal.phase is Phase.PAUSING and update and update.mode == "keep":
            # Replies that could be kept go on until those that cannot have finished, on every router.
            view = self._routers.view
            report = self._routers.report
            if view.mode == "keep" or (view.state == "paused" and report and report.num_unkeepable == 0):
                return "keep"
        return "wait"

    def advance(self, target: Target) -> None:
        """Make at most one transition, because each depends on how the routers and workers answer the one before."""
        journal = self._journal
        if (unprepared := journal.under_way(UpdateWeights)) and not unprepared.weights and self._preparing is None:
            self._preparing = asyncio.create_task(self._prepare(unprepared))
        if (wake := journal.under_way(Wake)) and not journal.reached.is_asleep:
            journal.finish(wake)
        update = self._prepared_update
        is_staged = update is not None and all(each.contents.staged == update.weights for each in self._workers.up)
        match journal.phase:
            case Phase.STOPPED:
                if (stop := journal.under_way(Stop)) and self._shutting_down is None:
                    self._shutting_down = asyncio.create_task(self._shut_down(stop))
            case Phase.DRAINING:
                if self._routers.have_no_requests("draining"):
                    self._enter(Phase.STOPPED)
            case _ if journal.desired.is_stopped:
                self._begin_draining()
            case Phase.SERVING | Phase.PAUSING if journal.desired.is_asleep:
                self._enter(Phase.FALLING_ASLEEP)
            case Phase.SERVING:
                if is_staged:
                    self._enter(Phase.PAUSING)
            case Phase.PAUSING:
                if update is None:
                    self._enter(Phase.SERVING)
                elif self._routers.have_no_requests("paused"):
                    self._enter(Phase.SWITCHING)
            case Phase.SWITCHING:
                if update is None:
                    if all(worker.has_caught_up(target) for worker in self._workers.up):
                        self._enter(Phase.SERVING)
                elif self._have_loaded(update, target):
                    self._finish_update(update)
                    self._enter(Phase.SERVING)
            case Phase.FALLING_ASLEEP:
                self._advance_falling_asleep()
            case Phase.ASLEEP:
                self._advance_asleep(update if is_staged else None)
            case Phase.WAKING:
                if wake is None or journal.desired.is_asleep:
                    self._enter(Phase.ASLEEP)
                elif self._have_loaded(wake, target):
                    journal.finish(wake)
                    logger.info("the cluster is awake")
                    self._enter(Phase.SERVING)

    def _enter(self, phase: Phase) -> None:
        self._journal.phase = phase
        self._generation_last_up_at = asyncio.get_running_loop().time()
        for worker in self._workers.all:
            worker.failed_weights = None

    async def _prepare(self, update: UpdateWeights) -> None:
        """Work out the whole set of weights that an update leads to, and send its tensors to the other nodes."""
        old = self._journal.reached.weights
        used = self._journal.used_versions
        version = update.version or next(name for name in map(str, count(len(used))) if name not in used)
        logger.info("updating the weights from version %r to %r", old.version, version)
        try:
            if await self._store.refill(update.keys, self._workers.peers):
                lost = "the tensors were lost with the controller's node"
                raise UnavailableError(f"{lost}, so {UnavailableError.NOT_ACCEPTED}")
            weights = WeightSet(version, (update.key,), has_first_files=False)
            model = self._deployments.first.model.architecture
            if update.is_partial or model.tower:  # any update may leave the tower as it is
                await self._store.refill(old.keys, self._workers.peers)
                weights = await asyncio.to_thread(overlaid, old, version, update.key, self._store.folder, model)
            await self._store.broadcast(update.key, self._workers.peers, self._runtime.this_node()[1])
            update.weights = weights
        except Exception as error:
            self._journal.fail(update, error)
        finally:
            self._preparing = None
            self._wake()

    def _have_loaded(self, change: Change, target: Target) -> bool:
        """Tell whether every worker that is up has the weights of an update or a wake. Fail `change` if none can.

        A worker that dies meanwhile gets the weights with its next process. But if every generation worker dies, the
        weights may be why, so the change waits for one new process to do better.
        """
        generation = [worker for worker in self._workers.all if worker.role == "generation"]
        now = asyncio.get_running_loop().time()
        timeout_s = self._deployments.of_restart(self._journal.reached.restart_number).config.router.restart_timeout
        if any(worker.record.is_up for worker in generation):
            self._generation_last_up_at = now
        elif generation and all(worker.failed_weights == target.weights for worker in generation):
            why = generation[0].why_it_failed
            self._journal.fail(change, BatonError(f"every generation worker died while it loaded the weights: {why}"))
        elif now > self._generation_last_up_at + timeout_s:
            self._journal.fail(change, BatonError(f"no generation worker came up with the weights in {timeout_s:g} s"))
        one_has_loaded = any(worker.has_caught_up(target) for worker in generation)
        all_have_loaded = all(worker.has_caught_up(target) for worker in self._workers.up)
        return one_has_loaded and all_have_loaded and change in self._journal.changes

    def _finish_update(self, update: UpdateWeights) -> None:
        journal = self._journal
        journal.finish(update)
        weights = journal.reached.weights
        journal.used_versions.add(weights.version)
        fingerprints = journal.first_fingerprints
        journal.first_fingerprints = {kind: each for kind, each in fingerprints.items() if kind[0] == weights.id}
        logger.info("the weights are now version %r", weights.version)

    def _advance_falling_asleep(self) -> None:
        """Wait for the requests, and for the new workers of a resize or a restart, which cannot start in sleep."""
        journal = self._journal
        sleep = journal.under_way(Sleep)
        is_woken = any(isinstance(each, Wake) and each.tags == set(MEMORY_TAGS) for each in journal.changes)
        is_changing_workers = journal.under_way(Resize) or (
            journal.under_way(RollingRestart) and (self._resizer.outdated or not self._resizer.has_desired_counts)
        )
        if sleep is None:
            self._enter(Phase.SERVING)
        elif self._routers.have_no_requests("asleep") and not is_changing_workers:
            self._enter(Phase.ASLEEP)
        elif is_woken and not sleep.abort:  # a wake must not hang behind a sleep that waits for a long stream
            journal.fail(sleep, InvalidRequestError("the cluster was woken before it had fallen asleep"))

    def _advance_asleep(self, staged_update: UpdateWeights | None) -> None:
        journal = self._journal
        change = journal.under_way(Sleep) or journal.under_way(Wake)
        if not journal.desired.is_asleep:
            self._enter(Phase.WAKING)
        elif staged_update:
            self._finish_update(staged_update)  # the workers load it when they wake
        elif change and all(worker.contents.weights is None for worker in self._workers.all):
            if not journal.reached.is_asleep:
                logger.info("the cluster is asleep")
            journal.finish(change)  # a sleep, or a wake that has named only some of the tags

    def _begin_draining(self) -> None:
        logger.info("the cluster is draining, and then stops")
        for change in list(self._journal.changes):
            if not isinstance(change, Stop):
                self._journal.fail(change, UnavailableError("the cluster is shutting down"))
        self._resizer.abandon_arrival()
        if self._journal.num_workers_awaiting_nodes:
            self._runtime.ask_for_nodes([])
        self._enter(Phase.DRAINING)

    async def _shut_down(self, stop: Stop) -> None:
        await self._routers.shut_down()
        await self._workers.shut_down()
        await remove_folder(self._deployments.first.state)
        self._journal.finish(stop)
        self._wake()
