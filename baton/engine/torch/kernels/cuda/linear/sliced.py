"""How the slices of a branch's last matmul are laid over the GPU. None of these choices changes a bit.

A program takes a branch of the tree, such as four slices of eight, and adds them in its registers. With few rows, that
may leave the GPU partly idle. So the tuner also tries smaller branches, down to programs of its own for each slice.
Their sums go through memory.
"""

import logging
from functools import cache

import torch
from torch import Tensor

from baton.engine.torch.kernels.cuda import limits
from baton.engine.torch.kernels.cuda.linear.kernel import Tile, fits_tiles, launch, run_length
from baton.engine.torch.kernels.cuda.linear.products import multiply, site_of
from baton.engine.torch.kernels.cuda.linear.tiles import Operands, agreeing_tiles, tiles_for
from baton.engine.torch.kernels.cuda.sums import add_up
from baton.engine.torch.kernels.cuda.tuning import best_shape
from baton.engine.torch.kernels.interface import Choices, Parts, Slices, Weight

logger = logging.getLogger(__name__)

_MOST_TUNED_ROWS = 256  # the tuner spreads no larger step, whose sums would take more bytes than the weights
# The registers of a thread that may hold sums, of its 255. Fewer are left where the operands pass through registers.
_SUM_REGISTERS = 192
_FRUGAL_SUM_REGISTERS = 128


def sliced_matmul(
    inputs: Tensor,
    weight: Weight,
    out: Tensor | None = None,
    choices: Choices | None = None,
    addend: Tensor | None = None,
) -> Tensor:
    assert weight.slices
    count = weight.slices.size

    def in_branches_of(per_program: int) -> Tensor:
        addends = out
        if addends is None or len(addends) * per_program != count:
            addends = inputs.new_empty(count // per_program, len(inputs), weight.num_features, dtype=torch.float32)
        features = weight.num_features * (count if per_program == 1 else 1)
        tiles = [_narrowed(tile, inputs, weight, per_program) for tile in tiles_for(inputs, weight, choices, features)]
        return multiply(inputs, weight, addends, tiles, choices=choices, addend=addend)

    def try_branches(shape: tuple[int], total: Tensor) -> None:
        add_up(Parts(in_branches_of(*shape)), total)

    per_program = 1
    if not choices and fits_tiles(weight.slices) and joins_exactly(inputs.device, Operands.of(inputs, weight)):
        per_program = _largest_branch(count if out is None else count // len(out))
    if per_program > 1 and len(inputs) <= _MOST_TUNED_ROWS:
        shapes = [(size,) for size in dict.fromkeys([per_program, run_length(per_program), 1])]
        scratch = inputs.new_empty(len(inputs), weight.num_features, dtype=torch.float32)
        (per_program,) = best_shape(
            f"slices in a program of a {site_of(inputs, weight)}", shapes, try_branches, scratch
        )
    addends = in_branches_of(per_program)
    if out is None or out is addends:
        return addends
    for own, total in zip(addends.chunk(len(out)), out, strict=True):
        add_up(Parts(own), total)
    return out


@cache
def joins_exactly(device: torch.device, operands: Operands) -> bool:
    """Tell whether slices that are added in registers give the bits of those that go through memory, on this GPU."""
    if device.type != "cuda":
        return True
    inputs, weight = operands.trial(device)
    edges = torch.arange(0, inputs.shape[1] + 1, inputs.shape[1] // 4, dtype=torch.int32, device=device)
    weight = weight._replace(slices=Slices(edges, inputs.shape[1] // 4, has_first=True))

    def total(tile: Tile, per_program: int) -> Tensor:
        addends = torch.empty(4 // per_program, len(inputs), weight.num_features, device=device)
        return add_up(Parts(launch(inputs, weight, addends, _narrowed(tile, inputs, weight, per_program))))

    tiles = list(dict.fromkeys(tile for _, *pair in agreeing_tiles(device, operands) for tile in pair))
    expected = total(tiles[0], 1)
    if all(torch.equal(total(tile, per_program), expected) for tile in tiles for per_program in (2, 4)):
        return True
    logger.warning("this GPU rounds slices differently in registers, so they all go through memory, which is slower")
    return False


def _largest_branch(count: int) -> int:
    """Return how many of so many slices a program can add: one run, or two. That is 4 of 8, 6 of 12, and 7 of 7."""
    while count > 2 * run_length(count):
        count //= 2
    return count


def _narrowed(tile: Tile, inputs: Tensor, weight: Weight, per_program: int) -> Tile:
    """Halve a tile's features until its sums fit the registers: one for the slice under way, and one for each run.

    Inputs in FP8 take one more, for the group under way.
    """
    num_sums = 1 + bool(weight.input_group) + (per_program // run_length(per_program) if per_program > 1 else 0)
    is_frugal = limits.lacks_registers(inputs.device) or weight.scales is not None
    registers = 32 * tile.num_warps * (_FRUGAL_SUM_REGISTERS if is_frugal else _SUM_REGISTERS)
    while num_sums > 1 and num_sums * tile.rows * tile.features > registers:
        tile = tile._replace(features=tile.features // 2)
    return tile
