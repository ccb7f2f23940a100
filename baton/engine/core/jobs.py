"""The requests that the engine holds, and the events that it reports about them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from baton.engine.core.logits import LogitsBuffer
from baton.engine.core.scheduler import Scheduler, Sequence, SequenceGroup
from baton.engine.sampling.constraints import Constraints
from baton.engine.speculation.pace import Pace
from baton.errors import BatonError
from baton.outputs import Piece, Sample
from baton.requests.builder import Request
from baton.requests.search import Search
from baton.requests.stopping import StopCriteria


@dataclass(frozen=True)
class Reserved:
    """The blocks to fetch into. The engine leaves them alone until it hears how the fetch ended."""

    first_block: int
    block_ids: list[int]


@dataclass(frozen=True)
class PromptComputed:
    num_cached: int


@dataclass(frozen=True)
class Prefilled:
    """The engine holds these blocks until the job is aborted."""

    first_tokens: list[Sample]
    block_ids: list[int]
    num_cached: int


@dataclass(frozen=True)
class Ended:
    error: BatonError | None = None


Event = Piece | Reserved | PromptComputed | Prefilled | Ended


@dataclass(eq=False)
class Job:
    """Once it is submitted, only the engine's thread touches it."""

    id: int
    request: Request
    criteria: StopCriteria
    search: Search | None  # None on a context worker, which stops at the first token
    remote: bool
    constraints: Constraints | None
    receive: Callable[[list[Event]], None]
    num_computed: int = 0  # prompt tokens
    num_scored: int = 0  # prompt rows already reported, which a preemption must not repeat
    # By choice or beam:
    forks: dict[int, Constraints] = field(default_factory=dict)
    buffers: dict[int, LogitsBuffer] = field(default_factory=dict)
    paces: dict[int, Pace] = field(default_factory=dict)
    beam_rows: list[np.ndarray] = field(default_factory=list)  # by step after the first: [width, vocabulary]

    def constraints_of(self, choice: int) -> Constraints | None:
        if self.constraints and choice not in self.forks:
            self.forks[choice] = self.constraints.fork()
        return self.forks.get(choice)

    def live_sequences(self) -> list[Sequence]:
        """Empty before the first token."""
        if not (self.search and self.search.started):
            return []
        return [Sequence(self.request.prompt_ids + choice.token_ids, choice.index) for choice in self.search.live]


class Jobs:
    """Owns the open jobs and their unsent events. A job is open exactly as long as the scheduler has its groups."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._open: dict[int, Job] = {}
        self._unsent: dict[Job, list[Event]] = {}

    def add(self, job: Job) -> None:
        params = job.request.params
        sequences = job.live_sequences()
        group = SequenceGroup(
            job_id=job.id,
            prompt_ids=job.request.prompt_ids,
            sequences=sequences,
            width=params.width,
            lockstep=params.use_beam_search,
            remote=job.remote,
            reuse=bool(sequences) or not params.scores_prompt,
            cache_salt=params.cache_salt,
            priority=params.priority,
        )
        self._open[job.id] = job
        self._scheduler.add(group)

    def of(self, group: SequenceGroup) -> Job:
        return self._open[group.job_id]

    def is_open(self, job_id: int) -> bool:
        return job_id in self._open

    def end(self, job_id: int, error: BatonError | None = None) -> None:
        """Free all that the job holds. It may have ended already."""
        if job := self._open.pop(job_id, None):
            for group in list(self._scheduler.groups_of(job_id)):
                self._scheduler.remove(group)
            job.buffers.clear()
            self.emit(job, [Ended(error)])

    def emit(self, job: Job, events: Iterable[Event]) -> None:
        self._unsent.setdefault(job, []).extend(events)

    def take_events(self) -> dict[Job, list[Event]]:
        events = self._unsent
        self._unsent = {}
        return events
