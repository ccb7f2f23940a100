"""Blocks that come back from host memory or from disk give the answers that computing them would."""

import errno
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from baton import SamplingParams
from baton.admin import Admin
from baton.engine.core.engine import Engine
from baton.engine.kv.tiers import stores
from baton.models.hub import describe
from tests.support.clusters import in_process, run, served, wait_for
from tests.support.faults import num_recoveries, sever, streamed
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.workloads import bits, generate_together, random_params, random_prompt

PROMPT = random_prompt(random.Random(0), 300)
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, seed=0, logprobs=2)
REQUESTS = [
    (random_prompt(random.Random(length), length), random_params(random.Random(length)))
    for length in (16, 17, 40, 128, 129, 130, 200, 257, 300)
]
NUM_REUSABLE = 288  # of the prompt's tokens


@pytest.fixture(autouse=True)
def slow_prompts(monkeypatch):
    """A tiny model computes a block sooner than a tier could load it."""
    monkeypatch.setattr(Engine, "prompt_s_per_token", 1.0)


@pytest.fixture(scope="module")
def expected(baseline_cluster):
    return bits(baseline_cluster.client.generate(PROMPT, PARAMS))


def settle(cluster):
    cluster.assert_idle()
    wait_for(lambda: not cluster.total("tier_backlog"))


def ask(model, folder, **settings):
    """A new cluster's answer, and its cached tokens."""
    params = replace(PARAMS, cache_salt=settings.pop("salt", None))
    with in_process(model, kv_cache_dir=folder, **{"context": 0} | settings) as cluster:
        reply = cluster.client.generate(PROMPT, params)
        settle(cluster)
    return bits(reply), reply.usage.cached_tokens


def block_files(folder):
    return sorted((path for path in folder.glob("v1/*/*") if path.suffix != ".part"), key=os.path.getmtime)


@pytest.mark.parametrize(
    ("family", "context"),
    [
        *[("llama3", 0), ("llama3", 1), ("gpt-oss", 1), ("qwen3.5", 0), ("nemotron-3", 1), ("glm-5.2", 1)],
        ("gemma4-moe", 1),
        pytest.param("mimo-v2", 0, marks=pytest.mark.acceptance),
    ],
)
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_evicted_blocks_come_back_with_their_bits(tmp_path, family, context, tier):
    model = describe(save_tiny_model(tmp_path / "model", **FAMILIES[family]))
    with in_process(model, context=0, enable_prefix_caching=False) as alone:
        answers = [bits(alone.client.generate(*each)) for each in REQUESTS]
    settings = {"kv_offloading_size": 0.1} if tier == "host" else {"kv_cache_dir": tmp_path / "kv"}
    more = {"state_blocks": 7} if model.architecture.has_state else {}
    with in_process(model, context=context, kv_blocks=36, **settings, **more) as cluster:
        for request, answer in zip(REQUESTS, answers, strict=True):
            assert bits(cluster.client.generate(*request)) == answer
            settle(cluster)
        assert cluster.total(f"{tier}_blocks_loaded") == 0
        assert list(map(bits, generate_together(cluster.client, REQUESTS))) == answers
        assert cluster.total(f"{tier}_blocks_loaded") > 0


def test_a_folder_outlives_its_cluster_and_is_private(tiny, tmp_path, expected):
    assert ask(tiny, tmp_path) == (expected, 0)
    assert ask(tiny, tmp_path, context=1, threads=2, max_num_tokens=7) == (expected, NUM_REUSABLE)
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_a_block_is_found_only_by_those_who_would_compute_its_bits(tiny, tmp_path):
    folder = tmp_path / "kv"
    ask(tiny, folder)
    for settings in ({"salt": "mine"}, {"kv_dtype": "bfloat16"}, {"quantization": "int8"}):
        assert ask(tiny, folder, **settings)[1] == 0, settings
    other = tmp_path / "model"
    assert ask(describe(save_tiny_model(other)), folder)[1] == NUM_REUSABLE  # the same weights under another name
    assert ask(describe(save_tiny_model(other, 1)), folder)[1] == 0
    assert ask(describe(save_tiny_model(other, rms_norm_eps=0.01)), folder)[1] == 0


def test_a_state_that_other_kernels_have_laid_out_is_not_loaded(tmp_path, monkeypatch):
    model = describe(save_tiny_model(tmp_path / "model", **FAMILIES["qwen3.5"]))
    answer, _ = ask(model, tmp_path / "kv")
    assert ask(model, tmp_path / "kv") == (answer, 256)  # the last snapshot
    monkeypatch.setattr("baton.engine.arithmetic._KERNELS", "of another release")
    assert ask(model, tmp_path / "kv") == (answer, 0)


def test_a_worker_writes_nothing_that_follows_from_other_bits(tiny, tmp_path):
    with in_process(tiny, kv_cache_dir=tmp_path, on_context={"kv_cache_dir": None}) as cluster:
        own = cluster.backends[1].arithmetic
        cluster.backends[0]._transfers.arithmetic = other = replace(own, processor="another")
        cluster.client.generate(PROMPT, PARAMS, max_tokens=40)
        settle(cluster)
        assert cluster.backends[1].arithmetic not in (own, other)
    assert block_files(tmp_path) == []


