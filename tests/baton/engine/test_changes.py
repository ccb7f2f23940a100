"""What changes under a running model, on every runner: adapters against peft, and updates against a fresh load."""

import json
import random
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton import InvalidRequestError, StartupError
from baton.engine import torch_loading
from baton.engine.runner import Chunk
from baton.engine.torch.share import _tensors_in
from baton.models.hub import describe
from baton.worker import resources
from tests.baton.engine.cpu.test_model import make_runner
from tests.support.adapters import ATTENTION, adapted_model, stored
from tests.support.models import FAMILIES, reference_logits, save_tiny_model
from tests.support.quantized import FORMATS, save_quantized_model, write_shuffled_gptq
from tests.support.runners import all_logits, relative_error, torch_runner
from tests.support.torch_ranks import PLAIN_KERNELS
from tests.support.workloads import random_prompt

TOKENS = random_prompt(random.Random(0), 14)
ADAPTERS = {  # by family
    "llama3": {"rank_pattern": {"k_proj": 16, "up_proj": 1}, "alpha_pattern": {r"layers\.1\..*o_proj": 30}},
    "qwen3-moe": {"target_modules": ATTENTION, "use_rslora": True},
    "phi3": {"layers_to_transform": [1], "target_modules": ["qkv_proj", "gate_up_proj"]},
    "deepseek-v3": {"target_modules": r".*(q_[ab]_proj|with_mqa|o_proj)"},
    "glm-5.2": {"target_modules": r".*(q_[ab]_proj|o_proj|wq_b|wk|weights_proj)"},
    "deepseek-v4": {"target_modules": r".*\.(q_[ab]|o_b|kv|weights|gate|up|down)_proj"},
    "nemotron-3": {"target_modules": r".*(latent_proj|shared_experts\.\w+_proj)"},
    "qwen3.5": {},
    "qwen3-next": {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj"]},
    "granite-4": {"target_modules": ["in_proj", "q_proj", "input_linear"]},
    "mimo-v2": {"target_modules": ATTENTION},
    "gemma4-moe": {"target_modules": [*ATTENTION, "gate_proj", "down_proj"]},  # a full layer's k_proj gives values too
    "awq": {},
    "gptq-shuffled": {},
    "mixed": {},
}


@contextmanager
def runner_on(path, device, model, **settings):
    settings |= {"kv_dtype": "float32"}
    if path in ("compiled", "bfloat16") and device == "cpu":
        settings["compute_dtype"] = "bfloat16" if path == "bfloat16" else "float32"
        with closing(make_runner(model, **settings)) as runner:
            yield runner
        return
    kernels = torch_loading.CUDA_KERNELS if path == "triton" else PLAIN_KERNELS
    settings |= {"device": device, "compute_dtype": "float32", "tensor_parallel_size": 1 + (path == "two ranks")}
    if device == "cuda" and torch.cuda.device_count() < settings["tensor_parallel_size"]:
        pytest.skip("needs two GPUs")
    with torch_runner(model, kernels, kv_blocks=32, max_model_len=64, **settings) as runner:
        yield runner


@pytest.mark.parametrize(
    ("path", "family"),
    [
        *((path, family) for path in ("compiled", "plain") for family in ADAPTERS),
        *(("bfloat16", family) for family in ("llama3", "deepseek-v3", "qwen3.5")),
        pytest.param("two ranks", "llama3", marks=pytest.mark.slow),
        pytest.param("two ranks", "qwen3.5", marks=pytest.mark.acceptance),
        pytest.param("triton", "phi3", marks=pytest.mark.slow),
        pytest.param("triton", "qwen3-moe", marks=pytest.mark.acceptance),
    ],
)
def test_adapters_match_peft_and_have_the_same_bits_in_a_mixed_step(tmp_path, device, path, family):
    if family in FAMILIES:
        folder = twin = save_tiny_model(tmp_path / "model", **FAMILIES[family])
    else:
        folder, twin = save_quantized_model(tmp_path / "model", family)
    model = describe(folder)
    with runner_on(path, device, model, enable_lora=True, max_loras=1) as runner:

        def logits_of(*adapters):
            tables = [[[place]] * len(runner.caches) for place in range(len(adapters))]
            chunks = [Chunk(TOKENS, 0, own, 9, adapter=each) for each, own in zip(adapters, tables, strict=True)]
            return runner.to_host(runner.forward(chunks)).reshape(len(adapters), 9, -1)

        alone = {"": logits_of("")[0]}
        for seed, rank in enumerate([5, 11, 2]):
            if seed == 2:  # it takes the slot of one that had a higher rank
                runner.drop_adapter(alone.popitem()[0])
            reference = adapted_model(twin, seed, r=rank, **ADAPTERS[family])
            reference.save_pretrained(tmp_path / str(seed))
            digest, files = stored(model, tmp_path / str(seed), tmp_path)
            runner.stage_adapter(digest, files)()
            (alone[digest],) = logits_of(digest)
            expected = reference_logits(reference, TOKENS)[-9:]
            if path == "bfloat16":
                assert relative_error(alone[digest], expected) < 0.05 * relative_error(alone[""], expected)
            else:
                np.testing.assert_allclose(alone[digest], expected, atol=1e-3)
            assert np.abs(alone[digest] - alone[""]).max() > 0.1
        base, first, second = alone
        mixed = second, base, first, second
        tolerance = 1e-4 * ((path, device) == ("triton", "cpu"))  # NumPy rounds a row by its place in the tile
        np.testing.assert_allclose(logits_of(*mixed), [alone[each] for each in mixed], rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("settings", "edits", "message"),
    [
        ({"use_dora": True}, {}, "has use_dora True"),
        ({}, {"alora_invocation_tokens": [5]}, "has alora_invocation_tokens"),
        ({}, {"layer_replication": [[0, 2], [1, 2]]}, "has layer_replication"),
        ({"target_modules": ["lm_head"]}, {}, r"has tensor .*lm_head"),
        ({"r": 17}, {}, "has rank 17, and --max-lora-rank is 16"),
        ({}, {"init_lora_weights": "pissa"}, "has init_lora_weights 'pissa'"),
        ({}, {"peft_type": "IA3"}, "has peft_type 'IA3'"),
        ({}, {"use_tomorrows_variant": True}, "has use_tomorrows_variant"),
        ({}, {"use_rslora": "false"}, "has use_rslora 'false'"),
        ({}, {"lora_alpha": None}, "lora_alpha must be a number"),
        ({}, {"alpha_pattern": {"(": 1}}, "alpha_pattern is malformed"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_is_not_implemented_of_lora_is_refused_by_name(tiny, tmp_path, settings, edits, message):
    adapted_model(tiny.name, **settings).save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edits))
    with pytest.raises(InvalidRequestError, match=message):
        stored(tiny, tmp_path, tmp_path)


def test_an_adapter_of_another_model_is_refused(tiny, tmp_path):
    adapted_model(save_tiny_model(tmp_path / "other", intermediate_size=64)).save_pretrained(tmp_path)
    with pytest.raises(
        InvalidRequestError, match=r"down_proj is \(72, 5\) by \(5, 64\), but the model's is \(72, 100\)"
    ):
        stored(tiny, tmp_path, tmp_path)


@pytest.mark.parametrize(
    ("path", "family"),
    [
        ("compiled", "qwen3.5-moe"),
        ("compiled", "qwen2.5"),
        ("bfloat16", "qwen3.5-moe"),
        ("compiled", "deepseek-v4"),
        ("plain", "deepseek-v3"),
        ("plain", "glm-5.2"),
        ("plain", "deepseek-v4"),
        ("plain", "qwen3.5"),
        ("compiled", "granite-4-dense"),
        ("plain", "granite-4"),
        ("compiled", "gemma4-moe"),
        ("plain", "gemma4-moe"),
        pytest.param("two ranks", "qwen2.5", marks=pytest.mark.slow),
    ],
)
def test_an_update_in_place_equals_a_fresh_load(tmp_path, device, path, family):
    old, new = (describe(save_tiny_model(tmp_path / str(seed), seed, **FAMILIES[family])) for seed in (0, 1))
    tensors = load_file(new.weight_files[0])
    modules = "layers.1.mlp", "layers.1.hc_ffn", "embed_tokens"
    some = {name: each.float() for name, each in tensors.items() if any(module in name for module in modules)}
    save_file(some, tmp_path / "some.safetensors")
    mixed = replace(old, weight_files=(*old.weight_files, str(tmp_path / "some.safetensors")))
    save_file(load_file(old.weight_files[0]) | some, tmp_path / "mixed.safetensors")
    fresh = {}
    for model, files in [(mixed, (str(tmp_path / "mixed.safetensors"),)), (new, new.weight_files)]:
        with runner_on(path, device, replace(old, weight_files=files)) as runner:
            fresh[model] = runner.fingerprint, all_logits(runner, TOKENS).tobytes()
    with runner_on(path, device, old) as runner:
        fresh[old] = current = runner.fingerprint, all_logits(runner, TOKENS).tobytes()
        assert len(set(fresh.values())) == 3
        held = list(_tensors_in(runner.rank.decoder)) if hasattr(runner, "rank") else []
        addresses = [each.data_ptr() for each in held]
        for model in (mixed, new, old):
            commit = runner.stage_weights(model)
            assert (runner.fingerprint, all_logits(runner, TOKENS).tobytes()) == current
            commit()
            current = runner.fingerprint, all_logits(runner, TOKENS).tobytes()
            assert current == fresh[model]
        assert not held or [each.data_ptr() for each in _tensors_in(runner.rank.decoder)] == addresses


@pytest.mark.parametrize("path", ["compiled", "plain"])
@pytest.mark.parametrize("form", ["mixed", "gptq-shuffled"])
def test_an_update_in_place_brings_a_quantized_models_scales_and_order_of_groups(tmp_path, device, path, form):
    old = describe(save_quantized_model(tmp_path / "old", form)[0])
    in_another_order = partial(write_shuffled_gptq, seed=1), FORMATS["gptq-shuffled"][1]
    new = describe(save_quantized_model(tmp_path / "new", form if form == "mixed" else in_another_order, seed=1)[0])
    with runner_on(path, device, new) as runner:
        expected = all_logits(runner, TOKENS).tobytes()
    with runner_on(path, device, old) as runner:
        assert all_logits(runner, TOKENS).tobytes() != expected
        commit = runner.stage_weights(new)
        commit()
        assert all_logits(runner, TOKENS).tobytes() == expected


def test_a_partial_update_over_files_that_have_changed_is_refused(tmp_path):
    model = describe(save_tiny_model(tmp_path))
    with runner_on("compiled", "cpu", model) as runner:
        save_tiny_model(tmp_path, seed=1)
        save_file({"model.norm.weight": torch.ones(72)}, tmp_path / "some")
        with pytest.raises(StartupError, match="have changed, so an update needs every tensor"):
            runner.stage_weights(replace(model, weight_files=(*model.weight_files, str(tmp_path / "some"))))


def test_an_update_without_room_for_two_versions_is_left_to_a_new_runner(tmp_path, monkeypatch):
    old, new = (describe(save_tiny_model(tmp_path / str(seed), seed=seed)) for seed in range(2))
    with runner_on("compiled", "cpu", old) as runner:
        memory = resources.memory()._replace(available=1000)
        monkeypatch.setattr(resources, "memory", lambda: memory)
        assert runner.stage_weights(new) is None
