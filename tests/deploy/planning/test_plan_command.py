import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from baton.config.files.reading import load_config
from baton.deploy.cli.app import app
from baton.deploy.planning.profile import read_profile
from baton.deploy.planning.search import Outcome, rank
from baton.deploy.planning.simulation import Setup
from baton.models import hub
from tests.support.profiles import gpu_profile

LOAD = "--request-rate", "6", "--num-prompts", "60", "--input-len", "8192", "--output-len", "64"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gpu_profile().save(tmp_path / "h100.json")
    return tmp_path


def plan(*words):
    return CliRunner().invoke(app, ["plan", *words])


def test_the_config_has_the_best_split_and_every_option_that_was_given(folder):
    (folder / "given.yaml").write_text(
        "model: some/model\napi_key: secret\nkv_cache_dir: kv\n"
        "autoscaling: {max_context: 6, max_generation: 2}\ncontext_servers: {speculation: ngram}\n"
    )
    result = plan("-c", "given.yaml", "--profile", "h100.json", "--gpus", "4", "--per-token-limit-ms", "10", *LOAD)
    assert result.exit_code == 0, result.output
    given, written = (load_config(folder / name, {}) for name in ("given.yaml", "plan.yaml"))
    assert f"Best: {written.context} context + {4 - written.context} generation." in result.stdout
    assert all(text in result.stdout for text in ("4 unsplit", "With its autoscaling", "tiers gain is not counted"))
    assert (written.access, written.autoscaling) == (given.access, given.autoscaling)
    assert (written.engine.kv_cache_dir, written.engine.device) == (folder / "kv", "cuda")
    assert [written.engine_of(role).speculation for role in ("context", "generation")] == ["ngram", "auto"]
    assert (folder / "plan.yaml").stat().st_mode & 0o077 == 0
    assert (folder / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_it_says_when_not_splitting_is_better(folder):
    result = plan("--profile", "h100.json", "--gpus", "2", "--input-len", "16", "--concurrency", "64")
    assert "Best: 2 unsplit.\nFor this load, not splitting is better." in result.stdout
    assert load_config(folder / "plan.yaml", {}).context == 0


def test_a_worker_with_stages_takes_gpus_for_each_and_the_plan_says_what_it_leaves_out(folder):
    replace(gpu_profile(), options={"pipeline_parallel_size": 2}).save(folder / "h100.json")
    words = ["--profile", "h100.json", "-pp", "2", "--input-len", "16", "--concurrency", "64", "--gpus"]
    assert "--gpus must be at least 2" in plan(*words, "1").stderr
    result = plan(*words, "5")
    assert "Best: 2 unsplit." in result.stdout
    assert "Every worker has 2 stages" in result.stdout and "one at a time" in result.stdout
    written = load_config(folder / "plan.yaml", {})
    assert written.generation * written.engine.num_ranks == 4


def test_roles_with_unlike_stages_are_refused(folder):
    (folder / "given.yaml").write_text("context_servers: {pipeline_parallel_size: 2}")
    assert "both roles need one --pipeline-parallel-size" in plan("-c", "given.yaml", "--profile", "h100.json").stderr


def test_a_trace_is_replayed(folder):
    rows = [
        {"timestamp": 500 * at, "input_length": 1000, "output_length": 9, "hash_ids": [1, 2 + at]} for at in range(9)
    ]
    (folder / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = plan("--profile", "h100.json", "--gpus", "2", "--trace", "trace.jsonl")
    assert (result.exit_code, result.stdout.count("100%")) == (0, 2)


def test_a_profile_also_suits_workers_that_leave_the_tower_out(folder):
    result = plan("--profile", "h100.json", "--gpus", "2", "--num-prompts", "8", "--language-model-only")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--generation 2", "--generation is what a plan chooses"),
        ("--gpus 2 --cores 2", "either --gpus or --cores"),
        ("--cores 2", "the profile is of GPUs"),
        ("other/model", "measured with some/model as model, and not with other/model"),
        ("--kv-dtype fp8", "measured with the default as kv_dtype, and not with fp8"),
        ("-pp 2", "measured with the default as pipeline_parallel_size, and not with 2"),
        ("--save-profile new.json", "has no effect with --profile"),
        ("-o h100.json", "named twice"),
        ("-o nowhere/plan.yaml", "in a folder that exists"),
        ("--time-scale 2", "has no effect without --trace"),
        ("--input-len 40000", "a worker takes 32768"),
    ],
)
def test_mistakes_are_named(words, message):
    result = plan("--profile", "h100.json", *words.split())
    assert (result.exit_code, message in result.stderr) == (1, True), result.output


