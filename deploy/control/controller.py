"""The controller: the one actor that owns a cluster's workers and routers, its weights and its adapters.

It carries no request. An admin call is checked here and becomes a `Change` (`changes.py`) in the journal
(`journal.py`), which alters the desired state. The call then waits for the change's outcome. One loop (`loop.py`) moves
the cluster towards the desired state, and tells the routers of every move with a whole `View`.

**If the controller dies,** serving goes on, because the workers and routers are processes of their own. Ray starts a
new controller (`deploy/ray/succession.py`), which reads the journal, ends any process that is not in it, and runs the
same loop. There is no other code for recovery. The journal lies in Ray's head, which can keep it in Redis. Without
Redis, the loss of the head ends the cluster.

**If it dies in a resize,** the journal still has the `Resize`, so the desired numbers of workers are the same. Workers
that were still starting are not in the journal, so they are ended, and the loop starts them anew. Workers that were
draining go on draining. The caller's router (`router/admin.py`) repeats the call with the same change id, and the new
controller answers it with the outcome.

A restart, an update, an adapter, sleep and the stop all go on in the same way. A change that had not reached the
journal has had no effect. It is repeated, or else its caller hears that nothing was changed.
"""

import asyncio
import logging
import math
import os
import socket
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from baton.concurrency import BackgroundTasks
from baton.config import ROLES, Role
from baton.config.changes import with_options
from baton.deploy.control import changes
from baton.deploy.control.adapter_reader import AdapterReader
from baton.deploy.control.autoscaling import Autoscaling
from baton.deploy.control.journal import Deployments, FixedAddress, Outcome, read_journal
from baton.deploy.control.loop import ControlLoop
from baton.deploy.control.moves.resizing import describe_counts
from baton.deploy.control.processes.routers import REACH_TIMEOUT_S
from baton.deploy.control.processes.runtime import Runtime
from baton.deploy.control.processes.supervision import answers_of_the_living
from baton.deploy.control.service import ControlService, serve_control
from baton.deploy.deployment import Deployment, Summary, WorkerSummary
from baton.deploy.hosts.host import Activity
from baton.deploy.hosts.worker import WorkerHost
from baton.deploy.preparing import prepare_restart
from baton.deploy.staging import StoredAdapter
from baton.errors import InvalidRequestError, StartupError, UnavailableError
from baton.models.tensors.slices import is_exact
from baton.storage.state import make_private
from baton.transport.members import MAX_VERSION_LENGTH, MEMORY_TAGS, ControllerEndpoint, Restart, UpdateMode

logger = logging.getLogger(__name__)

_MAX_WORKERS = 4096  # far more than any nodes hold; it only keeps a slip from being planned
_FLOAT16_MAX = 65504.0
# A stop that Ray repeats to the next controller has to have the same id. No caller would choose this one by chance.
_STOP_ID = "baton.deploy.control/stop"


