"""The kinds of cache that a model can have, and the policy of each.

A mixer is the part of a layer that looks at earlier tokens, such as attention. Mixers that keep the same thing share a
`Cache`, which has a pool of equal blocks. A sequence has a table of blocks for each cache, and an index in a table is
called a place. The scheduler, the router, the planner and the transfers never branch on a cache's kind. They ask its
`policy` what a sequence needs, how it grows and what it gives back.

The first cache is the one that reaches furthest. Only its `lasting_blocks` are sent while a prompt is still being
computed, and only its blocks are named by their hash alone (`block_name`).

To add a kind of cache for a new mixer:

1. In `architecture/`, add the mixer to `Mixer`, and let it say what it keeps of a sequence, as `Kept`.
   A mixer that keeps several things has an inner part for each further one, with its own `kept` (a `Keeper`).
2. If no policy below fits, write a subclass of `Policy`, and list it in `Kind` and `POLICIES`. Then have `_kind_of`
   choose it. Recurrent state of any shape fits `StatePolicy`, and any entry for every token fits `FullPolicy`.
3. Give each runner the layout of a block: `block_shape` in `baton/engine/cpu/layout.py`,
   `rank_block_shape` in `baton/models/tensors/sharding.py` and `Paging` in `baton/engine/torch/kernels/batch.py`.
   These three take any recurrent state as it is.
4. Compute the mixer, with a case in the `match` of `baton/engine/cpu/model.py` and of `baton/engine/torch/decoder.py`.
   Give `_widest` in `baton/engine/footprint.py` a case too, which sizes a GPU's buffers.

A cache that no mixer reads has a policy too, but `caches_of` adds it by name. The routes and the taps are examples.
"""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import ClassVar, Literal

from baton.config import EngineConfig
from baton.models.architecture import NO_WINDOW, Architecture, Keeper, Kept, Tap

NO_BLOCK = -1  # stands in a table where a block has been given back
ALL = NO_WINDOW - 1  # the reach of a layer that sees every earlier token
_EVERY_TOKEN = Kept(ALL, num_heads=1, shape=())  # all that sizes a cache of taps or of routes
IN_TIER = b"\xff"  # follows the name of a block that lies in a tier behind the pool

# The next four values are chosen, not derived, and docs/models.md has the sizes that follow from them.
# `--state-blocks` overrides `_TOKENS_PER_STATE` and `_MIN_STATES`.
SNAPSHOT_TOKENS = 128  # a later request can take up a recurrent state at each multiple of this
_TOKENS_PER_STATE = 1024  # there is one block of state for so many tokens of the first pool
_MIN_STATES = 16
_WINDOW_SEQUENCES = 64  # beside a full cache, a window's pool has room for at least so many sequences
# There is room for one sequence's unfinished groups for so many tokens. In DeepSeek V4, those then take about as much
# memory as the entries.
_TOKENS_PER_UNPOOLED = 4096

Kind = Literal["full", "window", "state", "entries", "unpooled", "routes", "taps", "draft"]


