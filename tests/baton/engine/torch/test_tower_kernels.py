"""Each of a tower's Triton kernels against its plain twin: on a GPU where there is one, and else in the interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.tower import Pooling, RowNorm
from tests.baton.engine.torch.test_cuda_kernels import (
    DEVICE,
    assert_close,
    each_dtype,
    normal,
    one_dtype_in_ci,
    random_weight,
    seeded,  # noqa: F401 (a fixture)
)
from tests.support import plain_kernels as plain


@each_dtype
@pytest.mark.parametrize("num_vectors", [0, 1, 2], ids=["bare", "rms", "layer"])
def test_norm_rows(dtype, num_vectors):
    rows = normal(3, 72) + 5
    norm = RowNorm(0.1, *normal(num_vectors, 72))
    assert_close(cuda.norm_rows(rows, norm, dtype), plain.norm_rows(rows, norm, dtype))


@each_dtype
@pytest.mark.parametrize("kind", ["tanh", "erf"])
@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_apply_gelu(dtype, kind, is_gated):
    ups, gates = 2 * normal(2, 2, 1100, dtype=dtype)
    ups[0, :2] = gates[0, :2] = torch.tensor([200, -200])
    gates = gates if is_gated else None
    twin = ups.clone()
    cuda.apply_gelu(ups, kind, gates)
    plain.apply_gelu(twin, kind, gates)
    assert_close(ups, twin)


@each_dtype
@pytest.mark.parametrize(
    ("is_normed", "has_gains", "is_turned"), [(True, True, True), (True, False, False), (False, False, True)]
)
def test_norm_and_turn_changes_only_the_heads_that_it_is_given(dtype, is_normed, has_gains, is_turned):
    qkv = normal(2, 3, 18, 72, dtype=dtype)
    norm = RowNorm(0.1, normal(72) if has_gains else None) if is_normed else None
    angles = normal(2, 2, 36) if is_turned else None
    twin = qkv.clone()
    cuda.norm_and_turn(qkv[:, 1], norm, angles)
    plain.norm_and_turn(twin[:, 1], norm, angles)
    assert_close(qkv, twin)


@each_dtype
@pytest.mark.parametrize(("head_dim", "num_patches"), [(64, 64), (72, 133), (12, 4)])
def test_attend_both_ways_reads_nothing_past_the_tile(dtype, head_dim, num_patches):
    room = normal(num_patches + 64, 3, 2, head_dim, dtype=dtype)
    room[num_patches:] = torch.nan
    qkv = room[:num_patches].unbind(1)
    assert_close(cuda.attend_both_ways(*qkv, 0.2), plain.attend_both_ways(*qkv, 0.2))


def test_attention_follows_a_peak_that_is_far_from_zero_and_comes_late():
    queries, keys, values = normal(70, 3, 1, 72).unbind(1)
    queries.abs_()
    keys -= 20
    keys[-1] += 10
    assert_close(cuda.attend_both_ways(queries[:2], keys, values, 1.0), values[-1:].repeat(2, 1, 1))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="the interpreter would take minutes")
@each_dtype
@pytest.mark.parametrize("head_dim", [64, 72])
def test_attention_over_the_largest_tile(dtype, head_dim):
    queries, keys, values = normal(2**16, 3, 16, head_dim, dtype=dtype).unbind(1)
    given = queries[-200:], keys, values, 0.5
    ours = cuda.attend_both_ways(*given).float()
    twin = plain.attend_both_ways(*given).float()
    assert (ours - twin).norm() < max(2 * torch.finfo(dtype).eps, 1e-4) * twin.norm()


@pytest.mark.parametrize(("count", "standardizes"), [(9, True), (16, False), (1, True)])
def test_pool_rows(count, standardizes):
    rows = normal(2 * count, 1152)
    pooling = Pooling(count, 3.0, *normal(2 * standardizes, 1152))
    assert_close(cuda.pool_rows(rows, pooling), plain.pool_rows(rows, pooling))


@one_dtype_in_ci
@pytest.mark.parametrize("kind", ["floats", "fp8-by-fp8", "int4"])
def test_tower_matmul_adds_to_its_own_output(dtype, kind):
    inputs = normal(35, 96, dtype=dtype)
    weight = random_weight(kind, 136, 96, dtype=dtype, group_size=32)
    ours = normal(35, 136)
    twin = ours.clone()
    cuda.tower_matmul(inputs, weight, ours, addend=ours)
    plain.tower_matmul(inputs, weight, twin, addend=twin)
    assert_close(ours.to(dtype), twin.to(dtype), weight)
