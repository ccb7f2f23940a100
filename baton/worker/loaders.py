"""Which module builds each backend. It is imported only when asked for."""

import importlib
from typing import Protocol, cast

from baton.config import EngineConfig, Role
from baton.models.description import ModelDescription, Progress
from baton.worker.backend import Backend
from baton.worker.cores import BusyFlag

_LOADERS = {"native": "baton.engine.loading", "tensorrt_llm": "baton.trtllm.loading"}
_DESCRIBERS = _LOADERS | {"native": "baton.models.hub"}  # so that the launcher imports no kernels


class Loader(Protocol):
    def size_pool(
        self, config: EngineConfig, model: ModelDescription, draft: ModelDescription | None, num_workers: int
    ) -> EngineConfig:
        """Fill in what depends on the machine, for one of `num_workers` that share its memory or its GPU.

        It runs in the worker's process before any of them loads. `max_model_len` is then always set.
        """

    def check_update(self) -> None:
        """Refuse a weight update, if this backend cannot load one."""

    def load_backend(
        self,
        role: Role,
        model: ModelDescription,
        config: EngineConfig,
        draft: ModelDescription | None,
        busy_flag: BusyFlag | None,
        progress: Progress,
    ) -> Backend: ...


def loader_of(config: EngineConfig) -> Loader:
    return cast(Loader, importlib.import_module(_LOADERS[config.backend]))


def describe_model(name: str, config: EngineConfig) -> ModelDescription:
    """Fetch the model if need be, and refuse what the backend would run wrongly."""
    describe = importlib.import_module(_DESCRIBERS[config.backend]).describe
    return cast(ModelDescription, describe(name, with_weights=config.load_format != "dummy"))