def test_a_saved_profile_reads_back_and_a_damaged_one_is_named(folder):
    path = folder / "h100.json"
    assert read_profile(path) == gpu_profile()
    saved = json.loads(path.read_text())
    for change, message in [
        ({"format": "baton-profile/2"}, "was not written by this Baton"),
        ({"workers": {}}, "is damaged: it needs workers"),
        ({"workers": {"1": saved["workers"]["1"] | {"decode_s": [[1, -1]]}}}, "is damaged: decode_s"),
        ({"workers": {"1": saved["workers"]["1"] | {"prompt_s": 3}}}, "is damaged"),
    ]:
        path.write_text(json.dumps(saved | change))
        assert message in plan("--profile", "h100.json").stderr


def test_long_replies_are_replayed_until_the_cluster_has_filled_up():
    result = plan("--profile", "h100.json", "--gpus", "1", "--request-rate", "1", "--output-len", "6000")
    assert "no set-up meets the limits" in result.stderr


def test_when_no_set_up_meets_the_limits_it_says_so_and_writes_no_config(folder):
    result = plan("--profile", "h100.json", "--gpus", "2", "--per-token-limit-ms", "0.1", "--num-prompts", "20")
    assert (result.exit_code, "2 unsplit" in result.stdout, "Best" in result.stdout) == (1, True, False)
    assert "error: no set-up meets the limits of 2000 ms to the first token and 0.1 ms per token" in result.stderr
    assert [each.name for each in folder.iterdir()] == ["h100.json"]


def test_a_set_up_that_meets_the_limits_wins_over_one_with_more_goodput():
    def outcome(size, num_good, duration_s):
        report = {"goodput_requests_s": num_good / duration_s, "duration_s": duration_s, "requests": 100}
        limits = {"first_token_ms": 1, "per_token_ms": 1}
        return Outcome(Setup(0, size), report | dict.fromkeys(limits) | {"limits": limits, "output_tok_s": 1})

    assert [each.setup.generation for each in rank([outcome(1, 94, 3), outcome(2, 95, 7)])] == [2, 1]


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("plan --profile h100.json", "plan.yaml"),
        ("plan --profile h100.json -o logo.yaml", "logo.png"),
        ("plan --profile h100.json --plot logo", "logo.png"),
        ("plan --save-profile mine.json", "mine.json"),
        ("bench --url none --json run.json", "run.json"),
        ("plot h100.json", "bench.png"),
    ],
)
def test_a_file_that_exists_is_kept(folder, words, name):
    (folder / name).write_text("mine")
    result = CliRunner().invoke(app, words.split())
    assert (result.exit_code, (folder / name).read_text()) == (1, "mine")
    assert f"this would replace {name}: name another file, or add --overwrite" in result.stderr


def test_overwrite_replaces_an_earlier_plan(folder):
    (folder / "plan.yaml").write_text("mine")
    assert plan("--profile", "h100.json", "--gpus", "1", "--num-prompts", "20", "--overwrite").exit_code == 0
    assert load_config(folder / "plan.yaml", {}).model == "some/model"


def test_a_folder_keeps_its_meaning_in_a_config_that_lies_elsewhere(folder):
    for name in ("model", "out"):
        (folder / name).mkdir()
    replace(gpu_profile(), model=str(folder / "model")).save(folder / "h100.json")
    assert plan("./model", "--profile", "h100.json", "--gpus", "1", "-o", "out/plan.yaml").exit_code == 0
    assert load_config(folder / "out/plan.yaml", {}).model == str(folder / "model")


def test_the_seed_is_that_of_the_arrivals_and_not_vllms():
    words = "--profile h100.json --gpus 1 --request-rate 20 --num-prompts 20 --overwrite --seed"
    first, second = (plan(*words.split(), seed) for seed in ("1", "2"))
    assert (first.exit_code, second.exit_code) == (0, 0), first.output
    assert first.stdout != second.stdout


def test_with_a_profile_vllms_flags_are_not_held_against_the_default_model(folder, monkeypatch):
    monkeypatch.setattr(hub, "config_file", lambda _: pytest.fail("a plan from a profile reads no model"))
    result = plan("--profile", "h100.json", "--gpus", "1", "--num-prompts", "20", "--enforce-eager")
    assert (result.exit_code, "note: --enforce-eager" in result.stderr) == (0, True)
