"""Decides what each step computes.

Progress is guaranteed. A trunk's blocks are reserved all at once, groups are admitted oldest first
(so preempted ones go before new ones), and a group only preempts younger ones that are not fetching.
"""

from bisect import insort
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from baton.config import EngineConfig
from baton.engine.core.blocks import BlockPool
from baton.requests.hashing import extend_hashes


@dataclass(eq=False, slots=True)
class Sequence:
    """Prefill and decode differ only in the gap between the tokens and the computed ones."""

    token_ids: list[int]  # the prompt's, then the generated ones
    choice: int = 0
    num_computed: int = 0
    num_drafted: int = 0  # as num_computed, for the draft model
    block_ids: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)

    @property
    def gap(self) -> int:
        return len(self.token_ids) - self.num_computed


class State(Enum):
    WAITING = auto()
    FETCHING = auto()  # its trunk's blocks are being written from outside
    RUNNING = auto()
    HELD = auto()  # a computed prompt, kept for another worker to fetch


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
    remote: bool = False  # the prompt's KV is waiting elsewhere
    reuse: bool = True  # whether the trunk may come from the cache
    cache_salt: str | None = None
    priority: int = 0  # a lower one counts as older
    state: State = State.WAITING
    trunk: Sequence | None = None

    @property
    def order(self) -> tuple[int, int, int]:
        """The lowest is the oldest."""
        return self.priority, self.job_id, self.sequences[0].choice if self.sequences else 0

    @property
    def num_fetchable(self) -> int:
        """How many of the trunk's tokens a KV source has: it holds the prompt and no more."""
        assert self.trunk
        return min(len(self.prompt_ids), len(self.trunk.token_ids))

    @property
    def active(self) -> list[Sequence]:
        """The sequences that hold blocks now."""
        return [self.trunk] if self.trunk else self.sequences


class Work(NamedTuple):
    """One group's part in a step."""

    group: SequenceGroup
    pieces: list[tuple[Sequence, int]]  # compute each sequence up to this many tokens
    samples: bool  # every piece reaches its last token, and needs the next


@dataclass
class Schedule:
    """What the next step is to do."""

    copies: list[tuple[int, int]] = field(default_factory=list)  # (source, target) blocks, before all else
    fetches: list[SequenceGroup] = field(default_factory=list)  # their blocks have just been reserved
    works: list[Work] = field(default_factory=list)


_order = attrgetter("order")


