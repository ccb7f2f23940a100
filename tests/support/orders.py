"""Print what decides the order of sums on a GPU: `python -m tests.support.orders CAPABILITY SHARED_BYTES`.

Triton's interpreter adds in NumPy's order. On a GPU, the order follows from how the compiler lays a tensor over the
threads, and the compiler sees a rank's shapes. So this compiles the norms, attention and the last matmul as the
ranks of each degree call them. It leaves out `recur`, whose programs each have one head at any degree, and `combine`,
which adds term by term in the order of its source.
"""

import json
import re
import sys
from functools import partial

import torch

from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.batch import Batch, Paging, pack
from baton.engine.torch.kernels.interface import Gains, Heads, Latents, Parts, Slices, Weight
from tests.support.ahead_of_time import call_compressed_attention, compile_for

DEGREES = (1, 2, 8)
_floats = partial(torch.empty, dtype=torch.float32)
_halves = partial(torch.empty, dtype=torch.float16)
_GAINS = Gains(_floats(1), 1e-5)
_ANGLES = _floats(1, 2, 32)


def _batch():
    packed, shape = pack([], [Paging(16, 16)], 1)
    return Batch.views(torch.from_numpy(packed), shape, 8192)[0]


def norm_of_the_residual(branch_norm=None, has_shared_expert=False, num_addends=1):
    addends = _floats(4, num_addends, 2880).transpose(0, 1)
    parts = Parts(addends, None, 1.0, addends, _floats(4, 1)) if has_shared_expert else Parts(addends, branch_norm)
    cuda.add_and_norm(_floats(4, 2880), parts, _GAINS, torch.float16)


def norm_of_a_branch(next_norm=_GAINS, num_addends=1):
    cuda.add_and_norm(_floats(4, 5376), Parts(_floats(num_addends, 4, 5376), _GAINS), next_norm, torch.float16)


def first_norm(dtype):
    """A step with images has all its embeddings in float32, those of its text too."""
    cuda.add_and_norm(_floats(4, 4096), Parts(torch.empty(1, 4, 4096, dtype=dtype)), _GAINS, torch.bfloat16)


def attention(degree, num_rows, num_ahead=None):
    """Of 40 heads over 4 KV heads, so that 8 ranks each have half of a KV head's queries."""
    num_heads, num_kv_heads = 40 // degree, max(4 // degree, 1)
    qkv = _halves(num_rows, (num_heads + 2 * num_kv_heads) * 128)
    cache = _halves(1, num_kv_heads, 2, 16, 128)
    cuda.head_squares(qkv, num_heads + num_kv_heads, 128)
    queries = cuda.rotate_and_cache(qkv, Heads(_GAINS, _ANGLES), cache, _batch())
    cuda.attend(queries, cache, _batch(), 4096, 0.1, queries, num_ahead=num_ahead)


def latent_attention(degree):
    cache = _halves(1, 1, 1, 16, 576)
    given = Latents(_halves(1, 16 // degree, 512), _halves(1, 16 // degree, 64), _halves(1, 576))
    queries = cuda.join_and_cache(given, _GAINS, _ANGLES, cache, _batch())
    cuda.attend(queries, cache, _batch(), 4096, 0.1, given.absorbed)


def compressed_attention(degree):
    call_compressed_attention(_batch(), num_heads=64 // degree)


def last_matmul(degree, stored):
    depth = 4096 // degree
    weight = Weight(_halves(4096, depth), slices=Slices(torch.empty(8 // degree + 1, dtype=torch.int32), 512, True))
    if stored:
        weight = weight._replace(values=torch.empty(4096, depth, dtype=stored), scales=_halves(1), group_size=128)
    cuda.sliced_matmul(_halves(64, depth), weight, _floats(1, 64, 4096) if degree > 1 else None)


def at_each_degree(call, **arguments):
    return {f"degree {degree}": partial(call, degree, **arguments) for degree in DEGREES}


# Each case names the calls that must all add in one order.
CASES = {
    "norm of the residual": {
        "after a normed branch, on one rank": partial(norm_of_the_residual, branch_norm=_GAINS),
        "first of a stage, on two ranks": partial(norm_of_the_residual, num_addends=2),
        "after a shared expert, on eight ranks": partial(norm_of_the_residual, has_shared_expert=True, num_addends=8),
    },
    "norm of a branch": {
        "on one rank": norm_of_a_branch,
        "last of a stage, on two ranks": partial(norm_of_a_branch, next_norm=None, num_addends=2),
        "on eight ranks": partial(norm_of_a_branch, num_addends=8),
    },
    "norm of the embeddings": {
        "of text alone": partial(first_norm, torch.bfloat16),
        "beside an image": partial(first_norm, torch.float32),
    },
    "attention of few rows": at_each_degree(attention, num_rows=1),
    "attention of many rows": at_each_degree(attention, num_rows=64),
    **{
        f"attention of {num_rows} rows, with and without images": {
            "causal": partial(attention, 1, num_rows),
            "to whole tiles": partial(attention, 1, num_rows, num_ahead=torch.empty(num_rows, dtype=torch.int32)),
        }
        for num_rows in (1, 64)
    },
    "latent attention": at_each_degree(latent_attention),
    "compressed attention": at_each_degree(compressed_attention),
    **{
        f"matmul of {each}": at_each_degree(last_matmul, stored=each)
        for each in (None, torch.uint8, torch.float8_e4m3fn)
    },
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


def orders_of(call):
    kernels = compile_for(*map(int, sys.argv[1:3]), call)
    return [order for kernel in kernels for order in orders_in(kernel)]


if __name__ == "__main__":
    print(json.dumps({name: [orders_of(call) for call in calls.values()] for name, calls in CASES.items()}))
