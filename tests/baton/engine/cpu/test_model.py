"""The compiled model against its twin, transformers' eager float32 model, and against itself."""

import json
import os
import random
import subprocess
import sys
import threading
from dataclasses import replace

import ml_dtypes
import numba
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config import EngineConfig
from baton.engine.cpu.kernels.base import vector
from baton.engine.cpu.kernels.base.dots import HAS_INT8
from baton.engine.cpu.kernels.base.jit import FEATURES
from baton.engine.cpu.kernels.base.threads import fair_share
from baton.engine.cpu.kernels.linear import squeeze
from baton.engine.cpu.runner import CpuRunner
from baton.models.caches import caches_of
from baton.models.hub import describe
from baton.models.tensors.weights import Weights
from baton.worker.cores import BurstHold, BusyFlag, Cores
from tests.support import runners
from tests.support.models import (
    FAMILIES,
    MIXTURES,
    OTHER_CACHES,
    YARN,
    load_reference,
    reference_logits,
    save_tiny_model,
)
from tests.support.quantized import EXPERTS, around_every_fp8, save_quantized_model
from tests.support.runners import relative_error
from tests.support.workloads import random_prompt

TOKENS = random_prompt(random.Random(0), 300)
BFLOAT16 = {"compute_dtype": "bfloat16"}
INT8 = {"compute_dtype": "int8" if HAS_INT8 else "float32"}


def make_runner(model, cores=None, degree=1, **settings):
    config = EngineConfig(kv_blocks=128, max_model_len=512, **{"compute_dtype": "float32"} | settings)
    return CpuRunner(Weights(model), config, cores or Cores(1), caches_of(model.architecture, config), degree)


def all_logits(runner, token_ids=TOKENS):
    return runners.all_logits(runner, token_ids)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"dtype": torch.float16, "tie_word_embeddings": True},
        {"dtype": torch.float32},
        {"head_dim": 80, "num_key_value_heads": 6},
        {"hidden_size": 128, "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 4},
        *(pytest.param(settings, id=name) for name, settings in FAMILIES.items() if "sliding" in name),
        *(pytest.param(FAMILIES[name], id=name) for name in OTHER_CACHES),
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 8, "mscale": 1.0, "mscale_all_dim": 0.5}},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    ],
    ids=str,
)
def test_logits_match_transformers(tmp_path, variant):
    folder = save_tiny_model(tmp_path, **variant)
    ours = all_logits(make_runner(describe(folder), kv_dtype="float32"))
    np.testing.assert_allclose(ours, reference_logits(load_reference(folder), TOKENS), atol=1e-3)


NARROW = [{}, {"kv_dtype": "bfloat16"}, BFLOAT16, {"quantization": "int8"} | INT8]


@pytest.mark.slow
@pytest.mark.parametrize("settings", NARROW, ids=str)
def test_narrow_formats_stay_close(tiny, reference, settings):
    ours = all_logits(make_runner(tiny, **settings))
    expected = reference_logits(reference, TOKENS)
    assert 0 < np.linalg.norm(ours - expected) / np.linalg.norm(expected) < (0.08 if settings else 0.003)


@pytest.mark.parametrize("settings", NARROW, ids=str)
def test_a_row_has_the_same_bits_in_any_chunk_batch_block_and_team(tiny, settings):
    check_same_bits(tiny, **settings)


@pytest.mark.parametrize("family", [name for name in FAMILIES if "sliding" in name])
def test_a_row_has_the_same_bits_past_a_sliding_window(tmp_path, family):
    check_same_bits(describe(save_tiny_model(tmp_path, **FAMILIES[family])))


@pytest.mark.parametrize("family", [*MIXTURES, *OTHER_CACHES, "gemma3", "olmo2"])
def test_a_row_has_the_same_bits_whatever_its_neighbours_choose(tmp_path, family):
    check_same_bits(describe(save_tiny_model(tmp_path, **FAMILIES[family])))


@pytest.mark.parametrize(("form", "settings"), [("fp8-blocks", {}), ("awq", {}), ("awq", INT8)], ids=str)
def test_a_row_has_the_same_bits_with_quantized_experts_and_kv(tmp_path, form, settings):
    check_same_bits(describe(save_quantized_model(tmp_path, form, **EXPERTS)[0]), kv_dtype="fp8", **settings)


@pytest.mark.skipif(not HAS_INT8, reason="needs AVX2")
@pytest.mark.parametrize("form", ["int4", "awq", "mxfp4"])
def test_four_bits_by_int8_stay_close(tmp_path, form):
    folder, twin = save_quantized_model(tmp_path, form)
    expected = reference_logits(load_reference(twin), TOKENS)
    assert 0.003 < relative_error(all_logits(make_runner(describe(folder), **INT8)), expected) < 0.1


@pytest.mark.parametrize("settings", NARROW[2:], ids=str)
def test_experts_take_rounded_inputs_too(tmp_path, settings):
    folder = save_tiny_model(tmp_path, **FAMILIES["granite-moe"])
    check_same_bits(describe(folder), **settings)
    expected = reference_logits(load_reference(folder), TOKENS)
    errors = np.linalg.norm(all_logits(make_runner(describe(folder), **settings)) - expected, axis=1)
    assert 0 < np.median(errors / np.linalg.norm(expected, axis=1)) < 0.08  # some rows choose other experts


