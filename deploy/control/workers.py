"""The controller's workers. Each has a task that keeps it alive, on the weights that the cluster wants."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from baton.concurrency.interrupts import until
from baton.config import EngineConfig, Role
from baton.deploy.control.nodes import GPU_SHARE, Demand, Node, place
from baton.deploy.control.runtime import Reservation, Runtime
from baton.deploy.control.supervision import WatchedActor, all_or_first_error, answers_of_the_living, keep_trying
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.worker import Loaded, WorkerHost
from baton.deploy.staging import WeightSet
from baton.errors import BatonError, InvalidRequestError, StartupError
from baton.transport.members import Member
from baton.worker.cores import MAX_WORKERS_PER_NODE

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class WorkerSlot:
    """A worker, through all of its processes."""

    id: str
    role: Role
    demand: Demand
    port: int
    node: Node
    local_index: int | None = None  # among the workers of its node
    reservation: Reservation = None
    engine: EngineConfig | None = None  # with its pool sized
    process: WatchedActor | None = None
    pid: int = 0
    address: str = ""
    up: bool = False  # its process has started, so the routers may know of it
    draining: bool = False
    restarts: int = 0
    failed_starts: int = 0
    weights: WeightSet | None = None
    loaded: Loaded | None = None
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)
    keeper: asyncio.Task[None] | None = None

    async def call(self, method: str, *arguments: Any) -> Any:
        assert self.process
        return await self.process.call(method, *arguments)

    def member(self) -> Member:
        pid, address = (self.pid, self.address) if self.up else (0, "")
        batch_size = (self.engine or EngineConfig).max_batch_size
        return Member(self.id, self.role, pid, address, batch_size, self.draining, self.restarts)


class WorkerSet:
    """Owns the workers' processes and their GPUs. Only the controller calls it, for one change at a time."""

    def __init__(self, deployment: Deployment, runtime: Runtime, on_change: Callable[[], object]) -> None:
        self._runtime = runtime
        self._deployment = deployment
        self._config = deployment.config
        self._on_change = on_change
        self.slots: list[WorkerSlot] = []
        self.wanted: WeightSet | None = WeightSet()  # None while asleep; call `sync` after a change
        self.max_model_len: int | None = None  # the least of the first workers'; an answer may not depend on which
        self._fingerprints: dict[tuple[str, int], str] = {}  # of the first weights, by processor and degree

    async def plan(
        self, roles: Sequence[Role], leaving: Sequence[WorkerSlot] = (), urls: Sequence[str | None] = ()
    ) -> list[WorkerSlot]:
        """Find nodes for new workers, or raise. It starts nothing."""
        nodes = self._nodes(leaving)
        slots = []
        addresses = [url.rpartition(":") if url else None for url in urls or [None] * len(roles)]
        demands = [
            Demand(role, self._gpus_for(role, nodes), await self._ip_of(address[0], nodes) if address else None)
            for role, address in zip(roles, addresses, strict=True)
        ]
        for demand, node, address in zip(demands, place(demands, nodes), addresses, strict=True):
            slots.append(WorkerSlot("", demand.role, demand, int(address[2]) if address else 0, node))
        return slots

    def need_room(self, new: Sequence[WorkerSlot], leaving: Sequence[WorkerSlot]) -> bool:
        """Whether planned workers can start only once the `leaving` ones have gone."""
        for node in self._nodes(()):
            arriving = [slot for slot in new if slot.node.id == node.id]
            gpus = sum(slot.demand.gpus for slot in arriving)
            shares = 0 < gpus < 1  # a shared GPU's memory is all taken, whatever Ray has booked
            full = shares or gpus > node.free_gpus or len(node.roles) + len(arriving) > MAX_WORKERS_PER_NODE
            if full and any(slot.node.id == node.id for slot in leaving):
                return True
        return False

    async def add(self, slots: list[WorkerSlot]) -> None:
        """Start planned workers: all of them or none."""
        if not slots:
            return
        for slot in slots:
            self.relabel(slot, slot.role)
            self.slots.append(slot)
        self._on_change()
        try:
            await all_or_first_error(self._spawn(slot) for slot in slots)
            await all_or_first_error(self._size(slot, slots) for slot in slots)  # before any takes memory
            self.max_model_len = min(slot.engine.max_model_len or 0 for slot in slots if slot.engine)
            await all_or_first_error(self._bring_up(slot) for slot in slots)
        except BaseException:
            for slot in slots:
                self.remove(slot)
            raise
        for slot in slots:
            slot.keeper = asyncio.create_task(self._keep(slot))

    def relabel(self, slot: WorkerSlot, role: Role) -> None:
        taken = {each.id for each in self.slots}
        slot.id = next(name for index in count() if (name := f"{role}-{index}") not in taken)
        slot.role = role
        slot.demand = replace(slot.demand, role=role)

    def remove(self, slot: WorkerSlot) -> None:
        self.slots = [each for each in self.slots if each is not slot]
        if slot.keeper:
            slot.keeper.cancel()
        if slot.process:
            slot.process.end("it was removed")
        self._release_gpus(slot)
        self._on_change()

    async def call_all(self, method: str, *arguments: Any) -> None:
        await answers_of_the_living(slot.call(method, *arguments) for slot in self.slots if slot.up)

    async def sync(self) -> None:
        """Bring every worker to the wanted weights. One that dies meanwhile gets them when it restarts."""
        trying = [slot for slot in self.slots if slot.up and slot.role == "generation"]
        await answers_of_the_living(self._sync(slot) for slot in self.slots if slot.up)
        if self.wanted and trying and not any(slot.weights == self.wanted for slot in trying):
            await self._see_one_restart(trying)
        self.restart_strays()

    async def _see_one_restart(self, dead: list[WorkerSlot]) -> None:
        """Every generation worker died while loading. Unless a new process does better, the weights are why."""
        before = [slot.failed_starts for slot in dead]

        def loaded() -> bool:
            return any(slot.weights == self.wanted for slot in dead)

        def failed() -> bool:
            return all(slot.failed_starts > count for slot, count in zip(dead, before, strict=True))

        await until(lambda: loaded() or failed(), self._config.router.restart_timeout)
        if not loaded():
            raise BatonError("every generation worker died while it loaded the weights")

    def restart_strays(self) -> None:
        """A worker that does not have the wanted weights gets a new process."""
        for slot in self.slots:
            if slot.up and slot.process and slot.weights != self.wanted:
                slot.process.end("it did not load its weights")

    async def _sync(self, slot: WorkerSlot) -> None:
        async with slot.loading:
            while (wanted := self.wanted) != slot.weights:
                slot.weights = None  # a load that fails leaves none
                try:
                    await (self._load(slot, wanted) if wanted else slot.call("unload"))
                except BatonError:
                    with suppress(BatonError):
                        await slot.call("unload")
                    raise
                slot.weights = wanted

    async def _load(self, slot: WorkerSlot, weights: WeightSet) -> None:
        assert slot.engine
        engine = replace(slot.engine, max_model_len=self.max_model_len)
        slot.loaded = loaded = await slot.call("load", slot.role, engine, weights)
        kind = loaded.processor, engine.tensor_parallel_size
        if not weights.key and self._fingerprints.setdefault(kind, loaded.fingerprint) != loaded.fingerprint:
            raise StartupError(
                f"the files of {self._deployment.model.name} on {slot.node.ip} are not the weights that the cluster "
                "started with: put those back, or update the weights"
            )

    async def _spawn(self, slot: WorkerSlot) -> None:
        if slot.local_index is None:
            taken = {each.local_index for each in self.slots if each.node.id == slot.node.id}
            slot.local_index = next(index for index in count() if index not in taken)
        if slot.demand.gpus and slot.reservation is None:
            slot.reservation = await self._runtime.reserve_gpus(slot.node, slot.demand.gpus)
        arguments = self._deployment, slot.node.id, slot.local_index
        actor = self._runtime.spawn(
            WorkerHost, *arguments, node_id=slot.node.id, reservation=slot.reservation, max_concurrency=4
        )
        slot.process = WatchedActor(actor, self._config.router.worker_timeout)
        slot.weights = None
        slot.pid, slot.address = await slot.call("open", self._config.engine_of(slot.role), slot.node.ip, slot.port)

    async def _size(self, slot: WorkerSlot, new: Sequence[WorkerSlot]) -> None:
        # A GPU's pools are taken at once, and a processor's only as they are used.
        sharing = [slot] if slot.demand.gpus >= 1 else new if slot.demand.gpus else self.slots
        config = self._config.engine_of(slot.role)
        config = replace(config, max_model_len=self.max_model_len or config.max_model_len)
        slot.engine = await slot.call("size", config, sum(each.node.id == slot.node.id for each in sharing))

    async def _bring_up(self, slot: WorkerSlot) -> None:
        await self._sync(slot)
        slot.up = True
        self._on_change()

    async def _keep(self, slot: WorkerSlot) -> None:
        while True:
            assert slot.process
            reason = await slot.process.lost()
            slot.up = False
            slot.restarts += not slot.draining
            self._on_change()
            if slot.draining:
                return
            logger.warning("worker %s is restarted: %s", slot.id, reason)
            await keep_trying(f"worker {slot.id}", lambda: self._restart(slot))

    async def _restart(self, slot: WorkerSlot) -> None:
        assert slot.process
        nodes = self._nodes([slot])
        if slot.process.silent or slot.node.id not in {node.id for node in nodes}:
            (node,) = place([slot.demand], nodes, avoid=slot.node.id)
            if node.id != slot.node.id:
                self._release_gpus(slot)
                slot.node = node
                slot.local_index = None
                slot.engine = None
        try:
            await self._spawn(slot)
            if slot.engine is None:
                await self._size(slot, [slot])
            await self._bring_up(slot)
        except Exception:
            slot.failed_starts += 1
            slot.process.end("it did not start")
            raise

    def _nodes(self, leaving: Sequence[WorkerSlot]) -> list[Node]:
        """As they would be without the `leaving` workers."""
        nodes = self._runtime.nodes()
        for node in nodes:
            here = [slot for slot in self.slots if slot.node.id == node.id]
            node.roles = [slot.role for slot in here if slot not in leaving]
            held = sum(slot.demand.gpus for slot in here if slot.reservation)
            freed = sum(slot.demand.gpus for slot in here if slot.reservation and slot in leaving)
            node.free_gpus = min(node.free_gpus, node.gpus - held) + freed  # Ray's count lags behind ours
        return nodes

    def _gpus_for(self, role: Role, nodes: Sequence[Node]) -> float:
        engine = self._config.engine_of(role)
        total = sum(node.gpus for node in nodes)
        if engine.device == "cpu" or (engine.device == "auto" and not total):
            return 0
        return GPU_SHARE if total == engine.tensor_parallel_size == 1 else engine.tensor_parallel_size

    async def _ip_of(self, host: str, nodes: Sequence[Node]) -> str:
        try:
            ip = await asyncio.to_thread(socket.gethostbyname, host)
        except (OSError, UnicodeError) as error:
            raise InvalidRequestError(f"cannot find the worker's host {host!r}: {error}") from None
        ours = next(node.ip for node in nodes if node.id == self._deployment.controller_node)
        return ours if ip.startswith("127.") or ip == "0.0.0.0" else ip

    def _release_gpus(self, slot: WorkerSlot) -> None:
        if slot.reservation:
            self._runtime.release_gpus(slot.reservation)
            slot.reservation = None
