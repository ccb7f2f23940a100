"""Which blocks each sequence holds in each cache. The scheduler says when; this is how."""

from dataclasses import dataclass, field
from typing import NamedTuple

from baton.config import EngineConfig
from baton.engine.core.blocks import BlockPool
from baton.models.caches import NO_BLOCK, Cache, block_name, resume_point
from baton.requests.builder import Salt, extend_hashes

_REWRITTEN_TOKENS = 64  # a follow-up turn may spell the end of a prompt otherwise


@dataclass(eq=False, slots=True)
class BranchBlocks:
    """The blocks of a side branch in a tree of drafts, from that of its first token on."""

    first: int  # its place in a table
    blocks: list[list[int]]  # by cache, but for a drafter's

    def tables(self, parent: list[list[int]]) -> list[list[int]]:
        return [table[: self.first] + own for table, own in zip(parent, self.blocks, strict=False)]


@dataclass(eq=False, slots=True)
class Sequence:
    """Prefill and decode differ only in the gap between the tokens and the computed ones."""

    token_ids: list[int]  # the prompt's, then the generated ones
    choice: int = 0
    num_computed: int = 0
    num_drafted: int = 0  # as num_computed, for a trained drafter
    num_checked: int = 0  # with accepted drafts that a model with recurrent state has yet to compute again
    branches: list[BranchBlocks] = field(default_factory=list)  # of the step that is under way
    tables: list[list[int]] = field(default_factory=list)  # by cache; none while it holds no blocks
    hashes: list[bytes] = field(default_factory=list)
    num_common: int = 0  # tokens that an earlier request began with too, so that a later one is likely to

    @property
    def gap(self) -> int:
        return len(self.token_ids) - self.num_computed


class Copy(NamedTuple):
    cache: int
    source: int
    target: int


class Wanted(NamedTuple):
    """Blocks that a KV source is to fill."""

    cache: int
    first: int  # among the live blocks of that cache at the source's end
    block_ids: list[int]


