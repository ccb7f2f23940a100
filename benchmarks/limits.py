"""The share of this machine's limits that prefill and decode reach, on the compiled model alone.

Its arguments are models, by default SmolLM2-135M. A folder without weights gets random ones. The names in
`shapes.py` stand for a few layers of large models.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numba
import numpy as np
from llvmlite import ir
from numba.core import types

from baton.config import DEFAULT_MODEL, EngineConfig
from baton.engine.cpu.kernels.base.dots import WORDS, add_bfloat16_pairs
from baton.engine.cpu.kernels.base.jit import I64, Array, emitted
from baton.engine.cpu.kernels.base.tiles import LANES, LINE_BYTES, REGISTER, Sums, loop
from baton.engine.cpu.kernels.base.vector import multiply_add, prefetch_line, read, shift
from baton.engine.cpu.memory import allocate
from baton.engine.cpu.runner import CpuRunner
from baton.engine.loading import size_pool
from baton.engine.runner import Chunk
from baton.models.caches import caches_of
from baton.models.hub import describe
from baton.models.tensors.weights import Weights
from baton.worker.cores import Cores
from baton.worker.resources import available_cores
from benchmarks.common import in_turns, seconds
from benchmarks.shapes import SHAPES, shaped_like
from benchmarks.work import prompt_flops, step_bytes

ROUNDS = 100_000_000
CHAINS = 14  # enough to hide the latency of the slowest instruction, and few enough for AVX2's registers
LENGTHS = (1024, 192)  # of the prompt, and of the sequence that decodes
SPARSE_LENGTHS = (4096, 4000)  # so that an indexer drops keys


@emitted(types.void)
def _multiply(b: ir.IRBuilder, values: Array) -> None:
    sums = Sums(b, CHAINS, 1)
    x = read(b, values.at(), REGISTER)
    sums.load(values.at(), LANES)
    with loop(b, ROUNDS):
        sums.update(lambda row, vector, value: multiply_add(b, x, x, value))
    sums.store(values.at(), LANES)


@emitted(types.void)
def _multiply_pairs(b: ir.IRBuilder, values: Array) -> None:
    sums = Sums(b, CHAINS, 1)
    x = read(b, values.at(), WORDS)
    sums.load(values.at(), LANES)
    with loop(b, ROUNDS):
        add_bfloat16_pairs(b, sums, [x], [x] * CHAINS)
    sums.store(values.at(), LANES)


@emitted(types.void)
def _read(b: ir.IRBuilder, values: Array, out: Array) -> None:
    sums = Sums(b, 1, 1)
    with loop(b, b.udiv(values.size(0), I64(LINE_BYTES))) as line:
        address = values.at(b.mul(line, I64(LINE_BYTES)))
        prefetch_line(b, shift(b, address, 2**16))
        sums.update(lambda row, vector, value: b.fadd(value, read(b, address, REGISTER)))
    sums.store(out.at(), LANES)


@numba.njit(nogil=True)
def multiply(values: np.ndarray) -> None:
    _multiply(values)


@numba.njit(nogil=True)
def multiply_pairs(values: np.ndarray) -> None:
    _multiply_pairs(values)


@numba.njit(nogil=True)
def read_all(values: np.ndarray) -> np.ndarray:
    out = np.empty(LANES, np.float32)
    _read(values, out)
    return out


def measure(name: str) -> None:
    has_weights = not Path(name).is_dir() or any(Path(name).glob("*.safetensors"))
    model = shaped_like(name) if name in SHAPES else describe(name, has_weights)
    cores = available_cores()
    size = model.architecture
    prompt_length, decoded_length = SPARSE_LENGTHS if size.has_indexer else LENGTHS
    config = EngineConfig(device="cpu", max_model_len=prompt_length)
    config = size_pool(config.with_blocks(config.blocks_for(prompt_length)), model)
    in_bfloat16 = config.compute_dtype == "bfloat16"
    runner = CpuRunner(Weights(model), config, Cores(cores), caches_of(size, config))
    memory = allocate((int(step_bytes(size, decoded_length)) // LINE_BYTES * LINE_BYTES,), np.uint8)
    memory[:] = np.frombuffer(os.urandom(len(memory)), np.uint8) & 0x3F | 1
    blocks = [(np.arange(each.blocks_for(prompt_length)) % each.num_blocks).tolist() for each in runner.caches]
    pool = ThreadPoolExecutor(cores)

    def prefill() -> None:
        for start in range(0, prompt_length, config.token_budget):
            stop = min(start + config.token_budget, prompt_length)
            runner.forward([Chunk(list(range(start, stop)), start, blocks, int(stop == prompt_length))])

    def on_all_cores(function: numba.core.dispatcher.Dispatcher, parts: list[np.ndarray]) -> float:
        return seconds(lambda: list(pool.map(function, parts)))

    zeros = [np.zeros(CHAINS * LANES, np.float32) for _ in range(cores)]
    peak_s, prefill_s = in_turns(
        3, partial(on_all_cores, multiply_pairs if in_bfloat16 else multiply, zeros), partial(seconds, prefill)
    )
    peak = (4 if in_bfloat16 else 2) * cores * ROUNDS * CHAINS * LANES / peak_s / 1e9
    reached = prompt_flops(size, prompt_length) / prefill_s / 1e9
    dtype = "bfloat16" if in_bfloat16 else "float32"
    print(f"{name}\n  prefill: {reached:.0f} GFLOP/s, {reached / peak:.0%} of the limit of {peak:.0f} in {dtype}")
    step = partial(runner.forward, [Chunk([5], decoded_length, blocks, 1)])
    read_s, step_s = in_turns(
        51, partial(on_all_cores, read_all, np.array_split(memory, cores)), partial(seconds, step)
    )
    bandwidth = memory.nbytes / read_s / 1e9
    print(f"  decode: {1e3 * step_s:.1f} ms a step, {read_s / step_s:.0%} of reading its bytes at {bandwidth:.0f} GB/s")
    runner.close()


if __name__ == "__main__":
    for each in sys.argv[1:] or [DEFAULT_MODEL]:
        measure(each)
