"""TensorRT-LLM behind the workers' seam.

A prefill is a `context_only` request for each choice. Once that has finished, an abort does not free its KV. The
context engine holds it until a generation engine pulls it, or `kv_transfer_timeout_ms` passes. So every ticket that
reaches a generation worker is pulled, even for a choice that has finished or a call that was cancelled.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

from baton.concurrency import Mailbox
from baton.config.arithmetic import Arithmetic
from baton.errors import BatonError
from baton.models.caches import Cache
from baton.models.description import ModelDescription
from baton.models.tokenizer import Tokenizer
from baton.outputs import LogitRows, ModelInfo, Piece, Sample
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.requests.choices import Search
from baton.trtllm.decoding import Decoding, salt_of
from baton.trtllm.executor import CRASHED, Executor, Run
from baton.trtllm.package import Package
from baton.trtllm.results import logits_of, prompt_pieces, samples_of
from baton.trtllm.settings import Settings
from baton.trtllm.tickets import Tickets, ticket_of
from baton.worker.backend import CacheChange, Decode, Handoff, KvOffer, PeerKv, PrefillPlan, RemoteKv, Replies

logger = logging.getLogger(__name__)

_HEALTH_POLL_S = 0.5


class TrtllmBackend:
    def __init__(
        self, model: ModelDescription, executor: Executor, package: Package, arguments: dict[str, Any]
    ) -> None:
        self.caches: tuple[Cache, ...] = ()
        self.info = ModelInfo(model.name, model.architecture.vocab_size, arguments["max_seq_len"], model.end_ids)
        self.tokenizer = Tokenizer(model.tokenizer_json)
        self.shares_memory = False
        self.encoding_cost = 0.0
        # `weights`, `version` and `kv_layout` stay empty, since TensorRT-LLM reads the weights and lays out the KV.
        # Its release and the model's name stand in for them, and the router keeps a request on one `weights_id`.
        self.arithmetic = Arithmetic(
            backend=f"tensorrt_llm {package.version}",
            model=model.name,
            kv_dtype=str(arguments["kv_cache_config"].get("dtype", "auto")),
            block_size=arguments["kv_cache_config"]["tokens_per_block"],
            num_slices=arguments.get("tensor_parallel_size", 1),
        )
        self._executor = executor
        self._settings = Settings(package, self.info, arguments)
        self._tickets = Tickets(package)

    def start(self, on_failure: Callable[[str], None]) -> None:
        self._executor.tasks.spawn(self._watch_health(on_failure))

    def stop(self) -> None:
        self._executor.stop()

    def stats(self) -> dict[str, int]:
        return self._executor.stats()

    @asynccontextmanager
    async def prefill(
        self, request: Request, send: Callable[[list[Piece]], None], plan: PrefillPlan = PrefillPlan()
    ) -> AsyncIterator[Handoff]:
        params = request.params
        await self._settings.prepare(request)
        with ExitStack() as open_runs:
            runs = []
            for choice in range(1 if params.use_beam_search else params.width):
                runs.append(self._start_prefill(request, choice, open_runs))
                if not choice:  # the other choices can then take the prompt from the cache
                    await self._finish(runs[0])
            for run in runs[1:]:
                await self._finish(run)
            results = [run.result for run in runs]
            pieces = prompt_pieces(results[0], request.prompt_ids, params)
            if params.return_generation_logits:
                pieces += [LogitRows(i, 0, logits_of(each.outputs[0], 1)) for i, each in enumerate(results)]
            send(pieces)
            tickets = {choice: ticket for choice, each in enumerate(results) if (ticket := ticket_of(each))}
            offer = KvOffer(self._tickets.pack(tickets))
            yield Handoff(_first_tokens(results, params), results[0].cached_tokens, offer)

    def _start_prefill(self, request: Request, choice: int, open_runs: ExitStack) -> Run:
        sampling = self._settings.build(request, choice, 0, repeats=False, scores_prompt=not choice)
        # A reply of one token needs no KV, so an ordinary request computes it and nothing is held.
        blank = self._tickets.blank() if request.max_new_tokens(self.info.max_model_len) > 1 else None
        return open_runs.enter_context(
            self._executor.run(list(request.prompt_ids), sampling, blank, salt_of(request), streaming=False)
        )

    async def _finish(self, run: Run) -> None:
        while await self._executor.step(run):
            pass

    @asynccontextmanager
    async def import_early(self, request: Request, kv: PeerKv, replies: Replies) -> AsyncIterator[Decode]:
        """Import nothing, since this backend's context workers offer nothing early."""
        yield self.decode

    async def decode(self, request: Request, search: Search, kv: RemoteKv | None, replies: Replies) -> None:
        tickets = self._tickets.unpack(kv.opaque) if kv else {}
        live = {0} if request.params.use_beam_search else {each.index for each in search.live}
        self._discard(request, {choice: tickets.pop(choice) for choice in tickets.keys() - live})
        try:
            await self._settings.prepare(request)
            await Decoding(request, tickets, replies, self._executor, self._settings).carry(search, self.tokenizer)
        finally:
            self._discard(request, tickets)

    def decline(self, request: Request, kv: RemoteKv) -> None:
        with suppress(BatonError):  # a source that cannot be read cannot be pulled either
            self._discard(request, self._tickets.unpack(kv.opaque))

    def _discard(self, request: Request, tickets: dict[int, Any]) -> None:
        """Pull KV that is not needed. The executor aborts each request once its KV has arrived."""
        for choice, ticket in tickets.items():
            try:
                sampling = self._settings.build(request, choice, 1, repeats=True, scores_prompt=False)
                sampling.max_tokens = 2
                with self._executor.run(list(request.prompt_ids), sampling, ticket, salt_of(request), streaming=False):
                    pass
            except BatonError as error:
                logger.warning("a handoff was not collected, so it is held until its timeout: %s", error)

    @asynccontextmanager
    async def watch_cache(self) -> AsyncIterator[Mailbox[CacheChange]]:
        """It reports no blocks, because TensorRT-LLM names them by other hashes than the router does."""
        yield Mailbox()

    async def _watch_health(self, on_failure: Callable[[str], None]) -> None:
        while self._executor.healthy:
            await asyncio.sleep(_HEALTH_POLL_S)
        on_failure(CRASHED)


def _first_tokens(results: list[Any], params: SamplingParams) -> list[Sample]:
    outputs = [output for result in results for output in result.outputs]
    if any(len(output.token_ids) != 1 for output in outputs):
        raise BatonError(f"TensorRT-LLM ended a prefill with {outputs[0].finish_reason}, and not with one token")
    if not params.use_beam_search:
        return [samples_of(output, 0, choice, params)[0] for choice, output in enumerate(outputs)]
    beams = [samples_of(output, 0, 0, params)[0] for output in outputs]
    for beam in beams:
        beam.score = beam.logprob
    return sorted(beams, key=lambda beam: -(beam.score or 0))
