"""FP8 e4m3 as plain bytes, since Ampere has no instructions for it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq


def as_bytes(tensor: Tensor) -> Tensor:
    """The kernels know FP8 as int8."""
    return tensor.view(torch.int8) if tensor.dtype == torch.float8_e4m3fn else tensor


@triton.jit
def widen(codes: tl.tensor) -> tl.tensor:
    """To float16, whose exponent's bias is 8 more."""
    bits = (codes.to(tl.int16) << 7) & ~0x4000
    bits |= (bits + 0x80) & 0x4000  # a NaN's seven ones carry
    return bits.to(tl.float16, bitcast=True) * 256


@triton.jit
def narrow(floats: tl.tensor) -> tl.tensor:
    """From float32 to the nearest, ties to even. What is too large becomes the largest."""
    size = tl.minimum(tl.abs(floats), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    small = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # the sum is rounded to multiples of 2 ** -9
    codes = tl.where(floats != floats, 0x7F, tl.where(size < 0.015625, small, normal))
    return (codes | ((floats.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.int8)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiply two tiles of FP8, on tensor cores for that type if the GPU has them."""
    if cuda_capability_geq(8, 9):
        products = tl.dot(left.to(tl.float8e4nv, bitcast=True), right.to(tl.float8e4nv, bitcast=True))
    else:
        products = tl.dot(widen(left), widen(right))
    return products
