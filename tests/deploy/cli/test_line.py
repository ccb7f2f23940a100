"""Command lines and files in vLLM's words, up to the config that `baton serve` would launch."""

import json
import shlex
import shutil
from dataclasses import dataclass, replace

import pytest
import typer
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from baton.config import DEFAULT_MODEL, ClusterConfig, keys
from baton.config.changes import options_for_restart, with_options
from baton.config.files.reading import load_config
from baton.config.findings import Findings
from baton.config.vllm import flags as vllm
from baton.config.vllm import reading
from baton.deploy import launch
from baton.deploy.cli.app import app
from baton.deploy.cli.arguments.line import translate
from baton.engine import devices
from baton.errors import InvalidRequestError, StartupError
from baton.params import MAX_TOP_LOGPROBS
from tests.support.clusters import ROOT

COMMAND = typer.main.get_command(app)
BASE64_KEY = "q3Zr8hunter2Lk0/Xw5Tn7Bv1Ys9Cd4F"


@dataclass
class Outcome:
    config: ClusterConfig | None
    stderr: str

    @property
    def problems(self):
        assert self.config is None and self.stderr.count("error: ") == 1 and "note: " not in self.stderr
        first, *listed = self.stderr.removeprefix("error: ").strip().split("\n  - ")
        return listed or [first]


@pytest.fixture
def serve(monkeypatch, tiny_folder, tmp_path):
    """Run `baton serve` up to its launch, on a machine without GPUs. MODEL and FILE in the line are filled in."""
    monkeypatch.setattr(devices, "count_gpus", lambda: 0)
    monkeypatch.setattr(typer.testing, "_get_command", lambda _: COMMAND)  # building it takes most of the time

    def serve(line, file="", model=tiny_folder):
        seen = []
        monkeypatch.setattr(launch, "launch", lambda config, _: seen.append(config) or exit(0))
        (path := tmp_path / "given.yaml").write_text(file.replace("MODEL", str(model)))
        words = shlex.split(line.replace("MODEL", str(model)).replace("FILE", str(path)))
        result = CliRunner().invoke(app, ["serve", *words], catch_exceptions=False)
        assert result.exit_code == (0 if seen else 1), result.output
        return Outcome(seen[0] if seen else None, result.stderr.replace(str(path), "FILE"))

    return serve


@pytest.fixture
def stored_as(tiny_folder, tmp_path):
    def stored_as(**changes):
        folder = shutil.copytree(tiny_folder, tmp_path / "changed", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return stored_as


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--model MODEL --dtype float -tp 2", "MODEL --compute-dtype float32 --tensor-parallel-size 2"),
        ("MODEL --max-num-seqs=7 --max_model_len 0.5k", "MODEL --max-batch-size 7 --max-model-len 500"),
        ("MODEL --max-num-batched-tokens 8K --max-model-len auto", "MODEL --max-num-tokens 8192"),
        ("MODEL --max-model-len -1 --block-size 1 -pp 1 --load-format fastsafetensors", "MODEL"),
        ("MODEL --limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 0", "MODEL --language-model-only"),
        ("MODEL --no-language-model-only --mm-processor-cache-gb 0", "MODEL"),
        ("MODEL -pp 2", "MODEL --pipeline-parallel-size 2"),
        ("MODEL --pipeline-parallel=2", "MODEL --pipeline-parallel-size 2"),
        ("MODEL --generation-config vllm", "MODEL --generation-config none"),
        ("MODEL --backend pytorch --speculation sa", "MODEL --speculation suffix"),
        ("MODEL --seed 0 --ssl-cert-reqs 0 --data-parallel-backend mp --tokenizer MODEL", "MODEL"),
        ("MODEL --quantization None --max-model-len None --download-dir None --no-disable-sliding-window", "MODEL"),
        ("MODEL --guided-decoding-backend xgrammar --enable-reasoning --root-path ''", "MODEL"),
        ("MODEL --port 8001", "MODEL --port 8001 --grpc-port 0"),
        ("MODEL -dp 3 --kv-cache-dtype fp8_e4m3", "MODEL --context 0 --generation 3 --kv-dtype fp8"),
        (
            "--enable-prefix-caching=False --async-scheduling MODEL",
            "MODEL --no-enable-prefix-caching --async-scheduling",
        ),
        (
            """MODEL --speculative-config '{"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}'""",
            "MODEL --speculation ngram --max-draft-len 4",
        ),
        (
            "MODEL --speculative-config.model org/head --speculative-config.method=eagle3 --spec-tokens 2",
            "MODEL --speculation eagle3 --draft-model org/head --max-draft-len 2",
        ),
        ("""MODEL -sc '{"model": "org/small"}'""", "MODEL --speculation draft --draft-model org/small"),
        ("""MODEL --lora-modules a=x '{"name": "b", "path": "y"}'""", "MODEL --lora-modules a=x --lora-modules b=y"),
    ],
)
def test_vllms_words_mean_batons(serve, theirs, ours):
    assert serve(theirs).config == serve(ours).config is not None


