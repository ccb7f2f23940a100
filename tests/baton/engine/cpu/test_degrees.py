"""The compiled model has the same logits and KV on any number of ranks and stages."""

import os
import random
import threading
from contextlib import closing

import numpy as np
import pytest

from baton.config import EngineConfig
from baton.engine.cpu.layout import head_axis
from baton.engine.cpu.runner import CpuRunner
from baton.engine.runner import Chunk
from baton.models.caches import caches_of
from baton.models.hub import describe
from baton.models.stages import Stage
from baton.models.tensors.sharding import Shard
from baton.models.tensors.slices import is_exact
from baton.models.tensors.weights import Weights, fingerprint
from baton.worker import resources
from baton.worker.cores import Cores
from tests.baton.engine.cpu.test_model import BFLOAT16, INT8, make_runner
from tests.support import runners
from tests.support.adapters import adapted_model, stored
from tests.support.models import FAMILIES, load_reference, reference_logits, save_tiny_model, with_heads
from tests.support.quantized import EXPERTS, FORMATS, save_quantized_model
from tests.support.workloads import random_prompt

TOKENS = random_prompt(random.Random(0), 45)
# Slices of 32 and of 64 columns cut the groups of 128, and those of whole rows.
QUANTIZED_SIZES = {"num_attention_heads": 8, "intermediate_size": 352}


def computed(model, degree=1, num_stages=1, adapter=None, **settings):
    """Returns the logits, the blocks of each cache with all their heads and layers, and the weights' fingerprint."""
    config = EngineConfig(
        kv_blocks=8, max_model_len=128, enable_lora=bool(adapter), **{"compute_dtype": "float32"} | settings
    )
    architecture = model.architecture
    caches = caches_of(architecture, config)
    layers = [{} for _ in caches]
    digests = {}
    rows = None
    for stage in Stage.all(num_stages):
        own = stage.caches(architecture, caches)
        with closing(CpuRunner(Weights(model, stage=stage), config, Cores(2), own, degree)) as runner:
            assert len(runner.ranks) == degree
            if adapter:
                runner.stage_adapter(*adapter)()
            # The second sequence never has an adapter, and the first needs logits for only some of its rows.
            chunks = [
                Chunk(TOKENS, 0, [[0, 1, 2]] * len(own), 40, adapter=adapter[0] if adapter else ""),
                Chunk(TOKENS[:3], 0, [[3]] * len(own), 3),
            ]
            rows = runner.forward_stage(chunks, rows).copy()
            digests |= runner.digests
            for place, index in enumerate(stage.cache_indices(architecture, caches)):
                blocks = with_all_heads([rank.pools[place][:4] for rank in runner.ranks], caches[index])
                layers[index] |= zip(stage.layers(architecture, caches[index]), np.moveaxis(blocks, 2, 0), strict=True)
    kv = [np.stack([each[at] for at in range(len(each))]).tobytes() for each in layers]
    logits = runner.to_host(rows)
    assert np.isfinite(logits).all()
    return logits, kv, fingerprint(digests)


def with_all_heads(pools, cache):
    num_heads = cache.layers[0].kept.num_heads
    heads = {}
    for rank, pool in enumerate(pools):
        own = range(num_heads)[Shard(rank, len(pools)).of(num_heads)]
        for head, values in zip(own, np.moveaxis(pool, 1 + head_axis(cache), 0), strict=True):
            assert heads.setdefault(head, values).tobytes() == values.tobytes()  # several ranks may keep one head
    return np.stack(list(heads.values()), 1 + head_axis(cache))


def check_layouts(model, layouts=((2, 1), (4, 2), (8, 1)), **settings):
    logits, kv, weights = computed(model, **settings)
    for degree, num_stages in layouts:
        others = computed(model, degree, num_stages, **settings)
        np.testing.assert_array_equal(others[0], logits, f"{degree} ranks in {num_stages} stages")
        assert others[1] == kv, f"the KV of {degree} ranks in {num_stages} stages differs"
        assert others[2] == weights
    return logits


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_bits_of_one_rank(tmp_path, family):
    folder = save_tiny_model(tmp_path, **with_heads(8, FAMILIES[family]))
    logits = check_layouts(describe(folder), kv_dtype="float32")
    np.testing.assert_allclose(logits[:40], reference_logits(load_reference(folder), TOKENS)[5:], atol=2e-3)


@pytest.mark.parametrize("form", [*FORMATS, "mxfp4"])
def test_every_format_has_the_bits_of_one_rank(tmp_path, form):
    folder, twin = save_quantized_model(tmp_path, form, **QUANTIZED_SIZES)
    logits = check_layouts(describe(folder), kv_dtype="float32")
    assert runners.relative_error(logits[:40], reference_logits(load_reference(twin), TOKENS)[5:]) < 1e-3


@pytest.mark.parametrize("settings", [{}, INT8], ids=str)
def test_quantized_experts_and_kv_have_the_bits_of_one_rank(tmp_path, settings):
    model = describe(save_quantized_model(tmp_path, "awq", **EXPERTS | QUANTIZED_SIZES)[0])
    check_layouts(model, kv_dtype="fp8", **settings)


