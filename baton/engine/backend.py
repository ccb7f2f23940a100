"""Baton's own engine as a backend: the bridge from a call's coroutine to the engine's thread."""

import asyncio
import itertools
import logging
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

from baton.concurrency.mailbox import Mailbox
from baton.config import EngineConfig
from baton.engine.core.delivery import EventBatcher
from baton.engine.core.engine import Engine
from baton.engine.core.jobs import Ended, Event, Job, Prefilled, PromptComputed, Reserved
from baton.engine.core.watchdog import until_stuck
from baton.engine.kv.mover import KvMover, to_the_end
from baton.engine.sampling.constraints import Constraints
from baton.engine.sampling.grammar import STACK_BYTES, GrammarCompiler
from baton.errors import BatonError, InvalidRequestError
from baton.models.description import ModelDescription
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo, Piece
from baton.requests.builder import Request
from baton.requests.search import Search
from baton.requests.stopping import StopCriteria
from baton.worker.backend import CacheChange, Handoff, RemoteKv, Replies

logger = logging.getLogger(__name__)

_QUICKLY_SORTED = 4096  # tokens


class NativeBackend:
    """Owns an engine, its KV mover and its grammar compiler. Each call is one job, which ends when the call does."""

    def __init__(self, model: ModelDescription, config: EngineConfig, engine: Engine, mover: KvMover) -> None:
        assert config.max_model_len
        self.info = ModelInfo(model.name, model.architecture.vocab_size, config.max_model_len, model.end_ids)
        self.tokenizer = Tokenizer(model.tokenizer_json)
        self.identity = {
            "model": repr(model.architecture),
            "weights": engine.runner.fingerprint,
            "kv_dtype": config.kv_dtype,
            "block_size": str(config.block_size),
            "kv_layout": engine.runner.kv_layout,
        }
        self._config = config
        self._engine = engine
        self._mover = mover
        self._grammars = GrammarCompiler(model)
        self._job_ids = itertools.count()
        self._counters = Counter(kv_bytes_received=0, kv_bytes_shared=0, failed_transfers=0)
        self._cached: set[bytes] = set()
        self._watchers: set[Mailbox[CacheChange]] = set()
        self._compilers = ThreadPoolExecutor(2, "baton-grammar")  # of their own, so that no KV copy waits for one

    def start(self, on_failure: Callable[[str], None]) -> None:
        loop = asyncio.get_running_loop()
        self._batcher = EventBatcher()
        post = loop.call_soon_threadsafe
        crashed = partial(post, on_failure, "the worker's engine has crashed")
        threading.stack_size(STACK_BYTES)  # for the engine's thread and those that compile grammars
        self._engine.start(lambda events, changes: post(self._deliver, events, changes), crashed)
        self._watchdog = asyncio.create_task(self._watch(on_failure))

    def stop(self) -> None:
        self._watchdog.get_loop().call_soon_threadsafe(self._watchdog.cancel)
        self._engine.stop()
        self._compilers.shutdown(wait=False)

    def stats(self) -> dict[str, int]:
        return self._engine.stats() | self._counters

    @asynccontextmanager
    async def prefill(self, request: Request, send: Callable[[list[Piece]], Awaitable[None]]) -> AsyncIterator[Handoff]:
        async with self._submitted(request, None, remote=False) as (_, mailbox):
            async for events in mailbox:
                await send([event for event in events if isinstance(event, Piece)])
                if isinstance(done := events[-1], Prefilled):
                    break
            assert isinstance(done, Prefilled)
            offer = self._mover.offer(done.block_ids)
            if offer.stage:
                await to_the_end(offer.stage)
            yield Handoff(done.first_tokens, done.num_cached, offer)

    async def decode(self, request: Request, search: Search, kv: RemoteKv | None, replies: Replies) -> None:
        self._check_room(request)
        async with self._submitted(request, search, remote=kv is not None) as (job, mailbox):
            async for events in mailbox:
                pieces = []
                for event in events:
                    if isinstance(event, Piece):
                        pieces.append(event)
                    elif isinstance(event, PromptComputed):
                        replies.prompt_computed(event.num_cached)
                    elif isinstance(event, Reserved) and kv:
                        self._engine.fetched(job, arrived := await self._fetch(request, kv, event))
                        if not arrived:
                            replies.prompt_computed(event.first_block * self._config.block_size)
                        await replies.release_kv()
                await replies.send(pieces)

    def decline(self, request: Request, kv: RemoteKv) -> None:
        """The router's closing of `Prefill` frees the blocks."""

    @asynccontextmanager
    async def watch_cache(self) -> AsyncIterator[Mailbox[CacheChange]]:
        changes: Mailbox[CacheChange] = Mailbox()
        changes.put((block_hash, True) for block_hash in self._cached)
        self._watchers.add(changes)
        try:
            yield changes
        finally:
            self._watchers.remove(changes)

    async def _watch(self, on_failure: Callable[[str], None]) -> None:
        await until_stuck(self._engine)
        on_failure("the worker's engine is stuck in a step")

    def _check_room(self, request: Request) -> None:
        """Beams advance together, so all of them must fit. One sequence always does."""
        if not request.params.use_beam_search:
            return
        size = self._config.block_size
        num_prompt = len(request.prompt_ids)
        longest = num_prompt + request.max_new_tokens(self.info.max_model_len) - 1
        needed = num_prompt // size + request.params.width * (self._config.blocks_for(longest) - num_prompt // size)
        if needed > (self._config.kv_blocks or 0):
            raise InvalidRequestError(
                f"the beams could need {needed} KV blocks and a worker has {self._config.kv_blocks}: "
                "lower max_tokens or the number of beams"
            )

    @asynccontextmanager
    async def _submitted(
        self, request: Request, search: Search | None, remote: bool
    ) -> AsyncIterator[tuple[Job, Mailbox[Event]]]:
        criteria = StopCriteria.of(request, self.info.end_ids, self.info.max_model_len)
        build = partial(Constraints.of, request, criteria.end_ids, self.tokenizer, self._grammars)
        params = request.params
        sorts_much = params.repetition_penalty != 1 and len(request.prompt_ids) > _QUICKLY_SORTED
        slow = params.guided_decoding or params.bad or params.allowed_token_ids or sorts_much
        constraints = await asyncio.wrap_future(self._compilers.submit(build)) if slow else build()
        mailbox: Mailbox[Event] = Mailbox()
        job = Job(
            id=next(self._job_ids),
            request=request,
            criteria=criteria,
            search=search,
            remote=remote,
            constraints=constraints,
            receive=partial(_post, mailbox),
        )
        self._engine.submit(job)
        try:
            yield job, mailbox
        finally:
            self._engine.abort(job)

    def _deliver(self, events: dict[Job, list[Event]], changes: dict[bytes, bool]) -> None:
        if changes:
            for block_hash, cached in changes.items():
                (self._cached.add if cached else self._cached.discard)(block_hash)
            for watcher in self._watchers:
                watcher.put(changes.items())
        self._batcher.deliver(events)

    async def _fetch(self, request: Request, kv: RemoteKv, reserved: Reserved) -> bool:
        """Returns whether the blocks arrived. If not, the engine computes them."""
        if not reserved.block_ids:
            return True
        try:
            received = await self._mover.receive(kv, reserved.first_block, reserved.block_ids)
        except BatonError as error:
            logger.warning("request %s: a KV transfer failed, so the prompt is computed again: %s", request.id, error)
            self._counters["failed_transfers"] += 1
            return False
        self._counters.update(
            kv_bytes_received=received.num_bytes, kv_bytes_shared=received.num_bytes * received.shared
        )
        return True


def _post(mailbox: Mailbox[Event], events: list[Event]) -> None:
    if events and isinstance(last := events[-1], Ended):
        mailbox.put(events[:-1])
        mailbox.close(last.error)
    else:
        mailbox.put(events)