def test_flags_that_need_nothing_are_noted_and_the_start_goes_on(serve):
    outcome = serve(
        "--trust-remote-code MODEL --tool-call-parser hermes --enable-auto-tool-choice --reasoning-parser=qwen3 "
        "--enable-sleep-mode --no-enable-chunked-prefill -cc.mode=3 -O2 --cudagraph-capture-sizes 1 2 4 "
        "--mm-encoder-tp-mode data --tokenizer-mode auto --gpu-memory-utilization 0.8"
    )
    plain = serve("MODEL").config
    assert outcome.config == replace(plain, engine=replace(plain.engine, gpu_memory_utilization=0.8))
    assert "note: --tool-call-parser, --reasoning-parser: the chat template decides" in outcome.stderr
    for flag in "trust-remote", "auto-tool", "sleep", "chunked", "-cc", "-O", "capture", "mm-enc", "tokenizer", "gpu":
        assert flag in outcome.stderr


def test_all_that_is_wrong_is_named_in_one_message(serve):
    outcome = serve(
        "MODEL --tool-call-parser hermes --apikey hunter2 -dcp 2 --port eighty --block-size 20 --routing nearest "
        "--kv-cache-dtype fp8_e5m2 --max-loras 0 --quantization fp8 --max-model-len 32k -tp 5 --dtype half "
        "--speculative-config.method mtp --chat-template nowhere.jinja --hf-token hunter2 --seed 1 -c FILE",
        file="logits-processors: [a.b]\nthreads: many\n",
    )
    expected = [
        "--apikey is not a flag of Baton's; the nearest is --api-key",
        "-dcp can only be 1: use --tensor-parallel-size",
        "--port has a bad value",
        "--block-size must be a positive multiple of 16, not 20",
        "--routing has a bad value",
        "--kv-cache-dtype has a bad value for --kv-dtype",
        "--max-loras must be at least 1",
        "--quantization fp8 needs a checkpoint that is stored that way, and this one is not quantized",
        "--max-model-len is 32000, but the model has 512 positions",
        "--tensor-parallel-size is 5, but",
        "--compute-dtype float16 is not implemented on a CPU",
        "--speculation mtp needs",
        "--chat-template names nowhere.jinja",
        "--hf-token is not supported: set HF_TOKEN",
        "--seed is not supported: give each request its own seed",
        "FILE, line 1: logits-processors is not supported",
        "FILE, line 2: threads must be a whole number",
    ]
    assert [start for start in expected if not any(each.startswith(start) for each in outcome.problems)] == []
    assert len(outcome.problems) == len(expected)
    assert "hunter2" not in outcome.stderr


