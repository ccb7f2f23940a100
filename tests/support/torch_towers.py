"""The torch-level vision tower on its own, and the published towers' shapes with random weights."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
import transformers

from baton.config import EngineConfig
from baton.engine.torch.rank import RunnerSpec
from baton.engine.torch.tower.encoder import TorchImageEncoder
from baton.models.configs import architecture_of
from baton.models.images.vision import with_tower
from baton.models.tensors.weights import Weights
from tests.support.gpus import with_random_weights
from tests.support.models import skip_with_old_transformers
from tests.support.torch_ranks import PLAIN_KERNELS
from tests.support.vision import VISION_FAMILIES, draw_picture

_SO400M = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
_SIGLIP = {**_SO400M, "num_hidden_layers": 27, "num_attention_heads": 16}
_QWEN = {**_SO400M, "depth": 27, "num_heads": 16, "num_position_embeddings": 2304}
_SMOL = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
_SMALL_QWEN = {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "deepstack_visual_indexes": [5, 11, 17]}
_GEMMA4 = {"num_key_value_heads": 16, "head_dim": 72, "position_embedding_size": 10_240, "standardize": True}
# The family, the language model's size, the tower's config, and what else the config says of images.
REAL_TOWERS = {
    "smolvlm-256m": ("smolvlm", 576, _SIGLIP | _SMOL | {"image_size": 512}, {"scale_factor": 4}),
    "qwen3-vl-2b": ("qwen3-vl", 2048, _QWEN | _SMALL_QWEN | {"out_hidden_size": 2048}, {}),
    "qwen3-vl-8b": ("qwen3-vl", 4096, _QWEN | {"out_hidden_size": 4096, "deepstack_visual_indexes": [8, 16, 24]}, {}),
    "qwen3.5-27b": ("qwen3.5", 5120, _QWEN | {"out_hidden_size": 5120}, {}),
    "gemma3-27b": ("gemma3", 5376, _SIGLIP | {"image_size": 896, "patch_size": 14}, {"mm_tokens_per_image": 256}),
    "gemma4-26b": ("gemma4", 2816, _SIGLIP | _GEMMA4, {}),
}


def with_real_tower(name, num_layers=None):
    """Return a language model of tiny layers with one of `REAL_TOWERS`, or with only that tower's first layers."""
    family, text_size, vision, others = REAL_TOWERS[name]
    chosen = VISION_FAMILIES[family]
    skip_with_old_transformers(chosen.model_type)
    text = chosen.config["text_config"] | {"hidden_size": text_size}
    settings = chosen.config | others | {"text_config": text, "vision_config": dict(vision), "image_token_id": 5}
    config = transformers.AutoConfig.for_model(chosen.model_type, **settings)
    model = with_tower(config, architecture_of(config))
    if num_layers:
        branches = model.tower.branches[: 2 * num_layers]
        deep = tuple(replace(each, after_tower_branch=1) for each in model.tower.deep_features[:1])
        model = replace(model, tower=replace(model.tower, branches=branches, deep_features=deep))
    return with_random_weights(model)


def torch_tower(model, kernels=PLAIN_KERNELS, device="cpu", **settings):
    """Return a context with the model's tower, and no decoder beside it."""
    config = EngineConfig(**{"compute_dtype": "float32"} | settings)
    spec = RunnerSpec(model, config, (device,), kernels)
    return closing(TorchImageEncoder(model.architecture.tower, spec, Weights(model)))


def tile_of(tower, num_rows, num_columns, seed=0):
    """Draw a tile that becomes so many rows and columns of tokens."""
    return np.asarray(draw_picture(seed, num_columns * tower.token_side, num_rows * tower.token_side))


@torch.no_grad()
def reference_features(reference, pixels):
    """Return what transformers makes of one tile, as [tokens, levels, size]."""
    model = reference.model
    unsplit = {"do_image_splitting": False} if model.config.model_type == "idefics3" else {}
    inputs = reference.processor.image_processor([[pixels.copy()]], do_resize=False, return_tensors="pt", **unsplit)
    names = "pixel_values", "image_grid_thw", "image_position_ids"
    outputs = model.model.get_image_features(**{name: inputs[name] for name in names if name in inputs})
    levels = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or [])]
    return torch.stack([torch.cat(tuple(level)).flatten(0, -2) for level in levels], 1).numpy()
