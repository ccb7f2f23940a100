"""The vision tower on the compiled CPU path."""

import os
import shutil
import subprocess
import sys
import threading
import weakref
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from baton.config import EngineConfig
from baton.engine import footprint
from baton.engine.cpu.kernels import step
from baton.engine.cpu.kernels.base.dots import HAS_INT8
from baton.engine.cpu.kernels.base.threads import fair_share
from baton.engine.cpu.kernels.tower.tile import run_tile
from baton.engine.cpu.packing import Packer
from baton.engine.cpu.tower import encoder, program
from baton.engine.cpu.tower.model import PackedTower
from baton.engine.cpu.tower.sizes import tower_scratch_bytes, tower_weight_bytes
from baton.engine.runner import Chunk, Interrupt, TileInterruptedError
from baton.engine.stage_loading import load_stage
from baton.errors import BatonError
from baton.models.architecture import Linear, parts_of
from baton.models.formats.encodings import Encoding
from baton.models.hub import describe
from baton.models.stages import Stage
from baton.models.tensors.weights import Weights
from baton.worker import resources
from baton.worker.cores import BusyFlag, Cores
from tests.support.quantized import FORMATS, SIZES, quantize
from tests.support.runners import relative_error
from tests.support.torch_towers import reference_features, tile_of, with_real_tower
from tests.support.vision import REAL_VISION_MODEL, VISION_FAMILIES, VisionReference, save_vision_model

# Rows and columns of tokens. Qwen3-VL's tile has several blocks of keys and of queries, and Gemma 4's an odd number of
# patches.
GRIDS = {"smolvlm": (4, 4), "gemma3": (6, 6), "qwen3-vl": (5, 15), "qwen3.5": (1, 1), "gemma4": (3, 7)}


def cpu_tower(model, cores=None, **settings):
    config = EngineConfig(**{"device": "cpu", "compute_dtype": "float32"} | settings)
    return closing(encoder.CpuImageEncoder(Weights(model), config, cores or Cores(1)))


def encoded(model, pixels, cores=None, **settings):
    with cpu_tower(model, cores, **settings) as tower:
        return tower.encode(pixels)


def model_and_tile(folder, grid):
    model = describe(str(folder))
    return model, tile_of(model.architecture.tower, *grid)


def assert_like_transformers(ours, folder, pixels):
    expected = reference_features(VisionReference(folder), pixels)
    assert (ours.dtype, ours.shape) == (np.float32, expected.shape)
    assert np.abs(ours - expected).max() < 1e-5 * np.abs(expected).max()


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family, seed=0: save_vision_model(tmp_path_factory.mktemp("tower"), family, seed))


@pytest.fixture
def qwen(folder_of):
    return model_and_tile(folder_of("qwen3-vl"), GRIDS["qwen3-vl"])


@pytest.fixture
def compiled_tiles(monkeypatch):
    """List what the encoders compile."""
    tiles = []
    compile_tile = PackedTower.compile
    monkeypatch.setattr(PackedTower, "compile", lambda *given: tiles.append(compile_tile(*given)) or tiles[-1])
    return tiles


def save_with_tower(folder, family, monkeypatch, text=None, **vision):
    chosen = VISION_FAMILIES[family]
    config = chosen.config | {"vision_config": chosen.config["vision_config"] | vision}
    monkeypatch.setitem(VISION_FAMILIES, family, chosen._replace(config=config))
    return save_vision_model(folder, family, **text or {})


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_it_gives_transformers_features(folder_of, family):
    model, pixels = model_and_tile(folder_of(family), GRIDS[family])
    assert_like_transformers(encoded(model, pixels), folder_of(family), pixels)


def test_heads_of_72_and_a_gate_with_the_exact_gelu(tmp_path, monkeypatch):
    folder = save_with_tower(tmp_path, "gemma4", monkeypatch, head_dim=72, hidden_activation="gelu")
    model, pixels = model_and_tile(folder, GRIDS["gemma4"])
    ours = encoded(model, pixels)
    assert_like_transformers(ours, folder, pixels)
    assert 1e-3 < relative_error(encoded(model, pixels, compute_dtype="bfloat16"), ours) < 0.05