@dataclass(frozen=True)
class Cache:
    """The shape of one cache. A router makes it again from the four values in a worker's `Hello`."""

    kind: Kind
    span: int  # how many tokens a block covers; a multiple of `block_size`
    reach: int  # how many tokens back the next token needs
    num_blocks: int
    layers: tuple[Keeper, ...] = ()  # only runners know them

    @cached_property
    def policy(self) -> "Policy":
        return POLICIES[self.kind](self)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.span)

    def live(self, num_computed: int) -> range:
        """Return the places in its table that a sequence needs to go on after `num_computed` tokens.

        With a span of 16 and a reach of 20, token 50 needs tokens 30 to 49, which lie in places 1, 2 and 3.
        """
        return range(max(num_computed - self.reach, 0) // self.span, self.blocks_for(num_computed))

    def needed_to_skip(self, num_computed: int, length: int) -> range:
        """Return the places whose full blocks a sequence must find, to skip from `num_computed` tokens to `length`.

        With a span of 16, a full cache needs places 1 to 3 to skip from 20 to 64. A reach of 20 needs only 2 and 3.
        """
        return range(max(self.live(length).start, num_computed // self.span), length // self.span)


class Policy(ABC):
    """How sequences use the blocks of one kind of cache. A policy only answers questions, and holds no blocks."""

    noun: ClassVar[str] = "KV"  # what a message calls its blocks
    dtype: ClassVar[str | None] = None  # None stands for `--kv-dtype`
    is_shared: ClassVar[bool] = True  # other requests, other workers and the tiers can have its blocks
    is_divided_by_ranks: ClassVar[bool] = True
    gives_blocks_back: ClassVar[bool]  # a sequence lets go of blocks that are out of reach, while it still runs
    holds_drafts: ClassVar[bool] = True  # a drafted token is written like any other, and can be taken back
    holds_trees: ClassVar[bool] = True  # so is a side branch of drafts, which needs a slot for each token
    can_reuse_last_block: ClassVar[bool] = False  # in an empty pool, a sequence can write over its last full block

    def __init__(self, cache: Cache) -> None:
        self.cache = cache

    @classmethod
    def pool_shape(cls, kept: Kept, config: EngineConfig, first: Cache | None) -> tuple[int, int]:
        """Return the span and the number of blocks that a worker gives a cache of this kind, after the `first`."""
        assert config.kv_blocks
        return config.block_size, config.kv_blocks

    # What a sequence needs

    @abstractmethod
    def peak_blocks(self, num_tokens: int) -> int:
        """Return the most blocks that a sequence must hold at one time, on its way to this length."""

    def peak_blocks_in_chunks(self, num_tokens: int, num_at_once: int) -> int:
        """Return `peak_blocks` for a sequence that has to compute up to `num_at_once` tokens in one chunk.

        With a span of 16 and a reach of 20, one token needs 3 blocks. The next 35 tokens can touch 3 more.
        """
        in_one_chunk = self.peak_blocks(num_tokens) + self.cache.blocks_for(num_at_once - 1)
        return min(in_one_chunk, self.cache.blocks_for(num_tokens))

    def peak_blocks_together(self, num_shared: int, num_tokens: int, width: int, are_beams: bool) -> int:
        """Return `peak_blocks` for `width` sequences that share their first `num_shared` tokens.

        With a span of 16, three sequences of 60 tokens that share 40 hold 2 blocks together, and 2 more each: 8.
        """
        shared_blocks = num_shared // self.cache.span
        own_blocks = self.cache.blocks_for(num_tokens) - shared_blocks
        return min(shared_blocks + width * own_blocks, width * self.peak_blocks(num_tokens))

    def blocks_to_fork(self, num_shared: int, lengths: list[int]) -> int:
        """Return how many more blocks sequences of these lengths need, when they fork after `num_shared` tokens."""
        shared_blocks = num_shared // self.cache.span
        return sum(min(self.cache.blocks_for(each) - shared_blocks, self.peak_blocks(each)) for each in lengths)

    def spare_blocks(self, num_sequences: int) -> int:
        """Return how many blocks to keep free for decoding sequences, so that admitting one does not preempt them."""
        return num_sequences

    # How it grows

    @abstractmethod
    def tokens_to_reserve(self, num_tokens: int) -> int:
        """Return for how many of its tokens a sequence gets blocks at once. The others get theirs step by step."""

    @abstractmethod
    def blocks_to_skip(self, length: int) -> int:
        """Return how many free blocks a running sequence needs, to skip ahead to `length` and write its next token."""

    # What it gives back

    @abstractmethod
    def lasting_blocks(self, num_tokens: int) -> int:
        """Return how many blocks at the start of its table these tokens fill, which a sequence holds until it ends."""

    def out_of_reach(self, before: int, after: int) -> range:
        """Return the places that a sequence stops needing, as its computed tokens go from `before` to `after`."""
        return range(self.cache.live(before).start, self.cache.live(after).start)


class FullPolicy(Policy):
    """The cache has an entry for every token, and each later token needs them all."""

    gives_blocks_back = False

    def peak_blocks(self, num_tokens: int) -> int:
        return self.cache.blocks_for(num_tokens)

    def tokens_to_reserve(self, num_tokens: int) -> int:
        """Reserve them all, because two prompts that each got half of their blocks would wait for each other."""
        return num_tokens

    def blocks_to_skip(self, length: int) -> int:
        """The sequence needs none, because it trades blocks that it has reserved for the cached ones."""
        return 0

    def lasting_blocks(self, num_tokens: int) -> int:
        return num_tokens // self.cache.span


class WindowPolicy(Policy):
    """The cache has an entry for every token, but a token needs only those of the last `reach` tokens."""

    gives_blocks_back = True

    @classmethod
    def pool_shape(cls, kept: Kept, config: EngineConfig, first: Cache | None) -> tuple[int, int]:
        span, num_blocks = super().pool_shape(kept, config, first)
        if first is None:
            return span, num_blocks
        per_sequence = config.blocks_for(kept.reach) + 2  # one for a window that straddles blocks, and one spare
        quarter = num_blocks // first.layers[0].kept.stride // 4  # of as many slots as the first cache has
        return span, min(num_blocks, max(quarter, _WINDOW_SEQUENCES * per_sequence))

    def peak_blocks(self, num_tokens: int) -> int:
        """With a span of 16 and a reach of 20, token 50 and those that it needs (30 to 49) touch 2 + 1 blocks."""
        return min(self.cache.blocks_for(num_tokens), self.cache.blocks_for(self.cache.reach) + 1)

    def tokens_to_reserve(self, num_tokens: int) -> int:
        return 0

    def blocks_to_skip(self, length: int) -> int:
        return self.peak_blocks(length + 1)

    def lasting_blocks(self, num_tokens: int) -> int:
        return 0


class StatePolicy(WindowPolicy):
    """The cache has a recurrent state, which acts as a window that reaches one token back.

    A block holds the state after the last computed token of its span. So a full block is a snapshot, from which another
    request can go on.
    """

    noun = "state"
    dtype = "float32"
    holds_drafts = False  # a state cannot be wound back, so the next step computes the accepted drafts again
    holds_trees = False
    can_reuse_last_block = True

    @classmethod
    def pool_shape(cls, kept: Kept, config: EngineConfig, first: Cache | None) -> tuple[int, int]:
        assert config.kv_blocks
        span = config.block_size * config.blocks_for(SNAPSHOT_TOKENS)
        by_tokens = min(config.kv_blocks * config.block_size // _TOKENS_PER_STATE, 4 * config.max_batch_size)
        return span, config.state_blocks or max(by_tokens, _MIN_STATES)

    def peak_blocks(self, num_tokens: int) -> int:
        return 1

    def peak_blocks_together(self, num_shared: int, num_tokens: int, width: int, are_beams: bool) -> int:
        """At a snapshot, beams that share a state each leave it for a block of their own."""
        return 2 * width - 1 if are_beams else width

    def blocks_to_fork(self, num_shared: int, lengths: list[int]) -> int:
        """The last sequence to write keeps the shared state, and each of the others copies it."""
        return max(len(lengths) - 1, 0)

    def spare_blocks(self, num_sequences: int) -> int:
        return 0


class EntriesPolicy(FullPolicy):
    """The cache has one entry for each complete group of tokens. A block holds whole groups."""

    holds_trees = False

    @classmethod
    def pool_shape(cls, kept: Kept, config: EngineConfig, first: Cache | None) -> tuple[int, int]:
        """Hold the tokens of `kv_blocks`. With larger blocks, each sequence also has one half empty and one spare."""
        assert config.kv_blocks
        span = math.lcm(config.block_size, kept.stride)
        by_tokens = -(-config.kv_blocks * config.block_size // span)
        return span, min(by_tokens + 2 * config.max_batch_size, config.kv_blocks)


class UnpooledPolicy(WindowPolicy):
    """The cache has the tokens of the groups that are not pooled yet. A block holds whole groups.

    Its blocks are large, and a sequence holds one or two. So it is sized by sequences, as a pool of states is.
    """

    dtype = "float32"
    holds_trees = False

    @classmethod
    def pool_shape(cls, kept: Kept, config: EngineConfig, first: Cache | None) -> tuple[int, int]:
        assert config.kv_blocks
        span = math.lcm(config.block_size, kept.stride)
        by_tokens = config.kv_blocks * config.block_size // _TOKENS_PER_UNPOOLED
        num_sequences = max(min(by_tokens, config.max_batch_size), _WINDOW_SEQUENCES)
        per_sequence = 3 if kept.reach else 1  # an overlap takes the block before, and one for the prefix cache
        for_prompts = -(-config.token_budget // span)
        return span, min(num_sequences * per_sequence + for_prompts, config.kv_blocks)

    def spare_blocks(self, num_sequences: int) -> int:
        """Without an overlap, a sequence gives its block back before it needs the next."""
        return num_sequences if self.cache.reach else 0


class RoutesPolicy(FullPolicy):
    """The cache has the ids of the experts that each token was routed to."""

    dtype = "float16"


class TapsPolicy(FullPolicy):
    """The cache has the hidden states that a drafting head reads."""

    dtype = "bfloat16"


class DraftPolicy(FullPolicy):
    """The cache belongs to a drafter, which has one rank and computes each sequence for itself."""

    is_shared = False
    is_divided_by_ranks = False


POLICIES: dict[Kind, type[Policy]] = {
    "full": FullPolicy,
    "window": WindowPolicy,
    "state": StatePolicy,
    "entries": EntriesPolicy,
    "unpooled": UnpooledPolicy,
    "routes": RoutesPolicy,
    "taps": TapsPolicy,
    "draft": DraftPolicy,
}


def _kind_of(kept: Kept) -> Kind:
    if kept.is_state:
        return "state"
    if kept.is_unpooled:
        return "unpooled"
    if kept.stride > 1:
        return "entries"
    return "full" if kept.reach == ALL else "window"


def caches_of(model: Architecture, config: EngineConfig, is_draft: bool = False) -> tuple[Cache, ...]:
    """Return a model's caches, of which the first reaches furthest.

    A draft model keeps every token, also in a layer with a window. So its caches all take one table of blocks.
    """
    caches: list[Cache] = []

    def add(kind: Kind, kept: Kept, layers: Sequence[Keeper]) -> None:
        span, num_blocks = POLICIES[kind].pool_shape(kept, config, first=caches[0] if caches else None)
        caches.append(Cache(kind, span, kept.reach, num_blocks, tuple(layers)))

    groups: dict[tuple[Kept, type], list[Keeper]] = {}  # runners lay out each type of part in its own way
    for keeper in model.keepers:
        kept = keeper.kept
        is_never_outgrown = not kept.is_state and kept.reach + 1 >= (model.max_positions or NO_WINDOW)
        if is_draft or is_never_outgrown:
            kept = kept._replace(reach=ALL)
        groups.setdefault((kept, type(keeper)), []).append(keeper)
    for kept, part_type in sorted(groups, key=lambda key: (key[0].is_state, -key[0].reach, key[0].stride)):
        add("draft" if is_draft else _kind_of(kept), kept, groups[kept, part_type])
    if is_draft:
        return tuple(caches)
    if config.enable_return_routed_experts:
        add("routes", _EVERY_TOKEN, list(model.routes.values()))
    if model.taps:
        add("taps", _EVERY_TOKEN, model.taps)
    return tuple(caches)


def blocks_within(
    model: Architecture,
    draft: Architecture | None,
    config: EngineConfig,
    pool_bytes: Callable[[Cache, EngineConfig], int],
    num_bytes: float,
) -> int:
    """Return the largest `kv_blocks` with which all of a worker's pools fit into `num_bytes`."""

    def all_caches(kv_blocks: int) -> tuple[Cache, ...]:
        sized = config.with_blocks(kv_blocks)
        return caches_of(model, sized) + (caches_of(draft, sized, is_draft=True) if draft else ())

    block_bytes = [pool_bytes(replace(cache, num_blocks=1), config) for cache in all_caches(1)]

    def all_bytes(kv_blocks: int) -> int:
        return sum(cache.num_blocks * each for cache, each in zip(all_caches(kv_blocks), block_bytes, strict=True))

    return bisect_right(range(1, 2**31), num_bytes, key=all_bytes)


def place_of(layer: Keeper, caches: tuple[Cache, ...]) -> tuple[int, int]:
    """Return the index of a layer's cache, and the layer's index in that cache."""
    return next((index, cache.layers.index(layer)) for index, cache in enumerate(caches) if layer in cache.layers)


def taps_in(caches: tuple[Cache, ...]) -> list[Tap]:
    return [layer for cache in caches for layer in cache.layers if isinstance(layer, Tap)]


def block_name(index: int, block_hash: bytes) -> bytes:
    """Return what the routers and the tiers call a block of a worker's `index`-th cache."""
    return block_hash + bytes([index]) if index else block_hash


def holds_trees(caches: Sequence[Cache]) -> bool:
    """Tell whether drafts can have side branches. The blocks of such caches all span `block_size` tokens."""
    return all(cache.policy.holds_trees for cache in caches)


def resume_unit(caches: Sequence[Cache]) -> int:
    """Return the tokens at whose multiples a sequence can go on from cached blocks."""
    return math.lcm(*(cache.span for cache in caches))


def resume_point(caches: Sequence[Cache], has: Callable[[int, int], bool], start: int, limit: int) -> int:
    """Return the furthest length from `start` to `limit` that every cache can go on from.

    `has(index, length)` tells whether a cache has the block that ends at that length.

    Say that a full cache has the first 300 tokens, and a cache of states has only the snapshot at 128. From a limit of
    400, the search tries 384. The full cache lowers that to 256, and the states lower it to 128, which both have.
    """
    unit = resume_unit(caches)
    length = limit // unit * unit
    while length > start:
        tried = length
        for index, cache in enumerate(caches):
            if not cache.policy.is_shared:
                continue
            for place in cache.needed_to_skip(start, length):
                if not has(index, (place + 1) * cache.span):
                    length = place * cache.span // unit * unit
                    break
        if length == tried:
            return length
    return start


def cached_tokens(
    caches: Sequence[Cache], hashes: list[bytes], block_size: int, is_found: Callable[[bytes], bool]
) -> int:
    """Return how many tokens of a sequence a worker need not compute, if it has the blocks whose names are found."""
    if not any(cache.policy.gives_blocks_back for cache in caches):  # such caches fill and empty together
        return block_size * len(list(takewhile(is_found, hashes)))

    def has(index: int, length: int) -> bool:
        return is_found(block_name(index, hashes[length // block_size - 1]))

    return resume_point(caches, has, 0, block_size * len(hashes))
