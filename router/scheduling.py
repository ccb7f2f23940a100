"""When a request runs, and on which workers. Nothing here calls a worker, so `baton plan` simulates with it.

`Admission` is the router's queue. A request leaves it once a generation worker has room for its reply. So the wait
comes before the first token, and a stream that has begun does not stall for blocks. `Placement` then chooses among the
workers that have room.
"""

import asyncio
from bisect import insort
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from baton.config import ROLES, Role, RouterConfig
from baton.config.arithmetic import Arithmetic
from baton.errors import BatonError, OverloadedError, PeerMismatchError, UnavailableError
from baton.models.caches import ALL, IN_TIER, Cache, cached_tokens
from baton.requests.builder import Request, extend_hashes
from baton.requests.images import tile_name, tiles_in
from baton.transport.members import Member

# Without max_tokens, a reply keeps room for this many more. All that is left of the context would be most of a pool.
HEADROOM_TOKENS = 512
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
    cached: set[bytes] = field(default_factory=set)  # the names of its cached blocks, and of its tiles' embeddings
    num_blocks: int | None = None  # in its pool, if it knows
    caches: list[Cache] = field(default_factory=list)  # if it names none, its one pool keeps every token
    shares_memory: bool = False
    arithmetic: Arithmetic = Arithmetic()
    reply_key: int = 0  # that of its arithmetic, or 0 until the worker has told it
    is_finishing: bool = False  # it would be ready, but is draining
    reserved_blocks: Counter[int] = field(default_factory=Counter)  # by this router's requests, in each cache
    reserved_sequences: int = 0
    member: Member = Member("", "generation", 0, "")  # what the controller says of it
    encoding_cost: float = 0.0  # of one token of an image

    def can_pair_with(self, other: "Candidate") -> bool:
        """Tell whether a request may be split between the two workers.

        Roles that differ in degree or processor are the operator's choice. But in the middle of a restart, an old and a
        new worker that differ at all would give an answer that neither the old nor the new cluster gives.
        """
        if self.arithmetic == other.arithmetic:
            return True
        is_same_restart = self.member.restart_number == other.member.restart_number
        return is_same_restart and not self.arithmetic.kv_conflict(other.arithmetic)


W = TypeVar("W", bound=Candidate)


@dataclass
class Route(Generic[W]):
    context: W | None  # None if the generation worker computes the prompt
    generation: W
    context_cost: int
    generation_cost: int
    num_prefix_tokens: int = 0  # the context worker takes their KV from the generation worker's cache
    is_early: bool = False  # the KV leaves the context worker while it is being computed


