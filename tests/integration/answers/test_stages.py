"""Workers whose layers are divided into stages, each in a real process. Their answers equal one rank's, bit for bit."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

from baton import BatonError, SamplingParams
from baton.config import EngineConfig
from baton.engine import loading
from baton.engine.core.engine import Engine
from baton.engine.pipeline.local import ChildStage
from baton.engine.runner import Chunk
from baton.errors import StartupError, TransferError
from baton.models.hub import describe
from baton.transport import rpc
from tests.baton.engine.cpu.test_model import make_runner
from tests.integration.answers import test_drafts
from tests.integration.answers.test_exactness import REQUESTS, check_answers, expected  # noqa: F401
from tests.integration.answers.test_tiers import settle
from tests.support.adapters import adapted_model, stored
from tests.support.clusters import has_ended, in_process, wait_for
from tests.support.faults import status_of
from tests.support.heads import tiny_head
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.runners import all_logits
from tests.support.workloads import bits, generate_together, random_prompt, random_requests

PROMPT = random_prompt(random.Random(0), 300)
PARAMS = SamplingParams(max_tokens=8, ignore_eos=True, seed=0, logprobs=2)
TWO_STAGES = {"pipeline_parallel_size": 2}
ONE_STAGE = {"pipeline_parallel_size": 1}


def stages_of(backend):
    return [psutil.Process(host.child.processes[0].pid) for host in backend._engine.runner._hosts]


def answers_alone(model, requests, **settings):
    with in_process(model, context=0, enable_prefix_caching=False, **settings) as alone:
        return [bits(alone.client.generate(*each)) for each in requests]


@pytest.mark.parametrize(
    ("settings", "counter"),
    [
        ({"tensor_parallel_size": 2, "max_num_tokens": 24, "on_context": ONE_STAGE}, "kv_bytes_received"),
        ({"kv_blocks": 20, "max_num_tokens": 20, "speculation": "suffix"}, "preemptions"),
    ],
    ids=str,
)
def test_every_kind_of_request_keeps_its_answer(tiny, expected, settings, counter):  # noqa: F811
    with in_process(tiny, **TWO_STAGES | settings) as cluster:
        check_answers(cluster, expected)
        assert cluster.total(counter, "generation") > 0 == cluster.total("failed_transfers")
        assert cluster.total("steps_overlapped", "generation") > cluster.total("steps", "generation") / 4
        stages = stages_of(cluster.backends[-1])
    assert len(stages) == 1 and all(map(has_ended, stages))


def test_a_prompts_chunks_follow_one_another_through_the_stages(tiny, baseline):
    params = replace(PARAMS, max_tokens=1, prompt_logprobs=1)
    with in_process(tiny, context=0, max_num_tokens=30, **TWO_STAGES) as cluster:
        assert bits(cluster.client.generate(PROMPT, params)) == bits(baseline.client.generate(PROMPT, params))
        assert (cluster.total("steps"), cluster.total("steps_overlapped")) == (10, 9)


@pytest.mark.parametrize(
    ("family", "context", "generation"),
    [
        ("qwen3.5-moe", {"pipeline_parallel_size": 2, "tensor_parallel_size": 2}, {"pipeline_parallel_size": 3}),
        pytest.param("gpt-oss", TWO_STAGES, {"tensor_parallel_size": 6}, marks=pytest.mark.acceptance),
        pytest.param("deepseek-v3", {"tensor_parallel_size": 3}, TWO_STAGES, marks=pytest.mark.acceptance),
    ],
    ids=str,
)
def test_stages_hand_every_kind_of_cache_to_another_layout(tmp_path, family, context, generation):
    """Some stages have no layer of some caches, and the experts that a token took come from all of them."""
    model = describe(save_tiny_model(tmp_path, **FAMILIES[family]))
    requests = [(PROMPT, PARAMS), *random_requests(seed=2, count=24)]
    routed = replace(PARAMS, return_routed_experts=True)
    keeps_routes = {"enable_return_routed_experts": True}
    with in_process(model, context=0, enable_prefix_caching=False, **keeps_routes) as alone:
        answers = [bits(alone.client.generate(*each)) for each in requests]
        routes = alone.client.generate(PROMPT, routed)
    on_context = {"tensor_parallel_size": 1, **ONE_STAGE, **context}
    with in_process(model, max_num_tokens=40, on_context=on_context, **keeps_routes, **generation) as cluster:
        assert list(map(bits, generate_together(cluster.client, requests))) == answers
        reply = cluster.client.generate(PROMPT, routed)
        np.testing.assert_array_equal(reply.prompt_routed_experts, routes.prompt_routed_experts)
        np.testing.assert_array_equal(reply.outputs[0].routed_experts, routes.outputs[0].routed_experts)
        assert cluster.total("kv_bytes_received") > 0 == cluster.total("failed_transfers")


@pytest.mark.parametrize("name", ["authors", pytest.param("qwen3.5", marks=pytest.mark.acceptance)])
def test_a_drafting_head_reads_its_taps_from_every_stage(tmp_path, name):
    """With the right taps, it drafts for a lone request just as it does on one stage."""
    head = tiny_head(tmp_path, name)
    requests = test_drafts.REQUESTS
    answers = answers_alone(head.model, requests)
    accepted = []
    for layout in (ONE_STAGE, TWO_STAGES):
        with in_process(head.model, **head.settings, **layout) as cluster:
            cluster.client.generate(requests[0][0], replace(requests[0][1], n=1))
            accepted.append((cluster.total("drafts_accepted"), cluster.total("drafts_proposed")))
            assert list(map(bits, generate_together(cluster.client, requests))) == answers
    assert accepted[0] == accepted[1] and accepted[0][1] > 0


def test_layouts_share_the_blocks_in_a_folder(tiny, baseline, tmp_path, monkeypatch):
    monkeypatch.setattr(Engine, "prompt_s_per_token", 1.0)  # or a tiny model would rather compute them
    prompts = [PROMPT, PROMPT[::-1]]
    answers = [bits(baseline.client.generate(prompt, PARAMS)) for prompt in prompts]
    loaded = []
    for layout, asked in [({"tensor_parallel_size": 2}, [0]), (TWO_STAGES, [0, 1]), (ONE_STAGE, [1])]:
        with in_process(tiny, context=0, kv_cache_dir=tmp_path, max_num_tokens=40, **layout) as cluster:
            for index in asked:
                assert bits(cluster.client.generate(prompts[index], PARAMS)) == answers[index]
            settle(cluster)
            loaded.append(cluster.total("disk_blocks_loaded"))
    assert loaded == [0, 18, 18]


def test_updates_and_adapters_reach_every_stage(tiny, tiny_folder, tmp_path):
    other = describe(save_tiny_model(tmp_path / "other", seed=1))
    updated = replace(tiny, weight_files=other.weight_files)
    adapted_model(tiny_folder).save_pretrained(tmp_path / "adapter")
    digest, files = stored(tiny, tmp_path / "adapter", tmp_path / "store")
    adapted = [Chunk(PROMPT[:16], 0, [[0]], 16, adapter=digest)]
    settings = {"enable_lora": True, "compute_dtype": "bfloat16"}
    one = make_runner(tiny, **settings)
    config = EngineConfig(device="cpu", kv_blocks=32, tensor_parallel_size=2, **settings, **TWO_STAGES)
    staged = loading.load_backend("generation", tiny, config)._engine.runner
    try:
        before = all_logits(staged, PROMPT)
        for runner in (one, staged):
            runner.stage_adapter(digest, files)()
        np.testing.assert_array_equal(staged.forward(adapted), one.forward(adapted))
        assert staged.fingerprint == one.fingerprint
        with pytest.raises(StartupError, match="has no tensor"):
            staged.stage_weights(replace(tiny, weight_files=files))
        commit = staged.stage_weights(updated)
        np.testing.assert_array_equal(all_logits(staged, PROMPT), before)
        commit()
        fresh = make_runner(other, **settings)
        np.testing.assert_array_equal(all_logits(staged, PROMPT), all_logits(fresh, PROMPT))
        assert staged.fingerprint == fresh.fingerprint != one.fingerprint
        staged.drop_adapter(digest)
    finally:
        staged.close()


@pytest.mark.parametrize("when", ["idle", "in a step"])
def test_when_a_stage_dies_its_worker_fails_as_a_whole(tiny, monkeypatch, when):
    with in_process(tiny, context=0, **TWO_STAGES) as cluster:
        (backend,) = cluster.backends
        (stage,) = stages_of(backend)
        stranger = rpc.open_channel(backend._engine.runner.addresses[0], aio=False)
        assert status_of(stranger, "/baton.v1.PipelineStage/ReadBlocks") == "UNAUTHENTICATED"
        if when == "in a step":
            stage.suspend()
            with ThreadPoolExecutor(1) as pool:
                reply = pool.submit(cluster.client.generate, PROMPT, PARAMS)
                wait_for(lambda: backend._engine.waits_for_stages)
                fence = backend._engine.runner.fence()
                stage.kill()
                with pytest.raises(BatonError):
                    reply.result()
            with pytest.raises(TransferError, match="stage 0 is lost"):  # so no tier keeps blocks that it never wrote
                fence()
        else:
            stage.kill()
        wait_for(lambda: not backend._engine._thread.is_alive())
        wait_for(lambda: cluster.http.get("/health").status_code == 503)
        monkeypatch.setattr(cluster, "assert_idle", lambda: None)  # a dead engine frees nothing


def test_a_stage_whose_node_has_another_checkpoint_is_refused(tiny, tmp_path, monkeypatch):
    other = describe(save_tiny_model(tmp_path, seed=1))
    load = ChildStage.load
    monkeypatch.setattr(ChildStage, "load", lambda stage, model, *rest: load(stage, other, *rest))
    with pytest.raises(StartupError, match="has other weights"):
        loading.load_backend("generation", tiny, EngineConfig(device="cpu", kv_blocks=8, **TWO_STAGES))


def test_a_load_that_fails_leaves_no_stage(tiny, tmp_path):
    before = set(psutil.Process().children())
    other = describe(save_tiny_model(tmp_path, num_hidden_layers=1))
    with pytest.raises(StartupError, match="has no tensor"):
        config = EngineConfig(device="cpu", kv_blocks=8, max_model_len=64, **TWO_STAGES)
        loading.load_backend("generation", replace(tiny, weight_files=other.weight_files), config)
    assert set(psutil.Process().children()) == before
