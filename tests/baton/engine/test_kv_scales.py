"""A checkpoint's scales for an FP8 cache: on every runner against transformers, and through a cluster."""

import random
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from baton import InvalidRequestError, SamplingParams, StartupError
from baton.config import EngineConfig
from baton.deploy.staging import Staging
from baton.engine import torch_loading
from baton.engine.arithmetic import arithmetic_of
from baton.models.architecture import KvScale, parts_of
from baton.worker.loaders import describe_draft, describe_model
from tests.baton.engine.cpu.test_model import make_runner
from tests.support.clusters import in_process
from tests.support.heads import Eagle3
from tests.support.models import FAMILIES, load_reference, save_tiny_model
from tests.support.runners import all_logits, relative_error, torch_runner
from tests.support.torch_ranks import PLAIN_KERNELS
from tests.support.workloads import bits, random_prompt

TOKENS = random_prompt(random.Random(0), 40)
# They are so small that many keys and values are clipped at 448 times these, so each scale shapes the logits.
BY_LAYER = {"k_scale": torch.tensor([0.005]), "v_scale": torch.tensor(0.003)}
BY_HEAD = {"k_scale": torch.tensor([[[0.003]], [[0.3]]]), "v_scale": torch.tensor([[[0.007]], [[0.002]]])}


def with_scales(source, folder, scales, kv_dtype="fp8"):
    """The second layer's scales are twice the first's."""
    shutil.copytree(source, folder)
    named = {f"model.layers.{i}.self_attn.{end}": each * (i + 1) for i in range(2) for end, each in scales.items()}
    save_file(load_file(Path(source, "model.safetensors")) | named, folder / "model.safetensors")
    return describe_model(str(folder), EngineConfig(kv_dtype=kv_dtype))


def through_fp8(floats, scale):
    return (floats / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


@torch.no_grad()
def logits_with_fp8_cache(folder, scales):
    """DeepSeek's cache in transformers gets the latent and the rotated key, in place of keys and values."""
    model = load_reference(folder)
    value_scale = scales["k_scale" if model.config.model_type == "deepseek_v3" else "v_scale"]

    class Fp8Cache(transformers.DynamicCache):
        def update(self, keys, values, layer, *others, **named):
            keys = through_fp8(keys, scales["k_scale"] * (layer + 1))
            return super().update(keys, through_fp8(values, value_scale * (layer + 1)), layer, *others, **named)

    return model(torch.tensor([TOKENS]), past_key_values=Fp8Cache()).logits[0].numpy()


def runner_on(path, model, kv_dtype="fp8"):
    if path == "compiled":
        return closing(make_runner(model, kv_dtype=kv_dtype))
    kernels = torch_loading.CUDA_KERNELS if path == "triton" else PLAIN_KERNELS
    device = {"device": "cuda", "compute_dtype": "float32"} if path == "triton" and torch.cuda.is_available() else {}
    degree = 2 if path == "two ranks" else 1
    return torch_runner(model, kernels, kv_dtype=kv_dtype, tensor_parallel_size=degree, max_model_len=64, **device)


@pytest.mark.parametrize(
    ("path", "family", "scales"),
    [
        *((path, "llama3", scales) for path in ("compiled", "plain") for scales in (BY_LAYER, BY_HEAD)),
        *((path, "deepseek-v3", BY_LAYER) for path in ("compiled", "plain")),
        *((path, "mimo-v2", BY_LAYER) for path in ("compiled", "plain")),  # its values are scaled before they are kept
        pytest.param("triton", "llama3", BY_HEAD, marks=pytest.mark.acceptance),
        pytest.param("triton", "deepseek-v3", BY_LAYER, marks=pytest.mark.acceptance),
        pytest.param("two ranks", "llama3", BY_HEAD, marks=pytest.mark.acceptance),
    ],
)
def test_an_fp8_cache_holds_keys_and_values_divided_by_the_checkpoints_scales(tmp_path, path, family, scales):
    folder = save_tiny_model(tmp_path / "plain", **FAMILIES[family])
    expected = logits_with_fp8_cache(folder, scales)
    unscaled = logits_with_fp8_cache(folder, dict.fromkeys(scales, 1.0))
    assert relative_error(unscaled, expected) > 0.15
    with runner_on(path, with_scales(folder, tmp_path / "scaled", scales)) as runner:
        # The torch-level model rounds its queries to float16, so a few of the next layer's values round the other way.
        assert relative_error(all_logits(runner, TOKENS), expected) < (0.003 if path == "compiled" else 0.03)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"k_proj.k_scale": 0.01, "v_proj.v_scale": 0.02}, {"k_scale": 0.01, "v_scale": 0.02}),
        ({"k_proj.output_scale": 0.01, "v_proj.output_scale": 0.02}, {"k_scale": 0.01, "v_scale": 0.02}),
        ({"kv_scale": 0.01}, {"k_scale": 0.01, "v_scale": 0.01}),
    ],
    ids=str,
)
def test_other_writers_names_mean_the_same(tiny_folder, tmp_path, given, meant):
    def logits_of(name, scales):
        model = with_scales(tiny_folder, tmp_path / name, {end: torch.tensor(each) for end, each in scales.items()})
        return all_logits(make_runner(model, kv_dtype="fp8"), TOKENS)

    np.testing.assert_array_equal(logits_of("given", given), logits_of("meant", meant))


