"""Granite 4: Granite 3 with Mamba2 in place of most attention, and an MLP that every token takes beside any experts."""

from dataclasses import replace

from baton.models.architecture import Architecture, Attention, Experts, Mamba2, Mlp
from baton.models.families import granite, mamba2, parts
from baton.models.rope import NO_ROTATION

ARCHITECTURES = {"granitemoehybrid": "GraniteMoeHybridForCausalLM"}


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "position_embedding_type", "nope", "rope", None)
    parts.require(config, "normalization_function", "rmsnorm")
    branches = []
    for index, layer in parts.layers(config):
        mixer = _attention(config, layer) if parts.attends(config, index) else _mamba(config, layer)
        branches += parts.pre_norm_layer(config, layer, mixer, _feed_forward(config, layer), config.residual_multiplier)
    return granite.decoder(config, branches)


def _attention(config: parts.Config, layer: str) -> Attention:
    rope = None if config.position_embedding_type == "rope" else NO_ROTATION
    return parts.attention(config, layer, rope=rope, scale=config.attention_multiplier)


def _mamba(config: parts.Config, layer: str) -> Mamba2:
    parts.require(config, "hidden_act", "silu")
    parts.require(config, "mamba_d_conv", *range(1, Mamba2.TAPS + 1))
    return mamba2.mixer(
        config,
        f"{layer}.mamba",
        num_heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        num_groups=config.mamba_n_groups,
        state_size=config.mamba_d_state,
        taps=config.mamba_d_conv,
        eps=config.rms_norm_eps,
        bias=config.mamba_proj_bias,
        convolution_bias=config.mamba_conv_bias,
    )


def _feed_forward(config: parts.Config, layer: str) -> Mlp | Experts:
    module = f"{layer}.shared_mlp"
    shared = parts.mlp(config, module, config.shared_intermediate_size, ("gate", "up", "output_linear"))
    gate, up = parts.fused(f"{module}.input_linear", *shared.gate_and_up)
    shared = replace(shared, gate=gate, up=up)
    return replace(granite.experts(config, layer), shared=shared) if config.num_local_experts else shared
