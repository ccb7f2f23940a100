"""The text model of Mistral Small 3.1 and 3.2, which is a Mistral beside a vision tower."""

from dataclasses import replace

from baton.errors import UnsupportedError
from baton.models.architecture import Architecture
from baton.models.families import llama, parts

ARCHITECTURES = {"mistral3": "Mistral3ForConditionalGeneration"}

_TEXT_MODELS = ("mistral", "ministral")


def describe(config: parts.Config) -> Architecture:
    if config.model_type not in _TEXT_MODELS:
        raise UnsupportedError("text_config's model_type", config.model_type, _TEXT_MODELS)
    unused = parts.towers("vision_tower", "multi_modal_projector")
    return replace(llama.describe(config), renames=parts.WITHOUT_VISION, unused=unused)
