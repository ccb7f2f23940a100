"""Logits and KV have the same bits at any degree and in stages, on the plain kernels and on the Triton kernels."""

import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from baton.engine.runner import Chunk
from baton.engine.torch import exchange
from baton.engine.torch.group import RankGroup
from baton.models.architecture import Tap
from baton.models.hub import describe
from baton.models.tensors.sharding import Shard
from baton.models.tensors.slices import is_exact
from tests.baton.engine.test_changes import ADAPTERS
from tests.baton.engine.test_families import QUANTIZED
from tests.support.adapters import adapted_model, stored
from tests.support.models import FAMILIES, load_reference, reference_logits, save_tiny_model
from tests.support.quantized import save_quantized_model
from tests.support.runners import all_logits, in_stages, relative_error
from tests.support.torch_ranks import INTERPRETED_KERNELS, PLAIN_KERNELS, ranks_in_threads
from tests.support.workloads import random_prompt

TOKENS = random_prompt(random.Random(0), 5)
KERNELS = {"plain": PLAIN_KERNELS, "triton": INTERPRETED_KERNELS}
# A layout is a degree and a number of stages.
USUAL = [(2, 2), (4, 1)]
# Some models with more layouts, and with the heads that those need.
SPECIAL = {
    "quick": ("awq", 4, {"num_hidden_layers": 1}, [(2, 1)]),
    "eight": ("llama-biases", 8, {"head_dim": 32, "intermediate_size": 288}, [(2, 1), (8, 1)]),
    "eight-olmo2": ("olmo2", 8, {"num_key_value_heads": 4}, [(8, 1)]),
    "eight-with-five-experts": ("gpt-oss", 8, {}, [(8, 1)]),
    "six": ("deepseek-v3", 6, {}, [(3, 1), (6, 1)]),
    "twelve-slices": (
        "glm-4.5",
        12,
        {"num_key_value_heads": 1, "head_dim": 32, "partial_rotary_factor": 0.5},
        [(2, 1), (3, 1), (4, 1), (6, 1)],
    ),
}
IN_CI = {
    *(("plain", name) for name in ("olmo2", "awq", "qwen3.5-moe", "nemotron-h", "eight-with-five-experts", "six")),
    ("triton", "quick"),
}


def save_model(folder, name, num_heads, changes):
    """Return the folders of a model and of its float32 twin."""
    form, settings = QUANTIZED.get(name) or (None, FAMILIES[name])
    settings = settings | {"num_attention_heads": num_heads}
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = num_heads
    if "linear_num_key_heads" in settings:
        settings |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    if "mamba_num_heads" in settings:  # each of its two norms spans two of four ranks
        settings |= {"mamba_num_heads": 8, "n_groups": 2}
    if "mamba_n_heads" in settings:
        settings["mamba_n_heads"] = 4
    if "o_groups" in settings:  # the short prompt must complete a group of every compressor
        settings |= {"o_groups": 4, "compress_rates": dict.fromkeys(settings["compress_rates"], 4)}
    if name == "phi4-longrope":  # transformers takes the size of its heads from this
        settings["hidden_size"] = 12 * num_heads
    if form:
        return save_quantized_model(folder, form, **settings | changes)
    return (save_tiny_model(folder, **settings | changes),) * 2


def with_some_taps(model):
    """A drafting head would read these: one in the first stage, and one after the last branch."""
    architecture = model.architecture
    if architecture.merge:  # no head reads several streams
        return model
    taps = tuple(Tap(branch, architecture.hidden_size) for branch in (1, len(architecture.branches)))
    return replace(model, architecture=replace(architecture, taps=taps))


