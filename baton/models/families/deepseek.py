"""DeepSeek V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and experts beside a shared one."""

from dataclasses import replace

from baton.models.architecture import Architecture, LatentAttention, Linear, Norm, Vector
from baton.models.families import parts
from baton.models.rope import Rope, yarn_magnitude

ARCHITECTURES = {
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "kimi_k2": "DeepseekV3ForCausalLM",
    "kimi_k25": "KimiK25ForConditionalGeneration",
}
KNOWN_AS = {"kimi_k2": "deepseek_v3"}

_VISION = parts.towers("vision_tower", "mm_projector")
_RENAMES = (*parts.WITHOUT_VISION, ("^model.blocks.", "^model.layers."))  # the last as transformers 5.27 saves K2.5
_INNER_EPS = 1e-6  # whatever the config says of the other norms


def describe(config: parts.Config) -> Architecture:
    if config.model_type == "glm4_moe_lite":  # transformers reads only the list, and vLLM only the number
        parts.require(config, "first_k_dense_replace", config.mlp_layer_types.count("dense"))
    return with_mixers(config, [attention(config, layer) for _, layer in parts.layers(config)])


def with_mixers(config: parts.Config, mixers: list[LatentAttention]) -> Architecture:
    """Describe the model, given the attention of each layer."""
    parts.require(config, "scoring_func", "sigmoid")
    parts.require(config, "topk_method", "noaux_tc")
    parts.require(config, "moe_layer_freq", 1)
    parts.require(config, "attention_bias", False)
    parts.require(config, "mlp_bias", False)
    branches = []
    for index, layer in parts.layers(config):
        feed_forward = parts.grouped_experts(config, index, f"{layer}.mlp")
        branches += parts.pre_norm_layer(config, layer, mixers[index], feed_forward)
    return parts.decoder(config, branches, renames=_RENAMES, unused=(*parts.drafting_layers(config), *_VISION))


def describe_mtp(config: parts.Config) -> Architecture:
    return parts.next_layer_head(config, describe(config), attention)


def attention(config: parts.Config, layer: str) -> LatentAttention:
    module = f"{layer}.self_attn"
    hidden = config.hidden_size
    heads = config.num_attention_heads
    query_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    rope = config.rope_parameters
    stretch = 1.0 if rope["rope_type"] == "default" else yarn_magnitude(rope["factor"], rope.get("mscale_all_dim") or 0)
    plain = LatentAttention(
        query=Linear(f"{module}.q_proj", heads * query_dim, hidden),
        latent=Linear(f"{module}.kv_a_proj_with_mqa", config.kv_lora_rank + config.qk_rope_head_dim, hidden),
        latent_norm=Norm(Vector(f"{module}.kv_a_layernorm.weight", config.kv_lora_rank), _INNER_EPS),
        expand=Linear(
            f"{module}.kv_b_proj", heads * (config.qk_nope_head_dim + config.v_head_dim), config.kv_lora_rank
        ),
        out=Linear(f"{module}.o_proj", hidden, heads * config.v_head_dim),
        num_heads=heads,
        rope=replace(
            Rope.of(rope, config.qk_rope_head_dim, config.max_position_embeddings),
            interleaved=bool(getattr(config, "rope_interleave", True)),
        ),
        scale=query_dim**-0.5 * stretch**2,
    )
    if config.q_lora_rank is None:
        return plain
    return replace(
        plain,
        query_down=Linear(f"{module}.q_a_proj", config.q_lora_rank, hidden),
        query_norm=Norm(Vector(f"{module}.q_a_layernorm.weight", config.q_lora_rank), _INNER_EPS),
        query=Linear(f"{module}.q_b_proj", heads * query_dim, config.q_lora_rank),
    )
