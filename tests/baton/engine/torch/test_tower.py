"""The torch-level vision tower against transformers. Its Triton kernels run on a GPU, or else in the interpreter."""

import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

pytest.importorskip("triton")

from baton import BatonError
from baton.config import EngineConfig
from baton.config.options import OptionError
from baton.engine.footprint import check_options, rank_bytes
from baton.engine.runner import Interrupt, TileInterruptedError
from baton.engine.torch.tower import embedding, encoder, parts
from baton.engine.torch_loading import CUDA_KERNELS
from baton.errors import StartupError
from baton.models.architecture import Linear, parts_of
from baton.models.description import ModelDescription
from baton.models.formats.encodings import Encoding
from baton.models.hub import describe
from baton.models.images.gpu_memory import most_patches
from baton.models.stages import Stage
from baton.models.tensors.weights import Weights
from tests.support import plain_kernels
from tests.support.quantized import FORMATS, mixed_groups, quantize
from tests.support.runners import relative_error
from tests.support.torch_ranks import INTERPRETED_KERNELS, PLAIN_KERNELS, load_on_cpu_ranks, ranks_in_threads
from tests.support.torch_towers import reference_features, tile_of, torch_tower, with_real_tower
from tests.support.vision import VISION_FAMILIES, VisionReference, save_vision_model

TRITON = (CUDA_KERNELS, "cuda:0") if torch.cuda.is_available() else (INTERPRETED_KERNELS, "cpu")
QUICKEST = TRITON if torch.cuda.is_available() else (PLAIN_KERNELS, "cpu")
# Rows and columns of tokens. The first two families have tiles of one size. Qwen's tiles here have more patches than
# its grid of positions along one side, and fewer along the other.
GRIDS = {"smolvlm": (4, 4), "gemma3": (6, 6), "qwen3-vl": (2, 5), "qwen3.5": (4, 1), "gemma4": (1, 2)}


class Case(NamedTuple):
    model: ModelDescription
    pixels: np.ndarray
    expected: np.ndarray  # from transformers


def case_in(folder, family):
    model = describe(str(folder))
    pixels = tile_of(model.architecture.tower, *GRIDS[family])
    return Case(model, pixels, reference_features(VisionReference(folder), pixels))


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @cache
    def made(family):
        return case_in(save_vision_model(tmp_path_factory.mktemp("tower"), family), family)

    return made


