"""The Triton kernels of DeepSeek V4's residual streams and routing, against their plain twins."""

import pytest
import torch

pytest.importorskip("triton")

from baton.engine.runner import Chunk
from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.interface import Gains, Parts
from baton.models.architecture import Routing
from tests.baton.engine.torch.test_cuda_kernels import DEVICE, assert_close, batch_of, normal, random_weight
from tests.support import plain_kernels as plain
from tests.support.deepseek_v4 import random_connection


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("num_streams", "size", "num_rounds", "num_rows"), [(4, 72, 20, 2), (3, 1100, 1, 3)])
def test_a_branch_reads_and_writes_the_streams(num_streams, size, num_rounds, num_rows):
    connection = random_connection(num_streams, size, num_rounds, DEVICE)
    streams = normal(num_rows, num_streams * size)
    gains = Gains(normal(size), 1e-5)
    (inputs, gates), twin = (each.read_streams(streams, connection, gains, torch.float16) for each in (cuda, plain))
    assert_close(inputs, twin[0])
    assert_close(gates, twin[1])
    parts = Parts(normal(4, num_rows, size), scale=0.6, shared=normal(2, num_rows, size))
    expected = streams.clone()
    cuda.write_streams(streams, parts, gates)
    plain.write_streams(expected, parts, gates)
    assert_close(streams, expected)


def test_the_streams_merge_in_more_rows_than_a_tile_has():
    merge = random_connection(2, 300, 0, DEVICE)
    streams = normal(35, 600)
    for ours, twin in zip(
        *(each.read_streams(streams, merge, None, torch.float32) for each in (cuda, plain)), strict=True
    ):
        assert_close(ours, twin)


def test_scores_by_the_root_of_a_softplus_keep_their_digits():
    logits = torch.linspace(-40, 30, 90, device=DEVICE).view(10, 9)
    routing = Routing(9, "sqrt_softplus", normalized=False)
    choices = cuda.choose(logits, routing, normal(9), batch_of([Chunk([0] * 10, 0, [0], 1)], 16, 1), range(9))
    torch.testing.assert_close(choices.weights, logits.double().exp().log1p().sqrt().float(), rtol=1e-5, atol=0)


def test_a_table_chooses_the_experts_even_if_it_names_one_twice():
    """Expert 1 gets more slots than there are rows, and the last row is padding."""
    table = torch.tensor([[0, 2, 4], [1, 1, 1], [1, 1, 3]], dtype=torch.int32, device=DEVICE)
    batch = batch_of([Chunk([2, 1, 0, 1], 0, [0], 1)], 16, 1, padded_rows=5)
    given = normal(5, 5), Routing(3, "sqrt_softplus", scale=1.5), None, batch, range(5), table
    choices, twin = cuda.choose(*given), plain.choose(*given)
    assert choices.experts.tolist() == [[1, 1, 3], [1, 1, 1], [0, 2, 4], [1, 1, 1], [-1, -1, -1]]
    assert choices.counts.tolist() == [1, 8, 1, 1, 1]
    assert_close(choices.weights, twin.weights)
    inputs, weight = normal(5, 40), random_weight("floats", 5, 20, 40, dtype=torch.float32)
    assert_close(cuda.matmul(inputs, weight, choices=choices)[:12], plain.matmul(inputs, weight, choices=twin)[:12])
