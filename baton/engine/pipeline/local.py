"""A worker's earlier stages as its own child processes, for when nothing else places them."""

import threading
from typing import Any

from baton.config import EngineConfig
from baton.engine.children import Children
from baton.engine.pipeline.server import StageServer
from baton.errors import StartupError
from baton.models.description import ModelDescription
from baton.transport.trust import Trust
from baton.worker.stages import LoadedStage, StageHost


class ChildStages:
    """`StageHosts` on this machine. The worker keeps its first GPUs, and the stages take the next ones."""

    def __init__(self) -> None:
        self.trust = Trust.mint(tls=False)  # they listen only on loopback

    def start(self, config: EngineConfig) -> list[StageHost]:
        count = config.pipeline_parallel_size
        first = _first_gpu(config)
        return [ChildStage(self.trust, count, first + place * config.tensor_parallel_size) for place in range(1, count)]


def _first_gpu(config: EngineConfig) -> int:
    """Return the GPU at which the worker's own stage starts. A worker on a CPU must not import torch to ask."""
    if config.device != "cuda":
        return 0
    import torch

    return torch.cuda.current_device()


class ChildStage:
    """Passes each call of a `StageHost` to the `StageServer` in a child."""

    def __init__(self, trust: Trust, num_local_stages: int, first_gpu: int) -> None:
        self.child = Children(1, [])
        self._calling = threading.Lock()
        self.child.build(StageServer, [(trust, "127.0.0.1", num_local_stages, first_gpu)])

    def load(self, model: ModelDescription, config: EngineConfig, index: int) -> LoadedStage:
        with self._calling:
            self._result()  # of building the server
        loaded: LoadedStage = self._call(StageServer.load, model, config, index)
        return loaded

    def stage_weights(self, model: ModelDescription) -> bool:
        return bool(self._call(StageServer.stage_weights, model))

    def commit_weights(self) -> dict[str, bytes]:
        return dict(self._call(StageServer.commit_weights))

    def stage_adapter(self, digest: str, files: tuple[str, ...]) -> None:
        self._call(StageServer.stage_adapter, digest, files)

    def commit_adapter(self, digest: str) -> None:
        self._call(StageServer.commit_adapter, digest)

    def drop_adapter(self, digest: str) -> None:
        self._call(StageServer.drop_adapter, digest)

    def close(self) -> None:
        self.child.dismiss()  # this ends any call that is under way
        with self._calling:
            self.child.close()

    def _call(self, method: Any, *arguments: Any) -> Any:
        with self._calling:
            return self._result(method.__name__, *arguments)

    def _result(self, *call: Any) -> Any:
        try:
            if call:
                self.child.call(*call)
            return self.child.results()[0]
        except (EOFError, OSError) as error:
            raise StartupError("the process of a stage has died") from error
