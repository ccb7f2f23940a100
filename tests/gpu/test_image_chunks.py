"""Chunks with images on a GPU, whose steps of text replay graphs."""

import numpy as np
import pytest

from baton.models.hub import describe
from tests.support.image_chunks import ImagePrompt, check_same_bits_in_any_chunks
from tests.support.runners import torch_runner
from tests.support.vision import VISION_FAMILIES, save_vision_model


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images_match_transformers_and_have_the_same_bits_in_any_chunks(tmp_path, family):
    folder = save_vision_model(tmp_path, family)
    prompt = ImagePrompt(folder)
    with torch_runner(describe(folder), device="cuda", compute_dtype="float32", kv_dtype="float32") as runner:
        expected = prompt.all_logits(runner)
        np.testing.assert_allclose(expected, prompt.logits, atol=1e-3)
        check_same_bits_in_any_chunks(runner, prompt, expected, [1, 7, 19, 60])
