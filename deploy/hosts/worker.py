"""A worker's process. Its server stays up while its weights are staged, loaded, replaced and given back."""

import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import grpc

from baton.config import ROLES, EngineConfig, Role
from baton.ctx_worker.service import ContextService
from baton.deploy import broadcast
from baton.deploy.copying import WeightStoreService, fetch_folder
from baton.deploy.deployment import Deployment
from baton.deploy.hosts import computing, files
from baton.deploy.hosts.host import READY, Activity, Host
from baton.deploy.hosts.stage import PlacedStage, RemoteStage, RemoteStages
from baton.deploy.staging import StoredAdapter, WeightSet, files_in, filling
from baton.engine.devices import choose_device
from baton.errors import BatonError, ForbiddenError, StartupError, UnavailableError
from baton.gen_worker.service import GenerationService
from baton.models.stages import Stage
from baton.storage.state import make_private
from baton.transport import rpc
from baton.transport.trust import Trust
from baton.v1 import workers_pb2_grpc as services
from baton.v1.kv_pb2_grpc import add_KvTransferServicer_to_server
from baton.version import ARITHMETIC_VERSION
from baton.worker import resources
from baton.worker.backend import Changeable
from baton.worker.channel import BackendHolder, WorkerService
from baton.worker.cores import BusyFlag
from baton.worker.loaders import describe_draft, loader_of

Switch = Callable[[], Awaitable[None]]


@dataclass(frozen=True)
class Loaded:
    """What a worker tells the controller once it has loaded."""

    fingerprint: str  # of the weights
    processor: str
    num_blocks: int | None
    max_model_len: int  # a backend may find, as it loads, that less fits than it was sized for
    arithmetic_version: int  # of the code that its process runs


async def serve_worker(
    holder: BackendHolder, trust: Trust, host: str = "127.0.0.1", port: int = 0, store: WeightStoreService | None = None
) -> tuple[grpc.aio.Server, str]:
    """Start a worker's server. It offers both roles' services, so a role is only what the routers call it for."""
    server, address = rpc.bind_member_server(host, port, trust)
    context = ContextService(holder, address, trust)
    generation = GenerationService(trust)
    services.add_WorkerServicer_to_server(WorkerService(holder, context.prefill, generation.decode), server)
    add_KvTransferServicer_to_server(context, server)
    if store:
        services.add_WeightStoreServicer_to_server(store, server)
    await server.start()
    return server, address


class TrialHost(Host):
    """Shows that a worker's code starts, before another worker leaves for it."""

    def import_backend(self) -> int:
        """Return the version of the installed code's arithmetic."""
        loader_of(self._deployment.config.engine)
        return ARITHMETIC_VERSION