@pytest.mark.acceptance
def test_a_tile_of_the_real_smolvlm_has_transformers_features():
    model, pixels = model_and_tile(REAL_VISION_MODEL, (8, 8))
    ours = encoded(model, pixels, cache_weights=False)
    assert_like_transformers(ours, Path(model.weight_files[0]).parent, pixels)
    assert relative_error(encoded(model, pixels, cache_weights=False, compute_dtype="bfloat16"), ours) < 0.02


def test_it_follows_the_compute_dtype_but_is_never_rounded_to_int8(qwen):
    precise = encoded(*qwen)
    assert 1e-3 < relative_error(encoded(*qwen, compute_dtype="bfloat16"), precise) < 0.02
    for dtype in ("float32", "int8"):
        np.testing.assert_array_equal(encoded(*qwen, quantization="int8", compute_dtype=dtype), precise)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen3-vl", "gemma4"])
def test_neither_threads_nor_windows_change_a_bit(folder_of, family, dtype, monkeypatch, compiled_tiles):
    model, pixels = model_and_tile(folder_of(family), GRIDS[family])
    expected = encoded(model, pixels, compute_dtype=dtype)
    monkeypatch.setattr(program, "WINDOW", 26)
    np.testing.assert_array_equal(encoded(model, pixels, Cores(3), compute_dtype=dtype), expected)
    in_one_window, in_several = compiled_tiles
    assert len(in_several.phases) > 7 * len(in_one_window.phases)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen3-vl", "gemma4"])
def test_a_tile_of_nans_leaves_no_trace_in_the_next(folder_of, family, dtype, monkeypatch, compiled_tiles):
    model, pixels = model_and_tile(folder_of(family), GRIDS[family])
    with cpu_tower(model, compute_dtype=dtype) as tower:
        first = tower.encode(pixels)
        with monkeypatch.context() as patched:
            patched.setattr("baton.engine.cpu.tower.model.position_rows", lambda *_: np.nan)
            assert np.isnan(tower.encode(pixels)).all()
        assert np.isfinite(first).all()
        assert tower.encode(pixels).tobytes() == first.tobytes()
    assert len(compiled_tiles) == 1  # all three had the same scratch


def test_taking_cores_back_in_the_middle_of_tiles_changes_nothing(qwen, tmp_path):
    model, pixels = qwen
    expected = encoded(model, pixels)
    ours, theirs = (Cores(3, BusyFlag.take(tmp_path / "busy", index)) for index in range(2))
    done = threading.Event()

    def come_and_go():
        while not done.wait(0.0002):
            theirs.set_busy(not theirs.busy[theirs.worker])

    threading.Thread(target=come_and_go, daemon=True).start()
    with cpu_tower(model, ours.share_with_encoder(1)) as tower:
        results = [tower.encode(pixels) for _ in range(30)]
    done.set()
    assert all(np.array_equal(result, expected) for result in results)


class TileByHand:
    """A tile that is ready to run on two cores, whose threads the test starts."""

    def __init__(self, model, pixels):
        self.engine = Cores(2)
        cores = self.engine.share_with_encoder(1)
        with cpu_tower(model, cores) as tower:
            self.expected = tower.encode(pixels)
            self.tile = tower._packed.compile(pixels, 2)
            tower._packed.fill(self.tile, pixels, Interrupt())
        taken = np.zeros((2, len(self.tile.phases)), np.int64)
        self.team = step.Team(taken, np.zeros(1, np.int64), cores.busy, cores.worker, cores.num_cores)
        self.interrupt = Interrupt()

    def start(self, number):
        arguments = self.tile.phases, step.ANY_ROWS, self.team, self.interrupt.flag, number
        thread = threading.Thread(target=run_tile, args=arguments, daemon=True)
        thread.start()
        return thread


def test_a_thread_beyond_the_encoders_share_waits_and_works_once_a_core_is_free(qwen):
    by_hand = TileByHand(*qwen)
    by_hand.engine.set_busy(True)
    helper = by_hand.start(1)
    helper.join(0.1)
    assert not by_hand.team.taken.any()
    by_hand.engine.set_busy(False)
    helper.join(60)  # no other thread works on this tile
    np.testing.assert_array_equal(by_hand.tile.features, by_hand.expected)


