"""Carrying one search to its end on a generation engine.

Each sampled choice is a request of its own to TensorRT-LLM, and all beams are one. Every token is judged here,
and a request is aborted once its choice has finished. A choice that has no ticket, or whose transfer fails, goes
on from its tokens as a longer prompt.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from baton.concurrency import Mailbox
from baton.errors import BatonError, TransferError
from baton.models.tokenizer import Tokenizer
from baton.outputs import LogitRows, Piece
from baton.requests.builder import Request
from baton.requests.choices import Choice, IndependentChoices, Search
from baton.trtllm.executor import Executor, Run
from baton.trtllm.results import beam_deltas, logits_of, prompt_pieces, samples_of
from baton.trtllm.settings import Settings
from baton.worker.backend import Replies

logger = logging.getLogger(__name__)


def salt_of(request: Request) -> str | None:
    """A cached prompt token has no logits, so a prompt that is to be scored gets a cache of its own."""
    return request.id if request.params.scores_prompt else request.params.cache_salt


class Decoding:
    def __init__(
        self, request: Request, tickets: dict[int, Any], replies: Replies, executor: Executor, settings: Settings
    ) -> None:
        """It takes from `tickets` those that it pulls."""
        self._request = request
        self._params = request.params
        self._tickets = tickets
        self._replies = replies
        self._executor = executor
        self._settings = settings
        self._criteria = settings.criteria(request)
        self._pieces: Mailbox[Piece | None] = Mailbox()  # None says that every transfer is over
        self._awaited: set[int] = set()  # the choices whose KV has yet to arrive
        self._num_cached = len(request.prompt_ids)
        self._prompt_scored = asyncio.Event()

    async def carry(self, search: Search, tokenizer: Tokenizer) -> None:
        if search.started or not self._params.scores_prompt:
            self._prompt_scored.set()
        if isinstance(search, IndependentChoices):
            self._awaited = {each.index for each in search.live if self._has_ticket(each)}
            tasks = [self._start(self._follow, each) for each in search.live]
        else:
            self._awaited = set(self._tickets)
            tasks = [self._start(self._search_beams, tokenizer)]
        finished = asyncio.gather(*tasks, return_exceptions=True)
        finished.add_done_callback(lambda _: self._pieces.close())
        try:
            async for pieces in self._pieces:
                self._replies.send([piece for piece in pieces if piece is not None])
                if any(piece is None for piece in pieces):
                    self._replies.release_kv()
        finally:
            for task in tasks:
                task.cancel()

    def _start(self, work: Callable[[Any], Coroutine[Any, Any, None]], argument: Any) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await work(argument)
            except Exception as error:
                self._pieces.close(error)

        return asyncio.create_task(guarded())

    def _has_ticket(self, choice: Choice) -> bool:
        return choice.index in self._tickets and len(choice.token_ids) == 1

    async def _follow(self, choice: Choice) -> None:
        if choice.index:
            await self._prompt_scored.wait()  # the prompt's scores leave before any token
        rows: list[np.ndarray] = []  # logits that wait for their chunk to fill
        if self._has_ticket(choice):
            try:
                await self._extend(choice, self._tickets.pop(choice.index), rows)
            except TransferError as error:
                self._transfer_failed(choice.index, error)
        while choice.finish is None:
            if choice.token_ids and self._params.guided_decoding:
                raise BatonError("TensorRT-LLM cannot resume a reply with guided_decoding: send the request again")
            await self._extend(choice, None, rows)

    async def _extend(self, choice: Choice, ticket: Any, rows: list[np.ndarray]) -> None:
        """Give a choice all that one request yields."""
        num_known = len(choice.token_ids)
        num_read = num_known if ticket else 0  # after a handoff, the output repeats the first token
        with self._run(choice.index, choice.token_ids, ticket) as run:
            while choice.finish is None and await self._step(run, choice.index):
                (output,) = run.result.outputs
                if not (samples := samples_of(output, num_read, choice.index, self._params)):
                    continue
                num_read += len(samples)
                deltas = [choice.accept(each, self._criteria) for each in samples if choice.finish is None]
                if self._params.return_generation_logits:
                    rows.extend(logits_of(output, len(samples))[: len(deltas)])
                    self._send_logits(choice, rows)
                self._pieces.put(deltas)
            if len(choice.token_ids) == num_known:
                raise BatonError(f"TensorRT-LLM gave no token, and ended with {run.result.outputs[0].finish_reason}")

    def _send_logits(self, choice: Choice, rows: list[np.ndarray]) -> None:
        if choice.finish or len(rows) >= (self._params.logits_chunk_size or 1):
            self._pieces.put([LogitRows(choice.index, len(choice.token_ids) - len(rows), np.stack(rows))])
            rows.clear()

    async def _search_beams(self, tokenizer: Tokenizer) -> None:
        try:
            result = await self._finish_beams(self._tickets.pop(0, None))
        except TransferError as error:
            self._transfer_failed(0, error)
            result = await self._finish_beams(None)
        self._pieces.put(beam_deltas(result, self._request, self._criteria, tokenizer))

    async def _finish_beams(self, ticket: Any) -> Any:
        with self._run(0, [], ticket) as run:
            while await self._step(run, 0):
                pass
            return run.result

    def _run(self, choice: int, known: list[int], ticket: Any) -> AbstractContextManager[Run]:
        request = self._request
        scoring = not self._prompt_scored.is_set()
        sampling = self._settings.build(request, choice, 1 if ticket else len(known), ticket is not None, scoring)
        token_ids = request.prompt_ids + ([] if ticket else known)
        # Streamed beams would keep the logprobs of the beams that they replaced.
        return self._executor.run(token_ids, sampling, ticket, salt_of(request), not self._params.use_beam_search)

    async def _step(self, run: Run, choice: int) -> bool:
        first = not run.answered
        if not await self._executor.step(run):
            return False
        if first and run.pulls:
            self._transfer_over(choice)
        elif first:
            self._num_cached = min(self._num_cached, run.result.cached_tokens)
            self._replies.prompt_computed(self._num_cached)
        if not self._prompt_scored.is_set():
            self._pieces.put(prompt_pieces(run.result, self._request.prompt_ids, self._params))
            self._prompt_scored.set()
        return True

    def _transfer_failed(self, choice: int, error: TransferError) -> None:
        logger.warning("a KV transfer failed, so the prompt is computed again: %s", error)
        self._transfer_over(choice)

    def _transfer_over(self, choice: int) -> None:
        self._awaited.discard(choice)
        if not self._awaited:
            self._pieces.put([None])