@pytest.mark.parametrize(
    "words",
    [
        """--hf-overrides '{"rope_theta": 5}'""",
        "--override-generation-config.temperature 0.5",
        "--tokenizer org/other",
        "--tokenizer-mode mistral",
        "--disable-sliding-window",
        "--logprobs-mode processed_logprobs",
        "--max-logprobs 100",
        "--mamba-ssm-cache-dtype float16",
        "--chat-template-content-format openai",
        "--no-enable-auto-tool-choice",
        """--limit-mm-per-prompt '{"image": 2, "video": 1}'""",
        """--structured-outputs-config '{"disable_any_whitespace": true}'""",
        """--speculative-config '{"method": "ngram", "rejection_sample_method": "synthetic"}'""",
        """--speculative-config '{"method": "medusa", "model": "org/heads"}'""",
        "--speculative-config {method:ngram}",
        "--guided-decoding-backend xgrammar:disable-any-whitespace",
        "--admin-key A --admin-key B",
        "--quantization bitsandbytes",
        "--ssl-cert-reqs 2",
        "--enforce-eager=maybe",
        "--port.number 1",
        "--api-key --enforce-eager",
        "\N{EN DASH}port 1",
        "--generation 2 -dp 3",
    ],
)
def test_a_flag_that_could_change_an_answer_or_is_miswritten_is_refused(serve, words):
    (problem,) = serve(f"MODEL {words}").problems
    assert problem.split()[0] in words


def test_quantization_must_name_what_the_checkpoint_has(serve, stored_as):
    fp8 = stored_as(quantization_config={"quant_method": "fp8"})
    for line, file in ("MODEL -q fp8", ""), ("-c FILE", "model: MODEL\nquantization: fp8"):
        outcome = serve(line, file, model=fp8)
        assert (outcome.config.engine.quantization, "stored that way" in outcome.stderr) == ("none", True)
        assert "this one is not quantized" in serve(line, file).problems[0]
    assert "this one is stored as fp8" in serve("MODEL --quantization awq_marlin", model=fp8).problems[0]
    modelopt = stored_as(quantization_config={"producer": {"name": "modelopt"}, "quant_algo": "FP8"})
    assert "stored that way" in serve("MODEL --quantization modelopt", model=modelopt).stderr


def test_a_family_that_baton_lacks_is_named_with_the_flags(serve, stored_as):
    outcome = serve("MODEL --trust-remote-code --omni", model=stored_as(model_type="unheard_of"))
    assert ["--omni" in outcome.problems[0], "unheard_of" in outcome.problems[1]] == [True, True]


@pytest.mark.parametrize(
    ("line", "model", "api_keys", "names"),
    [
        ("org/m --api-key A --api-key B --served-model-name a b", "org/m", ("A", "B"), ("a", "b")),
        ("--api-key A B --served-model-name a org/b --model org/m", "org/m", ("A", "B"), ("a", "org/b")),
        ("--api-key A org/m", "org/m", ("A",), ()),
        ("--api-key A models/not/there", "models/not/there", ("A",), ()),
        ("--api-key=A m", "m", ("A",), ()),
        ("--served-model-name=a m -c FILE", "m", None, ("a",)),
        (f"-c FILE --api-key A {BASE64_KEY}", "in/file", ("A", BASE64_KEY), ()),
        ("--served-model-name a b ./m --port 1", "./m", None, ("a", "b")),
        ("--served-model-name org/a --api-key A B", DEFAULT_MODEL, ("A", "B"), ("org/a",)),
        ("-c FILE --served-model-name a b", "in/file", None, ("a", "b")),
        ("-cFILE --served-model-name a org/b", "in/file", None, ("a", "org/b")),
        ("-c FILE --api-key A org/m", "org/m", ("A",), ()),
        ("--hf-overrides {} --headless false m", "m", None, ()),
        ("--served-model-name a -- m", "m", None, ("a",)),
        ("--served-model-name --dtype", DEFAULT_MODEL, None, ("--dtype",)),
    ],
)
def test_a_list_neither_swallows_nor_replaces_the_model(serve, line, model, api_keys, names):
    config = serve(line, file="model: in/file").config
    assert (config.model, config.access.api_key, config.intake.served_model_name) == (model, api_keys, names)


