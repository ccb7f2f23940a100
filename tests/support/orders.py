"""Print what decides the order of sums on a GPU: `python -m tests.support.orders CAPABILITY SHARED_BYTES`.

Triton's interpreter adds in NumPy's order. On a GPU, the order follows from how the compiler lays a tensor over the
threads, and the compiler sees a rank's shapes. So this compiles each kernel as the ranks of each degree call it.
"""

import json
import re
import sys
from functools import partial

import torch

from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.batch import Batch, Paging, pack
from baton.engine.torch.kernels.interface import Gains, Heads, Latents, Parts, Slices, Weight
from tests.support.ahead_of_time import compile_for

DEGREES = (1, 2, 8)
_floats = partial(torch.empty, dtype=torch.float32)
_halves = partial(torch.empty, dtype=torch.float16)
_GAINS = Gains(_floats(1), 1e-5)
_ANGLES = _floats(1, 2, 32)


def _batch():
    packed, shape = pack([], [Paging(16, 16)], 1)
    return Batch.views(torch.from_numpy(packed), shape, 8192)[0]


def norm_of_the_residual(degree):
    """At degree 2 it stands for the first of a stage, and at degree 8 for one after a shared expert."""
    addends = _floats(4, degree, 2880).transpose(0, 1)
    parts = {1: Parts(addends, _GAINS), 2: Parts(addends), 8: Parts(addends, None, 1.0, addends, _floats(4, 1))}
    cuda.add_and_norm(_floats(4, 2880), parts[degree], _GAINS, torch.float16)


def norm_of_a_branch(degree):
    """At degree 2 it stands for the last of a stage, which has no other norm."""
    parts = Parts(_floats(degree, 4, 5376), _GAINS)
    cuda.add_and_norm(_floats(4, 5376), parts, None if degree == 2 else _GAINS, torch.float16)


def attention(degree, num_rows):
    """Of 40 heads over 4 KV heads, so that 8 ranks each have half of a KV head's queries."""
    num_heads, num_kv_heads = 40 // degree, max(4 // degree, 1)
    qkv = _halves(num_rows, (num_heads + 2 * num_kv_heads) * 128)
    cache = _halves(1, num_kv_heads, 2, 16, 128)
    cuda.head_squares(qkv, num_heads + num_kv_heads, 128)
    queries = cuda.rotate_and_cache(qkv, Heads(_GAINS, _ANGLES), cache, _batch())
    cuda.attend(queries, cache, _batch(), 4096, 0.1, queries)


def latent_attention(degree):
    cache = _halves(1, 1, 1, 16, 576)
    given = Latents(_halves(1, 16 // degree, 512), _halves(1, 16 // degree, 64), _halves(1, 576))
    queries = cuda.join_and_cache(given, _GAINS, _ANGLES, cache, _batch())
    cuda.attend(queries, cache, _batch(), 4096, 0.1, given.absorbed)


def last_matmul(degree, stored):
    depth = 4096 // degree
    weight = Weight(_halves(4096, depth), slices=Slices(torch.empty(8 // degree + 1, dtype=torch.int32), 512, True))
    if stored:
        weight = weight._replace(values=torch.empty(4096, depth, dtype=stored), scales=_halves(1), group_size=128)
    cuda.sliced_matmul(_halves(64, depth), weight, _floats(1, 64, 4096) if degree > 1 else None)


CASES = {
    "norm of the residual": norm_of_the_residual,
    "norm of a branch": norm_of_a_branch,
    "attention of few rows": partial(attention, num_rows=1),
    "attention of many rows": partial(attention, num_rows=64),
    "latent attention": latent_attention,
    **{f"matmul of {each}": partial(last_matmul, stored=each) for each in (None, torch.uint8, torch.float8_e4m3fn)},
}


def orders_in(kernel):
    """List the layouts that a kernel reduces, how its matrix instructions take terms, and any fused multiply-add."""
    code = kernel.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (.*)$", code, re.MULTILINE))
    reduced = re.findall(r"^\s*\}\) : \((tensor<.*)\) ->", code, re.MULTILINE)
    reduced += re.findall(r"allow_reorder.* : (tensor<.*) ->", code)  # a sum without an axis starts with this
    found = [re.sub(r"#\w+", lambda name: layouts.get(name[0], name[0]), each) for each in reduced]
    found += re.findall(r"kWidth = \d+", code)
    found += [" ".join(each) for each in re.findall(r"\b(wgmma|mma)\.\S*?m\d+n\d+(k\d+)", kernel.asm["ptx"])]
    found += re.findall(r"\bfma\.rn\.f32", kernel.asm["ptx"])
    return sorted({f"{kernel.name}: {each}" for each in found})


def orders_of(case, degree):
    kernels = compile_for(*map(int, sys.argv[1:3]), partial(case, degree))
    return [order for kernel in kernels for order in orders_in(kernel)]


if __name__ == "__main__":
    print(json.dumps({name: [orders_of(case, degree) for degree in DEGREES] for name, case in CASES.items()}))
