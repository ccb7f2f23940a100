"""The vision tower on a GPU: at the published widths, beside steps and captures, and within its memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton import BatonError
from baton.config import EngineConfig
from baton.engine.torch.gpu.pinned import release_cached_memory
from baton.engine.torch_loading import CUDA_KERNELS
from baton.models.images.gpu_memory import gpu_tower_scratch_bytes, gpu_tower_weight_bytes
from tests.baton.engine.torch import test_tower
from tests.support.gpus import reused
from tests.support.runners import all_logits, relative_error, torch_runner
from tests.support.torch_ranks import PLAIN_KERNELS
from tests.support.torch_towers import REAL_TOWERS, tile_of, torch_tower, with_real_tower

globals().update(reused(test_tower))


def gpu_tower(model, **settings):
    return torch_tower(model, CUDA_KERNELS, "cuda:0", **{"compute_dtype": "bfloat16"} | settings)


@pytest.mark.parametrize("name", REAL_TOWERS)
@pytest.mark.parametrize(("dtype", "bound"), [("float32", 5e-3), ("bfloat16", 0.25)])
def test_the_kernels_agree_with_their_twins_at_the_published_widths(name, dtype, bound):
    """The tile has about 9,600 patches, which are two bands.

    With random weights, Gemma 3's tokens have a common part that is 1,500 times the rest. So only the rest is compared.
    """
    model = with_real_tower(name, num_layers=2)
    tower = model.architecture.tower
    pixels = tile_of(tower, 100 // tower.group_side, 96 // tower.group_side)
    with gpu_tower(model, compute_dtype=dtype) as ours, torch_tower(model, PLAIN_KERNELS, "cuda:0") as twin:
        results = [each.encode(pixels) for each in (ours, twin)]
    assert relative_error(*(result - result.mean(0) for result in results)) < bound


def test_a_tower_and_a_worker_that_captures_and_steps_leave_each_others_bits_alone(tiny):
    model = with_real_tower("qwen3-vl-8b", num_layers=2)
    tiles = [tile_of(model.architecture.tower, side, 2 * side, seed=side) for side in (3, 20, 40)]

    def load_and_step():
        with torch_runner(tiny, device="cuda") as runner:
            assert runner.rank._graphs
            return {all_logits(runner, list(range(3, 90))).tobytes() for _ in range(50)}

    with gpu_tower(model) as tower, ThreadPoolExecutor(1) as thread:
        expected_tiles = [tower.encode(pixels).tobytes() for pixels in tiles]
        expected_logits = load_and_step()
        stepping = thread.submit(load_and_step)
        num_rounds = 0
        while not stepping.done():
            assert [tower.encode(pixels).tobytes() for pixels in tiles] == expected_tiles
            num_rounds += 1
        assert stepping.result() == expected_logits
        assert num_rounds > 1


@pytest.mark.parametrize(("name", "side"), [("qwen3-vl-8b", 128), ("gemma4-26b", 33), ("smolvlm-256m", 8)])
def test_tiles_of_growing_sizes_stay_within_the_estimate_and_closing_gives_all_back(name, side):
    model = with_real_tower(name, num_layers=2)
    tower = model.architecture.tower
    config = EngineConfig(compute_dtype="bfloat16")
    release_cached_memory()
    before = torch.cuda.memory_reserved()
    with gpu_tower(model) as encoder:
        for num_rows in range(side, 0, -side // 8)[::-1]:
            encoder.encode(tile_of(tower, num_rows, side))
        taken = torch.cuda.memory_reserved() - before
    rounding = 2**25  # torch's allocator takes segments of 2 and 20 MiB
    assert taken < gpu_tower_weight_bytes(tower, config) + gpu_tower_scratch_bytes(tower, config) + rounding
    release_cached_memory()
    assert torch.cuda.memory_reserved() <= before


def test_a_tile_that_finds_no_memory_fails_alone():
    model = with_real_tower("qwen3-vl-8b", num_layers=1)
    small, large = (tile_of(model.architecture.tower, side, side) for side in (4, 128))
    with gpu_tower(model, max_model_len=64) as tower:
        expected = tower.encode(small).tobytes()
        release_cached_memory()
        allowed_bytes = torch.cuda.memory_reserved() + 2**27
        torch.cuda.set_per_process_memory_fraction(allowed_bytes / torch.cuda.mem_get_info()[1])
        try:
            with pytest.raises(BatonError, match="too little free memory"):
                tower.encode(large)
            assert tower.encode(small).tobytes() == expected
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
