"""A matmul's inputs in FP8. Each group of columns of each row has a scale, so no row depends on another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.engine.torch.kernels.cuda import float8
from baton.engine.torch.kernels.interface import LEAST_FP8_PEAK

_LEAST_PEAK = tl.constexpr(LEAST_FP8_PEAK)
_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
_COLUMNS = 1024


@triton.jit
def _round_to_fp8(
    inputs: tl.tensor, codes: tl.tensor, scales: tl.tensor, depth: int, GROUP: tl.constexpr, NUM_GROUPS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * NUM_GROUPS + tl.arange(0, NUM_GROUPS)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    x = tl.load(inputs + row * depth + columns, columns < depth, 0.0).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1), _LEAST_PEAK), _LARGEST)
    tl.store(codes + row * depth + columns, float8.narrow(tl.div_rn(x, scale[:, None])), columns < depth)
    tl.store(scales + row * tl.cdiv(depth, GROUP) + groups, scale, groups * GROUP < depth)


def round_to_fp8(inputs: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Return the bytes [rows, depth], and the float32 scales [rows, groups]."""
    num_rows, depth = inputs.shape
    codes = torch.empty_like(inputs, dtype=torch.int8)
    scales = inputs.new_empty(num_rows, -(-depth // group), dtype=torch.float32)
    _round_to_fp8[(num_rows, -(-depth // _COLUMNS))](inputs, codes, scales, depth, group, _COLUMNS // group)
    return codes, scales
