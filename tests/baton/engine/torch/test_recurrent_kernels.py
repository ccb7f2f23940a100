"""The Triton kernels of DeltaNet and Mamba2, against their twins and against themselves at other splits."""

from itertools import pairwise

import pytest
import torch

pytest.importorskip("triton")

from baton.engine.runner import Chunk
from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.interface import Recurrence
from baton.models.architecture import DeltaNet
from tests.baton.engine.torch.test_cuda_kernels import DEVICE, assert_close, batch_of, normal, one_dtype_in_ci
from tests.support import plain_kernels as plain
from tests.support.recurrent import mixer_of

SPAN = 32
SIZES = {
    "delta-net": {
        "model_type": "qwen3_next",
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 96,
        "linear_value_head_dim": 20,
    },
    "mamba2": {
        "model_type": "nemotron_h",
        "mamba_num_heads": 6,
        "n_groups": 1,
        "ssm_state_size": 40,
        "mamba_head_dim": 20,
    },
}
pytestmark = pytest.mark.slow


@pytest.fixture(params=SIZES)
def part(request):
    torch.manual_seed(0)
    return mixer_of(**SIZES[request.param])


def random_layer(part, num_heads, num_rows, dtype=torch.float32):
    """Return the inputs and the vectors of a layer's first heads. Decays are slow, so that early tokens count."""
    keys, values = part.padded_sizes
    own_values = part.sharing * values
    firsts = torch.arange(num_heads)
    first_values = 2 * keys * num_heads + firsts * own_values
    columns = torch.stack([2 * keys * firsts, first_values, first_values + num_heads * own_values], 1)
    num_value_heads = num_heads * part.sharing
    taps = normal(num_heads, part.TAPS + 1, 2 * keys + own_values) / 4
    scalars = normal(num_value_heads, 3).abs() / 16
    net = Recurrence(part, columns.to(DEVICE, torch.int32), taps, scalars, normal(num_value_heads, values))
    projected = normal(num_rows, 2 * num_heads * (keys + own_values), dtype=dtype)
    return projected, 3 * normal(num_rows, num_value_heads * (2 if isinstance(part, DeltaNet) else 1)), net


def matrices_of(part, pool):
    return pool[..., part.state_layout.matrices :]


@one_dtype_in_ci
def test_a_step_equals_the_recurrence_a_token_at_a_time(part, dtype):
    """One span starts from nothing, one leaves a snapshot behind, and one has drafts that pass the edge of a chunk."""
    chunks = [Chunk([0] * 2, 0, [3], 1), Chunk([0] * 21, 14, [1, 5], 1), Chunk([0] * 3, 46, [0, 2], 3, num_drafts=2)]
    batch = batch_of(chunks, SPAN, None)
    projected, controls, net = random_layer(part, num_heads=2, num_rows=26, dtype=dtype)
    pool = normal(7, 2, 2, *part.kept.shape) / 4
    pool[3] = torch.nan
    before, twin_pool = pool.clone(), pool.clone()
    ours = cuda.recur(projected, controls, net, pool[:, :, 1], batch)
    for own, twin in zip(ours, plain.recur(projected, controls, net, twin_pool[:, :, 1], batch), strict=True):
        assert_close(own, twin)
    assert_close(matrices_of(part, pool), matrices_of(part, twin_pool))
    assert ours[0].isfinite().all()
    assert (pool != before).flatten(1).any(1).nonzero().flatten().tolist() == [1, 2, 3, 5]
    assert torch.equal(matrices_of(part, pool[2]), matrices_of(part, before[2]))  # its chunk is unfinished


def test_a_token_has_the_same_bits_at_any_split(part):
    projected, controls, net = random_layer(part, num_heads=1, num_rows=50)

    def computed(edges):
        pool = torch.full((2, 1, *part.kept.shape), torch.nan, device=DEVICE)
        outputs = []
        for start, stop in pairwise(edges):
            batch = batch_of([Chunk([0] * (stop - start), start, [1, 0], 1)], SPAN, None)
            outputs.append(cuda.recur(projected[start:stop], controls[start:stop], net, pool, batch)[0])
        return torch.cat(outputs), matrices_of(part, pool)

    whole = computed([0, 50])
    assert all(each.isfinite().all() for each in whole)
    assert all(map(torch.equal, computed([0, 1, 15, 16, 19, 32, 33, 50]), whole))


@pytest.mark.parametrize("part", ["delta-net"], indirect=True)
def test_spans_have_the_same_bits_alone_together_and_in_a_graphs_padded_step(part):
    """The spans touch 3, 1, 2 and 2 chunks. Their tiles start at 0, 4, 6 and 8, so some tiles belong to no span."""
    chunks = [
        Chunk([0] * length, start, [2 * index, 2 * index + 1], 1)
        for index, (start, length) in enumerate([(0, 35), (20, 1), (15, 2), (30, 5)])
    ]
    projected, controls, net = random_layer(part, num_heads=1, num_rows=48)
    before = normal(8, 1, *part.kept.shape) / 4

    def computed(steps, padded_rows=None):
        pool = before.clone()
        outputs = []
        for step in steps:
            first = sum(map(len, outputs))
            num_rows = sum(len(chunk.token_ids) for chunk in step)
            rows = slice(first, first + (padded_rows or num_rows))
            gated, _ = cuda.recur(projected[rows], controls[rows], net, pool, batch_of(step, SPAN, None, padded_rows))
            assert not gated[num_rows:].any()
            outputs.append(gated[:num_rows])
        return torch.cat(outputs), pool

    alone = computed([chunk] for chunk in chunks)
    assert all(map(torch.equal, computed([chunks]), alone))
    assert all(map(torch.equal, computed([chunks], padded_rows=48), alone))


def test_a_norm_has_the_same_bits_whichever_rank_has_each_head(part):
    *_, net = random_layer(part, num_heads=2, num_rows=0)
    gated = normal(3, *net.gains.shape)
    squares = normal(3, len(net.gains)).square()
    whole = cuda.norm_groups(gated, squares[None], 0, net, torch.float32)
    assert_close(whole, plain.norm_groups(gated, squares[None], 0, net, torch.float32))
    second = net._replace(gains=net.gains.chunk(2)[1])
    half = cuda.norm_groups(
        gated.chunk(2, 1)[1].contiguous(), torch.stack(squares.chunk(2, 1)), 1, second, torch.float32
    )
    assert torch.equal(half, whole.chunk(2, 1)[1])