class Placement:
    """Chooses a request's workers by their load and by what they have cached. `Admission` calls it."""

    def __init__(self, config: RouterConfig, block_size: int) -> None:
        self._max_local_tokens = config.max_local_prefill_length
        self._routings = {role: config.routing_of(role) for role in ROLES}
        self._block_size = block_size
        self._turns = {role: count() for role in ROLES}

    def block_hashes(self, request: Request) -> list[bytes]:
        """Name the blocks of a prompt that a worker could take from its cache. Any thread may call this."""
        if request.params.scores_prompt:
            return []
        return extend_hashes([], request.prompt_ids[:-1], self._block_size, request.salt, request.image_spans)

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
        if request.image_spans:
            for worker in contexts or generations:  # only the worker that computes the prompt encodes
                work[worker] += _encoding_cost(request, worker, num_tokens - to_compute[worker])
        context = self._choose("context", contexts, work) if contexts else None
        peers = [each for each in generations if context is None or context.can_pair_with(each)]
        generation = self._choose("generation", peers, work, near=context)

        cost = SEQUENCE_COST * request.params.width
        is_mostly_cached = to_compute[generation] <= self._max_local_tokens and 2 * to_compute[generation] < num_tokens
        needs_image = tiles_in(request.image_spans, num_tokens - to_compute[generation], num_tokens)
        if context is None or (is_mostly_cached and not needs_image):  # an encoder would slow the worker's streams
            return Route(None, generation, 0, cost)
        is_same_host = context.host == generation.host
        needs_socket = not (is_same_host and context.shares_memory and generation.shares_memory)
        is_early = needs_socket and request.params.max_tokens != 1 and not_in_pool[generation] >= _EARLY_TOKENS
        # Between hosts, a GPU computes a prompt sooner than a socket carries its KV.
        if is_same_host and generation.caches and not_in_pool[generation] < to_compute[context]:
            # A Prefill always computes its last token, so the generation worker's is one longer than its cached part.
            num_prefix_tokens = min(num_tokens - not_in_pool[generation] + 1, num_tokens - 1)
            if request.image_spans:
                num_prefix_tokens = self._prefix_without_pixels(request, hashes, generation, num_prefix_tokens)
            if num_prefix_tokens - 1 > num_tokens - to_compute[context]:
                rest = num_tokens - num_prefix_tokens + _encoding_cost(request, context, num_prefix_tokens)
                return Route(context, generation, rest, cost, num_prefix_tokens, is_early)
        return Route(context, generation, work[context], cost, is_early=is_early)

    def _prefix_without_pixels(self, request: Request, hashes: list[bytes], worker: Candidate, num_tokens: int) -> int:
        """Shorten a prefix until the worker need compute no token of an image for it. The result may be zero.

        Say that a tile has the tokens 40 to 103, and that the worker has cached 96. A prefix of 97 tokens would need
        the tile. One of 33 needs only token 32, which is text.
        """
        while num_tokens:
            num_cached = self._num_cached(hashes[: (num_tokens - 1) // self._block_size], worker, tiers=False)
            tiles = tiles_in(request.image_spans, num_cached, num_tokens)
            if not tiles:
                return num_cached + 1 if num_cached else 0
            num_tokens = request.image_spans[tiles.start].start
        return 0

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


def _encoding_cost(request: Request, worker: Candidate, num_cached: int) -> int:
    """Estimate, in prompt tokens, what a worker spends on the tiles that reach past its first `num_cached` tokens."""
    uncached = {
        tile_name(span, request.params.cache_salt): span.num_tokens
        for span in request.image_spans
        if span.stop > num_cached
    }
    return int(worker.encoding_cost * sum(count for name, count in uncached.items() if name not in worker.cached))


class QueueOrder(NamedTuple):
    """A request's place in the queue. The lowest goes first."""

    new: bool  # false for a recovery, which is neither refused nor paused
    priority: int
    arrival: int


@dataclass(eq=False)
class Ticket(Generic[W]):
    """What an admitted request has reserved on its workers."""

    request: Request
    route: Route[W]
    blocks: Counter[int]  # in each of the generation worker's caches
    num_known: int  # the length of the reply when `blocks` was worked out


@dataclass(eq=False)
class _Waiter(Generic[W]):
    order: QueueOrder
    request: Request
    num_known: int
    reply_key: int
    hashes: list[bytes] | None
    on_admitted: Callable[[], None]
    admitted: asyncio.Future[Ticket[W]] = field(default_factory=asyncio.Future)

    def fail(self, error: BatonError) -> None:
        if not self.admitted.cancelled():
            self.admitted.set_exception(error)


class Admission(Generic[W]):
    """Owns the queue, and what this router has reserved on each worker. Flights call it, on the router's loop."""

    def __init__(self, config: RouterConfig, block_size: int, max_model_len: int) -> None:
        self._config = config
        self._block_size = block_size
        self._max_model_len = max_model_len
        self._placement = Placement(config, block_size)
        self.block_hashes = self._placement.block_hashes
        self._queue: list[_Waiter[W]] = []
        self._outage_timer: asyncio.TimerHandle | None = None
        # Call `dispatch` after a change to these.
        self.workers: list[W] = []
        self.num_routers = 1  # each router hands out its share of every worker
        self.paused = False

    @property
    def num_queued(self) -> int:
        return len(self._queue)

    async def admit(
        self,
        request: Request,
        order: QueueOrder,
        num_known: int,
        *,
        reply_key: int = 0,
        hashes: list[bytes] | None = None,
        on_admitted: Callable[[], None] = lambda: None,
    ) -> Ticket[W]:
        """Wait for a ticket, which the caller must release.

        `num_known` is the length of the reply so far, and `reply_key` names the arithmetic that drew it. `on_admitted`
        is called at the very moment of admission, which is before this coroutine wakes.
        """
        waiter = _Waiter[W](order, request, num_known, reply_key, hashes, on_admitted)
        insort(self._queue, waiter, key=attrgetter("order"))
        self.dispatch()
        if len(self._queue) > self._config.max_queued_requests:
            self._refuse_last()
        try:
            return await waiter.admitted
        except asyncio.CancelledError:
            if waiter in self._queue:
                self._queue.remove(waiter)
                self.dispatch()
            elif not waiter.admitted.cancelled() and not waiter.admitted.exception():
                self.release(waiter.admitted.result())
            raise

    def extend(self, ticket: Ticket[W], num_known: int) -> None:
        """Keep the headroom of a reply without `max_tokens`, each time that it has grown by a block."""
        if num_known < ticket.num_known + self._block_size:
            return
        worker = ticket.route.generation
        worker.reserved_blocks -= ticket.blocks
        ticket.num_known = num_known
        ticket.blocks = self._blocks_for(ticket.request, num_known, worker)
        worker.reserved_blocks += ticket.blocks

    def release(self, ticket: Ticket[W]) -> None:
        self.release_context(ticket)
        worker = ticket.route.generation
        worker.load -= ticket.route.generation_cost
        worker.reserved_blocks -= ticket.blocks
        worker.reserved_sequences -= ticket.request.params.width
        self.dispatch()

    @staticmethod
    def release_context(ticket: Ticket[W]) -> None:
        """Take the request off its context worker's load, since its prompt is computed."""
        if context := ticket.route.context:
            context.load -= ticket.route.context_cost
            ticket.route.context_cost = 0

    def dispatch(self) -> None:
        """Admit from the head of the queue. Nobody overtakes, so a large request is not starved by small ones."""
        while self._queue and not self._is_held(waiter := self._queue[0]):
            if self._is_stranded(waiter.reply_key):
                waiter.fail(PeerMismatchError("no worker is left with the arithmetic that began this reply"))
            elif not waiter.admitted.cancelled():
                ticket = self.reserve(waiter.request, waiter.num_known, waiter.reply_key, waiter.hashes)
                if ticket is None:
                    break
                waiter.admitted.set_result(ticket)
                waiter.on_admitted()
            del self._queue[0]
        self._watch_for_outage()

    def reserve(
        self, request: Request, num_known: int = 0, reply_key: int = 0, hashes: list[bytes] | None = None
    ) -> Ticket[W] | None:
        """Make a ticket without a place in the queue. Return None if no generation worker has room."""
        workers = [each for each in self._generation_workers_for(reply_key) if self._has_room(each, request, num_known)]
        if not workers:
            return None
        if not num_known:  # a reply that has begun is computed again where it goes on
            workers += [each for each in self.workers if each.role == "context" and each.ready]
        route = self._placement.route(request, workers, hashes)
        ticket = Ticket(request, route, self._blocks_for(request, num_known, route.generation), num_known)
        if route.context:
            route.context.load += route.context_cost
        route.generation.load += route.generation_cost
        route.generation.reserved_blocks += ticket.blocks
        route.generation.reserved_sequences += request.params.width
        return ticket

    def _generation_workers_for(self, reply_key: int) -> list[W]:
        """A draining worker takes only a reply that has begun, and only if no worker that stays has its arithmetic."""
        alike = [each for each in self.workers if each.role == "generation" and reply_key in (0, each.reply_key)]
        if reply_key and all(each.member.draining for each in alike):
            return [each for each in alike if each.is_finishing]
        return [each for each in alike if each.ready]

    def _is_held(self, waiter: _Waiter[W]) -> bool:
        return self.paused and waiter.order.new

    def _is_stranded(self, reply_key: int) -> bool:
        """Tell whether every generation worker has told its arithmetic, and none has this one."""
        if not reply_key:
            return False
        keys = {each.reply_key for each in self.workers if each.role == "generation"}
        return bool(keys) and 0 not in keys and reply_key not in keys

    def _has_room(self, worker: W, request: Request, num_known: int) -> bool:
        if not worker.reserved_sequences:  # the worker itself copes with a request that is larger than its pool
            return True
        if (worker.reserved_sequences + request.params.width) * self.num_routers > worker.member.max_batch_size:
            return False
        if self._config.capacity_scheduler_policy == "max_utilization":
            return True
        blocks = worker.reserved_blocks + self._blocks_for(request, num_known, worker)
        return all(
            blocks[index] * self.num_routers <= each.num_blocks for index, each in enumerate(self._caches(worker))
        )

    def _caches(self, worker: W) -> list[Cache]:
        if worker.caches or worker.num_blocks is None:
            return worker.caches
        return [Cache("full", self._block_size, ALL, worker.num_blocks)]

    def _blocks_for(self, request: Request, num_known: int, worker: W) -> Counter[int]:
        params = request.params
        num_new = request.max_new_tokens(self._max_model_len)
        if params.max_tokens is None:
            num_new = min(num_new, num_known + HEADROOM_TOKENS)
        num_prompt = len(request.prompt_ids)
        blocks = Counter[int]()
        for index, cache in enumerate(self._caches(worker)):
            peak = cache.policy.peak_blocks_together(
                num_prompt, num_prompt + num_new, params.width, params.use_beam_search
            )
            blocks[index] = peak + cache.policy.spare_blocks(params.width)
        return blocks

    def _refuse_last(self) -> None:
        """Refuse the last request in line, so that a full queue still takes one of higher priority."""
        if self._queue[-1].order.new:
            limit = self._config.max_queued_requests
            self._queue.pop().fail(OverloadedError(f"the cluster is overloaded, and its queue of {limit} is full"))

    def _watch_for_outage(self) -> None:
        """Run a timer for as long as requests wait and no generation worker is ready."""
        is_waiting = self._queue and not self._is_held(self._queue[0])
        if is_waiting and not any(each.ready and each.role == "generation" for each in self.workers):
            if self._outage_timer is None:
                self._outage_timer = asyncio.get_running_loop().call_later(self._config.restart_timeout, self._give_up)
        elif self._outage_timer:
            self._outage_timer.cancel()
            self._outage_timer = None

    def _give_up(self) -> None:
        waiters = self._queue
        self._queue = []
        self._outage_timer = None
        for waiter in waiters:
            waiter.fail(UnavailableError(f"no generation worker came up in {self._config.restart_timeout:g} s"))
