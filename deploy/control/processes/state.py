"""What the controller knows of a worker, and what the worker should have."""

import asyncio
from dataclasses import dataclass
from enum import Enum, auto

from baton.config import EngineConfig, Role
from baton.deploy.control.changes import Change
from baton.deploy.control.journal import WorkerRecord
from baton.deploy.control.processes.supervision import Process
from baton.deploy.hosts.stage import StageProcessHost
from baton.deploy.hosts.worker import WorkerHost
from baton.deploy.staging import StoredAdapter, WeightSet
from baton.errors import UnavailableError
from baton.transport.members import Member, StageMember


@dataclass(frozen=True)
class Target:
    """What every worker should have now."""

    weights: WeightSet | None  # None in sleep
    weights_change: Change | None  # the update or wake that fails if a worker cannot load them
    staged: WeightSet | None  # what to get ready while the worker still serves
    staging_change: Change | None  # the update that is under way
    adapters: frozenset[StoredAdapter]
    adapters_change: Change | None  # the load that fails if a worker cannot take them
    keys: frozenset[str]  # of the folders that are needed; a worker may delete its copies of the others


class Unknown(Enum):
    """A process is being changed, failed to change, or has not yet told this controller what it has."""

    UNKNOWN = auto()


@dataclass
class Contents:
    """What the controller knows a worker's process to hold. The defaults are those of a new process."""

    weights: WeightSet | Unknown | None = None
    adapters: frozenset[StoredAdapter] | Unknown = frozenset()
    staged: WeightSet | None = None
    kept_keys: frozenset[str] | Unknown = Unknown.UNKNOWN
    last_tried: WeightSet | None = None  # the weights that it last began to load
    knows_controller: bool = True


class Worker:
    """A worker's record in the journal, and all that the next controller has to find out again."""

    def __init__(self, record: WorkerRecord, is_arriving: bool = False) -> None:
        self.record = record
        self.is_arriving = is_arriving  # a resize or a restart is adding it, and it is not in the journal yet
        self.process: Process[WorkerHost] | None = None
        self.stage_processes: list[Process[StageProcessHost]] = []  # of its earlier stages
        self.stage_processors: tuple[str, ...] = ()  # of the same, once they have loaded
        self.contents = Contents()
        self.step: asyncio.Task[None] | None = None
        self.keys_of_step: frozenset[str] = frozenset()  # folders that have to stay until the step ends
        self.step_error: BaseException | None = None
        self.num_failed_starts = 0  # in a row
        self.failed_weights: WeightSet | None = None  # with which its latest new process failed to start
        self.why_it_failed = ""

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def role(self) -> Role:
        return self.record.demand.role

    @property
    def fault(self) -> BaseException | None:
        """Tell why the worker needs new processes, if it does. The loss of any stage is the loss of the worker."""
        for index, process in enumerate(self.stage_processes):
            if process.loss is not None:
                node = self.record.earlier_stages[index].node
                return UnavailableError(f"its stage {index} on {node.ip} is lost: {process.loss}")
        if self.step_error is None and self.process and self.process.loss is not None:
            return UnavailableError(self.process.loss)
        return self.step_error

    @property
    def own_process(self) -> Process[WorkerHost]:
        assert self.process, "a step is cancelled when its worker loses its process"
        return self.process

    def has_caught_up(self, target: Target) -> bool:
        if self.process is None or self.fault or self.contents.weights != target.weights:
            return False
        if target.weights is None:
            return self.step is None  # a process that is still starting has no weights either
        return self.contents.adapters == target.adapters

    def has_adapter(self, adapter: StoredAdapter) -> bool:
        return not isinstance(self.contents.adapters, Unknown) and adapter in self.contents.adapters

    def member(self) -> Member:
        record = self.record
        stages = [StageMember(each.node.ip, each.pid if record.is_up else 0) for each in record.stages]
        return Member(
            id=record.id,
            role=self.role,
            pid=record.pid if record.is_up else 0,
            address=record.address if record.is_up else "",
            max_batch_size=(record.engine or EngineConfig).max_batch_size,
            draining=record.is_draining,
            restarts=record.num_losses,
            restart_number=record.restart_number,
            has_unlike_successor=record.has_unlike_successor,
            stages=tuple(stages) if record.earlier_stages else (),
        )
