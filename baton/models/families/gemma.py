"""Gemma 3: norms after each branch as well as before, and a rope for each kind of layer."""

import math
from dataclasses import replace
from functools import partial

from baton.models.architecture import Architecture, Attention, Branch, Norm, PlainMatrix, Projector, Vector, changed
from baton.models.families import parts, towers
from baton.models.images.processing import ImageProcessing

ARCHITECTURES = {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"}
IMAGE_PROCESSORS = {"gemma3": ImageProcessing("gemma3.image_processing_pil_gemma3", "Gemma3ImageProcessorPil")}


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


def with_tower(config: parts.Config, model: Architecture) -> Architecture:
    vision = config.vision_config
    module = "model.multi_modal_projector"
    projection = Vector(f"{module}.mm_input_projection_weight", vision.hidden_size, (model.hidden_size,))
    projector = Projector(
        averages=True,
        group_norm=Norm(Vector(f"{module}.mm_soft_emb_norm.weight", vision.hidden_size), vision.layer_norm_eps, 1.0),
        body=PlainMatrix(projection, transposed=True),
    )
    group_side = vision.image_size // vision.patch_size // math.isqrt(config.mm_tokens_per_image)
    return replace(
        changed(model, Attention, lambda attention: replace(attention, sees_whole_tile=True)),
        tower=towers.siglip(config, "model.vision_tower", group_side, projector),
        renames=(
            *model.renames,
            ("^vision_tower.", "^model.vision_tower."),
            ("^multi_modal_projector.", "^model.multi_modal_projector."),
            (".vision_tower.vision_model.", ".vision_tower."),
        ),
    )
