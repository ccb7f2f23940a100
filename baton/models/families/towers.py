"""The vision towers that several families share. Each function takes the config of the whole model."""

from dataclasses import replace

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
    head_dim = size // vision.num_attention_heads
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
    if grid_side % group_side:
        raise UnsupportedError(f"vision_config's image_size, with groups of {group_side} patches,", vision.image_size)
    return Tower(
        token_id=config.image_token_id,
        patches=PatchEmbedding(convolution(f"{module}.embeddings.patch_embedding", size, 3, side, side), side),
        positions=GridPositions(Vector(f"{module}.embeddings.position_embedding.weight", grid_side**2, (size,))),
        branches=tuple(branches),
        group_side=group_side,
        projector=replace(projector, patch_norm=layer_norm(f"{module}.post_layernorm", size, eps)),
    )


def with_qwen_tower(config: parts.Config, model: Architecture, has_deep_features: bool) -> Architecture:
    """Add the tower of Qwen3-VL or Qwen3.5, and give the language model's rope its three axes."""
    vision = config.vision_config
    parts.require(vision, "in_channels", 3)
    parts.require(vision, "out_hidden_size", model.hidden_size)
    size = vision.hidden_size
    side = vision.patch_size
    frames = vision.temporal_patch_size
    module = "model.visual"
    deep_layers = vision.deepstack_visual_indexes if has_deep_features else []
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
    sections = config.get_text_config().rope_parameters.get("mrope_section", usual_sections)
    return replace(changed(model, Rope, lambda rope: rope.with_axes(sections)), tower=tower)


def _qwen_layer(vision: parts.Config, layer: str) -> list[TowerBranch]:
    size = vision.hidden_size
    head_dim = size // vision.num_heads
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
