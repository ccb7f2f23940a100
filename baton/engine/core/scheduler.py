"""Decides what each step computes.

Progress is guaranteed. A trunk's blocks are reserved all at once where all are kept, groups are admitted oldest first
(so preempted ones go before new ones), and a group only preempts younger ones that are running.
"""

import sys
from bisect import insort
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from baton.config import EngineConfig
from baton.engine.core.tables import Copy, Sequence, Tables, Wanted
from baton.models.caches import Cache
from baton.requests.builder import Salt


class State(Enum):
    WAITING = auto()
    FETCHING = auto()  # its trunk's blocks are being written from outside
    RUNNING = auto()
    DRAWING = auto()  # what it needs next depends on a token that has not been read yet
    HELD = auto()  # a computed prompt, kept for another worker to fetch
    ENDED = auto()


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """Sequences that are admitted and preempted together.

    A group starts as a trunk, the tokens that all its sequences share. Once that is computed, they
    fork from it. Beams then stay one group, and independent choices become a group each.
    """

    job_id: int  # in order of arrival
    prompt_ids: list[int]
    sequences: list[Sequence]  # none before the first token, which the trunk's last row then gives
    width: int = 1  # how many it will have then
    lockstep: bool = False
    num_remote: int = 0  # tokens of the prompt whose KV is waiting elsewhere
    is_early: bool = False  # blocks come, or have come, before the handoff
    reuse: bool = True  # whether the trunk may come from the cache
    cache_salt: Salt = None
    adapter: str = ""
    priority: int = 0  # a lower one counts as older
    state: State = State.WAITING
    trunk: Sequence | None = None

    @property
    def order(self) -> tuple[int, int, int]:
        """The lowest is the oldest."""
        return self.priority, self.job_id, self.sequences[0].choice if self.sequences else 0

    @property
    def active(self) -> list[Sequence]:
        """The sequences that hold blocks now."""
        return [self.trunk] if self.trunk else self.sequences


class Work(NamedTuple):
    """One group's part in a step."""

    group: SequenceGroup
    pieces: list[tuple[Sequence, int]]  # compute each sequence up to this many tokens
    samples: bool  # every piece reaches its last token, and needs the next


class Fetch(NamedTuple):
    """A group whose blocks for the prompt have just been reserved."""

    group: SequenceGroup
    wanted: list[Wanted]
    num_cached: int  # of the prompt's tokens, should the fetch fail


@dataclass
class Schedule:
    """What the next step is to do."""

    copies: list[Copy] = field(default_factory=list)  # before all else
    fetches: list[Fetch] = field(default_factory=list)
    works: list[Work] = field(default_factory=list)
    preempted: list[SequenceGroup] = field(default_factory=list)
    starved: bool = False  # a running group found no block


_order = attrgetter("order")


def shared_tokens(prompt_ids: list[int], sequences: list[Sequence]) -> list[int]:
    """A group's trunk. Each sequence computes its last token itself, to get its logits."""
    if not sequences:
        return prompt_ids
    columns = zip(*(sequence.token_ids[len(prompt_ids) - 1 :] for sequence in sequences), strict=False)
    num_equal = len(prompt_ids) - 1 + sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, columns))
    num_shared = min(num_equal, *(len(sequence.token_ids) - 1 for sequence in sequences))
    return sequences[0].token_ids[:num_shared]


