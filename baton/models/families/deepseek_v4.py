"""DeepSeek V4: compressed attention, and experts in every layer, on several residual streams."""

from dataclasses import replace
from typing import Any

from baton.errors import StartupError, UnsupportedError
from baton.models.architecture import (
    Activation,
    Architecture,
    Experts,
    ExpertTable,
    HyperConnection,
    Routing,
    Vector,
    changed,
)
from baton.models.families import parts
from baton.models.families.deepseek_v4_attention import attention

ARCHITECTURES = {"deepseek_v4": "DeepseekV4ForCausalLM", "deepseek_ref": "DeepseekV4ForCausalLM"}
MIN_TRANSFORMERS = "5.27"  # 5.5 lacks this family
KNOWN_AS = {"deepseek_ref": "deepseek_v4"}  # SGLang's copies in FP8

_MOST_STREAMS = 8  # a GPU's program holds all of a token's gates
_SCALING_FACTORS = {(43, 256): 1.5, (61, 384): 2.5}  # of Flash and of Pro, by their layers and experts
# From DeepSeek's spelling to that of transformers in memory. Each works on what the earlier ones have left.
_RENAMES = (
    *((f"^{start}", f"^model.{start}") for start in ("layers.", "norm.", "embed.", "hc_head_", "mtp.")),
    ("^head.", "^lm_head."),
    (".embed.", ".embed_tokens."),
    (".hc_head_", ".hc_head.hc_"),
    (".hc_attn_", ".attn_hc."),
    (".hc_ffn_", ".ffn_hc."),
    (".attn_norm.", ".input_layernorm."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".ffn.", ".mlp."),
    (".gate.bias", ".gate.e_score_correction_bias"),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
    (".attn.", ".self_attn."),
    (".attn_sink", ".sinks"),
    (".wq_a.", ".q_a_proj."),
    (".q_norm.", ".q_a_norm."),
    (".wq_b.", ".q_b_proj."),
    (".wkv.", ".kv_proj."),
    (".wgate.", ".gate_proj."),
    (".wo_a.", ".o_a_proj."),
    (".wo_b.", ".o_b_proj."),
    (".ape", ".position_bias"),
    (".self_attn.norm.", ".self_attn.kv_norm."),
    (".compressor.norm.", ".compressor.kv_norm."),
    (".indexer.compressor.", ".indexer."),
    (".indexer.weights_proj.", ".indexer.scorer.weights_proj."),
    (".self_attn.indexer.", ".self_attn.compressor.indexer."),
)


def completed(settings: dict[str, Any]) -> dict[str, Any]:
    """SGLang's configs leave out the experts' factor, and transformers' default for it is wrong for Pro."""
    if "routed_scaling_factor" in settings:
        return settings
    factor = _SCALING_FACTORS.get((settings.get("num_hidden_layers", 0), settings.get("n_routed_experts", 0)))
    if factor is None:
        raise StartupError("config.json has no routed_scaling_factor, and is neither that of V4-Flash nor of V4-Pro")
    return settings | {"routed_scaling_factor": factor}


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "scoring_func", "sqrtsoftplus")
    parts.require(config, "topk_method", "noaux_tc")
    parts.require(config, "norm_topk_prob", True)
    parts.require(config, "n_shared_experts", 1)
    parts.require(config, "hidden_act", "silu")
    parts.require(config, "mlp_bias", False)
    parts.require(config, "hc_mult", *range(1, _MOST_STREAMS + 1))
    for key in ("hc_sinkhorn_iters", "swiglu_limit"):
        if getattr(config, key) <= 0:
            raise UnsupportedError(key, getattr(config, key))
    branches = []
    for index, layer in parts.layers(config):
        mixer, mlp = parts.pre_norm_layer(
            config, layer, attention(config, index, layer), _experts(config, index, f"{layer}.mlp")
        )
        branches += [
            replace(mixer, streams=_connection(config, f"{layer}.attn_hc.", config.hc_sinkhorn_iters)),
            replace(mlp, streams=_connection(config, f"{layer}.ffn_hc.", config.hc_sinkhorn_iters)),
        ]
    merge = _connection(config, "model.hc_head.hc_", num_rounds=0)
    return parts.decoder(config, branches, merge=merge, renames=_RENAMES, unused=("model.mtp.",))


def _connection(config: parts.Config, prefix: str, num_rounds: int) -> HyperConnection:
    count = config.hc_mult
    num_gates, num_runs = (count * (2 + count), 3) if num_rounds else (count, 1)
    return HyperConnection(
        projection=Vector(f"{prefix}fn", num_gates, (count * config.hidden_size,)),
        biases=Vector(f"{prefix}base", num_gates),
        scales=Vector(f"{prefix}scale", num_runs),
        num_streams=count,
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        num_rounds=num_rounds,
    )


def _experts(config: parts.Config, index: int, module: str) -> Experts:
    count = config.n_routed_experts
    routing = Routing(config.num_experts_per_tok, "sqrt_softplus", scale=config.routed_scaling_factor)
    if config.mlp_layer_types[index] == "hash_moe":
        table = ExpertTable(f"{module}.gate.tid2eid", config.vocab_size, (routing.top_k,), num_experts=count)
        routing = replace(routing, table=table)
    else:
        routing = replace(routing, choice_bias=Vector(f"{module}.gate.e_score_correction_bias", count))
    size = config.moe_intermediate_size
    shared = parts.mlp(config, f"{module}.shared_experts", size)
    experts = parts.experts(config, module, count=count, size=size, routing=routing, shared=shared)
    return changed(experts, Activation, lambda _: Activation(limit=float(config.swiglu_limit)))
