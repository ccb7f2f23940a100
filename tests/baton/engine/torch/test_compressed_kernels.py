"""The Triton kernels of compressed attention against their plain twins."""

import random

import pytest
import torch

pytest.importorskip("triton")

from baton.engine.runner import Chunk
from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.batch import Batch, Paging, pack
from baton.engine.torch.kernels.interface import Entries, Gains, Paged, Turning, query_dtype
from tests.baton.engine.torch.test_cuda_kernels import DEVICE, assert_close, normal, seeded  # noqa: F401
from tests.support import plain_kernels as plain

SIZE = 40
NUM_BLOCKS = 24
NUM_ROWS = 8  # the last is padding
each_kv_dtype = pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float16, torch.float8_e4m3fn], ids=str)


def batches_of(*spans):
    """One sequence has no complete group, one ends its first group of 4, and one passes the end of a group of 24."""
    rng = random.Random(0)
    shuffled = [rng.sample(range(NUM_BLOCKS), NUM_BLOCKS) for _ in spans]
    chunks = [
        Chunk([0] * count, start, [blocks[8 * index : 8 * index + 8] for blocks in shuffled], 1)
        for index, (start, count) in enumerate([(0, 1), (2, 2), (93, 4)])
    ]
    packed, shape = pack(chunks, [Paging(span, 1) for span in spans], NUM_ROWS)
    return Batch.views(torch.from_numpy(packed).to(DEVICE), shape, max_positions=128)


def pool_of(slots, size, dtype):
    """It has two layers, and the tests use the second."""
    return normal(NUM_BLOCKS, 1, 2, 1, slots, size).to(dtype)


def random_turning():
    return Turning(Gains(normal(SIZE), 0.1), normal(128, 2, 6))


def check_same_writes(write, pool, num_slots):
    ours, twin = pool.clone(), pool.clone()
    write(cuda, ours[:, :, 1])
    write(plain, twin[:, :, 1])
    assert (twin.float() != pool.float()).any(-1).sum() == num_slots
    assert_close(ours.to(query_dtype(pool)), twin.to(query_dtype(pool)))


@pytest.mark.parametrize(("has_norm", "direction"), [(True, 1), (False, -1)])
def test_heads_are_turned(has_norm, direction):
    (batch,) = batches_of(16)
    turning = random_turning() if has_norm else random_turning()._replace(norm=None)
    given = normal(NUM_ROWS, 3, SIZE, dtype=torch.float16), turning, batch, torch.float32, direction
    assert_close(cuda.turn_heads(*given), plain.turn_heads(*given))


@each_kv_dtype
def test_keys_are_kept(kv_dtype):
    (batch,) = batches_of(16)
    given = normal(NUM_ROWS, SIZE), random_turning()
    pool = pool_of(16, SIZE, kv_dtype)
    check_same_writes(lambda kernels, cache: kernels.keep_keys(*given, Paged(cache, batch)), pool, NUM_ROWS - 1)


@each_kv_dtype
@pytest.mark.parametrize(("stride", "num_gates", "span", "num_ended"), [(4, 2, 16, 2), (24, 1, 48, 1)])
def test_only_the_groups_that_end_are_pooled(kv_dtype, stride, num_gates, span, num_ended):
    of_unpooled, of_entries = batches_of(span, span)
    unpooled = Paged(pool_of(span, 2 * num_gates * SIZE, torch.float32)[:, :, 1], of_unpooled)
    given = unpooled, normal(stride, num_gates, SIZE), random_turning()
    pool = pool_of(span // stride, SIZE, kv_dtype)
    check_same_writes(lambda kernels, cache: kernels.pool(*given, Paged(cache, of_entries)), pool, num_ended)


@each_kv_dtype
@pytest.mark.parametrize("reads", ["no entries", "all entries", "chosen entries"])
def test_a_row_attends_to_its_entries_and_its_window(kv_dtype, reads):
    """The heads, the window and the longest list of entries each take more than one tile."""
    of_window, of_entries = batches_of(16, 32)
    window = Paged(pool_of(16, SIZE, kv_dtype)[:, :, 1], of_window)
    chosen = torch.zeros(NUM_ROWS, 17, dtype=torch.int32, device=DEVICE)
    for row in range(3, 7):
        chosen[row] = torch.randperm(23)[:17].sort().values
    every = Entries(Paged(pool_of(8, SIZE, kv_dtype)[:, :, 1], of_entries), stride=4)
    entries = {"no entries": None, "all entries": every, "chosen entries": every._replace(chosen=chosen)}[reads]
    queries = normal(NUM_ROWS, 18, SIZE, dtype=query_dtype(window.cache))
    given = queries, 3 * normal(18), window, 21, entries
    ours, twin = (torch.full_like(queries, torch.nan) for _ in range(2))
    cuda.attend_compressed(*given, ours)
    plain.attend_compressed(*given, twin)
    assert twin[:-1].isfinite().all()
    assert_close(ours, twin)