@pytest.mark.parametrize(
    "form", ["int4", "int4-channels", "gptq", "mxfp4", "nvfp4", "int8-groups", "gptq-shuffled", "mixed"]
)
def test_quantized_weights_by_int8_have_the_bits_of_one_rank(tmp_path, form):
    check_layouts(describe(save_quantized_model(tmp_path, form, **QUANTIZED_SIZES)[0]), **INT8)


def test_an_adapter_on_four_bits_by_int8_has_the_bits_of_one_rank(tmp_path):
    folder, twin = save_quantized_model(tmp_path / "model", "awq", **QUANTIZED_SIZES)
    reference = adapted_model(twin)
    reference.save_pretrained(tmp_path / "adapter")
    model = describe(folder)
    logits = check_layouts(model, adapter=stored(model, tmp_path / "adapter", tmp_path / "store"), **INT8)
    expected = reference_logits(reference, TOKENS)[5:]
    plain = computed(model, **INT8)[0]
    assert runners.relative_error(logits[:40], expected) < 0.2 * runners.relative_error(plain[:40], expected)


@pytest.mark.parametrize(
    "settings",
    [BFLOAT16, {"quantization": "int8"}, {"quantization": "int8"} | INT8, {"squeeze_weights": False}],
    ids=str,
)
def test_rounded_weights_and_inputs_have_the_bits_of_one_rank(tmp_path, settings):
    check_layouts(describe(save_tiny_model(tmp_path, **with_heads(8, {"intermediate_size": 600}))), **settings)


@pytest.mark.parametrize("family", ["llama-biases", "olmo2", "deepseek-v3", "granite-moe"])
@pytest.mark.parametrize(("num_heads", "degrees"), [(6, (2, 3, 6)), (12, (3, 4, 6, 12)), (5, (5,))], ids=str)
def test_degrees_that_are_no_powers_of_two_are_exact_too(tmp_path, family, num_heads, degrees):
    heads = {"num_attention_heads": num_heads, "num_key_value_heads": num_heads, "hidden_size": 60}
    model = describe(save_tiny_model(tmp_path, **FAMILIES[family] | heads))
    check_layouts(model, [(degree, 1) for degree in degrees])


def test_a_degree_past_the_models_slices_agrees_to_rounding(tmp_path):
    model = describe(save_tiny_model(tmp_path, **with_heads(16, {})))
    assert is_exact(model.architecture, 8) and not is_exact(model.architecture, 16)
    one, many = (computed(model, degree, kv_dtype="float32")[0] for degree in (1, 16))
    assert 0 < runners.relative_error(many, one) < 1e-5


@pytest.mark.parametrize(
    ("family", "num_heads", "layouts"),
    [("llama-biases", 6, [(2, 2), (6, 1)]), ("deepseek-v3", 6, [(3, 1)]), ("qwen3.5-moe", 8, [(2, 3), (8, 1)])],
    ids=str,
)
def test_an_adapter_has_the_bits_of_one_rank(tmp_path, family, num_heads, layouts):
    folder = save_tiny_model(tmp_path / "model", **with_heads(num_heads, FAMILIES[family]))
    projections = ["o_proj", "out_proj", "q_proj", "q_b_proj", "v_proj", "in_proj_z"]
    reference = adapted_model(folder, target_modules="all-linear" if family == "llama-biases" else projections)
    reference.save_pretrained(tmp_path / "adapter")
    model = describe(folder)
    adapter = stored(model, tmp_path / "adapter", tmp_path / "store")
    logits = check_layouts(model, layouts, adapter=adapter, kv_dtype="float32")
    np.testing.assert_allclose(logits[:40], reference_logits(reference, TOKENS)[5:], atol=2e-3)
    np.testing.assert_array_equal(logits[40:], computed(model, kv_dtype="float32")[0][40:])


@pytest.mark.parametrize("family", ["olmo2", "gpt-oss", "deepseek-v3", "qwen3.5-moe", "granite-4"])
def test_ranks_keep_the_bits_in_any_chunk_and_batch(tmp_path, family):
    model = describe(save_tiny_model(tmp_path, **FAMILIES[family]))
    tokens = random_prompt(random.Random(1), 150)
    expected = runners.all_logits(make_runner(model), tokens)
    with closing(make_runner(model, Cores(2), degree=2, max_num_tokens=8)) as runner:
        runners.check_same_bits_in_any_chunk_and_batch(runner, tokens, [1, 1, 2, 13, 40], [0, 1, 13], expected)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_each_rank_stays_on_its_own_socket(tiny, tmp_path, monkeypatch):
    usable = os.sched_getaffinity(0)
    cores = sorted(usable)[:2]
    for socket, core in enumerate(cores):
        (tmp_path / f"node{socket}" / f"cpu{core}").mkdir(parents=True)
        (tmp_path / f"node{socket}" / "cpulist").touch()
    monkeypatch.setattr(resources, "NUMA_NODES", tmp_path)
    before = set(threading.enumerate())
    with closing(make_runner(tiny, Cores(2), degree=2)) as runner:
        logits = runners.all_logits(runner, TOKENS)
        started = [each for each in threading.enumerate() if each not in before]
        assert [os.sched_getaffinity(each.native_id) for each in started] == [{cores[0]}, {cores[1]}, {cores[1]}]
    assert os.sched_getaffinity(0) == usable
    np.testing.assert_array_equal(logits, runners.all_logits(make_runner(tiny), TOKENS))