@pytest.mark.parametrize("path", ["compiled", "plain"])
@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan])
def test_only_an_fp8_cache_uses_the_scales_or_refuses_bad_ones(tiny, tmp_path, path, scale):
    scales = BY_LAYER | {"v_scale": torch.tensor(scale)}
    model = with_scales(tiny.name, tmp_path / "for fp8", scales)
    unscaled = with_scales(tiny.name, tmp_path / "for float16", scales | {"k_zero_point": torch.ones(1)}, "float16")
    with runner_on(path, unscaled, "float16") as ours, runner_on(path, tiny, "float16") as without:
        assert ours.fingerprint == without.fingerprint
        np.testing.assert_array_equal(all_logits(ours, TOKENS[:9]), all_logits(without, TOKENS[:9]))
    with pytest.raises(StartupError, match=r"layers\.0\.self_attn\.v_scale .* no positive number"):
        runner_on(path, model).__enter__()


@pytest.mark.parametrize("path", ["compiled", "plain"])
def test_an_update_of_the_scales_alone_changes_the_answer_and_the_blocks_names(tiny, tmp_path, path):
    old = with_scales(tiny.name, tmp_path / "old", BY_LAYER)
    new = with_scales(tiny.name, tmp_path / "new", BY_LAYER | {"v_scale": torch.tensor(0.1)})
    changes = {name: each for name, each in load_file(new.weight_files[0]).items() if name.endswith("v_scale")}
    save_file(changes, tmp_path / "update.safetensors")
    updated = replace(old, weight_files=(*old.weight_files, str(tmp_path / "update.safetensors")))

    def facts_of(runner):
        name = arithmetic_of(old, EngineConfig(device="cpu", kv_dtype="fp8", kv_blocks=8), runner)
        return name, runner.fingerprint, all_logits(runner, TOKENS[:9]).tobytes()

    with runner_on(path, old) as runner, runner_on(path, new) as fresh:
        assert all(before != after for before, after in zip(facts_of(runner), facts_of(fresh), strict=True))
        runner.stage_weights(updated)()
        assert facts_of(runner) == facts_of(fresh)


def test_a_handoff_keeps_the_bits_of_a_scaled_cache(tiny, tmp_path):
    model = with_scales(tiny.name, tmp_path / "scaled", BY_HEAD)
    params = SamplingParams(max_tokens=20, ignore_eos=True, seed=0, logprobs=2)
    with in_process(model, context=0, kv_dtype="fp8") as alone, in_process(model, kv_dtype="fp8") as split:
        assert bits(split.client.generate(TOKENS, params)) == bits(alone.client.generate(TOKENS, params))
        assert split.total("kv_bytes_received") > 0


def test_an_update_whose_scales_are_bad_missing_or_new_is_refused(tiny, tmp_path):
    scaled = with_scales(tiny.name, tmp_path / "scaled", BY_LAYER)
    zero = with_scales(tiny.name, tmp_path / "zero", BY_LAYER | {"k_scale": torch.zeros(1)})
    cases = [(scaled, zero, "no positive number"), (scaled, tiny, "lacks 4 .*k_scale"), (tiny, scaled, "no tensor")]
    for index, (running, update, named) in enumerate(cases):
        with pytest.raises(InvalidRequestError, match=named):
            Staging(tmp_path / str(index), running.architecture).add_checkpoint(Path(update.name))
    Staging(tmp_path / "accepted", scaled.architecture).add_checkpoint(Path(scaled.name))


def test_without_an_fp8_cache_an_update_may_lack_the_scales_or_bring_new_ones(tiny, tmp_path):
    scaled = with_scales(tiny.name, tmp_path / "scaled", BY_LAYER, "float16")
    plain = describe_model(tiny.name, EngineConfig())
    for index, (running, update) in enumerate([(scaled, plain), (plain, scaled)]):
        Staging(tmp_path / str(index), running.architecture).add_checkpoint(Path(update.name))
        saved = {path.stem for path in (tmp_path / str(index)).iterdir()}
        assert saved == load_file(tiny.weight_files[0]).keys()


def test_a_head_reads_its_scales_only_for_an_fp8_cache(tmp_path):
    head = Eagle3(tmp_path)
    file = head.head_folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    attention = next(name.partition("o_proj")[0] for name in tensors if "o_proj" in name)
    save_file(tensors | {attention + end: each for end, each in BY_LAYER.items()}, file)
    for kv_dtype, num_scales in [("fp8", 2), ("float16", 0)]:
        config = EngineConfig(kv_dtype=kv_dtype, speculation="eagle3", draft_model=str(head.head_folder))
        draft = describe_draft(config, describe_model(head.model.name, config))
        assert len(list(parts_of(draft.architecture, KvScale))) == num_scales
