"""The model on a GPU: against transformers, against itself in any batch, and what a step asks of the host."""

import random

import numpy as np
import pytest
import torch
import transformers

from baton import SamplingParams
from baton.engine.runner import Chunk
from baton.models.hub import describe
from tests.support.gpus import like_llama_8b, on_gpus, with_random_weights
from tests.support.models import FAMILIES, load_reference, reference_logits, save_tiny_model
from tests.support.quantized import FORMATS, save_quantized_model
from tests.support.runners import all_logits, check_same_bits_in_any_chunk_and_batch, relative_error, torch_runner
from tests.support.workloads import generate_together, random_prompt

TOKENS = random_prompt(random.Random(0), 1400)
_SMALL = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 64}
_EXPERTS = {"family": "qwen3_moe", "num_experts": 48, "moe_intermediate_size": 384, **_SMALL}
SHAPES = {
    "llama-8b": {},
    "qwen2.5-7b-sliding": {
        "family": "qwen2",
        "hidden_size": 3584,
        "intermediate_size": 18_944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "use_sliding_window": True,
        "max_window_layers": 0,
        "sliding_window": 600,
    },
    "qwen3-like": {"family": "qwen3", **_SMALL},
    "experts": _EXPERTS,
    "fp8-experts": _EXPERTS | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    "awq": _SMALL | {"quantization_config": {"quant_method": "awq", "group_size": 128}},
    "delta-net": {"family": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"], **_SMALL},
    "latent-and-shared-expert": {
        "family": "deepseek_v3",
        "num_key_value_heads": 32,
        "first_k_dense_replace": 1,
        "n_routed_experts": 48,
        "n_shared_experts": 1,
        "moe_intermediate_size": 384,
        **_SMALL,
    },
    "wide-norm": {"family": "olmo2", **_SMALL},
}


@pytest.mark.parametrize("family", [*FAMILIES, *FORMATS])
def test_logits_match_transformers(tmp_path, family):
    if family in FAMILIES:
        folder = twin = save_tiny_model(tmp_path, max_position_embeddings=2048, **FAMILIES[family])
    else:
        if FORMATS[family][1].get("quant_method") == "compressed-tensors":
            pytest.importorskip("compressed_tensors")
        folder, twin = save_quantized_model(tmp_path, family, max_position_embeddings=2048)
    with torch_runner(describe(folder), device="cuda", kv_dtype="float32", compute_dtype="float32") as runner:
        ours = all_logits(runner, TOKENS[:700])
    np.testing.assert_allclose(ours, reference_logits(load_reference(twin), TOKENS[:700]), atol=2e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_are_no_further_from_float32_than_in_transformers(tmp_path, dtype):
    sizes = {"hidden_size": 1024, "intermediate_size": 4608, "num_attention_heads": 8, "head_dim": 128}
    folder = save_tiny_model(tmp_path, max_position_embeddings=2048, initializer_range=0.04, **sizes)

    @torch.no_grad()
    def logits_in(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
        return model(torch.tensor([TOKENS]).cuda()).logits[0].float().cpu().numpy()

    expected = logits_in(torch.float32)
    theirs = logits_in(getattr(torch, dtype))
    with torch_runner(describe(folder), device="cuda", compute_dtype=dtype) as runner:
        assert 0 < relative_error(all_logits(runner, TOKENS), expected) < relative_error(theirs, expected)


@pytest.mark.parametrize(
    ("shape", "compute_dtype", "kv_dtype"),
    [
        ("llama-8b", "bfloat16", "float16"),
        ("llama-8b", "float16", "float16"),
        ("qwen2.5-7b-sliding", "bfloat16", "bfloat16"),
        ("qwen3-like", "bfloat16", "float16"),
        ("qwen3-like", "float32", "float32"),
        ("experts", "bfloat16", "float16"),
        ("fp8-experts", "bfloat16", "fp8"),
        ("fp8-experts", "fp8", "fp8"),
        ("awq", "float16", "float16"),
    ],
)
def test_a_row_has_the_same_bits_in_any_chunk_and_batch(shape, compute_dtype, kv_dtype):
    """The steps use every tile of the matmul, both ways of merging attention, and graphs as well as plain launches."""
    model = with_random_weights(like_llama_8b(**SHAPES[shape], num_hidden_layers=2, vocab_size=16_000))
    with torch_runner(model, device="cuda", compute_dtype=compute_dtype, kv_dtype=kv_dtype) as runner:
        chunk_sizes = [1, 1, 1, 1, 2, 7, 20, 90]
        batch_sizes = [0, 0, 0, 3, 12, 30, 60, 120, 250, 380]
        row_counts = check_same_bits_in_any_chunk_and_batch(runner, TOKENS, chunk_sizes, batch_sizes)
    assert np.histogram(row_counts, [1, 2, 17, 33, 65, 129, 257, 513, 9999])[0].all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("stored", [None, torch.uint8, torch.float8_e4m3fn], ids=str)
def test_this_gpu_needs_no_slow_tile_to_be_exact(dtype, stored):
    from baton.engine.torch.kernels.cuda.linear.tiles import Operands, agreeing_tiles

    assert len(agreeing_tiles(torch.device("cuda:0"), Operands(dtype, stored))) >= (2 if stored else 4)


def test_a_decoding_step_is_one_replay_and_one_copy_to_the_host(tiny, monkeypatch):
    from baton.engine.torch import routines as cuda

    replays = []
    copies = []
    replay = torch.cuda.CUDAGraph.replay
    start_download = cuda.start_download

    def waiting(tensor):
        copies.append(tensor.shape)
        copied = start_download(tensor)

        def wait():
            torch.cuda.set_sync_debug_mode("default")
            result = copied()
            torch.cuda.set_sync_debug_mode("error")
            return result

        return wait

    options = [
        {"temperature": 0, "repetition_penalty": 1.3},
        {"top_p": 0.9, "logit_bias": {9: 2}, "bad_token_ids": [4]},
        {"top_k": 5, "guided_decoding": {"regex": "[a-z]{200}"}},
    ]
    requests = [([5, 6, 7], SamplingParams(n=4, max_tokens=40, min_tokens=40, **each)) for each in options]
    with on_gpus(tiny, context=0) as cluster, cluster.counting() as grew:
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(graph) or replay(graph))
        monkeypatch.setattr(cuda, "start_download", waiting)
        torch.cuda.set_sync_debug_mode("error")  # any other wait for the GPU now raises
        try:
            replies = generate_together(cluster.client, requests)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert [reply.usage.completion_tokens for reply in replies] == [160] * 3
    assert len(replays) == len(copies) == grew["steps"] < 160
    assert grew["steps_overlapped"] > 30


def test_padding_writes_to_no_block(tiny):
    with torch_runner(tiny, device="cuda") as runner:
        runner.rank.pools[0].fill_(7)
        runner.forward([Chunk([3] * 17, 0, [[5, 9]], 1)])
        assert (runner.rank.pools[0] != 7).flatten(1).any(1).nonzero().flatten().tolist() == [5, 9]
