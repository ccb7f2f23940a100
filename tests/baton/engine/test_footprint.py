"""What is refused about a machine's GPUs before any weights are fetched."""

from dataclasses import replace

import pytest
import torch
import transformers

from baton.config import ClusterConfig, EngineConfig, RouterConfig
from baton.config.options import OptionError
from baton.deploy.control.nodes import demand_of
from baton.deploy.preparing import prepare
from baton.engine import torch_loading
from baton.engine.devices import choose_device, torch_cuda_version
from baton.engine.footprint import (
    DoesNotFitError,
    check_options,
    check_workers_fit,
    cpu_weight_bytes,
    gpu_blocks_that_fit,
    weight_bytes,
)
from baton.engine.image_rows import most_prompt_rows
from baton.engine.loading import size_pool
from baton.errors import StartupError
from baton.models.configs import architecture_of
from baton.models.description import ModelDescription
from baton.models.hub import describe
from baton.models.images.vision import with_tower
from baton.models.stages import Stage
from baton.models.tensors.sharding import rank_weight_bytes
from baton.worker import resources
from tests.support.drivers import H100_BYTES, fake_gpus
from tests.support.models import FAMILIES, save_tiny_model

ON_GPU = EngineConfig(device="cuda")


def qwen(num_layers):
    """Its layers are Qwen3-32B's, which has 64 of them. Each takes 0.975 GB, and the embedding and head 3.1 GB."""
    sizes = {"hidden_size": 5120, "intermediate_size": 25600, "num_attention_heads": 64, "num_key_value_heads": 8}
    return architecture_of(
        transformers.Qwen3Config(num_hidden_layers=num_layers, max_position_embeddings=40960, **sizes)
    )


def test_two_copies_whose_weights_alone_would_fit_are_refused_for_their_buffers(monkeypatch):
    fake_gpus(monkeypatch)
    model = qwen(38)
    assert 2 * weight_bytes(model, ON_GPU) == pytest.approx(80.3e9, rel=0.01)
    assert 2 * weight_bytes(model, ON_GPU) < H100_BYTES
    with pytest.raises(DoesNotFitError, match="the weights and a step's buffers need"):
        check_workers_fit(model, ON_GPU, 2)
    check_workers_fit(model, ON_GPU, 1)
    fake_gpus(monkeypatch, count=2)
    check_workers_fit(model, ON_GPU, 2)


def test_the_early_check_counts_the_pool_and_a_draft_model(monkeypatch):
    fake_gpus(monkeypatch)
    model = qwen(30)  # two workers have about 3 GB each for KV, at 123 kB a token
    check_workers_fit(model, ON_GPU, 2, min_tokens=8192)
    with pytest.raises(DoesNotFitError, match="too few"):
        check_workers_fit(model, ON_GPU, 2, min_tokens=40000)
    with pytest.raises(DoesNotFitError, match="too few"):
        check_workers_fit(model, replace(ON_GPU, max_model_len=40000), 2)
    with pytest.raises(DoesNotFitError, match="--kv-blocks is 2500"):
        check_workers_fit(model, replace(ON_GPU, kv_blocks=2500), 2)
    with pytest.raises(DoesNotFitError, match="buffers"):
        check_workers_fit(model, ON_GPU, 2, draft=qwen(2))


