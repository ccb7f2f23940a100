"""The open requests of one `tensorrt_llm.LLM`: starting them, ending them and counting them."""

import asyncio
import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from baton.concurrency import BackgroundTasks
from baton.errors import BatonError, ContextLengthError, InvalidRequestError, StepError, TransferError, UnavailableError
from baton.trtllm.package import Package
from baton.trtllm.processes import await_exit

logger = logging.getLogger(__name__)

CRASHED = "the worker's TensorRT-LLM engine has crashed"
_TOO_LONG = re.compile("max_seq_len|max_num_tokens|max_input_len|prompt length|maximum context length", re.IGNORECASE)
_BAD_REQUEST = re.compile("guided decoding error|not supported|does not support", re.IGNORECASE)


@dataclass(eq=False)
class Run:
    """One request to TensorRT-LLM."""

    result: Any
    num_prompt_tokens: int
    pulls: bool  # its KV comes from a context engine
    answered: bool = False
    failed: bool = False
    num_bytes: int = 0

    @property
    def pulling(self) -> bool:
        return self.pulls and not self.answered and not self.failed


class Executor:
    def __init__(self, package: Package, llm: Any, arguments: dict[str, Any], ranks: set[psutil.Process]) -> None:
        self._ranks = ranks
        self._package = package
        self._llm = llm
        self._block_size: int = arguments["kv_cache_config"]["tokens_per_block"]
        self._transfer_timeout_s: float = arguments["cache_transceiver_config"]["kv_transfer_timeout_ms"] / 1000
        self._runs: set[Run] = set()
        self.tasks = BackgroundTasks()  # they outlive their calls, until `stop`
        self._counters = Counter(kv_bytes_received=0, handoffs_received=0, failed_transfers=0)

    @property
    def healthy(self) -> bool:
        return bool(self._llm._check_health())  # what trtllm-serve's own /health asks

    def stats(self) -> dict[str, int]:
        """Blocks are worked out from the open requests' lengths. The pool itself is in another process."""
        runs = list(self._runs)
        lengths = (run.num_prompt_tokens + sum(len(each.token_ids) for each in run.result.outputs) for run in runs)
        running = sum(run.answered for run in runs)
        blocks = sum(-(-length // self._block_size) for length in lengths)
        return {"running": running, "waiting": len(runs) - running, "blocks_in_use": blocks, **self._counters}

    def stop(self) -> None:
        for task in self.tasks:
            task.get_loop().call_soon_threadsafe(task.cancel)
        self._llm.shutdown()
        await_exit(self._ranks)

    @contextmanager
    def run(self, token_ids: list[int], sampling: Any, ticket: Any, salt: str | None, streaming: bool) -> Iterator[Run]:
        """Leaving aborts the request, if it has not finished."""
        try:
            result = self._llm.generate_async(
                token_ids, sampling_params=sampling, streaming=streaming, disaggregated_params=ticket, cache_salt=salt
            )
        except Exception as error:
            raise self._translate(error, refused=isinstance(error, ValueError | self._package.RequestError)) from error
        run = Run(result, len(token_ids), pulls=ticket is not None and ticket.request_type == "generation_only")
        self._runs.add(run)
        try:
            yield run
        finally:
            if run.pulling:
                self.tasks.spawn(self._close_once_pulled(run))
            else:
                self._close(run)

    async def step(self, run: Run) -> bool:
        """Wait until `run.result` has news. Returns False if there will be no more."""
        try:
            await anext(run.result)
        except StopAsyncIteration:
            return False
        except Exception as error:
            pulling = run.pulling
            run.failed = True
            ours = self._translate(error, refused=False)
            if pulling and isinstance(ours, StepError):
                self._counters["failed_transfers"] += 1
                raise TransferError(str(ours)) from error
            raise ours from error
        self._counters["handoffs_received"] += run.pulling
        run.answered = True
        if run.pulls and (metrics := run.result.outputs[0].request_perf_metrics):
            run.num_bytes = metrics.timing_metrics.kv_cache_size
        return True

    async def _close_once_pulled(self, run: Run) -> None:
        """An abort before the pull would leave the context engine holding the blocks until its timeout."""
        try:
            with suppress(BatonError, TimeoutError):
                await asyncio.wait_for(self.step(run), self._transfer_timeout_s)
        finally:
            self._close(run)

    def _close(self, run: Run) -> None:
        self._counters["kv_bytes_received"] += run.num_bytes
        self._runs.remove(run)
        if not run.result.finished and self.healthy:
            run.result.abort()

    def _translate(self, error: Exception, refused: bool) -> BatonError:
        """Errors from inside the engine all have one class, so only their words tell a bad request from a fault."""
        message = " ".join(str(error).split())
        if not self.healthy:
            logger.error("%s: %s", CRASHED, message)
            return UnavailableError(CRASHED)
        if _TOO_LONG.search(message):
            return ContextLengthError(f"context length exceeded: the prompt is too long: {message}")
        if refused or _BAD_REQUEST.search(message):
            return InvalidRequestError(f"TensorRT-LLM refused the request: {message}")
        return StepError(f"TensorRT-LLM failed: {message}")
