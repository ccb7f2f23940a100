"""What the controller tells the routers."""

from dataclasses import dataclass, field
from typing import Literal

from baton.config import Role

# While paused, new requests wait. While asleep or draining, they are refused.
ClusterState = Literal["serving", "paused", "asleep", "draining"]
# What an update does with running requests.
UpdateMode = Literal["wait", "abort", "keep"]
# The parts of its memory that vLLM wakes one at a time. A cluster sleeps on until both have been named.
MEMORY_TAGS = ("weights", "kv_cache")

FIRST_VERSION = "0"  # of the weights that a cluster starts with
MAX_VERSION_LENGTH = 128


@dataclass(frozen=True)
class Member:
    """A worker. While it starts, it has no address."""

    id: str
    role: Role
    pid: int
    address: str
    max_batch_size: int = 1024
    draining: bool = False
    restarts: int = 0  # how often its process has been lost and started again
    restart_number: int = 0  # the `baton restart` whose code and settings it runs; 0 is the cluster's start


@dataclass(frozen=True)
class RouterEndpoint:
    """A router, and the addresses of its two front doors."""

    id: str
    pid: int
    http: str
    grpc: str

    @property
    def grpc_port(self) -> int:
        return int(self.grpc.rpartition(":")[2])


@dataclass(frozen=True)
class ControllerEndpoint:
    pid: int = 0
    epoch: int = 0  # one more for each controller that takes over
    address: str = ""


@dataclass(frozen=True)
class Restart:
    """A rolling one. Number 0 is the cluster's start."""

    number: int = 0
    state: Literal["running", "done", "failed"] = "done"
    error: str = ""


@dataclass(frozen=True)
class AdapterTemplate:
    """The chat template that an adapter was trained on, and the token with which it learned to end its turn."""

    source: str
    eos_token: str | None = None


@dataclass(frozen=True)
class View:
    """All that a router needs, so one that restarts has nothing to catch up on."""

    members: tuple[Member, ...]
    routers: tuple[RouterEndpoint, ...] = ()
    weights_version: str = FIRST_VERSION
    state: ClusterState = "serving"
    serial: int = 0  # a view that arrives after a later one, or one of a later controller, is dropped
    num_living_routers: int = 1  # they divide every worker
    controller: ControllerEndpoint = ControllerEndpoint()
    restart: Restart = Restart()
    weights_id: str = FIRST_VERSION  # a version's name may be used again
    adapters: dict[str, str] = field(default_factory=dict)  # each name's digest
    adapter_templates: dict[str, AdapterTemplate] = field(default_factory=dict)  # by name, of those that have one