class Scheduler:
    """Owns the groups and, through its tables, their blocks. Only the engine's thread may change it.

    `schedule` plans a step. The other methods record what came of one, or of a fetch.
    """

    def __init__(self, caches: tuple[Cache, ...], config: EngineConfig) -> None:
        self.tables = Tables(caches, config)
        self._config = config
        self.waiting: list[SequenceGroup] = []  # oldest first
        self.running: list[SequenceGroup] = []  # oldest first, fetching and drawing ones too
        self._groups: dict[int, list[SequenceGroup]] = {}  # by job
        self.num_preemptions = 0

    def add(self, group: SequenceGroup) -> None:
        self._groups[group.job_id] = [group]
        insort(self.waiting, group, key=_order)

    def groups_of(self, job_id: int) -> list[SequenceGroup]:
        return self._groups.get(job_id, [])

    def schedule(self, preempts: bool = True) -> Schedule:
        schedule = Schedule()
        ready = []
        for group in self.running:  # preemption removes only groups further on
            if group.state is not State.RUNNING:
                continue
            if self._grow(group, schedule, preempts):
                ready.append(group)
            else:
                schedule.starved = True
        if self.waiting and not schedule.starved:
            ready += self._admit(schedule)
        prefills = []
        for group in ready:
            sequences = group.sequences
            if group.trunk or any(sequence.gap > 1 for sequence in sequences):
                prefills.append(group)
            else:
                schedule.works.append(
                    Work(group, [(sequence, len(sequence.token_ids)) for sequence in sequences], True)
                )
        if prefills:
            schedule.works += self._share_budget(prefills)
        return schedule

    def advance(self, group: SequenceGroup, sequence: Sequence, num_computed: int) -> None:
        """Record that a sequence's KV reaches `num_computed`."""
        self.tables.advance(sequence, num_computed, len(group.prompt_ids), group.cache_salt)

    def fetched(self, group: SequenceGroup, arrived: bool) -> None:
        """End a fetch. If the blocks did not arrive, the group starts again without a source."""
        assert group.trunk
        num_fetched = group.num_remote
        group.num_remote = 0  # after a preemption, the source is gone
        if not arrived:
            self._requeue(group)
            return
        group.state = State.RUNNING
        self.advance(group, group.trunk, num_fetched)
        if not group.trunk.gap:
            self.fork(group)

    def fork(self, group: SequenceGroup) -> None:
        """Give a computed trunk's blocks to the group's sequences."""
        trunk = group.trunk
        group.trunk = None
        assert trunk
        for sequence in group.sequences:
            self.tables.inherit(sequence, trunk)
        self.tables.free(trunk)
        if not group.lockstep:
            others = group.sequences[1:]
            group.sequences = group.sequences[:1]
            for sequence in others:
                sibling = replace(group, sequences=[sequence])
                self._groups[group.job_id].append(sibling)
                insort(self.running, sibling, key=_order)

    def branch(self, group: SequenceGroup, children: list[tuple[int, int]]) -> None:
        """Replace a group's beams with `children`: each a parent's index and one more token."""
        parents = group.sequences
        group.sequences = []
        for index, (parent, token_id) in enumerate(children):
            group.sequences.append(Sequence([*parents[parent].token_ids, token_id], index))
            self.tables.inherit(group.sequences[-1], parents[parent])
        for sequence in parents:
            self.tables.free(sequence)

    def stretch(self, sequence: Sequence, num_tokens: int) -> int:
        """Make room for up to `num_tokens` drafts from blocks that nobody waits for. Returns how many fit."""
        length = len(sequence.token_ids)
        num_spare = sys.maxsize if self.waiting else len(self.running)
        return self.tables.extend(sequence, length + num_tokens, num_spare, drafts=True) - length

    def hold(self, group: SequenceGroup) -> None:
        self.running.remove(group)
        group.state = State.HELD

    def remove(self, group: SequenceGroup) -> None:
        if group.state is not State.HELD:
            (self.waiting if group.state is State.WAITING else self.running).remove(group)
        for sequence in group.active:
            self.tables.free(sequence)
        group.state = State.ENDED
        self._groups[group.job_id].remove(group)
        if not self._groups[group.job_id]:
            del self._groups[group.job_id]

    def _grow(self, group: SequenceGroup, schedule: Schedule, preempts: bool) -> bool:
        for sequence in group.active:
            while not self.tables.grow(sequence, schedule.copies):
                if not (preempts and self._preempt_for(group, schedule)):
                    return False
        return True

    def _preempt_for(self, group: SequenceGroup, schedule: Schedule) -> bool:
        victim = next(each for each in reversed(self.running) if each.state is State.RUNNING)
        if victim is group:
            return False
        self._requeue(victim)
        self.num_preemptions += 1
        schedule.preempted.append(victim)
        return True

    def _requeue(self, group: SequenceGroup) -> None:
        self.running.remove(group)
        for sequence in group.active:
            self.tables.free(sequence)
        group.state = State.WAITING
        group.trunk = None
        insort(self.waiting, group, key=_order)

    def _admit(self, schedule: Schedule) -> list[SequenceGroup]:
        admitted = []
        num_running = sum(len(group.sequences) or group.width for group in self.running)
        # Keeping a block spare for each decoding sequence avoids admitting a group only to preempt it.
        num_spare = sum(len(group.sequences) for group in self.running)
        while self.waiting:
            group = self.waiting[0]
            num_sequences = len(group.sequences) or group.width
            if self.running and num_running + num_sequences > self._config.max_batch_size:
                break
            # A waiting group keeps its trunk, which has no blocks, so that it is hashed only once.
            trunk = group.trunk = group.trunk or Sequence(shared_tokens(group.prompt_ids, group.sequences))
            if group.is_early:
                self.tables.name_blocks(trunk, group.cache_salt)
            num_cached = self._cached_length(group)
            if not all(self._has_room(group, num_cached, num_spare, index) for index in range(len(self.tables.caches))):
                break
            insort(self.running, self.waiting.pop(0), key=_order)
            num_running += num_sequences
            num_spare += len(group.sequences)
            group.state = State.FETCHING if group.num_remote else State.RUNNING
            if group.num_remote:
                wanted = self.tables.reserve_fetch(trunk, group.num_remote)
                schedule.fetches.append(Fetch(group, wanted, min(num_cached, group.num_remote)))
            else:
                self.tables.reuse(trunk, num_cached)
                self.tables.grow(trunk, schedule.copies)
                admitted.append(group)
        return admitted

    def _has_room(self, group: SequenceGroup, num_cached: int, num_spare: int, index: int) -> bool:
        """In one cache. Beside other groups, that includes room for what they and its own sequences need next."""
        trunk = group.trunk
        cache = self.tables.caches[index]
        assert trunk
        length = len(trunk.token_ids)
        num_needed = max(cache.policy.peak_blocks(length), len(cache.live(group.num_remote)))
        if cache.keeps_all:
            num_needed -= self.tables.num_held_by_others(trunk, group.num_remote or num_cached, index)
        if self.running and cache.kind == "state":
            num_needed += max(len(group.sequences) - 1, 0)
        elif self.running:
            num_needed += num_spare + sum(
                min(
                    cache.blocks_for(len(each.token_ids)) - length // cache.span,
                    cache.policy.peak_blocks(len(each.token_ids)),
                )
                for each in group.sequences
            )
        for other in self.running if not cache.keeps_all else ():  # their windows are still filling
            if other.trunk and other.state is State.RUNNING:
                num_needed += max(
                    cache.policy.peak_blocks(len(other.trunk.token_ids)) - len(other.trunk.tables[index]), 0
                )
        return num_needed <= self.tables.pools[index].num_free

    def _cached_length(self, group: SequenceGroup) -> int:
        trunk = group.trunk
        assert trunk
        if not group.reuse:
            return trunk.num_computed
        return self.tables.cached_length(trunk, len(trunk.token_ids) - (not group.sequences), group.cache_salt)

    def _share_budget(self, groups: list[SequenceGroup]) -> list[Work]:
        """The oldest prompt is sure of half the budget, so none starves; the rest goes to the shortest first."""
        for group in groups:
            # Another request may have computed the same prefix since this one was admitted.
            if group.trunk and self.tables.can_reuse(group.trunk, num_cached := self._cached_length(group)):
                self.tables.reuse(group.trunk, num_cached)
                self.tables.grow(group.trunk, [])
        gaps = {group: sum(sequence.gap for sequence in group.active) for group in groups}
        budget = self._config.token_budget
        grants = dict.fromkeys(groups, 0)
        oldest = min(groups, key=_order)
        grants[oldest] = min(gaps[oldest], (budget + 1) // 2)
        budget -= grants[oldest]
        for group in sorted(groups, key=lambda group: (group.priority, gaps[group] - grants[group])):
            more = min(gaps[group] - grants[group], budget)
            grants[group] += more
            budget -= more
        return [self._cut(group, grant, gaps[group]) for group, grant in grants.items() if grant or not gaps[group]]

    def _cut(self, group: SequenceGroup, grant: int, gap: int) -> Work:
        """A window or a state gets its blocks only now, and may have to do with fewer tokens than were granted."""
        extend = self.tables.extend
        if trunk := group.trunk:
            stop = extend(trunk, trunk.num_computed + grant)
            pieces = [(trunk, stop)] if grant else []
            return Work(group, pieces, samples=stop == len(trunk.token_ids) and not group.sequences)
        whole = [(sequence, len(sequence.token_ids)) for sequence in group.sequences]
        if grant == gap and all(extend(*piece) == piece[1] for piece in whole):
            return Work(group, whole, True)
        pieces = []
        for sequence in group.sequences:  # last tokens wait until all beams can take theirs in one step
            if count := min(sequence.gap - 1, grant):
                pieces.append((sequence, extend(sequence, sequence.num_computed + count)))
                grant -= count
        return Work(group, pieces, False)
