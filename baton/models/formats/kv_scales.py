"""Find the scales that a checkpoint has calibrated for an FP8 cache."""

import re
from collections.abc import Container
from dataclasses import replace
from typing import TypeVar

from baton.models.architecture import Architecture, Attention, KvScale, LatentAttention, changed

Part = TypeVar("Part", Attention, LatentAttention)

# Their names within a layer's attention. The first is compressed-tensors', and the second is ModelOpt's.
_KEY_SCALES = ("k_scale", "k_proj.k_scale", "attn.k_scale", "qkv_proj.k_scale", "k_proj.output_scale", "kv_scale")
_VALUE_SCALES = ("v_scale", "v_proj.v_scale", "attn.v_scale", "qkv_proj.v_scale", "v_proj.output_scale")
_CALIBRATION = re.compile(r"\.(k|v|kv|(k|v|qkv)_proj\.output)_(scale|zero_point)$")


def is_kv_calibration(name: str) -> bool:
    """Tell whether a tensor is a scale or a zero point for a quantized cache, under any writer's name."""
    return bool(_CALIBRATION.search(name))


def with_kv_scales(model: Architecture, stored: Container[str]) -> Architecture:
    """Give each layer the scales that are among the `stored` names. One that has only the keys' uses it for both."""

    def scaled(part: Part) -> Part:
        module = part.out.module.rpartition(".")[0]

        def find(ends: tuple[str, ...]) -> KvScale | None:
            names = (f"{module}.{end}" for end in ends)
            return next((KvScale(name, part.kept.num_heads) for name in names if name in stored), None)

        of_keys = find(_KEY_SCALES)
        return replace(part, kv_scales=(of_keys, find(_VALUE_SCALES) or of_keys)) if of_keys else part

    return changed(changed(model, Attention, scaled), LatentAttention, scaled)


def without_kv_scales(model: Architecture) -> Architecture:
    """Describe the model for a cache that is not FP8. Its checkpoint and updates may have any scales, or none."""

    def unscaled(part: Part) -> Part:
        return replace(part, kv_scales=None)

    model = changed(changed(model, Attention, unscaled), LatentAttention, unscaled)
    return replace(model, ignores_kv_scales=True)