@pytest.mark.parametrize("family", ["deepseek-v3", "qwen3.5", "nemotron-h"])
@pytest.mark.parametrize("settings", [*NARROW[2:], {"kv_dtype": "fp8"}], ids=str)
def test_latents_and_state_take_narrow_formats_too(tmp_path, family, settings):
    folder = save_tiny_model(tmp_path, **FAMILIES[family])
    check_same_bits(describe(folder), **settings)
    expected = reference_logits(load_reference(folder), TOKENS)
    errors = np.linalg.norm(all_logits(make_runner(describe(folder), **settings)) - expected, axis=1)
    assert 0 < np.median(errors / np.linalg.norm(expected, axis=1)) < 0.25


def test_a_step_reads_only_the_experts_that_it_uses(tmp_path):
    """Transformers says which those are, and the others' weights become NaN."""
    folder = save_tiny_model(tmp_path, **FAMILIES["qwen3-moe"])
    expected = all_logits(make_runner(describe(folder)), TOKENS[:3])
    first, last = load_reference(folder)(torch.tensor([TOKENS[:3]]), output_router_logits=True).router_logits
    used = set(first.topk(5).indices.flatten().tolist())
    tensors = load_file(tmp_path / "model.safetensors")
    for expert in set(range(70)) - used:
        tensors[f"model.layers.0.mlp.experts.{expert}.up_proj.weight"][:] = torch.nan
    save_file(tensors, tmp_path / "changed.safetensors")
    runner = make_runner(replace(describe(folder), weight_files=(str(tmp_path / "changed.safetensors"),)))
    np.testing.assert_array_equal(all_logits(runner, TOKENS[:3]), expected)
    experts, counts = last.topk(5).indices.unique(return_counts=True)
    # The last layer's tasks have each expert once, with all its rows.
    listed = runner._compiled[0].program.used[: len(experts)]
    assert (listed[:, 0].tolist(), listed[:, 2].tolist()) == (experts.tolist(), counts.tolist())
    assert np.isnan(all_logits(runner)).any()
    np.testing.assert_array_equal(all_logits(runner, TOKENS[:3]), expected)


def test_fp8_kv_is_rounded_and_widened_as_by_torch():
    @numba.njit
    def through(floats, codes):
        for at in range(0, len(floats), vector.WIDTH):
            vector.store(vector.load(floats, at), codes, at)
            vector.store(vector.load(codes, at), floats, at)
        return floats

    floats = around_every_fp8()
    expected = torch.tensor(floats).clamp(-448, 448).to(torch.float8_e4m3fn).float().numpy()
    np.testing.assert_array_equal(through(floats, np.empty(len(floats), vector.FLOAT8)), expected)


def test_fp8_kv_takes_half_the_memory_and_stays_near(tiny, reference):
    runner = make_runner(tiny, kv_dtype="fp8")
    assert 2 * runner.ranks[0].pools[0].nbytes == make_runner(tiny).ranks[0].pools[0].nbytes
    assert 0.003 < relative_error(all_logits(runner), reference_logits(reference, TOKENS)) < 0.3


def check_same_bits(model, **settings):
    expected = all_logits(make_runner(model, **settings))
    for threads, block_size in [(1, 16), (2, 48), (3, 16)]:
        runner = make_runner(model, Cores(threads), block_size=block_size, max_num_tokens=8, **settings)
        runners.check_same_bits_in_any_chunk_and_batch(
            runner, TOKENS, [1, 1, 1, 2, 5, 13, 40], [0, 0, 1, 3, 13], expected
        )


@pytest.mark.parametrize("settings", [{}, BFLOAT16], ids=str)
def test_squeezed_weights_give_the_same_bits(tmp_path, settings):
    model = describe(save_tiny_model(tmp_path, intermediate_size=300))
    plain = make_runner(model, squeeze_weights=False, **settings)
    np.testing.assert_array_equal(all_logits(make_runner(model, **settings)), all_logits(plain))


