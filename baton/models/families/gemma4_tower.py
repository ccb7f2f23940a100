"""Gemma 4's vision tower. Its layers are those of a Gemma, and it reads an image as one tile of any proportions."""

from baton.models.architecture import (
    AxisPositions,
    BareNorm,
    Linear,
    PatchEmbedding,
    PlainMatrix,
    Projector,
    Standardizing,
    Tower,
    TowerAttention,
    TowerBranch,
    TowerMlp,
    Vector,
)
from baton.models.families import parts, towers

_MODULE = "model.vision_tower"


def describe(config: parts.Config, text_size: int) -> Tower:
    vision = config.vision_config
    parts.require(vision, "use_clipped_linears", False)
    parts.require(vision, "num_key_value_heads", vision.num_attention_heads)
    parts.require(vision, "attention_bias", False, None)
    parts.require(vision, "global_head_dim", parts.head_dim(vision), None)
    size = vision.hidden_size
    side = vision.patch_size
    layers = [f"{_MODULE}.encoder.layers.{index}" for index in range(vision.num_hidden_layers)]
    patch_matrix = PlainMatrix(Vector(f"{_MODULE}.patch_embedder.input_proj.weight", size, (3 * side * side,)))
    table = Vector(f"{_MODULE}.patch_embedder.position_embedding_table", 2, (vision.position_embedding_size, size))
    standardizing = Standardizing(Vector(f"{_MODULE}.std_bias", size), Vector(f"{_MODULE}.std_scale", size))
    return Tower(
        token_id=config.image_token_id,
        patches=PatchEmbedding(patch_matrix, side, channels_last=True, centers=True),
        positions=AxisPositions(table),
        branches=tuple(branch for layer in layers for branch in _layer(vision, layer)),
        group_side=vision.pooling_kernel_size,
        projector=Projector(
            averages=True,
            scale=size**0.5,
            standardizing=standardizing if vision.standardize else None,
            group_norm=BareNorm(size, vision.rms_norm_eps),
            body=Linear("model.embed_vision.embedding_projection", text_size, size),
        ),
    )


def _layer(vision: parts.Config, layer: str) -> list[TowerBranch]:
    def linear(name: str, features: int, depth: int) -> Linear:
        return Linear(f"{layer}.{name}_proj.linear", features, depth)

    size = vision.hidden_size
    inner = vision.intermediate_size
    head_dim = parts.head_dim(vision)
    width = vision.num_attention_heads * head_dim
    attention = TowerAttention(
        query=linear("self_attn.q", width, size),
        key=linear("self_attn.k", width, size),
        value=linear("self_attn.v", width, size),
        out=linear("self_attn.o", size, width),
        head_dim=head_dim,
        scale=1.0,
        rope=towers.grid_rope(vision, head_dim, splits_head=True),
        query_norm=parts.norm(vision, f"{layer}.self_attn.q_norm", head_dim),
        key_norm=parts.norm(vision, f"{layer}.self_attn.k_norm", head_dim),
        value_norm=BareNorm(head_dim, vision.rms_norm_eps),
    )
    mlp = TowerMlp(
        gate=linear("mlp.gate", inner, size),
        up=linear("mlp.up", inner, size),
        down=linear("mlp.down", size, inner),
        gelu=towers.gelu(vision, "hidden_activation"),
    )
    before, after, before_mlp, after_mlp = (
        parts.norm(vision, f"{layer}.{name}_layernorm")
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
    )
    return [TowerBranch(before, attention, after), TowerBranch(before_mlp, mlp, after_mlp)]
