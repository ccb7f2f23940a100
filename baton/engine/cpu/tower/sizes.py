"""The types in which a CPU computes a tower, and the memory that it then needs. This module imports no kernel."""

import math
from dataclasses import replace

from baton.config import EngineConfig
from baton.models.architecture import Linear, Tower, TowerAttention, TowerMlp, parts_of
from baton.models.formats.encodings import Encoding
from baton.models.tensors.sharding import tower_bytes

# Matmuls take the patches of a tile so many at a time, so that their buffers do not grow with the tile. It is a
# multiple of the matmul's block of rows and of attention's block of queries, and SmolVLM's tile fits in one.
WINDOW = 1152
# A worker keeps so much scratch for the next tile of the same shape, and its pool leaves room for that. SmolVLM's tiles
# need less. A larger tile takes free memory while it lasts: to reserve Qwen's largest would take gigabytes.
MOST_KEPT_BYTES = 2**27
_PADDING = 64  # the most that a row gains when it is padded to the kernels' widths


def tower_config(tower: Tower, config: EngineConfig) -> EngineConfig:
    """Return the options with which a tower is packed.

    Many rows share each weight, so arithmetic limits a tower and memory does not. Its floats are therefore neither
    rounded to int8 nor squeezed. Quantized matrices cannot take inputs in bfloat16.
    """
    is_quantized = any(linear.encoding != Encoding() for linear in parts_of(tower, Linear))
    if is_quantized and config.compute_dtype == "bfloat16":
        config = replace(config, compute_dtype="float32")
    return replace(config, quantization="none", squeeze_weights=False)


def tower_weight_bytes(tower: Tower, config: EngineConfig, stored: str = "bfloat16") -> int:
    """Return the bytes of the packed tower. `stored` is the type of the checkpoint's floats."""
    return tower_bytes(tower, _input_bytes(tower, config) if stored == "float32" else 2)


def tower_scratch_bytes(tower: Tower, config: EngineConfig, num_patches: int) -> int:
    """Estimate from above the memory that one worker takes while it encodes a tile, with the result."""
    input_bytes = _input_bytes(tower, config)
    hidden = tower.hidden_size + _PADDING
    attentions = list(parts_of(tower, TowerAttention))
    of_heads = max(each.num_heads * 16 * math.ceil(each.head_dim / 16) for each in attentions)
    angles = max(2 * each.head_dim + _PADDING for each in attentions)
    inner = max(mlp.down.depth for mlp in parts_of(tower, TowerMlp))
    depth = tower.patches.matrix.depth
    body = tower.projector.body
    result = tower.num_levels * ((body.down if isinstance(body, TowerMlp) else body).features + _PADDING)

    # The residual stream, the queries, keys and values, the pixels and the result are kept for the whole tile.
    of_each_patch = 4 * (hidden + angles) + 3 * input_bytes * of_heads + 2 * depth
    of_each_token = 2 * 4 * result  # the caller gets a copy
    of_each_row = 4 * (3 * of_heads + 6 * hidden) + input_bytes * (depth + of_heads + inner + 3 * hidden)
    num_tokens = num_patches // tower.group_side**2
    return num_patches * of_each_patch + num_tokens * of_each_token + min(num_patches, WINDOW) * of_each_row


def _input_bytes(tower: Tower, config: EngineConfig) -> int:
    return 2 if tower_config(tower, config).compute_dtype == "bfloat16" else 4
