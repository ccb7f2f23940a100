"""How a worker reaches the processes of its other stages, whoever has started them.

The worker's own process computes the last stage, so its engine has the logits at hand. Each earlier stage is a process
of its own: a child of the worker, or an actor that Ray has placed on any node. Steps and KV reach it over gRPC, under
the cluster's trust. The rare calls that load or change it are those of `StageHost`.
"""

from dataclasses import dataclass
from typing import Protocol

from baton.config import EngineConfig
from baton.config.arithmetic import Arithmetic
from baton.models.description import ModelDescription
from baton.transport.trust import Trust


@dataclass(frozen=True)
class LoadedStage:
    address: str  # of its gRPC server
    digests: dict[str, bytes]  # of its tensors
    sample: str  # of all the model's tensors, as its node has them
    arithmetic: Arithmetic  # which tells its processor and its build


class StageHost(Protocol):
    """One earlier stage. Each call waits for its result, and any thread may make one.

    Files are named as on the worker's own node. A host on another node finds or fetches its own copies.
    """

    def load(self, model: ModelDescription, config: EngineConfig, index: int) -> LoadedStage:
        """Load stage `index` of a sized config, compile its kernels, and start serving it."""

    def stage_weights(self, model: ModelDescription) -> bool:
        """Prepare an update while steps go on. Return false if that needs more memory than is free."""

    def commit_weights(self) -> dict[str, bytes]:
        """Switch to the staged weights while no step is under way. Return the new digests."""

    def stage_adapter(self, digest: str, files: tuple[str, ...]) -> None: ...

    def commit_adapter(self, digest: str) -> None: ...

    def drop_adapter(self, digest: str) -> None: ...

    def close(self) -> None:
        """Give back all that the stage holds. It never raises, even if the process is gone."""


class StageHosts(Protocol):
    @property
    def trust(self) -> Trust:
        """What the stages' servers ask of a caller."""

    def start(self, config: EngineConfig) -> list[StageHost]:
        """Return a host for each stage but the last. None of them outlives the worker's process."""
