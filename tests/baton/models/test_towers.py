"""Checkpoints with vision towers: when the tower is loaded, and that text never depends on it."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config import ClusterConfig, EngineConfig
from baton.config.changes import with_options
from baton.config.options import OptionError
from baton.engine.arithmetic import arithmetic_of, arithmetic_of_logits
from baton.errors import InvalidRequestError, StartupError
from baton.models.architecture import KvScale, Linear, parts_of
from baton.models.hub import describe
from baton.models.images.processing import ImageProcessing
from baton.models.stages import Stage
from baton.models.tensors.inventory import names_in
from baton.models.tensors.weights import Weights, fingerprint
from baton.worker.loaders import describe_draft, describe_model
from tests.baton.engine.cpu.test_model import all_logits, make_runner
from tests.support.vision import VISION_FAMILIES, save_vision_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda family: save_vision_model(tmp_path_factory.mktemp("tower"), family))


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda family: Path(shutil.copytree(saved(family), tmp_path / family))


def edit_json(file, path, value):
    whole = section = json.loads(file.read_text())
    *sections, key = path.split(".")
    for name in sections:
        section = section[name]
    section[key] = value
    file.write_text(json.dumps(whole))


def edit_tensors(folder, edit):
    file = folder / "model.safetensors"
    save_file(edit({name: tensor.clone() for name, tensor in load_file(file).items()}), file)


def fingerprint_of(model):
    weights = Weights(model)
    weights.hash_all()
    return fingerprint(weights.digests)


def assert_serves_only_text(folder, reason, caplog):
    model = describe(str(folder))
    assert model.architecture == describe(str(folder), takes_images=False).architecture
    assert model.architecture.tower is model.image_processing is None
    assert reason in model.why_no_images
    (line,) = [each.getMessage() for each in caplog.records if each.name.startswith("baton")]
    assert line.endswith(f"takes no images, because {model.why_no_images}")


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_text_has_the_same_bits_with_and_without_the_tower_but_no_kv_is_shared(saved, family):
    config = EngineConfig(device="cpu", compute_dtype="float32", kv_blocks=128)
    whole, alone = (describe_model(saved(family), replace(config, language_model_only=only)) for only in (False, True))
    assert whole.architecture.tower and not alone.architecture.tower
    runners = [make_runner(model) for model in (whole, alone)]
    np.testing.assert_array_equal(*map(all_logits, runners))
    # A trainer describes no tower, and must agree with both.
    assert arithmetic_of_logits(whole.architecture, config) == arithmetic_of_logits(alone.architecture, config)
    first, second = (arithmetic_of(runner.weights.model, config, runner) for runner in runners)
    assert "differ in model" in first.kv_conflict(second)
    assert first.storage_key != second.storage_key


def test_both_roles_and_a_restart_must_agree_on_the_tower():
    with pytest.raises(OptionError, match="--language-model-only must be the same for both roles"):
        ClusterConfig(context_engine=EngineConfig(language_model_only=True))
    with pytest.raises(InvalidRequestError, match="--language-model-only cannot change in a restart"):
        with_options(ClusterConfig(), {"language_model_only": True})


def test_a_draft_model_has_no_tower(saved):
    config = EngineConfig(speculation="draft", draft_model=saved("smolvlm"))
    model = describe_model(saved("smolvlm"), config)
    assert model.architecture.tower
    assert not describe_draft(config, model).architecture.tower


def test_the_last_stage_alone_hashes_the_tower(saved):
    model = describe(saved("smolvlm"))
    first, last = stages = [Weights(model, stage=stage) for stage in Stage.all(2)]
    for weights in stages:
        weights.hash_all()
    of_tower = names_in(model.architecture.tower)
    assert of_tower <= last.digests.keys()
    assert of_tower.isdisjoint(first.digests)
    assert fingerprint(first.digests | last.digests) == fingerprint_of(model)


def test_a_second_start_with_a_tower_imports_neither_transformers_nor_torch(saved):
    script = "import sys; from baton.models.hub import describe; model = describe(sys.argv[1]); "
    script += "print(model.architecture.tower.pixel_scale.mean, {'transformers', 'torch'} & set(sys.modules))"
    describe(saved("smolvlm"))
    printed = subprocess.check_output([sys.executable, "-c", script, saved("smolvlm")], text=True)
    assert printed == "(0.48, 0.46, 0.41) set()\n"


@pytest.mark.parametrize(
    ("family", "file", "key", "value"),
    [
        ("gemma4", "config", "vision_config.use_clipped_linears", True),
        ("gemma4", "config", "vision_config.num_key_value_heads", 1),
        ("gemma4", "preprocessor_config", "pooling_kernel_size", 2),
        ("gemma3", "config", "vision_config.hidden_act", "relu"),
        ("gemma3", "config", "mm_tokens_per_image", 25),
        ("gemma3", "preprocessor_config", "size", {"height": 24, "width": 24}),
        ("qwen3-vl", "config", "text_config.rope_parameters.mrope_interleaved", False),
        ("qwen3-vl", "config", "vision_config.deepstack_visual_indexes", [1, 0]),
        ("qwen3-vl", "config", "image_token_id", 333),
        ("qwen3-vl", "preprocessor_config", "merge_size", 1),
        ("smolvlm", "preprocessor_config", "max_image_size", {"longest_edge": 16}),
    ],
    ids=str,
)
def test_a_setting_that_the_tower_lacks_is_named_and_text_is_served(copy_of, caplog, family, file, key, value):
    folder = copy_of(family)
    edit_json(folder / f"{file}.json", key, value)
    assert_serves_only_text(folder, key.rpartition(".")[2], caplog)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "no settings of an image processor"),
        ("{", "is malformed"),
        ('{"max_image_size": {"longest_edge": 32}, "image_mean": [1, 2]}', "cannot be set up"),
    ],
)
def test_text_is_served_without_usable_settings_of_a_processor(copy_of, caplog, content, reason):
    file = copy_of("smolvlm") / "preprocessor_config.json"
    file.unlink()
    if content:
        file.write_text(content)
    assert_serves_only_text(file.parent, reason, caplog)


def test_text_is_served_if_transformers_lacks_the_processor(copy_of, caplog, monkeypatch):
    folder = copy_of("smolvlm")
    missing = {"idefics3": ImageProcessing("idefics3.of_a_later_release", "Later")}
    monkeypatch.setattr("baton.models.families.smolvlm.IMAGE_PROCESSORS", missing)
    assert_serves_only_text(folder, "has no Later: upgrade transformers", caplog)


def test_text_is_served_without_the_towers_tensors_but_not_without_its_own(copy_of, caplog):
    folder = copy_of("qwen3-vl")
    edit_tensors(folder, lambda tensors: {name: each for name, each in tensors.items() if "visual" not in name})
    assert_serves_only_text(folder, "its checkpoint has no tensor model.visual.", caplog)
    edit_tensors(folder, lambda tensors: {name: each for name, each in tensors.items() if "q_norm" not in name})
    with pytest.raises(StartupError, match=r"has no tensor .*q_norm"):
        describe(str(folder))


def test_text_is_served_if_the_tower_has_a_tensor_that_nothing_reads(copy_of, caplog):
    folder = copy_of("smolvlm")
    edit_tensors(folder, lambda tensors: tensors | {"model.vision_model.head.probe": torch.ones(1, 1, 60)})
    assert describe(str(folder)).architecture.tower
    edit_tensors(folder, lambda tensors: tensors | {"model.connector.modality_projection.proj.bias": torch.ones(72)})
    assert_serves_only_text(folder, "has the tensor model.connector.modality_projection.proj.bias", caplog)
    edit_tensors(folder, lambda tensors: tensors | {"model.text_model.norm.bias": torch.ones(72)})
    with pytest.raises(StartupError, match=r"norm\.bias, which its config\.json does not explain"):
        describe(str(folder))


@pytest.mark.parametrize("order", [(False, True), (True, False)], ids=["FP8 second", "FP8 first"])
def test_an_earlier_start_with_another_kv_dtype_does_not_decide_the_kv_scales(copy_of, monkeypatch, tmp_path, order):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = copy_of("smolvlm")
    scales = {f"model.text_model.layers.0.self_attn.{each}_scale": torch.tensor(0.5) for each in "kv"}
    edit_tensors(folder, lambda tensors: tensors | scales)
    for is_fp8 in order:
        model = describe(str(folder), reads_kv_scales=is_fp8).architecture
        assert model.tower
        assert len(set(parts_of(model, KvScale))) == (2 if is_fp8 else 0)


@pytest.mark.parametrize("tower", ["vision_tower.vision_model.", "model.vision_tower.vision_model.", "vision_tower."])
def test_gemma3s_tower_loads_as_published_and_as_each_transformers_names_it(saved, copy_of, tower):
    def renamed(name):
        _, found, inside = name.rpartition("vision_tower.")
        return tower + inside.removeprefix("vision_model.") if found else name

    folder = copy_of("gemma3")
    edit_tensors(folder, lambda tensors: {renamed(name): each for name, each in tensors.items()})
    assert fingerprint_of(describe(str(folder))) == fingerprint_of(describe(saved("gemma3")))


def in_fp8(folder, part, scale_name="weight_scale"):
    """Round the MLPs of the modules that have `part` in their names. The config claims that all else is FP8 too."""

    def rounded(tensors):
        for name in [name for name in tensors if part in name and ".mlp." in name and name.endswith(".weight")]:
            scales = tensors[name].float().abs().amax(1, keepdim=True) / 448
            tensors[name.removesuffix("weight") + scale_name] = scales
            tensors[name] = (tensors[name] / scales).to(torch.float8_e4m3fn)
        return tensors

    edit_tensors(folder, rounded)
    edit_json(folder / "config.json", "quantization_config", {"quant_method": "fbgemm_fp8"})
    return str(folder)


def formats_of_tower(model):
    return {linear.encoding.title for linear in parts_of(model.architecture.tower, Linear)}


def test_the_stored_tensors_alone_tell_whether_a_tower_is_quantized(copy_of):
    folder = in_fp8(copy_of("smolvlm"), "text_model")
    assert describe(folder).architecture.has_fp8
    assert formats_of_tower(describe(folder)) == formats_of_tower(describe(folder, with_weights=False)) == {"floats"}


def test_a_quantized_tower_does_not_make_the_language_model_quantized(copy_of):
    model = describe(in_fp8(copy_of("smolvlm"), "vision_model"))
    assert len(formats_of_tower(model)) == 2
    assert not (model.architecture.is_quantized or model.architecture.has_fp8)


def test_text_is_served_if_the_tower_has_a_format_that_baton_lacks(copy_of, caplog):
    folder = in_fp8(copy_of("smolvlm"), "vision_model", scale_name="other_scales")
    assert_serves_only_text(folder, "model.vision_model.encoder.layers.0.mlp", caplog)
