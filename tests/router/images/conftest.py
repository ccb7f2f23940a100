from functools import cache

import pytest

from baton.models.hub import describe
from tests.support.image_chats import intake_for
from tests.support.vision import save_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Return a function that describes a family's tiny checkpoint. The model's name is its folder."""
    return cache(lambda family: describe(save_vision_model(tmp_path_factory.mktemp(family), family)))


@pytest.fixture(scope="session")
def qwen(vision_model):
    """An image of 32 by 32 pixels is one tile of 16 tokens for it, and is not resized."""
    return vision_model("qwen3-vl")


@pytest.fixture(scope="session")
def intake(qwen):
    with intake_for(qwen, 1000, allowed_media_domains=["127.0.0.1"], limit_mm_per_prompt={"image": 20}) as shared:
        yield shared
