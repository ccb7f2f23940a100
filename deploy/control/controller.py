"""The controller: the actor that owns a cluster's members and the version of its weights.

It carries no request. It tells the routers of each change as a whole `View`, and makes one change at a time.
Before the routers hear of anything, it is in the journal. So if this process is lost, serving goes on, and the next
controller adopts the others. It finishes a resize, a restart, sleep or a stop that was under way, and undoes an update.
"""

import asyncio
import logging
import math
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from baton.concurrency import BackgroundTasks
from baton.config import ROLES, ClusterConfig, Role
from baton.config.changes import with_options
from baton.deploy.control.adapter_reader import AdapterReader
from baton.deploy.control.adapters import AdapterSet
from baton.deploy.control.autoscaler import INTERVAL_S, Autoscaler, Decision
from baton.deploy.control.routers import RouterSet
from baton.deploy.control.runtime import Runtime
from baton.deploy.control.service import ControlService, serve_control
from baton.deploy.control.supervision import all_or_first_error
from baton.deploy.control.workers import WorkerSet, WorkerSlot
from baton.deploy.deployment import Deployment, Summary, WorkerSummary
from baton.deploy.hosts.host import Stage
from baton.deploy.preparing import prepare_restart
from baton.deploy.staging import StoredAdapter, WeightSet, overlaid, remove_folder
from baton.errors import BatonError, InvalidRequestError, StartupError, UnavailableError
from baton.storage.state import make_private
from baton.transport.members import (
    FIRST_VERSION,
    MAX_VERSION_LENGTH,
    MEMORY_TAGS,
    ClusterState,
    ControllerEndpoint,
    Restart,
    UpdateMode,
    View,
)

logger = logging.getLogger(__name__)

JOURNAL_VERSION = 2
_MAX_WORKERS = 4096
_LONGEST_SCALING_PAUSE_S = 300
_FLOAT16_MAX = 65504.0


