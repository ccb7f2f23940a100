import asyncio
from dataclasses import dataclass, field


class RequestError(RuntimeError):
    pass


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    generation_logits: object = None
    disaggregated_params: object = None
    request_perf_metrics: object = None


class RequestOutput:
    """Each step of iterating takes one response, and changes this same object."""

    def __init__(self, count, on_abort):
        self.outputs = [CompletionOutput(index) for index in range(count)]
        self.context_logits = None
        self.cached_tokens = 0
        self.finished = False
        self._responses = asyncio.Queue()
        self._on_abort = on_abort

    def abort(self):
        self._on_abort()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        response = await self._responses.get()
        if isinstance(response, Exception):
            self.finished = True
            raise response
        vars(self).update(response)
        return self

    async def aresult(self):
        async for _ in self:
            pass
        return self

    def __await__(self):
        return self.aresult().__await__()
