"""DeepSeek V4's caches at the published strides, whose blocks span 16 and 128 tokens."""

import random

import pytest

from baton import StartupError
from baton.config import EngineConfig
from baton.engine.core.engine import Engine
from baton.engine.footprint import rank_bytes
from baton.engine.loading import size_pool
from baton.models.hub import describe
from tests.integration.answers.test_other_caches import LONG, PROMPT, REQUESTS, SHORT, check_answers
from tests.integration.answers.test_tiers import settle
from tests.support.clusters import in_process
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.workloads import bits, random_prompt

SETTINGS = FAMILIES["deepseek-v4"] | {
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
    "sliding_window": 128,
    "head_dim": 64,  # the kernels pad neither this nor the next
    "index_head_dim": 32,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 4096,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return describe(save_tiny_model(tmp_path_factory.mktemp("model"), **SETTINGS))


@pytest.fixture(scope="module")
def alone(model):
    with in_process(model, context=0, enable_prefix_caching=False) as cluster:
        yield cluster.client


@pytest.fixture(scope="module")
def expected(alone):
    return [bits(alone.generate(*each)) for each in REQUESTS]


def test_split_batched_chunked_and_cached(model, expected):
    with in_process(model, kv_blocks=2048, max_num_tokens=37) as cluster:
        for _ in range(2):
            with cluster.counting("context") as context, cluster.counting("generation") as generation:
                check_answers(cluster, expected)
            assert generation["kv_bytes_received"] > 0 == generation["prompt_tokens_computed"]
        assert context["prompt_tokens_cached"] >= 256


def test_drafts_that_end_a_group_are_taken_back(model, expected):
    with in_process(model, speculation="suffix", max_batch_size=5, adaptive_drafts=False) as cluster:
        check_answers(cluster, expected)
        assert 0 < cluster.total("drafts_accepted") < cluster.total("drafts_proposed")


@pytest.mark.acceptance
def test_preempted(model, expected):
    """Handoffs would come at a pace that the clock sets, and then the pools may never run out."""
    with in_process(model, context=0, kv_blocks=22, max_num_tokens=40) as cluster:
        check_answers(cluster, expected)
        assert cluster.total("preemptions", "generation") > 0


@pytest.mark.acceptance
def test_stages_hand_their_caches_to_two_ranks(model, expected):
    """Each stage has other caches."""
    on_context = {"tensor_parallel_size": 1, "pipeline_parallel_size": 3}
    with in_process(model, tensor_parallel_size=2, on_context=on_context) as cluster:
        check_answers(cluster, expected)
        assert cluster.total("kv_bytes_received") > 0 == cluster.total("failed_transfers")


def test_a_handoff_has_one_entry_for_each_group(model):
    """The 2,000 tokens end with a block of 16, and inside the 16th group of 128."""
    windows = 3 * 128 * 64 * 2
    entries = (500 * (64 + 32) + 16 * 64) * 2
    unpooled = (16 * 4 * (64 + 32) + 128 * 2 * 64) * 4
    with in_process(model, kv_transport="grpc") as cluster:
        cluster.client.generate(PROMPT, **SHORT)
        assert cluster.total("kv_bytes_received") == pytest.approx(windows + entries + unpooled, rel=0.01)


@pytest.mark.parametrize("num_tokens", [500, 450], ids=["far-into-a-group", "with-a-rewritten-end"])
def test_a_tier_gives_back_all_complete_groups_of_128(model, alone, tmp_path, monkeypatch, num_tokens):
    """A new cluster has only the blocks that the first one judged likely to be needed."""
    monkeypatch.setattr(Engine, "prompt_s_per_token", 1.0)  # or a tiny model would rather compute them
    following = PROMPT[:num_tokens] + random_prompt(random.Random(1), 9)
    with in_process(model, context=0, kv_cache_dir=tmp_path) as cluster:
        cluster.client.generate(PROMPT[:500], **SHORT)
        settle(cluster)
    with in_process(model, context=0, kv_cache_dir=tmp_path) as cluster:
        reply = cluster.client.generate(following, **LONG)
        assert cluster.total("prompt_tokens_computed") == len(following) - 384
    assert bits(reply) == bits(alone.generate(following, **LONG))


def test_a_gpu_keeps_room_for_the_tables_of_a_long_context(model):
    """A graph has up to 512 rows. Five caches have blocks of 16 tokens, and two have blocks of 128."""
    short, long = (
        rank_bytes(model.architecture, EngineConfig(device="cuda", max_model_len=length), degree=1)
        for length in (128, 128 + 2**20)
    )
    assert long - short == 4 * 512 * (5 * 2**16 + 2 * 2**13)


def test_it_is_refused_as_a_draft_model(model, tiny):
    with pytest.raises(StartupError, match="--draft-model has compressed attention"):
        size_pool(EngineConfig(device="cpu"), tiny, model)
