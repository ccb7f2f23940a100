"""Windows, latents and recurrent state, through the handoff, the prefix cache and a kill."""

import os
import random
import re
import signal
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from baton import InvalidRequestError, SamplingParams, StartupError
from baton.config import EngineConfig
from baton.engine.loading import size_pool
from baton.models.caches import block_name
from baton.models.hub import describe
from baton.requests.builder import extend_hashes
from tests.support.clusters import in_process, run, served, wait_for
from tests.support.faults import num_recoveries, sever, streamed
from tests.support.models import FAMILIES, OTHER_CACHES, save_tiny_model
from tests.support.workloads import bits, generate_together, random_params, random_prompt, random_requests

PROMPT = random_prompt(random.Random(0), 2000)
LONG = {"max_tokens": 50, "ignore_eos": True, "seed": 0, "logprobs": 0, "return_generation_logits": True}
SHORT = {"max_tokens": 3, "ignore_eos": True, "seed": 0, "logprobs": 0}
# The prompts end before, on and after a snapshot, which comes every 128 tokens.
REQUESTS = [
    (PROMPT[:100], SamplingParams(n=5, **LONG)),
    (PROMPT[:128], SamplingParams(n=3, use_beam_search=True, **LONG)),
    (PROMPT[:120], SamplingParams(logit_bias=dict.fromkeys([20, 21], 30), **LONG)),  # n-grams guess some of it
    *((PROMPT[:length], random_params(random.Random(length))) for length in (127, 128, 129, 130, 256, 257)),
    *random_requests(seed=2, count=24),
]


@pytest.fixture(
    scope="module",
    params=[*OTHER_CACHES[:3], *(pytest.param(each, marks=pytest.mark.acceptance) for each in OTHER_CACHES[3:])],
)
def family(request, tmp_path_factory):
    """A model, and each request's answer when it is alone, unsplit and uncached."""
    model = describe(save_tiny_model(tmp_path_factory.mktemp("model"), **FAMILIES[request.param]))
    with in_process(model, context=0, enable_prefix_caching=False) as alone:
        return model, [bits(alone.client.generate(*each)) for each in REQUESTS]


def check_answers(cluster, expected):
    for index, output in enumerate(generate_together(cluster.client, REQUESTS)):
        same = bits(output) == expected[index]
        assert same, f"another answer for {REQUESTS[index]}"
    cluster.assert_idle()


@pytest.mark.parametrize(
    "settings", [{"kv_transport": "grpc", "max_num_tokens": 7, "threads": 2}, {"block_size": 48}], ids=str
)
def test_split_batched_chunked_and_cached(family, settings):
    model, expected = family
    more = {"state_blocks": 200} if model.architecture.has_state else {}
    with in_process(model, kv_blocks=2048, **settings, **more) as cluster:
        for _ in range(2):
            with cluster.counting("context") as context, cluster.counting("generation") as generation:
                check_answers(cluster, expected)
            assert generation["kv_bytes_received"] > 0 == generation["prompt_tokens_computed"]
            assert generation["tokens_generated"] > 1.5 * generation["steps"]
        assert context["prompt_tokens_cached"] >= 256
        assert (cluster.total("kv_bytes_shared") == 0) == ("kv_transport" in settings)


@pytest.mark.parametrize("context", [0, 1])
def test_preempted(family, context):
    model, expected = family
    more = {"state_blocks": 5} if model.architecture.has_state else {}
    with in_process(model, context=context, kv_blocks=26, max_num_tokens=40, **more) as cluster:
        check_answers(cluster, expected)
        assert cluster.total("preemptions", "generation") > 0


@pytest.mark.parametrize("speculation", ["suffix", "draft"])
def test_speculated(family, tiny, speculation):
    model, expected = family
    draft = tiny if speculation == "draft" else None
    settings = {"speculation": speculation, "draft_model": draft and draft.name, "draft": draft}
    with in_process(model, max_batch_size=5, **settings) as cluster:
        check_answers(cluster, expected)
        assert 0 < cluster.total("drafts_accepted") < cluster.total("drafts_proposed")
        has_only_chains = any(each.kept.is_state or each.kept.is_unpooled for each in model.architecture.keepers)
        assert (cluster.total("draft_branches_taken") == 0) == has_only_chains


def test_a_stream_that_loses_its_worker_goes_on_with_the_same_bits(family):
    model, _ = family
    params = SamplingParams(n=2, return_timeline=True, **LONG | {"max_tokens": 380})
    with in_process(model, generation=2) as cluster:
        expected = bits(cluster.client.generate(PROMPT[:120], params))
        reply, _ = streamed(cluster.client, PROMPT[:120], params, lambda: run(sever(cluster, "generation")), first=24)
    assert (bits(reply), num_recoveries(reply)) == (expected, 1)


@pytest.mark.acceptance
def test_a_stream_whose_worker_is_killed_goes_on_with_the_same_bits(family):
    model, _ = family
    params = SamplingParams(n=2, return_timeline=True, **LONG | {"max_tokens": 380})
    with served(model.name, "--max-local-prefill-length", 0) as cluster:
        expected = bits(cluster.client.generate(PROMPT[:120], params))
        (worker,) = cluster.workers("generation")
        kill = partial(os.kill, worker["pid"], signal.SIGKILL)
        reply, _ = streamed(cluster.client, PROMPT[:120], params, kill, first=24)
    assert (bits(reply), num_recoveries(reply)) == (expected, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("context", "generation"), [(1, 2), pytest.param(2, 1, marks=pytest.mark.acceptance)])