class Tables:
    """Owns a pool for each cache. A sequence holds all its blocks in a cache that keeps all, and else the live ones."""

    def __init__(self, caches: tuple[Cache, ...], config: EngineConfig) -> None:
        self.caches = caches
        self.pools = [BlockPool(cache.num_blocks) for cache in caches]
        self.has_state = any(cache.kind == "state" for cache in caches)
        self._block_size = config.block_size
        self._caching = config.enable_prefix_caching
        self._all = list(enumerate(zip(caches, self.pools, strict=True)))
        self._shared = [each for each in self._all if each[1][0].kind != "draft"]  # with other requests and workers

    def inherit(self, child: Sequence, parent: Sequence) -> None:
        child.num_computed = parent.num_computed
        child.num_drafted = parent.num_drafted
        child.num_common = parent.num_common
        child.tables = [table.copy() for table in parent.tables]
        child.hashes = parent.hashes.copy()
        for pool, table in zip(self.pools, child.tables, strict=True):
            pool.hold(_held(table))

    def free(self, sequence: Sequence) -> None:
        self.drop_branches(sequence)
        for pool, table in zip(self.pools, sequence.tables, strict=False):
            pool.release(_held(table))
        sequence.tables = []
        sequence.num_computed = 0
        sequence.num_drafted = 0
        sequence.num_checked = 0

    def grow(self, sequence: Sequence, copies: list[Copy]) -> bool:
        """Give it blocks of its own to write to: for all its tokens where all are kept, and else for the next one.

        Returns false if a pool is empty. It can be called again once there is room.
        """
        for index, (cache, pool) in self._all:
            table = sequence.tables[index]
            for at in range(sequence.num_computed // cache.span, len(table)):
                own_holds = 1 + (at > 0 and table[at - 1] == table[at])  # two if it gave up a snapshot
                if pool.num_holders(shared := table[at]) > own_holds:
                    if not pool.num_free:
                        return False
                    table[at] = pool.allocate()
                    copies.append(Copy(index, shared, table[at]))
                    pool.release([shared])
            num_tokens = len(sequence.token_ids)
            stop = num_tokens if cache.keeps_all else min(num_tokens, sequence.num_computed + 1)
            while len(table) * cache.span < stop:
                if pool.num_free:
                    table.append(pool.allocate())
                elif cache.kind == "state" and table and pool.num_holders(table[-1]) == 1:
                    pool.forget(table[-1])  # it gives up the snapshot, and goes on in the same block
                    pool.hold(table[-1:])
                    table.append(table[-1])
                else:
                    return False
        return True

    def extend(self, sequence: Sequence, stop: int, num_spare: int = 0, drafts: bool = False) -> int:
        """Make room for up to `stop` tokens from free blocks. Returns how many have room. Drafts leave no state."""
        for index, (cache, pool) in self._all:
            table = sequence.tables[index]
            if not (drafts and cache.kind == "state"):
                while len(table) * cache.span < stop and pool.num_free > num_spare:
                    table.append(pool.allocate())
                stop = min(stop, len(table) * cache.span)
        return stop

    def open_branch(self, sequence: Sequence, positions: range) -> BranchBlocks | None:
        """None if there are too few free blocks. They are free again before the next step is scheduled."""
        first = positions.start // self._block_size
        count = (positions.stop - 1) // self._block_size + 1 - first
        if any(pool.num_free < count for _, (_, pool) in self._shared):
            return None
        branch = BranchBlocks(first, [[pool.allocate() for _ in range(count)] for _, (_, pool) in self._shared])
        sequence.branches.append(branch)
        return branch

    def take_branch(self, sequence: Sequence, branch: BranchBlocks) -> None:
        """Its first token is the sequence's next, so its blocks become the sequence's own."""
        sequence.branches.remove(branch)
        for pool, table, own in zip(self.pools, sequence.tables, branch.blocks, strict=False):
            pool.release(table[branch.first :])
            table[branch.first :] = own

    def drop_branches(self, sequence: Sequence) -> None:
        while sequence.branches:
            for pool, own in zip(self.pools, sequence.branches.pop().blocks, strict=False):
                pool.release(own)

    def advance(self, sequence: Sequence, num_computed: int, num_prompt: int, salt: Salt) -> None:
        """Cache the blocks that this fills, and give back those that it leaves behind."""
        before = sequence.num_computed
        sequence.num_computed = num_computed
        for index, (cache, pool) in self._shared:
            table = sequence.tables[index]
            if self._caching and before // cache.span < num_computed // cache.span:
                extend_hashes(sequence.hashes, sequence.token_ids, self._block_size, salt)
                for at in range(before // cache.span, num_computed // cache.span):
                    if table[at] != NO_BLOCK:
                        pool.cache(table[at], self._hash(sequence, cache, at), may_pass=not cache.keeps_all)
            if not cache.keeps_all:
                self._leave_behind(
                    sequence, index, range(cache.live(before).start, cache.live(num_computed).start), num_prompt
                )

    def _leave_behind(self, sequence: Sequence, index: int, places: range, num_prompt: int) -> None:
        """Later requests are likely to go on from the end of a common start, of the prompt or of the reply."""
        cache = self.caches[index]
        pool = self.pools[index]
        table = sequence.tables[index]
        common = cache.live(sequence.num_common)
        prompt_end = range(cache.live(num_prompt - _REWRITTEN_TOKENS).start - 1, cache.blocks_for(num_prompt))
        for at in places:
            pool.release(_held(table[at : at + 1]), passed=at < prompt_end.start and at not in common)
            table[at] = NO_BLOCK
            if self._caching and at > prompt_end.stop:  # the reply's end has moved on
                pool.demote(self._hash(sequence, cache, at - 1))

    def cached_length(self, sequence: Sequence, limit: int, salt: Salt) -> int:
        """The furthest point up to `limit` that every cache can go on from; at least where the sequence is."""
        if not self._caching:
            return sequence.num_computed
        extend_hashes(sequence.hashes, sequence.token_ids, self._block_size, salt)

        def has(index: int, length: int) -> bool:
            return self.pools[index].has(sequence.hashes[length // self._block_size - 1])

        if not sequence.tables and not all(cache.keeps_all for cache in self.caches):
            unit = max(cache.span for cache in self.caches)
            sequence.num_common = resume_point(self.caches[:1], has, 0, limit) // unit * unit
        return resume_point(self.caches, has, sequence.num_computed, limit)

    def num_held_by_others(self, sequence: Sequence, length: int, index: int) -> int:
        """Of a cache's blocks that `reuse` would take, those that cost no free one."""
        cache = self.caches[index]
        pool = self.pools[index]
        found = self._find(sequence, index, cache.needed_to_skip(sequence.num_computed, length))
        return sum(pool.num_holders(block_id) > 0 for block_id in found)

    def can_reuse(self, sequence: Sequence, length: int) -> bool:
        """Whether one that has blocks can jump ahead to `length`, and then write its next token."""
        return length > sequence.num_computed and all(
            cache.keeps_all or pool.num_free >= cache.policy.peak_blocks(length + 1) for _, (cache, pool) in self._all
        )

    def reuse(self, sequence: Sequence, length: int) -> None:
        """Go on from a `cached_length`."""
        sequence.tables = sequence.tables or [[] for _ in self.caches]
        if length == sequence.num_computed:
            return
        for index, (cache, pool) in self._shared:
            table = sequence.tables[index]
            places = cache.needed_to_skip(sequence.num_computed, length)
            found = self._find(sequence, index, places)
            first = cache.live(length).start
            pool.hold(found)
            pool.release(_held(table[:first] + table[places.start : places.stop]))
            table[: places.stop] = [NO_BLOCK] * first + table[first : places.start] + found
        sequence.num_computed = length

    def name_blocks(self, sequence: Sequence, salt: Salt) -> None:
        """Even without a prefix cache, blocks that came early are found by their names."""
        extend_hashes(sequence.hashes, sequence.token_ids, self._block_size, salt)

    def publish(self, sequence: Sequence, places: range) -> None:
        """These blocks of the first cache have come early."""
        for at in places:
            self.pools[0].cache(sequence.tables[0][at], self._hash(sequence, self.caches[0], at))

    def reserve_fetch(self, sequence: Sequence, length: int) -> list[Wanted]:
        """Give a new sequence the blocks that are live at `length`. Returns those that no cache here has."""
        sequence.tables = [[] for _ in self.caches]
        wanted = []
        for index, (cache, pool) in self._shared:
            live = cache.live(length)
            found = self._find(sequence, index, range(live.start, length // cache.span))
            pool.hold(found)
            fresh = [pool.allocate() for _ in live[len(found) :]]
            sequence.tables[index] = [NO_BLOCK] * live.start + found + fresh
            wanted.append(Wanted(index, len(found), fresh))
        for index, (cache, pool) in self._all:
            table = sequence.tables[index]
            while cache.keeps_all and len(table) * cache.span < len(sequence.token_ids):
                table.append(pool.allocate())
        return wanted

    def live_blocks(self, sequence: Sequence) -> list[list[int]]:
        """By cache, what another worker needs to go on."""
        lives = [cache.live(sequence.num_computed) for _, (cache, _) in self._shared]
        return [table[live.start : live.stop] for table, live in zip(sequence.tables, lives, strict=False)]

    def take_changes(self) -> dict[bytes, bool]:
        """For each block's name that came or went, whether it is cached now."""
        return {
            block_name(index, block_hash): is_cached
            for index, (_, pool) in self._shared
            for block_hash, is_cached in pool.take_changes().items()
            if self._caching
        }

    def _hash(self, sequence: Sequence, cache: Cache, at: int) -> bytes:
        """A block is named after all tokens up to its end."""
        return sequence.hashes[(at + 1) * cache.span // self._block_size - 1]

    def _find(self, sequence: Sequence, index: int, places: range) -> list[int]:
        if not sequence.hashes:
            return []
        return self.pools[index].find(self._hash(sequence, self.caches[index], at) for at in places)


def _held(block_ids: list[int]) -> list[int]:
    return [block_id for block_id in block_ids if block_id != NO_BLOCK]
