"""Which workers serve a request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Generic, TypeVar

from baton.config import Role, RouterConfig
from baton.errors import UnavailableError
from baton.requests.builder import Request
from baton.requests.hashing import extend_hashes

# Costs are in prompt tokens. One more running sequence slows a worker about as much as reading this many.
SEQUENCE_COST = 256


@dataclass(eq=False)
class Candidate:
    """A worker, as placement sees it."""

    role: Role
    host: str
    ready: bool = False
    load: int = 0  # the cost of this router's open calls on it
    cached: set[bytes] = field(default_factory=set)
    num_blocks: int | None = None  # in its pool, if it knows
    reserved_blocks: int = 0  # by this router's requests
    reserved_sequences: int = 0


W = TypeVar("W", bound=Candidate)


@dataclass
class Route(Generic[W]):
    context: W | None  # None if the generation worker computes the prompt
    generation: W
    context_cost: int
    generation_cost: int


class Placement:
    def __init__(self, config: RouterConfig, block_size: int) -> None:
        self._config = config
        self._block_size = block_size
        self._turns = {"context": count(), "generation": count()}

    def route(self, request: Request, workers: Sequence[W]) -> Route[W]:
        params = request.params
        num_tokens = len(request.prompt_ids)
        reusable = [] if params.scores_prompt else request.prompt_ids[:-1]
        hashes = extend_hashes([], reusable, self._block_size, params.cache_salt)
        missing = {
            worker: num_tokens - self._block_size * sum(1 for _ in takewhile(worker.cached.__contains__, hashes))
            for worker in workers
            if worker.ready
        }
        context = self._choose("context", missing, near=None)
        generation = self._choose("generation", missing, near=context)
        if generation is None:
            raise UnavailableError("no generation worker is ready")
        if missing[generation] <= self._config.max_local_prefill_length and 2 * missing[generation] < num_tokens:
            context = None
        return Route(context, generation, missing[context] if context else 0, SEQUENCE_COST * params.width)

    def _choose(self, role: Role, missing: dict[W, int], near: W | None) -> W | None:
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
