"""Compile the kernels for a GPU that is not here: `python -m tests.support.ahead_of_time CAPABILITY SHARED_BYTES`.

It calls them as a model of Llama 3 8B's shape would, and prints each kernel's name, shared memory and code size.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.batch import Batch, pack
from baton.engine.torch.kernels.cuda import limits, sampling
from baton.engine.torch.kernels.interface import Heads


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def call_every_kernel(dtype=torch.bfloat16):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype)

    for num_rows in (1, 512):
        cuda.matmul(empty(num_rows, 4096), empty(4096, 4096))
        cuda.gated_matmul(empty(num_rows, 4096), empty(28672, 4096))
    floats = empty(1, 128256, dtype=torch.float32)
    packed, sizes = pack([], 16, 4, 1)
    batch = Batch.view(torch.from_numpy(packed), sizes, 8192)
    cache = empty(1, 8, 2, 16, 128, dtype=torch.float16)
    cuda.add_and_norm(floats, empty(2, 1, 4096), floats, 1e-5)
    queries = cuda.rotate_and_cache(empty(1, 6144), Heads(floats, floats, 1e-5, floats), cache, batch)
    cuda.attend(queries, cache, batch, 4096, empty(1, 32, 128))
    slots = empty(1, dtype=torch.int64)
    sampling.argmax(floats, slots, floats)
    sampling.draw(floats, slots, empty(1, 5, dtype=torch.float64), floats)
    sampling.log_softmax(floats, slots, floats)


def compile_for(capability, shared_bytes, calls=call_every_kernel):
    compiled = []
    run = triton.JITFunction.run
    triton.runtime.driver.set_active(AbsentGpu(capability))
    limits.shared_bytes = lambda _: shared_bytes
    triton.JITFunction.run = lambda *given, **named: compiled.append(run(*given, **named | {"warmup": True}))
    calls()
    return compiled


if __name__ == "__main__":
    kernels = compile_for(*map(int, sys.argv[1:]))
    print(json.dumps([(each.name, each.metadata.shared, len(each.asm["cubin"])) for each in kernels]))
