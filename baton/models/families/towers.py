"""The vision towers that several families share. Each function takes the config of the whole model."""

import math
from dataclasses import replace
from typing import Any

from baton.errors import UnsupportedError
from baton.models.architecture import (
    Architecture,
    DeepFeature,
    Gelu,
    GridPositions,
    GridRope,
    LayerNorm,
    Linear,
    PatchEmbedding,
    PlainMatrix,
    Projector,
    Tower,
    TowerAttention,
    TowerBranch,
    TowerMlp,
    Vector,
    changed,
)
from baton.models.families import parts
from baton.models.images.processing import ImageProcessing
from baton.models.rope import Rope

QWEN_PROCESSOR = ImageProcessing("qwen2_vl.image_processing_pil_qwen2_vl", "Qwen2VLImageProcessorPil")

_GELUS: dict[str, Gelu] = {"gelu_pytorch_tanh": "tanh", "gelu": "erf"}
_QWEN_EPS = 1e-6  # its config has no key for this


def attached(model: Architecture, tower: Tower, *modules: str, unused: tuple[str, ...] = ()) -> Architecture:
    """Give the model a tower, which lies in `modules` of `model`. Their tensors are then read, all but the `unused`."""
    if tower.token_id not in range(model.vocab_size):
        raise UnsupportedError(f"image_token_id, with {model.vocab_size} tokens,", tower.token_id)
    skipped_before = parts.towers(*modules)
    return replace(
        model,
        tower=replace(tower, name_starts=tuple(f"model.{module}." for module in modules)),
        renames=(*model.renames, *((f"^{module}.", f"^model.{module}.") for module in modules)),
        unused=(*(start for start in model.unused if start not in skipped_before), *unused),
    )


def square_root(key: str, count: int) -> int:
    """Return the side of a square of `count` things."""
    if math.isqrt(count) ** 2 != count:
        raise UnsupportedError(f"{key}, which must be a square,", count)
    return math.isqrt(count)


def gelu(config: parts.Config, key: str = "hidden_act") -> Gelu:
    parts.require(config, key, *_GELUS)
    return _GELUS[getattr(config, key)]


def layer_norm(module: str, size: int, eps: float) -> LayerNorm:
    return LayerNorm(Vector(f"{module}.weight", size), Vector(f"{module}.bias", size), eps)


def convolution(module: str, size: int, *shape: int) -> PlainMatrix:
    return PlainMatrix(Vector(f"{module}.weight", size, shape), Vector(f"{module}.bias", size))


def grid_rope(vision: parts.Config, head_dim: int, splits_head: bool = False) -> GridRope:
    parameters = getattr(vision, "rope_parameters", None) or {}
    if parameters.get("rope_type", "axial") not in ("axial", "default"):
        raise UnsupportedError("vision_config's rope_type", parameters["rope_type"])
    if head_dim % 4:
        raise UnsupportedError("vision_config's head_dim", head_dim)
    return GridRope(parameters.get("rope_theta", 10_000.0), splits_head)


def siglip(config: parts.Config, module: str, group_side: int, projector: Projector) -> Tower:
    """SigLIP, which SmolVLM and Gemma 3 have. Its last norm becomes the projector's first."""
    vision = config.vision_config
    parts.require(vision, "num_channels", 3)
    size = vision.hidden_size
    eps = vision.layer_norm_eps
    head_dim = _head_dim(vision, "num_attention_heads")
    branches = []
    for index in range(vision.num_hidden_layers):
        layer = f"{module}.encoder.layers.{index}"
        query, key, value, out = (
            Linear(f"{layer}.self_attn.{name}_proj", size, size, bias=True) for name in ("q", "k", "v", "out")
        )
        attention = TowerAttention(query, key, value, out, head_dim=head_dim, scale=head_dim**-0.5)
        mlp = _mlp(f"{layer}.mlp.fc", (size, vision.intermediate_size, size), gelu(vision))
        branches += [
            TowerBranch(layer_norm(f"{layer}.layer_norm1", size, eps), attention),
            TowerBranch(layer_norm(f"{layer}.layer_norm2", size, eps), mlp),
        ]
    side = vision.patch_size
    grid_side = vision.image_size // side
    if not group_side or grid_side % group_side:
        raise UnsupportedError(f"vision_config's image_size, with groups of {group_side} patches,", vision.image_size)
    return Tower(
        token_id=config.image_token_id,
        patches=PatchEmbedding(convolution(f"{module}.embeddings.patch_embedding", size, 3, side, side), side),
        positions=GridPositions(Vector(f"{module}.embeddings.position_embedding.weight", grid_side**2, (size,))),
        branches=tuple(branches),
        group_side=group_side,
        projector=replace(projector, patch_norm=layer_norm(f"{module}.post_layernorm", size, eps)),
    )


def unused_in_siglip(module: str) -> tuple[str, ...]:
    """Return the head that pools a whole image, which no language model reads, and a buffer of older checkpoints."""
    return f"{module}.head.", f"{module}.embeddings.position_ids"


