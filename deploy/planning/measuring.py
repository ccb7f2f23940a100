"""Make a profile. It times requests to a real cluster, so that the router and the sockets are in the figures."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, count, takewhile
from statistics import median
from typing import Any

from baton.admin import Admin
from baton.bench.run import Record, play
from baton.bench.workloads import Item, Prompts, Workload
from baton.config import ClusterConfig, EngineConfig
from baton.config.engine import Device
from baton.deploy.planning.profile import Curve, Profile, WorkerProfile, profiled_options, seconds_at
from baton.engine.devices import choose_device, count_gpus
from baton.errors import BatonError, InvalidRequestError, StartupError
from baton.llm import LLM
from baton.models.architecture import Architecture
from baton.models.caches import Cache, blocks_within, caches_of
from baton.models.tensors.sharding import rank_block_bytes
from baton.worker.loaders import describe_model
from baton.worker.resources import available_cores

_MOST_SHARING = 8  # workers on one CPU
_ROUNDS = 3
_RUN_S = 1.0  # of decoding, for one figure
_SLOWEST_STEP_S = 0.3  # beyond it, a curve is straight
_LARGEST_BATCH = 256
_SHORT_PROMPT = 4
_FEWEST_STEPS = 12
_MOST_STEPS = 128


def measure(config: ClusterConfig, device: Device, budget: int | None, say: Callable[[str], object]) -> Profile:
    """On this machine, with at most `budget` of its GPUs or cores."""
    options = profiled_options(config.engine)
    engine = choose_device(EngineConfig(**options, device=device))
    architecture = describe_model(config.model, engine, config.revision).architecture
    on_gpus = engine.device == "cuda"
    available = count_gpus() if on_gpus else available_cores()
    size = min(budget or available, available)
    if not on_gpus and (budget or size) % size:
        raise InvalidRequestError(f"--cores must be at most this machine's {size}, or a multiple of them")
    num_stages = engine.pipeline_parallel_size
    workers = {}
    failure = InvalidRequestError("there is no GPU here: make a profile where there is one, and pass it as --profile")
    if on_gpus and size < num_stages:
        raise InvalidRequestError(f"measuring a worker of {num_stages} stages takes as many GPUs, and there are {size}")
    for key in _doubling(size // num_stages if on_gpus else min(size, _MOST_SHARING)):
        say(
            f"Measuring a worker on {key * num_stages} GPUs"
            if on_gpus
            else f"Measuring {key} at a time on {size} cores"
        )
        num_workers = 1 if on_gpus else key
        threads = max(size // (key * num_stages), 1) if size < available else None
        share = {"tensor_parallel_size": key} if on_gpus else {"threads": threads}
        cluster = {"context": 0, "generation": num_workers, "routing": "round_robin", "revision": config.revision}
        cluster["speculation"] = "none"  # replies to random prompts loop, which drafts would guess
        given: dict[str, Any] = {
            name: value
            for name, value in (options | {"device": engine.device} | share | cluster).items()
            if value is not None
        }
        try:
            with LLM(config.model, log_level="warning", **given) as llm:
                workers[key] = _Stopwatch(llm, num_workers, architecture, engine).profile()
        except StartupError as error:
            say(f"It did not start: {error}")
            failure = InvalidRequestError(f"no worker started: {error}")
    if not workers:
        raise failure
    block_bytes = (rank_block_bytes(cache, engine, 1) for cache in caches_of(architecture, engine.with_blocks(1)))
    return Profile(config.model, options, engine.device, size, size == available, tuple(block_bytes), workers)


def _doubling(limit: int) -> list[int]:
    return list(takewhile(lambda size: size <= limit, (2**power for power in count())))


def _rising(times: dict[int, float]) -> Curve:
    return tuple(zip(times, accumulate(times.values(), max), strict=True))


class _Stopwatch:
    """Every worker gets the same requests at the same time."""

    def __init__(self, llm: LLM, num_workers: int, architecture: Architecture, engine: EngineConfig) -> None:
        self._url = llm.http_url
        self._num_workers = num_workers
        self._engine = engine
        self._max_model_len = llm.model_info().max_model_len
        self._prompts = Prompts(secrets.randbits(32), architecture.vocab_size - 1)
        self._keys = count()
        with Admin(llm.grpc_address) as admin:
            figures = admin.status()["workers"][0]
        kind = caches_of(architecture, engine.with_blocks(1))[0].kind

        def counted_blocks(cache: Cache, _: EngineConfig) -> int:
            """A worker adds up the pools of one kind, which may differ in size."""
            return cache.num_blocks if cache.kind == kind else 0

        reported = figures.get(f"{kind}_blocks", figures["blocks"])
        kv_blocks = blocks_within(architecture, None, engine, counted_blocks, reported)
        caches = caches_of(architecture, engine.with_blocks(kv_blocks))
        self._caches: tuple[Cache, ...] = tuple(replace(cache, layers=()) for cache in caches)

    def profile(self) -> WorkerProfile:
        budget = self._engine.token_budget
        longest = min(max(2 * budget, 1024), self._max_model_len - _MOST_STEPS)
        if longest < _SHORT_PROMPT:
            raise InvalidRequestError(f"a context of {self._max_model_len} tokens is too short to measure")
        chunk = min(budget, longest)
        one_s = self._step_s([self._new_prompt(_SHORT_PROMPT)], _FEWEST_STEPS)  # it also warms up
        step_counts = dict(self._decode_ladder(one_s))
        lengths = sorted({1, *_doubling(chunk // 2)[3:], chunk})
        long_prompts = [self._new_prompt(longest) for _ in range(_ROUNDS)]
        decode_times, prompt_times, long_times = [], [], []
        for prompt in long_prompts:  # in rounds, so that a busy moment of the machine spoils no figure
            decode_times.append([self._short_step_s(size, steps) for size, steps in step_counts.items()])
            prompt_times.append([self._first_token_s(self._new_prompt(length)) for length in lengths])
            long_times.append(self._first_token_s(prompt))
        decode_s = dict(zip(step_counts, map(median, zip(*decode_times, strict=True)), strict=True))
        first_token_s = dict(zip(lengths, map(median, zip(*prompt_times, strict=True)), strict=True))

        request_s = max(first_token_s[1] - decode_s[1], 0)
        prompt_s = {length: seconds - request_s for length, seconds in first_token_s.items()}
        chunks = [min(chunk, longest - start) for start in range(0, longest, chunk)]
        far_pairs = (longest**2 - sum(size**2 for size in chunks)) / 2
        far_s = median(long_times) - request_s - sum(seconds_at(_rising(prompt_s), size) for size in chunks)
        pair_s = max(far_s, 0) / far_pairs if far_pairs else 0
        token_s = self._context_token_s(long_prompts, _rising(decode_s), step_counts[1])
        for size, steps in step_counts.items():
            decode_s[size] = max(decode_s[size] - token_s * size * (_SHORT_PROMPT + steps / 2), decode_s[size] / 2)
        for length in lengths:
            prompt_s[length] = max(prompt_s[length] - pair_s * length**2 / 2, prompt_s[length] / 2)
        return WorkerProfile(
            _rising(decode_s), _rising(prompt_s), token_s, pair_s, request_s, self._max_model_len, self._caches
        )

    def _decode_ladder(self, step_s: float) -> Iterator[tuple[int, int]]:
        """Sizes of a batch, each with the steps to time."""
        for size in _doubling(min(_LARGEST_BATCH, self._engine.max_batch_size)):
            if size > 1 and (step_s > _SLOWEST_STEP_S or size > self._num_fitting(_SHORT_PROMPT + _MOST_STEPS)):
                return
            step_s = self._short_step_s(size, _FEWEST_STEPS // 3)
            yield size, min(max(round(_RUN_S / max(step_s, 1e-4)), _FEWEST_STEPS), _MOST_STEPS)

    def _context_token_s(self, cached_prompts: list[list[int]], decode_s: Curve, num_steps: int) -> float:
        length = len(cached_prompts[0])
        prompts = cached_prompts[: max(min(self._num_fitting(length + num_steps), self._engine.max_batch_size), 1)]
        step_s = median(self._step_s(prompts, num_steps) for _ in range(_ROUNDS))
        return max(step_s - seconds_at(decode_s, len(prompts)), 0) / (len(prompts) * length)

    def _num_fitting(self, length: int) -> int:
        return min(cache.num_blocks // (cache.policy.peak_blocks(length) + 1) for cache in self._caches)

    def _new_prompt(self, length: int) -> list[int]:
        return self._prompts.make(next(self._keys), length)

    def _short_step_s(self, size: int, num_steps: int) -> float:
        return self._step_s([self._new_prompt(_SHORT_PROMPT) for _ in range(size)], num_steps)

    def _step_s(self, prompts: list[list[int]], num_steps: int) -> float:
        records = self._play(prompts, num_steps)
        return median(each.arrivals_s[-1] - each.arrivals_s[0] for each in records) / (num_steps - 1)

    def _first_token_s(self, prompt: list[int]) -> float:
        return median(record.arrivals_s[0] for record in self._play([prompt], 1))

    def _play(self, prompts: list[list[int]], output_len: int) -> list[Record]:
        items = [Item(0, prompt, output_len) for prompt in prompts for _ in range(self._num_workers)]
        records = asyncio.run(play(Workload(items), self._url))
        if error := next((record.error for record in records if record.error), None):
            raise BatonError(f"a request failed while it was timed: {error}")
        return records
