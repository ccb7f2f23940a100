"""A matmul whose order of adding ignores the batch.

One program owns each output, and adds its terms along the depth into one float32 sum, first to last. The
depth is never split among programs, which is how libraries fill a GPU with few rows. Narrow tiles do that here.
"""

import logging
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.cuda import limits

logger = logging.getLogger(__name__)


class Tile(NamedTuple):
    rows: int
    features: int
    depth: int
    num_warps: int
    num_stages: int


# The most rows, the tile for a matrix with few features, and that for one with many.
_TILES = (
    (16, Tile(16, 32, 256, 4, 5), Tile(16, 64, 128, 4, 4)),
    (64, Tile(64, 32, 128, 4, 5), Tile(64, 64, 128, 4, 4)),
    (256, Tile(64, 64, 128, 4, 4), Tile(128, 128, 64, 8, 4)),
    (2**31, Tile(128, 256, 64, 8, 3), Tile(128, 256, 64, 8, 3)),
)
_FLOAT32_TILE = Tile(32, 64, 32, 4, 3)  # tensor cores would round its inputs
_ONLY_TILE = Tile(64, 64, 128, 4, 4)
_MANY_FEATURES = 8192
_BAND = tl.constexpr(8)  # tiles of rows that go through the weights together, and share them in the L2 cache


@triton.jit(do_not_specialize=["num_rows"])
def _matmul(
    inputs: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    num_features: int,
    depth: int,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    per_band = _BAND * tl.cdiv(num_features, FEATURES)
    band, place = tl.program_id(0) // per_band, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(num_rows, ROWS) - band * _BAND, _BAND)
    rows = ((band * _BAND + place % height) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    first = place // height * FEATURES
    features, steps = first + tl.arange(0, FEATURES)[None, :], tl.arange(0, DEPTH)
    left = inputs + rows * depth + steps[None, :]
    right = weight + (features % num_features).to(tl.int64) * depth + steps[:, None]
    sums = tl.zeros((ROWS, FEATURES), tl.float32)
    for start in range(0, depth, DEPTH):
        if EVEN:
            x, w = tl.load(left, rows < num_rows, 0.0), tl.load(right)
        else:
            x = tl.load(left, (rows < num_rows) & (steps[None, :] < depth - start), 0.0)
            w = tl.load(right, steps[:, None] < depth - start, 0.0)
        sums = tl.dot(x, w, sums, input_precision="ieee")
        left += DEPTH
        right += DEPTH
    if GATED:
        gates, ups = tl.split(tl.reshape(sums, (ROWS, FEATURES // 2, 2)))
        pairs = first // 2 + tl.arange(0, FEATURES // 2)[None, :]
        pairs = tl.max_contiguous(tl.multiple_of(pairs, (1, FEATURES // 2)), (1, FEATURES // 2))
        width = num_features // 2
        tl.store(out + rows * width + pairs, gates / (1 + tl.exp(-gates)) * ups, (rows < num_rows) & (pairs < width))
    else:
        tl.store(out + rows * num_features + features, sums, (rows < num_rows) & (features < num_features))


def matmul(inputs: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    out = inputs.new_empty(len(inputs), len(weight)) if out is None else out
    return _launch(inputs, weight, out, choose_tile(inputs, len(weight)))


def gated_matmul(inputs: Tensor, weight: Tensor) -> Tensor:
    out = inputs.new_empty(len(inputs), len(weight) // 2)
    return _launch(inputs, weight, out, choose_tile(inputs, len(weight)), gated=True)


def choose_tile(inputs: Tensor, num_features: int) -> Tile:
    if inputs.dtype == torch.float32:
        return _FLOAT32_TILE
    if inputs.is_cuda and not tiles_agree(inputs.device, inputs.dtype):
        return _ONLY_TILE
    few, many = next(tiles for most, *tiles in _TILES if len(inputs) <= most)
    return many if num_features >= _MANY_FEATURES else few


@cache
def tiles_agree(device: torch.device, dtype: torch.dtype) -> bool:
    """Tiles of different sizes use different instructions, and NVIDIA does not promise that those round alike."""
    generator = torch.Generator().manual_seed(0)
    inputs, weight = (torch.randn(256, 1024, generator=generator).to(device, dtype) for _ in range(2))
    tiles = {tile for _, *pair in _TILES for tile in pair}
    first, *others = (_launch(inputs, weight, torch.empty(256, 256, device=device), tile) for tile in tiles)
    agree = all(torch.equal(first, other) for other in others)
    if not agree:
        logger.warning("this GPU's matrix instructions round differently, so all batches use one tile, which is slower")
    return agree


def _launch(inputs: Tensor, weight: Tensor, out: Tensor, tile: Tile, gated: bool = False) -> Tensor:
    num_rows = len(inputs)
    num_features, depth = weight.shape
    stage_bytes = (tile.rows + tile.features) * tile.depth * inputs.element_size()
    _matmul[(-(-num_rows // tile.rows) * -(-num_features // tile.features),)](
        inputs,
        weight,
        out,
        num_rows,
        num_features,
        depth,
        ROWS=tile.rows,
        FEATURES=tile.features,
        DEPTH=tile.depth,
        EVEN=depth % tile.depth == 0,
        GATED=gated,
        num_warps=tile.num_warps,
        num_stages=min(tile.num_stages, limits.shared_bytes(inputs.device) // stage_bytes),
        enable_fp_fusion=False,
    )
    return out
