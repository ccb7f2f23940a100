"""Gemma 3: norms after each branch as well as before, and a rope for each kind of layer."""

from dataclasses import replace
from functools import partial
from typing import Any

from baton.errors import UnsupportedError
from baton.models.architecture import Architecture, Attention, Branch, Norm, PlainMatrix, Projector, Vector, changed
from baton.models.families import parts, towers
from baton.models.images.processing import ImageProcessing

ARCHITECTURES = {"gemma3_text": "Gemma3ForCausalLM", "gemma3": "Gemma3ForConditionalGeneration"}
IMAGE_PROCESSORS = {"gemma3": ImageProcessing("gemma3.image_processing_pil_gemma3", "Gemma3ImageProcessorPil")}

_TOWER_MODULES = "vision_tower", "multi_modal_projector"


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
        unused=parts.towers(*_TOWER_MODULES),
        overflows_float16=True,
    )


def processor_settings(config: parts.Config) -> dict[str, Any]:
    side = config.vision_config.image_size
    return {"do_resize": True, "size": {"height": side, "width": side}}


def with_tower(config: parts.Config, model: Architecture) -> Architecture:
    vision = config.vision_config
    module = "model.multi_modal_projector"
    projection = Vector(f"{module}.mm_input_projection_weight", vision.hidden_size, (model.hidden_size,))
    projector = Projector(
        averages=True,
        group_norm=Norm(Vector(f"{module}.mm_soft_emb_norm.weight", vision.hidden_size), vision.layer_norm_eps, 1.0),
        body=PlainMatrix(projection, transposed=True),
    )
    grid_side = vision.image_size // vision.patch_size
    group_side, rest = divmod(grid_side, towers.square_root("mm_tokens_per_image", config.mm_tokens_per_image))
    if rest:
        raise UnsupportedError(f"mm_tokens_per_image, with {grid_side**2} patches,", config.mm_tokens_per_image)
    tower = towers.siglip(config, "model.vision_tower", group_side, projector)
    model = changed(model, Attention, lambda attention: replace(attention, sees_whole_tile=True))
    model = towers.attached(model, tower, *_TOWER_MODULES, unused=towers.unused_in_siglip("model.vision_tower"))
    # The published checkpoints, and transformers 5.5, have one more module around the tower.
    return replace(model, renames=(*model.renames, (".vision_tower.vision_model.", ".vision_tower.")))
