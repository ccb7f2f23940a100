"""The process of one of a worker's earlier stages, on whichever node, and the worker's proxy for it.

The controller starts, checks and ends this process together with the worker's own. But only the worker loads and
changes it, so a stage always has its worker's weights and adapters. A stage on the worker's node reads the worker's
files. On another node, it fetches its own copies from the worker.
"""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Protocol, TypeVar

from baton.config import EngineConfig
from baton.deploy.copying import fetch_folder
from baton.deploy.deployment import Deployment
from baton.deploy.hosts import computing, files
from baton.deploy.hosts.host import READY, Host
from baton.deploy.staging import WeightSet, files_in
from baton.engine.devices import choose_device
from baton.errors import BatonError, UnavailableError
from baton.models.description import ModelDescription
from baton.models.stages import Stage
from baton.storage.state import make_private
from baton.transport.trust import Trust
from baton.worker.loaders import loader_of
from baton.worker.stages import LoadedStage, StageHost

if TYPE_CHECKING:  # the controller imports this module too, and should import no kernels
    from baton.engine.pipeline.server import StageServer

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Origin:
    """Tells a stage on another node which tensors the worker means, and where to fetch them."""

    weights: WeightSet
    worker_address: str


class StageProcessHost(Host):
    """Owns a stage's server and its copies of staged folders. Without an `Origin`, it reads the worker's files."""

    def __init__(self, deployment: Deployment, node_id: str, local_index: int) -> None:
        super().__init__(deployment)
        self._copies = files.folder_for_copies(deployment, node_id, local_index)
        self._packed = files.folder_for_packed(deployment, node_id)
        self._server: StageServer | None = None
        self._loading = threading.Lock()  # a worker that fails to load closes its stages while they may still load

    # The controller calls these.

    def open(self, config: EngineConfig, host: str) -> int:
        """Find the model on this node, and return the process id. The stage will listen on `host`."""
        choose_device(config)  # a GPU that cannot be used is refused before the download
        self._model = files.model_on_this_node(self._deployment.model, config)
        self._host = host
        return os.getpid()

    def size(self, config: EngineConfig, num_sharing: int, stages: Sequence[Stage]) -> EngineConfig:
        """Return `config` with the pool that `stages` can hold here."""
        draft = self._deployment.draft if config.has_trained_drafter else None
        return loader_of(config).size_pool(config, self._model, draft, num_sharing, stages)

    def processor(self) -> str:
        return computing.processor_name()

    def clean_up(self) -> None:
        files.remove_folders(self._deployment)

    # The worker calls these.

    def load(
        self, model: ModelDescription, origin: Origin | None, config: EngineConfig, index: int, num_local_stages: int
    ) -> LoadedStage:
        from baton.engine.pipeline.server import StageServer

        self.close()
        with self._loading:
            self._activity = "loading", 0, 1
            self._server = StageServer(self._deployment.trust, self._host, num_local_stages)
            loaded = self._server.load(self._with_own_files(model, origin), config, index)
            computing.prepare_to_step()
            self._activity = READY
            return loaded

    def stage_weights(self, model: ModelDescription, origin: Origin | None) -> bool:
        return self._loaded().stage_weights(self._with_own_files(model, origin))

    def commit_weights(self) -> dict[str, bytes]:
        return self._loaded().commit_weights()

    def stage_adapter(self, digest: str, adapter_files: tuple[str, ...], origin: Origin | None) -> None:
        if origin:
            adapter_files = origin.weights.files((), partial(self._files_of, origin))
        self._loaded().stage_adapter(digest, adapter_files)

    def commit_adapter(self, digest: str) -> None:
        self._loaded().commit_adapter(digest)

    def drop_adapter(self, digest: str) -> None:
        self._loaded().drop_adapter(digest)

    def tidy(self, keys: Collection[str]) -> None:
        """Drop what was staged and is not wanted."""
        if self._server:
            self._server.drop_staged_weights()
        files.keep_only(self._copies, keys, self._packed)

    def close(self) -> None:
        """Give back the stage's memory. The process stays, as the worker's does in sleep."""
        with self._loading:
            if self._server is None:
                return
            self._activity = "unloading", 0, 1
            server = weakref.ref(self._server)
            self._server.close()
            self._server = None
            computing.give_memory_back(server)
            self._activity = READY

    def _loaded(self) -> StageHost:
        if self._server is None:
            raise UnavailableError("the stage has no weights loaded")
        return self._server

    def _with_own_files(self, model: ModelDescription, origin: Origin | None) -> ModelDescription:
        if origin is None:
            return model
        model = replace(model, weight_files=self._model.weight_files)
        return files.with_weights(model, origin.weights, partial(self._files_of, origin), self._packed)

    def _files_of(self, origin: Origin, key: str) -> tuple[str, ...]:
        folder = self._copies / key
        if not files_in(folder):
            make_private(self._deployment.state)
            self._run(fetch_folder(origin.worker_address, self._deployment.trust, folder))
        return files_in(folder)


class Link(Protocol):
    """A way for one process to call the host in another. It can be sent to any process of the cluster."""

    def call(self, method: Callable[..., T], *arguments: object) -> T:
        """Wait for the result. Raise only `BatonError`s, and `UnavailableError` if the process is gone."""


@dataclass(frozen=True)
class PlacedStage:
    """What the controller tells a worker of one of its earlier stages."""

    link: Link
    is_beside_worker: bool  # on the same node
    num_local_stages: int  # how many of the worker's stages its node has


class RemoteStage:
    """The `StageHost` that the worker's engine calls."""

    def __init__(self, placed: PlacedStage, first_files: tuple[str, ...], worker_address: str) -> None:
        self._placed = placed
        self._first_files = first_files
        self._worker_address = worker_address

    def load(self, model: ModelDescription, config: EngineConfig, index: int) -> LoadedStage:
        origin = self._origin_of(model.weight_files)
        return self._call(StageProcessHost.load, model, origin, config, index, self._placed.num_local_stages)

    def stage_weights(self, model: ModelDescription) -> bool:
        return self._call(StageProcessHost.stage_weights, model, self._origin_of(model.weight_files))

    def commit_weights(self) -> dict[str, bytes]:
        return self._call(StageProcessHost.commit_weights)

    def stage_adapter(self, digest: str, files: tuple[str, ...]) -> None:
        self._call(StageProcessHost.stage_adapter, digest, files, self._origin_of(files))

    def commit_adapter(self, digest: str) -> None:
        self._call(StageProcessHost.commit_adapter, digest)

    def drop_adapter(self, digest: str) -> None:
        self._call(StageProcessHost.drop_adapter, digest)

    def tidy(self, keys: Collection[str]) -> None:
        self._call(StageProcessHost.tidy, keys)

    def close(self) -> None:
        with suppress(BatonError):
            self._call(StageProcessHost.close)

    def _origin_of(self, paths: tuple[str, ...]) -> Origin | None:
        if self._placed.is_beside_worker:
            return None
        return Origin(files.weights_in(paths, self._first_files), self._worker_address)

    def _call(
        self, method: Callable[Concatenate[StageProcessHost, P], T], /, *arguments: P.args, **keywords: P.kwargs
    ) -> T:
        assert not keywords, "a host's methods take their arguments by position"
        return self._placed.link.call(method, *arguments)


@dataclass(frozen=True)
class RemoteStages:
    """The `StageHosts` of a worker. The controller has started their processes already, and ends them."""

    trust: Trust
    stages: Sequence[RemoteStage]

    def start(self, config: EngineConfig) -> list[StageHost]:
        assert len(self.stages) == config.pipeline_parallel_size - 1
        return list(self.stages)
