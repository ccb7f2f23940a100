"""Both runners on chunks with images: against transformers, and against themselves bit for bit."""

from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import peft
import pytest
import torch

from baton.config import EngineConfig
from baton.engine.pipeline import steps
from baton.engine.pipeline.runner import PipelineRunner
from baton.engine.pipeline.server import StageServer
from baton.engine.stage_loading import load_stage
from baton.engine.torch import exchange
from baton.models.architecture import Tap
from baton.models.hub import describe
from baton.models.stages import Stage
from baton.transport.trust import Trust
from baton.worker.cores import Cores
from tests.baton.engine.cpu.test_model import make_runner
from tests.support.adapters import stored
from tests.support.image_chunks import NUM_LATER_TOKENS, ImagePrompt, check_same_bits_in_any_chunks
from tests.support.runners import all_logits, torch_runner
from tests.support.torch_ranks import INTERPRETED_KERNELS, load_on_cpu_ranks, ranks_in_threads, stand_in_for_graphs
from tests.support.vision import VISION_FAMILIES, VisionReference, save_vision_model

SETTINGS = {"kv_dtype": "float32", "kv_blocks": 128, "max_model_len": 512}
CASES = {
    **{family: (family, {}) for family in VISION_FAMILIES},
    "features-after-the-last-layer": ("qwen3-vl", {"num_hidden_layers": 2}),
}


def cases(in_ci=CASES):
    marked = [pytest.param(name, marks=[] if name in in_ci else pytest.mark.acceptance) for name in CASES]
    return pytest.mark.parametrize("name", marked)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Return a function that gives a case's model and its prompt."""

    @cache
    def load_case(name):
        family, changes = CASES[name]
        folder = save_vision_model(tmp_path_factory.mktemp("model"), family, **changes)
        return describe(folder), ImagePrompt(folder)

    return load_case


def compiled_runner(model, **settings):
    return closing(make_runner(model, kv_dtype="float32", **settings))


def load_torch_stage(model, config, stage, **_):
    return load_on_cpu_ranks(model, config, stage=stage)


@contextmanager
def pipeline(model, load_stage, num_stages, degree=1):
    """All stages are in this process, and their steps pass through gRPC."""
    layout = {"pipeline_parallel_size": num_stages, "tensor_parallel_size": degree, "threads": 1}
    config = EngineConfig(device="cpu", compute_dtype="float32", **layout, **SETTINGS)
    trust = Trust.mint(tls=False)
    hosts = [StageServer(trust) for _ in range(num_stages - 1)]
    with patch("baton.engine.pipeline.server.load_stage", load_stage), ranks_in_threads():
        loaded = [host.load(model, config, index) for index, host in enumerate(hosts)]
        last = load_stage(model, config, Stage(num_stages - 1, num_stages))
    with closing(PipelineRunner(config, last, hosts, loaded, trust)) as runner:
        runner.ranks = getattr(last.runner, "ranks", None) or [last.runner.rank]  # for `pools_of`
        yield runner


@cases()
def test_the_compiled_model_matches_and_has_the_same_bits_in_any_chunks_threads_and_ranks(load, name):
    model, prompt = load(name)
    with compiled_runner(model, max_num_tokens=16) as runner:  # a tile is longer than that
        expected = prompt.all_logits(runner)
        np.testing.assert_allclose(expected, prompt.logits, atol=1e-3)
        check_same_bits_in_any_chunks(runner, prompt, expected, [1, 7, 19])
    for layout in ({"degree": 2}, {"cores": Cores(2)}):
        with compiled_runner(model, **layout) as runner:
            check_same_bits_in_any_chunks(runner, prompt, expected, [13, 60])


@cases(in_ci={"qwen3-vl"})
def test_the_compiled_model_has_the_same_bits_in_stages(load, name):
    model, prompt = load(name)
    with compiled_runner(model) as runner:
        expected = prompt.all_logits(runner)
    with pipeline(model, load_stage, num_stages=2) as runner:
        check_same_bits_in_any_chunks(runner, prompt, expected, [5, 30])


@pytest.mark.slow
@cases(in_ci={"qwen3-vl", "gemma3"})
def test_the_torch_level_model_matches_and_has_the_same_bits_in_any_chunks_ranks_and_stages(load, name, monkeypatch):
    model, prompt = load(name)
    with torch_runner(model, **SETTINGS) as runner:
        expected = prompt.all_logits(runner)
    np.testing.assert_allclose(expected, prompt.logits, atol=1e-3)
    monkeypatch.setattr(exchange, "GATHERED_BYTES", 4 * 10 * model.architecture.hidden_size)  # ranks divide 11 rows
    with pipeline(model, load_torch_stage, num_stages=2, degree=2) as runner:
        check_same_bits_in_any_chunks(runner, prompt, expected, [5, 30])


@pytest.mark.slow
@cases(in_ci=())
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a row of padding computes on whatever is there
def test_the_triton_kernels_match(load, name):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("tests/gpu runs these kernels on the GPU")
    model, prompt = load(name)
    stop = prompt.end_of_tile(int(prompt.is_image.argmax()) + 1) + 2  # the interpreter is slow, so one tile will do
    with torch_runner(model, INTERPRETED_KERNELS, **SETTINGS) as runner:
        tables = prompt.tables_in(runner)
        chunks = [prompt.chunk(0, stop, tables, stop), prompt.chunk(stop, stop + 1, tables, 1)]
        logits = np.concatenate([runner.to_host(runner.forward([chunk])) for chunk in chunks])
    np.testing.assert_allclose(logits, prompt.logits[: stop + 1], atol=1e-3)


