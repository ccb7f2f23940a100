"""NeMo-RL's real policy worker on a CPU. docs/training.md says which environment `BATON_TEST_NEMO_RL` must name."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.clusters import ROOT, served
from tests.support.models import FAMILIES, save_tiny_model

PATH = os.environ.get("BATON_TEST_NEMO_RL")
pytestmark = [pytest.mark.acceptance, pytest.mark.skipif(not PATH, reason="needs NeMo-RL in BATON_TEST_NEMO_RL")]


@pytest.fixture(scope="module")
def cluster(tiny_folder):
    with served(tiny_folder, "--kv-blocks", 256) as cluster:
        yield cluster


@pytest.fixture
def train(cluster, tiny_folder, tmp_path):
    def train(num_ranks, **case):
        """Return each rank's report."""
        arguments = tiny_folder, cluster.grpc_address, tmp_path, json.dumps(case)
        command = [sys.executable, "-m", "tests.support.nemo_rl_worker", *arguments]
        shared = {"PYTHONPATH": PATH, "WORLD_SIZE": str(num_ranks), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        with ExitStack() as stack:
            processes = []
            for rank in map(str, range(num_ranks)):
                environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
                processes.append(stack.enter_context(subprocess.Popen(command, env=environment, cwd=ROOT)))
                stack.callback(processes[-1].kill)
            for process in processes:
                if status := process.wait(300):
                    raise subprocess.CalledProcessError(status, command)
        return [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(num_ranks)]

    return train


@pytest.mark.parametrize(
    ("num_ranks", "case"),
    [(1, {}), (2, {}), (2, {"is_packed": True, "policy": {"dtensor_cfg": {"activation_checkpointing": True}}})],
    ids=["alone", "sharded", "packed"],
)
def test_a_patched_policy_scores_and_trains_with_the_samplers_logprobs(train, num_ranks, case):
    for report in train(num_ranks, is_patched=True, **case):
        first, second = report["steps"]
        assert report["is_sharded"] == (num_ranks > 1)
        assert [(step["scoring_gap"], step["loss_gap"]) for step in (first, second)] == [(0, 0)] * 2
        assert first["grad_norm"] > 0
        assert first["reference_gap"] == 0 < second["reference_gap"]  # so the first step has changed the weights


GENERATING = """
import sys, torch
from nemo_rl.distributed.batched_data_dict import BatchedDataDict
from baton.trainers.nemo_rl import BatonGeneration

config = dict.fromkeys(["top_p", "top_k", "stop_strings", "stop_token_ids"])
config |= {"baton_cfg": {"address": sys.argv[1]}, "max_new_tokens": 1, "_pad_token_id": 0}
generation = BatonGeneration(config)
prompts = {"input_ids": torch.tensor([[5, 6], [7, 8]]), "input_lengths": torch.tensor([2, 2])}
for images in ([[], []], [[], ["a picture"]]):
    batch = BatchedDataDict(**prompts, vllm_images=images)
    print(generation.generate(batch, greedy=True)["generation_lengths"].tolist())
"""


def test_a_batch_is_refused_only_if_one_of_its_prompts_has_an_image(cluster):
    command = [sys.executable, "-c", GENERATING, cluster.grpc_address]
    environment = os.environ | {"PYTHONPATH": PATH, "RAY_ENABLE_AUTO_CONNECT": "0", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.stdout == "[1, 1]\n", done.stderr
    assert "do not support images, audio or video, as in vllm_images" in done.stderr


def test_a_plain_policy_has_a_gap(train):
    (report,) = train(1, is_patched=False)
    print("gaps:", *(step["loss_gap"] for step in report["steps"]))
    assert all(step["scoring_gap"] > 0 and step["loss_gap"] > 0 for step in report["steps"])


@pytest.mark.parametrize(
    ("case", "refusal"),
    [
        ({"patch": {"kv_dtype": "float32"}}, "kv_dtype is float32 in the trainer"),
        ({"policy": {"generation": {"top_p": 0.9, "top_k": 5}}}, "the sampler's with top_p; top_k"),
        ({"policy": {"generation": {"baton_cfg": {"address": None}}}}, "set baton_cfg.address"),
    ],
    ids=["arithmetic", "filters", "no address"],
)
def test_what_would_leave_a_gap_is_refused_by_name(train, capfd, case, refusal):
    with pytest.raises(subprocess.CalledProcessError):
        train(1, is_patched=True, **case)
    assert refusal in capfd.readouterr().err.rsplit("baton.errors.", 1)[1]


def test_a_sharded_policy_is_refused_if_a_refit_would_round_its_routers_biases(train, capfd, tmp_path):
    folder = save_tiny_model(tmp_path / "model", **FAMILIES["glm-4.5"])
    with pytest.raises(subprocess.CalledProcessError):
        train(2, is_patched=True, policy={"model_name": folder})
    assert "e_score_correction_bias, and the policy does not" in capfd.readouterr().err
