"""Each Triton kernel against its plain twin: on a GPU where there is one, and else in Triton's interpreter."""

import math
import random

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from baton import BatonError, InvalidRequestError, SamplingParams
from baton.engine.runner import Chunk
from baton.engine.sampling.sampler import Draw, Sampler
from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.batch import ATTENTION_ROWS, LATENT_ROWS, Batch, Paging, attention_rows, pack
from baton.engine.torch.kernels.cuda.linear import sliced
from baton.engine.torch.kernels.cuda.mixers import attention
from baton.engine.torch.kernels.interface import Gains, Heads, Latents, Parts, Slices, Weight
from baton.engine.torch.routines import CudaRoutines
from baton.models.architecture import Activation, Routing, SquaredRelu
from baton.models.tensors.slices import tree_sum
from tests.baton.engine.sampling.test_sampler import STRATEGIES, check_a_mixed_batch, filtered
from tests.support import interpreted
from tests.support import plain_kernels as plain
from tests.support.quantized import around_every_fp8
from tests.support.twins import TorchRoutines

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter has no bfloat16 arithmetic.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE.type == "cuda")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
one_dtype_in_ci = pytest.mark.parametrize(
    "dtype", [pytest.param(DTYPES[0], marks=pytest.mark.acceptance), *DTYPES[1:]], ids=str
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(ours, twin, weight=None):
    tolerance = max(4 * torch.finfo(twin.dtype).eps, 2e-5)
    if weight and weight.input_group and DEVICE.type == "cuda":  # Hopper keeps 14 bits of a sum of FP8 products
        tolerance = max(tolerance, 5e-3)
    torch.testing.assert_close(ours, twin, rtol=tolerance, atol=tolerance, equal_nan=True)


def batch_of(chunks, block_size, sharing, padded_rows=None):
    """Of one cache, whose table each chunk has. Without `sharing`, it is state."""
    paging = Paging(block_size, sharing and ATTENTION_ROWS // sharing)
    packed, sizes = pack([chunk._replace(tables=[chunk.tables]) for chunk in chunks], [paging], padded_rows)
    return Batch.views(torch.from_numpy(packed).to(DEVICE), sizes, max_positions=2048)[0]


def random_weight(kind, *shape, dtype, group_size=48):
    """With a bias. No tile divides groups of 48."""
    *experts, num_features, depth = shape
    bias = normal(*experts, num_features)
    if kind == "floats":
        return Weight(normal(*shape, dtype=dtype) * depth**-0.5, bias=bias)
    scales = normal(*experts, -(-depth // group_size), num_features) * depth**-0.5
    if kind.startswith("fp8"):
        input_group = 32 if kind == "fp8-by-fp8" else 0
        return Weight(normal(*shape).to(torch.float8_e4m3fn), scales, None, group_size, bias, input_group=input_group)
    if kind == "int8":
        return Weight(
            torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE), scales / 64, None, group_size, bias
        )
    codes = torch.randint(256, (*experts, num_features, -(-depth // 2)), dtype=torch.uint8, device=DEVICE)
    if kind == "float4":
        return Weight(codes, torch.randint_like(scales, 119, 123, dtype=torch.uint8), None, group_size, bias, True)
    if kind == "nvfp4":
        in_fp8 = (100 * scales).to(torch.float8_e4m3fn)
        return Weight(codes, in_fp8, None, group_size, bias, True, feature_scales=normal(*experts, num_features) / 300)
    zeros = torch.randint_like(scales, 16, dtype=torch.uint8) if kind in ("int4", "shuffled") else None
    group_ids = (normal(*experts, depth).argsort() // group_size).int() if kind == "shuffled" else None
    return Weight(codes, (scales / 8).half(), zeros, group_size, bias, group_ids=group_ids)


@each_dtype
@pytest.mark.parametrize(
    ("num_addends", "size", "after", "num_shared"),
    [(1, 72, False, 0), (8, 1024, False, 2), (6, 72, True, 0), (5, 72, True, 12)],
)
def test_add_and_norm(dtype, num_addends, size, after, num_shared):
    """The addends of a row lie side by side, as they do in the ranks' buffer."""
    hidden = normal(5, size)
    gains = Gains(normal(size), 0.1)
    parts = Parts(normal(5, num_addends, size).transpose(0, 1), gains if after else None, 0.5)
    if num_shared:
        parts = parts._replace(shared=normal(num_shared, 5, size), shared_gates=normal(5, 1) if after else None)
    parts = parts._replace(stream_scale=normal(1) if after else None)
    norm = None if after else gains
    twin_hidden = hidden.clone()
    assert_close(cuda.add_and_norm(hidden, parts, norm, dtype), plain.add_and_norm(twin_hidden, parts, norm, dtype))
    assert_close(hidden, twin_hidden)
    assert after or torch.equal(hidden, twin_hidden)
    ungated = parts._replace(shared_gates=None)
    assert torch.equal(cuda.add_up(ungated), plain.add_up(ungated))


def slices_at(edges, has_first=True):
    common = math.gcd(*edges)
    return Slices(torch.tensor(edges, dtype=torch.int32, device=DEVICE), common & -common, has_first)


@pytest.mark.slow
@one_dtype_in_ci
@pytest.mark.parametrize(
    ("kind", "edges", "group_size"),
    [
        ("floats", [0, 32, 96, 128, 160, 224, 256, 288, 352], 0),
        ("fp8", range(0, 385, 32), 32),
        ("fp8-by-fp8", range(0, 257, 32), 64),
        ("int4", [0, 64, 128, 256], 64),
        ("floats", [0, 12, 25, 37, 50], 0),
        ("symmetric", [0, 12, 25, 37, 50], 1),
        ("float4", [0, 40, 80], 8),
        ("nvfp4", [0, 48, 96], 16),
        ("shuffled", [0, 64, 128], 32),
        ("fp8", [0, 40, 80], 80),
    ],
    ids=str,
)
def test_a_sliced_matmul_has_the_same_bits_wherever_its_slices_are_added(monkeypatch, dtype, kind, edges, group_size):
    """The tuner's last candidate keeps each slice apart. Slices that fit the tiles are otherwise added in registers."""
    count = len(edges) - 1
    inputs, addend = normal(3, edges[-1], dtype=dtype), normal(3, 40)
    weight = random_weight(kind, 40, edges[-1], dtype=dtype, group_size=group_size)._replace(slices=slices_at(edges))
    with monkeypatch.context() as tuned:
        tuned.setattr(sliced, "best_shape", lambda site, shapes, *_: shapes[-1])
        apart = cuda.sliced_matmul(inputs, weight, addend=addend)
    assert_close(apart, plain.sliced_matmul(inputs, weight, addend=addend), weight)
    for num_addends in (each for each in (1, 2, 4) if count % each == 0):
        out = torch.full((3, num_addends, 2, 40), torch.nan, device=DEVICE)[:, :, 1].transpose(0, 1)
        cuda.sliced_matmul(inputs, weight, out, addend=addend)
        assert torch.equal(out, torch.stack([tree_sum(each.unbind()) for each in apart.chunk(num_addends)]))


@pytest.mark.slow
@one_dtype_in_ci
@pytest.mark.parametrize(
    ("kind", "shape", "group_size"),
    [
        *(("floats", shape, 0) for shape in [(1, 200, 72), (17, 64, 512), (130, 70, 100), (1100, 260, 16)]),
        *((kind, shape, 48) for kind in ("fp8", "int4") for shape in [(1, 70, 256), (130, 70, 101)]),
        ("fp8", (3, 70, 200), 200),
        ("fp8-by-fp8", (3, 70, 1100), 1100),
        ("fp8-by-fp8", (130, 70, 128), 64),
        ("symmetric", (3, 70, 256), 128),
        ("float4", (3, 70, 96), 32),
        ("nvfp4", (3, 70, 128), 16),
        ("int8", (3, 70, 101), 48),
    ],
    ids=str,
)
def test_matmuls(dtype, kind, shape, group_size):
    num_rows, num_features, depth = shape
    inputs = normal(num_rows, depth, dtype=dtype)
    weight = random_weight(kind, num_features, depth, dtype=dtype, group_size=group_size)
    assert_close(cuda.matmul(inputs, weight), plain.matmul(inputs, weight), weight)
    for activation in (Activation(), Activation(1.6, 0.07, limit=1.0, up_offset=1.0), SquaredRelu()):
        ours, twin = (kernels.gated_matmul(inputs, weight, activation) for kernels in (cuda, plain))
        assert_close(ours, twin, weight)
    wide, twin = (torch.full((num_rows, num_features), torch.nan, device=DEVICE) for _ in range(2))
    assert_close(cuda.matmul(inputs, weight, wide), plain.matmul(inputs, weight, twin), weight)


@pytest.mark.slow
@one_dtype_in_ci
@pytest.mark.parametrize(
    ("kind", "routing"),
    [
        ("floats", Routing(2, normalized=False)),
        ("fp8", Routing(3)),
        ("fp8-by-fp8", Routing(2)),
        ("nvfp4", Routing(2)),
        pytest.param("shuffled", Routing(2), marks=pytest.mark.acceptance),
        ("int4", Routing(3, "sigmoid", scale=2.5, num_groups=3, top_groups=2)),
    ],
)
def test_experts(dtype, kind, routing):
    """One expert has more rows than a tile, one has none, and the last rows are padding."""
    batch = batch_of([Chunk([0] * 70, 0, [0, 1], 1)], 48, 1, padded_rows=73)
    logits = normal(73, 9)
    logits[:, 4] += 9
    logits[:, 7] = -20
    logits[0, :7] = 1.0  # a tie
    bias = normal(9) / 100 if routing.scoring == "sigmoid" else None
    choices, twin = (kernels.choose(logits, routing, bias, batch, range(9)) for kernels in (cuda, plain))
    assert torch.equal(choices.experts, twin.experts) and torch.equal(choices.counts, twin.counts)
    assert choices.counts.sum() == 70 * routing.top_k and choices.counts[4] > 64 and choices.counts[7] == 0
    assert_close(choices.weights, twin.weights)
    inputs = normal(73, 72, dtype=dtype)
    group_size = {"fp8-by-fp8": 64, "nvfp4": 16}.get(kind, 48)
    gate_up = random_weight(kind, 9, 100, 72, dtype=dtype, group_size=group_size)
    down = random_weight(kind, 9, 72, 50, dtype=dtype, group_size=group_size)
    used = slice(70 * routing.top_k)
    gated = plain.gated_matmul(inputs, gate_up, Activation(), twin)
    assert_close(cuda.gated_matmul(inputs, gate_up, Activation(), choices)[used], gated[used], gate_up)
    outputs = plain.matmul(gated, down, choices=twin)
    assert_close(cuda.matmul(gated, down, choices=choices)[used], outputs[used], down)
    outputs[used.stop :] = torch.nan
    for edges in ([0, 1, 2, 3, 4, 5, 6, 7, 9], [3, 3, 4, 6]):  # all experts, and those of one rank
        total = plain.add_up(Parts(plain.combine(outputs, twin, slices_at(edges))))
        assert_close(cuda.combine(outputs, choices, slices_at(edges))[0], total)
    own = cuda.choose(logits, routing, bias, batch, range(3, 6))
    assert torch.equal(own.counts, twin.counts[3:6])
    assert torch.equal(own.slots[1, : own.counts[1]], twin.slots[4, : twin.counts[4]])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nans_gets_experts_that_exist():
    logits = torch.full((1, 9), torch.nan, device=DEVICE)
    choices = cuda.choose(logits, Routing(3), None, batch_of([Chunk([0], 0, [0], 1)], 16, 1), range(9))
    assert choices.experts.tolist() == [[0, 1, 2]] and choices.weights.isnan().all()


@each_dtype
@pytest.mark.parametrize(("head_dim", "norm"), [(12, None), (12, "wide"), (128, "each")])
def test_rotate_and_cache(dtype, head_dim, norm):
    batch = batch_of([Chunk([0] * 3, 46, [5, 2], 1), Chunk([0], 7, [3], 1)], 48, 7, padded_rows=6)
    qkv = normal(6, 18 * head_dim, dtype=dtype)
    pool = normal(6, 2, 3, 2, 48, head_dim, dtype=dtype)
    squares = cuda.head_squares(qkv, 16, head_dim)
    assert_close(squares, plain.head_squares(qkv, 16, head_dim))
    of_ranks = torch.stack([squares, 2 * squares, 3 * squares, 5 * squares]) if norm == "wide" else None
    heads = Heads(norm and Gains(normal(16, head_dim), 0.1), normal(64, 2, 6), of_ranks, kv_copies=2)
    twin_pool = pool.clone()
    kv_scales = torch.tensor([[0.7, 0.9], [1.4, 3.0]], device=DEVICE) if norm else None
    queries = cuda.rotate_and_cache(qkv, heads, pool[:, :, 1], batch, kv_scales)
    assert_close(queries, plain.rotate_and_cache(qkv, heads, twin_pool[:, :, 1], batch, kv_scales))
    assert_close(pool, twin_pool)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_fp8_kv_is_rounded_and_widened_as_by_torch():
    """Each token's window is itself, so attention gives back its values."""
    floats = torch.from_numpy(around_every_fp8()).view(-1, 64).to(DEVICE)
    batch = batch_of([Chunk([0], 0, [row], 1) for row in range(len(floats))], 16, 1)
    cache = torch.zeros(len(floats), 1, 2, 16, 64, device=DEVICE).to(torch.float8_e4m3fn)
    qkv = torch.nn.functional.pad(floats, (128, 0))
    queries = cuda.rotate_and_cache(qkv, Heads(None, normal(1, 2, 32)), cache, batch)
    out = torch.empty_like(queries, dtype=torch.float32)
    cuda.attend(queries, cache, batch, 1, 1.0, out)
    expected = floats.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(out[:, 0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@one_dtype_in_ci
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
    for tokens, start, block_ids, *_ in chunks:
        at = torch.arange(start + len(tokens))
        cache[torch.tensor(block_ids)[at // block_size], :, :, at % block_size] = normal(len(at), 2, 2, head_dim).to(
            dtype
        )
    batch = batch_of(chunks, block_size, sharing, padded_rows=num_tokens + 2)
    queries = normal(num_tokens + 2, 2 * sharing, head_dim, dtype=dtype)
    ours = torch.full_like(queries, torch.nan)
    twin = torch.empty_like(queries)
    sinks = 5 * normal(2 * sharing) if window == 100 else None
    kv_scales = torch.tensor([[0.3, 0.9], [1.4, 0.2]], device=DEVICE) if window == 100 else None
    cuda.attend(queries, cache, batch, window, head_dim**-0.5, ours, sinks, kv_scales)
    plain.attend(queries, cache, batch, window, head_dim**-0.5, twin, sinks, kv_scales)
    assert twin[:-1].isfinite().all()
    assert_close(ours[:-1], twin[:-1])


@pytest.mark.slow
@pytest.mark.parametrize("window", [2**30, 9])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_tile_is_seen_whole_with_the_same_bits_from_any_start_and_however_segments_are_spread(monkeypatch, window):
    """A tile of 24 tokens crosses a segment's edge, between two tokens of text on each side. Later slots are NaN."""
    start, stop = attention.SEGMENT - 12, attention.SEGMENT + 16
    kernels = cuda if DEVICE.type == "cuda" else interpreted
    cache = torch.full((36, 1, 2, 16, 12), torch.nan, device=DEVICE)
    cache[: stop // 16] = normal(stop // 16, 1, 2, 16, 12)
    queries = normal(stop - start, 6, 12)
    num_ahead = torch.tensor([0, 0, *reversed(range(24)), 0, 0], dtype=torch.int32, device=DEVICE)

    def attended(kernels, first):
        batch = batch_of([Chunk([0] * (stop - start - first), start + first, list(range(36)), 1)], 16, sharing=6)
        out = torch.full_like(queries[first:], torch.nan)
        kernels.attend(queries[first:], cache, batch, window, 0.3, out, num_ahead=num_ahead[first:])
        return out

    spread = attended(kernels, first=0)
    assert spread.isfinite().all()
    assert_close(spread, attended(plain, first=0))
    monkeypatch.setattr(attention, "MAX_SPREAD_ROWS", 0)
    assert torch.equal(attended(kernels, first=7), spread[7:])


@pytest.mark.slow
@one_dtype_in_ci
@pytest.mark.parametrize("num_tokens", [2, attention.MAX_SPREAD_ROWS], ids=["spread", "merged-in-place"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_latents_are_cached_and_attended_to(dtype, num_tokens):
    """Twelve heads go in three groups of four."""
    num_rows = num_tokens + 1
    chunk = Chunk([0] * num_tokens, attention.SEGMENT - 1, random.Random(0).sample(range(40), 40), 1)
    batch = batch_of([chunk], 16, 4 * ATTENTION_ROWS // LATENT_ROWS, padded_rows=num_rows)
    given = Latents(*(normal(num_rows, *shape, dtype=dtype) for shape in [(12, 40), (12, 12), (52,)]))
    others = Gains(normal(40), 0.1), normal(600, 2, 6)
    pool = normal(40, 1, 2, 1, 16, 52, dtype=dtype)
    twin_pool = pool.clone()
    queries = cuda.join_and_cache(given, *others, pool[:, :, 1], batch)
    assert_close(queries, plain.join_and_cache(given, *others, twin_pool[:, :, 1], batch))
    assert_close(pool, twin_pool)
    ours, twin = (torch.full_like(given.absorbed, torch.nan) for _ in range(2))
    cuda.attend(queries, pool[:, :, 1], batch, 2**30, 0.1, ours)
    plain.attend(queries, pool[:, :, 1], batch, 2**30, 0.1, twin)
    assert twin[:-1].isfinite().all()
    assert_close(ours[:-1], twin[:-1])


@each_dtype
def test_values_are_normed_and_not_turned_if_they_have_gains(dtype):
    batch = batch_of([Chunk([0] * 3, 14, [2, 1], 1)], 16, 2)
    qkv = normal(3, 8 * 24, dtype=dtype)
    heads = Heads(Gains(torch.cat([normal(6, 24), torch.ones(2, 24, device=DEVICE)]), 1e-6), normal(64, 2, 3))
    cache = normal(3, 2, 2, 16, 24, dtype=dtype)
    twin_cache = cache.clone()
    assert_close(cuda.rotate_and_cache(qkv, heads, cache, batch), plain.rotate_and_cache(qkv, heads, twin_cache, batch))
    assert_close(cache, twin_cache)
    values = qkv[2].view(8, 24)[6:].float()
    assert_close(cache[1, :, 1, 0], torch.nn.functional.rms_norm(values, [24], eps=1e-6).to(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("head_dim", "value_dim"), [(48, 20), (288, 288)], ids=["narrow-values", "wide-heads"])
@pytest.mark.parametrize("num_tokens", [2, attention.MAX_SPREAD_ROWS + 1], ids=["spread", "merged-in-place"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_attend_with_other_shapes_of_head(head_dim, value_dim, num_tokens):
    cache = normal(4, 2, 2, 16, head_dim)
    cache[:, :, 1, :, value_dim:] = torch.nan
    sharing = 2
    chunk = Chunk([0] * num_tokens, 20, [3, 0, 2, 1], 1)
    batch = batch_of([chunk], 16, sharing * ATTENTION_ROWS // attention_rows(head_dim))
    queries = normal(num_tokens, 2 * sharing, head_dim)
    sinks = normal(2 * sharing)
    ours, twin = (torch.empty(num_tokens, 2 * sharing, value_dim, device=DEVICE) for _ in range(2))
    cuda.attend(queries, cache, batch, 18, head_dim**-0.5, ours, sinks)
    plain.attend(queries, cache, batch, 18, head_dim**-0.5, twin, sinks)
    assert twin.isfinite().all()
    assert_close(ours, twin)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the sigmoid of a huge logit overflows on its way to 0
def test_cap_logits():
    logits = 40 * normal(3, 1100)
    logits[0, :3] = torch.tensor([1e30, -1e30, torch.nan])
    expected = 30 * torch.tanh(logits / 30)
    for kernels in (cuda, plain):
        capped = logits.clone()
        kernels.cap_logits(capped, 30.0)
        assert_close(capped, expected)


@each_dtype
def test_gate(dtype):
    values, gates = normal(3, 1100, dtype=dtype), normal(3, 1100)
    assert_close(cuda.gate(values, gates), plain.gate(values, gates))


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


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_copy_slots(dtype):
    chunks = [Chunk([0] * 4, 18, [0, 1], 4), Chunk([0] * 2, 20, [0, 4], 2, 2, 0), Chunk([0], 21, [0, 2], 1, 1, 1)]
    batch = batch_of(chunks, 16, 1, padded_rows=8)
    pool = normal(5, 3, 2, 2, 16, 300, dtype=dtype)
    before, twin_pool = pool.clone(), pool.clone()
    cuda.copy_slots(pool[:, :, 1], batch)
    plain.copy_slots(twin_pool[:, :, 1], batch)
    assert torch.equal(pool.float(), twin_pool.float())
    assert torch.equal(pool[2, :, 1, :, :4].float(), before[1, :, 1, :, :4].float())
    assert torch.equal(pool[2, :, 1, :, 4].float(), before[4, :, 1, :, 4].float())


def test_keep_tap():
    batch = batch_of([Chunk([0] * 3, 15, [3, 1], 1)], 16, 1, padded_rows=4)
    hidden = normal(4, 1100, dtype=torch.bfloat16).float()
    pool = normal(5, 1, 2, 1, 16, 1100, dtype=torch.bfloat16)
    twin_pool = pool.clone()
    cuda.keep_tap(hidden, pool[:, :, 1], batch)
    plain.keep_tap(hidden, twin_pool[:, :, 1], batch)
    assert torch.equal(pool, twin_pool)
    assert torch.equal(pool[1, 0, 1, 0, :2].float(), hidden[1:3])
