"""The share of this machine's limits that prefill and decode reach, on the compiled model alone."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
from llvmlite import ir
from numba.core import types

from baton.config import DEFAULT_MODEL, EngineConfig
from baton.engine.cpu.kernels.jit import I64, Array, emitted
from baton.engine.cpu.kernels.tiles import LANES, LINE_BYTES, REGISTER, Sums, loop
from baton.engine.cpu.kernels.vector import multiply_add, prefetch_line, read, shift
from baton.engine.cpu.packing import allocate
from baton.engine.cpu.runner import CpuRunner
from baton.engine.runner import Chunk
from baton.models.hub import describe
from baton.models.weights import EMBEDDING, Weights, shapes
from baton.worker.cores import Cores
from baton.worker.resources import available_cores
from benchmarks.common import in_turns, seconds

ROUNDS = 100_000_000
CHAINS = 12
PROMPT = 1024


@emitted(types.void)
def _multiply(b: ir.IRBuilder, values: Array) -> None:
    sums = Sums(b, CHAINS, 1)
    x = read(b, values.at(), REGISTER)
    sums.load(values.at(), LANES)
    with loop(b, ROUNDS):
        sums.update(lambda row, vector, value: multiply_add(b, x, x, value))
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
def read_all(values: np.ndarray) -> np.ndarray:
    out = np.empty(LANES, np.float32)
    _read(values, out)
    return out


def main() -> None:
    model = describe(DEFAULT_MODEL)
    cores = available_cores()
    size = model.architecture
    config = EngineConfig(kv_blocks=64, max_model_len=PROMPT)
    runner = CpuRunner(size, Weights(model, lambda *_: None), config, Cores(cores))
    counts = {name: int(np.prod(shape)) for name, shape in shapes(size).items()}
    layers = sum(counts.values()) - counts[EMBEDDING]
    flops = 2 * layers * PROMPT + 2 * size.num_layers * size.num_heads * size.head_dim * PROMPT**2
    memory = allocate((2 * sum(counts.values()),), np.uint8)  # as large as the weights in 16 bits
    memory[:] = np.frombuffer(os.urandom(len(memory)), np.uint8) & 0x3F | 1
    blocks = list(range(64))
    pool = ThreadPoolExecutor(cores)

    def prefill() -> None:
        for start in range(0, PROMPT, config.token_budget):
            stop = min(start + config.token_budget, PROMPT)
            runner.forward([Chunk(list(range(start, stop)), start, blocks, int(stop == PROMPT))])

    def on_all_cores(function: numba.core.dispatcher.Dispatcher, parts: list[np.ndarray]) -> float:
        return seconds(lambda: list(pool.map(function, parts)))

    zeros = [np.zeros(CHAINS * LANES, np.float32) for _ in range(cores)]
    peak_s, prefill_s = in_turns(7, partial(on_all_cores, multiply, zeros), partial(seconds, prefill))
    peak = 2 * cores * ROUNDS * CHAINS * LANES / peak_s / 1e9
    reached = flops / prefill_s / 1e9
    print(f"prefill: {reached:.0f} of {peak:.0f} GFLOP/s, {reached / peak:.0%}")
    step = partial(runner.forward, [Chunk([5], 192, blocks, 1)])
    read_s, step_s = in_turns(
        201, partial(on_all_cores, read_all, np.array_split(memory, cores)), partial(seconds, step)
    )
    print(f"decode: a step takes {1e3 * step_s:.1f} ms; reading 16-bit weights takes {1e3 * read_s:.1f} ms")
    print(f"  ({memory.nbytes / read_s / 1e9:.0f} GB/s), so on 12 bits it reaches {0.75 * read_s / step_s:.0%}")


if __name__ == "__main__":
    main()
