"""Qwen3-VL, dense or with experts. Its language model is a Qwen3, to whose first layers the tower adds features."""

from dataclasses import replace
from typing import Any

from baton.errors import UnsupportedError
from baton.models.architecture import Architecture, Stack, changed
from baton.models.families import parts, qwen, towers

ARCHITECTURES = {"qwen3_vl": "Qwen3VLForConditionalGeneration", "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration"}
IMAGE_PROCESSORS = dict.fromkeys(ARCHITECTURES, towers.QWEN_PROCESSOR)


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "norm_topk_prob", True)
    expert_size = getattr(config, "moe_intermediate_size", 0)
    if config.hidden_size in (expert_size, 2 * expert_size):  # a square stack's shape would not tell its layout
        raise UnsupportedError(f"moe_intermediate_size, with a hidden_size of {config.hidden_size},", expert_size)
    branches = []
    for index, layer in parts.layers(config):
        attention = parts.attention(config, layer, head_norms=True)
        branches += parts.pre_norm_layer(config, layer, attention, qwen.feed_forward(config, index, f"{layer}.mlp"))
    model = parts.decoder(config, branches, renames=parts.WITHOUT_VISION, unused=parts.towers("visual"))
    # The published stacks are [experts, depth, rows], and those of transformers 5 are [experts, rows, depth].
    return changed(model, Stack, lambda stack: replace(stack, may_be_transposed=True))


def processor_settings(config: parts.Config) -> dict[str, Any]:
    return towers.qwen_processor_settings(config)


def with_tower(config: parts.Config, model: Architecture) -> Architecture:
    return towers.with_qwen_tower(config, model, has_deep_features=True)