def test_a_stage_gets_only_its_levels_and_taps_have_the_hidden_states_of_transformers(load):
    model, prompt = load("qwen3-vl")
    size = model.architecture.hidden_size
    model = replace(model, architecture=replace(model.architecture, taps=tuple(Tap(at, size) for at in (0, 2, 4))))
    blocks, slots = np.divmod(np.arange(len(prompt.token_ids)), EngineConfig().block_size)
    for load_one in (load_stage, load_torch_stage):
        with pipeline(model, load_one, num_stages=3) as runner:
            np.testing.assert_allclose(prompt.all_logits(runner), prompt.logits, atol=1e-3)
            taps = np.asarray(runner.read_taps(-1, blocks.tolist(), slots.tolist()))
        np.testing.assert_allclose(taps, np.hstack(prompt.hidden_states[:3]), rtol=2**-8, atol=1e-3)  # in bfloat16
    levels = [stage.image_levels(model.architecture) for stage in Stage.all(3)]
    assert levels == [[0], [1], [2]]
    messages = steps.pack_steps([], [prompt.chunk(0, len(prompt.token_ids), [], 1)], levels)
    assert [len(each.embeddings.values) for each in messages] == [4 * size * prompt.is_image.sum()] * 3


@pytest.mark.parametrize("make", [compiled_runner, lambda model: torch_runner(model, **SETTINGS)], ids=["cpu", "torch"])
def test_drafts_side_branches_and_unread_tokens_turn_by_the_shift(load, make):
    model, prompt = load("qwen3-vl")
    start = len(prompt.token_ids) - 4
    with make(model) as runner:
        (table,) = prompt.tables_in(runner)
        runner.forward([prompt.chunk(0, start, [table], 1)])
        chain = prompt.chunk(start, start + 3, [table], 3)._replace(num_drafts=2)
        assert chain.rope_shift < 0
        own_table = [*table[: (start + 1) // runner.caches[0].span], 100, 101]
        side = prompt.chunk(start + 1, start + 3, [own_table], 2)._replace(num_drafts=2, parent=0)
        tree = runner.to_host(runner.forward([chain, side]))
        unread = prompt.chunk(start + 3, start + 4, [own_table], 1)._replace(token_ids=[0], draw=0)
        last = runner.to_host(runner.forward([unread], [np.array(prompt.token_ids[-1:])]))
    np.testing.assert_allclose(tree[:3], prompt.logits[start:-1], atol=1e-3)
    assert tree[3:].tobytes() == tree[1:3].tobytes()
    np.testing.assert_allclose(last, prompt.logits[-1:], atol=1e-3)


@pytest.mark.slow
@cases(in_ci={"qwen3-vl"})
def test_steps_that_are_padded_give_the_same_bits_and_those_without_images_replay_a_graph(load, name, monkeypatch):
    model, prompt = load(name)
    replays = stand_in_for_graphs(monkeypatch)
    with torch_runner(model, **SETTINGS) as runner:
        expected = prompt.all_logits(runner)
        assert not replays
        check_same_bits_in_any_chunks(runner, prompt, expected, [3, 20])
    assert len(replays) > NUM_LATER_TOKENS


def test_every_rank_adds_the_deep_features_in_a_step_with_an_adapter(load, tmp_path):
    """Each rank then has rows of its own."""
    model, prompt = load("qwen3-vl")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(VisionReference(model.name).model, settings).save_pretrained(tmp_path / "adapter")
    digest, files = stored(model, tmp_path / "adapter", tmp_path)
    by_degree = []
    for degree in (1, 2):
        with compiled_runner(model, degree=degree, enable_lora=True) as runner:
            runner.stage_adapter(digest, files)()
            chunk = prompt.chunk(0, len(prompt.token_ids), prompt.tables_in(runner), 1)
            by_degree.append(runner.to_host(runner.forward([chunk._replace(adapter=digest)])))
    assert by_degree[0].tobytes() == by_degree[1].tobytes()
    assert np.abs(by_degree[0] - prompt.logits[-1]).max() > 0.01


@cases(in_ci={"qwen3.5", "gemma3"})
def test_text_has_the_bits_that_it_has_without_the_tower_even_after_a_step_with_images(load, name):
    model, prompt = load(name)
    token_ids = prompt.token_ids[-30:]
    with compiled_runner(model) as runner, compiled_runner(describe(model.name, takes_images=False)) as plain:
        assert plain.weights.model.architecture.tower is None
        prompt.all_logits(runner)
        assert all_logits(runner, token_ids).tobytes() == all_logits(plain, token_ids).tobytes()


def test_a_chunk_that_ends_inside_a_tile_which_its_tokens_see_is_refused(load):
    model, prompt = load("gemma3")
    with compiled_runner(model) as runner, pytest.raises(AssertionError, match="ends inside a tile"):
        runner.forward([prompt.chunk(0, int(prompt.is_image.argmax()) + 2, prompt.tables_in(runner), 1)])
