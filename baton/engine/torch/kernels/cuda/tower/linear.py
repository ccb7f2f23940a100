"""A tower's matmul: the decoder's kernel, in a tile that depends only on the operands' types."""

import torch
from torch import Tensor

from baton.engine.torch.kernels.cuda.linear.kernel import Tile, launch
from baton.engine.torch.kernels.interface import Weight

# This tile divides the usual widths of 768, 1,024 and 1,152, and is also the decoder's for many rows of quantized
# weights. The decoder's wider tile would leave most of a GPU idle on an image of 1,024 patches.
_TILE = Tile(128, 128, 64, 8, 3)
_FLOAT32_TILE = Tile(32, 64, 32, 4, 3)  # tensor cores would round its inputs


def tower_matmul(inputs: Tensor, weight: Weight, out: Tensor, addend: Tensor | None = None) -> Tensor:
    return launch(inputs, weight, out, _FLOAT32_TILE if inputs.dtype == torch.float32 else _TILE, addend=addend)
