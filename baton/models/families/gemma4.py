"""Gemma 4. Its full layers have wider heads than its windows, and may take their keys as values.

Each layer ends by scaling the residual stream. A layer with experts has an MLP beside them, with norms of its own.
"""

from dataclasses import replace
from typing import Any

from baton.models.architecture import NO_WINDOW, Architecture, Attention, Beside, Branch, Norm, Routing, Vector, changed
from baton.models.families import gemma4_tower, parts, towers
from baton.models.images.processing import ImageProcessing

ARCHITECTURES = {"gemma4_text": "Gemma4ForCausalLM", "gemma4": "Gemma4ForConditionalGeneration"}
IMAGE_PROCESSORS = {"gemma4": ImageProcessing("gemma4.image_processing_pil_gemma4", "Gemma4ImageProcessorPil")}
MIN_TRANSFORMERS = "5.27"  # its config has no `per_layer_config` in 5.5

_ACTIVATION_KEY = "hidden_activation"
_TOWER_MODULES = "vision_tower", "embed_vision"


def describe(config: parts.Config) -> Architecture:
    parts.require(config, "hidden_size_per_layer_input", 0, None)
    parts.require(config, "num_kv_shared_layers", 0)
    parts.require(config, "attn_logit_softcapping", None)
    parts.require(config, "use_bidirectional_attention", None, "vision")
    branches = []
    for index, layer in parts.layers(config):
        own = config.per_layer_config[index]
        before, after = (parts.norm(own, f"{layer}.{name}_layernorm") for name in ("input", "post_attention"))
        branches += [Branch(before, _attention(own, index, layer), after), _feed_forward(own, layer)]
    return parts.decoder(
        config,
        branches,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
        renames=(*parts.WITHOUT_VISION, (".moe.experts.", ".experts.")),  # the last is in some quantized copies
        unused=parts.towers(*_TOWER_MODULES, "audio_tower", "embed_audio"),
        overflows_float16=True,
    )


def processor_settings(config: parts.Config) -> dict[str, Any]:
    vision = config.vision_config
    return {"do_resize": True, "patch_size": vision.patch_size, "pooling_kernel_size": vision.pooling_kernel_size}


def with_tower(config: parts.Config, model: Architecture) -> Architecture:
    if config.get_text_config().use_bidirectional_attention == "vision":  # the full layers stay causal even then
        model = changed(model, Attention, lambda each: replace(each, sees_whole_tile=each.window != NO_WINDOW))
    return towers.attached(model, gemma4_tower.describe(config, model.hidden_size), *_TOWER_MODULES)


def _attention(config: parts.Config, index: int, layer: str) -> Attention:
    kind = config.layer_types[index]
    attention = parts.attention(
        config,
        layer,
        head_norms=True,
        rope=parts.ropes_by_layer_type(config)[kind],
        window=parts.window(config, index),
        scale=1.0,
        norms_values=True,
    )
    takes_keys_as_values = config.attention_k_eq_v and kind == "full_attention"
    return replace(attention, value=attention.key) if takes_keys_as_values else attention


def _feed_forward(config: parts.Config, layer: str) -> Branch:
    def norm(place: str, end: str = "") -> Norm:
        return parts.norm(config, f"{layer}.{place}_feedforward_layernorm{end}")

    mlp = parts.mlp(config, f"{layer}.mlp", activation_key=_ACTIVATION_KEY)
    stream_scale = Vector(f"{layer}.layer_scalar", 1)
    if not config.enable_moe_block:
        return Branch(norm("pre"), mlp, norm("post"), stream_scale=stream_scale)
    experts = parts.experts(
        config,
        layer,
        count=config.num_experts,
        size=config.moe_intermediate_size,
        routing=Routing(
            config.top_k_experts, expert_scales=Vector(f"{layer}.router.per_expert_scale", config.num_experts)
        ),
        router="router.proj",
        activation_key=_ACTIVATION_KEY,
    )
    router_gains = Vector(f"{layer}.router.scale", config.hidden_size)
    beside = Beside(
        before_mlp=norm("pre"),
        mlp=mlp,
        after_mlp=norm("post", "_1"),
        before_router=Norm(router_gains, config.rms_norm_eps, scale=config.hidden_size**-0.5),
        after_experts=norm("post", "_2"),
    )
    return Branch(norm("pre", "_2"), experts, norm("post"), beside=beside, stream_scale=stream_scale)