class WorkerHost(Host):
    """Owns the worker's backend and its copies of staged folders, and changes its earlier stages.

    Only the controller calls it. A call that changes the worker names its controller's epoch, and is refused once a
    later controller has called.
    """

    def __init__(self, deployment: Deployment, node_id: str, local_index: int) -> None:
        super().__init__(deployment)
        self._holder = BackendHolder()
        self._staged: tuple[WeightSet, Switch | None] | None = None  # with what switches to them
        self._weights: WeightSet | None = None  # that it serves
        self._node_id = node_id
        self._epoch = 0
        self._changing = threading.Lock()
        scratch = Path(deployment.scratch_folder)
        make_private(scratch)
        make_private(deployment.state)
        self._busy_flag = BusyFlag.take(scratch / f"busy-{node_id[:16]}", local_index)
        # What an earlier process has left there stays, since it may be the only copy.
        self._copies = files.folder_for_copies(deployment, node_id, local_index)
        self._packed = files.folder_for_packed(deployment, node_id)

    def check(self) -> Activity:
        if self._holder.failure:
            raise UnavailableError(self._holder.failure)
        return super().check()

    def open(self, config: EngineConfig, host: str, port: int, stages: Sequence[PlacedStage] = ()) -> tuple[int, str]:
        """Find the model on this node, and start the server. Return the process id and the address.

        `stages` are the worker's earlier ones.
        """
        deployment = self._deployment
        self._draft = draft = deployment.draft
        if config.backend == "native":
            choose_device(config)  # a GPU that cannot be used is refused before the download
        self._model = files.model_on_this_node(deployment.model, config)
        if draft and not all(map(os.path.exists, draft.weight_files)):
            drafting = next(each for each in map(deployment.config.engine_of, ROLES) if each.has_trained_drafter)
            self._draft = describe_draft(drafting, self._model, draft.commit)
        self._host = host
        store = WeightStoreService(self._folder_of)
        self._server, address = self._run(serve_worker(self._holder, deployment.trust, host, port, store))
        self._earlier_stages = [RemoteStage(each, self._model.weight_files, address) for each in stages]
        self._num_stages_here = 1 + sum(each.is_beside_worker for each in stages)
        return os.getpid(), address

    def adopt(self, epoch: int, controller_address: str, controller_node: str) -> WeightSet | None:
        """Obey a new controller. Return the weights that the worker has, once any load has ended."""
        with self._obeying(epoch):
            self._deployment = replace(
                self._deployment, controller_address=controller_address, controller_node=controller_node
            )
            return self._weights

    @contextmanager
    def _obeying(self, epoch: int) -> Iterator[None]:
        with self._changing:
            if epoch < self._epoch:
                raise ForbiddenError(f"controller {epoch} has been replaced by {self._epoch}")
            self._epoch = epoch
            yield

    def size(
        self, config: EngineConfig, num_sharing: int, offloaded_gib: float, stages: Sequence[Stage] = ()
    ) -> EngineConfig:
        """Return `config` with the pool that `stages` can hold here.

        `offloaded_gib` is the sum over all of this node's workers.
        """
        if offloaded_gib > (total := resources.memory().total / 2**30):
            raise StartupError(f"--kv-offloading-size adds up to {offloaded_gib:g} GiB on a node that has {total:.1f}")
        draft = self._draft if config.has_trained_drafter else None
        return loader_of(config).size_pool(config, self._model, draft, num_sharing, stages)

    def check_update(self, config: EngineConfig) -> None:
        loader_of(config).check_update()

    def receive(self, announced: broadcast.Broadcast, rank: int, key: str) -> None:
        """Take part in a broadcast of staged files."""
        with filling(self._copies / key) as folder:
            broadcast.receive(announced, rank, self._host, folder)

    def has_copy(self, key: str) -> bool:
        return bool(files_in(self._folder_of(key)))

    def stage(self, epoch: int, weights: WeightSet) -> None:
        """Get the weights onto this node, and as ready as they can be while it serves others."""
        with self._obeying(epoch):
            self._stage_weights(weights)

    def load(self, epoch: int, role: Role, config: EngineConfig, weights: WeightSet) -> Loaded:
        """Serve `weights`. A backend that runs takes them in place if it has room, and otherwise loses its adapters."""
        with self._obeying(epoch):
            if switch := self._stage_weights(weights):
                self._staged = None
                self._weights = None
                self._run(self._holder.switch(switch, weights.id))
            else:
                self._load(role, config, weights)
            self._weights = weights
            backend = self._holder.backend
            assert backend
            num_blocks = backend.caches[0].num_blocks if backend.caches else backend.stats().get("blocks")
            return Loaded(
                fingerprint=backend.arithmetic.weights,
                processor=computing.processor_name(),
                num_blocks=num_blocks,
                max_model_len=backend.info.max_model_len,
                arithmetic_version=ARITHMETIC_VERSION,
            )

    def unload(self, epoch: int) -> None:
        with self._obeying(epoch):
            self._unload()

    def set_adapters(self, epoch: int, adapters: Collection[StoredAdapter]) -> None:
        with self._obeying(epoch):
            if isinstance(backend := self._holder.backend, Changeable):
                backend.set_adapters({each.digest: self._files_of(each.key) for each in adapters})

    def reset_prefix_cache(self) -> None:
        with self._changing:
            if isinstance(backend := self._holder.backend, Changeable):
                backend.reset_prefix_cache()

    def tidy(self, epoch: int, keys: Collection[str]) -> None:
        """Drop what was staged and is not wanted."""
        with self._obeying(epoch):
            self._staged = None
            files.keep_only(self._copies, keys, self._packed)
            for stage in self._earlier_stages:
                stage.tidy(keys)

    def _stage_weights(self, weights: WeightSet) -> Switch | None:
        if self._staged is None or self._staged[0] != weights:
            self._staged = None
            model = files.with_weights(self._model, weights, self._files_of, self._packed)
            if isinstance(backend := self._holder.backend, Changeable):
                self._staged = weights, backend.stage_weights(model)
        return self._staged and self._staged[1]

    def _folder_of(self, key: str) -> Path:
        """A worker on a node where a controller runs, or has run, finds the tensors in that one's folder."""
        own = self._copies / key
        return own if own.exists() else self._deployment.store / key

    def _files_of(self, key: str) -> tuple[str, ...]:
        deployment = self._deployment
        if self._node_id != deployment.controller_node and not files_in(self._copies / key):
            self._run(fetch_folder(deployment.controller_address, deployment.trust, self._copies / key))
        if not (found := files_in(self._folder_of(key))):  # no files would mean random weights
            raise BatonError(f"the staged tensors are gone from {deployment.store / key}")
        return found

    def _load(self, role: Role, config: EngineConfig, weights: WeightSet) -> None:
        model = files.with_weights(self._model, weights, self._files_of, self._packed)
        self._unload()

        def report(activity: str, done: int, total: int) -> None:
            self._activity = activity, done, total

        async def install() -> None:
            self._holder.install(backend, weights.id)

        report("loading", 0, 1)
        draft = self._draft if config.has_trained_drafter else None
        stages = RemoteStages(self._deployment.trust, self._earlier_stages)
        backend = loader_of(config).load_backend(
            role, model, config, draft, self._busy_flag, report, self._host, stages, self._num_stages_here
        )
        computing.prepare_to_step()
        self._run(install())
        self._activity = READY

    def _unload(self) -> None:
        self._staged = None
        self._weights = None
        if self._holder.backend is None:
            return
        self._activity = "unloading", 0, 1
        backend = weakref.ref(self._holder.backend)
        self._run(self._holder.remove())
        computing.give_memory_back(backend)
        self._activity = READY

    def clean_up(self) -> None:
        """Remove the cluster's folders on this node, since the cluster is going down."""
        files.remove_folders(self._deployment)
