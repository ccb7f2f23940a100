"""How much of a GPU a vision tower takes. The KV pool is sized to leave that free.

Only a patch's residual stream, queries, keys and values are held for a whole tile. All else is computed a *band* of
consecutive rows at a time.
"""

from baton.config import EngineConfig
from baton.models.architecture import AxisPositions, Linear, Tower, TowerAttention, TowerMlp, parts_of
from baton.models.tensors.sharding import tower_bytes

BAND_PATCHES = 8192  # enough for several waves of a matmul's tiles on an H100
BAND_TOKENS = 512  # of a projector
_MOST_PATCHES = 2**16  # Qwen's image processors allow 2 ** 24 pixels, in patches of 16 by 16
_MOST_AXIS_TOKENS = 1120  # Gemma 4's image processor takes no larger `max_soft_tokens`
_PLACE_BYTES = 64  # a patch's row and column, and four entries of the table of positions with their shares
_SLACK = 2  # torch's allocator keeps the blocks of earlier bands, and not all of them suit a later one


def most_patches(tower: Tower, config: EngineConfig) -> int:
    """Return the patches of the largest tile that a tower keeps room for. A larger one takes memory that is free."""
    per_token = tower.group_side**2
    if isinstance(tower.positions, AxisPositions):
        most = _MOST_AXIS_TOKENS * per_token
    elif any(attention.rope for attention in parts_of(tower, TowerAttention)):
        most = _MOST_PATCHES
    else:  # all tiles have the size of its grid of positions
        most = tower.positions.table.size
    return min(most, config.max_model_len * per_token) if config.max_model_len else most


def qkv_size(tower: Tower) -> int:
    """Count the values of a patch's queries, keys and values, in the widest attention."""
    return max((3 * attention.query.features for attention in parts_of(tower, TowerAttention)), default=0)


def gpu_tower_weight_bytes(tower: Tower, config: EngineConfig) -> int:
    return tower_bytes(tower, _float_bytes(config))


def gpu_tower_scratch_bytes(tower: Tower, config: EngineConfig) -> int:
    """Estimate from above what a tower allocates beside its weights."""
    width = _float_bytes(config)
    size = tower.hidden_size
    num_patches = most_patches(tower, config)
    head_dim = max((attention.head_dim for attention in parts_of(tower, TowerAttention)), default=0)
    held = num_patches * (4 * size + width * qkv_size(tower))
    inputs = num_patches * (3 * tower.patches.side**2 + 4 * head_dim + _PLACE_BYTES)  # pixels, angles and places

    # A pixel passes through an index of 8 bytes and three copies. An MLP holds its gates and ups, and rows in float32.
    embedding = tower.patches.matrix.depth * (8 + 3 * width) + 4 * size
    inner = max((mlp.up.features for mlp in parts_of(tower.branches, TowerMlp)), default=0)
    branch = width * max(2 * inner, qkv_size(tower)) + (8 + width) * size
    of_patches = min(num_patches, BAND_PATCHES) * max(embedding, branch)

    projectors = tower.projector, *(feature.projector for feature in tower.deep_features)
    widest = max([tower.group_side**2 * size, *(linear.features for linear in parts_of(projectors, Linear))])
    of_tokens = min(num_patches // tower.group_side**2, BAND_TOKENS) * 4 * 4 * widest  # four float32 rows at most
    return held + inputs + _SLACK * (of_patches + of_tokens)


def _float_bytes(config: EngineConfig) -> int:
    return 4 if config.compute_dtype == "float32" else 2
