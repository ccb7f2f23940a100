"""The trials of `baton verify` on clusters in this process, and the requests and settings that they run with."""

import os
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from baton import Admin, BatonError, StartupError
from baton.config import AccessConfig, AutoscalingConfig, ClusterConfig, EngineConfig, IntakeConfig, RouterConfig
from baton.deploy.verification import trials
from baton.deploy.verification.clusters import RunningCluster
from baton.deploy.verification.configs import other_layouts, plain_config, served_config, unused_options
from baton.deploy.verification.judging import REFERENCE, Outcome, judge
from baton.deploy.verification.pictures import make_image_workload
from baton.deploy.verification.procedure import reasons_to_skip
from baton.deploy.verification.workload import make_workload
from baton.engine.speculation.suffix import SuffixDrafter
from baton.models.hub import describe
from tests.support.clusters import in_process
from tests.support.models import FAMILIES, MAX_POSITIONS, save_tiny_model, with_heads
from tests.support.vision import save_vision_model

ON_A_CPU = EngineConfig(device="cpu")


def workload_of(model, max_model_len=MAX_POSITIONS):
    return make_workload(model.architecture, ON_A_CPU, max_model_len, adapters=())


def connected(cluster):
    return closing(RunningCluster(cluster.grpc_address, cluster.admin_key, os.getpid()))


@pytest.mark.parametrize(
    ("trial", "cluster", "has_run"),
    [
        (trials.alone, "baseline", True),
        (trials.alone, "split", False),
        (trials.split, "split", True),
        (trials.split, "baseline", False),
        (trials.cached, "drafting", True),
        (trials.cached, "baseline", False),
        (trials.drafted, "drafting", True),
        (trials.drafted, "baseline", False),
    ],
)
def test_a_trial_knows_whether_its_path_ran(request, tiny, trial, cluster, has_run):
    with connected(request.getfixturevalue(cluster)) as running:
        result = trial(running, workload_of(tiny, max_model_len=64))
    assert result.replies
    assert result.has_run == has_run, result.evidence


def test_a_cache_that_takes_one_picture_for_another_is_found_out(tmp_path, monkeypatch):
    model = describe(save_vision_model(tmp_path, "smolvlm"))
    with in_process(model, context=0) as cluster, connected(cluster) as running:
        workload = make_image_workload(model.architecture, ON_A_CPU, MAX_POSITIONS, running.count_tokens)
        results = {REFERENCE: trials.alone(running, workload), "sound": trials.cached(running, workload)}
        monkeypatch.setattr("baton.requests.builder.describe_tiles", lambda *_: b"")
        results["blind to pictures"] = trials.cached(running, workload)
    assert [row.outcome for row in judge(results)] == [Outcome.REFERENCE, Outcome.SAME, Outcome.DIFFERENT]


@pytest.mark.parametrize("layout", [{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}], ids=str)
def test_a_worker_of_one_rank_is_not_taken_for_another_layout(tiny, baseline, layout):
    with connected(baseline) as running:
        result = trials.in_layout(EngineConfig(**layout), running, workload_of(tiny, max_model_len=16))
    assert result.has_run == (not layout), result.evidence


@pytest.mark.parametrize(
    ("heads", "asked", "expected"),
    [
        (16, {}, {"degree 2": (2, 1), "degree 4": (4, 1), "degree 8": (8, 1), "2 stages": (1, 2)}),
        (
            6,
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
            {"degree 1": (1, 2), "degree 6": (6, 2), "1 stage": (2, 1)},
        ),
    ],
)
def test_the_other_layouts_are_the_exact_degrees_and_other_stages(tmp_path, heads, asked, expected):
    model = describe(save_tiny_model(tmp_path, **with_heads(heads, {})))
    layouts = other_layouts(ClusterConfig(engine=replace(ON_A_CPU, **asked)), model.architecture)
    engines = {name: config.engine for name, config in layouts.items()}
    assert {
        name: (each.tensor_parallel_size, each.pipeline_parallel_size) for name, each in engines.items()
    } == expected


def test_the_drafts_that_a_grammar_forces_do_not_hide_an_idle_drafter(tiny, monkeypatch):
    monkeypatch.setattr(SuffixDrafter, "propose", lambda _, requests, budget: [[] for _ in requests])
    settings = {"context": 0, "speculation": "suffix", "adaptive_drafts": False}
    with in_process(tiny, **settings) as cluster, connected(cluster) as running:
        before = running.counters()
        result = trials.drafted(running, workload_of(tiny, max_model_len=64))
        assert running.counters().since(before, "drafts_accepted") > 0
    assert not result.has_run


