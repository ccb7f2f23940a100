"""Baton's own engine as a backend: the bridge from a call's coroutine to the engine's thread."""

import asyncio
import itertools
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from baton.concurrency import Mailbox, OpenCalls, until
from baton.config import EngineConfig
from baton.config.arithmetic import Arithmetic
from baton.engine.arithmetic import arithmetic_of
from baton.engine.core.blocks import CachedBlock
from baton.engine.core.engine import Engine
from baton.engine.core.jobs import (
    Ended,
    Event,
    Job,
    Prefilled,
    Progressed,
    PromptComputed,
    Reserved,
    Withdrawn,
    live_sequences,
)
from baton.engine.core.scheduler import shared_tokens
from baton.engine.core.watchdog import until_stuck
from baton.engine.kv.mover import to_the_end
from baton.engine.kv.traffic import Source, Traffic
from baton.engine.runner import Fence
from baton.engine.sampling.constraints import Constraints
from baton.engine.sampling.grammar import STACK_BYTES, GrammarCompiler
from baton.errors import InvalidRequestError, UnavailableError
from baton.models.description import ModelDescription
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo, Piece
from baton.requests.builder import Request
from baton.requests.search import Search
from baton.requests.stopping import StopCriteria
from baton.worker.backend import CacheChange, Handoff, KvOffer, PeerKv, PrefillPlan, RemoteKv, Replies

_QUICKLY_SORTED = 4096  # tokens
_NO_ADAPTER = "the worker does not have the request's adapter"


class _Early(NamedTuple):
    """Where the two calls of an early transfer meet."""

    is_over: asyncio.Event
    is_taken: asyncio.Event