def test_workers_of_different_degrees_pair(family, context, generation):
    model, _ = family
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, return_generation_logits=True)
    with in_process(model, context=0, kv_dtype="float32", compute_dtype="float32") as alone:
        expected = alone.client.generate(PROMPT[:140], params).outputs[0].generation_logits
    degrees = {"tensor_parallel_size": generation, "on_context": {"tensor_parallel_size": context}}
    with in_process(model, kv_dtype="float32", compute_dtype="float32", **degrees) as cluster:
        logits = cluster.client.generate(PROMPT[:140], params).outputs[0].generation_logits
        assert cluster.total("kv_bytes_received") > 0 == cluster.total("prompt_tokens_computed", "generation")
    np.testing.assert_array_equal(logits, expected)


def model_of(folder, name, **changes):
    return describe(save_tiny_model(folder, **FAMILIES[name] | {"max_position_embeddings": 4096} | changes))


def test_a_reply_of_ten_windows_runs_in_a_pool_of_two(tmp_path):
    model = model_of(tmp_path, "mistral-sliding", sliding_window=64)
    params = SamplingParams(**LONG | {"max_tokens": 640})
    with in_process(model, context=0) as roomy:
        expected = bits(roomy.client.generate(PROMPT[:300], params))
    with in_process(model, kv_blocks=2 * 64 // 16) as cluster:
        reply = cluster.client.generate(PROMPT[:300], params)
        assert (cluster.total("preemptions"), cluster.total("prompt_tokens_computed", "generation")) == (0, 0)
        assert cluster.backends[0].info.max_model_len == 4096
    assert (bits(reply), len(reply.outputs[0].token_ids)) == (expected, 640)


KEY_AND_VALUE = 2 * 2 * 64 * 2  # of a token in a layer: two KV heads of 64, in 16 bits


@pytest.mark.parametrize(
    ("name", "sizes", "num_bytes"),
    [
        ("mistral-sliding", {"head_dim": 64, "sliding_window": 256}, 2 * 256 * KEY_AND_VALUE),
        ("gpt-oss", {"head_dim": 64, "sliding_window": 128}, (2000 + 128) * KEY_AND_VALUE),
        ("deepseek-v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}, 2 * 2000 * (512 + 64) * 2),
        (
            "glm-5.2",  # four layers, of which two have an indexer
            {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128},
            2000 * (4 * (512 + 64) + 2 * 128) * 2,
        ),
        (
            "qwen3.5",
            {"head_dim": 64, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "partial_rotary_factor": 0.25},
            # Two layers of float32: the matrices, the convolution's inputs, and a chunk's keys, values and controls.
            2000 * KEY_AND_VALUE + 2 * 4 * (4 * 128 * 128 + 3 * (2 + 2 + 4) * 128 + 16 * ((2 + 4) * 128 + 2 * 4)),
        ),
    ],
)
def test_a_handoff_has_the_bytes_that_arithmetic_says(tmp_path, name, sizes, num_bytes):
    """Heads have real sizes here, since the kernels pad others."""
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    with in_process(model_of(tmp_path, name, **sizes, **rope), kv_transport="grpc") as cluster:
        cluster.client.generate(PROMPT, **SHORT)
        assert cluster.total("kv_bytes_received") == pytest.approx(num_bytes, rel=0.01)


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss"])
@pytest.mark.parametrize("num_rewritten", [0, 40], ids=["appended", "end-of-prompt-rewritten"])
def test_a_follow_up_turn_computes_little_of_2000_tokens(tmp_path, name, num_rewritten):
    model = model_of(tmp_path, name)
    with in_process(model, context=2) as cluster:
        answer = cluster.client.generate(PROMPT, **SHORT | {"max_tokens": 60}).outputs[0].token_ids
        following = PROMPT[: 2000 - num_rewritten] + answer + [5] * 20
        cluster.assert_idle()
        last = block_name(1, extend_hashes([], PROMPT[:1920], 16, None)[-1])
        wait_for(
            lambda: any(last in each.cached for each in cluster.router._workers.values() if each.role == "context")
        )
        with cluster.counting() as grew:
            reply = cluster.client.generate(following, **SHORT)
    assert reply.usage.cached_tokens == len(following) - grew["prompt_tokens_computed"] >= 1920
    with in_process(model, context=0) as cold:
        assert bits(reply) == bits(cold.client.generate(following, **SHORT))


def test_the_metrics_and_the_limit_on_beams_count_state(tmp_path):
    with in_process(model_of(tmp_path, "qwen3.5"), context=0, kv_blocks=40, state_blocks=4) as cluster:
        (worker,) = cluster.workers()
        assert (worker["blocks"], worker["full_blocks"], worker["state_blocks"]) == (44, 40, 4)
        assert re.search(r"^baton\w*kv_state_blocks\{.*\} 4", cluster.http.get("/metrics").text.replace(":", "_"), re.M)
        with pytest.raises(InvalidRequestError, match="7 state blocks and a worker has 4"):
            cluster.client.generate([5], n=4, use_beam_search=True, max_tokens=4)


def test_options_that_do_not_suit_state_are_refused(tiny, tmp_path):
    model = model_of(tmp_path, "qwen3.5")
    config = EngineConfig(device="cpu")
    with pytest.raises(StartupError, match="--state-blocks has no effect"):
        size_pool(replace(config, state_blocks=9), tiny)
    with pytest.raises(StartupError, match="--draft-model has recurrent state"):
        size_pool(config, tiny, model)
    with pytest.raises(StartupError, match="lower --max-model-len or --state-blocks"):
        size_pool(replace(config, state_blocks=10**9), model)
