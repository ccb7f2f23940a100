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
from tests.support.wrappers import WITH_VISION

TOKENS = list(range(5, 45))


def assert_matches(folder, expected):
    runner = make_runner(describe(str(folder)), kv_dtype="float32")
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
        ("minimax-m2", "shared_intermediate_size", 16),
    ],
)
def test_a_key_that_would_change_the_answers_is_refused(tmp_path, family, key, value):
    change(Path(save_tiny_model(tmp_path, **FAMILIES[family]), "config.json"), **{key: value})
    with pytest.raises(StartupError, match=key):
        describe(str(tmp_path))