def test_squeezing_loses_no_bfloat16_value():
    @numba.njit
    def expanded(packed, offset, patches, out):
        patch = squeeze.first_patch(packed, offset)
        for start in range(0, out.nbytes, 4096):
            patch = squeeze.expand(packed, offset, (start, 4096, 0, 0), patches, patch, out[start // 2 :])
        return out

    rng = np.random.default_rng(0)
    every = np.arange(2**16, dtype=np.uint16)
    usual = rng.normal(size=2**16).astype(ml_dtypes.bfloat16).view(np.uint16)
    groups = np.stack([every, usual * (every % 3 == 0), every * 0, rng.permutation(every), every | 0x7F00, usual])
    packed, patches = squeeze.squeeze(groups.view(np.uint8), 0)
    for index, group in enumerate(groups):
        result = expanded(packed.ravel(), index * packed.shape[1], patches, np.empty_like(group))
        np.testing.assert_array_equal(result, group)
    packed, patches = squeeze.squeeze(groups[[1, 5]].view(np.uint8), 0)
    assert packed.nbytes + patches.nbytes < 0.76 * groups[:2].nbytes


def test_taking_cores_back_in_the_middle_of_steps_changes_nothing(tiny, tmp_path):
    ours, theirs = (Cores(4, BusyFlag.take(tmp_path / "busy", index)) for index in range(2))
    runner = make_runner(tiny, ours)
    expected = all_logits(make_runner(tiny))
    done = threading.Event()

    def come_and_go():
        while not done.wait(0.0002):
            theirs.set_busy(not theirs.busy[theirs.worker])

    threading.Thread(target=come_and_go, daemon=True).start()
    results = [all_logits(runner) for _ in range(100)]
    done.set()
    assert all(np.array_equal(result, expected) for result in results)


@pytest.mark.parametrize(
    ("busy", "num_cores", "shares"),
    [([1, 0], 2, [2, 1]), ([1, 1], 2, [1, 1]), ([1, 1, 1], 8, [3, 3, 2]), ([1, 1, 1], 2, [1, 1, 1])],
)
def test_busy_workers_divide_the_cores(busy, num_cores, shares):
    assert [fair_share(np.array(busy), worker, num_cores) for worker in range(len(busy))] == shares


def test_finished_prompts_are_held_while_more_are_waiting_and_a_generation_worker_is_idle_here(tmp_path):
    ours, theirs = (BusyFlag.take(tmp_path / "busy", index) for index in range(2))
    Cores(2, ours).set_busy(True)
    hold = BurstHold(ours, is_generation_worker=False)
    BurstHold(theirs, is_generation_worker=False)
    assert not hold.holds(1, 100)
    BurstHold(theirs, is_generation_worker=True)
    assert [hold.holds(*counts) for counts in [(0, 1), (1, 15), (7, 9), (13, 3)]] == [False, True, True, False]
    assert [hold.holds(1, 100) for _ in range(4)] == [True, True, True, False]
    Cores(2, theirs).set_busy(True)
    assert not hold.holds(1, 100)


_OTHER_TARGET = """
import json, sys, numpy
from baton.models.hub import describe
from tests.baton.engine.cpu.test_model import all_logits, make_runner
numpy.save(sys.argv[1], [all_logits(make_runner(describe(folder), **how)) for folder, how in json.loads(sys.argv[2])])
"""
_AVX = "+sse2,+avx,+fma,+f16c"


@pytest.mark.slow
@pytest.mark.skipif(not HAS_INT8, reason="needs AVX2")
@pytest.mark.parametrize(
    ("processor", "features"),
    [
        pytest.param("haswell", f"{_AVX},+avx2", id="AVX2"),
        pytest.param("skylake-avx512", f"{_AVX},+avx2,+avx512f,+avx512bw", id="AVX-512", marks=pytest.mark.acceptance),
        pytest.param("alderlake", f"{_AVX},+avx2,+avxvnni", id="AVX-VNNI", marks=pytest.mark.acceptance),
        pytest.param("sandybridge", _AVX, id="no-tables", marks=pytest.mark.acceptance),
    ],
)
def test_the_kernels_for_other_processors_give_the_same_bits(tiny, tmp_path, processor, features):
    if not set(features.replace("+", "").split(",")) <= FEATURES:
        pytest.skip("this processor cannot run those kernels")
    folders = {form: save_quantized_model(tmp_path / form, form)[0] for form in ("fp8-blocks", "awq", "mxfp4")}
    cases = [(tiny.name, {}), (tiny.name, BFLOAT16), (folders["fp8-blocks"], {}), (folders["awq"], {})]
    cases += [(save_tiny_model(tmp_path / name, **FAMILIES[name]), {}) for name in ("qwen3.5", "nemotron-h", "glm-5")]
    if "avx2" in features:
        cases += [(folders["awq"], INT8), (folders["mxfp4"], INT8), (tiny.name, INT8 | {"quantization": "int8"})]
    check_on_other_processor(cases, processor, features, tmp_path)


@pytest.mark.acceptance
@pytest.mark.skipif(not HAS_INT8, reason="needs AVX2")
def test_nvfp4_int8_and_shuffled_groups_have_the_same_bits_with_avx2(tmp_path):
    folders = {form: save_quantized_model(tmp_path / form, form)[0] for form in ("mixed", "gptq-shuffled")}
    cases = [(folders["mixed"], {}), (folders["mixed"], INT8), (folders["gptq-shuffled"], INT8)]
    check_on_other_processor(cases, "haswell", f"{_AVX},+avx2", tmp_path)


def check_on_other_processor(cases, processor, features, tmp_path):
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    command = [sys.executable, "-c", _OTHER_TARGET, tmp_path / "logits.npy", json.dumps(cases)]
    subprocess.run(command, env=os.environ | target, check=True)
    for (folder, settings), theirs in zip(cases, np.load(tmp_path / "logits.npy"), strict=True):
        np.testing.assert_array_equal(theirs, all_logits(make_runner(describe(folder), **settings)), str(settings))
