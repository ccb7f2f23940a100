"""The tuner, on a clock that the tests set: on a GPU where there is one, and else in Triton's interpreter."""

import json
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import count

import pytest
import torch

pytest.importorskip("triton")

from baton.config import EngineConfig
from baton.engine import torch_loading
from baton.engine.kv.cpu import SharedPool
from baton.engine.runner import Chunk
from baton.engine.torch import tuner
from baton.engine.torch.kernels import cuda
from baton.engine.torch.kernels.cuda import tuning
from baton.engine.torch.kernels.cuda.linear import cublas, products, sliced, tiles
from baton.engine.torch.kernels.cuda.mixers import attention
from baton.engine.torch.kernels.interface import Weight
from baton.engine.torch.rank import RunnerSpec
from baton.models.architecture import Activation
from baton.models.hub import describe
from baton.models.tensors.slices import tree_sum
from tests.baton.engine.torch.test_cuda_kernels import DEVICE, assert_close, batch_of, normal, random_weight, slices_at
from tests.support import plain_kernels as plain
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.quantized import save_quantized_model


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tuning.winners.cache_clear()
    yield
    tuning.winners.cache_clear()


def test_the_quickest_shape_that_gives_the_same_bits_wins_and_is_kept(caplog):
    """The quickest of all differs by less than a float16 shows."""
    shapes = {(0,): (1.0, 10), (1,): (1.0, 5), (2,): (1 + 2**-20, 1), (3,): (1.0, 7)}  # a result and a time
    launched = []
    out = torch.zeros(3, dtype=torch.float16, device=DEVICE)

    def launch(shape, target):
        launched.append(shape)
        target.fill_(shapes[shape][0])

    def timer(run):
        run()
        return shapes[launched[-1]][1]

    def chosen(site="site", among=shapes):
        tuning.launch_best(site, list(among), launch, out)
        return launched[-1]

    with tuning.tuning(timer) as examined:
        assert chosen() == (0,)
    assert examined.findings == {"site": tuning.Finding((1,), 10, 5, num_dropped=1)}
    path = tuning.save(out.device, examined.findings)
    assert (chosen(), chosen("other"), chosen(among=[(0,), (3,)])) == ((1,), (0,), (0,))
    for text in (json.dumps(json.loads(path.read_text()) | {"version": 2}), "[", "[]"):
        path.write_text(text)
        tuning.winners.cache_clear()
        caplog.clear()
        assert chosen() == (0,) and "default shapes" in caplog.text


def each_shape(monkeypatch, module, call):
    """What the call gives with each of its candidates."""
    seen = []
    monkeypatch.setattr(module, "launch_best", lambda site, shapes, *_: seen.extend(shapes))
    call()
    assert len(seen) > 3
    for shape in seen:
        monkeypatch.setattr(module, "launch_best", lambda site, shapes, launch, out, shape=shape: launch(shape, out))
        yield call()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["floats", "fp8", "int4"])
@pytest.mark.parametrize("num_rows", [3, 20, 260])
def test_every_tile_matches_the_twin(monkeypatch, kind, num_rows):
    inputs = normal(num_rows, 136, dtype=torch.float16)
    weight = random_weight(kind, 70, 136, dtype=torch.float16, group_size=128)
    twin = plain.gated_matmul(inputs, weight, Activation())
    for ours in each_shape(monkeypatch, products, lambda: cuda.gated_matmul(inputs, weight, Activation())):
        assert_close(ours, twin)


def test_slices_are_spread_over_the_gpu_only_once_the_tuner_has_found_that_quicker(monkeypatch):
    monkeypatch.setattr(sliced, "tiles_for", lambda *given: tiles.tiles_for(*given)[:1])
    inputs = normal(2, 256, dtype=torch.float16)
    weight = random_weight("floats", 32, 256, dtype=torch.float16)._replace(slices=slices_at(range(0, 257, 32)))
    clock = count(100, -10)
    with tuning.tuning(lambda _: next(clock)) as examined:
        before = cuda.sliced_matmul(inputs, weight)
    assert list(examined.findings.values()) == [tuning.Finding((1,), 100, 80, num_dropped=0)]
    tuning.save(inputs.device, examined.findings)
    after = cuda.sliced_matmul(inputs, weight)
    assert (len(before), len(after)) == (2, 8)
    assert torch.equal(tree_sum(before.unbind()), tree_sum(after.unbind()))


