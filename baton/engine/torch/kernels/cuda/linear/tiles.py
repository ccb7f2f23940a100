"""Which tiles a matmul may be launched in, and the check at a worker's start that they all round alike."""

import logging
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from baton.engine.torch.kernels.cuda.linear.kernel import Tile, launch
from baton.engine.torch.kernels.interface import Choices, Weight

logger = logging.getLogger(__name__)

# The most rows, the tile for a matrix with few features, and that for one with many.
Table = tuple[tuple[int, Tile, Tile], ...]
_TILES: Table = (
    (16, Tile(16, 32, 256, 4, 5), Tile(16, 64, 128, 4, 4)),
    (64, Tile(64, 32, 128, 4, 5), Tile(64, 64, 128, 4, 4)),
    (256, Tile(64, 64, 128, 4, 4), Tile(128, 128, 64, 8, 4)),
    (2**31, Tile(128, 256, 64, 8, 3), Tile(128, 256, 64, 8, 3)),
)
_QUANTIZED_TILES: Table = (  # their weights pass through registers
    (16, Tile(16, 32, 128, 4, 4), Tile(16, 64, 128, 4, 4)),
    (128, Tile(64, 32, 128, 4, 4), Tile(64, 64, 64, 4, 4)),
    (2**31, Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 3)),
)
_FP8_TILES: Table = (  # none is lower than Hopper's instruction for FP8, since a lower one would round otherwise
    (128, Tile(64, 32, 128, 4, 4), Tile(64, 64, 128, 4, 4)),
    (2**31, Tile(128, 128, 128, 8, 3), Tile(128, 128, 128, 8, 3)),
)
# What `baton tune` tries, for up to so many rows. With quantized weights, it leaves out the deepest.
CANDIDATES = {
    16: [
        *(Tile(16, 16, 256, 2, 6), Tile(16, 32, 128, 2, 8), Tile(16, 32, 256, 2, 4), Tile(16, 32, 512, 4, 3)),
        *(Tile(16, 64, 128, 4, 6), Tile(16, 64, 256, 4, 4), Tile(16, 128, 128, 4, 4), Tile(64, 32, 128, 4, 5)),
    ],
    256: [
        *(Tile(32, 32, 256, 4, 4), Tile(32, 64, 128, 4, 5), Tile(64, 32, 256, 4, 4), Tile(64, 64, 128, 4, 6)),
        *(Tile(64, 128, 64, 4, 6), Tile(128, 32, 128, 4, 5), Tile(128, 64, 128, 8, 4), Tile(128, 128, 64, 8, 6)),
    ],
    2**31: [
        *(Tile(64, 128, 64, 4, 5), Tile(64, 256, 64, 4, 4), Tile(128, 128, 64, 4, 4), Tile(128, 128, 64, 8, 5)),
        *(Tile(128, 128, 128, 8, 3), Tile(128, 256, 64, 8, 4), Tile(256, 128, 64, 8, 3), Tile(256, 128, 64, 8, 4)),
    ],
}
_DEEPEST_QUANTIZED = 128
_FLOAT32_TILE = Tile(32, 64, 32, 4, 3)  # tensor cores would round its inputs
_MANY_FEATURES = 8192


class Operands(NamedTuple):
    """The types that a matmul multiplies."""

    dtype: torch.dtype  # of the inputs as they come
    stored: torch.dtype | None = None  # of the weight's values, if it is quantized
    rounds_inputs: bool = False  # to FP8
    is_nvfp4: bool = False  # its scales take another way through the registers

    @classmethod
    def of(cls, inputs: Tensor, weight: Weight) -> "Operands":
        stored = None if weight.scales is None else weight.values.dtype
        return cls(inputs.dtype, stored, bool(weight.input_group), is_nvfp4=weight.feature_scales is not None)

    def trial(self, device: torch.device) -> tuple[Tensor, Weight]:
        """Return random inputs and a weight, on which a worker compares tiles at its start."""
        generator = torch.Generator().manual_seed(0)
        inputs, values = (torch.randn(256, 1024, generator=generator).to(device, self.dtype) for _ in range(2))
        if not self.stored:
            return inputs, Weight(values)
        if self.stored == torch.uint8:
            codes = values.view(torch.uint8)[:, :: 2 * self.dtype.itemsize].contiguous()
        else:
            codes = values.to(self.stored)
        if self.is_nvfp4:
            scales = inputs.flatten()[: 64 * 256].view(64, 256).to(torch.float8_e4m3fn)
            return inputs, Weight(codes, scales, group_size=16, is_float4=True, feature_scales=inputs[0, :256].float())
        scales = inputs.flatten()[: 8 * 256].view(8, 256)
        return inputs, Weight(codes, scales, group_size=128, input_group=128 if self.rounds_inputs else 0)


def usual_rows(inputs: Tensor, choices: Choices | None) -> int:
    """An expert's rows are about their mean, which a tile should hold with room to spare."""
    return 2 * choices.experts.numel() // choices.num_experts if choices else len(inputs)


def tiles_for(inputs: Tensor, weight: Weight, choices: Choices | None, num_outputs: int) -> list[Tile]:
    """Return the default tile for so many outputs of each row, and then the tuner's candidates."""
    if inputs.dtype == torch.float32:
        return [_FLOAT32_TILE]
    num_rows = usual_rows(inputs, choices)
    operands = Operands.of(inputs, weight)
    few, many = next(tiles for most, *tiles in agreeing_tiles(inputs.device, operands) if num_rows <= most)
    default = many if choices or num_outputs >= _MANY_FEATURES else few
    others = next(tiles for most, tiles in CANDIDATES.items() if num_rows <= most)
    return [default, *(tile for tile in others if not operands.stored or tile.depth <= _DEEPEST_QUANTIZED)]


@cache
def agreeing_tiles(device: torch.device, operands: Operands) -> Table:
    """Tiles of different sizes use different instructions, and NVIDIA does not promise that those round alike.

    For quantized weights, Hopper's lowest tiles take their terms in another order.
    """
    if operands.dtype == torch.float32:
        return ((2**31, _FLOAT32_TILE, _FLOAT32_TILE),)
    table = _FP8_TILES if operands.rounds_inputs else _QUANTIZED_TILES if operands.stored else _TILES
    if device.type != "cuda":
        return table
    inputs, weight = operands.trial(device)
    for rows in (table, table[1:]):
        tiles = {tile for _, *pair in rows for tile in pair}
        first, *others = (launch(inputs, weight, torch.empty(256, 256, device=device), tile) for tile in tiles)
        if all(torch.equal(first, other) for other in others):
            return rows
    logger.warning("this GPU's matrix instructions round differently, so all batches use one tile, which is slower")
    return ((2**31, table[1][2], table[1][2]),)
