"""Which blocks each sequence holds in each cache. The scheduler says when, and each cache's policy says how many.

A sequence has a table for each cache. The entry at place `p` is the block for the tokens from `p * span` on. With a
span of 16, this is the table of a window that reaches 20 tokens back, after 50 computed tokens:

    place    0          1        2        3
    tokens   0-15       16-31    32-47    48-63
    block    NO_BLOCK   7        2        9

Place 0 has been given back. Blocks 7 and 2 are full, so they are cached, and other sequences may hold them too. Block 9
is still being written. If a fork shares it, the first sequence to write gets a copy.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from baton.config import EngineConfig
from baton.engine.core.blocks import BlockPool
from baton.engine.images.prompt import PromptImages
from baton.models.caches import NO_BLOCK, Cache, block_name, holds_trees, resume_point, resume_unit
from baton.requests.builder import Salt, extend_hashes

_REWRITTEN_TOKENS = 64  # a chat template may spell this much of a prompt's end otherwise in the next turn


@dataclass(eq=False, slots=True)
class BranchBlocks:
    """The blocks of a side branch in a tree of drafts, from the block of its first token on."""

    first: int  # that block's place in a table
    blocks: list[list[int]]  # for each of the model's caches

    def tables(self, parent: list[list[int]]) -> list[list[int]]:
        return [table[: self.first] + own for table, own in zip(parent, self.blocks, strict=False)]


@dataclass(eq=False, slots=True)
class Sequence:
    """A list of tokens and its blocks. Prefill and decode differ only in how many of the tokens are not computed."""

    token_ids: list[int]  # the prompt's, then the generated ones
    choice: int = 0
    num_pending: int = 0  # tokens after `token_ids` that the device has drawn, and the host has not read yet
    num_computed: int = 0  # tokens whose KV a launched step has written
    num_drafted: int = 0  # the same, in a trained drafter's cache
    num_checked: int = 0  # the same, with accepted drafts that a model with recurrent state has yet to compute again
    num_writable: int = 0  # up to this length, `Tables.grow` has nothing to do
    num_common: int = 0  # tokens that an earlier request began with too, so that a later one is likely to
    tables: list[list[int]] = field(default_factory=list)  # by cache; empty while it holds no blocks
    branches: list[BranchBlocks] = field(default_factory=list)  # of the step that is under way
    hashes: list[bytes] = field(default_factory=list)  # one for each `block_size` tokens
    images: PromptImages | None = None  # those of its prompt

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.num_pending

    @property
    def num_uncomputed(self) -> int:
        return len(self.token_ids) + self.num_pending - self.num_computed

    @property
    def num_computable(self) -> int:
        """Count the uncomputed tokens before the first tile that the encoder has yet to deliver."""
        if self.images:
            return self.images.computable(self.num_computed, self.length) - self.num_computed
        return self.num_uncomputed

    def peak_blocks(self, cache: Cache) -> int:
        """Return the most blocks of a cache that it must hold at one time, on its way to its length."""
        return cache.policy.peak_blocks_in_chunks(self.length, self.images.longest_whole if self.images else 1)


class BlockCopy(NamedTuple):
    cache: int
    source: int
    target: int


class Wanted(NamedTuple):
    """The blocks of one cache that an import is to fill."""

    cache: int
    first: int  # the index of the first, among the blocks that are live at the end of the imported tokens
    block_ids: list[int]


class Tables:
    """Owns a pool for each cache, and changes the sequences' tables. Only the engine's thread calls it."""

    def __init__(self, caches: tuple[Cache, ...], config: EngineConfig) -> None:
        self.caches = caches
        self.pools = [BlockPool(cache.num_blocks) for cache in caches]
        self._block_size = config.block_size
        self._unit = resume_unit(caches)
        self._is_caching = config.enable_prefix_caching
        self._all = [(index, cache, self.pools[index]) for index, cache in enumerate(caches)]
        self._shared = [(index, cache, pool) for index, cache, pool in self._all if cache.policy.is_shared]
        self._giving_back = [index for index, cache, _ in self._shared if cache.policy.gives_blocks_back]
        self.holds_drafts = all(cache.policy.holds_drafts for cache in caches)
        self.holds_trees = holds_trees(caches)

    def stats(self) -> dict[str, int]:
        """Count the blocks of all pools together and, if there are several, those of each kind. Any thread may ask.

        The sum of a kind hides one full pool among roomier ones, so the fullest pool has figures of its own.
        """
        counts = Counter[str]()
        for _, cache, pool in self._all:
            figures = {"blocks": pool.num_blocks, "blocks_in_use": pool.num_in_use, "blocks_cached": pool.num_cached}
            counts.update(figures)
            if len(self.caches) > 1:
                counts.update({f"{cache.kind}_{name}": value for name, value in figures.items()})
        if len(self.caches) > 1:
            fullest = max(self.pools, key=lambda pool: pool.num_in_use / pool.num_blocks)
            counts.update(fullest_pool_blocks=fullest.num_blocks, fullest_pool_blocks_in_use=fullest.num_in_use)
        return counts

    # Forking, growing and ending

    def inherit(self, child: Sequence, parent: Sequence) -> None:
        """Let a new sequence share all blocks of another. The caller frees the parent next."""
        child.num_computed = parent.num_computed
        child.num_drafted = parent.num_drafted
        child.num_common = parent.num_common
        child.tables = [table.copy() for table in parent.tables]
        child.hashes = parent.hashes.copy()
        child.images = parent.images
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
        sequence.num_writable = 0

    def grow(self, sequence: Sequence, copies: list[BlockCopy]) -> bool:
        """Give a sequence blocks of its own for its next token, and for all that a policy reserves at once.

        Return false if a pool is empty. The call can be repeated once there is room.
        """
        length = sequence.length
        if length <= sequence.num_writable:
            return True
        next_stop = min(length, sequence.num_computed + 1)
        if sequence.images:  # the token may need the rest of its tile in its chunk
            _, next_stop = sequence.images.chunk_ends_around(next_stop)
        for index, cache, pool in self._all:
            if not self._copy_shared_blocks(sequence, index, copies):
                return False
            table = sequence.tables[index]
            stop = max(next_stop, cache.policy.tokens_to_reserve(length))
            while len(table) * cache.span < stop:
                if pool.num_free:
                    table.append(pool.allocate())
                elif cache.policy.can_reuse_last_block and table and pool.num_holders(table[-1]) == 1:
                    pool.forget(table[-1])
                    pool.hold(table[-1:])
                    table.append(table[-1])
                else:
                    return False
        sequence.num_writable = min(len(sequence.tables[index]) * cache.span for index, cache, _ in self._all)
        return True

    def _copy_shared_blocks(self, sequence: Sequence, index: int, copies: list[BlockCopy]) -> bool:
        """Replace each block that the sequence will write, and that another holds too, with a copy."""
        pool = self.pools[index]
        table = sequence.tables[index]
        for place in range(sequence.num_computed // self.caches[index].span, len(table)):
            block_id = table[place]
            num_own_holds = 2 if place and table[place - 1] == block_id else 1  # two if it reuses its last block
            if pool.num_holders(block_id) > num_own_holds:
                if not pool.num_free:
                    return False
                table[place] = pool.allocate()
                copies.append(BlockCopy(index, block_id, table[place]))
                pool.release([block_id])
        return True

    def extend(self, sequence: Sequence, stop: int, num_spare: int = 0, for_drafts: bool = False) -> int:
        """Make room for up to `stop` tokens, but leave `num_spare` blocks free. Return how many tokens have room."""
        for index, cache, pool in self._all:
            if for_drafts and not cache.policy.holds_drafts:
                continue
            table = sequence.tables[index]
            while len(table) * cache.span < stop and pool.num_free > num_spare:
                table.append(pool.allocate())
            stop = min(stop, len(table) * cache.span)
        return stop

    def advance(self, sequence: Sequence, num_computed: int, num_prompt: int, salt: Salt) -> None:
        """Record that more tokens are computed. Cache the blocks that they fill, and give back those out of reach."""
        before = sequence.num_computed
        sequence.num_computed = num_computed
        if self._is_caching and before // self._block_size < num_computed // self._block_size:
            self._extend_hashes(sequence, salt)
            for index, _, _ in self._shared:
                self._cache_full_blocks(sequence, index, before, num_computed)
        for index in self._giving_back:
            if places := self.caches[index].policy.out_of_reach(before, num_computed):
                self._give_back(sequence, index, places, num_prompt)

    def _cache_full_blocks(self, sequence: Sequence, index: int, start: int, stop: int) -> None:
        """Cache the blocks that the tokens from `start` to `stop` have filled, if a later request could use them."""
        cache = self.caches[index]
        table = sequence.tables[index]
        num_lasting = cache.policy.lasting_blocks(stop)
        for place in range(start // cache.span, stop // cache.span):
            next_resume_point = -(-(place + 1) * cache.span // self._unit) * self._unit
            if table[place] != NO_BLOCK and place in cache.live(next_resume_point):
                self.pools[index].cache(table[place], self._hash(sequence, cache, place), place < num_lasting)

    def _give_back(self, sequence: Sequence, index: int, places: range, num_prompt: int) -> None:
        """Release blocks that are out of reach, and tell the pool which of them a later request is likely to need.

        A later request goes on from the end of a common start, of this prompt, or of this reply. Take a span of 16, a
        reach of 31, a common start of 96 tokens and a prompt of 320:

            places    0-3        4-5        6-12       13-19      20 on
            are       unlikely   likely     unlikely   likely     likely
            because              common                prompt     reply

        The prompt's places start with the window of token 320 - 64, and one before. The reply may end at any token, so
        each of its places from 20 on is likely until the next one is given back too. If another cache has
        larger blocks, "one" means the places of such a block, because a request goes on only from the end of one.
        """
        cache = self.caches[index]
        pool = self.pools[index]
        table = sequence.tables[index]
        at_common_end = cache.live(sequence.num_common)
        per_unit = self._unit // cache.span
        first_at_prompt_end = cache.live(num_prompt - _REWRITTEN_TOKENS).start - per_unit
        first_of_reply = cache.blocks_for(num_prompt)
        for place in places:
            if table[place] != NO_BLOCK:
                pool.release([table[place]], is_likely=place in at_common_end or place >= first_at_prompt_end)
                table[place] = NO_BLOCK
            if self._is_caching and place - per_unit >= first_of_reply:
                pool.mark_unlikely(self._hash(sequence, cache, place - per_unit))

    # Side branches in a tree of drafts

    def open_branch(self, sequence: Sequence, positions: range) -> BranchBlocks | None:
        """Take blocks for a branch, or return None if too few are free.

        It ends before its sequence has another step.
        """
        first = positions.start // self._block_size
        count = (positions.stop - 1) // self._block_size + 1 - first
        if any(pool.num_free < count for _, _, pool in self._shared):
            return None
        branch = BranchBlocks(first, [[pool.allocate() for _ in range(count)] for _, _, pool in self._shared])
        sequence.branches.append(branch)
        return branch

    def take_branch(self, sequence: Sequence, branch: BranchBlocks) -> None:
        """Make a branch's blocks the sequence's own, because the branch's first token was drawn."""
        sequence.branches.remove(branch)
        sequence.num_writable = 0
        for pool, table, own in zip(self.pools, sequence.tables, branch.blocks, strict=False):
            pool.release(table[branch.first :])
            table[branch.first :] = own

    def drop_branches(self, sequence: Sequence) -> None:
        while sequence.branches:
            for pool, own in zip(self.pools, sequence.branches.pop().blocks, strict=False):
                pool.release(own)

    # The prefix cache

    def cached_length(self, sequence: Sequence, limit: int, salt: Salt) -> int:
        """Return the furthest length up to `limit` that every cache can go on from, and at least the computed one."""
        if not self._is_caching:
            return sequence.num_computed
        self._extend_hashes(sequence, salt)

        def has(index: int, length: int) -> bool:
            return self.pools[index].has(sequence.hashes[length // self._block_size - 1])

        if self._giving_back and not sequence.tables:
            sequence.num_common = resume_point(self.caches[:1], has, 0, limit) // self._unit * self._unit
        return resume_point(self.caches, has, sequence.num_computed, limit)

    def num_held_by_others(self, sequence: Sequence, length: int, index: int) -> int:
        """Count the lasting blocks up to `length` that other sequences hold already, which so cost no free block."""
        places = range(self.caches[index].policy.lasting_blocks(length))
        return sum(self.pools[index].num_holders(block_id) > 0 for block_id in self._find(sequence, index, places))

    def can_skip_to(self, sequence: Sequence, length: int) -> bool:
        """Tell whether a running sequence has room to skip ahead to `length`, and then write its next token."""
        if length <= sequence.num_computed:
            return False
        for _, cache, pool in self._all:
            num_needed = cache.policy.blocks_to_skip(length)
            if num_needed and sequence.images:  # its next chunk may have to be a whole tile
                num_needed = sequence.peak_blocks(cache)
            if num_needed > pool.num_free:
                return False
        return True

    def skip_to(self, sequence: Sequence, length: int) -> None:
        """Go on from a `cached_length`, with the cached blocks in place of the sequence's own."""
        sequence.tables = sequence.tables or [[] for _ in self.caches]
        if length == sequence.num_computed:
            return
        for index, cache, pool in self._shared:
            # A table has three parts afterwards: places out of reach, blocks that it keeps, and those that were found.
            table = sequence.tables[index]
            first_live = cache.live(length).start
            places = cache.needed_to_skip(sequence.num_computed, length)
            found = self._find(sequence, index, places)
            pool.hold(found)
            pool.release(_held(table[:first_live] + table[places.start : places.stop]))
            table[: places.stop] = [NO_BLOCK] * first_live + table[first_live : places.start] + found
        sequence.num_computed = length
        sequence.num_writable = 0

    def take_changes(self) -> dict[bytes, bool]:
        """Return the name of each block that came or went since the last call, and whether it is cached now."""
        return {
            block_name(index, block_hash): is_cached
            for index, _, pool in self._shared
            for block_hash, is_cached in pool.take_changes().items()
        }

    # Imports and leases

    def reserve_import(self, sequence: Sequence, length: int) -> list[Wanted]:
        """Give a new sequence the blocks that are live after `length` tokens. Return those that are not cached here."""
        sequence.tables = [[] for _ in self.caches]
        wanted = []
        for index, cache, pool in self._shared:
            live = cache.live(length)
            found = self._find(sequence, index, range(live.start, length // cache.span))
            pool.hold(found)
            fresh = [pool.allocate() for _ in live[len(found) :]]
            sequence.tables[index] = [NO_BLOCK] * live.start + found + fresh
            wanted.append(Wanted(index, len(found), fresh))
        for index, cache, pool in self._all:
            table = sequence.tables[index]
            while len(table) * cache.span < cache.policy.tokens_to_reserve(sequence.length):
                table.append(pool.allocate())
        return wanted

    def cache_imported(self, sequence: Sequence, start: int, stop: int) -> None:
        """Cache the first cache's blocks for these tokens, which have come while the rest of an import has not."""
        if self._is_caching:
            self._cache_full_blocks(sequence, 0, start, stop)

    def lasting_blocks(self, sequence: Sequence) -> list[int]:
        """Return the first cache's blocks that are complete and will not move, so that they can leave early."""
        return sequence.tables[0][: self.caches[0].policy.lasting_blocks(sequence.num_computed)]

    def live_blocks(self, sequence: Sequence) -> list[list[int]]:
        """Return, by cache, the blocks that another worker needs to go on with a sequence."""
        lives = [cache.live(sequence.num_computed) for _, cache, _ in self._shared]
        return [table[live.start : live.stop] for table, live in zip(sequence.tables, lives, strict=False)]

    def _extend_hashes(self, sequence: Sequence, salt: Salt) -> None:
        spans = sequence.images.spans if sequence.images else ()
        extend_hashes(sequence.hashes, sequence.token_ids, self._block_size, salt, spans)

    def _hash(self, sequence: Sequence, cache: Cache, place: int) -> bytes:
        """Return the hash of all tokens up to the end of a block."""
        return sequence.hashes[(place + 1) * cache.span // self._block_size - 1]

    def _find(self, sequence: Sequence, index: int, places: range) -> list[int]:
        if not sequence.hashes:
            return []
        return self.pools[index].find(self._hash(sequence, self.caches[index], place) for place in places)


def _held(block_ids: list[int]) -> list[int]:
    return [block_id for block_id in block_ids if block_id != NO_BLOCK]
