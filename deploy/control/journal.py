"""The journal: everything that a controller passes on to the next one.

The dataclasses here and in `changes.py` are its schema. `encoding.py` stores them by their fields' names, so a new
field needs only a default. Any other change to them needs a new `FORMAT_VERSION`.
"""

import logging
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TypeVar

from baton import errors
from baton.config import ClusterConfig, EngineConfig, Role
from baton.config.engine import ComputeDtype
from baton.deploy.control.changes import Change, ClusterSpec, Queue, RollingRestart, Start
from baton.deploy.control.nodes import Demand, Node
from baton.deploy.control.processes import encoding
from baton.deploy.control.processes.runtime import Reservation, Runtime
from baton.deploy.deployment import Deployment
from baton.deploy.hosts.worker import Loaded
from baton.deploy.staging import StoredAdapter
from baton.errors import BatonError
from baton.models.description import ModelDescription
from baton.router.intake.intake import IntakeSetup
from baton.transport.members import FIRST_VERSION, Restart, RouterEndpoint
from baton.transport.trust import Certificate

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=Change)

# A caller that lost its connection asks again within seconds, and a cluster makes at most a few changes a second.
_MAX_OUTCOMES = 256
_MAX_ERROR_LENGTH = 2000  # an error can quote what its caller sent


class Phase(Enum):
    """Where the cluster stands between serving, switching its weights, sleeping and stopping."""

    SERVING = "serving"
    PAUSING = "pausing"  # new requests wait, while running ones finish, abort or pause
    SWITCHING = "switching"  # no request runs, and the workers load the desired weights
    FALLING_ASLEEP = "falling asleep"  # new requests are refused, while running ones finish or abort
    ASLEEP = "asleep"  # the workers give their memory back
    WAKING = "waking"  # the workers load their weights again
    DRAINING = "draining"  # new requests are refused, while running ones get `--drain-timeout` to finish
    STOPPED = "stopped"  # every process is ended


@dataclass
class StageRecord:
    """One of a worker's earlier stages. `WorkerRecord` has the same fields for the last stage."""

    node: Node
    local_index: int | None = None
    reservation: Reservation | None = None
    actor_name: str = ""
    pid: int = 0


@dataclass
class WorkerRecord:
    """A worker, through all the processes that it has one after another."""

    id: str
    demand: Demand
    node: Node
    port: int  # 0 unless the config fixes the worker's address
    restart_number: int
    local_index: int | None = None  # among the workers and stages of its node
    reservation: Reservation | None = None
    engine: EngineConfig | None = None  # with its pool sized
    loaded: Loaded | None = None
    actor_name: str = ""
    pid: int = 0
    address: str = ""
    is_up: bool = False  # its process has all that it needs to serve, and the routers have its address
    is_draining: bool = False  # it gets no new requests, and leaves once its last one has ended
    has_unlike_successor: bool = False  # it has to leave before a worker with other arithmetic can start
    num_losses: int = 0
    earlier_stages: list[StageRecord] = field(default_factory=list)

    @property
    def stages(self) -> list["StageRecord | WorkerRecord"]:
        """List where each stage runs. The last one runs in the worker's own process."""
        return [*self.earlier_stages, self]

    def num_stages_on(self, node: Node) -> int:
        return sum(stage.node.id == node.id for stage in self.stages)


class RouterStage(Enum):
    DOWN = "down"  # it has no process, or its process is still importing
    OPENING = "opening"  # it has been told to listen, so it may have requests
    UP = "up"
    LEAVING = "leaving"  # a successor listens on its ports, and it only finishes its requests


@dataclass
class RouterRecord:
    """A router, through all the processes that it has one after another."""

    id: str
    node: Node
    port: int
    grpc_port: int
    restart_number: int = 0
    stage: RouterStage = RouterStage.DOWN
    is_successor: bool = False  # a restart is starting it beside the router that has the same id
    actor_name: str = ""
    endpoint: RouterEndpoint | None = None


@dataclass(frozen=True)
class FixedAddress:
    """An address at which the config wants a worker of this role to listen."""

    role: Role
    ip: str
    port: int


@dataclass(frozen=True)
class Outcome:
    """How a change ended."""

    weights_version: str
    restart_number: int
    error_type: type[BatonError] | None = None
    error_message: str = ""

    def raise_error(self) -> None:
        if self.error_type:
            raise self.error_type(self.error_message)


