"""One matmul whose inputs are rounded, against the same arithmetic in NumPy's float64."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from baton.config import EngineConfig
from baton.engine.cpu.kernels import norms, step
from baton.engine.cpu.kernels.base.dots import HAS_INT8
from baton.engine.cpu.kernels.linear import matmul
from baton.engine.cpu.packing import Packer
from baton.engine.cpu.program import Exchange, Program
from baton.models.formats.matrix import Matrix

FEATURES = 128
DEPTH = 384
EDGES = [0, 3, 6, 9, 12]  # of the slices, in strips. They cut the groups of 128
needs_int8 = pytest.mark.skipif(not HAS_INT8, reason="needs AVX2")


def multiply(inputs, matrix, **settings):
    packer = Packer(EngineConfig(**settings), SimpleNamespace(is_quantized=matrix.scales is not None))
    program = Program(
        num_rows=len(inputs),
        num_threads=1,
        inputs=packer.inputs,
        max_experts=0,
        max_lora_rank=0,
        exchange=Exchange(1),
        rank=0,
    )
    given, strips, out = (
        program.floats("given", DEPTH),
        program.strips("inputs", DEPTH),
        program.floats("out", FEATURES),
    )
    given[: len(inputs)] = inputs
    program.for_rows(norms.normalize, norms.Norming(given, np.zeros(0, np.float32), 1, 0.0, strips))
    packed = packer.pack([matrix], np.arange(FEATURES), np.arange(DEPTH), edges=EDGES)
    program.multiply(strips, packed, out, matmul.How(matmul.STORE))
    phases = program.compile()
    counts = np.zeros(program.num_counts, np.int64)
    counts[step.ROWS] = len(inputs)
    unused = np.zeros(0, np.int64)
    batch = step.StepRows(unused, unused[None], unused, *[unused[None]] * 2, unused[None, None], unused, unused, counts)
    team = step.Team(np.zeros((1, len(phases)), np.int64), np.zeros(1, np.int64), unused, 0, 1)
    step.run_step(phases, program.used, batch, team, 0)
    return out[: len(inputs)]


def in_int8(inputs):
    strips = inputs.reshape(len(inputs), -1, 32)
    scales = np.abs(strips).max(2, keepdims=True).clip(1e-30) / np.float32(127)
    return (np.rint(strips * (1 / scales)) * scales.astype(np.float64)).reshape(inputs.shape)


def random_inputs(rng):
    """The first row is zero, and the second has the largest sums that int8 allows."""
    inputs = rng.standard_t(3, (14, DEPTH)).astype(np.float32)
    inputs[0] = 0
    inputs[1] = -2
    return inputs


def quantized(kind, rng):
    """The first feature has the largest code throughout."""
    codes = rng.integers(16, size=(FEATURES, DEPTH), dtype=np.uint8)
    codes[0] = 7 if kind.endswith("fp4") else 15
    if kind == "nvfp4":  # the scales are of every size, down to zero
        scales = rng.integers(0x7F, size=(FEATURES, DEPTH // 16), dtype=np.uint8).view(ml_dtypes.float8_e4m3fn)
        of_features = rng.uniform(1e-4, 2e-4, FEATURES).astype(np.float32)
        return Matrix(codes.view(ml_dtypes.float4_e2m1fn), scales, None, 16, feature_scales=of_features)
    if kind == "int8":
        values = rng.integers(-128, 128, (FEATURES, DEPTH), dtype=np.int8)
        values[0] = 127
        return Matrix(values, rng.normal(0, 0.001, (FEATURES, DEPTH // 128)).astype(ml_dtypes.bfloat16), None, 128)
    if kind == "mxfp4":
        scales = rng.integers(127 - 9, 127 - 3, (FEATURES, DEPTH // 32), dtype=np.uint8)
        return Matrix(codes.view(ml_dtypes.float4_e2m1fn), scales, None, 32)
    scales = rng.normal(0, 0.01, (FEATURES, DEPTH // 128)).astype(np.float16)
    return Matrix(codes, scales, rng.integers(16, size=scales.shape, dtype=np.uint8) if kind == "zeros" else None, 128)


def check(inputs, rounded, matrix, weights, **settings):
    """Each height of a tile gives the same bits, and a NaN stays in its row."""
    ours = multiply(inputs, matrix, **settings)
    np.testing.assert_allclose(ours, rounded @ weights.T, rtol=1e-5, atol=1e-5)
    assert np.abs(ours - inputs @ weights.T).max() > 1e-3
    inputs[0, 40] = np.nan
    for num_rows in range(1, len(inputs)):
        some = multiply(inputs[:num_rows], matrix, **settings)
        assert np.isnan(some[0]).all() and some[1:].tobytes() == ours[1:num_rows].tobytes()


@needs_int8
@pytest.mark.parametrize("kind", ["symmetric", "zeros", "mxfp4", "nvfp4", "int8"])
def test_quantized_weights_by_int8(kind):
    rng = np.random.default_rng(0)
    inputs, matrix = random_inputs(rng), quantized(kind, rng)
    check(inputs, in_int8(inputs), matrix, matrix.widened().values.astype(np.float64), compute_dtype="int8")


@needs_int8
def test_int8_by_int8():
    """Each slice of each feature reaches 127 of its steps, so rounding the weights loses nothing."""
    rng = np.random.default_rng(0)
    steps = rng.integers(-127, 128, (FEATURES, DEPTH))
    steps[:, ::32] = steps[0] = 127
    inputs, weights = random_inputs(rng), steps / 2048
    settings = {"compute_dtype": "int8", "quantization": "int8"}
    check(inputs, in_int8(inputs), Matrix(weights.astype(np.float32)), weights, **settings)


def test_bfloat16_by_bfloat16():
    """The weights come as a trainer's float32, and are rounded too."""
    rng = np.random.default_rng(0)
    inputs, weights = random_inputs(rng), rng.normal(0, 0.05, (FEATURES, DEPTH)).astype(np.float32)
    rounded, rounded_weights = (each.astype(ml_dtypes.bfloat16).astype(np.float64) for each in (inputs, weights))
    check(inputs, rounded, Matrix(weights), rounded_weights, compute_dtype="bfloat16")
