"""Tiny checkpoints of text models beside towers for images or audio, written by transformers."""

from functools import partial

import torch
import transformers

from tests.support.models import FAMILIES, load_reference, save_tiny_model

_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_AUDIO_TOWER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8}
_QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 72}
_QWEN3_VL = {"vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}}


def _with_three_axes(head_dim):
    sections = {"mrope_section": [head_dim // 2 - 4, 2, 2], "mrope_interleaved": True}
    return {"head_dim": head_dim, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **sections}}


def save_wrapped(folder, model_type, text, settings, text_type=None):
    """`text` is for `save_tiny_model`, and `settings` for the wrapper, which may give its text model another type."""
    alone = load_reference(save_tiny_model(folder, **text))
    text_config = alone.config.to_dict() | {"model_type": text_type or alone.config.model_type, "architectures": None}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config, tie_word_embeddings=alone.config.tie_word_embeddings, **settings
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(alone.model.state_dict())
    model.lm_head.load_state_dict(alone.lm_head.state_dict())
    model.to(torch.bfloat16).save_pretrained(folder)
    return str(folder)


def _wrapped(model_type, text, settings, text_type=None):
    return partial(save_wrapped, model_type=model_type, text=text, settings=settings, text_type=text_type)


_OTHER_SIZES = {"hidden_size": 40, "intermediate_size": 52, "num_attention_heads": 4, "num_key_value_heads": 4}
_QWEN3_MOE = FAMILIES["qwen3-moe"] | {"norm_topk_prob": True}
WITH_VISION = {  # each saves a checkpoint in a folder
    "gemma3-with-vision": _wrapped(
        "gemma3", FAMILIES["gemma3"], {"vision_config": _TOWER | {"image_size": 28}, "mm_tokens_per_image": 4}
    ),
    "qwen3.5-with-vision": _wrapped("qwen3_5", FAMILIES["qwen3.5"], {"vision_config": _QWEN_TOWER}),
    "gemma4-with-vision": _wrapped(
        "gemma4",
        FAMILIES["gemma4-moe"] | {"use_bidirectional_attention": "vision"},
        {"vision_config": _TOWER | {"num_key_value_heads": 1, "head_dim": 8}, "audio_config": _AUDIO_TOWER},
    ),
    "qwen3-vl": _wrapped("qwen3_vl", FAMILIES["qwen3"] | _with_three_axes(40), _QWEN3_VL, "qwen3_vl_text"),
    "qwen3-vl-tied": _wrapped(
        "qwen3_vl",
        FAMILIES["qwen3"] | _OTHER_SIZES | _with_three_axes(64) | {"tie_word_embeddings": True},
        _QWEN3_VL,
        "qwen3_vl_text",
    ),
    "qwen3-vl-moe": _wrapped("qwen3_vl_moe", _QWEN3_MOE | _with_three_axes(12), _QWEN3_VL, "qwen3_vl_moe_text"),
    "qwen3-vl-few-experts": _wrapped(
        "qwen3_vl_moe",
        _QWEN3_MOE | _OTHER_SIZES | _with_three_axes(36) | {"num_experts": 6, "mlp_only_layers": []},
        _QWEN3_VL,
        "qwen3_vl_moe_text",
    ),
    "mistral-small-3": _wrapped("mistral3", FAMILIES["mistral"], {"vision_config": _TOWER}),
    "mistral-small-3-tied": _wrapped(
        "mistral3",
        FAMILIES["mistral-sliding"] | _OTHER_SIZES | {"tie_word_embeddings": True},
        {"vision_config": _TOWER},
    ),
}