def whole_pools(runner):
    """Return each cache's bytes as [blocks, heads, layers, ...], from all ranks of all stages."""
    by_cache = [[] for _ in runner.caches]
    for stage, indices in zip(runner.stages, runner.cache_indices, strict=True):
        for own, index in enumerate(indices):
            ranks = stage.spec.host_pools(own).view(torch.uint8)
            num_heads = runner.caches[index].layers[0].kept.num_heads
            whole = torch.cat(list(ranks[:: max(len(ranks) // num_heads, 1)]), 1)
            for rank, pool in enumerate(ranks):
                assert pool.any() and torch.equal(pool, whole[:, Shard(rank, len(ranks)).of(num_heads)])
            by_cache[index].append(whole)
    return [torch.cat(stages, 2) for stages in by_cache]


def run(model, kernels, degree, num_stages, adapter):
    """Return the logits of a prompt and of a step that decodes, the pools after them, and the collectives' counts."""
    calls = Counter()

    def counted(name, collective):
        return lambda group, tensor: calls.update([(name, group.rank)]) or collective(group, tensor)

    settings = {"tensor_parallel_size": degree, "kv_blocks": 4, "max_model_len": 32, "kv_dtype": "float32"}
    settings["enable_return_routed_experts"] = bool(model.architecture.routes)
    with ExitStack() as stack:
        for name in ("gather", "scatter"):
            stack.enter_context(patch.object(RankGroup, name, counted(name, getattr(RankGroup, name))))
        stack.enter_context(ranks_in_threads())
        runner = stack.enter_context(in_stages(model, num_stages, kernels, enable_lora=bool(adapter), **settings))
        for stage in runner.stages if adapter else ():
            stage.stage_adapter(*adapter)()
        first, second = ([blocks] * len(runner.caches) for blocks in ([0], [2]))
        digest = adapter[0] if adapter else ""
        with patch.object(exchange, "GATHERED_BYTES", 0):  # as in a large step
            prompts = [Chunk(TOKENS, 0, first, len(TOKENS)), Chunk(TOKENS[:2], 0, second, 2, adapter=digest)]
            logits = runner.to_host(runner.forward(prompts))
        decoding = [Chunk([5], len(TOKENS), first, 1), Chunk([6], 2, second, 1, adapter=digest)]
        return np.concatenate([logits, runner.to_host(runner.forward(decoding))]), whole_pools(runner), calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernels", "case"),
    [
        pytest.param(kernels, case, marks=[] if (kernels, case) in IN_CI else pytest.mark.acceptance)
        for kernels in KERNELS
        for case in [*SPECIAL, *FAMILIES, *QUANTIZED]
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a row of padding computes on whatever is there
def test_every_layout_gives_the_logits_and_kv_of_one_rank(tmp_path, monkeypatch, kernels, case):
    if kernels == "triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("tests/gpu runs these kernels on the GPU")
        monkeypatch.setattr(
            "baton.engine.torch.kernels.cuda.mixers.attention.MAX_SPREAD_ROWS", 2
        )  # the prompt is a large step
    name, num_heads, changes, layouts = SPECIAL.get(case) or (case, 8, {}, USUAL)
    folder, twin = save_model(tmp_path / "model", name, num_heads, changes)
    model = with_some_taps(describe(folder))
    adapter = None
    if name in {*ADAPTERS, "llama-biases", "olmo2"}:
        adapted_model(twin, **ADAPTERS.get(name, {})).save_pretrained(tmp_path / "adapter")
        adapter = stored(model, tmp_path / "adapter", tmp_path)
    expected, expected_pools, _ = run(model, KERNELS[kernels], 1, 1, adapter)
    reference = reference_logits(load_reference(twin), 8 * TOKENS)  # long enough for the long factors of Phi-4
    np.testing.assert_allclose(expected[: len(TOKENS)], reference[: len(TOKENS)], atol=2e-3)
    assert (np.abs(expected[:2] - expected[len(TOKENS) :][:2]).max() > 0.01) == bool(adapter)
    for degree, num_stages in layouts:
        assert is_exact(model.architecture, degree)
        logits, pools, calls = run(model, KERNELS[kernels], degree, num_stages, adapter)
        assert logits.tobytes() == expected.tobytes(), f"{degree} ranks in {num_stages} stages"
        assert all(torch.equal(*pair) for pair in zip(pools, expected_pools, strict=True))
        for rank in range(degree):
            assert calls["gather", rank] > 2 * len(model.architecture.branches)
            assert calls["scatter", rank] >= len(model.architecture.branches)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["fp8-channels", pytest.param("mixed", marks=pytest.mark.acceptance)])
def test_inputs_in_fp8_stay_near_and_have_the_same_bits_at_any_degree(tmp_path, form):
    """The slices of the MLP have 32 features, so its inputs have groups of 32. Those of the heads have 64."""
    sizes = {"num_attention_heads": 8, "head_dim": 64, "intermediate_size": 256}
    folder, twin = save_quantized_model(tmp_path, form, **sizes)

    def logits(degree, compute_dtype="fp8"):
        settings = {"tensor_parallel_size": degree, "compute_dtype": compute_dtype, "kv_blocks": 4, "max_model_len": 32}
        with ranks_in_threads(), in_stages(describe(folder), 1, **settings) as runner:
            return all_logits(runner, TOKENS)

    expected = reference_logits(load_reference(twin), TOKENS)
    assert 10 * relative_error(logits(1, "float32"), expected) < relative_error(logits(1), expected) < 0.4
    assert logits(1).tobytes() == logits(4).tobytes()


def test_the_stages_taps_on_the_host_are_those_of_the_whole_model(tiny):
    model = with_some_taps(tiny)
    places = -1, [0, 0], [4, 1]
    with in_stages(model, 1) as whole, in_stages(model, 2) as stages:
        for runner in (whole, stages):
            all_logits(runner, TOKENS)
        expected = whole.stages[0].read_taps(*places)
        joined = np.hstack([stage.taps_on_host(*places) for stage in stages.stages])
        assert expected.all() and torch.equal(stages.stages[-1].to_device(joined), expected)


@pytest.mark.slow
def test_a_degree_that_cannot_share_out_the_slices_agrees_to_rounding(tmp_path):
    model = describe(save_tiny_model(tmp_path, num_attention_heads=24, num_key_value_heads=24))
    assert not is_exact(model.architecture, 3)
    expected, ours = (run(model, PLAIN_KERNELS, degree, 1, None)[0] for degree in (1, 3))
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    assert ours.tobytes() != expected.tobytes()
