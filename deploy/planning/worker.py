"""A worker on a simulated clock: the real scheduler, with a profile's times in place of a model.

A decoding sequence coasts for as long as it has room: the scheduler passes over it as over one whose token has not been
read, and it gets all its tokens at the end. So a step costs no work for each sequence.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Protocol

from baton.config import EngineConfig
from baton.deploy.planning.profile import StepLoad
from baton.engine.core.scheduler import GroupStatus, Reservation, Scheduler, SequenceGroup, Work
from baton.models.caches import Cache
from baton.router.scheduling import Candidate
from baton.transport.members import Member

_COASTING_STEPS = 128  # at most, on blocks that are taken early


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._serials = count()

    def after(self, delay_s: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self.now + delay_s, next(self._serials), event))

    def run(self) -> None:
        while self._events:
            self.now, _, event = heapq.heappop(self._events)
            event()


class Caller(Protocol):
    """A request, as its worker sees it."""

    length: int  # of the prompt and the whole reply

    def start_import(self, worker: "SimulatedWorker", reservation: Reservation) -> None:
        """Start the import, and call `end_import` when the blocks are there."""

    def prompt_read(self, worker: "SimulatedWorker", group: SequenceGroup) -> None:
        """Take the computed prompt, and call `release`, `lease` or `go_on`."""

    def finish(self) -> None: ...


@dataclass
class Machine:
    """Its workers slow each other down."""

    step_s: Callable[[StepLoad, int], float]  # with so many busy workers
    busy: list["SimulatedWorker"] = field(default_factory=list)


class SimulatedWorker(Candidate):
    def __init__(
        self, member: Member, host: str, clock: Clock, machine: Machine, caches: tuple[Cache, ...], config: EngineConfig
    ) -> None:
        super().__init__(member.role, host, True, caches=list(caches), shares_memory=config.kv_transport == "auto")
        self.member = member
        self._clock = clock
        self._machine = machine
        self._scheduler = Scheduler(caches, config)
        self._callers: dict[int, Caller] = {}
        self._has_news = False  # for the scheduler
        self._prompt_works: list[Work] = []  # of the step under way
        self._coasting: dict[SequenceGroup, int] = {}  # since which step
        self._waking: dict[int, list[SequenceGroup]] = defaultdict(list)  # after which step
        self._context_tokens = 0  # of the coasting ones
        self._num_steps = 0
        self._batch: StepLoad | None = None  # of the step under way
        self._duration_s = 0.0
        self._ends_at = 0.0
        self._timing = 0  # a step's end counts only if it is of the latest
        self._busy_since = 0.0
        self._counters = Counter[str]()

    @property
    def is_empty(self) -> bool:
        return not (self._callers or self.reserved_sequences or self.load)

    def status(self) -> dict[str, object]:
        """Return the figures that /cluster_info has for a real worker."""
        running_s = self._clock.now - self._busy_since if self._batch else 0
        return {
            "role": self.role,
            "state": "ready",
            "pid": self.member.pid,
            "address": self.host,
            "running": len(self._scheduler.running),
            "waiting": len(self._scheduler.waiting),
            **self._scheduler.tables.stats(),
            "steps": self._num_steps,
            "busy_us": self._counters["busy_us"] + int(1e6 * running_s),
            "prompts_read": self._counters["prompts_read"],
            "tokens_generated": self._counters["tokens_generated"],
        }

    def submit(self, group: SequenceGroup, caller: Caller) -> None:
        self._callers[group.job_id] = caller
        self._scheduler.add(group)
        self._notify()

    def end_import(self, group: SequenceGroup) -> None:
        self._scheduler.end_import(group, has_arrived=True)
        self._notify()

    def lease(self, group: SequenceGroup) -> None:
        self._scheduler.lease(group)

    def go_on(self, group: SequenceGroup) -> None:
        """Decode from a computed prompt, once its group has been given a sequence."""
        self._scheduler.fork(group)

    def release(self, group: SequenceGroup) -> None:
        self._scheduler.remove(group)
        del self._callers[group.job_id]
        self._notify()

    def _notify(self) -> None:
        self._has_news = True
        if self not in self._machine.busy:
            self._machine.busy.append(self)
            self._busy_since = self._clock.now
            self._begin_step()
            self._retime_neighbours()

    def _begin_step(self) -> None:
        if self._has_news:
            self._has_news = False
            self._schedule()
        if not (self._coasting or self._prompt_works):
            self._batch = None
            self._counters["busy_us"] += int(1e6 * (self._clock.now - self._busy_since))
            self._machine.busy.remove(self)
            self._retime_neighbours()
            return
        num_tokens = 0
        num_pairs = 0.0
        for work in self._prompt_works:
            for sequence, stop in work.stops:
                num_tokens += stop - sequence.num_computed
                num_pairs += (stop**2 - sequence.num_computed**2) / 2
        self._batch = StepLoad(len(self._coasting), self._context_tokens, num_tokens, num_pairs)
        self._time_step(self._batch, share_left=1)

    def _time_step(self, batch: StepLoad, share_left: float) -> None:
        self._duration_s = self._machine.step_s(batch, len(self._machine.busy))
        self._ends_at = self._clock.now + share_left * self._duration_s
        self._timing += 1
        self._clock.after(share_left * self._duration_s, partial(self._end_step, self._timing))

    def _retime_neighbours(self) -> None:
        """Cores change hands in the middle of a step."""
        for other in self._machine.busy:
            if other is not self and other._batch:
                other._time_step(other._batch, (other._ends_at - self._clock.now) / other._duration_s)

    def _schedule(self) -> None:
        schedule = self._scheduler.schedule(may_preempt=False)
        if schedule.is_starved:
            for group in list(self._coasting):
                self._wake(group)
            self._waking.clear()
            schedule = self._scheduler.schedule()
            self._has_news = True
        for reservation in schedule.reservations:
            self._callers[reservation.group.job_id].start_import(self, reservation)
        for work in schedule.works:
            if work.group.trunk or work.group.sequences[0].num_uncomputed > 1:
                self._prompt_works.append(work)
            else:
                self._coast(work.group)

    def _coast(self, group: SequenceGroup) -> None:
        scheduler = self._scheduler
        (sequence,) = group.sequences
        length = len(sequence.token_ids)
        stop = min(length + _COASTING_STEPS, self._callers[group.job_id].length) - 1
        is_tight = scheduler.waiting or any(4 * pool.num_free < pool.num_blocks for pool in scheduler.tables.pools)
        stop = scheduler.tables.extend(sequence, stop, num_spare=2**62 if is_tight else 0)
        group.status = GroupStatus.DRAWING
        self._coasting[group] = self._num_steps
        self._waking[self._num_steps + stop - length + 1].append(group)
        self._context_tokens += length

    def _wake(self, group: SequenceGroup) -> None:
        (sequence,) = group.sequences
        sequence.token_ids += sequence.token_ids[-1:] * (self._num_steps - self._coasting.pop(group))
        self._context_tokens -= len(sequence.token_ids)
        group.status = GroupStatus.RUNNING
        self._scheduler.advance(group, sequence, len(sequence.token_ids) - 1)

    def _end_step(self, timing: int) -> None:
        if timing != self._timing:
            return
        self._batch = None
        self._num_steps += 1
        self._context_tokens += len(self._coasting)
        self._counters["tokens_generated"] += len(self._coasting)
        for group in self._waking.pop(self._num_steps, ()):
            self._has_news = True
            self._wake(group)
            self._finish_if_done(group)
        works = self._prompt_works
        self._prompt_works = []
        for work in works:
            self._has_news = True
            self._record(work)
        if self._has_news:
            for name, is_cached in self._scheduler.tables.take_changes().items():
                (self.cached.add if is_cached else self.cached.discard)(name)
        self._begin_step()

    def _record(self, work: Work) -> None:
        group = work.group
        (sequence,) = group.active
        for _, stop in work.stops:
            self._scheduler.advance(group, sequence, stop)
        if sequence.num_uncomputed:
            return
        if not group.sequences:
            self._counters["prompts_read"] += 1
            self._callers[group.job_id].prompt_read(self, group)
        elif group.trunk:  # it was preempted
            self._scheduler.fork(group)
        else:
            sequence.token_ids += sequence.token_ids[-1:]
            self._finish_if_done(group)

    def _finish_if_done(self, group: SequenceGroup) -> None:
        caller = self._callers[group.job_id]
        if len(group.sequences[0].token_ids) == caller.length:
            self.release(group)
            caller.finish()
