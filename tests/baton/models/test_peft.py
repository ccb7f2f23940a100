"""What an adapter may have besides its factors."""

import json
from dataclasses import fields

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from baton import InvalidRequestError
from baton.engine.runner import Chunk
from baton.models import peft as reading
from baton.models.hub import describe
from baton.models.tensors.checkpoint import read_entries
from tests.baton.engine.cpu.test_model import make_runner
from tests.support.adapters import adapted_model, stored
from tests.support.models import FAMILIES, reference_logits, save_tiny_model
from tests.support.wrappers import WITH_VISION

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TOKENS = list(range(5, 19))


def assert_matches_peft(model, reference, folder):
    digest, files = stored(model, folder, folder)
    runner = make_runner(model, kv_dtype="float32", enable_lora=True)
    runner.stage_adapter(digest, files)()
    logits = runner.forward([Chunk(TOKENS, 0, [[0]] * len(runner.caches), len(TOKENS), adapter=digest)])
    np.testing.assert_allclose(runner.to_host(logits), reference_logits(reference, TOKENS), atol=1e-3)


@pytest.mark.parametrize("save", [WITH_VISION["gemma3-with-vision"], WITH_VISION["qwen3.5-with-vision"]])
def test_factors_for_a_vision_tower_are_left_out_whatever_their_rank(tmp_path, save):
    folder = save(tmp_path / "model")
    base = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, rank_pattern={".*fc1": 32})
    reference = peft.get_peft_model(base, settings).eval()
    reference.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / reading.WEIGHTS_FILE)
    assert any(".vis" in name and len(tensor) == 32 for name, tensor in tensors.items())
    model = describe(folder)
    assert_matches_peft(model, reference, tmp_path)
    for name, tensor in tensors.items():
        reading.check_header(model.architecture, 16, name, tuple(tensor.shape), "float32")


@pytest.mark.parametrize("modules_to_save", [None, ["embed_tokens", "lm_head", "input_layernorm"]], ids=str)
def test_copies_of_the_models_own_tensors_are_left_out_and_changed_ones_are_refused(tiny, tmp_path, modules_to_save):
    reference = adapted_model(tiny.name, modules_to_save=modules_to_save)
    reference.save_pretrained(tmp_path, save_embedding_layers=True)
    assert_matches_peft(tiny, reference, tmp_path)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / reading.WEIGHTS_FILE).items()}
    copies = [name for name in tensors if "lora_" not in name]
    assert len(copies) >= 2
    for name in copies:
        reading.check_header(tiny.architecture, 16, name, tuple(tensors[name].shape), "float32")
        nudged = tensors[name].clone()
        nudged.view(-1)[-1] += 1e-5  # less than bfloat16 would show
        for other in (nudged, torch.cat([tensors[name], tensors[name][:1]])):
            save_file(tensors | {name: other}, tmp_path / reading.WEIGHTS_FILE)
            with pytest.raises(InvalidRequestError, match="differs from the model's own"):
                stored(tiny, tmp_path, tmp_path)


def test_a_trainers_whole_state_is_compared_in_one_pass_although_it_stacks_the_experts(tmp_path, monkeypatch):
    model = describe(save_tiny_model(tmp_path, **FAMILIES["mixtral"]))
    reference = adapted_model(model.name, target_modules=["q_proj"])
    tensors = {name: each.numpy().copy() for name, each in reference.state_dict().items()}
    passes = []
    monkeypatch.setattr(reading, "read_entries", lambda files: passes.append(files) or read_entries(files))

    def read():
        config = {"lora_alpha": 9}
        return reading.read_changes(config, tensors.items(), model.architecture, 16, model.weight_files).factors

    assert list(read()) == [f"model.layers.{index}.self_attn.q_proj" for index in range(2)]
    assert len(passes) == 1
    tensors["base_model.model.model.layers.1.mlp.experts.gate_up_proj"][-1, -1, -1] += 1
    with pytest.raises(InvalidRequestError, match=r"gate_up_proj.* differs from the model's own"):
        read()


def test_a_tensor_that_no_adapter_could_have_is_refused_by_its_header(tiny):
    for name, shape in [("lm_head.weight", (334, 72)), ("q_proj.lora_A.weight", (17, 72)), ("v_head.x", (10**6, 9))]:
        with pytest.raises(InvalidRequestError, match="is no factor"):
            reading.check_header(tiny.architecture, 16, name, shape, "float32")


def test_keys_that_peft_ignores_are_ignored_with_a_warning(tiny, tmp_path, caplog):
    reference = adapted_model(tiny.name)
    reference.save_pretrained(tmp_path)
    config = tmp_path / reading.CONFIG_FILE
    extras = {"lorap_emb_lr": 1e-6, "trained_by": {"tool": "x"}, "fan_in_fan_out": True, "use_mora": False}
    config.write_text(json.dumps(json.loads(config.read_text()) | extras))
    assert_matches_peft(tiny, reference, tmp_path)
    assert [key for key in extras if key in caplog.text] == ["lorap_emb_lr", "trained_by"]


def test_every_option_of_the_installed_peft_has_been_judged():
    judged = {*reading._READ, *reading._HINTS, *reading._VARIANTS, *reading._ALLOWED}
    assert {each.name for each in fields(peft.LoraConfig) if not each.name.startswith("use_")} <= judged
