"""SmolVLM and Idefics3: a Llama, and a SigLIP tower that reads an image as several tiles."""

from dataclasses import replace
from typing import Any

from baton.errors import UnsupportedError
from baton.models.architecture import Architecture, Linear, Projector
from baton.models.families import llama, parts, towers
from baton.models.images.processing import ImageProcessing

ARCHITECTURES = {"idefics3": "Idefics3ForConditionalGeneration", "smolvlm": "SmolVLMForConditionalGeneration"}
IMAGE_PROCESSORS = {
    "idefics3": ImageProcessing("idefics3.image_processing_pil_idefics3", "Idefics3ImageProcessorPil"),
    "smolvlm": ImageProcessing("smolvlm.image_processing_pil_smolvlm", "SmolVLMImageProcessorPil"),
}

_TOWER_MODULES = "vision_model", "connector"


def describe(config: parts.Config) -> Architecture:
    if config.model_type != "llama":
        raise UnsupportedError("text_config's model_type", config.model_type, ["llama"])
    renames = (("model.text_model.", "model."),)
    return replace(llama.describe(config), renames=renames, unused=parts.towers(*_TOWER_MODULES))


def processor_settings(config: parts.Config) -> dict[str, Any]:
    """Transformers sorts each patch into a bucket of positions. In a tile of this size, every patch has its own."""
    return {"max_image_size": {"longest_edge": config.vision_config.image_size}}


def with_tower(config: parts.Config, model: Architecture) -> Architecture:
    parts.require(config.text_config, "use_resampler", False)
    group_size = config.vision_config.hidden_size * config.scale_factor**2
    projection = Linear("model.connector.modality_projection.proj", model.hidden_size, group_size)
    tower = towers.siglip(config, "model.vision_model", config.scale_factor, Projector(body=projection))
    return towers.attached(model, tower, *_TOWER_MODULES, unused=towers.unused_in_siglip("model.vision_model"))