class Controller:
    """Owns the workers, the routers, the cluster's state and its staged weights. A change holds `_changing`."""

    def __init__(self, deployment: Deployment, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = deployment.store
        make_private(deployment.state)
        service = ControlService(self, deployment)
        node_id, ip = runtime.this_node()
        self._server, address = serve_control(service, ip, deployment.trust)
        deployment = replace(deployment, controller_address=address, controller_node=node_id)
        self._endpoint = ControllerEndpoint(os.getpid(), runtime.epoch, address)
        self._workers = WorkerSet(deployment, runtime, self._publish)
        self._routers = RouterSet(deployment, runtime, self._view, self._publish)
        self._adapters = AdapterSet(self._workers, lambda method: self._routers.call_all(method, self._view()))
        self._weights = WeightSet()
        self._versions = {FIRST_VERSION}
        self._state: ClusterState = "serving"
        self._woken_tags: set[str] = set()  # while it sleeps
        self._closing = False
        self._serials = count(1)
        self._changing = asyncio.Lock()
        self._tasks = BackgroundTasks()
        self._has_started = False
        self._targets: dict[Role, int | None] = {}  # of the resize that is under way
        self._restart = Restart()
        self._num_pending = 0  # workers for which the runtime has been asked for nodes

    @property
    def _config(self) -> ClusterConfig:
        return self._workers.deployment.config

    async def start(self) -> Summary:
        await self._server.start()
        config = self._config
        order = ROLES[::-1]  # the first workers get the cores left over
        roles = [role for role in order for _ in range(config.count_of(role))]
        urls = [url for role in order for url in config.urls_of(role) or [None] * config.count_of(role)]
        async with self._changing:
            for name, path in config.adapter_paths.items():
                adapter = await asyncio.to_thread(self.adapter_reader().from_path, path)
                await self._adapters.load(name, adapter, replaces=False)
            slots = await self._workers.plan(roles, urls=urls)
            await all_or_first_error([self._workers.add(slots), self._routers.prepare()])
            longest = min(slot.loaded.max_model_len for slot in slots if slot.loaded)
            await self._routers.start(longest)
            self._has_started = True
            self._publish()
        self._tasks.spawn(self._autoscale())
        workers = [
            WorkerSummary(slot.member(), slot.engine, slot.loaded.processor, slot.loaded.num_blocks)
            for slot in sorted(slots, key=lambda slot: slot.role)
            if slot.engine and slot.loaded
        ]
        return Summary(self._routers.endpoints, workers, longest)

    def take_over(self) -> None:
        """From an earlier controller, if one got as far as serving."""
        if (journal := self._runtime.read("journal")) is None:
            return
        if journal["version"] > JOURNAL_VERSION:
            raise StartupError(f"the cluster's journal has version {journal['version']}, which needs a later Baton")
        logger.warning("controller %d takes over", self._runtime.epoch)
        self._deploy(replace(self._workers.deployment, **self._runtime.read("settings") or {}))
        self._weights = journal["weights"]
        self._versions = journal["versions"]
        self._adapters.restore(journal["adapters"])
        self._state = journal["state"]
        self._woken_tags = journal["woken_tags"]
        self._closing = journal["closing"]
        self._targets = journal["targets"]
        self._restart = journal["restart"]
        self._num_pending = journal["num_pending"]
        self._workers.wanted = None if self._state == "asleep" else self._weights
        slots = journal["workers"]["slots"] + journal["routers"]["slots"] + journal["routers"]["leaving"]
        self._runtime.sweep([slot["actor"] for slot in slots], [slot.get("reservation") for slot in slots])
        self._workers.restore(journal["workers"])
        self._routers.restore(journal["routers"])
        self._has_started = True
        self._tasks.spawn(self._resume())

    async def _resume(self) -> None:
        async with self._changing:
            keys = {*self._weights.keys, *(each.key for each in self._workers.adapters)}
            left_over = [folder for folder in self._store.glob("*") if folder.name not in keys]
            await self._server.start()
            self._publish()
            try:
                await self._workers.adopt()
                await self._workers.refill_store(self._weights)
                if self._state == "asleep":
                    await self._enter("asleep")
                await self._workers.sync()
            except Exception as error:  # the runtime's own too
                logger.error("a worker could not be brought to the cluster's weights: %s", error)
                self._workers.restart_strays()
            await self._enter("asleep" if self._state == "asleep" else "serving")
            await self._workers.tidy(self._weights)
            for folder in left_over:
                await remove_folder(folder)
            self._tasks.spawn(self._adapters.retire())
            await self._drain([slot for slot in self._workers.slots if slot.draining])
            await self._finish_resize(self._targets)
        if self._closing:
            await self.stop()
        elif self._restart.state == "running":
            await self._roll(renews_controller=False)
        await self._autoscale()

    async def _finish_resize(self, targets: dict[Role, int | None]) -> None:
        try:
            await self._resize(targets)
        except Exception as error:  # it has been logged
            if self._restart.state == "running":  # its options may be why, and a worker may have left for them
                self._give_up_restart(error)
                await self._finish_resize(targets)

    async def stages(self) -> dict[str, Stage]:
        return {slot.id: slot.process.stage for slot in self._workers.slots if slot.process}

    async def status(self) -> dict[str, Any]:
        if not (found := await self._routers.call_all("describe")):
            raise UnavailableError("no router is up yet")
        return dict(found[0], queued=sum(each["queued"] for each in found))

    async def stay(self) -> None:
        """Returns never, so a caller learns when this actor dies."""
        await asyncio.Event().wait()

    async def stop(self) -> None:
        """Let running requests finish, then end every other process."""
        logger.info("the cluster is draining, and then stops")
        self._closing = True
        if self._num_pending:
            self._runtime.ask_for_nodes([])
        await self._routers.call_all("settle", self._view(), "wait")
        await self._routers.stop()
        with suppress(BatonError, TimeoutError):
            await asyncio.wait_for(self._workers.call_all("clean_up"), 5)
        for slot in list(self._workers.slots):
            self._workers.remove(slot)
        await remove_folder(self._store.parent)

    async def scale(self, context: int | None, generation: int | None) -> str:
        """Switch roles where both have the same engine, and replace the other surplus workers by the missing."""
        targets: dict[Role, int | None] = {"context": context, "generation": generation}
        if context is None and generation is None:
            raise InvalidRequestError("scaling needs a number of context or generation workers")
        for role, least in zip(ROLES, (0, 1), strict=True):
            if (target := targets[role]) is not None and not least <= target <= _MAX_WORKERS:
                raise InvalidRequestError(f"{role} must be from {least} to {_MAX_WORKERS}, not {target}")
        async with self._changing:
            if self._state == "asleep":
                raise InvalidRequestError("the cluster is asleep: wake it before scaling")
            await self._resize(targets)
            return self._weights.version

    async def restart(self, options: dict[str, Any]) -> int:
        """Begin to replace every process. Returns the number under which the status tells of it."""
        self._refuse_second_restart()
        async with self._changing:
            self._refuse_second_restart()
            if self._state == "asleep":
                raise InvalidRequestError("the cluster is asleep: wake it before a restart")
            old = self._workers.deployment
            try:
                new = await asyncio.to_thread(prepare_restart, old, with_options(old.config, options))
            except (StartupError, OSError) as error:
                raise InvalidRequestError(str(error)) from None
            self._restart = Restart(self._restart.number + 1, "running")
            self._runtime.write("settings before", _settings_of(old))
            self._deploy(replace(new, restart_number=self._restart.number), is_new=True)
            self._publish()
            self._tasks.spawn(self._roll(renews_controller=True))
            return self._restart.number

    def _refuse_second_restart(self) -> None:
        if self._restart.state == "running":
            raise InvalidRequestError("a restart is under way")

    def largest_weight(self) -> float:
        narrow = any(slot.engine and slot.engine.compute_dtype == "float16" for slot in self._workers.slots)
        return _FLOAT16_MAX if narrow else math.inf

    async def check_update(self, version: str | None) -> None:
        if version is not None and not (0 < len(version) <= MAX_VERSION_LENGTH and version.isprintable()):
            raise InvalidRequestError(f"version must be 1 to {MAX_VERSION_LENGTH} printable characters")
        await self._workers.call_all("check_update", self._config.engine_of("generation"))

    async def update_weights(self, key: str, version: str | None, mode: UpdateMode, is_partial: bool = False) -> str:
        """Take over the weights in the store's folder `key`."""
        async with self._changing:
            numbers = map(str, count(len(self._versions)))
            old = self._weights
            new = WeightSet(version or next(n for n in numbers if n not in self._versions), (key,), False)
            try:
                await self.check_update(new.version)
                logger.info("updating the weights from version %r to %r", old.version, new.version)
                if is_partial:
                    await self._workers.refill_store(old)
                    model = self._workers.deployment.model.architecture
                    new = await asyncio.to_thread(overlaid, old, new.version, key, self._store, model)
                staged = await self._workers.stage(new)
                if self._state != "asleep":
                    await self._enter("paused", mode)
                    await self._load(new, old, staged)
                self._weights = new
                self._versions.add(new.version)
                logger.info("the weights are now version %r", new.version)
            except BatonError as error:
                logger.error("the update failed, and the weights are still version %r: %s", old.version, error)
                raise
            finally:
                await self._enter("asleep" if self._state == "asleep" else "serving")
                await self._workers.tidy(self._weights)
                for unused in {*old.keys, key} - {*self._weights.keys}:
                    await remove_folder(self._store / unused)
            return new.version

    def check_adapter(self, name: str, replaces: bool) -> None:
        self._adapters.check(name, replaces)

    def adapter_reader(self) -> AdapterReader:
        return AdapterReader(self._workers.deployment, self._weights)

    async def load_adapter(self, name: str, adapter: StoredAdapter, replaces: bool) -> str:
        async with self._changing:
            await self._adapters.load(name, adapter, replaces)
            self._tasks.spawn(self._tidy())
            return self._weights.version

    async def unload_adapter(self, name: str) -> str:
        async with self._changing:
            await self._adapters.unload(name)
            return self._weights.version

    async def _tidy(self) -> None:
        async with self._changing:
            await self._workers.tidy(self._weights)

    async def reset_prefix_cache(self) -> str:
        if self._config.engine.backend != "native":
            raise InvalidRequestError("the TensorRT-LLM backend cannot reset its prefix cache")
        await self._workers.call_all("reset_prefix_cache")
        return self._weights.version

    async def sleep(self, abort: bool) -> str:
        async with self._changing:
            self._woken_tags = set()
            await self._enter("asleep", "abort" if abort else "wait")
            self._workers.wanted = None
            await self._workers.sync()
            logger.info("the cluster is asleep")
            return self._weights.version

    async def wake(self, tags: Collection[str] = ()) -> str:
        """A trainer wakes vLLM's weights, updates them, and then wakes its cache. Here an update works in sleep."""
        async with self._changing:
            self._woken_tags.update(tags or MEMORY_TAGS)
            if not self._woken_tags.issuperset(MEMORY_TAGS):
                self._publish()  # which journals the tags
            elif self._state == "asleep":
                await self._load(self._weights, otherwise=None)
                await self._enter("serving")
                logger.info("the cluster is awake")
            return self._weights.version

    async def _resize(self, targets: dict[Role, int | None]) -> None:
        if not targets:
            return
        surplus, missing = self._difference(targets)
        num_switched = min(len(surplus), len(missing)) * self._config.roles_are_alike
        logger.info("scaling from %s", self._describe_size())
        self._targets = targets
        self._publish()
        try:
            await self._replace(surplus[num_switched:], missing[num_switched:])
            for slot, role in zip(surplus[:num_switched], missing, strict=False):
                before = slot.id
                self._workers.relabel(slot, role)  # its open calls go on, since it serves both roles' services
                logger.info("worker %s is now %s", before, slot.id)
        except Exception as error:
            logger.error("scaling failed, and the cluster has %s: %s", self._describe_size(), error)
            raise
        finally:
            self._targets = {}
            self._publish()
        await self._routers.call_all("reach", self._view())
        logger.info("scaled to %s", self._describe_size())

    async def _roll(self, renews_controller: bool) -> None:
        """The controller goes last, once the others have shown that the new code starts."""
        async with self._changing:
            try:
                for slot in sorted(self._workers.slots, key=lambda slot: slot.role, reverse=True):
                    if slot.restart_number != self._restart.number:
                        await self._succeed(slot)
                await self._routers.replace_outdated()
            except Exception as error:  # the runtime's own too
                self._give_up_restart(error)
                return
            if renews_controller:
                self._runtime.renew_controller()
                return
            logger.info("every process has been replaced")
            self._restart = replace(self._restart, state="done")
            self._publish()

    def _give_up_restart(self, error: Exception) -> None:
        logger.error("the restart has stopped, and the cluster has %s: %s", self._describe_size(), error)
        self._deploy(self._settings_before(), is_new=True)
        self._restart = replace(self._restart, state="failed", error=str(error))
        self._publish()

    async def _succeed(self, slot: WorkerSlot) -> None:
        """Its counts are journaled, since a new controller could find both workers, or neither."""
        counts = Counter(each.role for each in self._workers.slots)
        self._targets = {role: counts[role] for role in ROLES}
        url = f"{slot.node.ip}:{slot.port}" if slot.port else None
        try:
            await self._replace([slot], [slot.role], [url], otherwise=self._settings_before())
        except BatonError as error:
            raise StartupError(f"the successor of {slot.id} did not start: {error}") from error
        finally:
            self._targets = {}

    def _settings_before(self) -> Deployment:
        return replace(self._workers.deployment, **self._runtime.read("settings before"))

    def _deploy(self, deployment: Deployment, is_new: bool = False) -> None:
        """For the processes that start from now on."""
        if is_new:
            self._runtime.write("settings", _settings_of(deployment))
        self._workers.deployment = self._routers.deployment = deployment

    async def _autoscale(self) -> None:
        autoscaler = Autoscaler()
        pause_s = INTERVAL_S
        while not self._closing:
            await asyncio.sleep(pause_s)
            if not (self._config.autoscaling.is_on or self._num_pending) or self._changing.locked():
                continue
            try:
                async with self._changing:
                    await self._follow_decision(await self._decide(autoscaler))
                pause_s = INTERVAL_S
            except Exception as error:  # the runtime's own too
                pause_s = min(2 * pause_s, _LONGEST_SCALING_PAUSE_S)
                logger.error("autoscaling failed, and is tried again in %g s: %s", pause_s, error)

    async def _decide(self, autoscaler: Autoscaler) -> Decision | None:
        config = self._config
        if not config.autoscaling.is_on or self._state != "serving":
            return None
        now = asyncio.get_running_loop().time()
        return autoscaler.decide(now, await self.status(), config.autoscaling, config.roles_are_alike)

    async def _follow_decision(self, decision: Decision | None) -> None:
        targets: dict[Role, int | None] = {**decision.counts} if decision else {}
        surplus, missing = self._difference(targets)
        added = [] if surplus else missing  # a decision never both switches and adds
        if self._closing:
            return
        pending = added[await self._workers.count_fitting(added) :] if added or self._num_pending else []
        for role in pending:
            targets[role] = (targets[role] or 0) - 1
        can_change = len(pending) < len(missing) + len(surplus)
        if decision and (can_change or len(pending) != self._num_pending):
            waiting = f"; {len(pending)} wait for Ray to add nodes" * bool(pending)
            logger.info("autoscaling to %s: %s%s", _describe(decision.counts), decision.reason, waiting)
        if len(pending) != self._num_pending:
            self._num_pending = len(pending)
            self._publish()
        if can_change:
            await self._resize(targets)

    async def _load(self, weights: WeightSet, otherwise: WeightSet | None, staged: Sequence[WorkerSlot] = ()) -> None:
        """Every worker gets `weights` or, if one cannot load them, `otherwise`."""
        if self._closing:
            raise UnavailableError("the cluster is shutting down")
        self._workers.wanted = weights
        try:
            await self._workers.sync(staged)
        except Exception:
            self._workers.wanted = otherwise
            with suppress(BatonError):
                await self._workers.sync()
            self._workers.restart_strays()
            raise

    async def _enter(self, state: ClusterState, mode: UpdateMode = "wait") -> None:
        """Returns once it holds on every router."""
        self._state = state
        if mode == "keep":
            await self._routers.call_all("await_unkeepable", self._view())
        if state == "serving":
            await self._routers.call_all("reach", self._view())
        else:
            await self._routers.call_all("settle", self._view(), mode)

    def _difference(self, targets: dict[Role, int | None]) -> tuple[list[WorkerSlot], list[Role]]:
        surplus: list[WorkerSlot] = []
        missing: list[Role] = []
        for role, target in targets.items():
            present = sorted((slot for slot in self._workers.slots if slot.role == role), key=_usefulness)
            if target is not None:
                surplus += present[target:]
                missing += [role] * (target - len(present))
        return surplus, missing

    def _describe_size(self) -> str:
        return _describe(Counter(slot.role for slot in self._workers.slots))

    async def _replace(
        self,
        leaving: list[WorkerSlot],
        roles: list[Role],
        urls: Sequence[str | None] = (),
        otherwise: Deployment | None = None,
    ) -> None:
        """The new workers start first, unless they need the others' GPUs. If one cannot, the cluster is as it was."""
        new = await self._workers.plan(roles, leaving, urls)
        if not self._workers.need_room(new, leaving):
            await self._workers.add(new)
            await self._routers.call_all("reach", self._view())
            await self._drain(leaving)
            return
        await self._workers.try_code(new)
        await self._drain(leaving)
        try:
            await self._workers.add(new)
        except Exception:
            self._deploy(otherwise or self._workers.deployment)
            await self._bring_back(leaving)
            raise

    async def _bring_back(self, left: list[WorkerSlot]) -> None:
        try:
            await self._workers.add([WorkerSlot("", each.role, each.demand, each.port, each.node) for each in left])
        except Exception as error:  # the caller is to hear of the first one
            logger.error("the workers that had left for the new ones did not start again: %s", error)
            self._workers.take_back(left)
        await self._routers.call_all("reach", self._view())

    async def _drain(self, slots: list[WorkerSlot]) -> None:
        for slot in slots:
            logger.info("worker %s is draining", slot.id)
            slot.draining = True
        await self._routers.call_all("drain_workers", self._view())
        await self._workers.refill_store(self._weights)  # one that leaves may have the only copy
        for slot in slots:
            await self._workers.drop_copies(slot)
            self._workers.remove(slot)
            logger.info("worker %s has left", slot.id)

    def _view(self) -> View:
        """Whatever a router is told has been journaled."""
        if self._has_started:
            self._runtime.write("journal", self._journal())
        members = tuple(slot.member() for slot in sorted(self._workers.slots, key=lambda slot: slot.role))
        state = "draining" if self._closing else self._state
        return View(
            members=members,
            routers=self._routers.endpoints,
            weights_version=self._weights.version,
            state=state,
            serial=next(self._serials),
            num_living_routers=self._routers.num_living,
            controller=self._endpoint,
            restart=self._restart,
            weights_id=self._weights.id,
            adapters=self._adapters.digests,
            adapter_templates=self._adapters.templates,
        )

    def _journal(self) -> dict[str, Any]:
        return {
            "version": JOURNAL_VERSION,
            "weights": self._weights,
            "versions": self._versions,
            "adapters": self._adapters.journal(),
            "state": self._state,
            "woken_tags": self._woken_tags,
            "closing": self._closing,
            "targets": self._targets,
            "restart": self._restart,
            "num_pending": self._num_pending,
            "workers": self._workers.journal(),
            "routers": self._routers.journal(),
        }

    def _publish(self) -> None:
        self._tasks.spawn(self._routers.call_all("follow", self._view()))


def _settings_of(deployment: Deployment) -> dict[str, Any]:
    """What a restart changes."""
    return {name: getattr(deployment, name) for name in ("config", "draft", "intake", "certificate", "restart_number")}


def _usefulness(slot: WorkerSlot) -> tuple[bool, int]:
    """The lowest is the last to be called surplus."""
    return not slot.up, -slot.restart_number


def _describe(counts: Mapping[Role, int]) -> str:
    return " and ".join(f"{counts[role]} {role}" for role in ROLES) + " workers"