def qwen_processor_settings(config: parts.Config) -> dict[str, Any]:
    vision = config.vision_config
    return {
        "do_resize": True,
        "patch_size": vision.patch_size,
        "merge_size": vision.spatial_merge_size,
        "temporal_patch_size": vision.temporal_patch_size,
    }


def with_qwen_tower(config: parts.Config, model: Architecture, has_deep_features: bool) -> Architecture:
    """Add the tower of Qwen3-VL or Qwen3.5, and give the language model's rope its three axes."""
    vision = config.vision_config
    parts.require(vision, "in_channels", 3)
    parts.require(vision, "out_hidden_size", model.hidden_size)
    square_root("num_position_embeddings", vision.num_position_embeddings)
    if not has_deep_features:
        parts.require(vision, "deepstack_visual_indexes", [], (), None)
    size = vision.hidden_size
    side = vision.patch_size
    frames = vision.temporal_patch_size
    module = "model.visual"
    deep_layers = list(vision.deepstack_visual_indexes) if has_deep_features else []
    tower = Tower(
        token_id=config.image_token_id,
        patches=PatchEmbedding(convolution(f"{module}.patch_embed.proj", size, 3, frames, side, side), side, frames),
        positions=GridPositions(Vector(f"{module}.pos_embed.weight", vision.num_position_embeddings, (size,))),
        branches=tuple(
            each for index in range(vision.depth) for each in _qwen_layer(vision, f"{module}.blocks.{index}")
        ),
        group_side=vision.spatial_merge_size,
        projector=_qwen_merger(vision, f"{module}.merger", norms_groups=False),
        # A layer is two branches, in the tower and in the language model.
        deep_features=tuple(
            DeepFeature(
                after_tower_branch=2 * layer + 1,
                projector=_qwen_merger(vision, f"{module}.deepstack_merger_list.{index}", norms_groups=True),
                after_model_branch=2 * index + 1,
            )
            for index, layer in enumerate(deep_layers)
        ),
    )
    if deep_layers != sorted(set(deep_layers)) or not set(deep_layers) <= set(range(vision.depth)):
        raise UnsupportedError("deepstack_visual_indexes", deep_layers)
    if 2 * len(deep_layers) > len(model.branches):
        raise UnsupportedError("deepstack_visual_indexes, with fewer layers of text,", deep_layers)
    usual_sections = [24, 20, 20] if has_deep_features else [11, 11, 10]
    sections = _rope_sections(config.get_text_config().rope_parameters, usual_sections)
    return attached(changed(model, Rope, lambda rope: rope.with_axes(sections)), tower, "visual")


def _rope_sections(parameters: dict[str, Any], usual: list[int]) -> list[int]:
    """Return how many of the rope's frequencies belong to time, to the row and to the column."""
    if not parameters.get("mrope_interleaved", True):
        raise UnsupportedError("mrope_interleaved", parameters["mrope_interleaved"])
    sections: list[int] = parameters.get("mrope_section", usual)
    if len(sections) != 3:
        raise UnsupportedError("mrope_section", sections)
    return sections


def _head_dim(vision: parts.Config, key: str) -> int:
    num_heads = getattr(vision, key)
    if vision.hidden_size % num_heads:
        raise UnsupportedError(f"vision_config's {key}", num_heads)
    return int(vision.hidden_size // num_heads)


def _qwen_layer(vision: parts.Config, layer: str) -> list[TowerBranch]:
    size = vision.hidden_size
    head_dim = _head_dim(vision, "num_heads")
    query, key, value = parts.fused(f"{layer}.attn.qkv", *[Linear("", size, size, bias=True)] * 3)
    out = Linear(f"{layer}.attn.proj", size, size, bias=True)
    rope = grid_rope(vision, head_dim)
    attention = TowerAttention(query, key, value, out, head_dim=head_dim, scale=head_dim**-0.5, rope=rope)
    mlp = _mlp(f"{layer}.mlp.linear_fc", (size, vision.intermediate_size, size), gelu(vision))
    return [
        TowerBranch(layer_norm(f"{layer}.norm1", size, _QWEN_EPS), attention),
        TowerBranch(layer_norm(f"{layer}.norm2", size, _QWEN_EPS), mlp),
    ]


def _qwen_merger(vision: parts.Config, module: str, norms_groups: bool) -> Projector:
    group_size = vision.hidden_size * vision.spatial_merge_size**2
    mlp = _mlp(f"{module}.linear_fc", (group_size, group_size, vision.out_hidden_size), "erf")
    if norms_groups:
        return Projector(group_norm=layer_norm(f"{module}.norm", group_size, _QWEN_EPS), body=mlp)
    return Projector(patch_norm=layer_norm(f"{module}.norm", vision.hidden_size, _QWEN_EPS), body=mlp)


def _mlp(start: str, sizes: tuple[int, int, int], activation: Gelu) -> TowerMlp:
    """Its modules' names are `start` with 1 and 2. The sizes are those of its inputs, its inside and its outputs."""
    depth, inner, features = sizes
    return TowerMlp(Linear(f"{start}1", inner, depth, True), Linear(f"{start}2", features, inner, True), activation)
