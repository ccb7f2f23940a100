"""Nemotron-H and Nemotron 3. A layer is one branch: Mamba2, attention without rotation, an MLP or experts."""

from dataclasses import replace

from baton.errors import UnsupportedError
from baton.models.architecture import (
    EXPERT,
    Architecture,
    Attention,
    Branch,
    ExpertLatent,
    Experts,
    Linear,
    Mamba2,
    Mlp,
    Norm,
    SquaredRelu,
    Stack,
    Vector,
)
from baton.models.families import mamba2, parts
from baton.models.rope import NO_ROTATION

ARCHITECTURES = {"nemotron_h": "NemotronHForCausalLM"}
MIN_TRANSFORMERS = "5.27"  # 5.5 has other names for the kinds of layer, and no plain MLP

_RENAMES = (("backbone.", "model."), ("model.embeddings.", "model.embed_tokens."))


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "sliding_window", None)
    parts.require(config, "attention_bias", False)
    parts.require(config, "attention_head_dim", config.head_dim, None)
    if "full_attention" not in config.layer_types:
        raise UnsupportedError("layers_block_type", sorted(set(config.layer_types)))
    branches = [
        Branch(_norm(config, f"{layer}.norm"), _body(config, config.layer_types[index], f"{layer}.mixer"))
        for index, layer in parts.layers(config)
    ]
    return parts.decoder(
        config,
        branches,
        norm=_norm(config, "model.norm_f"),
        renames=_RENAMES,
        unused=("mtp.",),
        overflows_float16=True,  # the square of any activation from 256 up does
    )


def _body(config: parts.Config, kind: str, module: str) -> Attention | Mamba2 | Mlp | Experts:
    match kind:
        case "full_attention":  # configs have a `rope_theta`, which the model does not use
            return parts.attention(config, module, module=module, rope=NO_ROTATION)
        case "linear_attention":
            return _mamba(config, module)
        case "mlp":
            return _mlp(config, module)
        case "moe":
            return _experts(config, module)
    raise UnsupportedError("layers_block_type", kind)


def _norm(config: parts.Config, module: str) -> Norm:
    return Norm(Vector(f"{module}.weight", config.hidden_size), config.layer_norm_epsilon)


def _mamba(config: parts.Config, module: str) -> Mamba2:
    parts.require(config, "mamba_hidden_act", "silu")
    parts.require(config, "conv_kernel", *range(1, Mamba2.TAPS + 1))
    return mamba2.mixer(
        config,
        module,
        num_heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        num_groups=config.n_groups,
        state_size=config.ssm_state_size,
        taps=config.conv_kernel,
        eps=config.layer_norm_epsilon,
        bias=config.use_bias,
        convolution_bias=config.use_conv_bias,
    )


def _mlp(config: parts.Config, module: str, size: int | None = None) -> Mlp:
    parts.require(config, "mlp_hidden_act", "relu2")
    inner = size or config.intermediate_size
    up = Linear(f"{module}.up_proj", inner, config.hidden_size, config.mlp_bias)
    down = Linear(f"{module}.down_proj", config.hidden_size, inner, config.mlp_bias)
    return Mlp(None, up, down, SquaredRelu())


def _experts(config: parts.Config, module: str) -> Experts:
    parts.require(config, "mlp_bias", False)
    parts.require(config, "n_shared_experts", 1)
    count = config.n_routed_experts
    hidden = config.hidden_size
    width = config.moe_latent_size or hidden
    routing = parts.grouped_routing(config, module)
    parts.check_routing(routing, count)
    each = _mlp(config, f"{module}.experts.{EXPERT}", config.moe_intermediate_size)
    latent = ExpertLatent(
        narrow=Linear(f"{module}.fc1_latent_proj", width, hidden),
        widen=Linear(f"{module}.fc2_latent_proj", hidden, width),
    )
    return Experts(
        router=Linear(f"{module}.gate", count, hidden),
        routing=routing,
        template=replace(each, up=replace(each.up, depth=width), down=replace(each.down, features=width)),
        stacks=(
            Stack(f"{module}.experts.up_proj", (each.up.module,)),
            Stack(f"{module}.experts.down_proj", (each.down.module,)),
        ),
        shared=_mlp(config, f"{module}.shared_experts", config.moe_shared_expert_intermediate_size),
        latent=latent if config.moe_latent_size else None,
    )
