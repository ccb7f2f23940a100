"""The real verl trains on a CPU against a real cluster. Both run in a network of their own, which has only loopback."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers

from baton import Admin
from baton.models.hub import describe
from tests.support.chats import save_agent_model, save_chat_model
from tests.support.clusters import ROOT, served
from tests.support.models import FAMILIES, REAL_MODEL
from tests.support.ray_nodes import ISOLATED, can_isolate, ip

pytestmark = [
    pytest.mark.acceptance,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not can_isolate(), reason="needs ip and the right to make a network namespace"),
]

PACKAGES = "verl==0.9.1", "TransferQueue==0.1.11", "transformers[kernels]==5.10.4", "cachetools"
SUPPORT = ROOT / "tests/support/verl"
ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}:{SUPPORT}",
    "VERL_USE_EXTERNAL_MODULES": "cpu_platform,baton.trainers.verl",
    "VERL_PLATFORM": "cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # verl lists its FSDP engine only for GPUs, though the engine runs on any device
    "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),  # Ray's processes get another home
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "disabled",
}
ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
NUM_STEPS = 3
OPTIONS = {
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 2,
    "data.max_prompt_length": 64,
    "data.max_response_length": 16,
    "data.dataloader_num_workers": 0,
    "data.seed": 0,
    f"+{MODEL}.override_config.attn_implementation": "sdpa",
    f"{ACTOR}.strategy": "fsdp2",
    f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype": "fp32",
    f"{ACTOR}.ppo_mini_batch_size": 2,
    f"{ACTOR}.ppo_micro_batch_size_per_gpu": 2,
    f"{ACTOR}.optim.lr": 0.01,
    f"{ROLLOUT}.name": "baton",
    f"{ROLLOUT}.n": 4,
    f"{ROLLOUT}.temperature": 0.8,
    f"{ROLLOUT}.dtype": "float32",
    f"{ROLLOUT}.tensor_model_parallel_size": 1,
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu": 2,
    f"{ROLLOUT}.agent.num_workers": 1,
    "reward.num_workers": 1,
    "reward.custom_reward_function.path": SUPPORT / "task.py",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    "trainer.device": "cpu",
    "trainer.n_gpus_per_node": 1,
    "trainer.logger": "[file]",
    "trainer.val_before_train": False,
    "trainer.total_training_steps": NUM_STEPS,
}
LORA = {f"{MODEL}.lora_rank": 4}
EXACT = {f"{MODEL}.external_lib": "baton.trainers.verl.actor"}
BFLOAT16 = {f"{ROLLOUT}.dtype": "bfloat16", f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype": "bf16"}
EXACT_CASES = {
    "bfloat16-packed-two-processes": BFLOAT16 | {"trainer.n_gpus_per_node": 2},
    "float32-padded-adapter": LORA | {f"{ROLLOUT}.dtype": "float32", f"{MODEL}.use_remove_padding": False},
}
GAP = "training/rollout_probs_diff_max"
FLOAT32 = "--compute-dtype", "float32", "--kv-dtype", "float32"


@dataclass
class Run:
    printed: str
    metrics: list[dict]  # verl's, for each step
    rollouts: list[list[dict]]  # as verl wrote them down, for each step
    states: list[str]  # that the cluster went through
    cluster: dict  # its status at the end

    def each_step(self, name):
        return [step[name] for step in self.metrics]


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A Python that finds verl and what verl pins first, and then this environment's packages, such as torch."""
    folder = tmp_path_factory.mktemp("verl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"), "qwen")


