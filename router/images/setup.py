"""Settles at the start how a model's images are prepared, from its processor's settings and the operator's options."""

import json
import math
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Any

from baton.config import IntakeConfig
from baton.errors import StartupError
from baton.images.messages import Setup
from baton.models.architecture import AxisPositions, Tower
from baton.models.description import ModelDescription
from baton.router.images.families import FAMILIES, ImageFamily
from baton.router.images.process import Child

_QWEN_SIZES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # Qwen has two names for each


@dataclass(frozen=True)
class ImageSetup:
    """All that a router needs to take images. It needs none of the model's files for that."""

    process: Setup
    max_images: int
    allowed_hosts: tuple[str, ...]

    @classmethod
    def read(cls, config: IntakeConfig, model: ModelDescription) -> "ImageSetup | None":
        """Return None if the model has no vision tower. Refuse settings that contradict its tower."""
        tower = model.architecture.tower
        processing = model.image_processing
        if not tower or not processing:
            return None
        family = FAMILIES[processing.name]
        _check_tokens(family, tower, model.tokenizer_json)
        settings = _changed(json.loads(processing.settings_json), config.mm_processor_kwargs or {}, family)
        process = Setup(
            module=processing.module,
            name=processing.name,
            settings_json=json.dumps(settings, sort_keys=True),
            patch_side=tower.patches.side,
            group_side=tower.group_side,
            num_places=_num_places(tower),
        )
        _try_out(process)
        return cls(process, config.max_images, config.allowed_media_domains)

    @property
    def family(self) -> ImageFamily:
        return FAMILIES[self.process.name]

    def describe(self) -> str:
        """Return the line that the operator is shown at the start."""
        urls = f"and URLs on {', '.join(self.allowed_hosts)}" if self.allowed_hosts else "(no --allowed-media-domains)"
        return f"images: up to {self.max_images} in a request, as data URLs {urls}"


def _check_tokens(family: ImageFamily, tower: Tower, tokenizer_json: str) -> None:
    """Check that the tokenizer has the family's tokens. Only its added tokens are parsed, since the rest is large."""
    start = tokenizer_json.index("[", tokenizer_json.index('"added_tokens"'))
    added, _ = json.JSONDecoder().raw_decode(tokenizer_json, start)
    ids = {token["content"]: token["id"] for token in added}
    for token in (family.image_token, *family.markers):
        if token not in ids:
            raise StartupError(f"the tokenizer lacks {token}, which images need")
    if ids[family.image_token] != tower.token_id:
        raise StartupError(
            f"the tokenizer gives {family.image_token} the id {ids[family.image_token]}, "
            f"but the model's config gives it {tower.token_id}"
        )


def _changed(settings: dict[str, Any], changes: dict[str, Any], family: ImageFamily) -> dict[str, Any]:
    """Apply --mm-processor-kwargs. The tower rescales and normalizes pixels, so those settings cannot change."""
    for key, value in changes.items():
        if key not in family.size_settings:
            allowed = ", ".join(family.size_settings)
            raise StartupError(f"--mm-processor-kwargs cannot set {key!r:.100}: for this model it takes {allowed}")
        if not _fits(key, value):
            raise StartupError(f"--mm-processor-kwargs cannot set {key} to {value!r:.100}")
    if "max_pixels" not in family.size_settings:
        return settings | changes
    others = {key: value for key, value in settings.items() if key not in _QWEN_SIZES}
    size = _qwen_size(settings) | _qwen_size(changes)
    return others | {ours: size[theirs] for ours, theirs in _QWEN_SIZES.items() if theirs in size} | {"size": None}


def _fits(key: str, value: Any) -> bool:
    """Return whether a size setting's value has the right type. Transformers would take "false" for true."""
    if key.startswith("do_"):
        return isinstance(value, bool)
    if key in ("size", "max_image_size"):
        return (
            isinstance(value, dict) and bool(value) and all(type(each) is int and each > 0 for each in value.values())
        )
    return type(value) in ((int, float) if "ratio" in key else (int,)) and value > 0


def _qwen_size(settings: dict[str, Any]) -> dict[str, int]:
    """Return the least and the most of pixels, under either name. As in transformers, the older names win."""
    size = settings.get("size") or {}
    if unknown := size.keys() - _QWEN_SIZES.keys() - set(_QWEN_SIZES.values()):
        raise StartupError(f"the size of this model's images takes shortest_edge and longest_edge, not {min(unknown)}")
    found = {name: settings.get(old) or size.get(name) or size.get(old) for old, name in _QWEN_SIZES.items()}
    return {name: value for name, value in found.items() if value}


def _num_places(tower: Tower) -> int:
    table = tower.positions.table
    return table.inner_shape[0] if isinstance(tower.positions, AxisPositions) else math.isqrt(table.size)


@cache
def _try_out(setup: Setup) -> None:
    """Start a preparing process once, so that wrong settings are refused before any worker loads."""
    with closing(Child()) as child:
        child.set_up(setup)
