"""cuBLASLt without split-K, as one of the tuner's candidates for a plain matmul in a large step.

The library chooses its kernel by the exact number of rows, and promises no order of adding. So a worker compares the
two on random operands at each size, and uses the library only if no bit differs. The sizes are the powers of two, which
a worker runs at its start. A step that is full of prompts has such a size by default.
"""

from functools import cache

import torch
from torch import Tensor

from baton.engine.runner import GRAPH_ROWS
from baton.engine.torch.kernels.cuda.linear.kernel import Tile, launch
from baton.engine.torch.kernels.interface import Weight

# Another order of adding changes only about one rounded output in some thousands, so a comparison needs many.
_LEAST_OUTPUTS = 2**20
_SETTINGS = {
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
    torch.float16: "allow_fp16_reduced_precision_reduction",
}
CAN_FORBID_SPLIT_K = hasattr(torch.backends.cuda.matmul, f"{_SETTINGS[torch.float16]}_split_k")  # since torch 2.10


def is_candidate(inputs: Tensor, weight: Weight, out: Tensor) -> bool:
    """A step in a graph has none, since it could not wait for the comparison."""
    is_plain = weight.scales is None and weight.bias is None and out.dtype == inputs.dtype
    is_large = len(inputs) > GRAPH_ROWS[-1] and len(inputs).bit_count() == 1 and out.numel() >= _LEAST_OUTPUTS
    return CAN_FORBID_SPLIT_K and is_plain and is_large and inputs.dtype in _SETTINGS


def multiply_if_exact(inputs: Tensor, weight: Weight, out: Tensor, tile: Tile) -> bool:
    """Fill `out` if the library gives the bits of our kernel at these sizes, and tell whether it has."""
    if out.dtype != inputs.dtype or not _is_exact(inputs.device, inputs.dtype, (*out.shape, inputs.shape[1]), tile):
        return False
    _multiply(inputs, weight.values, out)
    return True


@cache
def _is_exact(device: torch.device, dtype: torch.dtype, sizes: tuple[int, int, int], tile: Tile) -> bool:
    num_rows, num_features, depth = sizes
    generator = torch.Generator(device).manual_seed(0)
    inputs, values = (
        torch.randn(count, depth, dtype=dtype, device=device, generator=generator) for count in (num_rows, num_features)
    )
    ours = launch(inputs, Weight(values), inputs.new_empty(num_rows, num_features), tile)
    return torch.equal(ours, _multiply(inputs, values, torch.empty_like(ours)))


def _multiply(inputs: Tensor, values: Tensor, out: Tensor) -> Tensor:
    """The settings hold for the whole process, in which nothing else multiplies through torch."""
    if inputs.is_cuda:
        torch.backends.cuda.preferred_blas_library("cublaslt")
        setattr(torch.backends.cuda.matmul, _SETTINGS[inputs.dtype], (False, False))  # neither rounding nor split-K
    return torch.mm(inputs, values.T, out=out)