def test_a_utilization_caps_the_weights_the_buffers_and_the_pool_together():
    capped = gpu_blocks_that_fit(replace(ON_GPU, gpu_memory_utilization=0.5), qwen(8), None, H100_BYTES)
    assert capped == gpu_blocks_that_fit(replace(ON_GPU, free_gpu_memory_fraction=1.0), qwen(8), None, H100_BYTES // 2)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_stages_weights_add_up_to_the_models(device):
    config = EngineConfig(device=device, tensor_parallel_size=2, enable_lora=True)
    shares = [weight_bytes(qwen(8), config, stage=stage) for stage in Stage.all(3)]
    assert sum(shares) == weight_bytes(qwen(8), config)
    assert shares[1] < shares[0]  # both have three layers, and the first has the embedding


def gemma3():
    """Return Gemma 3's default language model without a tower, and with the published one."""
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    config = transformers.Gemma3Config(vision_config=tower | {"image_size": 896, "patch_size": 14})
    return architecture_of(config), with_tower(config, architecture_of(config))


def test_a_step_has_room_for_two_whole_tiles_that_the_budget_does_not_cover():
    alone, whole = gemma3()
    small, large = EngineConfig(max_num_tokens=128), EngineConfig(max_num_tokens=512)
    assert [most_prompt_rows(whole, small), most_prompt_rows(whole, large)] == [128 + 2 * 256, 512]
    assert most_prompt_rows(alone, small) == 128


def test_a_message_to_a_stage_must_hold_the_levels_of_images_too():
    """The first stage gets four levels of 4,096 floats for a token, where text sends the second stage one such row."""
    described = transformers.Qwen3VLConfig(vision_config={"out_hidden_size": 4096})
    alone = architecture_of(described)
    config = EngineConfig(device="cpu", pipeline_parallel_size=2, max_num_tokens=16_384)
    check_options(alone, config)
    with pytest.raises(OptionError, match=f"at most {3 * 2**28 // (4 * 4096 * 4)} with stages"):
        check_options(with_tower(described, alone), config)


def test_the_last_stage_has_the_whole_tower_at_any_degree():
    config = EngineConfig(device="cpu", compute_dtype="bfloat16", tensor_parallel_size=2)
    first, last = ([cpu_weight_bytes(model, config, None, [stage]) for model in gemma3()] for stage in Stage.all(2))
    assert first[0] == first[1]
    assert last[1] - last[0] == pytest.approx(2 * 417e6, rel=0.03)  # Gemma 3's report counts 417 million parameters


def test_a_node_is_booked_for_the_tower_too():
    config = EngineConfig(device="cpu", pipeline_parallel_size=2)
    alone, whole = (demand_of("generation", config, model, []).weight_bytes for model in gemma3())
    assert whole > alone


def test_a_cpus_pool_leaves_room_for_the_tower_and_its_cache(monkeypatch):
    monkeypatch.setattr(resources, "memory", lambda: resources.Memory(8 * 2**30, 8 * 2**30))

    def num_blocks(model, **options):
        described = ModelDescription("gemma", model, frozenset(), "", weight_files=())
        return size_pool(EngineConfig(device="cpu", **options), described).kv_blocks

    alone, whole = gemma3()
    assert num_blocks(whole) < num_blocks(whole, encoder_cache_gb=0) < num_blocks(alone)
    with pytest.raises(DoesNotFitError, match="--language-model-only"):
        num_blocks(whole, encoder_cache_gb=8)


def test_cpu_ranks_divide_one_copy_of_the_weights():
    one, four = (weight_bytes(qwen(8), EngineConfig(device="cpu", tensor_parallel_size=each)) for each in (1, 4))
    assert one == four


def test_a_rank_holds_whole_experts():
    def on_a_rank(num_experts):
        config = transformers.MixtralConfig(num_hidden_layers=1, num_local_experts=num_experts)
        return rank_weight_bytes(architecture_of(config), degree=4, float_bytes=2)

    expert_bytes = 3 * 4096 * 14336 * 2
    assert [round((on_a_rank(each) - on_a_rank(4)) / expert_bytes, 2) for each in (2, 5, 8, 9)] == [0, 1, 1, 2]


def test_the_stage_with_the_least_room_sizes_the_pools_and_the_last_has_the_draft_model():
    config = replace(ON_GPU, pipeline_parallel_size=3)

    def blocks(draft):
        return [gpu_blocks_that_fit(config, qwen(64), draft, H100_BYTES, [stage]) for stage in Stage.all(3)]

    first, middle, last = blocks(None)
    assert gpu_blocks_that_fit(config, qwen(64), None, H100_BYTES) == min(first, last) < middle
    assert middle > 3 * gpu_blocks_that_fit(ON_GPU, qwen(64), None, H100_BYTES)
    *others, with_draft = blocks(qwen(2))
    assert (others, with_draft < last) == ([first, middle], True)


_KIMI_K2 = {"n_routed_experts": 384, "num_attention_heads": 64, "num_key_value_heads": 64, "vocab_size": 163840}
_KIMI_K2 |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}


