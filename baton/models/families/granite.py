"""Granite 3, dense or with experts: Llama with multipliers on the embedding, scores, branches and logits."""

from dataclasses import replace

from baton.models.architecture import Architecture, Branch, Experts, Routing
from baton.models.families import parts

ARCHITECTURES = {"granite": "GraniteForCausalLM", "granitemoe": "GraniteMoeForCausalLM"}

_RENAMES = (
    ("_moe.input_linear.weight", "_moe.experts.gate_up_proj"),
    ("_moe.output_linear.weight", "_moe.experts.down_proj"),
    (".router.layer.", ".router."),
)


def describe(config: parts.Config) -> Architecture:
    branches = []
    for _, layer in parts.layers(config):
        attention = parts.attention(config, layer, scale=config.attention_multiplier)
        feed_forward = parts.mlp(config, f"{layer}.mlp") if config.model_type == "granite" else experts(config, layer)
        branches += parts.pre_norm_layer(config, layer, attention, feed_forward, config.residual_multiplier)
    return decoder(config, branches)


def decoder(config: parts.Config, branches: list[Branch]) -> Architecture:
    norm = replace(parts.norm(config, "model.norm"), scale=1 / config.logits_scaling)
    return parts.decoder(config, branches, norm=norm, embedding_scale=config.embedding_multiplier, renames=_RENAMES)


def experts(config: parts.Config, layer: str) -> Experts:
    return parts.experts(
        config,
        f"{layer}.block_sparse_moe",
        count=config.num_local_experts,
        size=config.intermediate_size,
        routing=Routing(config.num_experts_per_tok),
        router="router",
    )
