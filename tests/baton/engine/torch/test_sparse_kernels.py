"""The Triton kernels of sparse attention against their plain twins."""

import random

import pytest
import torch

pytest.importorskip("triton")

from baton.engine.runner import Chunk
from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.batch import ATTENTION_ROWS
from baton.engine.torch.kernels.cuda.mixers import attention, indexer
from baton.engine.torch.kernels.interface import Gains
from baton.models.architecture import NO_WINDOW
from tests.baton.engine.torch.test_cuda_kernels import DEVICE, assert_close, batch_of, normal
from tests.support import plain_kernels as plain

TABLE = random.Random(0).sample(range(80), 80)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_an_indexers_keys_are_normed_turned_and_cached(kv_dtype):
    batch = batch_of([Chunk([0] * 3, 14, TABLE, 1)], 16, 32, padded_rows=4)
    given = normal(4, 3, 20), normal(4, 20) + 1, Gains(normal(20), 0.1), normal(20), normal(20, 2, 6)
    pool = normal(80, 1, 2, 1, 16, 20, dtype=kv_dtype)
    before, twin_pool = pool.clone(), pool.clone()
    queries = cuda.index_and_cache(*given, pool[:, :, 1], batch)
    assert_close(queries, plain.index_and_cache(*given, twin_pool[:, :, 1], batch))
    assert_close(pool.float(), twin_pool.float())
    assert (pool.float() != before.float()).any(-1).sum() == 3


@pytest.mark.parametrize(("stride", "top_k"), [(1, 600), (4, 9)])
def test_the_best_entries_are_chosen_and_of_equal_ones_the_earlier(monkeypatch, stride, top_k):
    """Small whole numbers make every sum exact, and many scores equal. The rows are scored in groups of two."""
    monkeypatch.setattr(indexer, "MAX_INDEX_SCORES", 2 * 2048 // stride)
    monkeypatch.setattr(indexer, "_SCORING_PROGRAMS", 4)
    chunks = [Chunk([0] * 3, stride * (top_k + 1) - 3, TABLE, 1), Chunk([0] * 2, 1100, TABLE[::-1], 1)]
    batch = batch_of(chunks, 16, 32, padded_rows=6)
    given = normal(6, 3, 20).round().half(), normal(6, 3).round(), normal(80, 1, 1, 16, 20).round().half()
    ours, twin = (kernels.choose_entries(*given, batch, top_k, stride) for kernels in (cuda, plain))
    for row, position in enumerate(batch.positions[:5].tolist()):
        count = (position + 1) // stride
        assert ours[row, :count].tolist() == twin[row, :count].tolist()
    assert twin[4, -1] > top_k


@pytest.mark.parametrize("num_rows", [3, pytest.param(attention.MAX_SPREAD_ROWS + 1, marks=pytest.mark.acceptance)])
def test_attention_reads_only_the_chosen_latents(num_rows):
    """The lists have two segments. One row has fewer positions than its list has room for."""
    top_k = attention.SEGMENT + 20
    chunks = [Chunk([0], 5, TABLE, 1), Chunk([0], 1270, TABLE, 1)]
    batch = batch_of(chunks, 16, ATTENTION_ROWS, padded_rows=num_rows)
    chosen = torch.full((num_rows, top_k), 10**6, dtype=torch.int32, device=DEVICE)
    chosen[0, :6] = torch.arange(6)
    chosen[1] = torch.randperm(1271)[:top_k].sort().values
    read = torch.cat([chosen[0, :6], chosen[1]]).long()
    cache = torch.full((80, 1, 1, 16, 52), torch.nan, dtype=torch.float16, device=DEVICE)
    cache[torch.tensor(TABLE, device=DEVICE)[read // 16], 0, 0, read % 16] = normal(len(read), 52).half()
    queries = normal(num_rows, 4, 52).half()
    ours, twin = (queries.new_zeros(num_rows, 4, 40) for _ in range(2))
    cuda.attend(queries, cache, batch, NO_WINDOW, 0.1, ours, chosen=chosen)
    plain.attend(queries, cache, batch, NO_WINDOW, 0.1, twin, chosen=chosen)
    assert twin.isfinite().all()
    assert_close(ours[:2], twin[:2])
