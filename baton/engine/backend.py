"""Baton's own engine as a backend. It is the bridge from a call's coroutine to the engine's thread.

Each Prefill or Decode is one job. `_running` submits the job, and aborts it however the call ends, which frees its
blocks and ends its lease.
"""

import asyncio
import itertools
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import cast

from baton.concurrency import Mailbox, OpenCalls, until
from baton.config import EngineConfig
from baton.config.arithmetic import Arithmetic
from baton.engine.arithmetic import arithmetic_of
from baton.engine.core.blocks import CachedBlock
from baton.engine.core.engine import Engine
from baton.engine.core.jobs import (
    BlocksReady,
    Ended,
    Event,
    Job,
    Lease,
    LeaseKind,
    LeaseRevoked,
    Prefilled,
    PromptComputed,
    Reserved,
    live_sequences,
)
from baton.engine.core.scheduler import shared_tokens
from baton.engine.core.watchdog import watch
from baton.engine.images.encoding import encoding_cost
from baton.engine.images.serving import ImageServing
from baton.engine.kv.traffic import Traffic
from baton.engine.kv.transfer import KvImport, outlast_cancels, to_the_end
from baton.engine.runner import Fence, ImageEncoder
from baton.engine.sampling.constraints import Constraints
from baton.engine.sampling.grammar import STACK_BYTES, GrammarCompiler
from baton.errors import InvalidRequestError, UnavailableError
from baton.models.description import ModelDescription
from baton.models.tokenizer import Tokenizer
from baton.outputs import ChoiceDelta, ModelInfo, Piece
from baton.requests.builder import Request
from baton.requests.choices import Search, StopCriteria
from baton.worker.backend import CacheChange, Decode, Handoff, KvOffer, PeerKv, PrefillPlan, RemoteKv, Replies

_QUICKLY_SORTED = 4096  # the penalties of a longer prompt are set up in a thread, since that sorts its tokens
_NO_ADAPTER = "the worker does not have the request's adapter"

Send = Callable[[list[Piece]], None]


