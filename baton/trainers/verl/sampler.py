"""The rollouts of one verl job: token ids in and out, with seeds that follow from their place in the run.

verl's asynchronous trainer stops all rollouts before it trains. Each then returns the tokens that it has, and verl
later sends those again as a part of the prompt.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np

from baton.client import AsyncClient
from baton.concurrency import Pacer
from baton.outputs import RequestOutput
from baton.params import SamplingParams
from baton.trainers.rollouts import check_version, seed_of
from baton.trainers.verl.settings import Settings


@dataclass(frozen=True)
class Policy:
    """What the trainer last sent to the cluster."""

    step: int | None = None
    weights_version: str | None = None
    adapter: str | None = None


@dataclass(frozen=True, kw_only=True)
class Turn:
    """The answer to one call by an agent loop."""

    token_ids: list[int]
    logprobs: list[float] | None
    routed_experts: np.ndarray | None  # [the prompt's tokens and all others but the last, layers with experts, top k]
    num_cached_tokens: int | None
    step: int | None  # this step's policy drew the tokens
    is_aborted: bool


class _Arrivals(Enum):
    """What happens to a new request."""

    RUN = auto()
    WAIT = auto()
    ABORT = auto()


class Sampler:
    """Owns a job's open requests. Call it on one event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pacer = Pacer()
        self._policy = Policy()
        self._num_repeats: Counter[int] = Counter()  # how often each request's hash came under this policy
        self._running: set[asyncio.Task[None]] = set()
        self._arrivals = _Arrivals.RUN
        self._arrivals_changed = asyncio.Condition()

    @cached_property
    def _client(self) -> AsyncClient:
        """The first request makes the client, because a client belongs to the event loop on which it was made."""
        return AsyncClient(self._settings.address, tls_ca=self._settings.tls_ca)

    def set_policy(self, policy: Policy) -> None:
        self._policy = policy
        self._num_repeats.clear()

    async def generate(self, prompt_ids: Sequence[int], sampling_params: Mapping[str, Any]) -> Turn:
        params = self._settings.params_for(sampling_params, len(prompt_ids))
        async with self._arrivals_changed:
            await self._arrivals_changed.wait_for(lambda: self._arrivals is not _Arrivals.WAIT)
        policy = self._policy
        parts: list[RequestOutput] = []
        if self._arrivals is _Arrivals.RUN:
            await self._receive(prompt_ids, self._seeded(params, prompt_ids), policy.adapter, parts)
        check_version(parts[-1].usage if parts else None, policy.weights_version)
        return _turn_of(parts, params, policy.step)

    async def pause(self, aborts_arrivals: bool = False) -> None:
        """End the running requests with their tokens so far. New ones wait for `resume`, or end without tokens."""
        await self._set_arrivals(_Arrivals.ABORT if aborts_arrivals else _Arrivals.WAIT)
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(self._running)

    async def resume(self) -> None:
        await self._set_arrivals(_Arrivals.RUN)

    async def close(self) -> None:
        await self._client.close()

    async def _set_arrivals(self, arrivals: _Arrivals) -> None:
        async with self._arrivals_changed:
            self._arrivals = arrivals
            self._arrivals_changed.notify_all()

    def _seeded(self, params: SamplingParams, prompt_ids: Sequence[int]) -> SamplingParams:
        """verl does not tell a backend which of a prompt's rollouts a request is, so equal requests are counted.

        A group of four then gets the same four seeds in every run, in whatever order the step's requests arrive.
        """
        if params.seed is not None:
            return params
        request = seed_of(list(prompt_ids), params)
        self._num_repeats[request] += 1
        return params.unchecked(
            seed=seed_of(self._settings.seed, self._policy.step, request, self._num_repeats[request])
        )

    async def _receive(
        self, prompt_ids: Sequence[int], params: SamplingParams, adapter: str | None, parts: list[RequestOutput]
    ) -> None:
        """Add the reply's parts to `parts`, until it ends or `pause` cuts it off."""

        async def read() -> None:
            async with aclosing(self._client.stream(prompt_ids, params, model=adapter)) as stream:
                async for part in stream:
                    parts.append(part)

        task = asyncio.create_task(self._pacer.run(read))
        self._running.add(task)
        try:
            await asyncio.wait([task])
        finally:
            self._running.remove(task)
            task.cancel()  # it still runs if the caller was cancelled
        if not task.cancelled():
            task.result()


def _turn_of(parts: list[RequestOutput], params: SamplingParams, step: int | None) -> Turn:
    outputs = [output for part in parts for output in part.outputs]
    is_aborted = not any(output.finish_reason in ("stop", "length") for output in outputs)
    usage = parts[-1].usage if parts else None
    routed_experts = None
    if params.return_routed_experts and (is_aborted or usage is None):
        # The experts of a reply that was cut off may be incomplete, so verl has to draw its tokens again.
        outputs = []
        is_aborted = True
    elif params.return_routed_experts:
        routes = [part.prompt_routed_experts for part in parts] + [output.routed_experts for output in outputs]
        routed_experts = np.concatenate([each for each in routes if each is not None])
    return Turn(
        token_ids=[token_id for output in outputs for token_id in output.token_ids],
        logprobs=None if params.logprobs is None else [each for output in outputs for each in output.logprobs],
        routed_experts=routed_experts,
        num_cached_tokens=usage.cached_tokens if usage else None,
        step=step,
        is_aborted=is_aborted,
    )