def test_vllms_key_in_the_environment_is_used_unless_another_is_given(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    outcome = serve("MODEL")
    assert (outcome.config.access.api_key, outcome.stderr) == (("hunter2",), "")
    assert serve("MODEL --api-key A").config.access.api_key == ("A",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("MODEL --served-model-name --api-key hunter2", "--served-model-name needs a value"),
        ("MODEL --served-model-name --api-key=hunter2", "--served-model-name needs a value"),
        ("MODEL --api-key --unheard-of", "--api-key needs a value"),
        ("MODEL '--api-key hunter2'", "--api-key has more in the same word"),
        ("MODEL --api-key A -Xhunter2Z", "a value that starts with a dash"),
        ("--api-key=A hunter2 MODEL", "this command takes one model"),
        (f"--apikey {BASE64_KEY}", "the nearest is --api-key"),
    ],
)
def test_a_slip_neither_loses_a_key_nor_shows_it(serve, line, message):
    outcome = serve(line)
    assert message in outcome.problems[0]
    assert "hunter2" not in outcome.stderr


def test_missing_files_and_the_devices_limits_are_named_with_a_missing_model(serve, tmp_path):
    line = "MODEL --dtype half --generation-config g.json --ssl-certfile c.pem --ssl-keyfile k.pem"
    named = [problem.split()[0] for problem in serve(line, model=tmp_path / "nowhere").problems]
    assert named == ["--generation-config", "--ssl-certfile", "--ssl-keyfile", "--compute-dtype", "model"]