class NativeBackend:
    """Owns an engine, its KV traffic and its grammar compiler. A worker's two services call it."""

    def __init__(
        self,
        model: ModelDescription,
        config: EngineConfig,
        engine: Engine,
        traffic: Traffic,
        stages: Sequence[Arithmetic] = (),
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        """`stages` are the records of the worker's earlier stages."""
        assert config.max_model_len
        self.info = ModelInfo(model.name, model.architecture.vocab_size, config.max_model_len, model.end_ids)
        self.tokenizer = Tokenizer(model.tokenizer_json)
        has_one_pool = config.pipeline_parallel_size == 1 if config.device == "cuda" else config.num_ranks == 1
        self.shares_memory = config.kv_transport == "auto" and has_one_pool
        self._stages = stages
        self._config = config
        self._adapters: dict[str, OpenCalls] = {}  # by digest
        self._engine = engine
        self._traffic = traffic
        self._transfers = traffic.transfers
        self.caches = engine.caches
        self._grammars = GrammarCompiler(model)
        self._job_ids = itertools.count()
        self._cached: set[bytes] = set()
        self._watchers: set[Mailbox[CacheChange]] = set()
        self._compilers = ThreadPoolExecutor(2, "baton-grammar")  # of their own, so that no KV copy waits for one
        self.encoding_cost = encoding_cost(model.architecture)
        self._images: ImageServing | None = None
        if image_encoder:
            self._images = ImageServing(model.architecture, config, engine, image_encoder, self._note_changes)

    @property
    def arithmetic(self) -> Arithmetic:
        return self._transfers.arithmetic

    def start(self, on_failure: Callable[[str], None]) -> None:
        self._loop = loop = asyncio.get_running_loop()
        post = loop.call_soon_threadsafe
        crashed = partial(post, on_failure, "the worker's engine has crashed")
        threading.stack_size(STACK_BYTES)  # for the engine's thread and those that compile grammars
        if tiers := self._traffic.tiers:
            tiers.start(self._note_changes)
            self._engine.report_blocks_to(lambda blocks, written: post(self._keep, blocks, written))
        self._engine.start(lambda events, changes: post(self._deliver, events, changes), crashed)
        on_stuck = partial(on_failure, "the worker's engine is stuck in a step")
        self._watchdogs = [asyncio.create_task(watch(self._engine, on_stuck))]
        if self._images:
            self._watchdogs.append(asyncio.create_task(self._images.watch(on_failure)))

    def stop(self) -> None:
        loop = self._loop
        for watchdog in self._watchdogs:
            loop.call_soon_threadsafe(watchdog.cancel)
        if self._traffic.tiers:
            asyncio.run_coroutine_threadsafe(self._traffic.tiers.close(), loop).result()
        self._traffic.close()
        if self._images:
            self._images.encoding.close()
        self._engine.stop()
        self._compilers.shutdown(wait=False)

    def stats(self) -> dict[str, int]:
        stats = self._engine.stats() | self._traffic.stats()
        if self._images:
            stats |= self._images.encoding.stats()
            stats["busy_us"] += stats["encoder_busy_us"]  # the autoscaler takes this for the worker's load
        return stats

    def stage_weights(self, model: ModelDescription) -> Callable[[], Awaitable[None]] | None:
        if (commit := self._engine.runner.stage_weights(model)) is None:
            return None
        images = self._images
        switch_encoder = images.encoding.stage_weights(self._engine.runner.weights.updated(model)) if images else None

        async def switch() -> None:
            if switch_encoder:
                await switch_encoder()
            await asyncio.wrap_future(self._engine.forget_cached())
            await asyncio.wrap_future(self._engine.between_steps(commit))
            if tiers := self._traffic.tiers:
                await tiers.close()
            self._traffic.change_arithmetic(arithmetic_of(model, self._config, self._engine.runner, self._stages))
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
        if self._images:
            asyncio.run_coroutine_threadsafe(self._images.encoding.forget_cached(), self._loop).result()
        self._engine.forget_cached().result()

    @asynccontextmanager
    async def prefill(self, request: Request, send: Send, plan: PrefillPlan = PrefillPlan()) -> AsyncIterator[Handoff]:
        prefix = plan.prefix
        if prefix and self._traffic.tiers and prefix.kv.arithmetic != self.arithmetic:
            prefix.release()  # KV with other bits would end this worker's writing to its tiers
            prefix = None
        if prefix:
            fill = self._transfers.fill_from(request, prefix.kv, prefix.num_tokens)
            kv_import: KvImport | None = KvImport(prefix.num_tokens, fill)
        else:
            kv_import = await self._import_from_tiers(request, None)
        job, mailbox = await self._new_job(request, send, kv_import)
        job.lease = Lease(_lease_kind(plan))
        async with self._running(job):
            done = None
            while done is None:
                for event in await anext(mailbox):
                    if isinstance(event, Reserved) and kv_import:
                        kv_import.wanted = event.wanted
                        self._engine.end_import(job, await kv_import.finish())
                        if prefix:
                            prefix.release()
                    elif isinstance(event, BlocksReady) and plan.early_reader:
                        await asyncio.to_thread(event.wait)
                        plan.early_reader.offer(self._offer(event.lease, [event.block_ids]))
                    elif isinstance(event, LeaseRevoked) and plan.early_reader:
                        plan.early_reader.revoke()
                    elif isinstance(event, Prefilled):
                        done = event
            offer = self._offer(done.lease, done.block_ids)
            if offer.stage:
                await to_the_end(offer.stage)
            yield Handoff(done.first_tokens, done.num_cached, offer)

    def _offer(self, lease: Lease, block_ids: list[list[int]]) -> KvOffer:
        # A copy would be of all blocks, and the readers of the other kinds of lease want only the last few.
        offer = self._transfers.movers.offer(block_ids, may_copy=lease.kind is LeaseKind.HANDOFF)
        return replace(offer, is_intact=lambda: lease.is_valid)

    async def decode(self, request: Request, search: Search, kv: PeerKv | None, replies: Replies) -> None:
        self._check_room(request)
        if kv:
            num_tokens = len(request.prompt_ids)
            kv_import: KvImport | None = KvImport(num_tokens, self._transfers.fill_from(request, kv, num_tokens))
        else:
            kv_import = await self._import_from_tiers(request, search)
        job, mailbox = await self._new_job(request, replies.send, kv_import)
        job.search = search
        async with self._running(job):
            if kv_import:
                num_cached = await _await_blocks(mailbox, kv_import)
                if kv:
                    await self._finish_handoff(job, kv_import, num_cached, replies)
                else:
                    self._engine.end_import(job, await kv_import.finish())
            await _await_end(mailbox, replies)

    @asynccontextmanager
    async def import_early(self, request: Request, kv: PeerKv, replies: Replies) -> AsyncIterator[Decode]:
        """The job that reserves the prompt's blocks is the one that decodes, so it never waits for room twice."""
        kv_import = KvImport(len(request.prompt_ids))
        job, mailbox = await self._new_job(request, replies.send, kv_import)

        async def decode(request: Request, search: Search, kv: PeerKv | None, replies: Replies) -> None:
            self._check_room(request)
            num_cached = await following
            if num_cached is None or kv is None:
                self._engine.abort(job)
                await self.decode(request, search, kv, replies)
                return
            self._engine.give_search(job, search)
            kv_import.fill = self._transfers.fill_from(request, kv, kv_import.num_tokens)
            await self._finish_handoff(job, kv_import, num_cached, replies)
            await _await_end(mailbox, replies)

        async with self._running(job):
            following = asyncio.create_task(self._follow_early(job, mailbox, kv_import, kv))
            try:
                yield decode
            finally:
                following.cancel()  # it must have stopped writing before the blocks are freed
                await outlast_cancels(asyncio.gather(following, return_exceptions=True))

    async def _follow_early(self, job: Job, mailbox: Mailbox[Event], kv_import: KvImport, kv: PeerKv) -> int | None:
        """Import blocks until the peer's prompt is computed. Return how many tokens were cached here before.

        If the transfer breaks off, free the blocks and return None. The peer may have preempted the prompt, to wait for
        room that other handoffs hold there. Those may be waiting for these blocks.
        """
        span = self.caches[0].span
        num_cached = await _await_blocks(mailbox, kv_import)

        def on_mark(start: int, stop: int) -> None:
            self._engine.mark_imported(job, start * span, stop * span)

        if await self._transfers.follow(kv_import, kv, on_mark):
            return num_cached
        self._engine.abort(job)
        return None

    async def _finish_handoff(self, job: Job, kv_import: KvImport, num_cached: int, replies: Replies) -> None:
        """Bring the rest of a handoff's KV, and tell the router that the context worker can free it."""
        has_arrived = await kv_import.finish()
        self._engine.end_import(job, has_arrived)
        if not has_arrived:
            replies.prompt_computed(num_cached)
        replies.release_kv()

    def decline(self, request: Request, kv: RemoteKv) -> None:
        """Do nothing, since the router frees the blocks when it cancels the Prefill."""

    @asynccontextmanager
    async def watch_cache(self) -> AsyncIterator[Mailbox[CacheChange]]:
        changes: Mailbox[CacheChange] = Mailbox()
        changes.put((block_hash, True) for block_hash in self._cached)
        self._watchers.add(changes)
        try:
            yield changes
        finally:
            self._watchers.remove(changes)

    def _check_room(self, request: Request) -> None:
        """Refuse beams that could outgrow an empty pool, since they advance together. One sequence always fits."""
        if not request.params.use_beam_search:
            return
        num_prompt = len(request.prompt_ids)
        longest = num_prompt + request.max_new_tokens(self.info.max_model_len) - 1
        for cache in self.caches:
            needed = cache.policy.peak_blocks_together(num_prompt, longest, request.params.width, are_beams=True)
            if needed > cache.num_blocks:
                raise InvalidRequestError(
                    f"the beams could need {needed} {cache.policy.noun} blocks and a worker has {cache.num_blocks}: "
                    "lower max_tokens or the number of beams"
                )

    async def _import_from_tiers(self, request: Request, search: Search | None) -> KvImport | None:
        """Return an import of what the tiers have of a request's tokens, if loading that beats computing it."""
        tiers = self._traffic.tiers
        if tiers is None:
            return None
        has_begun = bool(search and search.started)
        if not has_begun and (request.params.scores_prompt or len(request.prompt_ids) <= self.caches[0].span):
            return None

        def reusable() -> list[int]:
            trunk = shared_tokens(request.prompt_ids, live_sequences(request, search))
            return trunk if has_begun else trunk[:-1]

        found = await tiers.find(reusable, request, self._cached, self._engine.prompt_s_per_token)
        return KvImport(found.num_tokens, partial(tiers.load, found)) if found else None

    async def _new_job(self, request: Request, send: Send, kv_import: KvImport | None) -> tuple[Job, Mailbox[Event]]:
        """Make a job whose output goes to `send`, and a mailbox for its other events."""
        if request.params.return_routed_experts and not self._config.enable_return_routed_experts:
            raise InvalidRequestError("return_routed_experts needs a server with --enable-return-routed-experts")
        criteria = StopCriteria.of(request, self.info.end_ids, self.info.max_model_len)
        mailbox: Mailbox[Event] = Mailbox()
        job = Job(
            id=next(self._job_ids),
            request=request,
            criteria=criteria,
            constraints=await self._constraints_of(request, criteria),
            receive=partial(_receive, send, mailbox),
            num_to_import=kv_import.num_tokens if kv_import else 0,
        )
        return job, mailbox

    async def _constraints_of(self, request: Request, criteria: StopCriteria) -> Constraints | None:
        """Return None if no setting changes the request's logits. Build in a thread what could hold up the loop."""
        params = request.params
        build = partial(Constraints, request, criteria.end_ids, self.tokenizer, self._grammars)
        sorts_much = params.repetition_penalty != 1 and len(request.prompt_ids) > _QUICKLY_SORTED
        if params.guided_decoding or params.bad or params.allowed_token_ids or sorts_much:
            return await asyncio.wrap_future(self._compilers.submit(build))
        has_penalty = params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        if has_penalty or params.logit_bias or params.bad_token_ids or params.min_tokens or request.thought_limit:
            return build()
        return None

    @asynccontextmanager
    async def _running(self, job: Job) -> AsyncIterator[None]:
        """Keep a job in the engine while the block runs."""
        adapter = job.request.adapter
        if adapter and adapter not in self._adapters:
            raise UnavailableError(_NO_ADAPTER)
        async with self._adapters[adapter].new() if adapter else nullcontext():
            with self._feeding(job) if job.request.image_spans else nullcontext():
                self._engine.submit(job)
                try:
                    yield
                finally:
                    self._engine.abort(job)

    def _feeding(self, job: Job) -> AbstractContextManager[None]:
        if self._images is None:
            raise InvalidRequestError("the worker has no vision tower, so it takes no images")
        return self._images.feeding(job)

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


def _lease_kind(plan: PrefillPlan) -> LeaseKind:
    if plan.is_cached_prefix:
        return LeaseKind.PREFIX
    return LeaseKind.EARLY if plan.early_reader else LeaseKind.HANDOFF


def _receive(send: Send, mailbox: Mailbox[Event], events: list[Event]) -> None:
    """Send a job's output straight to the channel. Its coroutine wakes only for the other events."""
    if len(events) == 1 and isinstance(events[0], ChoiceDelta):  # as for nearly every stream in every step
        send(cast("list[Piece]", events))
        return
    if pieces := [event for event in events if isinstance(event, Piece)]:
        send(pieces)
    for event in events:
        if isinstance(event, Ended):
            mailbox.close(event.error)
        elif not isinstance(event, Piece):
            mailbox.put([event])


async def _await_blocks(mailbox: Mailbox[Event], kv_import: KvImport) -> int:
    """Wait until the engine has reserved an import's blocks. Return how many of its tokens are cached already."""
    (reserved,) = await anext(mailbox)
    assert isinstance(reserved, Reserved)
    kv_import.wanted = reserved.wanted
    return reserved.num_cached


async def _await_end(mailbox: Mailbox[Event], replies: Replies) -> None:
    """Wait for a Decode's job to end, and raise its error if it has one."""
    async for events in mailbox:
        for event in events:
            if isinstance(event, PromptComputed):
                replies.prompt_computed(event.num_cached)
