"""The plain and the gated matmul, each in the shape that the tuner has found for it."""

import triton
from torch import Tensor

from baton.engine.torch.kernels.cuda.linear import cublas
from baton.engine.torch.kernels.cuda.linear.kernel import Tile, launch
from baton.engine.torch.kernels.cuda.linear.tiles import Operands, tiles_for, usual_rows
from baton.engine.torch.kernels.cuda.tuning import launch_best
from baton.engine.torch.kernels.interface import Choices, Weight
from baton.models.architecture import Activation, SquaredRelu

CUBLAS = Tile(0, 0, 0, 0, 0)  # among a site's tiles, it stands for that library


def matmul(
    inputs: Tensor,
    weight: Weight,
    out: Tensor | None = None,
    choices: Choices | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    if out is None:
        out = inputs.new_empty(choices.experts.numel() if choices else len(inputs), weight.num_features)
    tiles = tiles_for(inputs, weight, choices, weight.num_features)
    if choices is None and addend is None and cublas.is_candidate(inputs, weight, out):
        tiles.append(CUBLAS)
    return multiply(inputs, weight, out, tiles, None, choices, addend)


def gated_matmul(
    inputs: Tensor,
    weight: Weight,
    activation: Activation | SquaredRelu,
    choices: Choices | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    width = weight.num_features // 2 if isinstance(activation, Activation) else weight.num_features
    out = inputs.new_empty(choices.experts.numel() if choices else len(inputs), width)
    tiles = tiles_for(inputs, weight, choices, weight.num_features)
    return multiply(inputs, weight, out, tiles, activation, choices, addend)


def site_of(inputs: Tensor, weight: Weight, choices: Choices | None = None) -> str:
    """Name a matmul for the tuner. A name covers the rows up to a power of two."""
    band = max(triton.next_power_of_2(usual_rows(inputs, choices)), 16)
    site = f"matmul of {band} rows of {inputs.dtype} by {tuple(weight.values.shape)}"
    if stored := Operands.of(inputs, weight).stored:
        site += f" {(stored, weight.group_size, weight.is_float4, weight.zeros is None, weight.input_group)}"
    if weight.group_ids is not None:
        site += " in shuffled groups"
    if weight.slices:
        site += f" in {weight.slices.size} slices at multiples of {weight.slices.multiple}"
    return site


def multiply(
    inputs: Tensor,
    weight: Weight,
    out: Tensor,
    tiles: list[Tile],
    activation: Activation | SquaredRelu | None = None,
    choices: Choices | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    """Launch the first tile, or the one that the tuner has found for this site."""
    if len(tiles) == 1:
        return launch(inputs, weight, out, tiles[0], activation, choices, addend)
    site = site_of(inputs, weight, choices)
    site += " gated" * bool(activation) + f", as {len(out)} addends" * bool(weight.slices)

    def launch_tile(tile: Tile, target: Tensor) -> None:
        if tile != CUBLAS:
            launch(inputs, weight, target, tile, activation, choices, addend)
        elif not cublas.multiply_if_exact(inputs, weight, target, tiles[0]):
            launch(inputs, weight, target, tiles[0])

    launch_best(site, tiles, launch_tile, out)
    return out
