"""The torch-level model on its plain kernels: against transformers, against itself, and over several ranks."""

import random

import numpy as np
import pytest

from baton.engine.runner import Chunk
from baton.engine.torch import exchange
from baton.models.hub import describe
from baton.models.tensors.sharding import Shard, overlaps
from tests.support.models import FAMILIES, load_reference, reference_logits, save_tiny_model
from tests.support.runners import all_logits, check_same_bits_in_any_chunk_and_batch, in_stages, torch_runner
from tests.support.torch_ranks import ranks_in_threads, stand_in_for_graphs
from tests.support.workloads import random_prompt

TOKENS = random_prompt(random.Random(0), 150)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family):
    folder = save_tiny_model(tmp_path, **FAMILIES[family])
    with torch_runner(describe(folder), kv_dtype="float32") as runner:
        ours = all_logits(runner, TOKENS)
    np.testing.assert_allclose(ours, reference_logits(load_reference(folder), TOKENS), atol=1e-3)


@pytest.mark.slow
def test_four_processes_match_transformers_and_give_a_row_the_bits_of_one_in_any_batch(tmp_path):
    """Two ranks share each KV head, and neither the MLP nor the vocabulary divides by four.

    The whole prompt is large enough for the ranks to add up some rows each. Its chunks are not.
    """
    sizes = {"num_attention_heads": 8, "intermediate_size": 101, "hidden_size": 460, "initializer_range": 0.1}
    assert 4 * 460 * len(TOKENS) > exchange.GATHERED_BYTES > 4 * 460 * 100
    folder = save_tiny_model(tmp_path, **sizes, **FAMILIES["qwen2.5-sliding"])
    with torch_runner(describe(folder), kv_dtype="float32") as alone:
        expected = all_logits(alone, TOKENS)
    with torch_runner(describe(folder), kv_dtype="float32", tensor_parallel_size=4) as runner:
        assert len(runner.children.processes) == 3
        ours = all_logits(runner, TOKENS)
        np.testing.assert_allclose(ours, reference_logits(load_reference(folder), TOKENS), atol=1e-3)
        assert ours.tobytes() == expected.tobytes()
        row_counts = check_same_bits_in_any_chunk_and_batch(runner, TOKENS, [1, 1, 2, 5, 30], [0, 0, 1, 20], ours)
        tables = [[0]] * len(runner.caches)
        chunks = [Chunk(TOKENS[:2], 0, [[1]] * len(tables), 2), Chunk([0], 0, tables, 1, draw=2)]
        just_drawn = runner.forward(chunks, [np.array([7]), np.array([8, TOKENS[0]])])
        np.testing.assert_array_equal(runner.to_host(just_drawn), ours[[0, 1, 0]])
    assert min(row_counts) == 1 and max(row_counts) > 40


@pytest.mark.parametrize(
    ("family", "kv_dtype", "num_stages"),
    [
        ("llama3", "float16", 1),
        ("glm-4.5", "fp8", 1),
        ("gpt-oss", "float16", 2),
        ("deepseek-v3", "fp8", 1),
        pytest.param("glm-5.2", "fp8", 2, marks=pytest.mark.acceptance),
        pytest.param("deepseek-v4", "fp8", 3, marks=pytest.mark.acceptance),
        ("gemma4-moe", "fp8", 2),
        pytest.param("mimo-v2", "float16", 1, marks=pytest.mark.acceptance),
        pytest.param("minimax-m2", "fp8", 1, marks=pytest.mark.acceptance),
        ("qwen3.5", "float16", 3),
        ("nemotron-h", "fp8", 2),
    ],
)
def test_steps_that_are_padded_for_a_graph_give_the_same_bits(tmp_path, monkeypatch, family, kv_dtype, num_stages):
    replays = stand_in_for_graphs(monkeypatch)
    with in_stages(describe(save_tiny_model(tmp_path, **FAMILIES[family])), num_stages, kv_dtype=kv_dtype) as runner:
        expected = all_logits(runner, TOKENS)
        row_counts = check_same_bits_in_any_chunk_and_batch(runner, TOKENS, [1, 1, 2, 5, 30], [0, 0, 1, 9], expected)
        row_counts += check_same_bits_in_any_chunk_and_batch(runner, TOKENS[:2], [1], [0], expected)  # rows alone
    padded = [min(size for size in (1, 4, 32) if size >= count) for count in row_counts if count <= 32]
    assert replays == np.repeat(padded, num_stages).tolist()
    assert set(replays) == {1, 4, 32}


@pytest.mark.parametrize(("family", "degree"), [("granite-moe", 1), ("qwen3.5", 1), ("gemma3", 2), ("gemma4-moe", 1)])
def test_stages_give_the_bits_of_the_whole_and_each_reads_only_its_own_tensors(tmp_path, family, degree):
    model = describe(save_tiny_model(tmp_path, **FAMILIES[family]))
    with torch_runner(model) as whole:
        expected, digests = all_logits(whole, TOKENS[:20]), whole.digests
    with ranks_in_threads(), in_stages(model, 2, tensor_parallel_size=degree) as runner:
        assert all_logits(runner, TOKENS[:20]).tobytes() == expected.tobytes()
        first, last = (stage.digests for stage in runner.stages)
    assert first | last == digests
    assert first.keys() & last.keys() == {"model.embed_tokens.weight"}  # which is the head too


@pytest.mark.parametrize("num_heads", [1, 2, 8, 12])
def test_every_rank_finds_each_of_its_kv_heads_once_at_any_other_degree(num_heads):
    degrees = [degree for degree in range(1, 25) if num_heads % degree == 0 or degree % num_heads == 0]
    heads = list(range(num_heads))
    for theirs in degrees:
        sources = [heads[Shard(rank, theirs).of(num_heads)] for rank in range(theirs)]
        for shard in (Shard(rank, ours) for ours in degrees for rank in range(ours)):
            found = []
            for rank, there, here, count in overlaps(num_heads, shard, theirs):
                assert here == len(found)
                found += sources[rank][there : there + count]
            share = max(num_heads // shard.degree, 1)
            first = shard.rank * num_heads // shard.degree
            assert found == heads[first : first + share]
