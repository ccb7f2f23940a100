"""Reading a part of a matrix of four-bit codes, against the codes that were packed."""

import numpy as np
import pytest
import torch

from baton.models.formats.encodings import Awq, Gptq
from tests.support.quantized import round_to_codes, write_awq, write_gptq

SHAPE = 1096, 1056  # more than one tile of words each way, and no multiple of it


@pytest.mark.parametrize(("rows", "columns"), [(slice(0, 1096), slice(0, 1056)), (slice(13, 1090), slice(35, 1051))])
@pytest.mark.parametrize("form", ["awq", "gptq"])
def test_transposed_codes_are_read_into_rows(form, rows, columns):
    """Every later copy of a matrix goes along its rows, and would be many times slower through a transposed view."""
    weight = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    stored, widened = write_awq(weight, 32) if form == "awq" else write_gptq(weight, 32, 1)
    encoding = Awq(32) if form == "awq" else Gptq(32, 1)
    matrix = encoding.read({end: each.contiguous().numpy() for end, each in stored.items()}, SHAPE, rows, columns)
    np.testing.assert_array_equal(matrix.values, round_to_codes(weight, 32)[0][rows, columns])
    np.testing.assert_array_equal(matrix.widened().values, widened[rows, columns])
    assert matrix.values.strides[1] == 1
