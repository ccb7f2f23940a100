"""Checkpoints that take images, with their adapters and updates, against transformers and PEFT."""

import math

import peft
import pytest
import torch
import transformers

from baton import Admin, InvalidRequestError, SamplingParams
from baton.models.hub import describe
from tests.support.adapters import load_in_process
from tests.support.clusters import in_process, served
from tests.support.vision import VISION_FAMILIES, VisionReference, draw_picture, save_vision_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CHAT = [{"role": "user", "content": [{"type": "image", "image": draw_picture(1)}, {"type": "text", "text": "What?"}]}]
GREEDY = SamplingParams(max_tokens=8, temperature=0)
PRECISE = {"compute_dtype": "float32", "kv_dtype": "float32"}


def answer(cluster, chat=CHAT, model=None):
    return cluster.client.chat(chat, GREEDY, model=model).outputs[0].token_ids


def expected_of(reference):
    return reference.greedy(reference.inputs(CHAT), GREEDY.max_tokens)


def adapt(reference, folder, modules):
    """Change the reference's model in place, and save the adapter."""
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=16, target_modules=modules, init_lora_weights=False)
    adapted = peft.get_peft_model(reference.model, settings)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.acceptance
def test_smolvlm2_with_27_patches_a_side_and_pixels_left_over_answers_as_transformers_does(tmp_path, monkeypatch):
    """That is the grid of the model of 2.2B. Transformers finds a patch's position by comparing rounded fractions."""
    usual = VISION_FAMILIES["smolvlm"]
    config = usual.config | {"scale_factor": 3, "vision_config": usual.config["vision_config"] | {"image_size": 110}}
    sizes = {"size": {"longest_edge": 110}, "max_image_size": {"longest_edge": 110}}
    for model_type in ("idefics3", "smolvlm"):
        family = usual._replace(model_type=model_type, config=config, image_processor=usual.image_processor | sizes)
        monkeypatch.setitem(VISION_FAMILIES, "wide", family)
        folder = save_vision_model(tmp_path / model_type, "wide")
    reference = VisionReference(tmp_path / "idefics3")  # for its processor, which needs no part for video
    reference.model = transformers.SmolVLMForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    with in_process(describe(folder), **PRECISE) as cluster:
        assert answer(cluster) == expected_of(reference)


@pytest.mark.acceptance
def test_random_weights_see_an_image(tmp_path):
    model = describe(save_vision_model(tmp_path, "smolvlm"), with_weights=False)
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=0)
    with in_process(model, load_format="dummy", **PRECISE) as cluster:
        chats = ([{"role": "user", "content": [draw_picture(seed)]}] for seed in (1, 2))
        first, second = (cluster.client.chat(chat, params).outputs[0].logprobs for chat in chats)
    assert first != second
    assert all(map(math.isfinite, [*first, *second]))


@pytest.mark.parametrize("family", ["smolvlm", pytest.param("qwen3-vl", marks=pytest.mark.acceptance)])
def test_an_adapter_of_the_language_model_answers_about_an_image_as_peft_does(tmp_path, family):
    model = describe(save_vision_model(tmp_path / "model", family))
    reference = VisionReference(model.name)
    plain = expected_of(reference)
    adapt(reference, tmp_path / "tuned", r".*(text|language)_model.*_proj")
    with in_process(model, enable_lora=True, **PRECISE) as cluster:
        load_in_process(cluster, model, tmp_path / "tuned")
        assert answer(cluster) == plain
        assert answer(cluster, model="tuned") == expected_of(reference) != plain


@pytest.mark.acceptance
def test_a_cluster_follows_updates_with_and_without_the_tower_and_names_an_adapter_that_changes_it(tmp_path):
    folder = save_vision_model(tmp_path / "model", "smolvlm")
    reference = VisionReference(folder)
    other = VisionReference(save_vision_model(tmp_path / "other", "smolvlm", seed=1)).model.state_dict()
    of_text = {name: each for name, each in other.items() if "text_model" in name or "lm_head" in name}
    options = "--compute-dtype", "float32", "--kv-dtype", "float32", "--kv-blocks", 128, "--threads", 1, "--enable-lora"
    with served(folder, *options) as cluster, Admin(cluster.grpc_address) as admin:
        answers = {tuple(answer(cluster))}
        for tensors in (of_text, other, of_text):
            admin.update_weights(tensors)
            reference.model.load_state_dict(tensors, strict=False)
            assert answer(cluster) == expected_of(reference)
            answers.add(tuple(answer(cluster)))
        assert len(answers) == 3

        adapt(reference, tmp_path / "everywhere", "all-linear")
        admin.load_lora_adapter("everywhere", tmp_path / "everywhere")
        assert answer(cluster, [{"role": "user", "content": "What?"}], "everywhere")
        with pytest.raises(InvalidRequestError, match=r"'everywhere' changes it in .*lora_B"):
            answer(cluster, model="everywhere")
