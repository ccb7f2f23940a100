"""The controller: the actor that owns a cluster's members and the version of its weights.

It carries no request. It tells the routers of each change as a whole `View`, and makes one change at a time.
"""

import asyncio
import logging
import math
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from baton.concurrency.tasks import BackgroundTasks
from baton.config import ROLES, Role
from baton.deploy.control.routers import RouterSet
from baton.deploy.control.runtime import Runtime
from baton.deploy.control.service import ControlService, serve_control
from baton.deploy.control.supervision import all_or_first_error
from baton.deploy.control.workers import WorkerSet, WorkerSlot
from baton.deploy.deployment import Deployment, Summary, WorkerSummary
from baton.deploy.hosts.host import Stage
from baton.deploy.staging import WeightSet, remove_folder
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.transport.members import FIRST_VERSION, MAX_VERSION_LENGTH, ClusterState, View

logger = logging.getLogger(__name__)

_MAX_WORKERS = 4096
_FLOAT16_MAX = 65504.0


class Controller:
    """Owns the workers, the routers, the cluster's state and its staged weights. A change holds `_changing`."""

    def __init__(self, deployment: Deployment, runtime: Runtime) -> None:
        self._config = deployment.config
        self._store = deployment.store
        self._store.parent.mkdir(0o700, exist_ok=True)
        service = ControlService(self, self._store, deployment.model.architecture)
        node_id, ip = runtime.this_node()
        self._server, address = serve_control(service, ip, deployment.trust)
        deployment = replace(deployment, controller_address=address, controller_node=node_id)
        self._workers = WorkerSet(deployment, runtime, self._publish)
        self._routers = RouterSet(deployment, runtime, self._view, self._publish)
        self._weights = WeightSet()
        self._versions = {FIRST_VERSION}
        self._state: ClusterState = "serving"
        self._closing = False
        self._serials = count(1)
        self._changing = asyncio.Lock()
        self._pushes = BackgroundTasks()

    async def start(self) -> Summary:
        await self._server.start()
        config = self._config
        order = ROLES[::-1]  # the first workers get the cores left over
        roles = [role for role in order for _ in range(config.count_of(role))]
        urls = [url for role in order for url in config.urls_of(role) or [None] * config.count_of(role)]
        async with self._changing:
            slots = await self._workers.plan(roles, urls=urls)
            await all_or_first_error([self._workers.add(slots), self._routers.prepare()])
            longest = min(slot.loaded.max_model_len for slot in slots if slot.loaded)
            await self._routers.start(longest)
        workers = [
            WorkerSummary(slot.member(), slot.engine, slot.loaded.processor, slot.loaded.num_blocks)
            for slot in sorted(slots, key=lambda slot: slot.role)
            if slot.engine and slot.loaded
        ]
        return Summary(self._routers.endpoints, workers, longest)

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
        await self._routers.call_all("settle", self._view(), False)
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
            surplus, missing = self._difference(targets)
            alike = self._config.engine_of("context") == self._config.engine_of("generation")
            num_switched = min(len(surplus), len(missing)) * alike
            logger.info("scaling from %s", self._describe_size())
            try:
                await self._replace(surplus[num_switched:], missing[num_switched:])
            except BatonError as error:
                logger.error("scaling failed, and the cluster has %s: %s", self._describe_size(), error)
                raise
            for slot, role in zip(surplus[:num_switched], missing, strict=False):
                before = slot.id
                self._workers.relabel(slot, role)  # its open calls go on, since it serves both roles' services
                logger.info("worker %s is now %s", before, slot.id)
            await self._routers.call_all("reach", self._view())
            logger.info("scaled to %s", self._describe_size())
            return self._weights.version

    def largest_weight(self) -> float:
        narrow = any(slot.engine and slot.engine.compute_dtype == "float16" for slot in self._workers.slots)
        return _FLOAT16_MAX if narrow else math.inf

    async def check_update(self, version: str | None) -> None:
        if version in self._versions:
            raise InvalidRequestError(f"version {version!r} has been used, and a version names one set of weights")
        if version is not None and not (0 < len(version) <= MAX_VERSION_LENGTH and version.isprintable()):
            raise InvalidRequestError(f"version must be 1 to {MAX_VERSION_LENGTH} printable characters")
        await self._workers.call_all("check_update", self._config.engine_of("generation"))

    async def update_weights(self, key: str, version: str | None, abort: bool) -> str:
        """Take over the weights in the store's folder `key`."""
        async with self._changing:
            numbers = map(str, count(len(self._versions)))
            old, new = self._weights, WeightSet(version or next(n for n in numbers if n not in self._versions), key)
            try:
                await self.check_update(new.version)
                logger.info("updating the weights from version %r to %r", old.version, new.version)
                await self._workers.call_all("stage", new)
                if self._state != "asleep":
                    await self._switch(new, abort)
                self._weights = new
                self._versions.add(new.version)
                logger.info("the weights are now version %r", new.version)
            except BatonError as error:
                logger.error("the update failed, and the weights are still version %r: %s", old.version, error)
                raise
            finally:
                await self._enter("asleep" if self._state == "asleep" else "serving")
                if unused := (old if self._weights == new else new).key:
                    await remove_folder(self._store / unused)
            return new.version

    async def sleep(self, abort: bool) -> str:
        async with self._changing:
            await self._enter("asleep", abort)
            self._workers.wanted = None
            await self._workers.sync()
            logger.info("the cluster is asleep")
            return self._weights.version

    async def wake(self) -> str:
        async with self._changing:
            if self._state == "asleep":
                await self._load(self._weights, otherwise=None)
                await self._enter("serving")
                logger.info("the cluster is awake")
            return self._weights.version

    async def _switch(self, new: WeightSet, abort: bool) -> None:
        await self._enter("paused", abort)
        await self._load(new, otherwise=self._weights)

    async def _load(self, weights: WeightSet, otherwise: WeightSet | None) -> None:
        """Every worker gets `weights` or, if one cannot load them, `otherwise`."""
        if self._closing:
            raise UnavailableError("the cluster is shutting down")
        self._workers.wanted = weights
        try:
            await self._workers.sync()
        except Exception:
            self._workers.wanted = otherwise
            with suppress(BatonError):
                await self._workers.sync()
            self._workers.restart_strays()
            raise

    async def _enter(self, state: ClusterState, abort: bool = False) -> None:
        """Returns once it holds on every router."""
        self._state = state
        if state == "serving":
            await self._routers.call_all("reach", self._view())
        else:
            await self._routers.call_all("settle", self._view(), abort)

    def _difference(self, targets: dict[Role, int | None]) -> tuple[list[WorkerSlot], list[Role]]:
        surplus: list[WorkerSlot] = []
        missing: list[Role] = []
        for role, target in targets.items():
            present = sorted((slot for slot in self._workers.slots if slot.role == role), key=lambda slot: not slot.up)
            if target is not None:
                surplus += present[target:]
                missing += [role] * (target - len(present))
        return surplus, missing

    def _describe_size(self) -> str:
        counts = Counter(slot.role for slot in self._workers.slots)
        return " and ".join(f"{counts[role]} {role}" for role in ROLES) + " workers"

    async def _replace(self, leaving: list[WorkerSlot], roles: list[Role]) -> None:
        """The new workers start first, unless they need the others' GPUs. If one cannot, the cluster is as it was."""
        new = await self._workers.plan(roles, leaving)
        if not self._workers.need_room(new, leaving):
            await self._workers.add(new)
            await self._routers.call_all("reach", self._view())
            await self._drain(leaving)
            return
        await self._drain(leaving)
        try:
            await self._workers.add(new)
        except Exception:
            await self._bring_back(leaving)
            raise

    async def _bring_back(self, left: list[WorkerSlot]) -> None:
        try:
            await self._workers.add([WorkerSlot("", each.role, each.demand, each.port, each.node) for each in left])
        except Exception as error:  # the caller is to hear of the first one
            logger.error("the workers that had left for the new ones did not start again: %s", error)
        await self._routers.call_all("reach", self._view())

    async def _drain(self, slots: list[WorkerSlot]) -> None:
        for slot in slots:
            logger.info("worker %s is draining", slot.id)
            slot.draining = True
        await self._routers.call_all("drain_workers", self._view())
        for slot in slots:
            self._workers.remove(slot)
            logger.info("worker %s has left", slot.id)

    def _view(self) -> View:
        members = tuple(slot.member() for slot in sorted(self._workers.slots, key=lambda slot: slot.role))
        state = "draining" if self._closing else self._state
        return View(
            members=members,
            routers=self._routers.endpoints,
            weights_version=self._weights.version,
            state=state,
            serial=next(self._serials),
            num_living_routers=self._routers.num_living,
        )

    def _publish(self) -> None:
        self._pushes.spawn(self._routers.call_all("follow", self._view()))
