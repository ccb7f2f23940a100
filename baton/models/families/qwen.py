"""Qwen 2 and 2.5 have biases on queries, keys and values. Qwen 3 has norms on heads instead, and may have experts."""

from baton.models.architecture import Architecture, Experts, Mlp, Routing
from baton.models.families import parts

ARCHITECTURES = {"qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "dual_chunk_attention_config", None)
    second = config.model_type == "qwen2"
    branches = []
    for index, layer in parts.layers(config):
        window = parts.window(config, index)
        attention = parts.attention(config, layer, bias=second or None, head_norms=not second, window=window)
        branches += parts.pre_norm_layer(config, layer, attention, feed_forward(config, index, f"{layer}.mlp"))
    return parts.decoder(config, branches)


def feed_forward(config: parts.Config, index: int, module: str) -> Mlp | Experts:
    has_experts = "moe" in config.model_type and config.num_experts and index not in config.mlp_only_layers
    if not has_experts or (index + 1) % config.decoder_sparse_step:
        return parts.mlp(config, module)
    routing = Routing(config.num_experts_per_tok, normalized=getattr(config, "norm_topk_prob", True))
    return parts.experts(config, module, count=config.num_experts, size=config.moe_intermediate_size, routing=routing)