def test_an_interrupt_also_ends_a_thread_that_waits_for_anothers_task(qwen):
    by_hand = TileByHand(*qwen)
    by_hand.team.taken[0, 0] = 1  # the first task is taken, and never done
    helper = by_hand.start(1)
    while not by_hand.team.done[0]:
        helper.join(0.01)
    by_hand.interrupt.set()
    for thread in (by_hand.start(0), helper):
        thread.join(60)
        assert not thread.is_alive()
    assert not by_hand.team.taken[:, 1:].any()


@pytest.mark.parametrize("num_threads", [1, 3])
def test_an_interrupt_ends_a_tile_within_a_task_and_the_next_tile_is_right(qwen, compiled_tiles, num_threads):
    model, pixels = qwen
    with cpu_tower(model, Cores(num_threads)) as tower:
        expected = tower.encode(pixels)
        (tile,) = compiled_tiles
        (heads,) = (buffer for (name, *_), buffer in tile.program._buffers.items() if name == "heads")
        heads[:] = 0
        tile.features[:] = 0
        interrupt = Interrupt()
        interrupt.flag = heads.reshape(-1).view(np.int64)  # so the task that stores the first query interrupts the tile
        with pytest.raises(TileInterruptedError):
            tower.encode(pixels, interrupt)
        assert not tile.features.any()
        if num_threads == 1:
            assert not heads[:, :, step.ROWS_PER_TASK :].any()
        np.testing.assert_array_equal(tower.encode(pixels), expected)
    assert len(compiled_tiles) == 2  # a late thread could not have written to the last tile's scratch


def loaded(model, stage=Stage(), busy_flag=None, **settings):
    config = EngineConfig(device="cpu", compute_dtype="float32", kv_blocks=8, max_model_len=64, **settings)
    return load_stage(model, config, stage, busy_flag=busy_flag)


@pytest.mark.parametrize("has_file", [False, True])
def test_an_encoder_and_its_engine_divide_the_workers_cores(qwen, tmp_path, monkeypatch, has_file):
    model, pixels = qwen
    monkeypatch.setattr("baton.worker.resources.available_cores", lambda: 4)
    parts = loaded(model, busy_flag=BusyFlag.take(tmp_path / "busy", 5), threads=None if has_file else 4)

    def shares():
        return [fair_share(each._cores.busy, each._cores.worker, each._cores.num_cores) for each in (runner, tower)]

    with closing(parts.runner) as runner, closing(parts.image_encoder) as tower:
        tower.encode(pixels)
        assert shares() == [2, 4]  # the engine would get half, if it woke
        runner.forward([Chunk([1], 0, [[0]], 1)])
        assert shares() == [2, 2]
        tower.rest()
        assert shares() == [4, 2]
        runner.rest()
        assert shares() == [4, 4]


def test_a_worker_does_not_inherit_the_flag_of_an_encoder_that_died(tmp_path):
    cores = Cores(2, BusyFlag.take(tmp_path / "busy", 3))
    cores.share_with_encoder(1).set_busy(True)
    assert cores.busy.sum() == 1
    BusyFlag.take(tmp_path / "busy", 3)
    assert not cores.busy.any()


def test_only_the_last_stage_has_a_tower_and_it_is_whole_at_any_degree(qwen):
    model, pixels = qwen
    first, last = (
        loaded(model, stage, pipeline_parallel_size=2, tensor_parallel_size=2, threads=1) for stage in Stage.all(2)
    )
    with closing(first.runner), closing(last.runner), closing(last.image_encoder) as tower:
        assert first.image_encoder is None
        assert tower._cores.num_cores == 2
        np.testing.assert_array_equal(tower.encode(pixels), encoded(model, pixels))


def test_the_smallest_tile_compiles_all_that_larger_ones_need(qwen, compiled_tiles):
    model, pixels = qwen
    for each in (tile_of(model.architecture.tower, 1, 1), pixels):
        encoded(model, each)
    smallest, larger = (set(tile.phases["kernel"]) for tile in compiled_tiles)
    assert smallest == larger


