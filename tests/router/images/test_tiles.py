"""A request's ids and tiles are those of transformers' own processors."""

import json
from dataclasses import replace

import numpy as np
import pytest
import transformers

from baton import InvalidRequestError
from baton.config import IntakeConfig
from baton.errors import StartupError
from baton.models.hub import describe
from baton.models.images.patches import patch_places, patch_rows
from baton.models.images.processing import ImageProcessing
from baton.models.source import Source
from baton.router.images.setup import ImageSetup
from baton.router.intake.intake import IntakeSetup
from tests.support.image_chats import chat_of, intake_for, request_of, said, tiles_of
from tests.support.vision import REAL_VISION_MODEL, VISION_FAMILIES, VisionReference, draw_picture

SIZES = [(96, 64), (37, 111), (1, 1), (64, 64), (500, 3), (33, 31), (20, 700), (640, 480)]
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
acceptance = pytest.mark.acceptance


def their_inputs(reference, pictures, **settings):
    parts = [{"type": "image", "image": each} for each in pictures]
    messages = [
        {"role": "user", "content": [parts[0], {"type": "text", "text": "What is it?\n"}]},
        {"role": "assistant", "content": "Shapes."},
        {"role": "user", "content": [{"type": "text", "text": "And these?\n"}, *parts[1:]]},
    ]
    if not settings:
        return reference.inputs(messages)
    text = reference.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return reference.processor(
        text=[text], images=[pictures], return_tensors="pt", add_special_tokens=False, **settings
    )


def our_chat(pictures):
    answer = {"role": "assistant", "content": "Shapes."}
    return chat_of(said("user", pictures[0], "What is it?\n"), answer, said("user", "And these?\n", *pictures[1:]))


def their_rows(inputs, tower, tiles):
    """Return the processor's pixel values as the rows that `patch_rows` gives, for all tiles."""
    values = inputs["pixel_values"].numpy()
    if "image_grid_thw" in inputs:  # Qwen's are in that order already
        return values
    side = tower.patches.side
    rows = []
    for at, tile in enumerate(tiles):
        places = patch_places(tower, tile).tolist()
        if "image_position_ids" in inputs:  # Gemma 4's model centers them itself
            index = {(row, column): n for n, (column, row) in enumerate(inputs["image_position_ids"][at].tolist())}
            rows += [2 * (values[at, index[row, column]] - np.float32(0.5)) for row, column in places]
        else:
            whole = values.reshape(len(tiles), *values.shape[-3:])[at]
            rows += [whole[:, side * row :, side * column :][:, :side, :side].ravel() for row, column in places]
    return np.stack(rows)


def assert_as_transformers(model, reference, pictures, settings):
    inputs = their_inputs(reference, pictures, **settings)
    with intake_for(model, mm_processor_kwargs=settings) as intake:
        request = request_of(intake, our_chat(pictures))
        tower = model.architecture.tower
        tiles = tiles_of(request, tower)
    assert request.prompt_ids == inputs["input_ids"][0].tolist()
    in_spans = [at for span in request.image_spans for at in range(span.start, span.stop)]
    assert in_spans == [at for at, each in enumerate(request.prompt_ids) if each == tower.token_id]
    ours = np.concatenate([patch_rows(tower, tile) for tile in tiles])
    assert np.array_equal(ours, their_rows(inputs, tower, tiles))
    return request


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smolvlm", {}),
        ("qwen3-vl", {}),
        ("gemma3", PAN_AND_SCAN),
        ("gemma4", {}),
        pytest.param("smolvlm", {"do_image_splitting": False}, marks=acceptance),
        pytest.param("smolvlm", {"do_resize": False}, marks=acceptance),
        pytest.param("smolvlm", {"size": {"longest_edge": 75}}, marks=acceptance),
        pytest.param("smolvlm", {"size": {"longest_edge": 32}}, marks=acceptance),
        pytest.param("smolvlm", {"max_image_size": {"longest_edge": 35}}, marks=acceptance),  # patches cover 32
        pytest.param("qwen3.5", {}, marks=acceptance),
        pytest.param("qwen3.5", {"min_pixels": 1024, "max_pixels": 2048}, marks=acceptance),
        pytest.param("qwen3-vl", {"size": {"shortest_edge": 64, "longest_edge": 900}}, marks=acceptance),
        pytest.param("gemma3", {}, marks=acceptance),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_ids_and_pixels_equal_the_processors(vision_model, family, settings):
    model = vision_model(family)
    pictures = [draw_picture(seed, *size) for seed, size in enumerate(SIZES)]
    request = assert_as_transformers(model, VisionReference(model.name), pictures, settings)
    if settings == PAN_AND_SCAN or (family, settings) == ("smolvlm", {}):
        assert len(request.image_spans) > len(pictures)
    assert len({span.digest for span in request.image_spans}) >= len(pictures)