def assert_matches(ours, expected):
    assert (ours.dtype, ours.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(ours, expected, atol=3e-5 * np.abs(expected).max())


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_twins_give_transformers_features(case_of, family):
    model, pixels, expected = case_of(family)
    with torch_tower(model) as tower:
        assert_matches(tower.encode(pixels), expected)


@pytest.mark.parametrize(
    "family",
    [
        "gemma4",
        "qwen3.5",
        *(pytest.param(family, marks=pytest.mark.acceptance) for family in ("smolvlm", "gemma3", "qwen3-vl")),
    ],
)
def test_the_triton_kernels_give_transformers_features(case_of, family):
    model, pixels, expected = case_of(family)
    with torch_tower(model, *TRITON) as tower:
        assert_matches(tower.encode(pixels), expected)


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma4"])
def test_a_tile_of_several_bands_may_be_larger_than_the_room_that_is_kept(case_of, family, monkeypatch):
    model, pixels, expected = case_of(family)
    for module in (embedding, parts):
        monkeypatch.setattr(module, "BAND_PATCHES", 7)
    monkeypatch.setattr(encoder, "BAND_TOKENS", 3 if family == "qwen3-vl" else 1)
    monkeypatch.setattr(encoder, "most_patches", lambda *_: 9)
    with torch_tower(model, *QUICKEST) as tower:
        assert_matches(tower.encode(pixels), expected)


def test_a_tile_has_the_same_bits_whatever_came_before_and_its_result_stays(case_of):
    model, pixels, _ = case_of("qwen3-vl")
    with torch_tower(model, *QUICKEST) as tower:
        first = tower.encode(pixels)
        kept = first.copy()
        tower.encode(tile_of(model.architecture.tower, 5, 3, seed=1))
        with tower._on_own_stream():
            for room in tower._room:
                room.fill_(torch.nan)
        assert first.tobytes() == kept.tobytes() == tower.encode(pixels).tobytes()


def test_an_interrupt_ends_a_tile_after_the_branch_that_is_under_way(case_of, monkeypatch):
    model, pixels, expected = case_of("qwen3-vl")
    interrupt = Interrupt()
    branches = []
    with torch_tower(model, *QUICKEST) as tower:
        with monkeypatch.context() as patch, pytest.raises(TileInterruptedError):
            patch.setattr(parts.DeviceBranch, "forward", lambda branch, _: (branches.append(branch), interrupt.set()))
            tower.encode(pixels, interrupt)
        assert len(branches) == 1
        assert_matches(tower.encode(pixels), expected)


@pytest.mark.parametrize(("family", "dtype", "bound"), [("gemma4", "bfloat16", 0.1), ("qwen3-vl", "float16", 0.01)])
def test_the_tower_follows_the_compute_dtype(case_of, family, dtype, bound):
    model, pixels, expected = case_of(family)
    with torch_tower(model, *QUICKEST, compute_dtype=dtype) as tower:
        ours = tower.encode(pixels)
    assert ours.dtype == np.float32
    assert bound / 100 < relative_error(ours, expected) < bound


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_gemmas_towers_never_compute_in_float16(case_of, family):
    with pytest.raises(OptionError, match="float16 cannot hold"):
        check_options(case_of(family).model.architecture, EngineConfig(device="cuda", compute_dtype="float16"))


def quantized_case(source, folder, form):
    """Quantize the layers of SmolVLM's tower. Transformers gets the floats that they then stand for."""
    spared = "embed_tokens", "position_embedding", "modality_projection.proj"
    widened = quantize(source, folder / "quantized", form, spared)
    shutil.copytree(source, folder / "twin")
    save_file(widened, folder / "twin" / "model.safetensors", {"format": "pt"})
    case = case_in(folder / "twin", "smolvlm")._replace(model=describe(str(folder / "quantized")))
    assert all(linear.encoding != Encoding() for linear in parts_of(case.model.architecture.tower.branches, Linear))
    return case


def test_queries_keys_and_values_may_be_quantized_in_different_formats(case_of, tmp_path):
    form = mixed_groups(k_proj="fp8-channels", others="int8-channels")
    model, pixels, expected = quantized_case(case_of("smolvlm").model.name, tmp_path, form)
    with torch_tower(model, *QUICKEST) as tower:
        assert_matches(tower.encode(pixels), expected)


def test_only_the_matrices_in_fp8_take_inputs_in_fp8(case_of, tmp_path, monkeypatch):
    model, pixels, expected = quantized_case(case_of("smolvlm").model.name, tmp_path, FORMATS["fp8-channels"])
    multiply = plain_kernels.tower_matmul
    forms = set()

    def recorded(inputs, weight, *others, **named):
        forms.add((inputs.dtype, weight.values.dtype, weight.input_group))
        return multiply(inputs, weight, *others, **named)

    monkeypatch.setattr(plain_kernels, "tower_matmul", recorded)
    with torch_tower(model, compute_dtype="fp8") as tower:
        assert relative_error(tower.encode(pixels), expected) < 0.15
    assert forms == {(torch.bfloat16, torch.bfloat16, 0), (torch.bfloat16, torch.float8_e4m3fn, 128)}


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma4"])
def test_an_update_takes_effect_at_its_commit_and_gives_the_bits_of_a_fresh_start(case_of, family, tmp_path):
    model, pixels, _ = case_of(family)
    shutil.copytree(model.name, tmp_path / "new")
    tensors = load_file(Path(model.name) / "model.safetensors")
    save_file({name: tensor * 1.1 for name, tensor in tensors.items()}, tmp_path / "new" / "model.safetensors")
    new = describe(str(tmp_path / "new"))
    with torch_tower(model, *QUICKEST) as tower, torch_tower(new, *QUICKEST) as fresh:
        before = tower.encode(pixels).tobytes()
        commit = tower.stage_weights(Weights(model).updated(new))
        assert tower.encode(pixels).tobytes() == before
        commit()
        assert tower.encode(pixels).tobytes() == fresh.encode(pixels).tobytes() != before


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError


def test_running_out_of_memory_fails_only_that_tile(case_of, monkeypatch):
    model, pixels, expected = case_of("qwen3-vl")
    with torch_tower(model) as tower:
        with monkeypatch.context() as patching, pytest.raises(BatonError, match="40 by 16 pixels") as raised:
            patching.setattr(plain_kernels, "apply_gelu", run_out_of_memory)
            tower.encode(pixels)
        assert raised.value.__context__ is None
        assert_matches(tower.encode(pixels), expected)
    monkeypatch.setattr(plain_kernels, "apply_gelu", run_out_of_memory)
    with pytest.raises(StartupError, match="--language-model-only"):
        torch_tower(model)


def test_a_tile_with_more_columns_than_the_table_of_positions_is_refused(case_of):
    model = case_of("gemma4").model
    with torch_tower(model, *QUICKEST) as tower, pytest.raises(BatonError, match="256 patches"):
        tower.encode(tile_of(model.architecture.tower, 1, 86))


def test_only_the_last_stage_has_a_tower_and_its_degree_changes_no_bit(case_of):
    model, pixels, _ = case_of("smolvlm")
    results = []
    for degree, stage in [(1, Stage(0, 2)), (1, Stage()), (2, Stage(1, 2))]:
        config = EngineConfig(device="cpu", kv_blocks=8, max_model_len=128, tensor_parallel_size=degree)
        with ranks_in_threads():
            loaded = load_on_cpu_ranks(model, config, None, PLAIN_KERNELS, stage)
        results.append(loaded.image_encoder and loaded.image_encoder.encode(pixels).tobytes())
        loaded.runner.close()
    assert results[0] is None
    assert results[1] and results[1] == results[2]


def test_the_last_stage_leaves_room_for_the_tower_and_its_largest_tile():
    model = with_real_tower("qwen3-vl-8b").architecture

    def extra_bytes(stage=Stage(), **settings):
        config = EngineConfig(device="cuda", compute_dtype="bfloat16", max_num_tokens=16, max_batch_size=1, **settings)
        return rank_bytes(model, config, 1, stage) - rank_bytes(replace(model, tower=None), config, 1, stage)

    weights = 2 * 576e6  # the published tower has 576 million
    each_patch = (4 + 3 * 2) * 1152  # its residual stream, query, key and value
    assert extra_bytes(Stage(0, 2)) < 0.1e9  # only the embeddings in a step
    assert 0 < extra_bytes(Stage(1, 2)) - weights - 2**16 * each_patch < 0.8e9
    assert 0 < extra_bytes(max_model_len=1024) - weights - 2**12 * each_patch < 0.5e9


@pytest.mark.parametrize(("name", "most"), [("smolvlm-256m", 32**2), ("gemma3-27b", 64**2), ("gemma4-26b", 1120 * 9)])
def test_room_is_kept_only_for_the_tiles_that_a_family_has(name, most):
    assert most_patches(with_real_tower(name).architecture.tower, EngineConfig()) == most
