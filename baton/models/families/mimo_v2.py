"""MiMo V2: values narrower than keys, windows with sinks and twice the KV heads, and experts chosen by sigmoids."""

from dataclasses import replace

from baton.models.architecture import NO_WINDOW, Architecture, Attention, Experts, Mlp, Vector, changed
from baton.models.families import parts
from baton.models.formats.encodings import Float8
from baton.models.formats.sharded import in_shards

ARCHITECTURES = {"mimo_v2_flash": "MiMoV2FlashForCausalLM"}
MIN_TRANSFORMERS = "5.27"  # 5.5 lacks this family

_ROTARY_FACTOR = 0.334  # unless a rope has its own


def describe(config: parts.Config) -> Architecture:
    _check_published_keys(config)
    branches = []
    for index, layer in parts.layers(config):
        feed_forward = _feed_forward(config, index, f"{layer}.mlp")
        branches += parts.pre_norm_layer(config, layer, _attention(config, index, layer), feed_forward)
    return parts.decoder(config, branches, renames=((".attention_sink_bias", ".sinks"),), unused=("model.mtp.",))


def as_quantized(model: Architecture) -> Architecture:
    """The published FP8 was quantized on as many ranks as a full layer has KV heads, with keys and values fused."""
    num_shards = min(mixer.kept.num_heads for mixer in model.mixers)

    def sharded(part: Attention) -> Attention:
        if not isinstance(part.key.encoding, Float8) or part.key.encoding.scale_name != "weight_scale_inv":
            return part
        key, value = in_shards(part.key, part.value, num_shards)
        return replace(part, key=key, value=value)

    return changed(model, Attention, sharded)


def _attention(config: parts.Config, index: int, layer: str) -> Attention:
    window = parts.window(config, index)
    slides = window != NO_WINDOW
    return parts.attention(
        config,
        layer,
        bias=config.attention_bias,
        rope={"partial_rotary_factor": _ROTARY_FACTOR} | config.rope_parameters[config.layer_types[index]],
        num_kv_heads=config.num_key_value_heads * (2 if slides else 1),
        value_dim=config.v_head_dim,
        value_scale=config.attention_value_scale or 1.0,
        window=window,
        sinks=Vector(f"{layer}.self_attn.sinks", config.num_attention_heads) if slides else None,
    )


def _feed_forward(config: parts.Config, index: int, module: str) -> Mlp | Experts:
    if config.mlp_layer_types[index] != "sparse":
        return parts.mlp(config, module)
    routing = parts.grouped_routing(config, module)
    return parts.experts(
        config, module, count=config.n_routed_experts, size=config.moe_intermediate_size, routing=routing
    )


def _check_published_keys(config: parts.Config) -> None:
    """Transformers reads none of these keys of Xiaomi's, so each must agree with what it takes in their place."""
    ropes = parts.ropes_by_layer_type(config)
    expected = {
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config.layer_types],
        "moe_layer_freq": [int(kind == "sparse") for kind in config.mlp_layer_types],
        "layernorm_epsilon": config.rms_norm_eps,
        "rope_theta": ropes["full_attention"]["rope_theta"],
        "swa_rope_theta": ropes["sliding_attention"]["rope_theta"],
        "partial_rotary_factor": ropes["full_attention"].get("partial_rotary_factor", _ROTARY_FACTOR),
        "swa_num_attention_heads": config.num_attention_heads,
        "swa_num_key_value_heads": 2 * config.num_key_value_heads,
        "swa_head_dim": config.head_dim,
        "swa_v_head_dim": config.v_head_dim,
        "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "attention_projection_layout": "split",
    }
    for key, value in expected.items():
        parts.require(config, key, value)
    parts.require(config, "n_shared_experts", None, 0)
