"""The requests that the engine holds, and the events that it reports about them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from baton.engine.core.beams import BeamCollector
from baton.engine.core.collectors import Collector
from baton.engine.core.scheduler import GroupStatus, Scheduler, SequenceGroup
from baton.engine.core.tables import Sequence, Wanted
from baton.engine.images.prompt import PromptImages
from baton.engine.runner import Fence
from baton.engine.sampling.constraints import Constraints
from baton.engine.sampling.sampler import Draw
from baton.errors import BatonError
from baton.outputs import Piece, Sample
from baton.requests.builder import Request
from baton.requests.choices import Search, StopCriteria


class LeaseKind(Enum):
    HANDOFF = auto()  # the blocks can be read once the whole prompt is computed
    EARLY = auto()  # the same, but each full block can be read as soon as it is computed
    PREFIX = auto()  # a context worker reads the start of its next prompt, which it could also compute


@dataclass(eq=False)
class Lease:
    """Another worker's right to read the blocks of a job's prompt.

    A lease ends with its job. The engine also revokes an `EARLY` lease when it preempts the prompt, and a `PREFIX`
    lease when it has run out of room. So a read counts only if the lease `is_valid` after it.
    """

    kind: LeaseKind
    num_ready: int = 0  # blocks that were reported before the prompt was done
    is_valid: bool = True  # it turns false before any block is written again, and any thread may read it


@dataclass(frozen=True)
class Reserved:
    """The blocks to import into. The engine leaves them alone until `Engine.end_import`."""

    wanted: list[Wanted]
    num_cached: int  # the tokens that need not be computed even if the import fails


@dataclass(frozen=True)
class PromptComputed:
    num_cached: int


@dataclass(frozen=True)
class BlocksReady:
    """An early lease has more blocks. They are written once `wait` returns."""

    lease: Lease
    block_ids: list[int]  # all of the first cache's so far
    wait: Fence


@dataclass(frozen=True)
class LeaseRevoked:
    """A preemption has taken the blocks of an early lease. The prompt is computed again, under a new lease."""


@dataclass(frozen=True)
class Prefilled:
    """A leased prompt is computed. The engine keeps its blocks until the job is aborted."""

    lease: Lease
    block_ids: list[list[int]]  # the live ones, by cache
    first_tokens: list[Sample]
    num_cached: int


@dataclass(frozen=True)
class Ended:
    error: BatonError | None = None


Event = Piece | Reserved | PromptComputed | BlocksReady | LeaseRevoked | Prefilled | Ended


@dataclass(eq=False, slots=True, weakref_slot=True)
class Job:
    """A request inside the engine. Once it is submitted, only the engine's thread changes it.

    A job with a `lease` stops after its first tokens. A job with a `search` decodes to the end. A job that imports
    early has neither until its first tokens come, with `Engine.give_search`.
    """

    id: int
    request: Request
    criteria: StopCriteria
    constraints: Constraints | None  # as they are after the prompt
    receive: Callable[[list[Event]], None]  # the backend calls it with the job's events, on the event loop
    search: Search | None = None
    lease: Lease | None = None
    num_to_import: int = 0  # tokens at its start whose KV comes from another worker or from a tier
    images: PromptImages | None = None
    # The engine fills in the rest.
    collectors: list[Collector] = field(default_factory=list)
    beams: BeamCollector | None = None
    num_computed: int = 0  # prompt tokens that were neither cached nor imported
    _draws: dict[int, Draw] = field(default_factory=dict)  # by choice
    _forks: dict[int, Constraints] = field(default_factory=dict)  # by choice
    # These follow from the fields above.
    num_prompt: int = field(init=False)
    max_length: int = field(init=False)  # of a sequence, with its prompt
    _has_edits: bool = field(init=False)

    def __post_init__(self) -> None:
        assert self.criteria.max_tokens is not None
        self.num_prompt = len(self.request.prompt_ids)
        self.max_length = self.num_prompt + self.criteria.max_tokens
        self._has_edits = bool(self.constraints and self.constraints.has_edits)

    def constraints_of(self, choice: int) -> Constraints | None:
        if self.constraints and choice not in self._forks:
            self._forks[choice] = self.constraints.fork()
        return self._forks.get(choice)

    def first_draws(self, row: int) -> list[Draw]:
        """Return a draw for the first token of each independent choice. All come from the prompt's last row."""
        params = self.request.params
        draws = [Draw(row, params, choice, position=0) for choice in range(params.width)]
        if self.constraints:
            self.constraints.constrain_first(draws, self.request.prompt_ids)
        return draws

    def next_draw(self, sequence: Sequence, row: int) -> Draw:
        """Return an independent choice's draw, brought up to date for its next token."""
        token_ids = sequence.token_ids
        draw = self._draws.get(sequence.choice) or self._new_draw(sequence.choice)
        draw.row = row
        draw.position = len(token_ids) - self.num_prompt
        if draw.penalties:
            draw.penalties.read(token_ids)
        if self._has_edits:
            draw.edits = self._forks[sequence.choice].edits(token_ids)
        return draw

    def _new_draw(self, choice: int) -> Draw:
        constraints = self.constraints_of(choice)
        penalties = constraints.penalties if constraints else None
        self._draws[choice] = Draw(0, self.request.params, choice, position=0, penalties=penalties)
        return self._draws[choice]

    def release(self) -> None:
        """Give up all that takes memory on the device, since the job's call may refer to it for a while yet."""
        self.collectors = []
        self.beams = None
        self._draws.clear()
        self._forks.clear()
        if self.images:
            self.images.want_from([])


