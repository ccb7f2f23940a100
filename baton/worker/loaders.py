"""Which module builds each backend. It is imported only when asked for."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol, cast

from baton.config import EngineConfig, Role
from baton.models import heads
from baton.models.architecture import Architecture
from baton.models.description import ModelDescription, Progress
from baton.models.stages import Stage
from baton.worker.backend import Backend
from baton.worker.cores import BusyFlag
from baton.worker.stages import StageHosts

_LOADERS = {"native": "baton.engine.loading", "tensorrt_llm": "baton.trtllm.loading"}
_DESCRIBERS = _LOADERS | {"native": "baton.models.hub"}  # so that the launcher imports no kernels


class Loader(Protocol):
    def size_pool(
        self,
        config: EngineConfig,
        model: ModelDescription,
        draft: ModelDescription | None,
        num_workers: int,
        stages: Sequence[Stage] = (),
    ) -> EngineConfig:
        """Fill in what depends on the machine, for one of `num_workers` that share its memory or its GPU.

        It runs in the worker's process before any of them loads. `max_model_len` is then always set.
        `stages` are those of the worker that take this memory. By default, all do.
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
        host: str = ...,
        stages: StageHosts | None = ...,
        num_local_stages: int | None = ...,
    ) -> Backend:
        """`host` is the worker's address in the cluster.

        `stages` hosts its earlier stages, if it has any. This machine has `num_local_stages` of all its stages.
        """


def loader_of(config: EngineConfig) -> Loader:
    return cast(Loader, importlib.import_module(_LOADERS[config.backend]))


def describe_model(
    name: str,
    config: EngineConfig,
    revision: str | None = None,
    check: Callable[[Architecture], None] = lambda _: None,
) -> ModelDescription:
    """Fetch the model if need be, and refuse what the backend would run wrongly.

    `check` sees what Baton's own engine would compute, before the weights are fetched.
    """
    describe = importlib.import_module(_DESCRIBERS[config.backend]).describe
    native: dict[str, object] = {}
    if config.backend == "native":
        native = {
            "max_model_len": config.max_model_len,
            "check": check,
            "reads_kv_scales": config.kv_dtype == "fp8",
            "takes_images": not config.language_model_only,
        }
    return cast(ModelDescription, describe(name, config.load_format != "dummy", revision, **native))


def describe_draft(config: EngineConfig, model: ModelDescription, commit: str | None = None) -> ModelDescription | None:
    """The trained drafter that the options name, if any. It never has a tower."""
    if config.speculation == "mtp":
        return heads.describe_mtp(model, config.max_model_len)
    if config.draft_model and config.speculation == "eagle3":
        return heads.describe_eagle3(config.draft_model, model, config.max_model_len, commit)
    if config.draft_model:
        return describe_model(config.draft_model, replace(config, language_model_only=True), commit)
    return None
