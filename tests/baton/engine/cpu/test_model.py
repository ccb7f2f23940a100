"""The compiled model against its twin, transformers' eager float32 model, and against itself."""

import os
import random
import subprocess
import sys
import threading

import ml_dtypes
import numba
import numpy as np
import pytest
import torch

from baton.config import EngineConfig
from baton.engine.cpu.kernels import formats, squeeze
from baton.engine.cpu.kernels.jit import FEATURES
from baton.engine.cpu.kernels.threads import fair_share
from baton.engine.cpu.runner import CpuRunner
from baton.engine.runner import Chunk
from baton.models.hub import describe
from baton.models.weights import Weights
from baton.worker.cores import BusyFlag, Cores
from tests.support.models import FAMILIES, VOCAB_SIZE, load_reference, reference_logits, save_tiny_model
from tests.support.workloads import random_prompt

TOKENS = random_prompt(random.Random(0), 300)
BFLOAT16 = pytest.param(
    {"compute_dtype": "bfloat16"},
    marks=pytest.mark.skipif(not formats.BFloat16Dot.available, reason="needs AVX512-BF16"),
)


def make_runner(model, cores=None, **settings):
    config = EngineConfig(kv_blocks=128, max_model_len=512, **settings)
    return CpuRunner(model.architecture, Weights(model, lambda *_: None), config, cores or Cores(1))


def all_logits(runner, token_ids=TOKENS):
    return runner.to_host(runner.forward([Chunk(token_ids, 0, list(range(19)), len(token_ids))]))


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"dtype": torch.float16, "tie_word_embeddings": True},
        {"dtype": torch.float32},
        {"head_dim": 80, "num_key_value_heads": 6},
        {"hidden_size": 128, "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 4},
        *(pytest.param(settings, id=name) for name, settings in FAMILIES.items()),
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    ],
    ids=str,
)
def test_logits_match_transformers(tmp_path, variant):
    folder = save_tiny_model(tmp_path, **variant)
    ours = all_logits(make_runner(describe(folder), kv_dtype="float32"))
    np.testing.assert_allclose(ours, reference_logits(load_reference(folder), TOKENS), atol=1e-3)


NARROW = [{}, {"kv_dtype": "bfloat16"}, BFLOAT16, {"quantization": "int8"}]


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


def check_same_bits(model, **settings):
    rng = random.Random(1)
    expected = all_logits(make_runner(model, **settings))
    for threads, block_size in [(1, 16), (2, 48), (3, 16)]:
        runner = make_runner(model, Cores(threads), block_size=block_size, max_num_tokens=8, **settings)
        for block_id in range(128):
            runner.block(block_id)[:] = np.nan  # what an earlier request may have left
        blocks = rng.sample(range(128), 128)
        start = 0
        while start < len(TOKENS):
            stop = min(start + rng.choice([1, 1, 1, 2, 5, 13, 40]), len(TOKENS))
            num_outputs = rng.randrange(stop - start + 1)
            others = [
                Chunk(random_prompt(rng, rng.choice([1, 3, 30])), 0, blocks[20 + 2 * i : 22 + 2 * i], 1)
                for i in range(rng.choice([0, 0, 1, 3, 14]))
            ]
            logits = runner.to_host(
                runner.forward([*others, Chunk(TOKENS[start:stop], start, blocks[:19], num_outputs)])
            )
            np.testing.assert_array_equal(logits[len(others) :], expected[stop - num_outputs : stop])
            start = stop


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


_OTHER_TARGET = """
import sys, numpy
from baton.models.hub import describe
from tests.baton.engine.cpu.test_model import all_logits, make_runner
numpy.save(sys.argv[2], [all_logits(make_runner(describe(sys.argv[1]), quantization=q)) for q in ("none", "int8")])
"""


@pytest.mark.slow
@pytest.mark.skipif("avx512f" not in FEATURES, reason="the other tests already ran on 8-lane tiles")
def test_avx2_tiles_give_the_bits_of_avx512(tiny, tmp_path):
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+sse2"}
    saved = tmp_path / "logits.npy"
    subprocess.run([sys.executable, "-c", _OTHER_TARGET, tiny.name, saved], env=os.environ | target, check=True)
    exact, rounded = np.load(saved)
    expected = all_logits(make_runner(tiny))
    assert exact.shape == (len(TOKENS), VOCAB_SIZE)
    np.testing.assert_array_equal(exact, expected)
    assert 0 < np.linalg.norm(rounded - expected) / np.linalg.norm(expected) < 0.08