@acceptance
def test_smolvlms_own_processor_class_cuts_the_same_tiles(vision_model):
    model = vision_model("smolvlm")
    settings = model.image_processing.settings_json
    own = ImageProcessing("smolvlm.image_processing_pil_smolvlm", "SmolVLMImageProcessorPil", settings)
    reference = VisionReference(model.name)
    reference.processor.image_processor = transformers.SmolVLMImageProcessorPil.from_dict(json.loads(settings))
    pictures = [draw_picture(seed, *size) for seed, size in enumerate(SIZES)]
    assert_as_transformers(replace(model, image_processing=own), reference, pictures, {})


@acceptance
def test_the_real_smolvlm_gets_its_processors_ids_and_pixels():
    model = describe(REAL_VISION_MODEL)
    reference = VisionReference(Source(model.name, model.commit).find("config.json").parent)
    pictures = [draw_picture(0, 640, 480), draw_picture(1, 300, 2500)]
    assert len(assert_as_transformers(model, reference, pictures, {}).image_spans) == 13 + 5


@pytest.mark.parametrize("family", [pytest.param(each, marks=acceptance) for each in VISION_FAMILIES])
def test_extreme_proportions_work_or_are_refused_by_name(vision_model, family):
    with intake_for(vision_model(family)) as intake:
        for size in (65_535, 1), (1, 65_535):
            chat = chat_of(said("user", draw_picture(0, *size)))
            if family.startswith("qwen"):
                with pytest.raises(InvalidRequestError, match=r"messages\[0\].content\[0\] is .* aspect ratio"):
                    request_of(intake, chat)
            else:
                assert request_of(intake, chat).image_spans


@pytest.mark.parametrize(
    ("family", "given", "problem"),
    [
        ("qwen3-vl", {"image_mean": [0, 0, 0]}, "cannot set 'image_mean'"),
        ("qwen3-vl", {"do_rescale": False}, "cannot set 'do_rescale'"),
        ("smolvlm", {"do_image_splitting": "false"}, "cannot set do_image_splitting to 'false'"),
        ("smolvlm", {"max_image_size": {"longest_edge": 64}}, "is 64, but the vision tower reads tiles of 32"),
        pytest.param("smolvlm", {"size": {"shortest_edge": 9}}, "cannot be used", marks=acceptance),
        pytest.param("qwen3-vl", {"max_pixels": 100}, "min_pixels is 256", marks=acceptance),
        pytest.param("gemma4", {"max_soft_tokens": 140}, "has places for 85", marks=acceptance),
        pytest.param("gemma4", {"max_soft_tokens": 71}, "must be one of", marks=acceptance),
    ],
)
def test_settings_that_contradict_the_tower_are_refused_at_the_start(vision_model, family, given, problem):
    with pytest.raises(StartupError, match=problem):
        ImageSetup.read(IntakeConfig(mm_processor_kwargs=given), vision_model(family))


def test_a_tokenizer_that_disagrees_with_the_tower_leaves_only_text(qwen):
    lacking = replace(qwen, tokenizer_json=qwen.tokenizer_json.replace("vision_end", "x"))
    setup = IntakeSetup.read(IntakeConfig(), lacking)
    assert setup.images is None
    assert "lacks <|vision_end|>" in setup.why_no_images
    other = replace(qwen.architecture, tower=replace(qwen.architecture.tower, token_id=7))
    with pytest.raises(StartupError, match="config gives it 7"):
        IntakeSetup.read(IntakeConfig(mm_processor_kwargs={"max_pixels": 4096}), replace(qwen, architecture=other))