def train(python, folder, model, options=(), flags=FLOAT32, succeeds=True, script="train.py"):
    """Serve the model with these flags, and run verl with these options."""
    folder.mkdir(exist_ok=True)
    prompts = ["the quick fox", "Name a city.", "What is the weather?", "Count to three."]
    rows = [
        {"prompt": [{"role": "user", "content": each}], "data_source": "test", "reward_model": {"ground_truth": ""}}
        for each in prompts
    ]
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = {
        f"{MODEL}.path": model,
        "data.train_files": folder / "prompts.jsonl",
        "data.val_files": folder / "prompts.jsonl",
        "trainer.rollout_data_dir": folder / "rollouts",
        "trainer.default_local_dir": folder / "checkpoints",
        "hydra.run.dir": folder,
    }
    words = [f"{name}={value}" for name, value in (OPTIONS | paths | dict(options)).items()]
    job = {
        "python": str(python),
        "folder": str(folder),
        "serve": [str(model), *flags],
        "words": words,
        "script": script,
    }
    subprocess.run([*ISOLATED, sys.executable, "-m", __name__, json.dumps(job)], cwd=ROOT, check=True)
    report = json.loads((folder / "report.json").read_text())
    printed = (folder / "printed.txt").read_text()
    assert (report.pop("status") == 0) == succeeds, printed[-6000:]
    steps = [each["data"] for each in read_lines(folder / "metrics.jsonl")]
    rollouts = [read_lines(file) for file in sorted(folder.glob("rollouts/*.jsonl"))]
    return Run(printed, steps, rollouts, **report)


def read_lines(file):
    return list(map(json.loads, file.read_bytes().splitlines())) if file.exists() else []


def run_job(python, folder, serve, words, script):
    """This half of `train` runs inside the namespaces."""
    ip("link set lo up")
    with (
        served(*serve, "--kv-blocks", 1024, "--threads", 1) as cluster,
        Admin(cluster.grpc_address) as admin,
        Path(folder, "printed.txt").open("w") as printed,
    ):
        command = [
            python,
            "-P",
            SUPPORT / script,
            *words,
            f"+{ROLLOUT}.engine_kwargs.baton.address={cluster.grpc_address}",
        ]
        files = {"VERL_FILE_LOGGER_PATH": f"{folder}/metrics.jsonl", "HF_DATASETS_CACHE": f"{folder}/datasets"}
        verl = subprocess.Popen(
            command, env=os.environ | ENVIRONMENT | files, cwd=folder, stdout=printed, stderr=printed
        )
        states = []
        while verl.poll() is None:
            if [state := admin.status()["state"]] != states[-1:]:
                states.append(state)
            time.sleep(0.05)
        report = {"status": verl.returncode, "states": states, "cluster": admin.status()}
    Path(folder, "report.json").write_text(json.dumps(report))


def assert_trained_on_policy(run, largest_gap=1e-4):
    """Each step changes the model much, so the gap stays small only if each update reaches the cluster."""
    print("gaps:", run.each_step(GAP))
    assert run.each_step("training/global_step") == list(range(1, NUM_STEPS + 1))
    assert min(run.each_step("actor/grad_norm")) > 0.01
    assert max(run.each_step(GAP)) <= largest_gap
    # That gap is between probabilities, which can be equal where the logprobs are not. This one is between logprobs.
    assert max(map(abs, run.each_step("rollout_corr/kl"))) <= largest_gap


def test_every_rollout_option_of_verl_is_either_listed_or_refused(python):
    command = [*ISOLATED, python, "-P", SUPPORT / "options.py"]
    subprocess.run(command, env=os.environ | ENVIRONMENT, check=True)


def test_the_classes_in_verls_registries_take_the_calls_that_training_leaves_out(python, tmp_path, model):
    train(python, tmp_path, model, script="calls.py")


def test_two_processes_train_all_weights_while_the_cluster_sleeps(python, tmp_path, model):
    run = train(python, tmp_path, model, {"trainer.n_gpus_per_node": 2, "trainer.test_freq": NUM_STEPS})
    assert_trained_on_policy(run)
    assert run.states == ["serving", *["asleep", "serving"] * (1 + NUM_STEPS)]
    assert run.cluster["weights_version"] == f"step-{NUM_STEPS}"
    assert all(len({each["output"] for each in step}) == 8 for step in run.rollouts)
    assert any(name.startswith("val-") for name in run.metrics[-1])


@pytest.mark.parametrize(("load_format", "version"), [("dummy", "step-0"), ("safetensors", "0")])
def test_an_adapter_is_trained(python, tmp_path, model, load_format, version):
    options = LORA | {f"{ROLLOUT}.load_format": load_format, f"{ROLLOUT}.free_cache_engine": load_format == "dummy"}
    run = train(python, tmp_path, model, options, [*FLOAT32, "--enable-lora"])
    assert_trained_on_policy(run)
    assert run.cluster["weights_version"] == version
    assert ("asleep" in run.states) == (load_format == "dummy")


