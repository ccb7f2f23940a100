import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config import EngineConfig, RouterConfig
from baton.engine.loading import load_backend, size_pool
from baton.errors import StartupError
from baton.models.hub import describe
from tests.support.clusters import in_process
from tests.support.models import END_ID, MAX_POSITIONS, OTHER_END_ID, save_tiny_model


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


def fingerprint(model):
    return load_backend("generation", model, EngineConfig(device="cpu", kv_blocks=4, threads=1)).identity["weights"]


def test_end_ids_are_the_tokenizers_and_the_generation_configs(tiny):
    assert tiny.end_ids == {END_ID, OTHER_END_ID}


def test_shards_hold_the_same_weights(tiny, tmp_path):
    sharded = describe(save_tiny_model(tmp_path, max_shard_size="60KB"))
    assert len(sharded.weight_files) > 2
    assert fingerprint(sharded) == fingerprint(tiny)


def test_random_weights_need_only_a_config_and_are_the_same_on_every_worker(folder):
    (folder / "model.safetensors").unlink()
    with in_process(describe(str(folder), with_weights=False)) as cluster:
        assert len(cluster.client.generate("the fox", max_tokens=5, ignore_eos=True).outputs[0].token_ids) == 5
        assert cluster.total("kv_bytes_received") > 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"attention_bias": True}, "attention_bias"),
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "qwen2", "architectures": None}, "q_proj.bias"),
        ({"model_type": "qwen3", "architectures": None}, "q_norm"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 0}, "sliding_window"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, "yarn"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"intermediate_size": 64}, "gate_proj"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(folder, change, named):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=named):
        fingerprint(describe(str(folder)))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    with pytest.raises(StartupError, match=file):
        describe(str(folder))


def test_a_cut_off_checkpoint_is_named(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"cannot read .*model\.safetensors"):
        fingerprint(describe(str(folder)))


def test_one_changed_weight_changes_the_fingerprint(tiny, folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][50, 3] += 1
    save_file(tensors, folder / "changed.safetensors")
    assert fingerprint(replace(tiny, weight_files=(str(folder / "changed.safetensors"),))) != fingerprint(tiny)


def test_the_longest_sequence_defaults_to_what_fits(tiny):
    unbounded = replace(tiny, architecture=replace(tiny.architecture, max_positions=None))
    assert size_pool(EngineConfig(device="cpu", kv_memory_fraction=0.1), tiny).max_model_len == MAX_POSITIONS
    assert size_pool(EngineConfig(device="cpu", kv_blocks=5), tiny).max_model_len == 80
    assert size_pool(EngineConfig(device="cpu", kv_blocks=100), unbounded).max_model_len == 1600


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"kv_blocks": 5, "max_model_len": 81}, "80 tokens"),
        ({"max_model_len": MAX_POSITIONS + 1}, "512 positions"),
        ({"kv_blocks": 10**12}, "--kv-blocks"),
        ({"kv_blocks": 5, "kv_memory_fraction": 0.5}, "no effect"),
        ({"kv_memory_fraction": 1e-12}, "too few"),
        ({"block_size": 24}, "--block-size"),
        ({"kv_dtype": "int4"}, "--kv-dtype"),
        ({"draft_model": "small"}, "--speculation draft"),
        ({"max_draft_len": 3}, "needs --speculation"),
        ({"quantization": "int8", "compute_dtype": "bfloat16"}, "no effect"),
        ({"compute_dtype": "float16"}, "--compute-dtype float16 is not implemented on a CPU"),
        ({"free_gpu_memory_fraction": 0.5}, "--free-gpu-memory-fraction has no effect on a CPU"),
        ({"tensor_parallel_size": 2, "quantization": "int8"}, "--quantization is not implemented with --tensor"),
        ({"tensor_parallel_size": 2, "compute_dtype": "bfloat16"}, "--compute-dtype bfloat16 is not implemented"),
        ({"tensor_parallel_size": 2, "threads": 4}, "--threads is not implemented"),
        ({"device": "cuda", "quantization": "int8"}, "--quantization is not implemented on a GPU"),
        ({"device": "cuda", "threads": 2}, "--threads is not implemented on a GPU"),
        ({"device": "cuda", "kv_memory_fraction": 0.5}, "--kv-memory-fraction is not implemented on a GPU"),
        ({"device": "cuda", "squeeze_weights": False}, "--squeeze-weights is not implemented on a GPU"),
    ],
)
def test_settings_that_cannot_hold_are_refused(tiny, settings, named):
    with pytest.raises(StartupError, match=named):
        size_pool(EngineConfig(**{"device": "cpu"} | settings), tiny)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_where_there_is_none_is_refused(tiny):
    assert size_pool(EngineConfig(), tiny).device == "cpu"
    with pytest.raises(StartupError, match="--device cpu runs without one"):
        size_pool(EngineConfig(device="cuda"), tiny)


def test_the_two_front_doors_cannot_share_a_port():
    with pytest.raises(StartupError, match="both 9000"):
        RouterConfig(port=9000, grpc_port=9000)
