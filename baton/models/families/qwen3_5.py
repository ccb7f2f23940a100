"""Qwen3-Next and Qwen3.5: most layers are Gated DeltaNet, and the others gate their attention."""

from dataclasses import replace
from typing import Any

from baton.errors import UnsupportedError
from baton.models.architecture import Architecture, Attention, DeltaNet, Experts, Linear, Mlp, Routing, Vector
from baton.models.families import parts, towers

ARCHITECTURES = {
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
}
IMAGE_PROCESSORS = dict.fromkeys(["qwen3_5", "qwen3_5_moe"], towers.QWEN_PROCESSOR)

_UNUSED = tuple(start + part for start in ("", "model.") for part in ("visual.", "mtp."))


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "hidden_act", "silu")
    parts.require(config, "attn_output_gate", True)
    parts.require(config, "mlp_only_layers", [], None)
    parts.require(config, "decoder_sparse_step", 1)
    parts.require(config, "output_gate_type", "swish", "silu", None)
    branches = []
    for index, layer in parts.layers(config):
        mixer = _attention(config, layer) if parts.attends(config, index) else _delta_net(config, layer)
        branches += parts.pre_norm_layer(config, layer, mixer, _feed_forward(config, f"{layer}.mlp"), offset=1.0)
    norm = parts.norm(config, "model.norm", offset=1.0)
    return parts.decoder(config, branches, norm=norm, renames=parts.WITHOUT_VISION, unused=_UNUSED)


def processor_settings(config: parts.Config) -> dict[str, Any]:
    return towers.qwen_processor_settings(config)


def with_tower(config: parts.Config, model: Architecture) -> Architecture:
    return towers.with_qwen_tower(config, model, has_deep_features=False)


def describe_mtp(config: parts.Config) -> Architecture:
    layer = "mtp.layers.0"
    feed_forward = _feed_forward(config, f"{layer}.mlp")
    branches = parts.pre_norm_layer(config, layer, _attention(config, layer), feed_forward, offset=1.0)
    names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    of_embedding, of_state, last = (parts.norm(config, f"mtp.{name}", offset=1.0) for name in names)
    return parts.mtp_head(describe(config), branches, (of_embedding, of_state, last), "mtp.fc")


def _attention(config: parts.Config, layer: str) -> Attention:
    attention = parts.attention(
        config,
        layer,
        query_norm=parts.norm(config, f"{layer}.self_attn.q_norm", config.head_dim, offset=1.0),
        key_norm=parts.norm(config, f"{layer}.self_attn.k_norm", config.head_dim, offset=1.0),
    )
    return replace(attention, query=replace(attention.query, features=2 * attention.query.features), gated=True)


def _delta_net(config: parts.Config, layer: str) -> DeltaNet:
    parts.require(config, "linear_conv_kernel_dim", *range(1, DeltaNet.TAPS + 1))
    heads = config.linear_num_value_heads
    if heads % config.linear_num_key_heads:
        raise UnsupportedError("linear_num_key_heads", config.linear_num_key_heads)
    module = f"{layer}.linear_attn"
    hidden = config.hidden_size
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = heads * config.linear_value_head_dim
    query, key, value, gate, beta, decay = (
        Linear("", size, hidden) for size in (keys, keys, values, values, heads, heads)
    )
    if is_next := config.model_type == "qwen3_next":
        query, key, value, gate = parts.fused(f"{module}.in_proj_qkvz", query, key, value, gate)
        beta, decay = parts.fused(f"{module}.in_proj_ba", beta, decay)
    else:
        query, key, value = parts.fused(f"{module}.in_proj_qkv", query, key, value)
        gate = replace(gate, module=f"{module}.in_proj_z")
        beta = replace(beta, module=f"{module}.in_proj_b")
        decay = replace(decay, module=f"{module}.in_proj_a")
    return DeltaNet(
        query=query,
        key=key,
        value=value,
        gate=gate,
        beta=beta,
        decay=decay,
        interleaved=is_next,
        convolution=Vector(f"{module}.conv1d.weight", 2 * keys + values, (1, config.linear_conv_kernel_dim)),
        log_rates=Vector(f"{module}.A_log", heads),
        decay_bias=Vector(f"{module}.dt_bias", heads),
        norm=parts.norm(config, f"{module}.norm", config.linear_value_head_dim),
        out=Linear(f"{module}.out_proj", hidden, values),
        key_dim=config.linear_key_head_dim,
    )


def _feed_forward(config: parts.Config, module: str) -> Mlp | Experts:
    is_next = config.model_type == "qwen3_next"
    if not (config.num_experts if is_next else "moe" in config.model_type):
        return parts.mlp(config, module)
    experts = parts.experts(
        config,
        module,
        count=config.num_experts,
        size=config.moe_intermediate_size,
        routing=Routing(config.num_experts_per_tok, normalized=config.norm_topk_prob if is_next else True),
        shared=parts.mlp(config, f"{module}.shared_expert", config.shared_expert_intermediate_size),
    )
    return replace(experts, shared_gate=Linear(f"{module}.shared_expert_gate", 1, config.hidden_size))