def test_a_worker_that_is_lost_in_a_trial_without_a_kill_is_an_error(baseline, monkeypatch):
    worker = {"id": "generation-0", "pid": 1, "role": "generation", "state": "ready"}
    monkeypatch.setattr(Admin, "status", lambda _: {"workers": [dict(worker)]})
    with connected(baseline) as running:
        assert trials.without_a_lost_worker(lambda *_: "its result", running, None) == "its result"
        with pytest.raises(BatonError, match="worker generation-0 died"):
            trials.without_a_lost_worker(lambda *_: worker.update(pid=2), running, None)


@pytest.mark.parametrize("max_model_len", [48, MAX_POSITIONS])
def test_the_small_pool_runs_out_even_if_no_two_requests_meet(tiny, max_model_len):
    workload = workload_of(tiny, max_model_len)
    with in_process(tiny, context=0, kv_blocks=workload.num_blocks) as cluster, connected(cluster) as running:
        result = trials.preempted(running, replace(workload, probes=[]))
    assert result.has_run
    assert len({tuple(output.outputs[0].logprobs) for _, output in result.replies}) == 1 < len(result.replies)


def test_a_pool_that_never_runs_out_is_not_taken_for_preemption(tiny, baseline):
    workload = workload_of(tiny)
    with connected(baseline) as running:
        assert not trials.preempted(running, replace(workload, probes=workload.batchable[:1])).has_run


def test_a_kill_that_interrupts_nothing_is_not_taken_for_a_recovery(tiny, baseline, monkeypatch):
    workload = workload_of(tiny)
    with connected(baseline) as running:
        monkeypatch.setattr(running, "kill", lambda pid: None)
        assert not trials.killed(running, replace(workload, batchable=workload.batchable[:1])).has_run


def test_a_worker_that_misses_a_status_is_asked_again(baseline, monkeypatch):
    silent = {"pid": 1, "role": "generation", "state": "unreachable"}
    statuses = iter([{"workers": [silent]}, {"workers": [silent | {"state": "ready", "steps": 9}]}])
    monkeypatch.setattr(Admin, "status", lambda _: next(statuses))
    with connected(baseline) as running:
        assert running.counters().workers[0]["steps"] == 9


def test_a_process_that_the_launcher_did_not_start_is_not_killed(baseline):
    waiting = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with (
        subprocess.Popen(waiting, stdin=subprocess.PIPE) as launcher,
        subprocess.Popen(waiting, stdin=subprocess.PIPE) as bystander,
        closing(RunningCluster(baseline.grpc_address, None, launcher.pid)) as running,
        pytest.raises(BatonError, match="is not a worker"),
    ):
        running.kill(bystander.pid)
    assert bystander.returncode == 0


def test_the_clusters_touch_nothing_of_one_that_runs_with_the_same_options(tmp_path):
    engine = EngineConfig(kv_cache_dir=tmp_path, kv_cache_dir_size=1, kv_dtype="fp8")
    asked = ClusterConfig(
        generation_urls=("127.0.0.1:9001",),
        engine=engine,
        context_engine=replace(engine, tensor_parallel_size=2),
        router=RouterConfig(host="0.0.0.0", otlp_traces_endpoint="grpc://127.0.0.1:4317"),
        intake=IntakeConfig(sampling_profiles={"only": {}}),
        access=AccessConfig(api_key=("a",), admin_key="b", ssl_certfile=tmp_path, ssl_keyfile=tmp_path),
        autoscaling=AutoscalingConfig(max_context=2, max_generation=2),
    )
    served = served_config(asked)
    assert (served.router.host, served.router.port, served.router.grpc_port) == ("127.0.0.1", 0, 0)
    assert not (served.generation_urls or served.router.otlp_traces_endpoint or served.autoscaling.is_on)
    assert not (served.access.ssl_certfile or served.intake.sampling_profiles)
    assert served.access.admin_key not in (None, "b")
    assert served.engine.kv_cache_dir is served.context_engine.kv_cache_dir is None
    assert (served.engine.kv_dtype, served.context_engine.tensor_parallel_size) == ("fp8", 2)


def test_the_options_that_are_not_used_are_named(tmp_path):
    asked = ClusterConfig(
        generation_urls=("127.0.0.1:9001",),
        engine=EngineConfig(kv_cache_dir=tmp_path, kv_dtype="fp8"),
        router=RouterConfig(port=9000, max_retries=5),
        access=AccessConfig(admin_key="secret"),
    )
    assert unused_options(asked) == ["generation_urls", "--port", "--admin-key", "--kv-cache-dir"]
    assert unused_options(ClusterConfig()) == []


