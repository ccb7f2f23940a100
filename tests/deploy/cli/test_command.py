import re

import pytest
import typer
from typer.testing import CliRunner

from baton import StartupError
from baton.config import vllm
from baton.config.file import load_config
from baton.deploy import launch
from baton.deploy.cli.app import app
from tests.support.clusters import ROOT


@pytest.fixture
def config_of(monkeypatch):
    """What `baton serve` would launch."""

    def config_of(line):
        seen = []
        monkeypatch.setattr(launch, "launch", lambda config, _: seen.append(config) or exit(0))
        result = CliRunner().invoke(app, ["serve", *line.split()])
        return seen[0] if seen else result.stderr

    return config_of


def test_vllms_names_mean_batons(config_of, tmp_path):
    ours = config_of("m --compute-dtype float16 --tensor-parallel-size 2 --max-batch-size 7 --max-model-len 99")
    assert (ours.model, ours.engine.max_batch_size) == ("m", 7)
    assert (
        config_of("--model m --dtype half -tp 2 --max-num-seqs=7 --max_model_len 99 --enable-auto-tool-choice") == ours
    )
    keys = "model: m", "dtype: half", "tensor-parallel-size: 2", "max-num-seqs: 7", "max-model-len: 99"
    (path := tmp_path / "vllm.yaml").write_text("\n".join([*keys, "enable-auto-tool-choice: true"]))
    assert load_config(path, {}) == ours
    assert config_of("m -pp 1 --load-format auto") == config_of("m")
    assert config_of("--served-model-name --dtype").intake.served_model_name == ("--dtype",)


@pytest.mark.parametrize(
    "flag",
    [
        "--tool-call-parser hermes",
        "--trust-remote-code",
        "-pp 2",
        "--no-enable-chunked-prefill",
        "--enable-chunked-prefill=false",
    ],
)
def test_a_flag_without_a_meaning_here_gets_one_line_on_what_to_do(config_of, flag):
    assert re.fullmatch(f"error: {flag.split()[0]} is vLLM's: (leave it out|use --).*\n", config_of(flag))


def test_a_key_without_a_meaning_here_gets_the_same(tmp_path):
    (path := tmp_path / "vllm.yaml").write_text("tool-call-parser: hermes")
    with pytest.raises(StartupError, match="line 1: tool-call-parser is vLLM's: leave it out"):
        load_config(path, {})


def test_the_docs_list_every_name_of_vllms():
    page = (ROOT / "docs/from-vllm.md").read_text()
    assert [name for name in (*vllm.RENAMED, *vllm.ALWAYS_ON, *vllm.ADVICE) if name.replace("_", "-") not in page] == []


def test_origins_and_the_log_level_are_flags(config_of):
    config = config_of("--allowed-origins https://a.example --allowed-origins https://b.example --log-level error")
    assert (config.access.origins, config.log_level) == (("https://a.example", "https://b.example"), "error")


@pytest.mark.parametrize("name", typer.main.get_command(app).commands)
def test_help_at_80_columns_has_every_flag_whole(name):
    shown = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "80"}).stdout
    options = [each for each in typer.main.get_command(app).commands[name].params if not each.hidden]
    flags = {flag for each in options for flag in each.opts + each.secondary_opts if flag.startswith("-")}
    assert flags <= set(re.findall(r"-[\w-]+", shown))
    assert max(map(len, shown.splitlines())) <= 80
