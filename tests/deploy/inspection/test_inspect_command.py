"""`baton inspect` on folders that have nothing but config files."""

import json
import re

import pytest
import transformers
from typer.testing import CliRunner

from baton.config import EngineConfig
from baton.deploy.cli.app import app
from baton.deploy.inspection.layouts import GPU_BYTES
from baton.engine.footprint import DoesNotFitError, check_workers_fit
from baton.errors import StartupError
from baton.models import hub
from baton.worker import resources
from tests.support.drivers import fake_gpus

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}


def inspect(folder, settings, *flags):
    (folder / "config.json").write_text(json.dumps(settings))
    return CliRunner().invoke(app, ["inspect", str(folder), *flags])


def test_a_served_model_has_its_sizes_whatever_this_machine_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "memory", lambda: resources.Memory(2**30, 2**30))
    result = inspect(tmp_path, LLAMA_70B)
    assert result.exit_code == 0
    assert "141.1 GB on a GPU, of 70.6 billion parameters" in result.stdout  # 70,553,706,496 in two bytes each
    assert "327.7 kB a token," in result.stdout  # 80 layers, 8 heads, a key and a value of 128, two bytes
    assert "163.8 kB a token," in inspect(tmp_path, LLAMA_70B, "--kv-dtype", "fp8").stdout


def test_it_says_whether_a_model_takes_images_and_counts_the_tower(tmp_path):
    settings = {
        "model_type": "idefics3",
        "image_token_id": 5,
        "text_config": LLAMA_70B,
        "vision_config": {"hidden_size": 4096, "intermediate_size": 8192, "num_hidden_layers": 8, "image_size": 384},
    }
    assert "Images     no\n" in inspect(tmp_path, LLAMA_70B).stdout
    assert "no, because it has no settings of an image processor" in inspect(tmp_path, settings).stdout
    (tmp_path / "preprocessor_config.json").write_text('{"max_image_size": {"longest_edge": 384}}')
    shown = inspect(tmp_path, settings).stdout
    assert "yes, by a vision tower of 1.2 billion" in shown  # 8 layers and a projector, each of 2**27
    assert "143.5 GB on a GPU" in shown
    without = inspect(tmp_path, settings, "--language-model-only").stdout
    assert "no, because --language-model-only is set" in without
    assert "141.1 GB on a GPU" in without


def test_modelopts_own_file_gives_the_format(tmp_path):
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    shown = inspect(tmp_path, LLAMA_70B).stdout
    assert "NVFP4 and floats" in shown
    assert "42.7 GB on a GPU" in shown  # 68.45 billion in 4.5 bits, and the embedding and the head in 16


def test_windows_count_for_each_sequence_and_not_for_each_token(tmp_path):
    kinds = ["sliding_attention"] * 60 + ["full_attention"] * 20
    shown = inspect(tmp_path, LLAMA_70B | {"model_type": "ministral", "layer_types": kinds, "sliding_window": 1024})
    assert "81.9 kB a token and up to 255.6 MB a sequence" in shown.stdout  # 65 blocks of 16 tokens, at 4,096 B a layer


def test_the_layouts_are_those_that_a_start_accepts(tmp_path, monkeypatch):
    lines = inspect(tmp_path, LLAMA_70B).stdout.splitlines()
    rows = [line.split() for line in lines if re.match(r" +\d", line)]
    shown = {(int(row[1]), int(row[2])): dict(zip(GPU_BYTES, row[3:], strict=True)) for row in rows}
    assert shown[1, 1]["H100"] == "-"  # its 85 GB are less than the weights
    assert shown[2, 1]["L40S"] == "-" != shown[2, 1]["H200"]
    model = hub.configured_architecture(tmp_path)
    for (degree, num_stages), cells in shown.items():
        config = EngineConfig(device="cuda", tensor_parallel_size=degree, pipeline_parallel_size=num_stages)
        for gpu, cell in cells.items():
            fake_gpus(monkeypatch, count=degree * num_stages, memory_bytes=GPU_BYTES[gpu])
            if cell == "-":
                with pytest.raises(DoesNotFitError):
                    check_workers_fit(model, config, 1)
            else:
                check_workers_fit(model, config, 1, min_tokens=int(cell.replace(",", "")))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (
            {
                "hidden_act": "mish",
                "rope_scaling": {"rope_type": "dynamic", "factor": 2.0},
                "quantization_config": {"quant_method": "awq", "bits": 3, "version": "gemv"},
            },
            ["rope_type to 'dynamic'", "hidden_act to 'mish'", "bits to 3", "version to 'gemv'"],
        ),
        (
            {"model_type": "bloom", "quantization_config": {"quant_method": "bitsandbytes"}},
            ["model_type to 'bloom'", "quant_method to 'bitsandbytes'"],
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, ["architectures"]),
        ({"quantization": {"bits": 4, "group_size": 64}}, ["quantization, without"]),  # as MLX wrote it
        ({"compression_config": {"format": "pack-quantized"}}, ["compression_config, without"]),
    ],
)
def test_all_that_is_missing_is_named_and_a_start_refuses_it_too(tmp_path, changes, named):
    result = inspect(tmp_path, LLAMA_70B | changes)
    _, *reasons = result.stdout.splitlines()
    assert result.exit_code == 1
    assert len(reasons) == len(named)
    for reason, expected in zip(reasons, named, strict=True):
        assert expected in reason
    with pytest.raises(StartupError, match=named[0]):
        hub.describe(str(tmp_path))


def test_a_config_as_transformers_saves_it_with_recurrent_state(tmp_path):
    transformers.Qwen3NextConfig().save_pretrained(tmp_path)
    shown = CliRunner().invoke(app, ["inspect", str(tmp_path)]).stdout
    assert "24.6 kB a token and up to" in shown  # 12 layers of attention, 2 heads, a key and a value of 256


@pytest.mark.parametrize(
    ("content", "named"), [(None, "config.json"), ("{", "config.json is not JSON"), ("[]", "config.json must hold")]
)
def test_a_file_that_cannot_be_read_is_one_line(tmp_path, content, named):
    if content:
        (tmp_path / "config.json").write_text(content)
    result = CliRunner().invoke(app, ["inspect", str(tmp_path)])
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert named in result.stderr


@pytest.mark.parametrize("changes", [{"num_hidden_layers": 0}, {"hidden_size": 0, "head_dim": 128}])
def test_a_size_of_zero_is_one_line(tmp_path, changes):
    result = inspect(tmp_path, LLAMA_70B | changes)
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)


@pytest.mark.parametrize(("model_type", "encoding"), [("llama", "utf-16"), ("mimo", "utf-8-sig")])
def test_an_encoding_that_transformers_cannot_read_is_named(tmp_path, model_type, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B | {"model_type": model_type}), encoding)
    result = CliRunner().invoke(app, ["inspect", str(tmp_path)])
    assert result.exit_code == 1
    assert "save it as UTF-8" in result.stderr
