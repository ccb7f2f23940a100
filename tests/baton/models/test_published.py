"""Checkpoints as their makers published them, where those differ from what transformers saves."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.errors import StartupError
from baton.models.hub import describe
from tests.baton.engine.cpu.test_model import all_logits, make_runner
from tests.baton.models.test_hub import change
from tests.support.models import FAMILIES, load_reference, reference_logits, save_tiny_model
from tests.support.quantized import FORMATS, SIZES, quantize
from tests.support.wrappers import WITH_VISION

TOKENS = list(range(5, 45))


def assert_matches(folder, expected, degree=1):
    runner = make_runner(describe(str(folder)), degree=degree, kv_dtype="float32")
    np.testing.assert_allclose(all_logits(runner, TOKENS), expected, atol=1e-3)


def test_qwen3_vl_takes_its_stacks_of_experts_either_way_round(tmp_path):
    expected = reference_logits(load_reference(WITH_VISION["qwen3-vl-moe"](tmp_path)), TOKENS)
    tensors = load_file(tmp_path / "model.safetensors")
    stacks = [name for name in tensors if ".experts." in name]
    assert len(stacks) == 4
    for _ in range(2):
        tensors |= {name: tensors[name].mT.contiguous() for name in stacks}
        save_file(tensors, tmp_path / "model.safetensors")
        assert_matches(tmp_path, expected)


def test_the_outer_config_says_whether_the_embeddings_are_tied(tmp_path):
    file = Path(WITH_VISION["qwen3-vl-moe"](tmp_path), "config.json")
    text = json.loads(file.read_text())["text_config"]
    del text["tie_word_embeddings"]  # transformers then takes it to be true
    change(file, text_config=text, tie_word_embeddings=False)
    assert not describe(str(tmp_path), with_weights=False).architecture.tied_embeddings


@pytest.mark.parametrize(
    ("case", "outer", "inner", "is_tied"),
    [
        ("gemma3-with-vision", False, True, True),  # it stores no output layer
        ("gemma3-with-vision", None, True, True),
        ("mistral-small-3", True, False, False),  # the outer config's default, which transformers 5 saves
    ],
)
def test_the_weights_decide_if_the_two_configs_disagree_about_tying(tmp_path, case, outer, inner, is_tied):
    expected = reference_logits(load_reference(WITH_VISION[case](tmp_path)), TOKENS)
    file = tmp_path / "config.json"
    text = json.loads(file.read_text())["text_config"] | {"tie_word_embeddings": inner}
    change(file, text_config=text, tie_word_embeddings=outer)
    assert describe(str(tmp_path)).architecture.tied_embeddings == is_tied
    assert_matches(tmp_path, expected)


@pytest.mark.parametrize("expert_size", [36, 72])
def test_qwen3_vl_is_refused_if_a_stack_of_its_experts_is_square(tmp_path, expert_size):
    file = Path(WITH_VISION["qwen3-vl-moe"](tmp_path), "config.json")
    change(file, text_config=json.loads(file.read_text())["text_config"] | {"moe_intermediate_size": expert_size})
    with pytest.raises(StartupError, match="moe_intermediate_size, with a hidden_size of 72"):
        describe(str(tmp_path), with_weights=False)


@pytest.mark.parametrize(
    "model_type", ["minimax_m2", "gemma4", "mimo_v2_flash", "glm_moe_dsa", "deepseek_ref", "nemotron_h"]
)
def test_a_family_that_an_old_transformers_misreads_asks_for_an_upgrade(tmp_path, monkeypatch, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    monkeypatch.setattr("baton.models.configs.version", lambda _: "5.5.4")
    with pytest.raises(StartupError, match=r"or later, not 5\.5\.4: upgrade transformers"):
        describe(str(tmp_path), with_weights=False)


def test_mimo_7b_is_a_qwen2_with_a_layer_that_is_left_out(tmp_path):
    expected = reference_logits(load_reference(save_tiny_model(tmp_path, family="qwen2")), TOKENS)
    tensors = load_file(tmp_path / "model.safetensors") | {"model.mtp_layers.0.input_proj.weight": torch.ones(72, 144)}
    save_file(tensors, tmp_path / "model.safetensors")
    change(tmp_path / "config.json", model_type="mimo", architectures=["MiMoForCausalLM"], attention_bias=True)
    assert_matches(tmp_path, expected)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("minimax-m2", "qk_norm_type", "per_head"),
        ("minimax-m2", "attn_type_list", [1, 0]),
        ("mimo-v2", "hybrid_layer_pattern", [1, 0]),
        ("mimo-v2", "add_full_attention_sink_bias", True),
        ("mimo-v2", "v_head_dim", 16),
        ("gemma4", "hidden_size_per_layer_input", 8),
        ("mimo-v2", "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
        ("gemma4", "rope_scaling", {"rope_type": "linear", "factor": 2.0}),
        ("gemma4", "attn_logit_softcapping", 50.0),
        ("gemma4", "num_kv_shared_layers", 1),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("minimax-m2", "shared_intermediate_size", 16),
    ],
)
def test_a_key_that_would_change_the_answers_is_refused(tmp_path, family, key, value):
    change(Path(save_tiny_model(tmp_path, **FAMILIES[family]), "config.json"), **{key: value})
    with pytest.raises(StartupError, match=key):
        describe(str(tmp_path))


def test_gemma_4s_experts_come_one_by_one_in_nvfp4(tmp_path):
    twin = Path(save_tiny_model(tmp_path / "twin", **FAMILIES["gemma4-moe"] | SIZES | {"moe_intermediate_size": 48}))
    tensors = load_file(twin / "model.safetensors")
    stacks = {}
    for name in [name for name in tensors if ".experts." in name]:
        module, _, end = name.rpartition(".")
        ends = ["gate_proj", "up_proj"] if end == "gate_up_proj" else [end]
        stacks[name] = [[f"{module}.{expert}.{each}.weight" for each in ends] for expert in range(7)]
        for names, matrix in zip(stacks[name], tensors.pop(name), strict=True):
            tensors |= {each: rows.clone() for each, rows in zip(names, matrix.chunk(len(ends)), strict=True)}
    save_file(tensors, twin / "model.safetensors")
    write, settings = FORMATS["modelopt-nvfp4"]
    widened = quantize(twin, tmp_path / "quantized", ({"experts": write}, settings))
    for name, by_expert in stacks.items():
        widened[name] = torch.stack([torch.cat([widened.pop(each) for each in names]) for names in by_expert])
    save_file(widened, twin / "model.safetensors")
    assert describe(str(tmp_path / "quantized")).architecture.is_quantized
    assert_matches(tmp_path / "quantized", reference_logits(load_reference(twin), TOKENS))


def quantize_as_xiaomi(tensors, num_shards, block):
    """Quantize each rank's fused keys and values of layer 1. Return the tensors to store, and those they stand for."""
    key, value = (f"model.layers.1.self_attn.{name}_proj.weight" for name in "kv")
    key_rows = len(tensors[key]) // num_shards
    fused = torch.cat([tensors[name].float().unflatten(0, (num_shards, -1)) for name in (key, value)], 1)
    scales = torch.max_pool2d(fused.abs(), block, ceil_mode=True) / 448
    spread = torch.kron(scales, torch.ones(1, *block))[:, : fused.shape[1], : fused.shape[2]]
    codes = (fused / spread).to(torch.float8_e4m3fn)

    def apart(rows, edge, end=""):
        parts = zip((key, value), rows.tensor_split([edge], 1), strict=True)
        return {name + end: part.flatten(0, 1).contiguous() for name, part in parts}

    stored = apart(codes, key_rows) | apart(scales, -(-key_rows // block[0]), "_scale_inv")
    return tensors | stored, tensors | apart(codes.float() * spread, key_rows)


@pytest.mark.parametrize("degree", [1, 4])
def test_mimo_v2s_values_take_the_scales_of_the_keys_in_their_block(tmp_path, degree):
    """With blocks of 64 rows, keys of 96 and values of 64 lie as the real 192 and 128 do in blocks of 128."""
    save_tiny_model(tmp_path, **FAMILIES["mimo-v2-wide"] | {"v_head_dim": 64})
    tensors = load_file(tmp_path / "model.safetensors")
    assert "model.layers.0.self_attn.attention_sink_bias" in tensors
    stored, widened = quantize_as_xiaomi(tensors, num_shards=2, block=(64, 32))
    save_file(widened, tmp_path / "model.safetensors")
    expected = reference_logits(load_reference(tmp_path), TOKENS)
    save_file(stored, tmp_path / "model.safetensors")
    change(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [64, 32]})
    assert_matches(tmp_path, expected, degree)
