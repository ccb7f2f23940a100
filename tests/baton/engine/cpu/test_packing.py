"""The compiled packer against the layouts that `Format.pack` states in NumPy."""

from unittest.mock import Mock

import numpy as np
import pytest

from baton.config import EngineConfig
from baton.engine.cpu import packing
from baton.engine.cpu.kernels.linear import squeeze
from baton.engine.cpu.packing import Packer
from baton.models.formats.dtypes import numpy_dtype
from baton.models.formats.matrix import Matrix


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("compute_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
@pytest.mark.parametrize("edges", [None, [1, 2, 4]])
def test_the_compiled_packer_writes_the_bytes_of_its_twin(tiny, monkeypatch, compute_dtype, stored, edges):
    rng = np.random.default_rng(0)
    dtype = numpy_dtype(stored)
    bits = rng.integers(0, 256**dtype.itemsize, (2, 300, 192), f"u{dtype.itemsize}")  # NaNs and subnormals too
    if stored == "float32":
        bits[:, ::3] = bits[:, ::3] & 0xFFFF0000 | 0x8000  # these are ties
    experts = [Matrix(each.view(dtype)[:, 32:], bias=rng.random(300, np.float32)) for each in bits]
    features = rng.permutation(np.r_[np.arange(300), [-1] * 30])

    def packed():
        packer = Packer(EngineConfig(compute_dtype=compute_dtype), tiny.architecture)
        packer.pack(experts, features, np.arange(160), len(experts), edges)
        ((arrays, notes),) = packer.take_records()
        return [each.tobytes() for each in arrays], notes

    monkeypatch.setattr(packing, "transposed", transposed := Mock(wraps=packing.transposed))
    compiled = packed()
    assert transposed.call_count == 4
    monkeypatch.setattr(packing, "can_transpose", lambda *_: False)
    assert packed() == compiled and transposed.call_count == 4


@pytest.mark.parametrize(
    ("values", "magnitudes"),
    [
        ([1.0], [58, 59, 60, 61, 62, 63, 64, 65]),
        ([0.0, 0.0, 0.0, -1.0, 4.0, 1024.0, 4.0], [0, 60, 61, 62, 63, 64, 65, 66]),
        ([0.0], [0, 1, 2, 3, 4, 5, 6, 7]),
        ([np.inf], [120, 121, 122, 123, 124, 125, 126, 127]),
    ],
)
def test_a_squeezed_groups_codes_surround_the_median_of_its_weights_that_are_not_zero(values, magnitudes):
    group = np.resize(values, (1, 4096)).astype(numpy_dtype("bfloat16"))
    squeezed, _ = squeeze.squeeze(group.view(np.uint8), first_patch=9)
    header = [*magnitudes, *(each | 0x80 for each in magnitudes), 9, *[0] * 47]
    assert squeezed[0, : squeeze.HEADER_BYTES].tolist() == header
