"""The state that a cluster is meant to have, and the changes that admin calls make to it.

A change says only what it wants, and never how to get there: that is the work of `loop.py` and `moves/`.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import ClassVar

from baton.config import ROLES, Role
from baton.deploy.staging import StoredAdapter, WeightSet
from baton.errors import InvalidRequestError
from baton.transport.members import MEMORY_TAGS, UpdateMode


@dataclass(frozen=True)
class ClusterSpec:
    """Everything about a running cluster that an admin call can change, as it is desired or as it has been reached."""

    counts: dict[Role, int] = field(default_factory=lambda: dict.fromkeys(ROLES, 0))  # of each role's workers
    restart_number: int = 0  # the restart whose code and settings every process runs; 0 is the cluster's start
    weights: WeightSet = WeightSet()
    adapters: dict[str, StoredAdapter] = field(default_factory=dict)  # by name
    sleeping_tags: frozenset[str] = frozenset()  # those of `MEMORY_TAGS` that no wake has named since the last sleep
    is_stopped: bool = False

    @property
    def is_asleep(self) -> bool:
        return bool(self.sleeping_tags)


class Queue(Enum):
    """The changes in one queue take effect one after another. Changes in different queues overlap."""

    RESIZES = auto()
    RESTARTS = auto()
    UPDATES = auto()
    ADAPTER_LOADS = auto()
    ADAPTER_UNLOADS = auto()  # an unload never waits, although a load may wait for a free slot
    SLEEP_AND_WAKE = auto()
    STOPS = auto()


@dataclass(eq=False)
class Change:
    """A change that the controller has accepted. Its `id` lets the caller ask any later controller how it ended."""

    id: str

    queue: ClassVar[Queue]
    title: ClassVar[str]  # for the log

    def apply(self, state: ClusterSpec) -> ClusterSpec:
        """Return `state` as it is once this change has been made."""
        raise NotImplementedError

    @property
    def keys(self) -> tuple[str, ...]:
        """Name the folders in the controller's store that this change brings along."""
        return ()

    @property
    def aborts_requests(self) -> bool:
        return False


@dataclass(eq=False)
class Resize(Change):
    """New numbers of workers. Users ask for a resize with the call `scale`, so messages to them say "scaling"."""

    counts: dict[Role, int]  # a role that is not named keeps its number of workers

    queue = Queue.RESIZES
    title = "scaling"

    def apply(self, state: ClusterSpec) -> ClusterSpec:
        return replace(state, counts=state.counts | self.counts)


@dataclass(eq=False)
class Start(Resize):
    """A cluster starts as a resize from no workers, which also waits for the routers."""


@dataclass(eq=False)
class RollingRestart(Change):
    number: int
    epoch: int  # of the controller that accepted it, which has to be replaced too

    queue = Queue.RESTARTS
    title = "the restart"

    def apply(self, state: ClusterSpec) -> ClusterSpec:
        return replace(state, restart_number=self.number)


@dataclass(eq=False)
class UpdateWeights(Change):
    key: str  # the folder in the store that has the new tensors
    version: str | None
    mode: UpdateMode
    is_partial: bool
    # The loop fills this in when the update's turn comes. A default version and the other tensors of a partial update
    # both depend on how the updates before it end.
    weights: WeightSet | None = None

    queue = Queue.UPDATES
    title = "the update of the weights"

    def apply(self, state: ClusterSpec) -> ClusterSpec:
        return replace(state, weights=self.weights or state.weights)

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key,)

    @property
    def aborts_requests(self) -> bool:
        return self.mode == "abort"


@dataclass(eq=False)
class LoadAdapter(Change):
    name: str
    adapter: StoredAdapter
    may_replace: bool

    queue = Queue.ADAPTER_LOADS
    title = "loading an adapter"

    def apply(self, state: ClusterSpec) -> ClusterSpec:
        return replace(state, adapters=state.adapters | {self.name: self.adapter})

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.adapter.key,)


@dataclass(eq=False)
class UnloadAdapter(Change):
    name: str

    queue = Queue.ADAPTER_UNLOADS
    title = "unloading an adapter"

    def apply(self, state: ClusterSpec) -> ClusterSpec:
        return replace(state, adapters={name: each for name, each in state.adapters.items() if name != self.name})


@dataclass(eq=False)
class Sleep(Change):
    abort: bool

    queue = Queue.SLEEP_AND_WAKE
    title = "going to sleep"

    def apply(self, state: ClusterSpec) -> ClusterSpec:
        return replace(state, sleeping_tags=frozenset(MEMORY_TAGS))

    @property
    def aborts_requests(self) -> bool:
        return self.abort


@dataclass(eq=False)
class Wake(Change):
    tags: frozenset[str]

    queue = Queue.SLEEP_AND_WAKE
    title = "waking"

    def apply(self, state: ClusterSpec) -> ClusterSpec:
        return replace(state, sleeping_tags=state.sleeping_tags - self.tags)


@dataclass(eq=False)
class Stop(Change):
    queue = Queue.STOPS
    title = "stopping"

    def apply(self, state: ClusterSpec) -> ClusterSpec:
        return replace(state, is_stopped=True)


def check_name_is_free(state: ClusterSpec, name: str, may_replace: bool, max_loras: int) -> None:
    """Refuse an adapter whose name is taken, or that would be one too many."""
    if name in state.adapters and not may_replace:
        raise InvalidRequestError(f"adapter {name!r} is loaded already: ask to replace it (load_inplace)")
    if name not in state.adapters and len(state.adapters) >= max_loras:
        raise InvalidRequestError(f"--max-loras is {max_loras}, and that many adapters are loaded")
