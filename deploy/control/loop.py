"""The control loop, which moves the cluster towards its desired state.

A *turn* is one plain function call, and waits for nothing. It compares the desired state with what the workers and
routers last reported, ends the changes that have succeeded or cannot, and begins the next steps as tasks. Then it saves
the journal, and only after that do those tasks run and the routers get the new view. A turn follows whenever a step
ends, a router reports, a process is lost or an admin call arrives.

While Ray's head is away, the journal cannot be saved, and so the loop takes no turns. If the head is lost within a
turn, that turn tells nobody what it did, and its tasks wait at their first call to a process.

So a long stream holds up only the changes that need it to end. The decisions of a turn are in `moves/`.
The head of `controller.py` tells how a new controller goes on from the journal.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from baton.deploy.control.changes import UpdateWeights
from baton.deploy.control.journal import Deployments, Journal, Phase
from baton.deploy.control.moves import Cluster
from baton.deploy.control.moves.adapters import Adapters
from baton.deploy.control.moves.phases import Phases
from baton.deploy.control.moves.resizing import Resizer
from baton.deploy.control.moves.restarting import Restarter
from baton.deploy.control.processes import encoding
from baton.deploy.control.processes.routers import RouterSet
from baton.deploy.control.processes.runtime import Runtime
from baton.deploy.control.processes.state import Target
from baton.deploy.control.processes.workers import WorkerSet
from baton.deploy.control.store import Store
from baton.transport.members import ControllerEndpoint, View

logger = logging.getLogger(__name__)

_TICK_S = 1  # the longest time between two turns, which is how the loop notices that a timeout has passed


class ControlLoop:
    """Owns the workers, the routers and the store. `Controller` adds changes to the journal, and waits for turns."""

    def __init__(
        self, journal: Journal, deployments: Deployments, runtime: Runtime, endpoint: ControllerEndpoint
    ) -> None:
        self._journal = journal
        self._runtime = runtime
        self._endpoint = endpoint
        self._has_news = asyncio.Event()
        self._turn_ended = asyncio.Event()
        self._saved = b""
        # A lost controller may have left processes that were still starting. They are ended here, and started anew.
        runtime.end_all_but(*journal.processes_in_service())
        self.store = Store(deployments.first)
        self.workers = WorkerSet(journal, deployments, runtime, self.store, self.wake)
        self.routers = RouterSet(journal, deployments, runtime, self.wake)
        cluster = Cluster(
            journal=journal,
            deployments=deployments,
            runtime=runtime,
            store=self.store,
            workers=self.workers,
            routers=self.routers,
            wake=self.wake,
        )
        self.resizer = Resizer(cluster)
        self._restarter = Restarter(cluster, self.resizer)
        self._phases = Phases(cluster, self.resizer)
        self._adapters = Adapters(cluster)

    def wake(self) -> None:
        """Have the loop take a turn soon."""
        self._has_news.set()

    async def next_turn(self) -> None:
        """Wait until all that the journal holds now has been saved, and is on its way to the routers."""
        self.wake()
        await self._turn_ended.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._turn_ended.wait()

    async def run(self) -> None:
        while True:
            self._has_news.clear()
            try:
                await self._runtime.until_ready()
                self._take_turn()
            except Exception:
                logger.exception("a turn of the control loop failed")
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S):
                    await self._has_news.wait()

    def _take_turn(self) -> None:
        if self._journal.phase is Phase.STOPPED:  # no process that ends now is started again
            self._phases.advance(self._target())
        else:
            self._make_moves()
        self._save_journal()
        if not self._runtime.has_written():
            return
        if self._restarter.is_controller_due:
            self._runtime.renew_controller()
        self.routers.publish(self._view())
        keys_of_steps = (worker.keys_of_step for worker in self.workers.all if worker.step)
        self.store.keep_only(self._needed_keys().union(*keys_of_steps))
        self._turn_ended.set()
        self._turn_ended = asyncio.Event()

    def _make_moves(self) -> None:
        self.workers.note_faults()
        self.routers.note_faults()
        self._phases.advance(self._target())
        self._adapters.advance(self._target())
        if not self._journal.desired.is_stopped:
            self.resizer.advance(self._target())
            self._restarter.advance()
        self.workers.advance(self._target(), is_unused=self.routers.are_done_with_worker)
        self.routers.advance()

    def _save_journal(self) -> None:
        self._journal.workers = [worker.record for worker in self.workers.all if not worker.is_arriving]
        self._journal.routers = [router.record for router in self.routers.all]
        encoded = encoding.encode(self._journal)
        if encoded != self._saved:
            self._runtime.write("journal", encoded)
            self._saved = encoded
            self.wake()  # one move often makes the next possible

    def _target(self) -> Target:
        """Work out what every worker should have now. Any move may change that."""
        return Target(
            weights=self._phases.weights_to_load,
            weights_change=self._phases.loading_change,
            staged=self._phases.weights_to_stage,
            staging_change=self._journal.under_way(UpdateWeights),
            adapters=self._adapters.to_hold,
            adapters_change=self._adapters.load_with_a_slot,
            keys=self._needed_keys(),
        )

    def _needed_keys(self) -> frozenset[str]:
        keys = {*self._journal.reached.weights.keys, *(adapter.key for adapter in self._adapters.to_hold)}
        return frozenset(keys.union(*(change.keys for change in self._journal.changes)))

    def _view(self) -> View:
        """Build the routers' view. It names weights and adapters only once every worker has them."""
        reached = self._journal.reached
        adapters = reached.adapters
        return View(
            members=tuple(worker.member() for worker in sorted(self.workers.all, key=lambda worker: worker.role)),
            routers=self.routers.endpoints,
            weights_version=reached.weights.version,
            weights_id=reached.weights.id,
            state=self._phases.state,
            mode=self._phases.mode,
            num_living_routers=len(self.routers.up),
            controller=self._endpoint,
            restart=self._restarter.status,
            adapters={name: adapter.digest for name, adapter in adapters.items()},
            adapter_templates={name: each.chat_template for name, each in adapters.items() if each.chat_template},
            adapter_tower_tensors={name: each.tower_tensor for name, each in adapters.items() if each.tower_tensor},
        )