class NativeBackend:
    """Owns an engine, its KV traffic and its grammar compiler. Each call is one job, which ends when the call does."""

    def __init__(self, model: ModelDescription, config: EngineConfig, engine: Engine, traffic: Traffic) -> None:
        assert config.max_model_len
        self.info = ModelInfo(model.name, model.architecture.vocab_size, config.max_model_len, model.end_ids)
        self.tokenizer = Tokenizer(model.tokenizer_json)
        self.shares_memory = config.kv_transport == "auto" and (
            config.device == "cuda" or config.tensor_parallel_size == 1
        )
        self._config = config
        self._adapters: dict[str, OpenCalls] = {}  # by digest
        self._engine = engine
        self._traffic = traffic
        self.caches = engine.caches
        self._grammars = GrammarCompiler(model)
        self._job_ids = itertools.count()
        self._early: dict[str, _Early] = {}  # by handoff
        self._cached: set[bytes] = set()
        self._watchers: set[Mailbox[CacheChange]] = set()
        self._compilers = ThreadPoolExecutor(2, "baton-grammar")  # of their own, so that no KV copy waits for one

    @property
    def arithmetic(self) -> Arithmetic:
        return self._traffic.arithmetic

    def start(self, on_failure: Callable[[str], None]) -> None:
        self._loop = loop = asyncio.get_running_loop()
        post = loop.call_soon_threadsafe
        crashed = partial(post, on_failure, "the worker's engine has crashed")
        threading.stack_size(STACK_BYTES)  # for the engine's thread and those that compile grammars
        if tiers := self._traffic.tiers:
            tiers.start(self._note_changes)
            self._engine.report_blocks_to(lambda blocks, written: post(self._keep, blocks, written))
        self._engine.start(lambda events, changes: post(self._deliver, events, changes), crashed)
        self._watchdog = asyncio.create_task(self._watch(on_failure))

    def stop(self) -> None:
        loop = self._loop
        loop.call_soon_threadsafe(self._watchdog.cancel)
        if self._traffic.tiers:
            asyncio.run_coroutine_threadsafe(self._traffic.tiers.close(), loop).result()
        self._traffic.close()
        self._engine.stop()
        self._compilers.shutdown(wait=False)

    def stats(self) -> dict[str, int]:
        return self._engine.stats() | self._traffic.stats()

    def stage_weights(self, model: ModelDescription) -> Callable[[], Awaitable[None]] | None:
        if (commit := self._engine.runner.stage_weights(model)) is None:
            return None

        async def switch() -> None:
            await asyncio.wrap_future(self._engine.forget_cached())
            await asyncio.wrap_future(self._engine.between_steps(commit))
            if tiers := self._traffic.tiers:
                await tiers.close()
            self._traffic.rename(arithmetic_of(model, self._config, self._engine.runner))
            self._cached.clear()
            if tiers := self._traffic.tiers:
                tiers.start(self._note_changes)

        return switch

    def set_adapters(self, adapters: Mapping[str, tuple[str, ...]]) -> None:
        runner = self._engine.runner
        for digest in self._adapters.keys() - adapters.keys():
            asyncio.run_coroutine_threadsafe(self._end_calls_of(digest), self._loop).result()
            self._engine.between_steps(partial(runner.drop_adapter, digest)).result()
        for digest in adapters.keys() - self._adapters.keys():
            self._engine.between_steps(runner.stage_adapter(digest, adapters[digest])).result()
            self._adapters[digest] = OpenCalls()

    async def _end_calls_of(self, adapter: str) -> None:
        """Only a call knows when nothing writes to its job's blocks any more."""
        calls = self._adapters.pop(adapter)
        calls.interrupt(_NO_ADAPTER)
        await until(lambda: not calls)

    def reset_prefix_cache(self) -> None:
        self._engine.forget_cached().result()

    @asynccontextmanager
    async def prefill(
        self, request: Request, send: Callable[[list[Piece]], None], plan: PrefillPlan = PrefillPlan()
    ) -> AsyncIterator[Handoff]:
        if (prefix := plan.prefix) and self._traffic.tiers and prefix.kv.arithmetic != self.arithmetic:
            prefix.release()  # it would end the writing to the tiers
            prefix = None
        if prefix:
            source: Source | None = self._traffic.from_peer(request, prefix.kv, prefix.num_tokens)
        else:
            source = await self._from_tiers(request, None)
        job, mailbox = await self._new_job(request, None, source.num_tokens if source else 0)
        job.is_loan = plan.is_loan
        job.offers_early = bool(plan.offer_early) and self.caches[0].keeps_all
        async with self._running(job):
            async for events in mailbox:
                send([event for event in events if isinstance(event, Piece)])
                for event in events:
                    if isinstance(event, Reserved) and source:
                        self._engine.fetched(job, await source.fill(event.wanted))
                        if prefix:
                            prefix.release()
                    elif isinstance(event, Progressed | Withdrawn) and plan.offer_early:
                        await plan.offer_early(await self._part(event, job))
                if isinstance(done := events[-1], Prefilled):
                    break
            assert isinstance(done, Prefilled)
            # A copy would be of all blocks, and these peers want only the last.
            offer = self._traffic.offer(done.block_ids, may_copy=not (plan.is_loan or job.offers_early))
            if plan.is_loan:
                offer = replace(offer, is_intact=lambda: job.is_intact)
            if offer.stage:
                await to_the_end(offer.stage)
            yield Handoff(done.first_tokens, done.num_cached, offer)

    async def receive_early(self, request: Request, kv: PeerKv) -> None:
        """The job never runs. It reserves the blocks, and the handoff's own job finds them in the cache."""
        span = self.caches[0].span
        num_tokens = (len(request.prompt_ids) - 1) // span * span
        if not (num_tokens and self.caches[0].keeps_all) or kv.handoff_id in self._early:
            raise InvalidRequestError("no block of this prompt can come early")
        job, mailbox = await self._new_job(request, None, num_tokens)
        job.early_id = kv.handoff_id
        early = self._early[kv.handoff_id] = _Early(asyncio.Event(), asyncio.Event())
        try:
            async with self._running(job):
                (reserved,) = await anext(mailbox)
                assert isinstance(reserved, Reserved)
                await self._traffic.receive_parts(kv, reserved.wanted[0], partial(self._engine.came_early, job))
                early.is_over.set()
                await early.is_taken.wait()
        finally:
            early.is_over.set()
            del self._early[kv.handoff_id]

    async def decode(self, request: Request, search: Search, kv: PeerKv | None, replies: Replies) -> None:
        self._check_room(request)
        if kv:
            source: Source | None = self._traffic.from_peer(request, kv, len(request.prompt_ids))
        else:
            source = await self._from_tiers(request, search)
        job, mailbox = await self._new_job(request, search, source.num_tokens if source else 0)
        job.receive = partial(_forward, replies, mailbox)
        if kv and (early := self._early.get(kv.handoff_id)):
            await early.is_over.wait()
            early.is_taken.set()  # if it held on until this job has room, two such could wait for each other
            job.early_id = kv.handoff_id
        async with self._running(job):
            async for events in mailbox:
                for event in events:
                    if isinstance(event, PromptComputed):
                        replies.prompt_computed(event.num_cached)
                    elif isinstance(event, Reserved) and source:
                        self._engine.fetched(job, arrived := await source.fill(event.wanted))
                        if kv and not arrived:
                            replies.prompt_computed(event.num_cached)
                        if kv:
                            replies.release_kv()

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
        num_prompt = len(request.prompt_ids)
        longest = num_prompt + request.max_new_tokens(self.info.max_model_len) - 1
        for cache in self.caches:
            if (needed := cache.most_together(num_prompt, longest, request.params.width)) > cache.num_blocks:
                kind = "state" if cache.kind == "state" else "KV"
                raise InvalidRequestError(
                    f"the beams could need {needed} {kind} blocks and a worker has {cache.num_blocks}: "
                    "lower max_tokens or the number of beams"
                )

    async def _part(self, event: Progressed | Withdrawn, job: Job) -> KvOffer | None:
        if isinstance(event, Withdrawn):
            return None
        await asyncio.to_thread(event.wait)
        return replace(self._traffic.offer([event.block_ids], may_copy=False), is_intact=lambda: job.is_intact)

    async def _from_tiers(self, request: Request, search: Search | None) -> Source | None:
        tiers = self._traffic.tiers
        has_begun = bool(search and search.started)
        if tiers is None or (len(request.prompt_ids) <= self.caches[0].span and not has_begun):
            return None
        if request.params.scores_prompt and not has_begun:
            return None

        def reusable() -> list[int]:
            trunk = shared_tokens(request.prompt_ids, live_sequences(request, search))
            return trunk if has_begun else trunk[:-1]

        found = await tiers.find(reusable, request.salt, self._cached, self._engine.prompt_s_per_token)
        return Source(found.num_tokens, partial(tiers.load, found)) if found else None

    async def _new_job(self, request: Request, search: Search | None, num_remote: int) -> tuple[Job, Mailbox[Event]]:
        if request.params.return_routed_experts and not self._config.enable_return_routed_experts:
            raise InvalidRequestError("return_routed_experts needs a server with --enable-return-routed-experts")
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
            num_remote=num_remote,
            constraints=constraints,
            receive=partial(_post, mailbox),
        )
        return job, mailbox

    @asynccontextmanager
    async def _running(self, job: Job) -> AsyncIterator[None]:
        adapter = job.request.adapter
        if adapter and adapter not in self._adapters:
            raise UnavailableError(_NO_ADAPTER)
        async with self._adapters[adapter].new() if adapter else nullcontext():
            self._engine.submit(job)
            try:
                yield
            finally:
                self._engine.abort(job)

    def _deliver(self, events: dict[Job, list[Event]], changes: dict[bytes, bool]) -> None:
        if changes:
            self._note_changes(changes)
        for job, news in events.items():
            job.receive(news)

    def _keep(self, blocks: list[tuple[int, CachedBlock]], written: Fence) -> None:
        assert self._traffic.tiers
        self._traffic.tiers.keep(blocks, written)

    def _note_changes(self, changes: dict[bytes, bool]) -> None:
        for name, is_cached in changes.items():
            (self._cached.add if is_cached else self._cached.discard)(name)
        for watcher in self._watchers:
            watcher.put(changes.items())


def _forward(replies: Replies, mailbox: Mailbox[Event], events: list[Event]) -> None:
    """Send output straight to the channel. The job's coroutine wakes only for the other events."""
    pieces = [event for event in events if isinstance(event, Piece)]
    if pieces:
        replies.send(pieces)
    if len(pieces) < len(events):
        _post(mailbox, [event for event in events if not isinstance(event, Piece)])


def _post(mailbox: Mailbox[Event], events: list[Event]) -> None:
    if events and isinstance(last := events[-1], Ended):
        mailbox.put(events[:-1])
        mailbox.close(last.error)
    else:
        mailbox.put(events)
