"""A worker's process. Its server stays up while its weights are staged, loaded, replaced and given back."""

import ctypes
import gc
import os
import shutil
import sys
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import grpc

from baton.config import EngineConfig, Role
from baton.ctx_worker.service import ContextService
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.host import READY, Host, Stage, calm_garbage_collector
from baton.deploy.staging import Staging, WeightSet, files_in
from baton.errors import BatonError, UnavailableError
from baton.gen_worker.service import GenerationService
from baton.models.description import ModelDescription
from baton.transport import rpc
from baton.transport.trust import Trust
from baton.v1 import workers_pb2_grpc as services
from baton.v1.workers_pb2 import FetchWeightsRequest
from baton.v1.workers_pb2_grpc import WeightStoreStub
from baton.worker.cores import BusyFlag
from baton.worker.holder import BackendHolder
from baton.worker.loaders import describe_model, loader_of
from baton.worker.monitor import Monitor

_SWITCH_INTERVAL_S = 0.0005  # how long the engine's thread can wait for the GIL
_COLLECTIONS = 20


@dataclass(frozen=True)
class Loaded:
    fingerprint: str  # of the weights
    processor: str
    num_blocks: int | None
    max_model_len: int  # a backend may find, as it loads, that less fits than it was sized for


async def serve_worker(
    holder: BackendHolder, trust: Trust, host: str = "127.0.0.1", port: int = 0
) -> tuple[grpc.aio.Server, str]:
    """It offers both roles' services, so the role is only what the routers call it for."""
    server, address = rpc.bind_member_server(host, port, trust)
    services.add_ContextWorkerServicer_to_server(ContextService(holder, address, trust), server)
    services.add_GenerationWorkerServicer_to_server(GenerationService(holder, trust), server)
    services.add_WorkerMonitorServicer_to_server(Monitor(holder), server)
    await server.start()
    return server, address


class WorkerHost(Host):
    def __init__(self, deployment: Deployment, node_id: str, local_index: int) -> None:
        super().__init__(deployment)
        self._holder = BackendHolder()
        self._key = ""
        self._beside_controller = node_id == deployment.controller_node
        Path(deployment.folder).mkdir(0o700, exist_ok=True)
        self._busy_flag = BusyFlag.take(Path(deployment.folder) / f"busy-{node_id[:16]}", local_index)
        self._copies = Path(deployment.folder) / f"weights-{node_id[:16]}-{local_index}"
        shutil.rmtree(self._copies, ignore_errors=True)

    def check(self) -> Stage:
        if self._holder.failure:
            raise UnavailableError(self._holder.failure)
        return super().check()

    def open(self, config: EngineConfig, host: str, port: int) -> tuple[int, str]:
        """Find the model on this node, and start the server. Returns its process id and address."""

        def local(model: ModelDescription) -> ModelDescription:
            found = all(map(os.path.exists, model.weight_files))
            return model if found else describe_model(model.name, config)

        deployment = self._deployment
        self._model = local(deployment.model)
        self._draft = deployment.draft and local(deployment.draft)
        self._server, address = self._run(serve_worker(self._holder, deployment.trust, host, port))
        return os.getpid(), address

    def size(self, config: EngineConfig, num_sharing: int) -> EngineConfig:
        return loader_of(config).size_pool(
            config, self._model, self._draft if config.draft_model else None, num_sharing
        )

    def check_update(self, config: EngineConfig) -> None:
        loader_of(config).check_update()

    def stage(self, weights: WeightSet) -> tuple[str, ...]:
        """Get the weights onto this node's disk. Returns their files."""
        if not weights.key:
            return self._model.weight_files
        folder = (self._deployment.store if self._beside_controller else self._copies) / weights.key
        self._drop_copies(keep={self._key, weights.key})
        if not (self._beside_controller or folder.exists()):
            self._run(_fetch(self._deployment, weights.key, folder.with_suffix(".part")))
            folder.with_suffix(".part").rename(folder)
        if not (files := files_in(folder)):  # no files would mean random weights
            raise BatonError(f"the weights of version {weights.version!r} are gone from {folder}")
        return files

    def load(self, role: Role, config: EngineConfig, weights: WeightSet) -> Loaded:
        model = replace(self._model, weight_files=self.stage(weights))
        self.unload()

        def report(stage: str, done: int, total: int) -> None:
            self._stage = stage, done, total

        async def install() -> None:
            self._holder.install(backend, weights.version)

        report("loading", 0, 1)
        draft = self._draft if config.draft_model else None
        backend = loader_of(config).load_backend(role, model, config, draft, self._busy_flag, report)
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        calm_garbage_collector()
        self._run(install())
        self._key = weights.key
        self._stage = READY
        self._drop_copies(keep={weights.key})
        return Loaded(
            backend.identity.get("weights", ""), _processor(), backend.stats().get("blocks"), backend.info.max_model_len
        )

    def unload(self) -> None:
        if self._holder.backend is None:
            return
        self._stage = "unloading", 0, 1
        backend = weakref.ref(self._holder.backend)
        self._run(self._holder.remove())
        gc.unfreeze()
        for _ in range(_COLLECTIONS):  # calls that have just ended refer to it a little longer
            gc.collect()
            if backend() is None:
                break
            time.sleep(0.05)
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        with suppress(AttributeError):  # only glibc has it, and keeps freed memory otherwise
            ctypes.CDLL(None).malloc_trim(0)
        self._stage = READY

    def clean_up(self) -> None:
        """The cluster is going down."""
        shutil.rmtree(self._deployment.folder, ignore_errors=True)

    def _drop_copies(self, keep: set[str]) -> None:
        for folder in self._copies.glob("*"):
            if folder.name not in keep:
                shutil.rmtree(folder)


async def _fetch(deployment: Deployment, key: str, folder: Path) -> None:
    channel = rpc.open_channel(deployment.controller_address, deployment.trust)
    try:
        with rpc.open_call(WeightStoreStub(channel).FetchWeights(FetchWeightsRequest(key=key))) as frames:
            await Staging(folder, deployment.model.architecture).add_frames(frames)
    finally:
        await channel.close()


def _processor() -> str:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return str(torch.cuda.get_device_name())
    from llvmlite.binding import get_host_cpu_name

    return str(get_host_cpu_name())
