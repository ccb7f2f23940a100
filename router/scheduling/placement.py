"""Which workers serve a request."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

from baton.config import ROLES, Role, RouterConfig
from baton.config.arithmetic import Arithmetic
from baton.errors import UnavailableError
from baton.models.caches import IN_TIER, Cache, cached_tokens
from baton.requests.builder import Request, extend_hashes

# Costs are in prompt tokens. One more running sequence slows a worker about as much as reading this many.
SEQUENCE_COST = 256
_LOADING_COST = 1 / 8  # of a token that comes from a tier
_EARLY_TOKENS = 128  # fewer cross a network in less time than an early transfer takes to set up


@dataclass(eq=False)
class Candidate:
    """A worker, as the queue and placement see it."""

    role: Role
    host: str
    ready: bool = False
    load: int = 0  # the cost of this router's requests on it
    cached: set[bytes] = field(default_factory=set)  # the names of its cached blocks
    num_blocks: int | None = None  # in its pool, if it knows
    caches: list[Cache] = field(default_factory=list)  # if it names none, its one pool keeps every token
    shares_memory: bool = False
    arithmetic: Arithmetic = Arithmetic()
    reply_key: int = 0  # that of its arithmetic, or 0 until the worker has told it
    restart_number: int = 0  # of the restart whose settings it runs
    is_finishing: bool = False  # it would be ready, but is draining
    reserved_blocks: Counter[int] = field(default_factory=Counter)  # by this router's requests, in each cache
    reserved_sequences: int = 0

    def can_pair_with(self, other: "Candidate") -> bool:
        """Tell whether a request may be split between the two workers.

        Roles that differ in degree or processor are the operator's choice. But in the middle of a restart, an old and a
        new worker that differ at all would give an answer that neither the old nor the new cluster gives.
        """
        if self.arithmetic == other.arithmetic:
            return True
        return self.restart_number == other.restart_number and not self.arithmetic.kv_conflict(other.arithmetic)


W = TypeVar("W", bound=Candidate)


@dataclass
class Route(Generic[W]):
    context: W | None  # None if the generation worker computes the prompt
    generation: W
    context_cost: int
    generation_cost: int
    num_prefix_tokens: int = (
        0  # tokens of the prompt whose KV the context worker takes from the generation worker's cache
    )
    is_early: bool = False  # the KV leaves the context worker while it is being computed


class Placement:
    def __init__(self, config: RouterConfig, block_size: int) -> None:
        self._max_local_tokens = config.max_local_prefill_length
        self._routings = {role: config.routing_of(role) for role in ROLES}
        self._block_size = block_size
        self._turns = {role: count() for role in ROLES}

    def block_hashes(self, request: Request) -> list[bytes]:
        """Name the blocks of a prompt that a worker could take from its cache. Any thread may call this."""
        if request.params.scores_prompt:
            return []
        return extend_hashes([], request.prompt_ids[:-1], self._block_size, request.salt)

    def route(self, request: Request, workers: Sequence[W], hashes: list[bytes] | None = None) -> Route[W]:
        """Choose among `workers`, all of which can take the request. A context worker is chosen first."""
        if hashes is None:
            hashes = self.block_hashes(request)
        num_tokens = len(request.prompt_ids)
        not_in_pool = {worker: num_tokens - self._num_cached(hashes, worker, tiers=False) for worker in workers}
        to_compute = {worker: num_tokens - self._num_cached(hashes, worker, tiers=True) for worker in workers}
        work = {
            worker: to_compute[worker] + int(_LOADING_COST * (not_in_pool[worker] - to_compute[worker]))
            for worker in workers
        }

        generations = [worker for worker in workers if worker.role == "generation"]
        if not generations:
            raise UnavailableError("no generation worker is ready")
        contexts = [each for each in workers if each.role == "context" and any(map(each.can_pair_with, generations))]
        context = self._choose("context", contexts, work) if contexts else None
        peers = [each for each in generations if context is None or context.can_pair_with(each)]
        generation = self._choose("generation", peers, work, near=context)

        cost = SEQUENCE_COST * request.params.width
        is_mostly_cached = to_compute[generation] <= self._max_local_tokens and 2 * to_compute[generation] < num_tokens
        if context is None or is_mostly_cached:
            return Route(None, generation, 0, cost)
        is_same_host = context.host == generation.host
        needs_socket = not (is_same_host and context.shares_memory and generation.shares_memory)
        is_early = needs_socket and request.params.max_tokens != 1 and not_in_pool[generation] >= _EARLY_TOKENS
        # Between hosts, a GPU computes a prompt sooner than a socket carries its KV.
        if is_same_host and generation.caches and not_in_pool[generation] < to_compute[context]:
            # A Prefill always computes its last token, so the generation worker's is one longer than its cached part.
            num_prefix_tokens = min(num_tokens - not_in_pool[generation] + 1, num_tokens - 1)
            return Route(context, generation, num_tokens - num_prefix_tokens, cost, num_prefix_tokens, is_early)
        return Route(context, generation, work[context], cost, is_early=is_early)

    def _choose(self, role: Role, workers: list[W], work: dict[W, int], near: W | None = None) -> W:
        turn = next(self._turns[role]) % len(workers)
        workers = workers[turn:] + workers[:turn]  # so ties go round too
        routing = self._routings[role]
        if routing == "round_robin":
            return workers[0]

        def cost(worker: W) -> float:
            total: float = worker.load
            if routing == "kv_cache_aware":
                total += work[worker]
            if near and worker.host != near.host:
                total += min(work[worker], SEQUENCE_COST) / 2
            return total

        return min(workers, key=cost)

    def _num_cached(self, hashes: list[bytes], worker: Candidate, tiers: bool) -> int:
        """Count the tokens that the worker will find in its pools, or also in the tiers behind them."""

        def is_anywhere(name: bytes) -> bool:
            return name in worker.cached or name + IN_TIER in worker.cached

        is_found = is_anywhere if tiers else worker.cached.__contains__
        return cached_tokens(worker.caches, hashes, self._block_size, is_found)