@dataclass
class Journal:
    """The control loop saves this at the end of each turn, before any process or caller hears of what it holds.

    The desired state is not stored: it is `reached` with the changes that are under way applied to it. So a change that
    fails needs no undoing. It leaves `changes`, the desired state is as before, and the loop moves back to that.
    """

    reached: ClusterSpec = field(default_factory=ClusterSpec)  # with every change that has succeeded
    changes: list[Change] = field(default_factory=list)  # those that have not ended, oldest first
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # of the latest changes that have ended, by id
    phase: Phase = Phase.SERVING
    workers: list[WorkerRecord] = field(default_factory=list)
    routers: list[RouterRecord] = field(default_factory=list)
    latest_restart: Restart = Restart()
    retiring_adapters: set[StoredAdapter] = field(default_factory=set)  # replaced or unloaded, but perhaps still in use
    used_versions: set[str] = field(default_factory=lambda: {FIRST_VERSION})
    fixed_addresses: tuple[FixedAddress, ...] = ()
    # The first workers fix both lengths, so that no answer depends on which worker gives it.
    sized_max_model_len: int | None = None  # what every worker's pool is sized for
    served_max_model_len: int | None = None  # what the routers accept; a backend may find as it loads that less fits
    cpu_compute_dtype: ComputeDtype | None = None  # the first workers on CPUs fix it too, for the same reason
    # The first fingerprint that a worker gave, by the weights' id and its processor.
    first_fingerprints: dict[tuple[str, str], str] = field(default_factory=dict)
    num_workers_awaiting_nodes: int = 0  # that the autoscaler wants, and for which it has asked the runtime for nodes

    @property
    def changes_under_way(self) -> list[Change]:
        """List the oldest change of each queue. The others wait for their turn."""
        oldest: dict[Queue, Change] = {}
        for change in self.changes:
            oldest.setdefault(change.queue, change)
        return list(oldest.values())

    @property
    def desired(self) -> ClusterSpec:
        state = self.reached
        for change in self.changes_under_way:
            state = change.apply(state)
        return state

    def under_way(self, kind: type[C]) -> C | None:
        return next((change for change in self.changes_under_way if isinstance(change, kind)), None)

    def restart_number_for(self, own_number: int) -> int:
        """Choose the settings for the next process of a worker or router, which so far has run those of `own_number`.

        It gets the settings of a restart that is under way only if that restart has brought it in. So settings that do
        not work are tried on one process at a time, and none that starts after the restart has failed gets them.
        """
        if own_number == self.desired.restart_number:
            return own_number
        return self.reached.restart_number

    def processes_in_service(self) -> tuple[list[str], list[Reservation]]:
        """Name the actors and reservations that a new controller keeps. All others were still starting."""
        stages = [stage for record in self.workers if record.is_up for stage in record.stages]
        routers = [record for record in self.routers if record.stage is not RouterStage.DOWN]
        actor_names = [stage.actor_name for stage in stages] + [record.actor_name for record in routers]
        return actor_names, [stage.reservation for stage in stages if stage.reservation]

    def has_seen(self, change_id: str) -> bool:
        return change_id in self.outcomes or any(change.id == change_id for change in self.changes)

    def finish(self, change: Change) -> None:
        """Record that the cluster has reached what `change` wanted."""
        self.changes.remove(change)
        self.reached = change.apply(self.reached)
        if isinstance(change, RollingRestart):
            self.latest_restart = Restart(change.number, "done")
        self._remember(change.id, Outcome(self.reached.weights.version, self.latest_restart.number))

    def fail(self, change: Change, error: BaseException) -> None:
        """Give up `change`, unless it has ended already."""
        if change not in self.changes:
            return
        self.changes.remove(change)
        if not isinstance(change, Start):  # the launcher prints that error
            logger.error("%s failed: %s", change.title, error)
        if isinstance(change, RollingRestart):
            self.latest_restart = Restart(change.number, "failed", str(error))
            error = errors.type_of(error)(f"the restart has stopped: {error}")
        self.refuse(change.id, error)

    def refuse(self, change_id: str, error: BaseException) -> None:
        """Record `error` as the outcome of an id that has none, so that no change with this id is accepted later."""
        if not self.has_seen(change_id):
            outcome = Outcome(
                weights_version=self.reached.weights.version,
                restart_number=self.latest_restart.number,
                error_type=errors.type_of(error),
                error_message=str(error)[:_MAX_ERROR_LENGTH],
            )
            self._remember(change_id, outcome)

    def _remember(self, change_id: str, outcome: Outcome) -> None:
        self.outcomes[change_id] = outcome
        if len(self.outcomes) > _MAX_OUTCOMES:
            del self.outcomes[next(iter(self.outcomes))]


def read_journal(runtime: Runtime) -> Journal:
    """Return what the previous controller saved last. The first controller gets the journal of an empty cluster."""
    saved = runtime.read("journal")
    return Journal() if saved is None else encoding.decode(saved, Journal)


@dataclass(frozen=True)
class _Settings:
    """The parts of a `Deployment` that a restart can change."""

    config: ClusterConfig
    draft: ModelDescription | None
    intake: IntakeSetup
    certificate: Certificate | None


class Deployments:
    """Gives the deployment of each restart that new processes may still be started for.

    A restart's settings are saved apart from the journal, because they can hold megabytes and change rarely.
    """

    def __init__(self, first: Deployment, runtime: Runtime) -> None:
        self.first = first
        self._runtime = runtime
        saved = runtime.read("settings")
        self._settings: dict[int, _Settings] = {} if saved is None else encoding.decode(saved, dict)

    def of_restart(self, number: int) -> Deployment:
        if number == 0:
            return self.first
        settings = self._settings[number]
        return replace(
            self.first,
            config=settings.config,
            draft=settings.draft,
            intake=settings.intake,
            certificate=settings.certificate,
            restart_number=number,
        )

    def add(self, number: int, deployment: Deployment, present_number: int) -> None:
        """Save a new restart's settings. The present ones stay too, since the restart may fail."""
        self._settings = {each: settings for each, settings in self._settings.items() if each == present_number}
        self._settings[number] = _Settings(
            config=deployment.config,
            draft=deployment.draft,
            intake=deployment.intake,
            certificate=deployment.certificate,
        )
        self._runtime.write("settings", encoding.encode(self._settings))
