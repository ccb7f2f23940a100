"""Add a vision tower to the description of a language model, or find the reason why the model takes no images.

Nothing here stops a start. A checkpoint whose tower Baton cannot run still serves text.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from baton.errors import StartupError, UnsupportedError
from baton.models import families
from baton.models.architecture import Architecture, KvScale, parts_of
from baton.models.configs import CONFIG_FILES, quantization_settings, read_config, read_json, remember
from baton.models.formats.assigning import with_encodings
from baton.models.formats.kv_scales import with_kv_scales, without_kv_scales
from baton.models.formats.quantization import Quantization
from baton.models.images.processing import PROCESSOR_FILES, ImageProcessing, pixel_scale_of, read_settings
from baton.models.source import Source


class Outcome(NamedTuple):
    architecture: Architecture  # with a tower, or else as it was
    why_no_images: str | None = None  # it goes on from "the model takes no images, because"


@dataclass(frozen=True)
class Vision:
    """What a model's files say about images. A model of text alone has neither `processing` nor a reason."""

    folder: Path
    processing: ImageProcessing | None = None
    why_no_images: str | None = None

    @classmethod
    def of(cls, source: Source, folder: Path, takes_images: bool = True) -> "Vision":
        """Fetch the settings of the image processor. `folder` has the model's config.json."""
        config = read_json(folder / "config.json")
        if not config.get("vision_config"):
            return cls(folder)
        if not takes_images:
            return cls(folder, why_no_images="--language-model-only is set")
        model_type = config["model_type"]
        processors = getattr(families.by_model_type()[model_type], "IMAGE_PROCESSORS", {})
        if model_type not in processors:
            return cls(folder, why_no_images=f"Baton does not implement the vision tower of {model_type}")
        files = " or ".join(PROCESSOR_FILES)
        try:
            for file in PROCESSOR_FILES:
                source.find(file)
        except StartupError:
            return cls(folder, why_no_images=f"its {files} is not in the cache, and the hub did not give it")
        try:
            settings = read_settings(folder)
        except ValueError as error:
            return cls(folder, why_no_images=f"its {files} is malformed ({error})")
        if settings is None:
            return cls(folder, why_no_images=f"it has no settings of an image processor in {files}")
        return cls(folder, replace(processors[model_type], settings_json=json.dumps(settings)))

    def added_to(self, model: Architecture, stored: Sequence[str] = ()) -> Outcome:
        """Only the names of the `stored` tensors tell whether a tower is quantized. Without them, it is not."""
        if self.processing is None:
            return Outcome(model, self.why_no_images)
        # The result is remembered by the `repr` of these arguments. That shows nothing of the scales for an FP8 cache,
        # which differ from start to start. So they are taken off here, and put back below.
        arguments = without_kv_scales(model), self.processing, stored
        try:
            found, why_no_images = remember(self.folder, CONFIG_FILES, _read_tower, *arguments)
        except Exception as error:  # transformers raises many kinds for a processor's bad settings
            return Outcome(model, f"its vision tower cannot be set up ({' '.join(str(error).split()):.300})")
        found = with_kv_scales(found, {scale.name for scale in parts_of(model, KvScale)})
        return Outcome(replace(found, ignores_kv_scales=model.ignores_kv_scales), why_no_images)


def with_tower(config: Any, model: Architecture, stored: Sequence[str] = ()) -> Architecture:
    """Add the tower that transformers' `config` describes, with the usual scale of pixels."""
    whole: Architecture = families.by_model_type()[config.model_type].with_tower(config, model)
    # A config's list of spared modules often omits the tower, or spells its names otherwise, so it is not consulted.
    if stored and (settings := quantization_settings(config)):
        return replace(whole, tower=with_encodings(whole, Quantization.of(settings), stored).tower)
    return whole


def _read_tower(folder: Path, model: Architecture, processing: ImageProcessing, stored: Sequence[str]) -> Outcome:
    config = read_config(folder)
    if not processing.is_installed():
        return Outcome(model, f"transformers {version('transformers')} has no {processing.name}: upgrade transformers")
    try:
        whole = with_tower(config, model, stored)
        processor = processing.build()
        _check_processor(processor, families.by_model_type()[config.model_type].processor_settings(config))
    except UnsupportedError as error:
        return Outcome(model, f"it {error}")
    except StartupError as error:
        return Outcome(model, str(error))
    assert whole.tower
    return Outcome(replace(whole, tower=replace(whole.tower, pixel_scale=pixel_scale_of(processor))))


def _check_processor(processor: Any, needed: dict[str, Any]) -> None:
    """Refuse a processor that would cut tiles which the tower cannot read."""
    settings = processor.to_dict()
    for key, value in needed.items():
        if (given := settings.get(key, getattr(processor, key))) != value:
            raise UnsupportedError(f"its image processor's {key}", given, [value])
