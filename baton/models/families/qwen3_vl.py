"""Qwen3-VL's text model, dense or with experts, which is a Qwen3.

Its rope has three axes for images. Text is at the same position on all, which makes it the usual one.
"""

from dataclasses import replace

from baton.errors import UnsupportedError
from baton.models.architecture import Architecture, Stack, changed
from baton.models.families import parts, qwen

ARCHITECTURES = {"qwen3_vl": "Qwen3VLForConditionalGeneration", "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration"}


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