def test_the_tool_loop_takes_several_turns(python, tmp_path):
    options = {
        "data.max_prompt_length": 400,
        "data.max_response_length": 200,
        f"{ROLLOUT}.agent.default_agent_loop": "tool_agent",
        f"{ROLLOUT}.multi_turn.enable": True,
        f"{ROLLOUT}.multi_turn.tool_config_path": SUPPORT / "tools.yaml",
    }
    run = train(python, tmp_path, save_agent_model(tmp_path / "model"), options)
    # A rollout has the prompt, two calls with their results, and the answer.
    assert run.each_step("num_turns/min") == run.each_step("num_turns/max") == [6] * NUM_STEPS
    for rollout in run.rollouts[-1]:
        assert re.search("Zürich: rain.*Zürich: last rain.*It rains.$", rollout["output"], re.DOTALL)


def test_the_asynchronous_trainer_aborts_rollouts_and_continues_them_under_new_weights(python, tmp_path, model):
    options = {
        "trainer.v1.trainer_mode": "colocate_async",
        "data.max_response_length": 1500,
        f"{ROLLOUT}.ignore_eos": True,
    }
    run = train(python, tmp_path, model, options, [*FLOAT32, "--max-batch-size", "1"])
    print(run.each_step("training/off_policy/trajectory_spans/max"))
    assert max(run.each_step("training/off_policy/trajectory_spans/max")) > 1
    assert run.each_step("response_length/min") == run.each_step("response_length/max") == [1500] * NUM_STEPS


@pytest.mark.parametrize("options", EXACT_CASES.values(), ids=EXACT_CASES)
def test_the_gap_is_zero_with_batons_arithmetic_in_the_actor(python, tmp_path, model, options):
    flags = "--enable-lora", "--compute-dtype", options[f"{ROLLOUT}.dtype"]
    assert_trained_on_policy(train(python, tmp_path, model, EXACT | options, flags), largest_gap=0)


def test_the_gap_is_zero_with_experts_and_beside_a_reference_model(python, tmp_path):
    """This family's routers have a buffer, which mixed precision does not round."""
    settings = FAMILIES["glm-4.5"] | {"moe_intermediate_size": 24}  # transformers' experts need a multiple of 8
    folder = save_chat_model(tmp_path / "model", "qwen", vocab_size=420, dtype=torch.float32, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|observation|>", "<|user|>"])  # verl looks these up for the family
    tokenizer.save_pretrained(folder)
    options = {
        f"{ACTOR}.use_kl_loss": True,
        "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": 2,
        f"{ROLLOUT}.enable_rollout_routing_replay": True,
    }
    flags = "--compute-dtype", "bfloat16", "--enable-return-routed-experts"
    run = train(python, tmp_path, folder, EXACT | BFLOAT16 | options, flags)
    assert_trained_on_policy(run, largest_gap=0)
    assert run.each_step("actor/kl_loss")[-1] > 0


def test_the_exact_actor_refuses_a_filter_that_it_does_not_apply(python, tmp_path, model):
    run = train(python, tmp_path, model, EXACT | {f"{ROLLOUT}.top_p": 0.9}, succeeds=False)
    assert "cannot equal the sampler's with rollout.top_p" in run.printed


@pytest.mark.parametrize("is_exact", [False, True], ids=["plain", "exact"])
def test_a_real_model_is_trained(python, tmp_path, is_exact):
    options = BFLOAT16 | {f"{ACTOR}.optim.lr": 1e-5, "data.max_response_length": 32} | (EXACT if is_exact else {})
    folder = Path(describe(REAL_MODEL).weight_files[0]).parent  # it is downloaded here, where there is a network
    run = train(python, tmp_path, folder, options, ["--compute-dtype", "bfloat16"])
    assert_trained_on_policy(run, largest_gap=0 if is_exact else 0.2)
    assert is_exact or min(run.each_step(GAP)) > 0


if __name__ == "__main__":
    run_job(**json.loads(sys.argv[1]))
