import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import baton.engine.torch.kernels

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "shared_bytes"),
    [(80, 166_912), (90, 232_448), pytest.param(89, 101_376, marks=pytest.mark.acceptance)],
    ids=["sm_80", "sm_90", "sm_89"],
)
def test_every_kernel_compiles_fits_the_shared_memory_and_keeps_to_its_registers(capability, shared_bytes):
    compiled = compile_for(capability, shared_bytes)
    source = "".join(path.read_text() for path in Path(baton.engine.torch.kernels.__file__).parent.glob("cuda/**/*.py"))
    assert {name for name, _, _ in compiled} == set(re.findall(r"(\w+)\[\(", source))
    assert [name for name, shared, _ in compiled if shared > shared_bytes] == []
    allowed = {"_attend": {80: 16, 89: 40, 90: 0}[capability]}  # bytes, in large steps with heads of 128
    allowed["_add_and_norm"] = {80: 152, 89: 128, 90: 0}[capability]  # after a shared expert, in small steps of 8 ranks
    assert [(name, spilled) for name, _, spilled in compiled if spilled > allowed.get(name, 0)] == []


@pytest.mark.acceptance
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (90, 232_448)])
def test_every_candidate_of_the_tuner_compiles(capability, shared_bytes):
    assert len(compile_for(capability, shared_bytes, "candidates")) > 70


@pytest.mark.acceptance
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (90, 232_448)])
def test_the_sums_of_slices_fit_the_registers_with_every_kind_of_weight(capability, shared_bytes):
    compiled = compile_for(capability, shared_bytes, "sliced")
    assert [(shared <= shared_bytes, spilled) for _, shared, spilled in compiled] == [(True, 0)] * 16


@pytest.mark.acceptance
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (90, 232_448)])
def test_the_compiler_gives_each_sum_one_order_at_every_degree(capability, shared_bytes):
    for case, (alone, *others) in compile_for(capability, shared_bytes, module="orders").items():
        assert alone and others == [alone] * len(others), case
        assert not any("fma" in order for order in alone), case


@pytest.mark.acceptance
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (90, 232_448)])
def test_float4_int8_and_shuffled_groups_fit_the_shared_memory_and_the_registers(capability, shared_bytes):
    matmuls = [each[1:] for each in compile_for(capability, shared_bytes, "formats") if each[0] == "_matmul"]
    assert len(matmuls) >= 24
    assert [(shared, spilled) for shared, spilled in matmuls if shared > shared_bytes or spilled] == []


@pytest.mark.acceptance
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (90, 232_448)])
def test_the_recurrent_kernels_fit_the_registers_at_each_family_s_widths(capability, shared_bytes):
    compiled = compile_for(capability, shared_bytes, "recurrent")
    assert [(shared <= shared_bytes, spilled) for _, shared, spilled in compiled] == [(True, 0)] * 24


@pytest.mark.acceptance
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (90, 232_448)])
def test_attention_fits_with_narrow_values_and_with_wide_heads(capability, shared_bytes):
    compiled = compile_for(capability, shared_bytes, "heads")
    assert [(shared <= shared_bytes, spilled) for _, shared, spilled in compiled] == [(True, 0)] * 15


@pytest.mark.acceptance
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (90, 232_448)])
def test_attention_to_whole_tiles_fits_at_gemma_s_widths(capability, shared_bytes):
    compiled = compile_for(capability, shared_bytes, "tiles")
    allowed = {80: 16, 90: 0}[capability]  # bytes, as for causal attention
    assert [(shared <= shared_bytes, spilled <= allowed) for _, shared, spilled in compiled] == [(True, True)] * 6


@pytest.mark.acceptance
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (90, 232_448)])
def test_sparse_and_compressed_attention_fit_with_each_type_of_cache(capability, shared_bytes):
    compiled = compile_for(capability, shared_bytes, "indexed")
    assert {"_score_entries", "_choose_entries", "_attend", "_attend_compressed"} <= {name for name, _, _ in compiled}
    assert [name for name, shared, _ in compiled if shared > shared_bytes] == []
    allowed = {"_attend": {80: 8, 90: 64}[capability]}  # bytes, in large steps. Only float32 spills more than 16
    assert [(name, spilled) for name, _, spilled in compiled if spilled > allowed.get(name, 0)] == []


@pytest.mark.acceptance
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (90, 232_448)])
def test_the_published_towers_fit_and_compile_nothing_for_a_new_size_of_tile(capability, shared_bytes):
    compiled = compile_for(capability, shared_bytes, "towers")
    names = {"_matmul", "_norm_rows", "_apply_gelu", "_norm_and_turn", "_attend_both_ways", "_pool_rows"}
    assert {name for name, _, _ in compiled} == names
    assert [(name, shared, spilled) for name, shared, spilled in compiled if shared > shared_bytes or spilled] == []


@pytest.mark.acceptance
@pytest.mark.parametrize(("capability", "shared_bytes"), [(80, 166_912), (90, 232_448)])
def test_towers_fit_in_the_other_dtypes_and_with_quantized_matrices(capability, shared_bytes):
    compiled = compile_for(capability, shared_bytes, "other-towers")
    assert [name for name, shared, _ in compiled if shared > shared_bytes] == []
    allowed = {"_matmul": {80: 240, 90: 8}[capability]}  # bytes: four bits at a depth of 4,304 on sm_80, and float32
    assert [(name, spilled) for name, _, spilled in compiled if spilled > allowed.get(name, 0)] == []


def compile_for(*arguments, module="ahead_of_time"):
    command = [sys.executable, "-m", f"tests.support.{module}", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}))