@pytest.mark.parametrize("shape", [(8, 12, 3), (0, 8, 3), (8, 8, 4), (8, 8)])
def test_a_tile_that_is_not_whole_tokens_of_rgb_is_refused(qwen, shape):
    with pytest.raises(ValueError, match="squares of 8 pixels"):
        encoded(qwen[0], np.zeros(shape, np.uint8))


def test_a_large_tiles_scratch_goes_back_at_once(qwen, monkeypatch, compiled_tiles):
    model, pixels = qwen
    monkeypatch.setattr(encoder, "MOST_KEPT_BYTES", 2**16)
    with cpu_tower(model) as tower:
        tower.encode(pixels)
        scratch = weakref.ref(compiled_tiles.pop().program)
        assert scratch() is None


@pytest.mark.parametrize(
    ("name", "grid"), [("smolvlm-256m", (8, 8)), ("qwen3-vl-2b", (128, 128)), ("gemma4-26b", (14, 20))]
)
@pytest.mark.acceptance
def test_the_estimate_covers_the_scratch_of_a_real_towers_largest_tile(name, grid):
    model = with_real_tower(name, num_layers=1)
    described = model.architecture.tower
    config = EngineConfig(device="cpu", compute_dtype="bfloat16")
    with cpu_tower(model, compute_dtype="bfloat16", cache_weights=False) as tower:
        shape = grid[0] * described.token_side, grid[1] * described.token_side, 3
        tile = tower._packed.compile(np.empty(shape, np.uint8), num_threads=2)  # this touches no scratch
    arrays = [*tile.program._buffers.values(), *tile.program._angles.values(), tile.features]
    num_bytes = sum(each.nbytes for each in arrays)
    assert num_bytes <= tower_scratch_bytes(described, config, tile.program.num_patches) < 2 * num_bytes


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("fp8-channels", "float32"),
        *(pytest.param(form, "float32", marks=pytest.mark.acceptance) for form in ("mixed", "awq", "gptq-shuffled")),
        pytest.param("int4", "int8", marks=[pytest.mark.acceptance, pytest.mark.skipif(not HAS_INT8, reason="AVX2")]),
    ],
)
def test_quantized_matrices_give_what_their_floats_give(tmp_path, monkeypatch, form, dtype):
    monkeypatch.setattr(program, "WINDOW", 26)
    source = save_with_tower(tmp_path / "source", "smolvlm", monkeypatch, SIZES, hidden_size=96, intermediate_size=160)
    floats = quantize(source, tmp_path / "quantized", FORMATS[form], ("lm_head", "embed_tokens", "position_embedding"))
    save_file(floats, Path(source) / "model.safetensors", {"format": "pt"})
    model, pixels = model_and_tile(tmp_path / "quantized", GRIDS["smolvlm"])
    assert all(linear.encoding != Encoding() for linear in parts_of(model.architecture.tower, Linear))
    ours = encoded(model, pixels, compute_dtype=dtype)
    if dtype == "int8":
        assert 1e-3 < relative_error(ours, encoded(model, pixels)) < 0.05
    else:
        assert_like_transformers(ours, source, pixels)
        np.testing.assert_array_equal(encoded(model, pixels, compute_dtype="bfloat16"), ours)


@pytest.mark.parametrize("is_shared", [False, True])
def test_an_update_takes_effect_at_its_commit(qwen, folder_of, tmp_path, monkeypatch, is_shared):
    model, pixels = qwen
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(footprint, "_LEAST_SHARED_BYTES", 0 if is_shared else 2**30)
    other = replace(describe(folder_of("qwen3-vl", seed=1)), updates_folder=str(tmp_path / "updates"))
    with cpu_tower(model) as tower:
        before = tower.encode(pixels)
        commit = tower.stage_weights(Weights(model).updated(other))
        np.testing.assert_array_equal(tower.encode(pixels), before)
        commit()
        after = tower.encode(pixels)
    assert not np.allclose(after, before)
    assert len(list(tmp_path.glob("updates/*.v*"))) == is_shared
    np.testing.assert_array_equal(after, encoded(other, pixels, cache_weights=False))


