"""One GPU worker with random weights in Llama 3 8B's shape, against the card's limits.

It needs no Ray, FastAPI or network. Requests go straight to the backend, so they are scheduled, sampled and
turned into text, but cross no socket.
"""

import asyncio
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

import torch

from baton import SamplingParams
from baton.config import EngineConfig
from baton.engine import loading, torch_loading
from baton.gen_worker.service import judge
from baton.models.caches import caches_of
from baton.models.tensors.sharding import rank_block_bytes, rank_weight_bytes
from baton.requests.builder import Request
from tests.support.gpus import LLAMA_8B, like_llama_8b, with_random_weights

CONFIG = EngineConfig(device="cuda", compute_dtype="bfloat16", kv_blocks=8192, max_model_len=16_384)
GREEDY = {"temperature": 0}
NUCLEUS = {"temperature": 0.8, "top_p": 0.9}
DECODES = [(1, 512, GREEDY), (1, 512, NUCLEUS), (1, 8192, GREEDY), (16, 512, GREEDY), (128, 512, GREEDY)]
PROMPTS = [128, 2048, 8192]
STEPS = 48
ROUNDS = 3
HANDOFF_BLOCKS = 128
WEIGHT_BYTES = rank_weight_bytes(LLAMA_8B, 1, 2)
BLOCK_BYTES = rank_block_bytes(caches_of(LLAMA_8B, CONFIG)[0], CONFIG, 1)


def median_s(work: Callable[[], object], rounds: int = ROUNDS) -> float:
    """After one round to warm up."""
    times = []
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def copy_bytes_per_s() -> float:
    """Bytes read and written by a large copy."""
    source = torch.randn(2**30, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / median_s(lambda: target.copy_(source), 9)


async def serve(backend: Any, num_streams: int, length: int, **fields: Any) -> list[tuple[float, int]]:
    """The time and the position whenever the stream that began last got tokens, while all were running."""
    marks: list[list[tuple[float, int]]] = [[] for _ in range(num_streams)]

    async def stream(index: int) -> None:
        def send(pieces: list[Any]) -> None:
            if pieces:
                marks[index].append((time.perf_counter(), pieces[-1].position))

        request = Request("", random.choices(range(LLAMA_8B.vocab_size), k=length), SamplingParams(seed=0, **fields))
        search = judge(request, [], frozenset(), CONFIG.max_model_len, backend.tokenizer).search
        await backend.decode(request, search, None, SimpleNamespace(send=send, prompt_computed=lambda _: None))

    await asyncio.gather(*map(stream, range(num_streams)))
    return [mark for mark in max(marks) if mark <= min(each[-1] for each in marks)]


async def measure_baton() -> tuple[list[float], list[float]]:
    """The seconds of a step in each of `DECODES`, and those to the first token of each of `PROMPTS`."""
    backend = loading.load_backend("generation", with_random_weights(LLAMA_8B), CONFIG)
    backend.start(sys.exit)

    async def step_s(num_streams: int, length: int, fields: dict[str, Any]) -> float:
        max_tokens = STEPS + num_streams * length // CONFIG.token_budget  # early streams run while later ones are read
        (start, first), *_, (stop, last) = (await serve(backend, num_streams, length, max_tokens=max_tokens, **fields))[
            1:-1
        ]
        return (stop - start) / (last - first)

    async def first_token_s(length: int) -> float:
        start = time.perf_counter()
        return (await serve(backend, 1, length, max_tokens=1, **GREEDY))[0][0] - start

    steps = [statistics.median([await step_s(*case) for _ in range(ROUNDS)]) for case in DECODES]
    firsts = [statistics.median([await first_token_s(length) for _ in range(ROUNDS)]) for length in PROMPTS]
    backend.stop()
    return steps, firsts


def load_pool() -> Any:
    """The 8B model's pool, beside small matrices."""
    model = with_random_weights(like_llama_8b(hidden_size=256, intermediate_size=256, vocab_size=256))
    return torch_loading.load_on_gpus(model, CONFIG, None, lambda *_: None)


def lend_blocks(connection: Connection) -> None:
    parts = load_pool()
    connection.send(parts.movers[0].offer(random.sample(range(CONFIG.kv_blocks), HANDOFF_BLOCKS)).opaque)
    connection.recv()


async def measure_handoff(connection: Connection) -> tuple[float, float]:
    """The seconds to copy scattered blocks from another process's pool: the first time, which maps it, and later."""
    parts = load_pool()
    kv = SimpleNamespace(opaque=connection.recv(), held=nullcontext)
    times = []
    for _ in range(10):
        start = time.perf_counter()
        await parts.movers[0].receive(kv, 0, list(range(HANDOFF_BLOCKS)))
        times.append(time.perf_counter() - start)
    parts.runner.close()
    return times[0], statistics.median(times[1:])


def main() -> None:
    limit = copy_bytes_per_s()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: a copy moves {limit / 1e12:.2f} TB/s", flush=True
    )
    steps, firsts = asyncio.run(measure_baton())
    for (count, length, fields), step_s in zip(DECODES, steps, strict=True):
        moved = WEIGHT_BYTES + count * (length + STEPS / 2) / CONFIG.block_size * BLOCK_BYTES
        print(
            f"{count} x {length} tokens, {fields}: {step_s * 1e3:.2f} ms a step, {count / step_s:.0f} tokens/s, "
            f"{moved / step_s / limit:.0%} of the copy's bandwidth"
        )
    for length, first_s in zip(PROMPTS, firsts, strict=True):
        print(f"first token after {length} tokens: {first_s * 1e3:.1f} ms", flush=True)

    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=lend_blocks, args=(theirs,), daemon=True).start()
    theirs.close()
    first, later = asyncio.run(measure_handoff(ours))
    print(
        f"handoff of {HANDOFF_BLOCKS * BLOCK_BYTES / 1e6:.0f} MB: {later * 1e3:.2f} ms; the first {first * 1e3:.1f} ms"
    )
    ours.send(None)


if __name__ == "__main__":
    main()
