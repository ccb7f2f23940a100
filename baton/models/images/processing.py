"""A model's image processor, which is transformers' own. Baton takes the one that needs only Pillow."""

import importlib
import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.models.architecture import PixelScale

# Transformers 5 saves the settings inside the first file, and transformers 4 saved them as the second.
PROCESSOR_FILES = ["processor_config.json", "preprocessor_config.json"]


@dataclass(frozen=True)
class ImageProcessing:
    """Names an image processor and its settings, so that any machine can build it without the model's files."""

    module: str  # in `transformers.models`
    name: str  # of its class
    settings_json: str = "{}"

    def is_installed(self) -> bool:
        return importlib.util.find_spec(f"transformers.models.{self.module}") is not None

    def build(self) -> Any:
        module = importlib.import_module(f"transformers.models.{self.module}")
        return getattr(module, self.name).from_dict(json.loads(self.settings_json))


def read_settings(folder: Path) -> dict[str, Any] | None:
    """Return the settings of a model's image processor, or None if the folder has none."""
    outer, own = (_read_object(folder / name) for name in PROCESSOR_FILES)
    return outer.get("image_processor") or own or None


def _read_object(file: Path) -> dict[str, Any]:
    content = json.loads(file.read_bytes()) if file.is_file() else {}
    if not isinstance(content, dict):
        raise ValueError("it holds no JSON object")
    return content


def pixel_scale_of(processor: Any) -> PixelScale:
    """Return what the processor does to each byte. Tiles travel as bytes, and the tower does this to them."""
    factor = processor.rescale_factor if processor.do_rescale else 1.0
    if not processor.do_normalize:
        return PixelScale(factor)
    return PixelScale(factor, _by_channel(processor.image_mean), _by_channel(processor.image_std))


def _by_channel(value: Any) -> tuple[float, ...]:
    red, green, blue = value if isinstance(value, list | tuple) else [value] * 3
    return float(red), float(green), float(blue)
