"""Decides what each step computes.

Three rules guarantee progress. A trunk gets all its blocks at once, in each cache that keeps every token. Groups are
admitted oldest first, so preempted ones go before new ones. And a group preempts only younger ones that are running.
"""

import sys
from bisect import insort
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from baton.config import EngineConfig
from baton.engine.core.tables import BlockCopy, Sequence, Tables, Wanted
from baton.engine.images.prompt import PromptImages
from baton.models.caches import Cache
from baton.requests.builder import Salt


class GroupStatus(Enum):
    WAITING = auto()  # it holds no blocks
    IMPORTING = auto()  # its trunk's blocks are being written from outside, so it cannot be preempted
    RUNNING = auto()
    DRAWING = auto()  # what it needs next depends on a step that has not been collected yet
    LEASED = auto()  # its prompt is computed, and it keeps the blocks for another worker to read
    ENDED = auto()


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """Sequences that are admitted and preempted together.

    A group starts as a trunk, which has the tokens that all its sequences share. Once the trunk is computed, the
    sequences fork from it. Beams then stay one group, and independent choices become a group each.
    """

    job_id: int  # in order of arrival
    prompt_ids: list[int]
    sequences: list[Sequence]  # empty before the first token, which comes from the trunk's last row
    width: int = 1  # how many sequences it will have then
    has_beams: bool = False
    num_to_import: int = 0  # tokens at its start whose KV comes from another worker or from a tier
    may_use_cache: bool = True  # false while it needs the logits of every prompt token
    cache_salt: Salt = None
    adapter: str = ""
    priority: int = 0  # a lower one counts as older
    images: PromptImages | None = None
    status: GroupStatus = GroupStatus.WAITING
    trunk: Sequence | None = None

    @property
    def order(self) -> tuple[int, int, int]:
        """The oldest group has the lowest order."""
        return self.priority, self.job_id, self.sequences[0].choice if self.sequences else 0

    @property
    def active(self) -> list[Sequence]:
        """These sequences hold the group's blocks now."""
        return [self.trunk] if self.trunk else self.sequences


class Work(NamedTuple):
    """One group's part in a step."""

    group: SequenceGroup
    stops: list[tuple[Sequence, int]]  # the step computes each sequence up to this many tokens
    samples: bool  # each sequence reaches its last token, and needs the next


class Reservation(NamedTuple):
    """The blocks that a group has just been given for its import."""

    group: SequenceGroup
    wanted: list[Wanted]
    num_cached: int  # the tokens that need not be computed even if the import fails


@dataclass
class Schedule:
    """What the next step is to do."""

    copies: list[BlockCopy] = field(default_factory=list)  # these come before all else
    reservations: list[Reservation] = field(default_factory=list)
    works: list[Work] = field(default_factory=list)
    preempted: list[SequenceGroup] = field(default_factory=list)
    is_starved: bool = False  # a running group found no block


_order = attrgetter("order")


def shared_tokens(prompt_ids: list[int], sequences: list[Sequence]) -> list[int]:
    """Return a group's trunk. It leaves out each sequence's last token, whose logits that sequence needs."""
    if not sequences:
        return prompt_ids
    columns = zip(*(sequence.token_ids[len(prompt_ids) :] for sequence in sequences), strict=False)
    num_equal = len(prompt_ids) + sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, columns))
    num_shared = min(num_equal, *(len(sequence.token_ids) - 1 for sequence in sequences))
    return sequences[0].token_ids[:num_shared]


