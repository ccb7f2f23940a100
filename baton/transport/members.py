"""What the controller tells the routers, and what they report back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from baton.config import Role

# While paused, new requests wait. While asleep or draining, they are refused.
ClusterState = Literal["serving", "paused", "asleep", "draining"]
# What an update or sleep does with running requests.
UpdateMode = Literal["wait", "abort", "keep"]
# The parts of its memory that vLLM wakes one at a time. A cluster sleeps on until both have been named.
MEMORY_TAGS = ("weights", "kv_cache")

FIRST_VERSION = "0"  # of the weights that a cluster starts with
MAX_VERSION_LENGTH = 128

# The version of all that a cluster's processes share: the deployment, the journal and the calls between them.
# Raise it when a process of the new code could no longer join a cluster that the old code started.
FORMAT_VERSION = 3
UPGRADE_ADVICE = (
    "the Baton that is now installed cannot join a cluster that another version started: install that version again, "
    "so that lost processes can be replaced, and upgrade through a second cluster, as docs/deploy.md describes"
)


@dataclass(frozen=True)
class StageMember:
    """Where one stage of a worker runs. While the worker starts, the pid is 0."""

    host: str
    pid: int


@dataclass(frozen=True)
class Member:
    """A worker, as the routers know it. While it starts, it has no address."""

    id: str
    role: Role
    pid: int
    address: str
    max_batch_size: int = 1024
    draining: bool = False
    restarts: int = 0  # how often its process has been lost and started again
    restart_number: int = 0  # the `baton restart` whose code and settings it runs; 0 is the cluster's start
    has_unlike_successor: bool = False  # it has to leave before a worker with other arithmetic can start
    stages: tuple[StageMember, ...] = ()  # from the first to the last, if it has several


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
    """The status of a rolling restart. Number 0 is the cluster's start."""

    number: int = 0
    state: Literal["running", "done", "failed"] = "done"
    error: str = ""
    progress: str = ""  # one line for the operator, while it runs


@dataclass(frozen=True)
class AdapterTemplate:
    """The chat template that an adapter was trained on, and the token with which it learned to end its turn."""

    source: str
    eos_token: str | None = None


@dataclass(frozen=True)
class View:
    """A view holds all that a router needs, so a router that restarts has nothing to catch up on."""

    members: tuple[Member, ...]
    routers: tuple[RouterEndpoint, ...] = ()
    weights_version: str = FIRST_VERSION
    state: ClusterState = "serving"
    mode: UpdateMode = "wait"  # what becomes of the requests that stand in the way of a pause or of sleep
    serial: int = 0  # a view that arrives after a later one, or one of a later controller, is dropped
    num_living_routers: int = 1  # each admits requests to its share of every worker
    controller: ControllerEndpoint = ControllerEndpoint()
    restart: Restart = Restart()
    weights_id: str = FIRST_VERSION  # tells the weights apart, since a version's name may be used again
    adapters: dict[str, str] = field(default_factory=dict)  # each name's digest
    adapter_templates: dict[str, AdapterTemplate] = field(default_factory=dict)  # by name, of those that have one
    # By name, of the adapters that change the vision tower, and so take no images: one tensor that changes it.
    adapter_tower_tensors: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RouterReport:
    """What still stands between a router and its view. The controller's next move waits for the part that it needs."""

    num_requests: int = 0  # that have to end or pause before the view's state holds
    num_unkeepable: int = 0  # of those, the ones that could not go on under new weights
    unreached_workers: frozenset[str] = frozenset()  # the addresses of those that should serve, and do not answer yet
    busy_workers: frozenset[str] = frozenset()  # the addresses of draining workers that requests still need
    old_adapters: frozenset[str] = frozenset()  # the digests that the view has dropped, and that requests still run on

    @property
    def is_clear(self) -> bool:
        return self == RouterReport()

    @classmethod
    def sum(cls, reports: Sequence[Self]) -> Self:
        return cls(
            num_requests=sum(each.num_requests for each in reports),
            num_unkeepable=sum(each.num_unkeepable for each in reports),
            unreached_workers=frozenset().union(*(each.unreached_workers for each in reports)),
            busy_workers=frozenset().union(*(each.busy_workers for each in reports)),
            old_adapters=frozenset().union(*(each.old_adapters for each in reports)),
        )
