"""Which workers serve a request."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Generic, TypeVar

from baton.config import Role, RouterConfig
from baton.errors import UnavailableError
from baton.models.caches import IN_TIER, Cache, block_name, resume_point
from baton.requests.builder import Request, extend_hashes

# Costs are in prompt tokens. One more running sequence slows a worker about as much as reading this many.
SEQUENCE_COST = 256
_LOADING_COST = 1 / 8  # of a token that comes from a tier
_EARLY_TOKENS = 128  # fewer cross a link in less time than the calls for it take


@dataclass(eq=False)
class Candidate:
    """A worker, as placement sees it."""

    role: Role
    host: str
    ready: bool = False
    load: int = 0  # the cost of this router's open calls on it
    cached: set[bytes] = field(default_factory=set)
    num_blocks: int | None = None  # in its pool, if it knows
    caches: list[Cache] = field(default_factory=list)  # if it tells; else its one pool keeps every token
    shares_memory: bool = False
    arithmetic_version: int = 0  # workers of two share no KV and no stream
    reserved_blocks: Counter[int] = field(default_factory=Counter)  # by this router's requests, in each cache
    reserved_sequences: int = 0


W = TypeVar("W", bound=Candidate)


@dataclass
class Route(Generic[W]):
    context: W | None  # None if the generation worker computes the prompt
    generation: W
    context_cost: int
    generation_cost: int
    num_lent: int = 0  # tokens of the prompt whose KV the context worker is to take from the generation worker
    is_early: bool = False  # KV is to leave the context worker while it is computed


class Placement:
    def __init__(self, config: RouterConfig, block_size: int) -> None:
        self._config = config
        self._block_size = block_size
        self._turns = {"context": count(), "generation": count()}

    def route(self, request: Request, workers: Sequence[W]) -> Route[W]:
        params = request.params
        num_tokens = len(request.prompt_ids)
        may_reuse = not params.scores_prompt and any(worker.cached for worker in workers)
        reusable = request.prompt_ids[:-1] if may_reuse else []
        hashes = extend_hashes([], reusable, self._block_size, request.salt)
        ready = [worker for worker in workers if worker.ready]
        unpooled = {worker: num_tokens - self._num_cached(hashes, worker, tiers=False) for worker in ready}
        missing = {worker: num_tokens - self._num_cached(hashes, worker, tiers=True) for worker in ready}
        work = {worker: missing[worker] + int(_LOADING_COST * (unpooled[worker] - missing[worker])) for worker in ready}
        versions = {worker.arithmetic_version for worker in ready if worker.role == "generation"}
        context = self._choose("context", {each: work[each] for each in ready if each.arithmetic_version in versions})
        peers = [each for each in ready if context is None or each.arithmetic_version == context.arithmetic_version]
        generation = self._choose("generation", {each: work[each] for each in peers}, near=context)
        if generation is None:
            raise UnavailableError("no generation worker is ready")
        cost = SEQUENCE_COST * params.width
        is_local = missing[generation] <= self._config.max_local_prefill_length and 2 * missing[generation] < num_tokens
        if is_local or context is None:
            return Route(None, generation, 0, cost)
        is_near = context.host == generation.host
        crosses_a_link = not (is_near and context.shares_memory and generation.shares_memory)
        is_early = crosses_a_link and params.max_tokens != 1 and unpooled[generation] >= _EARLY_TOKENS
        # Between hosts, a GPU computes a prompt sooner than a socket carries its KV.
        if is_near and generation.caches and unpooled[generation] < missing[context]:
            num_lent = min(num_tokens - unpooled[generation] + 1, num_tokens - 1)  # a worker computes a prompt's last
            return Route(context, generation, num_tokens - num_lent, cost, num_lent, is_early)
        return Route(context, generation, work[context], cost, is_early=is_early)

    def _choose(self, role: Role, missing: dict[W, int], near: W | None = None) -> W | None:
        workers = [worker for worker in missing if worker.role == role]
        if not workers:
            return None
        turn = next(self._turns[role]) % len(workers)  # ties go round too
        workers = workers[turn:] + workers[:turn]
        if (routing := self._config.routing_of(role)) == "round_robin":
            return workers[0]
        aware = routing == "kv_cache_aware"

        def cost(worker: W) -> float:
            far = near is not None and worker.host != near.host
            return worker.load + missing[worker] * aware + far * min(missing[worker], SEQUENCE_COST) / 2

        return min(workers, key=cost)

    def _num_cached(self, hashes: list[bytes], worker: Candidate, tiers: bool) -> int:
        """The tokens that the worker will find, in its pools or also behind them."""
        size = self._block_size

        def is_found(name: bytes) -> bool:
            return name in worker.cached or (tiers and name + IN_TIER in worker.cached)

        def has(index: int, length: int) -> bool:
            return is_found(block_name(index, hashes[length // size - 1]))

        if all(cache.keeps_all for cache in worker.caches):
            return size * sum(1 for _ in takewhile(is_found if tiers else worker.cached.__contains__, hashes))
        return resume_point(worker.caches, has, 0, size * len(hashes))