class Controller:
    """Checks admin calls, journals them as changes and answers them. `ControlService` and the `baton` command call it.

    Each call that makes a change returns the version of the weights after it. A call whose `change_id` has been seen
    before changes nothing again, and gives the outcome of the first.
    """

    def __init__(self, deployment: Deployment, runtime: Runtime) -> None:
        make_private(deployment.state)
        node_id, ip = runtime.this_node()
        self._server, address = serve_control(ControlService(self, deployment), ip, deployment.trust)
        self._runtime = runtime
        self._journal = read_journal(runtime)
        deployment = replace(deployment, controller_address=address, controller_node=node_id)
        self._deployments = Deployments(deployment, runtime)
        endpoint = ControllerEndpoint(os.getpid(), runtime.epoch, address)
        self._loop = ControlLoop(self._journal, self._deployments, runtime, endpoint)
        self._tasks = BackgroundTasks()
        self._tasks.spawn(self._run())

    async def _run(self) -> None:
        if self._runtime.epoch > 1:
            logger.info("controller %d takes over", self._runtime.epoch)
        await self._server.start()
        autoscaling = Autoscaling(self._journal, self._deployments, self._runtime, self._loop, resize=self._resize)
        await asyncio.gather(self._loop.run(), autoscaling.run())

    @property
    def deployment(self) -> Deployment:
        """Return the deployment with the settings that the cluster is meant to have."""
        return self._deployments.of_restart(self._journal.desired.restart_number)

    async def start(self) -> Summary:
        """Start the cluster's first processes, and return once it serves."""
        config = self.deployment.config
        for name, path in config.adapter_paths.items():
            self.check_adapter(name, may_replace=False)
            adapter = await asyncio.to_thread(self.adapter_reader().from_path, path)
            self._journal.reached = changes.LoadAdapter("", name, adapter, False).apply(self._journal.reached)
        addresses = [await self._resolve(role, url) for role in ROLES for url in config.urls_of(role)]
        self._journal.fixed_addresses = tuple(addresses)
        self._loop.routers.place_first_routers()
        await self._make(changes.Start("", {role: config.count_of(role) for role in ROLES}))
        if (report := self._loop.routers.report) and report.unreached_workers:
            raise StartupError(f"a router gets no answer from the worker at {min(report.unreached_workers)}")
        workers = [
            WorkerSummary(
                member=worker.member(),
                engine=engine,
                processor=loaded.processor,
                num_blocks=loaded.num_blocks,
                stage_processors=worker.stage_processors,
                has_exact_degree=is_exact(self.deployment.model.architecture, engine.tensor_parallel_size),
            )
            for worker in sorted(self._loop.workers.all, key=lambda worker: worker.role)
            if (engine := worker.record.engine) and (loaded := worker.record.loaded)
        ]
        assert self._journal.served_max_model_len is not None
        return Summary(self._loop.routers.endpoints, workers, self._journal.served_max_model_len)

    async def _resolve(self, role: Role, url: str) -> FixedAddress:
        host, _, port = url.rpartition(":")
        try:
            ip = await asyncio.to_thread(socket.gethostbyname, host)
        except (OSError, UnicodeError) as error:
            raise InvalidRequestError(f"cannot find the worker's host {host!r}: {error}") from None
        if ip.startswith("127.") or ip == "0.0.0.0":
            _, ip = self._runtime.this_node()
        return FixedAddress(role, ip, int(port))

    async def stop(self) -> None:
        """Let running requests finish, and then end every other process."""
        await self._make(changes.Stop(_STOP_ID))

    async def stages(self) -> dict[str, Activity]:
        """Tell what each worker's process is doing, for the launcher's progress bars."""
        return {worker.id: worker.process.activity for worker in self._loop.workers.all if worker.process}

    async def status(self) -> dict[str, Any]:
        """Return what /cluster_info gives, with the queues of all routers."""
        return await self._loop.routers.describe()

    async def scale(self, context: int | None, generation: int | None, change_id: str = "") -> str:
        given: dict[Role, int | None] = {"context": context, "generation": generation}
        counts = {role: count for role, count in given.items() if count is not None}
        if not counts:
            raise InvalidRequestError("scaling needs a number of context or generation workers")
        for role, count in counts.items():
            least = 1 if role == "generation" else 0
            if not least <= count <= _MAX_WORKERS:
                raise InvalidRequestError(f"{role} must be from {least} to {_MAX_WORKERS}, not {count}")
        return await self._resize(counts, change_id)

    async def _resize(self, counts: dict[Role, int], change_id: str = "") -> str:
        if not self.has_seen(change_id):
            self._check_awake("scaling")
            logger.info("scaling from %s", describe_counts(self._loop.resizer.counts))
        return await self._make(changes.Resize(change_id, counts))

    async def restart(self, options: dict[str, Any], change_id: str = "") -> int:
        """Begin to replace every process, and return the restart's number. `await_change` gives its outcome."""
        if not self.has_seen(change_id):
            self._check_may_restart()
            old = self.deployment
            try:
                new = await asyncio.to_thread(prepare_restart, old, with_options(old.config, options))
            except (StartupError, OSError) as error:
                raise InvalidRequestError(str(error)) from None
            if not self.has_seen(change_id):  # other calls have run meanwhile
                self._check_may_restart()
                number = self._journal.latest_restart.number + 1
                self._deployments.add(number, new, present_number=self._journal.reached.restart_number)
                self._accept(changes.RollingRestart(change_id, number, self._runtime.epoch))
                self._journal.latest_restart = Restart(number, "running")
                logger.info("restart %d has begun", number)
        outcome = self._journal.outcomes.get(change_id)
        number = self._journal.latest_restart.number
        await self._loop.next_turn()
        if outcome:
            outcome.raise_error()
            return outcome.restart_number
        return number

    def _check_may_restart(self) -> None:
        if self._journal.under_way(changes.RollingRestart):
            raise InvalidRequestError("a restart is under way")
        self._check_awake("a restart")

    def _check_awake(self, action: str) -> None:
        if self._journal.reached.is_asleep or any(isinstance(each, changes.Sleep) for each in self._journal.changes):
            raise InvalidRequestError(f"the cluster is asleep: wake it before {action}")

    def largest_weight(self) -> float:
        """Return the largest value that every worker's dtype holds."""
        engines = [worker.record.engine for worker in self._loop.workers.all]
        return _FLOAT16_MAX if any(engine and engine.compute_dtype == "float16" for engine in engines) else math.inf

    async def check_update(self, version: str | None) -> None:
        """Refuse a bad version, or a backend that takes no updates, before any tensor is received."""
        if version is not None and not (0 < len(version) <= MAX_VERSION_LENGTH and version.isprintable()):
            raise InvalidRequestError(f"version must be 1 to {MAX_VERSION_LENGTH} printable characters")
        engine = self.deployment.config.engine_of("generation")
        processes = [worker.process for worker in self._loop.workers.up if worker.process]
        await answers_of_the_living(process.call(WorkerHost.check_update, engine) for process in processes)

    async def update_weights(
        self, key: str, version: str | None, mode: UpdateMode, is_partial: bool = False, change_id: str = ""
    ) -> str:
        """Switch every worker to the checked tensors in the store's folder `key`, which this call takes over."""
        return await self._make(changes.UpdateWeights(change_id, key, version, mode=mode, is_partial=is_partial))

    def check_adapter(self, name: str, may_replace: bool) -> None:
        """Refuse an adapter's name, before any tensor is received."""
        deployment = self.deployment
        engine = deployment.config.engine
        if not engine.enable_lora:
            raise InvalidRequestError("this cluster takes no adapters: start it with --enable-lora")
        if not (0 < len(name) <= MAX_VERSION_LENGTH and name.isprintable()):
            raise InvalidRequestError(f"an adapter's name must be 1 to {MAX_VERSION_LENGTH} printable characters")
        if name in deployment.intake.names:
            raise InvalidRequestError(f"{name!r} is the model's own name")
        changes.check_name_is_free(self._journal.reached, name, may_replace, engine.max_loras)

    def adapter_reader(self) -> AdapterReader:
        return AdapterReader(self.deployment, self._journal.reached.weights)

    async def load_adapter(self, name: str, adapter: StoredAdapter, may_replace: bool, change_id: str = "") -> str:
        """Put a checked adapter on every worker. This call takes over its folder."""
        return await self._make(changes.LoadAdapter(change_id, name, adapter, may_replace=may_replace))

    async def unload_adapter(self, name: str, change_id: str = "") -> str:
        return await self._make(changes.UnloadAdapter(change_id, name))

    async def sleep(self, abort: bool, change_id: str = "") -> str:
        return await self._make(changes.Sleep(change_id, abort))

    async def wake(self, tags: Collection[str] = (), change_id: str = "") -> str:
        """Wake once every one of vLLM's tags has been named. Its trainers update the weights between two such calls."""
        return await self._make(changes.Wake(change_id, frozenset(tags or MEMORY_TAGS)))

    async def reset_prefix_cache(self) -> str:
        """Empty the workers' caches. This leaves nothing to journal, and does no harm if it is repeated."""
        if self.deployment.config.engine.backend != "native":
            raise InvalidRequestError("the TensorRT-LLM backend cannot reset its prefix cache")
        processes = [worker.process for worker in self._loop.workers.up if worker.process]
        await answers_of_the_living(process.call(WorkerHost.reset_prefix_cache) for process in processes)
        return self._journal.reached.weights.version

    def has_seen(self, change_id: str) -> bool:
        return self._journal.has_seen(change_id)

    def refuse(self, change_id: str, error: Exception) -> None:
        """Make `error` the outcome of a change that has not been accepted."""
        if 0 < len(change_id) <= MAX_VERSION_LENGTH:
            self._journal.refuse(change_id, error)

    async def await_change(self, change_id: str) -> str:
        """Give the outcome of a change that this or an earlier controller accepted, once it has one.

        An unknown id is refused for good. So the answer stays true, even if the lost call is still on its way here.
        """
        if not 0 < len(change_id) <= MAX_VERSION_LENGTH:
            raise InvalidRequestError(f"change_id must be 1 to {MAX_VERSION_LENGTH} characters")
        lost = f"the call was cut off before the controller had accepted it, so {UnavailableError.NOT_ACCEPTED}"
        self.refuse(change_id, UnavailableError(lost))
        await self._loop.until(lambda: change_id in self._journal.outcomes)
        outcome = self._journal.outcomes[change_id]
        await self._await_effects(outcome)
        outcome.raise_error()
        return outcome.weights_version

    def _accept(self, change: changes.Change) -> None:
        """Add a change to the journal, unless its id has been seen. The loop's next turn saves it."""
        self._loop.store.take_over(change.keys)  # the next turn removes them if the change is not in the journal
        self._loop.wake()
        change.id = change.id or uuid.uuid4().hex
        if len(change.id) > MAX_VERSION_LENGTH:
            raise InvalidRequestError(f"change_id must be at most {MAX_VERSION_LENGTH} characters")
        if self.has_seen(change.id):
            return
        if self._journal.desired.is_stopped:
            error = UnavailableError("the cluster is shutting down")
            self.refuse(change.id, error)
            raise error
        self._journal.changes.append(change)

    async def _make(self, change: changes.Change) -> str:
        self._accept(change)
        return await self.await_change(change.id)

    async def _await_effects(self, outcome: Outcome) -> None:
        """Wait until the outcome is saved and every router acts on it, for the sake of the caller's next request."""
        routers = self._loop.routers
        await self._loop.next_turn()
        await self._loop.until(lambda: routers.report is not None)
        if outcome.error_type is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(REACH_TIMEOUT_S):
                    await self._loop.until(lambda: (report := routers.report) and not report.unreached_workers)
        await self._loop.store.await_removals()
