"""Each Triton kernel against its plain twin: on a GPU where there is one, and else in Triton's interpreter."""

import random

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton import BatonError, InvalidRequestError, SamplingParams
from baton.engine.runner import Chunk
from baton.engine.sampling.sampler import Draw, Sampler
from baton.engine.torch.kernels import cuda, plain
from baton.engine.torch.kernels.batch import Batch, pack
from baton.engine.torch.kernels.cuda import attention
from baton.engine.torch.kernels.interface import Heads
from baton.engine.torch.routines import CudaRoutines
from tests.baton.engine.sampling.test_sampler import STRATEGIES, check_a_mixed_batch, filtered
from tests.support.twins import TorchRoutines

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(ours, twin):
    tolerance = max(4 * torch.finfo(twin.dtype).eps, 2e-5)
    torch.testing.assert_close(ours, twin, rtol=tolerance, atol=tolerance, equal_nan=True)


def batch_of(chunks, block_size, sharing, padded_rows=None):
    packed, sizes = pack(chunks, block_size, sharing, padded_rows)
    return Batch.view(torch.from_numpy(packed).to(DEVICE), sizes, max_positions=2048)


@each_dtype
@pytest.mark.parametrize(("num_ranks", "size"), [(1, 72), (3, 1024)])
def test_add_and_norm(dtype, num_ranks, size):
    hidden = normal(5, size)
    parts = normal(num_ranks, 5, size, dtype=dtype)
    gains = normal(size)
    twin_hidden = hidden.clone()
    assert_close(cuda.add_and_norm(hidden, parts, gains, 0.1), plain.add_and_norm(twin_hidden, parts, gains, 0.1))
    assert torch.equal(hidden, twin_hidden)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize("shape", [(1, 200, 72), (17, 64, 512), (130, 70, 100), (1100, 260, 16)], ids=str)
def test_matmuls(dtype, shape):
    num_rows, num_features, depth = shape
    inputs = normal(num_rows, depth, dtype=dtype)
    weight = normal(num_features, depth, dtype=dtype) * depth**-0.5
    assert_close(cuda.matmul(inputs, weight), plain.matmul(inputs, weight))
    assert_close(cuda.gated_matmul(inputs, weight), plain.gated_matmul(inputs, weight))
    wide, twin = (torch.full((num_rows, num_features), torch.nan, device=DEVICE) for _ in range(2))
    assert_close(cuda.matmul(inputs, weight, wide), plain.matmul(inputs, weight, twin))


@each_dtype
@pytest.mark.parametrize(("head_dim", "biased", "normed"), [(12, False, False), (12, True, False), (128, False, True)])
def test_rotate_and_cache(dtype, head_dim, biased, normed):
    batch = batch_of([Chunk([0] * 3, 46, [5, 2], 1), Chunk([0], 7, [3], 1)], 48, 7, padded_rows=6)
    qkv = normal(6, 18 * head_dim, dtype=dtype)
    pool = normal(6, 2, 3, 2, 48, head_dim, dtype=dtype)
    bias = normal(18 * head_dim) if biased else None
    gains = normal(2, head_dim) if normed else None
    heads = Heads(bias, gains, 0.1, normal(64, 2, head_dim // 2))
    twin_pool = pool.clone()
    queries = cuda.rotate_and_cache(qkv, heads, pool[:, :, 1], batch)
    assert_close(queries, plain.rotate_and_cache(qkv, heads, twin_pool[:, :, 1], batch))
    assert_close(pool, twin_pool)


@pytest.mark.slow
@each_dtype
@pytest.mark.parametrize(("head_dim", "sharing", "block_size"), [(12, 3, 48), (128, 7, 16)])
@pytest.mark.parametrize("window", [2**30, 100])
@pytest.mark.parametrize("num_tokens", [2, attention.MAX_SPREAD_ROWS], ids=["spread", "merged-in-place"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a row of padding computes on whatever is there
def test_attend(dtype, head_dim, sharing, block_size, window, num_tokens):
    """The first chunk crosses a segment's edge, and every slot that no token has written is NaN."""
    pool = torch.full((80, 2, 2, 2, block_size, head_dim), torch.nan, dtype=dtype, device=DEVICE)
    cache = pool[:, :, 1]
    blocks = random.Random(0).sample(range(80), 80)
    chunks = [Chunk([0] * num_tokens, attention.SEGMENT - 1, blocks[:40], 1), Chunk([0], 0, blocks[40:], 1)]
    for tokens, start, block_ids, _ in chunks:
        at = torch.arange(start + len(tokens))
        cache[torch.tensor(block_ids)[at // block_size], :, :, at % block_size] = normal(len(at), 2, 2, head_dim).to(
            dtype
        )
    batch = batch_of(chunks, block_size, sharing, padded_rows=num_tokens + 2)
    queries = normal(num_tokens + 2, 2 * sharing, head_dim, dtype=dtype)
    ours = torch.full_like(queries, torch.nan)
    twin = torch.empty_like(queries)
    cuda.attend(queries, cache, batch, window, ours)
    plain.attend(queries, cache, batch, window, twin)
    assert twin[:-1].isfinite().all()
    assert_close(ours[:-1], twin[:-1])


def sampler_of(logits):
    return Sampler(CudaRoutines(logits.shape[1], DEVICE)), torch.tensor(logits, dtype=torch.float32, device=DEVICE)


def test_a_mixed_batch_is_sampled_as_by_the_twin():
    def sample(logits, draws):
        sampler, rows = sampler_of(logits)
        return sampler.sample(rows, draws)

    check_a_mixed_batch(sample, 100 if DEVICE.type == "cuda" else 24)


@pytest.mark.parametrize("options", STRATEGIES, ids=str)
def test_filters_keep_what_transformers_keeps_in_a_row_of_several_passes(options):
    row = np.random.default_rng(1).normal(size=9000).astype(np.float32) * 3
    sampler, rows = sampler_of(row[None])
    params = SamplingParams(seed=0, **options)
    draws = [Draw(0, params, 0, position) for position in range(50 if DEVICE.type == "cuda" else 2)]
    assert sampler.sample(rows, draws) == Sampler(TorchRoutines()).sample(row[None], draws)
    np.testing.assert_allclose(sampler.distribution(0), filtered(row, params), rtol=1e-4, atol=1e-30)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bad_row_fails_alone_and_ties_go_to_the_lowest_id(temperature):
    logits = np.full((4, 9000), -np.inf)
    logits[0, :2] = [1, np.nan]
    logits[1, 8000] = np.inf
    logits[3, [4100, 8196, 8999]] = [0.0, -0.0, 0.0]
    sampler, rows = sampler_of(logits)
    params = SamplingParams(seed=0, temperature=temperature, logprobs=5)
    nan, infinite, empty, good = sampler.sample(rows, [Draw(row, params, 0, 0) for row in range(4)])
    assert (type(nan), type(infinite), type(empty)) == (BatonError, BatonError, InvalidRequestError)
    assert list(good.top_logprobs.items()) == [(each, pytest.approx(-np.log(3))) for each in (4100, 8196, 8999)]
    assert temperature or good.token_id == 4100
