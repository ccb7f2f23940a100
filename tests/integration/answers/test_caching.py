import random

import pytest

from tests.integration.answers.test_handoff import BLOCK_BYTES
from tests.support.clusters import in_process, wait_for
from tests.support.workloads import random_prompt

PROMPT = random_prompt(random.Random(0), 200)
SHORT = {"max_tokens": 3, "ignore_eos": True}


def wait_until_the_router_knows(cluster):
    cluster.assert_idle()
    wait_for(
        lambda: sum(len(worker.cached) for worker in cluster.router._workers.values()) == cluster.total("blocks_cached")
    )


@pytest.mark.parametrize("context", [0, 1])
def test_cached_tokens_are_those_that_no_worker_computed(tiny, context):
    cases = [({}, 0), ({}, 192), ({"cache_salt": "a"}, 0), ({"cache_salt": "a"}, 192), ({"prompt_logprobs": 0}, 0)]
    with in_process(tiny, context=context) as cluster:
        for fields, cached in [*cases, ({"return_context_logits": True}, 0)]:
            with cluster.counting() as grew:
                usage = cluster.complete(PROMPT, **SHORT, **fields)["usage"]
            assert (usage["prompt_tokens_details"]["cached_tokens"], grew["prompt_tokens_computed"]) == (
                cached,
                200 - cached,
            )


@pytest.mark.parametrize("transport", ["grpc", "auto"])
def test_only_missing_blocks_travel(tiny, transport):
    with in_process(tiny, kv_transport=transport) as cluster:
        for length, num_blocks in [(100, 7), (200, 13 - 6), (192, 0)]:
            with cluster.counting() as grew:
                cluster.client.generate(PROMPT[:length], **SHORT)
            assert grew["kv_bytes_received"] == num_blocks * BLOCK_BYTES


def test_a_follow_up_turn_is_prefilled_where_the_conversation_is_cached(tiny):
    with in_process(tiny, generation=2, router={"max_local_prefill_length": 32}) as cluster:
        answer = cluster.client.generate(PROMPT, max_tokens=41, ignore_eos=True).outputs[0].token_ids
        wait_until_the_router_knows(cluster)
        with cluster.counting("context") as grew:
            usage = cluster.client.generate(PROMPT + answer + [5] * 10, **SHORT).usage
        assert (usage.cached_tokens, grew["steps"]) == (240, 0)


@pytest.mark.parametrize(("routing", "cached"), [("kv_cache_aware", 192), ("round_robin", 0)])
def test_cache_aware_routing_finds_the_prefix_with_any_block_size(tiny, routing, cached):
    # A generation worker with a cache would lease its copy to either context worker.
    caching = {"enable_prefix_caching": False, "on_context": {"enable_prefix_caching": True}}
    with in_process(tiny, context=2, block_size=48, router={"routing": routing}, **caching) as cluster:
        cluster.client.generate(PROMPT, **SHORT)
        wait_until_the_router_knows(cluster)
        assert cluster.client.generate(PROMPT, **SHORT).usage.cached_tokens == cached


def test_the_router_hears_of_evictions(tiny):
    with in_process(tiny, kv_blocks=16) as cluster:
        for seed in range(4):
            cluster.client.generate(random_prompt(random.Random(seed), 200), **SHORT)
        wait_until_the_router_knows(cluster)
        assert 0 < cluster.total("blocks_cached") <= 32