class Scheduler:
    """Owns the groups and, through its tables, their blocks. Only the engine's thread may change it.

    `schedule` plans a step. The other methods record what came of a step, or of an import.
    """

    def __init__(self, caches: tuple[Cache, ...], config: EngineConfig) -> None:
        self.tables = Tables(caches, config)
        self.waiting: list[SequenceGroup] = []  # oldest first
        self.running: list[SequenceGroup] = []  # oldest first, with the importing and the drawing ones
        self.num_preemptions = 0
        self._groups: dict[int, list[SequenceGroup]] = {}  # by job
        self._max_sequences = config.max_batch_size
        self._token_budget = config.token_budget

    def add(self, group: SequenceGroup) -> None:
        self._groups[group.job_id] = [group]
        insort(self.waiting, group, key=_order)

    def groups_of(self, job_id: int) -> list[SequenceGroup]:
        return self._groups.get(job_id, [])

    def num_short_prompts(self) -> int:
        """Count the running prompts that one step could finish."""
        trunks = [group.trunk for group in self.running if group.status is GroupStatus.RUNNING]
        return sum(trunk.num_computable == trunk.num_uncomputed <= self._token_budget for trunk in trunks if trunk)

    def schedule(self, may_preempt: bool = True, max_decoding: int = sys.maxsize) -> Schedule:
        """Plan a step. The oldest `max_decoding` decoding groups are in it, and the others with work share a budget."""
        schedule = Schedule()
        prefills = []
        for group in self.running:  # a preemption removes only groups further on
            if group.status is not GroupStatus.RUNNING:
                continue
            if not self._grow(group, schedule, may_preempt):
                schedule.is_starved = True
            elif work := _decoding_work(group):
                schedule.works.append(work)
            else:
                prefills.append(group)
        del schedule.works[max_decoding:]
        if self.waiting and not schedule.is_starved:
            prefills += self._admit(schedule)
        if prefills:
            schedule.works += self._share_budget(prefills)
        return schedule

    def advance(self, group: SequenceGroup, sequence: Sequence, num_computed: int) -> None:
        """Record that a sequence's KV reaches `num_computed`."""
        self.tables.advance(sequence, num_computed, len(group.prompt_ids), group.cache_salt)

    def end_import(self, group: SequenceGroup, has_arrived: bool) -> None:
        """Let an importing group run. If its KV has not all arrived, the group starts again and computes it."""
        assert group.trunk
        num_imported = group.num_to_import
        group.num_to_import = 0  # the source will be gone by the time of a preemption
        if not has_arrived:
            self._requeue(group)
            return
        group.status = GroupStatus.RUNNING
        self.advance(group, group.trunk, num_imported)
        if not group.trunk.num_uncomputed:
            self.fork(group)

    def fork(self, group: SequenceGroup) -> None:
        """Give a computed trunk's blocks to the group's sequences."""
        trunk = group.trunk
        assert trunk
        group.trunk = None
        for sequence in group.sequences:
            self.tables.inherit(sequence, trunk)
        self.tables.free(trunk)
        if group.has_beams:
            return
        others = group.sequences[1:]
        group.sequences = group.sequences[:1]
        for sequence in others:
            sibling = replace(group, sequences=[sequence])
            self._groups[group.job_id].append(sibling)
            insort(self.running, sibling, key=_order)

    def replace_beams(self, group: SequenceGroup, children: list[tuple[int, int]]) -> None:
        """Replace a group's beams with `children`, each of which is a parent's index and one more token."""
        parents = group.sequences
        group.sequences = []
        for index, (parent, token_id) in enumerate(children):
            child = Sequence([*parents[parent].token_ids, token_id], index)
            self.tables.inherit(child, parents[parent])
            group.sequences.append(child)
        for sequence in parents:
            self.tables.free(sequence)

    def make_room_for_drafts(self, sequence: Sequence, num_drafts: int) -> int:
        """Take blocks that no other group needs, for up to `num_drafts` more tokens. Return how many fit."""
        num_spare = sys.maxsize if self.waiting else len(self.running)
        return self.tables.extend(sequence, sequence.length + num_drafts, num_spare, for_drafts=True) - sequence.length

    def lease(self, group: SequenceGroup) -> None:
        """Stop running a group. It keeps its blocks until it is removed."""
        self.running.remove(group)
        group.status = GroupStatus.LEASED

    def remove(self, group: SequenceGroup) -> None:
        """End a group, and free its blocks."""
        if group.status is GroupStatus.WAITING:
            self.waiting.remove(group)
        elif group.status is not GroupStatus.LEASED:
            self.running.remove(group)
        for sequence in group.active:
            self.tables.free(sequence)
        group.status = GroupStatus.ENDED
        self._groups[group.job_id].remove(group)
        if not self._groups[group.job_id]:
            del self._groups[group.job_id]

    def _grow(self, group: SequenceGroup, schedule: Schedule, may_preempt: bool) -> bool:
        """Give a running group the blocks for its next tokens. Return false if there are none to be had."""
        for sequence in group.active:
            while not self.tables.grow(sequence, schedule.copies):
                youngest = next(each for each in reversed(self.running) if each.status is GroupStatus.RUNNING)
                if youngest is group or not may_preempt:
                    return False
                self._requeue(youngest)
                self.num_preemptions += 1
                schedule.preempted.append(youngest)
        return True

    def _requeue(self, group: SequenceGroup) -> None:
        self.running.remove(group)
        for sequence in group.active:
            self.tables.free(sequence)
        group.status = GroupStatus.WAITING
        group.trunk = None
        insort(self.waiting, group, key=_order)

    def _admit(self, schedule: Schedule) -> list[SequenceGroup]:
        """Admit waiting groups, oldest first, while they fit. Return those that can be computed now."""
        admitted = []
        num_sequences = sum(len(group.sequences) or group.width for group in self.running)
        num_decoding = sum(len(group.sequences) for group in self.running)
        trunks = [group.trunk for group in self.running if group.trunk and group.status is GroupStatus.RUNNING]
        while self.waiting:
            group = self.waiting[0]
            num_sequences += len(group.sequences) or group.width
            if self.running and num_sequences > self._max_sequences:
                break
            # A waiting group keeps its trunk, which has no blocks, so that it is hashed only once.
            if group.trunk is None:
                group.trunk = Sequence(shared_tokens(group.prompt_ids, group.sequences), images=group.images)
            trunk = group.trunk
            num_cached = self._cached_length(group)
            if not self._has_room(group, num_cached, num_decoding, trunks):
                break
            insort(self.running, self.waiting.pop(0), key=_order)
            num_decoding += len(group.sequences)
            if group.num_to_import:
                group.status = GroupStatus.IMPORTING
                wanted = self.tables.reserve_import(trunk, group.num_to_import)
                schedule.reservations.append(Reservation(group, wanted, min(num_cached, group.num_to_import)))
            else:
                group.status = GroupStatus.RUNNING
                self.tables.skip_to(trunk, num_cached)
                self.tables.grow(trunk, schedule.copies)
                trunks.append(trunk)
                admitted.append(group)
        return admitted

    def _has_room(self, group: SequenceGroup, num_cached: int, num_decoding: int, trunks: list[Sequence]) -> bool:
        """Tell whether every cache has room for a group, beside the decoding sequences and the running `trunks`."""
        trunk = group.trunk
        assert trunk
        for index, cache in enumerate(self.tables.caches):
            policy = cache.policy
            num_needed = max(trunk.peak_blocks(cache), len(cache.live(group.num_to_import)))
            num_needed -= self.tables.num_held_by_others(trunk, group.num_to_import or num_cached, index)
            if self.running:  # this margin avoids admitting a group only to preempt it, and a lone group needs none
                num_needed += policy.spare_blocks(num_decoding)
                num_needed += policy.blocks_to_fork(trunk.length, [each.length for each in group.sequences])
            for other in trunks:  # a trunk that gets its blocks step by step has not had them all yet
                num_needed += max(other.peak_blocks(cache) - len(other.tables[index]), 0)
            if num_needed > self.tables.pools[index].num_free:
                return False
        return True

    def _cached_length(self, group: SequenceGroup) -> int:
        trunk = group.trunk
        assert trunk
        if not group.may_use_cache:
            return trunk.num_computed
        limit = trunk.length if group.sequences else trunk.length - 1  # the first token needs the last row's logits
        return self.tables.cached_length(trunk, limit, group.cache_salt)

    def _share_budget(self, groups: list[SequenceGroup]) -> list[Work]:
        """Divide a step's budget. The oldest group is sure of half, so none starves. The shortest get the rest."""
        for group in groups:
            # Another request may have computed the same prefix since this one was admitted.
            if group.trunk and self.tables.can_skip_to(group.trunk, num_cached := self._cached_length(group)):
                self.tables.skip_to(group.trunk, num_cached)
                self.tables.grow(group.trunk, [])
        groups = [group for group in groups if not _waits_for_encoder(group)]
        if not groups:
            return []
        needs = {group: sum(sequence.num_computable for sequence in group.active) for group in groups}
        grants = dict.fromkeys(groups, 0)
        oldest = min(groups, key=_order)
        grants[oldest] = min(needs[oldest], (self._token_budget + 1) // 2)
        budget = self._token_budget - grants[oldest]
        for group in sorted(groups, key=lambda group: (group.priority, needs[group] - grants[group])):
            more = min(needs[group] - grants[group], budget)
            grants[group] += more
            budget -= more
        # A trunk that is wholly cached needs no tokens, but it does need a step to fork in.
        return [self._cut(group, grant, needs[group]) for group, grant in grants.items() if grant or not needs[group]]

    def _cut(self, group: SequenceGroup, grant: int, need: int) -> Work:
        """Turn a grant of tokens into work. A cache that grows step by step may have blocks for only a part of it."""
        extend = self.tables.extend
        if trunk := group.trunk:
            stop = self._extend_trunk(trunk, trunk.num_computed + grant)
            stops = [(trunk, stop)] if stop > trunk.num_computed else []
            return Work(group, stops, samples=stop == trunk.length and not group.sequences)
        if grant == need and all(extend(each, each.length) == each.length for each in group.sequences):
            return Work(group, [(each, each.length) for each in group.sequences], samples=True)
        stops = []
        for sequence in group.sequences:  # the last tokens wait until all beams can take theirs in one step
            if count := min(sequence.num_uncomputed - 1, grant):
                stops.append((sequence, extend(sequence, sequence.num_computed + count)))
                grant -= count
        return Work(group, stops, samples=False)

    def _extend_trunk(self, trunk: Sequence, stop: int) -> int:
        """Make room for a trunk's next chunk, and return where that ends.

        If a chunk may not end inside a tile, it ends before the tile, which a later step's half of the budget covers.
        A larger tile is taken whole, beyond the budget. That happens to at most two groups in a step, because the
        others get either all that they need or nothing. `Tables.grow` has made room for a tile that comes first.
        """
        if trunk.images is None:
            return self.tables.extend(trunk, stop)
        before, after = trunk.images.chunk_ends_around(stop)
        wanted = after if after - before > self._token_budget // 2 else before
        stop, _ = trunk.images.chunk_ends_around(self.tables.extend(trunk, wanted))
        return max(stop, trunk.num_computed)  # cached blocks may have brought it into the tile


def _waits_for_encoder(group: SequenceGroup) -> bool:
    return bool(group.trunk and group.trunk.num_uncomputed and not group.trunk.num_computable)


def _decoding_work(group: SequenceGroup) -> Work | None:
    """Return a group's work if each of its sequences has just one token to compute."""
    if group.trunk:
        return None
    stops = []
    for sequence in group.sequences:
        if sequence.num_uncomputed > 1:
            return None
        stops.append((sequence, sequence.num_computed + 1))
    return Work(group, stops, True)
