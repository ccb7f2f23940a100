"""The controller's task that acts on the autoscaler's decisions. Each becomes a resize, like an operator's."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from baton.config import ROLES, ClusterConfig, Role
from baton.deploy.control.autoscaler import INTERVAL_S, Autoscaler, Decision
from baton.deploy.control.journal import Deployments, Journal, Phase
from baton.deploy.control.loop import ControlLoop
from baton.deploy.control.moves.resizing import describe_counts
from baton.deploy.control.processes.runtime import Runtime

logger = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 300  # after failures, each of which doubles the pause


class Autoscaling:
    """Resizes the cluster as far as its nodes allow, and asks the runtime for nodes for the workers that do not fit."""

    def __init__(
        self,
        journal: Journal,
        deployments: Deployments,
        runtime: Runtime,
        loop: ControlLoop,
        *,
        resize: Callable[[dict[Role, int]], Awaitable[object]],
    ) -> None:
        self._journal = journal
        self._deployments = deployments
        self._runtime = runtime
        self._loop = loop
        self._resize = resize
        self._autoscaler = Autoscaler()

    @property
    def _config(self) -> ClusterConfig:
        return self._deployments.of_restart(self._journal.reached.restart_number).config

    @property
    def _is_at_rest(self) -> bool:
        """The load says little about the right size while another change is under way."""
        has_started = self._journal.reached.counts["generation"] > 0
        return has_started and not self._journal.changes and self._loop.resizer.has_desired_counts

    async def run(self) -> None:
        pause_s = INTERVAL_S
        while not self._journal.desired.is_stopped:
            await asyncio.sleep(pause_s)
            try:
                decision = await self._decide() if self._is_at_rest else None
                if self._is_at_rest:  # an admin call may have come while the routers answered
                    await self._follow(decision)
                pause_s = INTERVAL_S
            except Exception as error:  # the runtime's own too
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
                logger.error("autoscaling failed, and is tried again in %g s: %s", pause_s, error)

    async def _decide(self) -> Decision | None:
        config = self._config
        if not config.autoscaling.is_on or self._journal.phase is not Phase.SERVING:
            return None
        status = await self._loop.routers.describe()
        now = asyncio.get_running_loop().time()
        return self._autoscaler.decide(now, status, config.autoscaling, config.roles_are_alike)

    async def _follow(self, decision: Decision | None) -> None:
        present = self._journal.reached.counts
        counts = dict(decision.counts if decision else present)
        added = [role for role in ROLES for _ in range(counts[role] - present[role])]
        if any(counts[role] < present[role] for role in ROLES):
            added = []  # the decision switches roles or removes workers, and so needs no room
        awaiting_nodes = added[self._loop.resizer.count_fitting(added) :]
        for role in awaiting_nodes:
            counts[role] -= 1
        has_new_demand = len(awaiting_nodes) != self._journal.num_workers_awaiting_nodes
        if has_new_demand:
            self._ask_for_nodes(added if awaiting_nodes else [])
            self._journal.num_workers_awaiting_nodes = len(awaiting_nodes)
        if decision and (counts != present or has_new_demand):
            note = f"; {len(awaiting_nodes)} wait for Ray to add nodes" if awaiting_nodes else ""
            logger.info("autoscaling to %s: %s%s", describe_counts(decision.counts), decision.reason, note)
        if counts != present:
            await self._resize(counts)

    def _ask_for_nodes(self, added: list[Role]) -> None:
        """Ask for the GPUs of the present workers and the `added` ones. Without any added, withdraw the demand."""
        workers = self._loop.workers.all
        if not added or not any(worker.record.demand.gpus for worker in workers):
            self._runtime.ask_for_nodes([])
            return
        engines = [self._config.engine_of(role) for role in [*(worker.role for worker in workers), *added]]
        on_gpus = [engine for engine in engines if engine.device != "cpu"]
        stages = [engine.tensor_parallel_size for engine in on_gpus for _ in range(engine.pipeline_parallel_size)]
        self._runtime.ask_for_nodes(stages)
