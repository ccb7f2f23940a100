"""The controller's workers. Each has a task that keeps it alive, on the weights that the cluster wants."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from baton.concurrency import until
from baton.config import ClusterConfig, EngineConfig, Role
from baton.deploy import broadcast
from baton.deploy.control.nodes import GPU_SHARE, Demand, Node, place
from baton.deploy.control.runtime import Reservation, Runtime
from baton.deploy.control.store import Refiller
from baton.deploy.control.supervision import WatchedActor, all_or_first_error, answers_of_the_living, keep_trying
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.worker import Loaded, TrialHost, WorkerHost
from baton.deploy.staging import StoredAdapter, WeightSet
from baton.errors import BatonError, InvalidRequestError, NoRoomError, StartupError, UnavailableError
from baton.transport.members import Member
from baton.worker.cores import MAX_WORKERS_PER_NODE

logger = logging.getLogger(__name__)

_UNJOURNALED = "process", "loading", "keeper", "adapters"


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
    adapters: frozenset[StoredAdapter] | None = None  # if they are known
    loaded: Loaded | None = None
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)
    keeper: asyncio.Task[None] | None = None
    restart_number: int = 0  # of the deployment that it runs

    async def call(self, method: str, *arguments: Any) -> Any:
        assert self.process
        return await self.process.call(method, *arguments)

    def member(self) -> Member:
        pid, address = (self.pid, self.address) if self.up else (0, "")
        batch_size = (self.engine or EngineConfig).max_batch_size
        return Member(self.id, self.role, pid, address, batch_size, self.draining, self.restarts, self.restart_number)


class WorkerSet:
    """Owns the workers' processes and their GPUs. Only the controller calls it, for one change at a time."""

    def __init__(self, deployment: Deployment, runtime: Runtime, on_change: Callable[[], object]) -> None:
        self._runtime = runtime
        self.deployment = deployment  # for those that start from now on
        self._on_change = on_change
        self.slots: list[WorkerSlot] = []
        self.wanted: WeightSet | None = WeightSet()  # None while asleep; call `sync` after a change
        self.adapters: frozenset[StoredAdapter] = frozenset()  # call `sync_adapters` after a change
        self.max_model_len: int | None = None  # the least of the first workers'; an answer may not depend on which
        self._fingerprints: dict[tuple[str, str, int], str] = {}  # by the weights' id, processor and degree
        self._refiller = Refiller(deployment, lambda: [slot for slot in self.slots if slot.address and slot.process])

    @property
    def _config(self) -> ClusterConfig:
        return self.deployment.config

    def journal(self) -> dict[str, Any]:
        """Workers that are still being added are left out, so the next controller starts them anew."""
        slots = [
            {name: value for name, value in vars(slot).items() if name not in _UNJOURNALED}
            | {"actor": slot.process.name}
            for slot in self.slots
            if slot.keeper and slot.process
        ]
        return {"slots": slots, "max_model_len": self.max_model_len, "fingerprints": self._fingerprints}

    def restore(self, journal: dict[str, Any]) -> None:
        self.max_model_len = journal["max_model_len"]
        self._fingerprints = journal["fingerprints"]
        for saved in map(dict, journal["slots"]):
            process = WatchedActor(self._runtime.attach(saved.pop("actor")), self._config.router.worker_timeout, True)
            self.slots.append(slot := WorkerSlot(**saved, process=process))
            if not slot.up:
                process.end("it was starting when the controller was lost")
            slot.keeper = asyncio.create_task(self._keep(slot))

    async def adopt(self) -> None:
        """Learn which weights the restored workers have."""
        controller = self._runtime.epoch, self.deployment.controller_address, self.deployment.controller_node

        async def adopt(slot: WorkerSlot) -> None:
            async with slot.loading:
                slot.weights = await slot.call("adopt", *controller)

        await answers_of_the_living(adopt(slot) for slot in self.slots if slot.up)

    async def count_fitting(self, roles: Sequence[Role]) -> int:
        """How many of these can start now. The runtime is asked for nodes for the rest."""
        num_fitting = len(roles)
        while num_fitting:
            with suppress(NoRoomError):
                await self.plan(roles[:num_fitting])
                break
            num_fitting -= 1
        engines = [self._config.engine_of(role) for role in [*(slot.role for slot in self.slots), *roles]]
        has_gpus = any(slot.demand.gpus for slot in self.slots)
        wanted = [engine.tensor_parallel_size for engine in engines if engine.device != "cpu" and has_gpus]
        self._runtime.ask_for_nodes(wanted if num_fitting < len(roles) else [])
        return num_fitting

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
        if any(slot.port for slot in new):
            return True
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
        self._on_change()

    async def try_code(self, planned: Sequence[WorkerSlot]) -> None:
        """Raises if the code that is installed on their nodes cannot even be imported. It takes no GPU."""
        for node_id in {slot.node.id for slot in planned}:
            actor = self._runtime.spawn(TrialHost, self.deployment, node_id=node_id, max_concurrency=2)
            trial = WatchedActor(actor, self._config.router.worker_timeout)
            try:
                await trial.call("import_backend")
            finally:
                trial.end("its trial is over")

    def take_back(self, removed: Sequence[WorkerSlot]) -> None:
        """As if they had died, so they are tried again until they start."""
        for slot in removed:
            slot.draining = slot.up = False
            slot.local_index = None
            self.relabel(slot, slot.role)
            self.slots.append(slot)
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

    async def stage(self, weights: WeightSet) -> list[WorkerSlot]:
        """Have every worker get ready for them. Returns the generation workers that were asked."""
        asked = self._generating()
        await self._broadcast(weights.id)
        await self.call_all("stage", self._runtime.epoch, weights)
        return asked

    async def _broadcast(self, key: str) -> None:
        """A worker that this does not reach fetches the files itself. So does a lone one, and all do under TLS."""
        far = [slot for slot in self.slots if slot.up and slot.node.id != self.deployment.controller_node]
        if len(far) < 2 or self.deployment.trust.certificate:
            return
        folder = self.deployment.store / key
        try:
            announced, listener = await asyncio.to_thread(
                broadcast.announce, folder, self._runtime.this_node()[1], len(far)
            )
            receiving = (slot.call("receive", announced, rank, key) for rank, slot in enumerate(far, 1))
            await answers_of_the_living([asyncio.to_thread(broadcast.send, announced, listener, folder), *receiving])
            logger.info("the weights were broadcast to %d workers", len(far))
        except (BatonError, OSError) as error:
            logger.warning("each worker fetches the weights for itself: %s", error)

    async def tidy(self, weights: WeightSet) -> None:
        """Forget all other weights, and adapters that are not wanted."""
        self._fingerprints = {kind: each for kind, each in self._fingerprints.items() if kind[0] == weights.id}
        with suppress(BatonError):
            await self.call_all("tidy", self._runtime.epoch, self._keys_with(weights))

    async def refill_store(self, weights: WeightSet) -> None:
        """Get these weights and the adapters back from the workers, if the controller's folder lacks any."""
        await self._refiller.refill(self._keys_with(weights))

    async def drop_copies(self, slot: WorkerSlot) -> None:
        """Free the disk of a worker that is about to leave."""
        if slot.up:
            with suppress(BatonError):
                await slot.call("tidy", self._runtime.epoch, ())

    def _keys_with(self, weights: WeightSet) -> set[str]:
        return {*weights.keys, *(each.key for each in self.adapters)}

    async def sync_adapters(self) -> None:
        async def sync(slot: WorkerSlot) -> None:
            async with slot.loading:
                try:
                    await self._sync_adapters(slot)
                except UnavailableError:  # it may live, and only have failed to fetch them
                    if slot.process:
                        slot.process.end("it did not load its adapters")

        await answers_of_the_living(sync(slot) for slot in self.slots if slot.up)

    def _generating(self) -> list[WorkerSlot]:
        return [slot for slot in self.slots if slot.up and slot.role == "generation"]

    async def sync(self, staged: Sequence[WorkerSlot] = ()) -> None:
        """Bring every worker to the wanted weights. One that dies meanwhile gets them when it restarts.

        Of those that `staged` them, some may have died of that.
        """
        trying = list({*self._generating(), *staged})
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
            await self._sync_adapters(slot)
            while (wanted := self.wanted) != slot.weights:
                slot.weights = None  # a load that fails leaves none
                try:
                    await (self._load(slot, wanted) if wanted else slot.call("unload", self._runtime.epoch))
                except BatonError:
                    with suppress(BatonError):
                        await slot.call("unload", self._runtime.epoch)
                    raise
                slot.weights = wanted
                await self._sync_adapters(slot)

    async def _sync_adapters(self, slot: WorkerSlot) -> None:
        while slot.weights and (adapters := self.adapters) != slot.adapters:
            slot.adapters = None
            try:
                await slot.call("set_adapters", self._runtime.epoch, adapters)
                slot.adapters = adapters
            except BatonError:
                if adapters <= self.adapters:  # or else one was dropped meanwhile, with its files
                    raise

    async def _load(self, slot: WorkerSlot, weights: WeightSet) -> None:
        assert slot.engine
        await self.refill_store(weights)
        engine = replace(slot.engine, max_model_len=self.max_model_len)
        slot.adapters = None if slot.adapters else slot.adapters
        slot.loaded = loaded = await slot.call("load", self._runtime.epoch, slot.role, engine, weights)
        kind = weights.id, loaded.processor, engine.tensor_parallel_size
        if weights.has_first_files and self._fingerprints.setdefault(kind, loaded.fingerprint) != loaded.fingerprint:
            raise StartupError(
                f"the files of {self.deployment.model.name} on {slot.node.ip} are not the weights that the cluster "
                "started with: put those back, or update the weights"
            )

    async def _spawn(self, slot: WorkerSlot) -> None:
        if slot.local_index is None:
            taken = {each.local_index for each in self.slots if each.node.id == slot.node.id}
            slot.local_index = next(index for index in count() if index not in taken)
        if slot.demand.gpus and slot.reservation is None:
            slot.reservation = await self._runtime.reserve_gpus(slot.node, slot.demand.gpus)
        arguments = self.deployment, slot.node.id, slot.local_index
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
        neighbours = [self._config.engine_of(each.role) for each in self.slots if each.node.id == slot.node.id]
        offloaded_gib = sum(each.kv_offloading_size or 0 for each in neighbours)
        num_sharing = sum(each.node.id == slot.node.id for each in sharing)
        slot.restart_number = self.deployment.restart_number
        slot.engine = await slot.call("size", config, num_sharing, offloaded_gib)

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
        if slot.restart_number != self.deployment.restart_number:  # it gets the options of a new worker
            slot.engine = None
            if (gpus := self._gpus_for(slot.role, nodes)) != slot.demand.gpus:
                self._release_gpus(slot)
                slot.demand = replace(slot.demand, gpus=gpus)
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
        ours = next(node.ip for node in nodes if node.id == self.deployment.controller_node)
        return ours if ip.startswith("127.") or ip == "0.0.0.0" else ip

    def _release_gpus(self, slot: WorkerSlot) -> None:
        if slot.reservation:
            self._runtime.release_gpus(slot.reservation)
            slot.reservation = None
