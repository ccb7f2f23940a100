"""KV that leaves while its prompt is read, over gRPC and over the real NIXL."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from baton import SamplingParams
from baton.client import generate_request
from baton.models.hub import describe
from tests.support.clusters import in_process, run, served, wait_for
from tests.support.faults import num_recoveries, sever
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.workloads import bits, generate_together, random_params, random_prompt

PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, seed=0, logprobs=2, return_timeline=True)
CHUNK = 48
each_transport = pytest.mark.parametrize("transport", ["grpc", "nixl"])
_rng = random.Random(0)


def new_prompt(length=300):
    return random_prompt(_rng, length)


def long_requests():
    start = new_prompt(100)
    lengths = 128, 129, 144, 145, 200, 256, 257, 300
    return [
        ((start * (length % 2) + new_prompt())[:length], random_params(random.Random(length))) for length in lengths
    ]


@pytest.fixture(scope="module", params=["grpc", "nixl"])
def linked_cluster(request, tiny):
    with in_process(tiny, kv_transport=request.param, max_num_tokens=CHUNK, router={"restart_timeout": 60}) as cluster:
        cluster.transport = request.param
        yield cluster


@pytest.fixture
def linked(linked_cluster):
    yield linked_cluster
    linked_cluster.assert_idle()


@contextmanager
def stalled(cluster, monkeypatch, num_steps=3):
    """The context worker stops after so many steps. Yields what waits until their blocks have arrived."""
    runner = cluster.backends[0]._engine.runner
    forward = runner.forward
    steps = threading.Semaphore(num_steps)
    before = cluster.total("kv_bytes_early")
    expected = num_steps * CHUNK // 16 * runner.ranks[0].pools[0][0].nbytes
    with monkeypatch.context() as patch:
        patch.setattr(runner, "forward", lambda *given: steps.acquire() and forward(*given))
        try:
            yield lambda: wait_for(lambda: cluster.total("kv_bytes_early") - before == expected)
        finally:
            steps.release(1000)


def test_every_block_crosses_once(linked, baseline):
    prompt = new_prompt()
    with linked.counting("generation") as growth:
        reply = linked.client.generate(prompt, PARAMS)
    assert bits(reply) == bits(baseline.client.generate(prompt, PARAMS))
    assert growth["kv_bytes_received"] == 19 * linked.backends[0]._engine.runner.ranks[0].pools[0][0].nbytes
    assert growth["kv_bytes_nixl"] == growth["kv_bytes_received"] * (linked.transport == "nixl")
    assert growth["prompt_tokens_computed"] == 0


def test_blocks_arrive_while_the_prompt_is_still_being_read(linked, baseline, monkeypatch):
    prompt = new_prompt()
    with ThreadPoolExecutor() as pool, linked.counting("generation") as growth:
        with stalled(linked, monkeypatch, 6) as wait_for_blocks:
            reply = pool.submit(linked.client.generate, prompt, PARAMS)
            wait_for_blocks()
            assert linked.total("blocks_in_use", "generation") > 0
        assert bits(reply.result()) == bits(baseline.client.generate(prompt, PARAMS))
    assert 19 * growth["kv_bytes_early"] == 18 * growth["kv_bytes_received"]


@pytest.mark.parametrize(("length", "max_tokens"), [(300, 1), (100, 8)])
def test_nothing_leaves_early_for_one_token_or_a_short_prompt(linked, length, max_tokens):
    with linked.counting("generation") as growth:
        linked.client.generate(new_prompt(length), PARAMS, max_tokens=max_tokens)
    assert (growth["kv_bytes_early"], growth["kv_bytes_received"] > 0) == (0, max_tokens > 1)


def test_a_request_that_ends_at_the_verdict_frees_what_came_early(linked, monkeypatch):
    with ThreadPoolExecutor() as pool, linked.counting("generation") as growth:
        with stalled(linked, monkeypatch) as wait_for_blocks:
            reply = pool.submit(linked.client.generate, new_prompt(), PARAMS, logit_bias={7: 100}, stop_token_ids=[7])
            wait_for_blocks()
        assert reply.result().outputs[0].token_ids == [7]
    assert growth["steps"] == 0


def test_a_cancel_frees_both_sides(linked, monkeypatch):
    with stalled(linked, monkeypatch) as wait_for_blocks:
        call = linked.client._stubs[0].GenerateStream(generate_request(new_prompt(), PARAMS))
        wait_for_blocks()
        call.cancel()
        wait_for(lambda: not linked.total("blocks_in_use", "generation"))


@pytest.mark.parametrize("role", ["context", "generation"])
def test_either_side_may_be_lost_meanwhile(linked, baseline, monkeypatch, role):
    prompt = new_prompt()
    with ThreadPoolExecutor() as pool:
        with stalled(linked, monkeypatch) as wait_for_blocks:
            reply = pool.submit(linked.client.generate, prompt, PARAMS)
            wait_for_blocks()
            run(sever(linked, role))
        assert bits(reply.result()) == bits(baseline.client.generate(prompt, PARAMS))
    assert role == "generation" or num_recoveries(reply.result()) == 1
    wait_for(lambda: all(worker.ready for worker in linked.router._workers.values()))


@each_transport
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {"enable_prefix_caching": False}),
        ("llama3", {"kv_blocks": 30, "async_scheduling": True}),
        ("gpt-oss", {"kv_blocks": 40}),
        ("qwen3.5", {"state_blocks": 8}),
    ],
    ids=str,
)
def test_answers_stay_with_every_kind_of_cache_and_in_small_pools(tmp_path, transport, family, settings):
    model = describe(save_tiny_model(tmp_path, **FAMILIES[family]))
    requests = long_requests()
    with in_process(model, context=0, enable_prefix_caching=False) as alone:
        expected = [alone.client.generate(*each) for each in requests]
        # The next turns, for which the generation worker leases the last replies.
        turns = [
            (prompt + reply.outputs[0].token_ids + new_prompt(140), PARAMS)
            for (prompt, _), reply in zip(requests, expected, strict=True)
        ]
        expected += [alone.client.generate(*each) for each in turns]
    with in_process(model, kv_transport=transport, max_num_tokens=CHUNK, **settings) as cluster:
        replies = generate_together(cluster.client, requests) + generate_together(cluster.client, turns)
        assert list(map(bits, replies)) == list(map(bits, expected))
        assert cluster.total("kv_bytes_early") > 0 == cluster.total("failed_transfers", "generation")


@pytest.mark.parametrize("transports", [("auto", "nixl"), ("nixl", "auto")], ids=str)
def test_workers_with_different_transports_use_grpc(tiny, baseline, transports):
    prompt = new_prompt()
    with in_process(tiny, on_context={"kv_transport": transports[0]}, kv_transport=transports[1]) as cluster:
        assert bits(cluster.client.generate(prompt, PARAMS)) == bits(baseline.client.generate(prompt, PARAMS))
        assert (
            cluster.total("kv_bytes_received") > 0 == cluster.total("kv_bytes_nixl") + cluster.total("kv_bytes_shared")
        )


@pytest.mark.acceptance
@pytest.mark.parametrize(("context", "generation"), [(2, 2), (1, 2), (6, 1)])
def test_nixl_brings_each_rank_its_heads(tiny, context, generation):
    prompt = new_prompt()
    with in_process(tiny, context=0) as alone:
        expected = bits(alone.client.generate(prompt, PARAMS))
    degrees = {"tensor_parallel_size": generation, "on_context": {"tensor_parallel_size": context}}
    with in_process(tiny, kv_transport="nixl", **degrees) as cluster:
        assert bits(cluster.client.generate(prompt, PARAMS)) == expected
        assert cluster.total("kv_bytes_nixl") == cluster.total("kv_bytes_received") > 0


@pytest.mark.acceptance
@pytest.mark.parametrize(("transport", "ucx"), [("grpc", "all"), ("nixl", "all"), ("nixl", "tcp")])
def test_either_process_may_be_killed_or_frozen_meanwhile(transport, ucx):
    flags = "--kv-transport", transport, "--no-enable-prefix-caching", "--kv-blocks", 256, "--worker-timeout", 3
    prompt = new_prompt(1000)
    with served(*flags, env=os.environ | {"UCX_TLS": ucx}) as cluster, ThreadPoolExecutor() as pool:
        expected = bits(cluster.client.generate(prompt, PARAMS))
        for worker in cluster.workers():
            listeners = [each for each in psutil.Process(worker["pid"]).net_connections() if each.status == "LISTEN"]
            assert {each.laddr.ip for each in listeners} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        for role, fault in [("context", signal.SIGKILL), ("generation", signal.SIGKILL), ("context", signal.SIGSTOP)]:
            (worker,) = cluster.workers(role)
            before = cluster.total("kv_bytes_early")
            reply = pool.submit(cluster.client.generate, prompt, PARAMS)
            wait_for(lambda before=before: cluster.total("kv_bytes_early") > before)
            os.kill(worker["pid"], fault)
            assert bits(reply.result()) == expected and num_recoveries(reply.result())
            wait_for(lambda: [each["state"] for each in cluster.workers()] == ["ready"] * 2, 120)
            cluster.assert_idle()
