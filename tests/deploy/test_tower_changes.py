"""Updates and adapters for a model with a vision tower."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from baton import InvalidRequestError
from baton.deploy.staging import Staging, WeightSet, files_in, overlaid
from baton.models.hub import describe
from baton.models.images.patches import matrix_of
from baton.models.peft import check_header, read_changes
from baton.models.tensors.weights import Weights
from tests.support.vision import save_vision_model

PROJECTION = "model.connector.modality_projection.proj.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("tower"), "smolvlm", dtype=torch.float32)


@pytest.fixture(scope="module")
def doubled(folder):
    return {name: 2 * tensor for name, tensor in load_file(f"{folder}/model.safetensors").items()}


def of_text(tensors):
    return {name: each for name, each in tensors.items() if "vision_model" not in name and name != PROJECTION}


def update(model, old, tensors, store):
    """Make an update that is not partial, as a controller does. Return the new set, and a worker's weights."""
    key = str(len(list(store.glob("*.safetensors"))))
    save_file(tensors, file := store / f"{key}.safetensors")
    Staging(store / key, model.architecture).add_checkpoint(file)
    new = overlaid(old, key, key, store, model.architecture)
    files = new.files(model.weight_files, lambda each: files_in(store / each))
    return new, Weights(replace(model, weight_files=files))


def projection_of(weights):
    return matrix_of(weights.model.architecture.tower.projector.body, weights).values


def test_an_update_may_bring_none_some_or_all_of_the_tower(folder, doubled, tmp_path):
    model = describe(folder)
    weights, loaded = update(model, WeightSet(), of_text(doubled), tmp_path)
    np.testing.assert_array_equal(2 * projection_of(loaded), doubled[PROJECTION])
    np.testing.assert_array_equal(loaded.matrix(model.architecture.head).values, doubled["lm_head.weight"])
    weights, loaded = update(model, weights, of_text(doubled) | {PROJECTION: doubled[PROJECTION]}, tmp_path)
    weights, loaded = update(model, weights, of_text(doubled), tmp_path)
    np.testing.assert_array_equal(projection_of(loaded), doubled[PROJECTION])
    assert (weights.keys, weights.has_first_files) == (("1", "2"), True)
    # A whole update needs no earlier one, so it also mends a cluster that has lost those.
    weights, _ = update(model, replace(weights, keys=("lost",)), doubled, tmp_path)
    assert (weights.keys, weights.has_first_files) == (("3",), False)


def test_an_update_still_needs_the_whole_language_model_and_may_have_no_unknown_tensor(folder, doubled, tmp_path):
    model = describe(folder)
    with pytest.raises(InvalidRequestError, match=r"lacks 1 of the model's tensors, such as lm_head\.weight"):
        update(model, WeightSet(), {name: doubled[name] for name in doubled.keys() - {"lm_head.weight"}}, tmp_path)
    with pytest.raises(InvalidRequestError, match=r"has no tensor 'model\.connector\.gate'"):
        update(model, WeightSet(), doubled | {"model.connector.gate": torch.ones(1)}, tmp_path)


def test_a_server_without_the_tower_leaves_its_tensors_out(folder, doubled, tmp_path):
    larger_than_any_of_text = {PROJECTION: torch.ones(300, 300)}
    _, loaded = update(describe(folder, takes_images=False), WeightSet(), doubled | larger_than_any_of_text, tmp_path)
    assert len(loaded.model.weight_files) == len(of_text(doubled))


def test_a_random_tower_stays_until_an_update_brings_one(folder, doubled, tmp_path):
    model = describe(folder, with_weights=False)
    weights, loaded = update(model, WeightSet(), of_text(doubled), tmp_path)
    np.testing.assert_array_equal(projection_of(loaded), projection_of(Weights(model)))
    _, loaded = update(model, weights, doubled, tmp_path)
    np.testing.assert_array_equal(projection_of(loaded), doubled[PROJECTION])


def adapted(folder, **settings):
    base = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, **settings))


def changes_of(model, adapted_model, whole_state=False):
    state = adapted_model.state_dict() if whole_state else peft.get_peft_model_state_dict(adapted_model)
    tensors = {name: each.numpy() for name, each in state.items()}
    for name, tensor in tensors.items():
        check_header(model.architecture, 16, name, tensor.shape, tensor.dtype.name)
    config = adapted_model.peft_config["default"].to_dict()
    return read_changes(config, tensors.items(), model.architecture, 16, model.weight_files)


def test_an_adapter_changes_the_tower_only_once_training_has_reached_it(folder):
    model = describe(folder)
    trained = adapted(folder, target_modules="all-linear")
    assert changes_of(model, trained).tower_tensor is None
    assert changes_of(model, trained, whole_state=True).tower_tensor is None
    projection = trained.base_model.model.model.connector.modality_projection.proj
    projection.base_layer.weight.data[0, 0] += 1
    assert changes_of(model, trained, whole_state=True).tower_tensor.endswith("proj.base_layer.weight")
    projection.lora_B["default"].weight.data[0, 0] = 1
    changes = changes_of(model, trained)
    assert changes.tower_tensor.endswith("connector.modality_projection.proj.lora_B.weight")
    without_tower = changes_of(describe(folder, takes_images=False), trained)
    assert without_tower.tower_tensor is None
    assert without_tower.factors.keys() == changes.factors.keys()


def test_an_alpha_pattern_may_name_smolvlms_text_model(folder):
    pattern = {"text_model.layers.1.self_attn.q_proj": 40}
    trained = adapted(folder, target_modules=r".*text_model.*q_proj", alpha_pattern=pattern, init_lora_weights=False)
    factors = changes_of(describe(folder), trained).factors
    for index, layer in enumerate(trained.base_model.model.model.text_model.layers):
        down, up = factors[f"model.layers.{index}.self_attn.q_proj"]
        np.testing.assert_allclose(up @ down, layer.self_attn.q_proj.get_delta_weight("default").detach(), atol=1e-5)
