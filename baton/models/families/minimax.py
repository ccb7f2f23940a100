"""MiniMax M2: queries and keys are normalized over all heads together, and experts are chosen by sigmoid scores."""

from baton.errors import UnsupportedError
from baton.models.architecture import Architecture, Experts, Routing, Vector
from baton.models.families import parts

ARCHITECTURES = {"minimax_m2": "MiniMaxM2ForCausalLM"}
MIN_TRANSFORMERS = "5.27"  # 5.5 ignores `rotary_dim`, and so would rotate whole heads

_FULL_ATTENTION = 1  # in `attn_type_list`


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "use_qk_norm", True)
    parts.require(config, "qk_norm_type", "per_layer")
    parts.require(config, "scoring_func", "sigmoid")
    parts.require(config, "use_routing_bias", True)
    parts.require(config, "shared_intermediate_size", 0, None)
    parts.require(config, "sliding_window", None)
    if others := set(getattr(config, "attn_type_list", None) or ()) - {_FULL_ATTENTION}:
        raise UnsupportedError("attn_type_list", others.pop())
    branches = []
    for _, layer in parts.layers(config):
        attention = parts.attention(config, layer, bias=False, **parts.norms_over_all_heads(config, layer))
        branches += parts.pre_norm_layer(config, layer, attention, _experts(config, f"{layer}.mlp"))
    unused = parts.drafting_layers(config, count_key="num_mtp_modules")
    return parts.decoder(config, branches, renames=((".block_sparse_moe.", ".mlp."),), unused=unused)


def _experts(config: parts.Config, module: str) -> Experts:
    count = config.num_local_experts
    choice_bias = Vector(f"{module}.e_score_correction_bias", count)
    return parts.experts(
        config,
        module,
        count=count,
        size=config.intermediate_size,
        routing=Routing(config.num_experts_per_tok, "sigmoid", choice_bias=choice_bias),
        names=("w1", "w3", "w2"),
    )