def live_sequences(request: Request, search: Search | None) -> list[Sequence]:
    """Return a sequence for each choice or beam that goes on. There are none before the first token."""
    if not (search and search.started):
        return []
    return [Sequence(request.prompt_ids + choice.token_ids, choice.index) for choice in search.live]


class Jobs:
    """Owns the open jobs and their unsent events. A job is open exactly as long as the scheduler has its groups."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.open: dict[int, Job] = {}  # by id
        self._scheduler = scheduler
        self._unsent: dict[Job, list[Event]] = {}
        self._images: dict[int, PromptImages] = {}  # by id, of the open jobs that have any

    def add(self, job: Job) -> None:
        params = job.request.params
        sequences = live_sequences(job.request, job.search)
        needs_every_row = params.scores_prompt and not sequences and not job.num_to_import
        group = SequenceGroup(
            job_id=job.id,
            prompt_ids=job.request.prompt_ids,
            sequences=sequences,
            width=params.width,
            has_beams=params.use_beam_search,
            num_to_import=job.num_to_import,
            may_use_cache=not needs_every_row,
            cache_salt=job.request.salt,
            adapter=job.request.adapter,
            priority=params.priority,
            images=job.images,
        )
        self.open[job.id] = job
        if job.images:
            self._images[job.id] = job.images
        self._scheduler.add(group)

    def end(self, job: Job, error: BatonError | None = None) -> None:
        """Free all that a job holds, and end its lease. The job may have ended already."""
        if not self.open.pop(job.id, None):
            return
        self._images.pop(job.id, None)
        if job.lease:
            job.lease.is_valid = False
        for group in list(self._scheduler.groups_of(job.id)):
            self._scheduler.remove(group)
        job.release()
        self.emit(job, [Ended(error)])

    def ask_for_tiles(self) -> None:
        """Have each job want the tiles that its running trunks come to next.

        Only a running trunk knows which tokens it must compute. A job has several if its choices were preempted.
        """
        for job_id, images in self._images.items():
            groups = self._scheduler.groups_of(job_id)
            positions = [
                each.trunk.num_computed for each in groups if each.trunk and each.status is GroupStatus.RUNNING
            ]
            if positions or images.wanted:
                images.want_from(positions)

    def note_preempted(self, job: Job) -> None:
        """Revoke a lease whose blocks a reader has been told of, because the preemption has freed them."""
        if job.lease and job.lease.num_ready:
            job.lease.is_valid = False
            job.lease = Lease(LeaseKind.HANDOFF)
            self.emit(job, [LeaseRevoked()])

    def revoke_prefix_leases(self) -> bool:
        """End the jobs that only keep a prefix for a context worker, which then computes it. Tell if there were any."""
        leasing = [job for job in self.open.values() if job.lease and job.lease.kind is LeaseKind.PREFIX]
        computed = [job for job in leasing if self._scheduler.groups_of(job.id)[0].status is GroupStatus.LEASED]
        for job in computed:
            self.end(job)
        return bool(computed)

    def emit(self, job: Job, events: list[Event]) -> None:
        """Queue events for a job's call. This keeps the list."""
        if job in self._unsent:
            self._unsent[job] += events
        else:
            self._unsent[job] = events

    def unsent_handoffs(self) -> list[Job]:
        """List the jobs that have just been prefilled, and that a generation worker may go on with."""
        prefilled = [job for job, events in self._unsent.items() if events and isinstance(events[-1], Prefilled)]
        return [job for job in prefilled if job.max_length > job.num_prompt + 1]

    def take_events(self, held: Collection[Job] = ()) -> dict[Job, list[Event]]:
        """Take the unsent events of all jobs but those that are `held`."""
        events = self._unsent
        self._unsent = {job: events.pop(job) for job in held}
        return events
