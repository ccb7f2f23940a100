"""Both runners on chunks with images: against transformers, and against themselves bit for bit."""

import numpy as np
import pytest

from baton.models.hub import describe
from tests.baton.engine.cpu.test_model import make_runner
from tests.support.image_chunks import ImagePrompt, check_same_bits_in_any_chunks
from tests.support.vision import VISION_FAMILIES, save_vision_model


@pytest.fixture(scope="module", params=VISION_FAMILIES)
def case(request, tmp_path_factory):
    folder = save_vision_model(tmp_path_factory.mktemp("model"), request.param)
    return describe(folder), ImagePrompt(folder)


def test_the_compiled_model_matches_and_has_the_same_bits_in_any_chunks_and_on_two_ranks(case):
    model, prompt = case
    runner = make_runner(model, kv_dtype="float32")
    expected = prompt.all_logits(runner)
    np.testing.assert_allclose(expected, prompt.logits, atol=1e-3)
    check_same_bits_in_any_chunks(runner, model.architecture, prompt, expected, [1, 7, 19])
    divided = make_runner(model, degree=2, kv_dtype="float32")
    check_same_bits_in_any_chunks(divided, model.architecture, prompt, expected, [13, 60])
