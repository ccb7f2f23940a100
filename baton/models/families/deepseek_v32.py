"""DeepSeek V3.2 and GLM-5: DeepSeek V3, in which each token attends only to those that an indexer has chosen."""

from dataclasses import replace

from baton.errors import UnsupportedError
from baton.models.architecture import Architecture, Indexer, LatentAttention, Linear, Norm, Vector
from baton.models.families import deepseek, parts

ARCHITECTURES = {"deepseek_v32": "DeepseekV32ForCausalLM", "glm_moe_dsa": "GlmMoeDsaForCausalLM"}
MIN_TRANSFORMERS = "5.27"  # 5.5 lacks V3.2, and the keys of GLM's indexer

_KEY_EPS = 1e-6  # no config has it


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "rope_interleave", True)
    parts.require(config, "indexer_rope_interleave", _is_glm(config))
    if config.q_lora_rank is None:
        raise UnsupportedError("q_lora_rank", None)
    if config.index_topk < 1:
        raise UnsupportedError("index_topk", config.index_topk)
    if config.index_head_dim < config.qk_rope_head_dim or config.index_head_dim % 2:
        raise UnsupportedError("index_head_dim", config.index_head_dim)
    if not _is_glm(config):  # transformers would ignore these two, and vLLM would not
        parts.require(config, "index_topk_freq", 1, None)
        parts.require(config, "index_topk_pattern", None)
    kinds = config.indexer_types if _is_glm(config) else ["full"] * config.num_hidden_layers
    if len(kinds) < config.num_hidden_layers or kinds[0] != "full" or set(kinds) - {"full", "shared"}:
        raise UnsupportedError("indexer_types", kinds)
    mixers = [_attention(config, layer, kinds[index] == "full") for index, layer in parts.layers(config)]
    return deepseek.with_mixers(config, mixers)


def describe_mtp(config: parts.Config) -> Architecture:
    """Its layer chooses anew for each draft. `index_share_for_mtp_iteration` only allows an engine to spare that."""
    return parts.next_layer_head(config, describe(config), _attention)


def _is_glm(config: parts.Config) -> bool:
    return bool(config.model_type == "glm_moe_dsa")


def _attention(config: parts.Config, layer: str, has_indexer: bool = True) -> LatentAttention:
    attention = deepseek.attention(config, layer)
    module = f"{layer}.self_attn.indexer"
    size = config.index_head_dim
    indexer = Indexer(
        query=Linear(f"{module}.wq_b", config.index_n_heads * size, config.q_lora_rank),
        key=Linear(f"{module}.wk", size, config.hidden_size),
        key_norm=Norm(Vector(f"{module}.k_norm.weight", size), _KEY_EPS),
        key_bias=Vector(f"{module}.k_norm.bias", size),
        head_weights=Linear(f"{module}.weights_proj", config.index_n_heads, config.hidden_size),
        rope=replace(attention.rope, interleaved=_is_glm(config)),
    )
    return replace(attention, top_k=config.index_topk, indexer=indexer if has_indexer else None)