def test_an_update_needs_room_for_the_tower_too(qwen, folder_of, tmp_path, monkeypatch):
    model, _ = qwen
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(footprint, "_LEAST_SHARED_BYTES", 0)
    other = describe(folder_of("qwen3-vl", seed=1))
    parts = loaded(model, threads=1)
    with closing(parts.runner) as runner, closing(parts.image_encoder):
        language_bytes = footprint.weight_bytes(model.architecture, runner._config)
        tower_bytes = tower_weight_bytes(model.architecture.tower, runner._config)
        for free, has_room in ((2 * language_bytes + tower_bytes, False), (2 * language_bytes + 3 * tower_bytes, True)):
            monkeypatch.setattr(resources, "memory", Mock(return_value=Mock(available=free)))
            assert (runner.stage_weights(other) is not None) == has_room


def test_a_tile_that_free_memory_cannot_hold_is_refused_and_harms_no_other(qwen, monkeypatch):
    model, pixels = qwen
    huge = tile_of(model.architecture.tower, 256, 256)
    monkeypatch.setattr(resources, "memory", Mock(return_value=Mock(available=2**27)))
    with cpu_tower(model) as tower:
        before = tower.encode(pixels)
        with pytest.raises(BatonError, match="too little free memory for an image of 2048 by 2048 pixels"):
            tower.encode(huge)
        np.testing.assert_array_equal(tower.encode(pixels), before)


def test_an_update_with_an_equal_tower_packs_nothing(qwen, tmp_path, monkeypatch):
    model, pixels = qwen
    shutil.copytree(model.name, tmp_path / "trained")
    tensors = load_file(tmp_path / "trained" / "model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["lm_head.weight"]}, tmp_path / "trained" / "model.safetensors")
    with cpu_tower(model) as tower:
        before = tower.encode(pixels)
        monkeypatch.setattr(Packer, "_pack", Mock(side_effect=AssertionError))
        tower.stage_weights(Weights(model).updated(describe(str(tmp_path / "trained"))))()
        np.testing.assert_array_equal(tower.encode(pixels), before)


def test_workers_share_one_file_for_each_tower_and_compute_dtype(qwen, folder_of, tmp_path, monkeypatch):
    model, pixels = qwen
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(footprint, "_LEAST_SHARED_BYTES", 0)
    cases = [(model, "float32"), (model, "bfloat16"), (describe(folder_of("qwen3-vl", seed=1)), "float32")]
    own = [encoded(each, pixels, compute_dtype=dtype, cache_weights=False) for each, dtype in cases]
    first = [encoded(each, pixels, compute_dtype=dtype) for each, dtype in cases]
    monkeypatch.setattr(Packer, "_pack", Mock(side_effect=AssertionError))
    second = [encoded(each, pixels, compute_dtype=dtype) for each, dtype in cases]
    np.testing.assert_array_equal([first, second], [own, own])
    assert len(list((tmp_path / "baton" / "weights").glob("*.v*"))) == len(cases)


_WITH_AVX2 = """
import sys, numpy
from baton.config import EngineConfig
from baton.engine.stage_loading import Cores, CpuImageEncoder, Weights
from baton.models.hub import describe
folder, file = sys.argv[1:]
configs = [EngineConfig(device="cpu", compute_dtype=dtype) for dtype in ("float32", "bfloat16")]
towers = [CpuImageEncoder(Weights(describe(folder)), config, Cores(1)) for config in configs]
numpy.save(file, [tower.encode(numpy.load(file)) for tower in towers])
"""


@pytest.mark.acceptance
@pytest.mark.skipif(not HAS_INT8, reason="needs AVX2")
def test_the_kernels_for_avx2_give_the_same_bits(tmp_path, monkeypatch):
    folder = save_with_tower(tmp_path, "gemma4", monkeypatch, head_dim=72)
    model, pixels = model_and_tile(folder, GRIDS["gemma4"])
    file = tmp_path / "tile.npy"
    np.save(file, pixels)
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+sse2,+avx,+fma,+f16c,+avx2"}
    subprocess.run([sys.executable, "-c", _WITH_AVX2, folder, file], env=os.environ | target, check=True)
    ours = [encoded(model, pixels, compute_dtype=dtype) for dtype in ("float32", "bfloat16")]
    np.testing.assert_array_equal(np.load(file), ours)
