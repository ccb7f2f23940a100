"""The router's queue. A request leaves it once a generation worker has room for its reply.

So the wait comes before the first token, and a stream that has begun does not stall for blocks.
"""

import asyncio
from bisect import insort
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from baton.config import RouterConfig
from baton.errors import BatonError, OverloadedError, PeerMismatchError, UnavailableError
from baton.models.caches import ALL, Cache
from baton.requests.builder import Request
from baton.router.scheduling.placement import Placement, Route
from baton.router.workers import Worker

# Without max_tokens, a reply keeps room for this many more. All that is left of the context would be most of a pool.
HEADROOM_TOKENS = 512


class QueueOrder(NamedTuple):
    """A request's place in the queue. The lowest goes first."""

    new: bool  # false for a recovery, which is neither refused nor paused
    priority: int
    arrival: int


@dataclass(eq=False)
class Ticket:
    """What an admitted request has reserved on its workers."""

    request: Request
    route: Route[Worker]
    blocks: Counter[int]  # in each of the generation worker's caches
    num_known: int  # the length of the reply when `blocks` was worked out


@dataclass(eq=False)
class _Waiter:
    order: QueueOrder
    request: Request
    num_known: int
    reply_key: int
    hashes: list[bytes] | None
    on_admitted: Callable[[], None]
    admitted: asyncio.Future[Ticket] = field(default_factory=asyncio.Future)

    def fail(self, error: BatonError) -> None:
        if not self.admitted.cancelled():
            self.admitted.set_exception(error)


class Admission:
    """Owns the queue, and what this router has reserved on each worker. Flights call it, on the router's loop."""

    def __init__(self, config: RouterConfig, block_size: int, max_model_len: int) -> None:
        self._config = config
        self._block_size = block_size
        self._max_model_len = max_model_len
        self._placement = Placement(config, block_size)
        self.block_hashes = self._placement.block_hashes
        self._queue: list[_Waiter] = []
        self._outage_timer: asyncio.TimerHandle | None = None
        # Call `dispatch` after a change to these.
        self.workers: list[Worker] = []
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
    ) -> Ticket:
        """Wait for a ticket, which the caller must release.

        `num_known` is the length of the reply so far, and `reply_key` names the arithmetic that drew it. `on_admitted`
        is called at the very moment of admission, which is before this coroutine wakes.
        """
        waiter = _Waiter(order, request, num_known, reply_key, hashes, on_admitted)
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

    def extend(self, ticket: Ticket, num_known: int) -> None:
        """Keep the headroom of a reply without `max_tokens`, each time that it has grown by a block."""
        if num_known < ticket.num_known + self._block_size:
            return
        worker = ticket.route.generation
        worker.reserved_blocks -= ticket.blocks
        ticket.num_known = num_known
        ticket.blocks = self._blocks_for(ticket.request, num_known, worker)
        worker.reserved_blocks += ticket.blocks

    def release(self, ticket: Ticket) -> None:
        self.release_context(ticket)
        worker = ticket.route.generation
        worker.load -= ticket.route.generation_cost
        worker.reserved_blocks -= ticket.blocks
        worker.reserved_sequences -= ticket.request.params.width
        self.dispatch()

    @staticmethod
    def release_context(ticket: Ticket) -> None:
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
    ) -> Ticket | None:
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

    def _generation_workers_for(self, reply_key: int) -> list[Worker]:
        """A draining worker takes only a reply that has begun, and only if no worker that stays has its arithmetic."""
        alike = [each for each in self.workers if each.role == "generation" and reply_key in (0, each.reply_key)]
        if reply_key and all(each.member.draining for each in alike):
            return [each for each in alike if each.is_finishing]
        return [each for each in alike if each.ready]

    def _is_held(self, waiter: _Waiter) -> bool:
        return self.paused and waiter.order.new

    def _is_stranded(self, reply_key: int) -> bool:
        """Tell whether every generation worker has told its arithmetic, and none has this one."""
        if not reply_key:
            return False
        keys = {each.reply_key for each in self.workers if each.role == "generation"}
        return bool(keys) and 0 not in keys and reply_key not in keys

    def _has_room(self, worker: Worker, request: Request, num_known: int) -> bool:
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

    def _caches(self, worker: Worker) -> list[Cache]:
        if worker.caches or worker.num_blocks is None:
            return worker.caches
        return [Cache("full", self._block_size, ALL, worker.num_blocks)]

    def _blocks_for(self, request: Request, num_known: int, worker: Worker) -> Counter[int]:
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