def test_a_file_may_be_named_from_the_home_folder(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    assert serve("MODEL --enforce-eager --chat-template=~/chat.jinja").config is not None


def test_a_list_that_may_have_swallowed_a_model_is_noted(serve):
    assert "--api-key: no word after it is taken for the model" in serve("--api-key A gpt2").stderr
    assert serve("--lora-modules a=x b=y").stderr == ""
    assert "the config file's model is served" in serve("-c FILE --served-model-name a MODEL", "model: a/b").stderr


def test_a_second_model_is_refused(serve):
    assert "this command takes one model" in serve("MODEL --enforce-eager other").problems[0]


def test_an_object_is_json_or_dotted_keys(serve):
    flag = "--default-chat-template-kwargs"
    line = f"""MODEL {flag} '{{"a": 1, "b": {{"c": 2}}}}' {flag}.b.d_e=high {flag}.enable_thinking False"""
    expected = {"a": 1, "b": {"c": 2, "d_e": "high"}, "enable_thinking": False}
    assert serve(line).config.intake.default_chat_template_kwargs == expected
    for written in json.dumps(expected), f"'{json.dumps(expected)}'":
        config = serve("-c FILE", f"default-chat-template-kwargs: {written}").config
        assert config.intake.default_chat_template_kwargs == expected


def test_a_file_with_vllms_keys_means_what_its_flags_mean(serve):
    file = """\
model: MODEL
dtype: float
max-model-len: 0.25K
no-enable-prefix-caching: true
trust-remote-code: true
tool-call-parser: hermes
compilation-config: {mode: 3}
stream-interval: 20
headless: false
seed: 0
tokenizer: null
generation-config: vllm
served-model-name: [a, b]
api-key: A
speculative-config: '{"method": "ngram", "num_speculative_tokens": 2}'
"""
    ours = (
        "MODEL --compute-dtype float32 --max-model-len 256 --no-enable-prefix-caching --served-model-name a b "
        "--api-key A --speculation ngram --max-draft-len 2 --generation-config none"
    )
    outcome = serve("--config FILE", file)
    assert outcome.config == serve(ours).config is not None
    assert "note: tool-call-parser: the chat template decides" in outcome.stderr
    assert serve("--config FILE", file.replace("'", "")).config == outcome.config
    assert serve("--config FILE --max-model-len auto", file).config.engine.max_model_len is None


@pytest.mark.parametrize("blank", ["", "[]", '""', "[A, '']", "[null]"])
def test_a_blank_key_never_turns_access_off(tmp_path, blank):
    (path := tmp_path / "given.yaml").write_text(f"api_key: {blank}")
    with pytest.raises(StartupError, match="line 1: api_key has no value"):
        load_config(path, {})


def test_a_restart_takes_lists_and_objects_as_json():
    flags = {"api_key": ("A", "B"), "served_model_name": ("a", "b"), "default_chat_template_kwargs": {"x": [1]}}
    config = load_config(None, flags)
    assert with_options(config, json.loads(json.dumps(options_for_restart(config)))) == config
    assert with_options(config, {"served_model_name": "c"}).intake.served_model_name == ("c",)
    assert with_options(config, {"default_chat_template_kwargs": None}).intake.default_chat_template_kwargs is None
    for wrong in {"api_key": []}, {"api_key": None}, {"served_model_name": [1]}, {"default_chat_template_kwargs": 1}:
        with pytest.raises(InvalidRequestError, match=next(iter(wrong)).replace("_", "-")):
            with_options(config, wrong)


@pytest.mark.parametrize(
    ("line", "file", "has_counts"),
    [
        ("--port 1", "", False),
        ("-c FILE", "context_servers: {threads: 1}", False),
        ("--context 1", "", True),
        ("-c FILE", "generation_servers: {num_instances: 1}", True),
        ("-c FILE", "context_servers: {urls: [a:1]}", True),
        ("-c FILE", "autoscaling: {max_context: 1, max_generation: 1}", True),
    ],
)
def test_a_config_knows_whether_counts_were_given(serve, line, file, has_counts):
    config = serve(line, file).config
    assert (config.context, config.generation, config.has_counts) == (1, 1, has_counts)


def test_the_options_for_images_are_read_as_vllm_writes_them(serve):
    line = """MODEL --allowed-media-domains a.example b.example --limit-mm-per-prompt '{"image": 2, "video": 0}'"""
    file = "allowed-media-domains: [a.example, b.example]\nlimit-mm-per-prompt: {image: 2, video: 0}\n"
    config = serve(f"{line} --mm-processor-kwargs.max_pixels 4096").config
    assert config == serve("MODEL -c FILE", f"{file}mm-processor-kwargs: {{max_pixels: 4096}}").config
    assert config.intake.allowed_media_domains == ("a.example", "b.example")
    assert (config.intake.max_images, config.intake.mm_processor_kwargs) == (2, {"max_pixels": 4096})
    assert not config.engine.language_model_only
    assert "send a data URL" in serve("MODEL --allowed-local-media-path /pictures").problems[0]


@pytest.mark.parametrize(
    "file",
    ["language-model-only: true", "limit_mm_per_prompt: {image: 0}", """limit-mm-per-prompt: '{"image": 0}'"""],
)
def test_a_file_leaves_the_tower_out_of_both_roles(serve, file):
    config = serve("MODEL -c FILE", f"{file}\ncontext_servers: {{threads: 1}}").config
    assert config.engine_of("context").language_model_only
    assert config.engine_of("generation").language_model_only


def test_origins_and_the_log_level_are_flags(serve):
    config = serve("--allowed-origins https://a.example --allowed-origins https://b.example --log-level ERROR").config
    assert (config.access.origins, config.log_level) == (("https://a.example", "https://b.example"), "error")


def test_the_tables_agree_with_baton_and_with_the_docs():
    assert reading.NAMES & keys.OPTIONS.keys() == {"limit_mm_per_prompt"}  # its 0 sets another option
    assert set(vllm.SHORT.values()) <= reading.NAMES | keys.OPTIONS.keys()
    assert reading.MAX_LOGPROBS == MAX_TOP_LOGPROBS
    page = (ROOT / "docs/from-vllm.md").read_text()
    assert sorted(name for name in reading.NAMES if f"`--{name.replace('_', '-')}" not in page) == []


_WORDS = [
    *("--" + name.replace("_", "-") for name in sorted(reading.NAMES | keys.OPTIONS.keys())),
    *vllm.SHORT,
    *("--", "-", "-c", "--model", "--no-headless", "--no-port", "--spec-model.a", "-sc.method", "--dtype=", "-dp.a"),
    *("", "1", "-1", "true", "1e9k", "org/m", "{}", "[1]", '{"method": [1]}', '{"image": {}}', "\0"),
]


@pytest.mark.parametrize("name", ["serve", "restart", "plan"])
@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(words=st.lists(st.sampled_from(_WORDS) | st.sampled_from(_WORDS[-21:]), max_size=6))
def test_typer_takes_whatever_a_line_is_translated_to(name, words):
    command = COMMAND.commands[name]
    context = typer.Context(command)
    translated = translate(words, context, Findings())
    _, left_over, _ = command.make_parser(context).parse_args(translated)
    assert not left_over
