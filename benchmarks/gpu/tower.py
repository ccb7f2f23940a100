"""The published vision towers' shapes, with random weights: the time of a tile, and of a decoding step beside it."""

import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from baton.engine import torch_loading
from baton.engine.runner import Chunk
from baton.models.architecture import Linear, Tower, TowerAttention, parts_of
from benchmarks.gpu.speed import CONFIG
from tests.support.gpus import LLAMA_8B, with_random_weights
from tests.support.torch_towers import tile_of, torch_tower, with_real_tower

# The sides of square tiles, in tokens. Qwen's last is the largest that its image processor makes.
TILES = {"smolvlm-256m": [8], "qwen3-vl-2b": [32], "qwen3-vl-8b": [16, 32, 128], "gemma3-27b": [16], "gemma4-26b": [16]}
ROUNDS = 3
STEPS = 50


def operations(tower: Tower, num_tokens: int) -> int:
    """Count the multiplications and additions in the branches of a tower, for one tile."""
    num_patches = num_tokens * tower.group_side**2
    of_matrices = sum(linear.features * linear.depth for linear in parts_of(tower.branches, Linear))
    of_attention = sum(2 * num_patches * each.query.features for each in parts_of(tower, TowerAttention))
    return 2 * num_patches * (of_matrices + of_attention)


def times_s(work: Callable[[], object], rounds: int) -> list[float]:
    """`work` must wait for its own result. Waiting for the whole GPU would also wait for the other thread."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times


def times_beside_s(work: Callable[[], object], other_work: Callable[[], object], rounds: int) -> list[float]:
    """Time `work` while another thread repeats `other_work`."""
    done = threading.Event()

    def repeat() -> None:
        while not done.is_set():
            other_work()

    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            return times_s(work, rounds)
        finally:
            done.set()
            repeating.result()


def main() -> None:
    runner = torch_loading.load_on_gpus(with_random_weights(LLAMA_8B), CONFIG, None, lambda *_: None).runner
    runner.rank.pools[0].zero_()
    chunk = Chunk([0], 512, [list(range(CONFIG.blocks_for(513)))], 1)

    def step() -> None:
        runner.to_host(runner.forward([chunk]))

    print(f"a step of Llama 3 8B alone: {1e3 * statistics.median(times_s(step, STEPS)):.1f} ms", flush=True)
    for name, sides in TILES.items():
        model = with_real_tower(name)
        tower = model.architecture.tower
        with torch_tower(model, torch_loading.CUDA_KERNELS, "cuda:0", compute_dtype="bfloat16") as encoder:
            for side in sides:
                encode = partial(encoder.encode, tile_of(tower, side, side))
                tile_s = statistics.median(times_s(encode, ROUNDS))
                steps_s = times_beside_s(step, encode, STEPS)
                print(
                    f"{name}, {side**2} tokens: {1e3 * tile_s:.1f} ms, "
                    f"{operations(tower, side**2) / tile_s / 1e12:.0f} TFLOP/s; a step beside it: "
                    f"median {1e3 * statistics.median(steps_s):.1f} ms, slowest {1e3 * max(steps_s):.1f} ms",
                    flush=True,
                )
        torch.cuda.empty_cache()
    runner.close()


if __name__ == "__main__":
    main()