class Scheduler:
    """Owns the block pool, and which blocks each sequence holds. Only the engine's thread may change it.

    `schedule` plans a step. The other methods record what came of one, or of a fetch.
    """

    def __init__(self, pool: BlockPool, config: EngineConfig) -> None:
        self.pool = pool
        self._config = config
        self._block_size = config.block_size
        self.waiting: list[SequenceGroup] = []  # oldest first
        self.running: list[SequenceGroup] = []  # oldest first, fetching ones too
        self._groups: dict[int, list[SequenceGroup]] = {}  # by job
        self.num_preemptions = 0

    def add(self, group: SequenceGroup) -> None:
        self._groups[group.job_id] = [group]
        insort(self.waiting, group, key=_order)

    def groups_of(self, job_id: int) -> list[SequenceGroup]:
        return self._groups.get(job_id, [])

    def schedule(self) -> Schedule:
        schedule = Schedule()
        ready = []
        starved = False
        for group in self.running:  # preemption removes only groups further on
            if group.state is State.FETCHING:
                continue
            if group.trunk or self._grow(group, schedule):
                ready.append(group)
            else:
                starved = True
        if self.waiting and not starved:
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
        """Record that a sequence's KV reaches `num_computed`, and cache the blocks that this fills."""
        size = self._block_size
        filled = range(sequence.num_computed // size, num_computed // size)
        sequence.num_computed = num_computed
        if filled and self._config.enable_prefix_caching:
            extend_hashes(sequence.hashes, sequence.token_ids, size, group.cache_salt)
            for index in filled:
                self.pool.cache(sequence.block_ids[index], sequence.hashes[index])

    def missing_blocks(self, group: SequenceGroup) -> range:
        """Which of a fetching trunk's blocks must come from the KV source."""
        assert group.trunk
        return range(group.trunk.num_computed // self._block_size, self._config.blocks_for(group.num_fetchable))

    def fetched(self, group: SequenceGroup, arrived: bool) -> None:
        """End a fetch. What did not arrive is computed instead."""
        assert group.trunk
        group.state = State.RUNNING
        if arrived and group.num_fetchable > group.trunk.num_computed:
            self.advance(group, group.trunk, group.num_fetchable)
        if not group.trunk.gap:
            self.fork(group)

    def fork(self, group: SequenceGroup) -> None:
        """Give a computed trunk's blocks to the group's sequences."""
        trunk = group.trunk
        group.trunk = None
        assert trunk
        for sequence in group.sequences:
            self._inherit(sequence, trunk)
        self._free(trunk)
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
            self._inherit(group.sequences[-1], parents[parent])
        for sequence in parents:
            self._free(sequence)

    def stretch(self, sequence: Sequence, num_tokens: int) -> int:
        """Make room for up to `num_tokens` drafts from blocks that nobody waits for. Returns how many fit."""
        wanted = self._config.blocks_for(len(sequence.token_ids) + num_tokens)
        while len(sequence.block_ids) < wanted and self.pool.num_free > len(self.running) and not self.waiting:
            sequence.block_ids.append(self.pool.allocate())
        return min(num_tokens, len(sequence.block_ids) * self._block_size - len(sequence.token_ids))

    def hold(self, group: SequenceGroup) -> None:
        self.running.remove(group)
        group.state = State.HELD

    def remove(self, group: SequenceGroup) -> None:
        if group.state is not State.HELD:
            (self.waiting if group.state is State.WAITING else self.running).remove(group)
        for sequence in group.active:
            self._free(sequence)
        self._groups[group.job_id].remove(group)
        if not self._groups[group.job_id]:
            del self._groups[group.job_id]

    def _inherit(self, child: Sequence, parent: Sequence) -> None:
        child.num_computed = parent.num_computed
        child.num_drafted = parent.num_drafted
        child.block_ids = parent.block_ids.copy()
        child.hashes = parent.hashes.copy()
        self.pool.hold(child.block_ids)

    def _free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_ids)
        sequence.block_ids = []
        sequence.num_computed = 0
        sequence.num_drafted = 0

    def _grow(self, group: SequenceGroup, schedule: Schedule) -> bool:
        """Give each sequence blocks of its own for the tokens that it has yet to write."""
        pool = self.pool
        size = self._block_size
        for sequence in group.sequences:
            blocks = sequence.block_ids
            index = sequence.num_computed // size
            while index < len(blocks) and pool.num_holders(blocks[index]) > 1:
                if pool.num_free:
                    shared = blocks[index]
                    blocks[index] = pool.allocate()
                    schedule.copies.append((shared, blocks[index]))
                    pool.release([shared])
                elif not self._preempt_for(group):
                    return False
            while len(blocks) * size < len(sequence.token_ids):
                if pool.num_free:
                    blocks.append(pool.allocate())
                elif not self._preempt_for(group):
                    return False
        return True

    def _preempt_for(self, group: SequenceGroup) -> bool:
        victim = next(each for each in reversed(self.running) if each.state is State.RUNNING)
        if victim is group:
            return False
        self.running.remove(victim)
        for sequence in victim.active:
            self._free(sequence)
        victim.state = State.WAITING
        victim.trunk = None
        insort(self.waiting, victim, key=_order)
        self.num_preemptions += 1
        return True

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
            if not self._reserve(group, num_spare):
                break
            insort(self.running, self.waiting.pop(0), key=_order)
            num_running += num_sequences
            num_spare += len(group.sequences)
            group.state = State.FETCHING if group.remote else State.RUNNING
            if group.remote:
                group.remote = False  # after a preemption, the source is gone
                schedule.fetches.append(group)
            else:
                admitted.append(group)
        return admitted

    def _reserve(self, group: SequenceGroup, num_spare: int) -> bool:
        # A waiting group keeps its trunk, which has no blocks, so that it is hashed only once.
        trunk = group.trunk = group.trunk or Sequence(self._shared_tokens(group))
        cached = self._find_cached(group)
        num_needed = self._config.blocks_for(len(trunk.token_ids)) - sum(
            self.pool.num_holders(each) > 0 for each in cached
        )
        if self.running:
            num_shared = len(trunk.token_ids) // self._block_size
            num_needed += num_spare + sum(
                self._config.blocks_for(len(s.token_ids)) - num_shared for s in group.sequences
            )
        if num_needed > self.pool.num_free:
            return False
        self._reuse(group, cached)
        while len(trunk.block_ids) * self._block_size < len(trunk.token_ids):
            trunk.block_ids.append(self.pool.allocate())
        return True

    @staticmethod
    def _shared_tokens(group: SequenceGroup) -> list[int]:
        if not group.sequences:
            return group.prompt_ids
        # Each sequence computes its last token itself, to get its logits.
        columns = zip(*(sequence.token_ids[len(group.prompt_ids) - 1 :] for sequence in group.sequences), strict=False)
        num_equal = len(group.prompt_ids) - 1 + sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, columns))
        num_shared = min(num_equal, *(len(sequence.token_ids) - 1 for sequence in group.sequences))
        return group.sequences[0].token_ids[:num_shared]

    def _find_cached(self, group: SequenceGroup) -> list[int]:
        """Cached blocks that continue what the trunk has computed."""
        trunk = group.trunk
        size = self._block_size
        assert trunk
        if not (group.reuse and self._config.enable_prefix_caching):
            return []
        extend_hashes(trunk.hashes, trunk.token_ids, size, group.cache_salt)
        num_reusable = len(trunk.token_ids) - (not group.sequences)
        return self.pool.find(trunk.hashes[trunk.num_computed // size : num_reusable // size])

    def _reuse(self, group: SequenceGroup, cached: list[int]) -> None:
        trunk = group.trunk
        assert trunk
        if cached:
            first = trunk.num_computed // self._block_size
            replaced = slice(first, first + len(cached))
            self.pool.hold(cached)
            self.pool.release(trunk.block_ids[replaced])
            trunk.block_ids[replaced] = cached
            trunk.num_computed = replaced.stop * self._block_size

    def _share_budget(self, groups: list[SequenceGroup]) -> list[Work]:
        """The oldest prompt is sure of half the budget, so none starves; the rest goes to the shortest first."""
        for group in groups:
            if group.trunk:  # another request may have computed the same prefix since this one was admitted
                self._reuse(group, self._find_cached(group))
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

    @staticmethod
    def _cut(group: SequenceGroup, grant: int, gap: int) -> Work:
        if trunk := group.trunk:
            pieces = [(trunk, trunk.num_computed + grant)] if grant else []
            return Work(group, pieces, samples=grant == gap and not group.sequences)
        if grant == gap:
            return Work(group, [(sequence, len(sequence.token_ids)) for sequence in group.sequences], True)
        pieces = []
        for sequence in group.sequences:  # last tokens wait until all beams can take theirs in one step
            if count := min(sequence.gap - 1, grant):
                pieces.append((sequence, sequence.num_computed + count))
                grant -= count
        return Work(group, pieces, False)
