"""Many requests, very long prompts and very large blocks."""

import asyncio
import gc
import itertools
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import psutil
import pytest

from baton import AsyncClient, InvalidRequestError, SamplingParams
from baton.engine.speculation.suffix import INDEX_TOKENS
from baton.models.hub import describe
from tests.support.clusters import in_process, run, served, wait_for
from tests.support.models import save_tiny_model
from tests.support.workloads import bits, random_prompt, random_requests


def processes_of(cluster):
    info = cluster.info()
    return {each["id"]: psutil.Process(each["pid"]) for each in info["workers"] + info["routers"]}


def test_a_block_of_5_mib_transfers(tmp_path):
    model = describe(save_tiny_model(tmp_path))
    params = SamplingParams(max_tokens=8, seed=0, logprobs=0, ignore_eos=True)
    settings = {"block_size": 5120, "kv_dtype": "float32", "kv_blocks": 3}
    with in_process(model, kv_transport="grpc", **settings) as split, in_process(model, 0, **settings) as whole:
        assert bits(split.client.generate([5] * 300, params)) == bits(whole.client.generate([5] * 300, params))
        assert (split.total("kv_bytes_received"), split.total("prompt_tokens_computed", "generation")) == (5 * 2**20, 0)


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_memory_threads_and_files_stay_flat_over_20000_requests(tiny_folder):
    async def play(seed):
        async def one(index, prompt, params):
            async with limit:
                if index % 20 == 0:
                    async with aclosing(client.stream(prompt, ignore_eos=True)) as cancelled:
                        await anext(cancelled)
                elif index % 20 == 1:
                    with pytest.raises(InvalidRequestError):
                        await client.generate([10**6])
                elif index % 20 == 2:
                    await asyncio.to_thread(cluster.complete, prompt, max_tokens=8)
                else:
                    await client.generate(prompt, params)

        limit = asyncio.Semaphore(32)
        async with AsyncClient(cluster.grpc_address) as client:
            await asyncio.gather(*(one(i, *request) for i, request in enumerate(random_requests(seed, 2000))))

    with served(tiny_folder, "--kv-blocks", 1024) as cluster:
        processes = processes_of(cluster)
        # The drafter's index takes its 34 MiB only as it fills. Short requests would fill it after about 15,000.
        for seed in range(INDEX_TOKENS // (32 * 500) + 1):
            cluster.client.generate([5], n=32, max_tokens=500, ignore_eos=True, seed=seed)
        samples = []
        for seed in range(10):
            run(play(seed))
            cluster.assert_idle()
            samples.append(
                {name: (p.memory_info().rss >> 20, p.num_threads(), p.num_fds()) for name, p in processes.items()}
            )
    print("MiB, threads and files after each 2,000 requests:", *samples, sep="\n")
    for name in processes:
        growth = [last - warm for warm, last in zip(samples[1][name], samples[-1][name], strict=True)]
        assert all(each <= most for each, most in zip(growth, (8, 4, 4), strict=True)), (name, growth)


@pytest.mark.acceptance
@pytest.mark.timeout(1800)
def test_a_prompt_of_100000_tokens_with_logprobs_takes_bounded_memory_and_stalls_no_stream(tmp_path):
    folder = save_tiny_model(tmp_path, max_position_embeddings=2**17)
    done = threading.Event()
    text = "".join(random.Random(0).choices("0123456789", k=100_000))  # a token each

    def chat():
        """The gaps of streams that were handed off before the long prompt came, or are read where they decode."""
        gaps = []
        while not done.is_set():
            times = [time.monotonic() for _ in cluster.client.stream(prompt, max_tokens=2000, ignore_eos=True)]
            gaps += [later - earlier for earlier, later in itertools.pairwise(times)]
            peaks.update({name: max(peaks[name], each.memory_info().rss) for name, each in processes.items()})
        return gaps

    with served(folder, "--kv-blocks", 9000) as cluster, ThreadPoolExecutor(1) as pool:
        processes = processes_of(cluster)
        prompt = random_prompt(random.Random(0), 100)
        peaks = dict(before := {name: each.memory_info().rss for name, each in processes.items()})
        cluster.http.timeout = 1500
        chatting = pool.submit(chat)
        try:
            reply = cluster.complete(text, max_tokens=4, prompt_logprobs=1, ignore_eos=True)
        finally:
            done.set()
        gaps = chatting.result()
    growth = {name: peaks[name] - before[name] >> 20 for name in peaks}
    print(f"growth in MiB: {growth}; the longest of {len(gaps)} gaps in other streams: {max(gaps):.3f} s")
    assert reply["usage"]["prompt_tokens"] == len(reply["choices"][0]["prompt_logprobs"]) == 100_000
    assert max(growth.values()) < 400  # its logits alone would be 127 MiB, and its attention scores 37 GiB a head
    assert len(gaps) > 1000


def test_nothing_keeps_a_backend_after_it_is_unloaded_whatever_calls_were_open_or_refused(tiny):
    def freed():
        gc.collect()
        return backend() is None

    with in_process(tiny, context=0) as cluster:
        stream = cluster.client.stream([5], ignore_eos=True, n=128)
        next(stream)
        with pytest.raises(InvalidRequestError):
            cluster.client.generate([5], guided_decoding={"regex": "("})
        backend = weakref.ref(cluster.backends.pop())
        run(cluster.holders[0].remove())
        wait_for(freed, 10)