@pytest.mark.skipif(not cublas.CAN_FORBID_SPLIT_K, reason="needs torch 2.10")
@pytest.mark.parametrize("library_agrees", [True, False])
def test_cublas_runs_only_at_sizes_where_it_gave_the_same_bits(monkeypatch, library_agrees):
    """The library is replaced by one that is known to agree, or to differ in one bit of one output."""
    monkeypatch.setattr(cublas, "_LEAST_OUTPUTS", 0)
    monkeypatch.setattr(cublas, "_is_exact", cache(cublas._is_exact.__wrapped__))
    inputs = normal(1024, 32, dtype=torch.float16)
    weight = Weight(normal(16, 32, dtype=torch.float16))
    expected = cuda.matmul(inputs, weight)
    assert_close(cublas._multiply(inputs, weight.values, torch.empty_like(expected)), plain.matmul(inputs, weight))
    given = []

    def library(inputs, values, out):
        given.append(values)
        products.launch(inputs, Weight(values), out, tiles.tiles_for(inputs, weight, None, 16)[0])
        out.view(torch.int16)[5, 5] ^= not library_agrees
        return out

    monkeypatch.setattr(cublas, "_multiply", library)
    tuning.save(inputs.device, {products.site_of(inputs, weight): tuning.Finding(products.CUBLAS, 2, 1, 0)})
    for _ in range(2):
        assert torch.equal(cuda.matmul(inputs, weight), expected)
    assert [each is weight.values for each in given] == [False] + [True, True] * library_agrees


@pytest.mark.slow
@pytest.mark.parametrize(("num_tokens", "most_decoding"), [(3, 512), (40, 512), (40, 1)])
def test_every_plan_of_attention_matches_the_twin(monkeypatch, num_tokens, most_decoding):
    monkeypatch.setattr(attention, "_MAX_DECODING_STEP", most_decoding)
    cache = normal(12, 1, 2, 16, 16, dtype=torch.float16)
    batch = batch_of([Chunk([0] * num_tokens, 9, [0, 1, 2, 3], 1), Chunk([0], 70, [4, 5, 6, 7, 8], 1)], 16, 3)
    queries = normal(num_tokens + 1, 3, 16, dtype=torch.float16)

    def attended(kernels=cuda):
        kernels.attend(queries, cache, batch, 2**30, 0.2, out := torch.full_like(queries, torch.nan))
        return out

    twin = attended(plain)
    for ours in each_shape(monkeypatch, attention, attended):
        assert_close(ours, twin)


def examined_sites(model, config, monkeypatch):
    """Tune one of two ranks on a step of two rows, with one candidate beside each default."""
    monkeypatch.setattr(tiles, "CANDIDATES", {2**31: [tiles.Tile(16, 64, 128, 4, 2)]})
    monkeypatch.setattr(attention, "plans_beside", lambda default, _: [attention.Plan(*default[:2], 1, 2)])
    devices = torch_loading.rank_devices(1) if DEVICE.type == "cuda" else ("cpu",)
    spec = RunnerSpec(model, tuner.sized_for_tuning(config), 2 * devices, torch_loading.CUDA_KERNELS)
    clock = count(100, -10)
    with closing(SharedPool(2 * spec.pool_bytes(0))) as pool:
        return dict(tuner.examine(replace(spec, pool_files=(pool.file,)), [2], lambda _: next(clock) % 1000 + 1, 20))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_site_of_one_rank_of_a_model_is_examined(tmp_path, monkeypatch):
    model = tuner.one_of_each_branch(describe(save_tiny_model(tmp_path, **FAMILIES["mixtral"], num_hidden_layers=3)))
    assert len(model.architecture.branches) == 2
    config = EngineConfig(compute_dtype="float16", max_num_tokens=20, max_batch_size=20)
    assert tuner.step_sizes(config) == [16, 32, 40]
    found = examined_sites(model, config, monkeypatch)
    kinds = sorted(site.split()[0] for site in found)
    assert kinds == ["attention"] + ["matmul"] * 6  # qkv, out, the router, the experts' two, and the head
    assert any(each.winner_ms < each.default_ms for each in found.values())


@pytest.mark.acceptance
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("form", "marks"),
    [("mixed", ["torch.float8_e4m3fn", "torch.int8", "(torch.uint8, 16, True"]), ("gptq-shuffled", ["shuffled"])],
)
def test_each_format_of_a_checkpoint_has_sites_of_its_own(tmp_path, monkeypatch, form, marks):
    model = tuner.one_of_each_branch(describe(save_quantized_model(tmp_path, form)[0]))
    config = EngineConfig(compute_dtype="float16", max_num_tokens=20, max_batch_size=20)
    sites = examined_sites(model, config, monkeypatch)
    assert all(any(mark in site for site in sites) for mark in marks)
