import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.config import ClusterConfig, EngineConfig, RouterConfig
from baton.deploy.launch import prepare
from baton.engine.loading import load_backend, size_pool
from baton.errors import StartupError
from baton.models.hub import describe
from baton.models.tensors.sharding import whole_bytes
from baton.models.tensors.weights import Weights
from tests.support.clusters import in_process
from tests.support.drivers import fake_gpus
from tests.support.models import END_ID, MAX_POSITIONS, OTHER_END_ID, save_tiny_model
from tests.support.quantized import EXPERTS, compressed_tensors, save_quantized_model


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return Path(shutil.copytree(tiny_folder, tmp_path / "model"))


def fingerprint(model):
    return load_backend("generation", model, EngineConfig(device="cpu", kv_blocks=4, threads=1)).arithmetic.weights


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
        ({"attention_bias": True}, "q_proj.bias"),
        ({"model_type": "jamba"}, "model_type to .jamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "qwen2", "architectures": None}, "q_proj.bias"),
        ({"model_type": "qwen3", "architectures": None}, "q_norm"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 0}, "sliding_window"),
        (
            {
                "model_type": "gemma3_text",
                "architectures": None,
                "attn_logit_softcapping": 5.0,
                "rope_parameters": None,
            },
            "attn_logit_softcapping",
        ),
        ({"model_type": "mixtral", "architectures": None, "num_experts_per_tok": 9}, "num_experts_per_tok"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, "bits to 8"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gemv"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "72 columns"),
        ({"quantization_config": compressed_tensors("int-quantized", num_bits=8, symmetric=False)[1]}, "symmetric"),
        ({"quantization_config": compressed_tensors("pack-quantized", type="int", num_bits=2)[1]}, "num_bits"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"intermediate_size": 64}, "mlp.down_proj"),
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
        ({"speculation": "none", "max_draft_len": 3}, "no effect with --speculation none"),
        ({"quantization": "int8", "compute_dtype": "bfloat16"}, "must be int8 or float32"),
        ({"compute_dtype": "fp8"}, "--compute-dtype fp8 is not implemented on a CPU"),
        ({"compute_dtype": "int8"}, "int8 needs a checkpoint in four bits"),
        ({"device": "cuda", "compute_dtype": "int8"}, "--compute-dtype int8 is not implemented on a GPU"),
        ({"compute_dtype": "float16"}, "--compute-dtype float16 is not implemented on a CPU"),
        ({"free_gpu_memory_fraction": 0.5}, "--free-gpu-memory-fraction has no effect on a CPU"),
        ({"pipeline_parallel_size": 2, "max_num_tokens": 2**22}, "add up to at most 2796202 with stages"),
        ({"pipeline_parallel_size": 3}, "--pipeline-parallel-size is 3, but the model has only 2 layers"),
        ({"pipeline_parallel_size": 2, "kv_transport": "nixl"}, "--kv-transport nixl is not implemented with --pipe"),
        ({"device": "cuda", "quantization": "int8"}, "--quantization is not implemented on a GPU"),
        ({"device": "cuda", "threads": 2}, "--threads is not implemented on a GPU"),
        ({"device": "cuda", "kv_memory_fraction": 0.5}, "--kv-memory-fraction is not implemented on a GPU"),
        ({"device": "cuda", "squeeze_weights": False}, "--squeeze-weights is not implemented on a GPU"),
    ],
)
def test_settings_that_cannot_hold_are_refused(tiny, settings, named):
    with pytest.raises(StartupError, match=named):
        size_pool(EngineConfig(**{"device": "cpu"} | settings), tiny)