@pytest.mark.parametrize(("sizes", "gigabytes", "num_stages"), [({}, 695, 2), (_KIMI_K2, 1061, 3)])
def test_deepseek_v3_and_kimi_k2_fit_h100s_as_the_docs_say(monkeypatch, sizes, gigabytes, num_stages):
    fake_gpus(monkeypatch, count=24)
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model = architecture_of(transformers.DeepseekV3Config(quantization_config=fp8, **sizes))
    assert round(weight_bytes(model, ON_GPU) / 1e9) == gigabytes
    config = replace(ON_GPU, tensor_parallel_size=8, pipeline_parallel_size=num_stages)
    check_workers_fit(model, config, 1, min_tokens=4096)
    with pytest.raises(DoesNotFitError, match="--pipeline-parallel-size"):
        check_workers_fit(model, replace(config, pipeline_parallel_size=num_stages - 1), 1)


def test_a_machine_is_sized_for_the_cpu_stages_that_it_has(monkeypatch, tiny):
    model = replace(tiny, architecture=qwen(8), weight_files=())
    config = EngineConfig(device="cpu", pipeline_parallel_size=2)
    first, last = Stage.all(2)
    total = 7 * 10**9  # the first stage has 4.5 GB of weights, and the last 4.1
    monkeypatch.setattr(resources, "memory", lambda: resources.Memory(total, total))
    with pytest.raises(DoesNotFitError, match=r"the weights need 8\.6 GB"):
        size_pool(config, model)
    block_bytes = 4 * 8 * 2 * 16 * 128 * 2  # layers, KV heads, keys and values, tokens, a head's size, bytes
    for stage in (first, last):
        room = total - weight_bytes(model.architecture, config, stage=stage)
        assert size_pool(config, model, None, 1, [stage]).kv_blocks == room // 4 // block_bytes
    with pytest.raises(DoesNotFitError, match="too few"):  # the other worker may have the other stage here
        size_pool(config, model, None, 2, [first])
    with pytest.raises(StartupError, match="--pipeline-parallel-size is 9, but the model has only 8 layers"):
        size_pool(replace(config, pipeline_parallel_size=9), model)


@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("machine", "named"),
    [
        ({"driver": 12080}, "runs CUDA 12.8 at most.* CUDA 13.0: install driver 580 or later"),
        ({"driver": 11080, "torch_cuda": "12.6"}, "install driver 525 or later"),
        ({"torch_cuda": None}, "built without CUDA"),
        ({"capability": 7}, "older than Ampere"),
        ({"status": 803}, "driver fails to start, with CUDA error 803"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_refused_before_the_weights(monkeypatch, tmp_path, device, machine, named):
    transformers.LlamaConfig().save_pretrained(tmp_path)  # and no other file
    fake_gpus(monkeypatch, **machine)
    cluster = ClusterConfig(str(tmp_path), engine=EngineConfig(device=device), router=RouterConfig(port=0, grpc_port=0))
    with pytest.raises(StartupError, match=named):
        prepare(cluster, on_this_machine=True)
    assert choose_device(EngineConfig(device="cpu")).device == "cpu"


@pytest.mark.parametrize(
    ("machine", "device"),
    [({"driver": 12020, "torch_cuda": "12.8"}, "cuda"), ({"torch_cuda": "12.8"}, "cuda"), ({"status": 100}, "cpu")],
)
def test_a_driver_of_torchs_major_version_is_enough_and_one_without_gpus_means_the_cpu(monkeypatch, machine, device):
    fake_gpus(monkeypatch, **machine)
    assert choose_device(EngineConfig()).device == device


def test_torchs_cuda_version_is_read_from_its_files():
    assert torch_cuda_version() == torch.version.cuda


@pytest.mark.parametrize(
    ("family", "compute_dtype"), [("llama3", "float16"), ("gemma3", "bfloat16"), ("nemotron-h", "bfloat16")]
)
def test_a_float16_checkpoint_computes_in_float16_unless_its_family_overflows_that(
    monkeypatch, tmp_path, family, compute_dtype
):
    fake_gpus(monkeypatch)
    monkeypatch.setattr(torch_loading, "blocks_that_fit", lambda *_: 100)
    model = describe(save_tiny_model(tmp_path, dtype=torch.float16, **FAMILIES[family]))
    assert size_pool(EngineConfig(), model).compute_dtype == compute_dtype
    if compute_dtype == "bfloat16":
        with pytest.raises(StartupError, match="--compute-dtype float16 cannot hold"):
            size_pool(EngineConfig(compute_dtype="float16"), model)
