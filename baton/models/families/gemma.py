"""Gemma 3's text model: norms after each branch as well as before, and a rope for each kind of layer."""

from functools import partial

from baton.models.architecture import Architecture, Branch
from baton.models.families import parts

ARCHITECTURES = {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"}


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "final_logit_softcapping", None)
    parts.require(config, "attn_logit_softcapping", None)
    parts.require(config, "use_bidirectional_attention", False, None)
    norm = partial(parts.norm, config, offset=1.0)
    branches = []
    for index, layer in parts.layers(config):
        attention = parts.attention(
            config,
            layer,
            window=parts.window(config, index),
            rope=config.rope_parameters[config.layer_types[index]],
            scale=config.query_pre_attn_scalar**-0.5,
            query_norm=norm(f"{layer}.self_attn.q_norm", config.head_dim),
            key_norm=norm(f"{layer}.self_attn.k_norm", config.head_dim),
        )
        mlp = parts.mlp(config, f"{layer}.mlp", activation_key="hidden_activation")
        branches += [
            Branch(norm(f"{layer}.input_layernorm"), attention, norm(f"{layer}.post_attention_layernorm")),
            Branch(norm(f"{layer}.pre_feedforward_layernorm"), mlp, norm(f"{layer}.post_feedforward_layernorm")),
        ]
    return parts.decoder(
        config,
        branches,
        norm=norm("model.norm"),
        embedding_scale=config.hidden_size**0.5,
        renames=parts.WITHOUT_VISION,
        unused=parts.towers("vision_tower", "multi_modal_projector"),
        overflows_float16=True,
    )