def test_the_plain_cluster_drops_a_trained_drafter_and_the_shares_of_memory(tiny):
    engine = EngineConfig(
        speculation="draft", draft_model="small", draft_acceptance="rejection", kv_memory_fraction=0.5, kv_dtype="fp8"
    )
    workload = workload_of(tiny)
    plain = plain_config(served_config(ClusterConfig(generation=3, engine=engine)), tiny.architecture, workload)
    assert (plain.context, plain.generation, plain.engine.kv_blocks) == (1, 1, workload.num_blocks)
    assert (plain.engine.speculation, plain.engine.draft_model, plain.engine.kv_dtype) == ("none", None, "fp8")


@pytest.mark.parametrize("max_model_len", [None, 32, 64])
def test_the_plain_cluster_has_the_same_factors_of_longrope(tmp_path, max_model_len):
    folder = save_tiny_model(tmp_path, **FAMILIES["phi4-longrope"])  # its short factors are for up to 32 tokens
    model = describe(folder, max_model_len=max_model_len)
    served = ClusterConfig(engine=EngineConfig(max_model_len=max_model_len))
    plain = plain_config(served, model.architecture, workload_of(model, max_model_len or MAX_POSITIONS))
    assert describe(folder, max_model_len=plain.engine.max_model_len).architecture == model.architecture


@pytest.mark.parametrize("max_model_len", [16, 47, 100, MAX_POSITIONS])
def test_every_probe_fits_the_context_and_the_small_pool(tiny, max_model_len):
    workload = workload_of(tiny, max_model_len)
    longest = max(probe.num_tokens for probe in workload.probes)
    assert longest <= min(max_model_len, workload.num_blocks * ON_A_CPU.block_size)
    assert len({probe.name for probe in workload.probes}) == len(workload.probes)


@pytest.mark.parametrize(("window", "unpassed"), [(600, None), (2000, 2000)])
def test_the_long_prompt_passes_a_window_or_says_that_it_does_not(tmp_path, window, unpassed):
    model = describe(save_tiny_model(tmp_path, family="mistral", sliding_window=window, max_position_embeddings=4096))
    workload = workload_of(model, 4096)
    assert workload.unpassed_window == unpassed
    assert (max(probe.num_prompt_tokens for probe in workload.probes) > window) == (unpassed is None)


@pytest.mark.parametrize(
    ("family", "top_k", "unpassed"),
    [
        ("deepseek-v3.2", 600, None),
        ("deepseek-v3.2", 2048, 2049),
        ("deepseek-v4", 150, None),
        ("deepseek-v4", 512, 2052),
    ],
)
def test_the_long_prompt_gives_an_indexer_a_choice_or_says_that_it_does_not(tmp_path, family, top_k, unpassed):
    """An entry of DeepSeek V4 stands for four tokens."""
    settings = FAMILIES[family] | {"index_topk": top_k, "max_position_embeddings": 4096}
    workload = workload_of(describe(save_tiny_model(tmp_path, **settings)), 4096)
    assert workload.unpassed_choice == unpassed
    assert (max(probe.num_prompt_tokens for probe in workload.probes) > 604) == (unpassed is None)


@pytest.mark.parametrize(
    ("asked", "served", "max_model_len", "reasons"),
    [
        ({}, {}, 512, {}),
        ({"context": 0}, {}, 512, {"split": "--context 0"}),
        ({}, {"context": 0}, 512, {"split": "two copies of the model do not fit"}),
        ({"engine": EngineConfig(speculation="none")}, {}, 512, {"drafted": "--speculation none"}),
        ({"engine": EngineConfig(enable_prefix_caching=False)}, {}, 512, {"cached": "--no-enable-prefix-caching"}),
        ({"router": RouterConfig(max_retries=0)}, {}, 512, {"killed worker": "--max-retries 0"}),
        ({}, {}, 20, {"cached": "too short", "preempted": "too few blocks"}),
    ],
)
def test_a_path_that_cannot_apply_says_why(tiny, asked, served, max_model_len, reasons):
    workload = workload_of(tiny, max_model_len)
    found = reasons_to_skip(ClusterConfig(**asked), ClusterConfig(**asked | served), workload, max_model_len)
    assert found.keys() == reasons.keys()
    assert all(words in found[path] for path, words in reasons.items())


def test_what_cannot_be_verified_is_refused(tiny):
    with pytest.raises(StartupError, match="raise --max-model-len"):
        workload_of(tiny, max_model_len=8)
    with pytest.raises(StartupError, match="for Baton's own engine"):
        served_config(ClusterConfig(engine=EngineConfig(backend="tensorrt_llm")))