@pytest.mark.parametrize("damage", ["torn", "empty", "flipped", "foreign", "gone"])
def test_a_bad_file_is_a_miss_and_is_written_anew(tiny, tmp_path, expected, damage):
    ask(tiny, tmp_path)
    *_, other, victim = block_files(tmp_path)  # the prompt's first blocks
    whole = victim.read_bytes()
    flipped = whole[:-1] + bytes([whole[-1] ^ 1])
    victim.write_bytes({"torn": whole[:-9], "flipped": flipped, "foreign": other.read_bytes()}.get(damage, b""))
    if damage == "gone":
        victim.unlink()
    assert ask(tiny, tmp_path) == (expected, 0)
    assert victim.read_bytes() == whole


def test_a_full_disk_is_one_warning(tiny, tmp_path, expected, monkeypatch, caplog):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stores, "replacing", full)
    assert ask(tiny, tmp_path) == (expected, 0)
    assert caplog.text.count("No space left") == 1


def test_two_writers_share_a_folder_within_its_limit(tiny, tmp_path):
    limit = 100_000
    with in_process(
        tiny,
        context=0,
        generation=2,
        kv_cache_dir=tmp_path,
        kv_cache_dir_size=limit / 2**30,
        router={"routing": "round_robin"},
    ) as cluster:
        generate_together(cluster.client, REQUESTS * 2)
        settle(cluster)
        assert all(worker["disk_blocks_written"] for worker in cluster.workers())
        sizes = [path.stat().st_size for path in block_files(tmp_path)]
        assert limit / 2 < sum(sizes) <= limit < cluster.total("disk_blocks_written") * sizes[0]
        cluster.client.generate(PROMPT[:49], PARAMS)
        settle(cluster)
        assert cluster.client.generate(PROMPT[:49], PARAMS).usage.cached_tokens == 48
        assert cluster.total("disk_blocks_loaded") >= 3


def test_placement_knows_what_lies_behind_a_pool(tiny):
    with in_process(tiny, context=0, generation=2, kv_blocks=24, kv_offloading_size=0.1) as cluster:
        for prompt in (PROMPT, PROMPT[::-1], PROMPT[1:], PROMPT[2:], PROMPT[3:]):
            cluster.client.generate(prompt, PARAMS)
            settle(cluster)
        wait_for(lambda: sum(len(worker.cached) for worker in cluster.router._workers.values()) > 5 * 18 + 2 * 18)
        for prompt in (PROMPT, PROMPT[1:], PROMPT[::-1]):
            assert cluster.client.generate(prompt, PARAMS).usage.cached_tokens == NUM_REUSABLE


def test_a_tier_that_is_slower_than_computing_is_passed_over(tiny, tmp_path, expected, monkeypatch):
    ask(tiny, tmp_path)
    monkeypatch.setattr(Engine, "prompt_s_per_token", 1e-12)
    with in_process(tiny, context=0, kv_cache_dir=tmp_path) as cluster:
        assert cluster.client.generate(PROMPT[:33], PARAMS).usage.cached_tokens == 32  # which measures the tier
        assert bits(cluster.client.generate(PROMPT, PARAMS)) == expected
        assert (cluster.total("disk_blocks_loaded"), cluster.total("tier_loads_declined")) == (2, 1)


def test_a_recovery_loads_the_reply_so_far(tiny, tmp_path, baseline):
    params = replace(PARAMS, max_tokens=480, return_timeline=True)

    def lose():
        wait_for(lambda: len(block_files(tmp_path)) > 3)
        run(sever(cluster, "generation"))

    with in_process(tiny, context=0, generation=2, kv_cache_dir=tmp_path) as cluster:
        reply, _ = streamed(cluster.client, PROMPT[:5], params, lose, first=70)
        assert (bits(reply), num_recoveries(reply)) == (bits(baseline.client.generate(PROMPT[:5], params)), 1)
        assert cluster.total("disk_blocks_loaded") >= 3


@pytest.mark.acceptance
def test_kills_during_writes_and_an_update_of_the_weights(tmp_path):
    shape = {"num_hidden_layers": 12, "hidden_size": 384, "intermediate_size": 1536}  # slower than a disk
    first, second = (save_tiny_model(tmp_path / str(seed), seed, **shape) for seed in (0, 1))
    folder = tmp_path / "kv"
    prompts = [random_prompt(random.Random(seed), 500) for seed in range(3)]
    answers = {}
    for weights in (first, second):
        with in_process(describe(weights), context=0, enable_prefix_caching=False) as alone:
            answers[weights] = [bits(alone.client.generate(prompt, PARAMS)) for prompt in prompts]

    def kill_once_it_writes(worker, num_before):
        wait_for(lambda: len(list(folder.glob("v1/*/*"))) > num_before)
        os.kill(worker["pid"], signal.SIGKILL)

    with served(first, "--kv-cache-dir", folder, "--kv-blocks", 40) as cluster, ThreadPoolExecutor() as pool:
        for prompt, answer in zip(prompts, answers[first], strict=True):
            wait_for(lambda: [each["state"] for each in cluster.workers()] == ["ready"] * 2)
            killing = pool.submit(kill_once_it_writes, *cluster.workers("context"), len(block_files(folder)))
            assert bits(cluster.client.generate(prompt, PARAMS)) == answer
            killing.result()
        with Admin(cluster.grpc_address) as admin:
            for version, weights in enumerate([second, first]):
                admin.update_weights(weights, version=f"v{version}")
                replies = [cluster.client.generate(prompt, PARAMS) for prompt in prompts]
                assert list(map(bits, replies)) == answers[weights]
                assert (replies[0].usage.cached_tokens > 0) == (weights == first)
        settle(cluster)