@pytest.mark.parametrize(
    ("stored", "settings", "on_zen5", "with_avx2", "on_arm"),
    [
        (torch.bfloat16, {}, "bfloat16", "float32", "float32"),
        (torch.float16, {}, "float32", "float32", "float32"),
        (torch.float32, {}, "float32", "float32", "float32"),
        ("fp8-blocks", {}, "float32", "float32", "float32"),
        ("awq", {}, "int8", "int8", "float32"),
        ("awq", {"compute_dtype": "float32"}, "float32", "float32", "float32"),
        (torch.bfloat16, {"quantization": "int8"}, "int8", "int8", "float32"),
        (torch.bfloat16, {"compute_dtype": "bfloat16"}, "bfloat16", "bfloat16", "bfloat16"),
    ],
    ids=str,
)
def test_auto_follows_the_checkpoint_and_the_processor(
    tmp_path, monkeypatch, stored, settings, on_zen5, with_avx2, on_arm
):
    is_quantized = isinstance(stored, str)
    model = describe(
        save_quantized_model(tmp_path, stored)[0] if is_quantized else save_tiny_model(tmp_path, dtype=stored)
    )
    for has_bfloat16, has_int8, expected in [(True, True, on_zen5), (False, True, with_avx2), (False, False, on_arm)]:
        monkeypatch.setattr(
            "baton.engine.arithmetic.dots", SimpleNamespace(HAS_BFLOAT16=has_bfloat16, HAS_INT8=has_int8)
        )
        assert size_pool(EngineConfig(device="cpu", **settings), model).compute_dtype == expected


@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"compute_dtype": "bfloat16"}])
def test_a_quantized_checkpoint_is_not_rounded_again(tmp_path, settings):
    with pytest.raises(StartupError, match="quantized"):
        size_pool(EngineConfig(device="cpu", **settings), describe(save_quantized_model(tmp_path, "awq")[0]))


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_looked_for(folder):
    (folder / "model.safetensors").unlink()
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 10**10}))
    engine = EngineConfig(device="cpu", cache_weights=False)
    cluster = ClusterConfig(
        str(folder), engine=engine, router=RouterConfig(port=0, grpc_port=0), counts_were_given=True
    )
    # Two layers of three matrices of 72 * 10 ** 10, at 12 bits each.
    with pytest.raises(StartupError, match=r"need 6480\.0 GB in each worker, 12960\.0 GB in all, and there are"):
        prepare(cluster, on_this_machine=True)
    with pytest.raises(StartupError, match=r"need 6480\.0 GB, and there are"):
        size_pool(EngineConfig(device="cpu"), describe(str(folder), with_weights=False), None, 2)


def test_workers_that_share_a_gpu_and_a_wrong_degree_are_refused_before_the_weights_too(folder, monkeypatch):
    (folder / "model.safetensors").unlink()
    ports = RouterConfig(port=0, grpc_port=0)
    fake_gpus(monkeypatch, memory_bytes=100_000)  # the weights take 238,000
    with pytest.raises(StartupError, match="use fewer workers"):
        prepare(ClusterConfig(str(folder), engine=EngineConfig(device="cuda"), router=ports), on_this_machine=True)
    engine = EngineConfig(device="cpu", tensor_parallel_size=4)
    with pytest.raises(StartupError, match="--tensor-parallel-size is 4"):
        prepare(ClusterConfig(str(folder), engine=engine, router=ports), on_this_machine=True)


@pytest.mark.parametrize("form", ["fp8-cut-blocks", "fp8-channels", "awq"])
def test_the_estimate_is_what_a_rank_holds_where_it_cuts_the_groups(tmp_path, form):
    model = describe(save_quantized_model(tmp_path, form)[0])
    down = model.architecture.branches[1].body.down
    held = Weights(model).matrix(down, columns=slice(80, 160))
    num_bytes = held.values.size / (1 + held.has_codes) + sum(
        each.nbytes for each in (held.scales, held.zeros) if each is not None
    )
    assert whole_bytes(down, 2, num_slices=2) == 2 * num_bytes


@pytest.mark.parametrize(
    "form", ["fp8-blocks", *(pytest.param(each, marks=pytest.mark.acceptance) for each in ("gptq", "mxfp4"))]
)
def test_random_weights_come_in_the_format_that_the_config_names(tmp_path, form):
    model = describe(save_quantized_model(tmp_path, form, **EXPERTS)[0], with_weights=False)
    assert model.architecture.is_quantized
    with in_process(model) as cluster:
        assert len(cluster.client.generate("the fox", max_tokens=5, ignore_eos=True).outputs[0].token_ids) == 5


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_where_there_is_none_is_refused(tiny):
    assert size_pool(EngineConfig(), tiny).device == "cpu"
    with pytest.raises(StartupError, match="--device cpu runs without one"):
        size_pool(EngineConfig(device="cuda"), tiny)


def test_the_two_front_doors_cannot_share_a_port():
    with pytest.raises(StartupError, match="both 9000"):
        RouterConfig(port=9000, grpc_port=9000)
