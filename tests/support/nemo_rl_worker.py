"""One of NeMo-RL's real policy workers on a CPU, for two steps of GRPO. It runs in NeMo-RL's environment, without Ray.

The worker is written for GPUs. Here all that it puts on a GPU stays on the CPU, and gloo stands in for NCCL.
"""

import json
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock

os.environ |= {"RAY_ENABLE_AUTO_CONNECT": "0", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
sys.modules["nemo_rl.utils.logger"] = MagicMock()  # it imports trackers that call outside hosts
# ruff: noqa: E402

import nemo_rl
import ray
import torch
from nemo_rl.algorithms.loss.loss_functions import ClippedPGLossConfig, ClippedPGLossFn
from nemo_rl.distributed import numa_utils
from nemo_rl.distributed.batched_data_dict import BatchedDataDict
from nemo_rl.models.automodel import setup
from nemo_rl.models.policy.workers.dtensor_policy_worker_v2 import DTensorPolicyWorkerV2Impl, dtensor_params_generator
from omegaconf import OmegaConf

from baton import Admin
from baton.trainers.nemo_rl import BatonGeneration
from baton.trainers.nemo_rl_policy import patch_policy

FOLDER, ADDRESS, OUTPUT = sys.argv[1:4]
CASE = json.loads(sys.argv[4])
RANK = int(os.environ["RANK"])
NUM_RANKS = int(os.environ["WORLD_SIZE"])
PROMPTS = [list(range(10 + RANK, 14 + RANK + 3 * row)) for row in range(4)]


class GpuIndex(int):
    """What `torch.cuda.current_device` gives here. A plain 0 could not be told from other arguments."""


class CpuAutocast(torch.autocast):
    def __init__(self, device_type, *args, **kwargs):
        super().__init__("cpu", *args, **kwargs)


class WithoutGpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def placed(value):
            is_named_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "cpu" if is_named_gpu or isinstance(value, GpuIndex) else value

        if function is torch.device and args[0] == "cuda":
            return function("cpu")
        if function is torch.Tensor.cuda:
            return args[0]
        kwargs = {name: placed(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return function(*map(placed, args), **kwargs)


def stand_in_for_the_gpu():
    meeting = {"init_method": f"file://{OUTPUT}/store", "rank": RANK, "world_size": NUM_RANKS}
    torch.distributed.init_process_group("gloo", **meeting)
    torch.distributed.init_process_group = lambda **_: None
    torch.cuda.current_device = GpuIndex
    torch.cuda.get_device_name = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.cuda.nvtx = MagicMock()
    torch.autocast = CpuAutocast
    make_config = setup.FSDP2Config
    setup.FSDP2Config = lambda **options: make_config(**options | {"backend": "gloo"})
    ray.get_gpu_ids = lambda: [0]
    numa_utils.bind_to_gpu_numa = lambda _: None


def read_config():
    """Return NeMo-RL's own example config, with this case's changes."""
    OmegaConf.register_new_resolver("mul", lambda left, right: left * right)
    config = OmegaConf.load(Path(nemo_rl.__file__).parents[1] / "examples/configs/grpo_math_1B.yaml")
    generation = {"backend": "baton", "baton_cfg": {"address": ADDRESS}, "max_new_tokens": 12, "temperature": 0.7}
    policy = {
        "model_name": FOLDER,
        "max_total_sequence_length": 64,
        "train_global_batch_size": len(PROMPTS) * NUM_RANKS,
        "train_micro_batch_size": 2,
        "dtensor_cfg": {"automodel_kwargs": {"force_hf": True}},
        "sequence_packing": {"enabled": False},
        "optimizer": {"kwargs": {"lr": 1e-2}},
        "generation": generation | {"_pad_token_id": 0},
    }
    config = OmegaConf.merge(config, {"policy": policy}, {"policy": CASE.get("policy", {})})
    return OmegaConf.to_container(config.policy, resolve=True), OmegaConf.to_container(config.loss_fn, resolve=True)


def roll_out(generation):
    lengths = torch.tensor([len(each) for each in PROMPTS])
    input_ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each in PROMPTS], batch_first=True)
    output = generation.generate(BatchedDataDict(input_ids=input_ids, input_lengths=lengths))
    ends = output["unpadded_sequence_lengths"]
    columns = torch.arange(output["output_ids"].shape[1])
    was_sampled = (columns >= lengths[:, None]) & (columns < ends[:, None])
    return BatchedDataDict(
        input_ids=output["output_ids"],
        input_lengths=ends,
        generation_logprobs=output["logprobs"],
        token_mask=was_sampled.float(),
        sample_mask=torch.ones(len(PROMPTS)),
        advantages=torch.linspace(-1, 1, len(PROMPTS))[:, None] * was_sampled,
    )


def packed(data, worker):
    """Turn packing on late, because a worker that starts with it asks transformers for FlashAttention."""
    worker.enable_seq_packing = True
    worker.cfg["sequence_packing"]["enabled"] = True
    packing = {
        "algorithm": worker.cfg["sequence_packing"]["algorithm"],
        "max_tokens_per_microbatch": worker.cfg["sequence_packing"]["train_mb_tokens"],
        "input_key": "input_ids",
        "input_lengths_key": "input_lengths",
        "sequence_length_pad_multiple": 1,
    }
    (shard,), _ = data.shard_by_batch_size(1, batch_size=len(PROMPTS), sequence_packing_args=packing)
    return shard


class WatchedLoss(ClippedPGLossFn):
    def __init__(self, config):
        super().__init__(ClippedPGLossConfig(**config))
        self.gaps = []

    def __call__(self, next_token_logprobs, data, *args, **kwargs):
        self.gaps.append(gap_of(next_token_logprobs, data))
        return super().__call__(next_token_logprobs, data, *args, **kwargs)


def gap_of(next_token_logprobs, data):
    gaps = (next_token_logprobs - data["generation_logprobs"][:, 1:]).abs()
    return gaps[data["token_mask"][:, 1:].bool()].max().item()


def take_step(worker, generation, loss_config):
    weights = dict(dtensor_params_generator(worker.model, worker.dtype))  # what a refit sends
    if RANK == 0:
        with Admin(ADDRESS) as admin:
            admin.update_weights(weights)
    torch.distributed.barrier()
    data = roll_out(generation)
    if CASE.get("is_packed"):
        data = packed(data, worker)
    data["prev_logprobs"] = worker.get_logprobs(data)["logprobs"]
    data["reference_policy_logprobs"] = worker.get_reference_policy_logprobs(data=data)["reference_logprobs"]
    loss = WatchedLoss(loss_config)
    metrics = worker.train(data, loss)
    return {
        "scoring_gap": gap_of(data["prev_logprobs"][:, 1:], data),
        "loss_gap": max(loss.gaps),
        "reference_gap": gap_of(data["reference_policy_logprobs"][:, 1:], data),
        "grad_norm": float(metrics["grad_norm"]),
    }


def main():
    config, loss_config = read_config()
    stand_in_for_the_gpu()
    with WithoutGpu():
        worker = DTensorPolicyWorkerV2Impl(config)
        if CASE["is_patched"]:
            patch_policy(worker, **CASE.get("patch", {}))
        generation = BatonGeneration(config["generation"])
        steps = [take_step(worker, generation, loss_config) for _ in range(2)]
        generation.shutdown()
    is_sharded = any(isinstance(each, torch.distributed.fsdp.FSDPModule) for each in worker.model.modules())
    Path(OUTPUT, f"{RANK}.json").write_text(json.dumps({"steps": steps, "is_sharded": is_sharded}))
    torch.distributed.destroy_process_group()


main()
