"""TRL's real `GRPOTrainer` on a cluster under Ray. `test_trl_releases.py` installs TRL, and runs this file with it."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

import peft
import pytest
import torch

pytest.importorskip("trl")

from baton import Admin, BatonError, InvalidRequestError, SamplingParams
from baton.trainers import exact
from baton.trainers.trl import ADAPTER_NAME, GAP_METRIC
from tests.support.clusters import ROOT, served
from tests.support.grpo import double, grpo, logged, save_chat_model, save_tool_model, variety
from tests.support.models import END_ID, FAMILIES

pytestmark = pytest.mark.slow
both_ways = pytest.mark.parametrize("is_patched", [False, True], ids=["plain", "patched"])

TRLS_GAP = "sampling/sampling_logp_difference/max"  # TRL's loss computes this itself, if its correction is on
RATIO = "sampling/importance_sampling_ratio/mean"
ROUNDING = 0.5  # bfloat16 stays below this gap. Stale weights, or a tool's result that was not masked, do not
HOT = {"temperature": 1.7}  # the model was taught a few chats, and would otherwise repeat them
WITH_TOOLS = {"max_completion_length": 160, "learning_rate": 1e-4}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tool_model(tmp_path_factory.mktemp("caller"))


@pytest.fixture(scope="module")
def running(folder):
    with served(folder, "--kv-blocks", 512, "--enable-lora") as cluster:
        yield cluster


@pytest.fixture
def cluster(running, folder):
    with Admin(running.grpc_address) as admin:
        admin.update_weights(folder, "initial")
    yield running
    running.assert_idle()


@pytest.fixture
def make(cluster, folder, tmp_path):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(grpo(folder, cluster.grpc_address, tmp_path, **options))


def trained(make, **options):
    trainer = make(**options)
    trainer.train()
    return trainer


def lora(**options):
    return {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear", **options)}


def are_equal(weights, others):
    return all(torch.equal(tensor, others[name]) for name, tensor in weights.items())


def assert_gaps(gaps, count, is_patched):
    assert len(gaps) == count
    assert all(gap == 0 if is_patched else 0 < gap < ROUNDING for gap in gaps), gaps


def reply_of(cluster, model=None):
    params = SamplingParams(max_tokens=8, ignore_eos=True, seed=0, logprobs=0)
    return cluster.client.generate([5, 6, 7], params, model=model).outputs[0].logprobs


def assert_serves(cluster, weights, version):
    assert cluster.client.model_info().weights_version == version
    before = reply_of(cluster)
    with Admin(cluster.grpc_address) as admin:
        admin.update_weights(weights)
    assert reply_of(cluster) == before


@both_ways
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"temperature": 1.0, "bf16": False, "gradient_checkpointing": False},
        {"num_iterations": 2, "pad_to_multiple_of": 32},
        {"gradient_accumulation_steps": 2, "beta": 0.1, "entropy_coef": 0.01},
        {"gradient_accumulation_steps": 2, "steps_per_generation": 3},
    ],
    ids=lambda config: "-".join(config) or "defaults",
)
def test_each_step_logs_the_gap_and_the_cluster_ends_with_the_last_weights(make, cluster, config, is_patched):
    trainer = trained(make, is_patched=is_patched, **HOT | config)
    assert_gaps(logged(trainer), 3, is_patched)
    assert_gaps(logged(trainer, TRLS_GAP), 3, is_patched)
    assert all(logged(trainer, "grad_norm")[1:])
    assert_serves(cluster, trainer.model.state_dict(), "step-3")


@both_ways
def test_the_cluster_ends_with_the_last_adapter(make, cluster, is_patched):
    trainer = trained(make, is_patched=is_patched, trainer=lora(), beta=0.1, learning_rate=1e-2, **HOT)
    assert_gaps(logged(trainer), 3, is_patched)
    first, *later = logged(trainer, "kl")  # the reference is the model with its adapter turned off
    assert (first, all(later)) == (0, True)
    before = reply_of(cluster, ADAPTER_NAME)
    with Admin(cluster.grpc_address) as admin:
        tensors = peft.get_peft_model_state_dict(trainer.model)
        admin.load_lora_adapter("last", tensors, trainer.model.peft_config["default"], replace=True)
    assert reply_of(cluster) != before == reply_of(cluster, "last")


def test_a_model_can_be_patched_after_the_trainer_has_wrapped_it(make):
    trainer = make(is_patched=False, trainer=lora(), **HOT)
    exact.patch(trainer.model)
    trainer.train()
    assert logged(trainer) == [0] * 3


def test_a_reference_model_can_be_patched_too(make):
    trainer = make(is_patched=True, beta=0.1, max_steps=2, **HOT)
    exact.patch(trainer.ref_model)
    trainer.train()
    first, second = logged(trainer, "kl")
    assert first == 0 < second


def test_a_patched_step_has_the_loss_entropy_and_gradient_of_trls_own(make):
    config = {"max_steps": 1, "bf16": False, "entropy_coef": 0.5, "vllm_importance_sampling_correction": False, **HOT}
    plain, patched = (trained(make, is_patched=each, **config) for each in (False, True))
    for name in ("reward", "loss", "entropy", "grad_norm"):
        assert logged(patched, name) == pytest.approx(logged(plain, name), rel=0.02)


def test_without_the_patch_the_correction_weighs_the_loss_unless_it_is_turned_off(make):
    on, off = (
        trained(make, is_patched=False, max_steps=1, vllm_importance_sampling_correction=each, **HOT)
        for each in (True, False)
    )
    assert (logged(on), logged(on, "reward")) == (logged(off), logged(off, "reward"))
    assert logged(on) == logged(on, TRLS_GAP)
    assert logged(on, RATIO) not in ([], [1])
    assert logged(on, "grad_norm") != logged(off, "grad_norm")


def test_under_a_filter_the_correction_is_off_and_the_gap_shows_the_filter(make):
    with pytest.warns(UserWarning, match="correction is off.*top_k"):
        trainer = trained(make, is_patched=False, top_k=2, temperature=3.0)
    assert (min(logged(trainer)) > ROUNDING, logged(trainer, RATIO)) == (True, [])


def test_a_patched_model_is_refused_with_dropout_until_trl_turns_it_off(make):
    options = {"is_patched": True, **HOT}
    with pytest.raises(InvalidRequestError, match="dropout"):
        trained(make, trainer=lora(lora_dropout=0.1), **options)
    assert logged(trained(make, trainer=lora(lora_dropout=0.1), disable_dropout=True, **options)) == [0] * 3


def test_a_patch_with_other_arithmetic_is_refused_before_the_cluster_changes(make, cluster):
    trainer = make(is_patched=False)
    exact.patch(trainer.model, kv_dtype="float32")
    with pytest.raises(BatonError, match="kv_dtype"):
        trainer.train()
    assert cluster.client.model_info().weights_version == "initial"


def test_a_patch_that_comes_after_an_evaluation_is_checked_too(make):
    trainer = make(is_patched=False)
    trainer.evaluate()
    exact.patch(trainer.model, kv_dtype="float32")
    with pytest.raises(BatonError, match="kv_dtype"):
        trainer.train()


@both_ways
def test_evaluating_changes_no_rollout_and_resuming_no_weight(make, tmp_path, is_patched):
    make = partial(make, is_patched=is_patched, max_steps=4, **HOT)
    rewards = logged(trained(make), "reward")
    evaluated = trained(make, eval_strategy="steps", eval_steps=2, save_strategy="steps", save_steps=2)
    assert_gaps(logged(evaluated, f"eval_{GAP_METRIC}"), 2, is_patched)
    resumed = make()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_gaps(logged(resumed), 4, is_patched)
    assert logged(evaluated, "reward") == rewards
    assert are_equal(evaluated.model.state_dict(), resumed.model.state_dict())


def test_the_cluster_ends_with_the_best_weights_if_the_trainer_does(make, cluster):
    each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    first_is_best = {"metric_for_best_model": "num_tokens", "greater_is_better": False}
    trainer = trained(make, is_patched=False, load_best_model_at_end=True, **each_step, **first_is_best, **HOT)
    assert_serves(cluster, trainer.model.state_dict(), "step-1")


class Doubling:
    """An environment, whose method TRL offers as a tool."""

    def reset(self, **_):
        return None

    def double(self, n: int) -> int:
        """Double a number.

        Args:
            n: The number.
        """
        return double(n)


@both_ways
@pytest.mark.parametrize("tools", [{"tools": [double]}, {"environment_factory": Doubling}], ids=["tool", "environment"])
def test_the_cluster_samples_the_turns_after_a_tool(make, tools, is_patched):
    chats = []

    def reward(completions, completion_ids, **_):
        chats.extend(zip(completions, completion_ids, strict=True))
        return variety(completion_ids)

    options = tools | {"reward_funcs": reward}
    trainer = make(is_patched=is_patched, trainer=options, per_device_train_batch_size=8, **WITH_TOOLS)
    trainer.model.generate = None  # TRL's own way to sample
    trainer.train()
    assert_gaps(logged(trainer), 3, is_patched)
    assert_gaps(logged(trainer, TRLS_GAP), 3, is_patched)
    finished = [[each["role"] for each in chat] for chat, ids in chats if ids[-1] == END_ID]
    assert {roles.count("tool") for roles in finished if roles[-1] == "assistant"} >= {0, 1, 2}
    assert any(message["content"] in ("2", "4") for chat, _ in chats for message in chat if message["role"] == "tool")


def test_truncated_rollouts_that_are_masked_leave_no_gap(make):
    trainer = trained(make, is_patched=True, mask_truncated_completions=True, max_completion_length=6)
    assert max(logged(trainer, "completions/clipped_ratio")) == 1  # a step with no token at all
    assert logged(trainer) == [0] * 3
    assert all(each.isfinite().all() for each in trainer.model.parameters())


@both_ways
def test_two_processes_draw_their_own_rollouts_and_end_with_the_clusters_weights(cluster, folder, tmp_path, is_patched):
    command = [sys.executable, "-m", "tests.support.grpo", folder, cluster.grpc_address, tmp_path, str(is_patched)]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        processes = []
        for rank in "01":
            environment = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            processes.append(stack.enter_context(subprocess.Popen(command, env=environment, cwd=ROOT)))
            stack.callback(processes[-1].kill)
        assert [each.wait(300) for each in processes] == [0, 0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    steps = [line for line in first["log"] if GAP_METRIC in line]
    assert (first["processes"], first["drawn"] != second["drawn"]) == (2, True)
    assert any(line["tools/call_frequency"] for line in steps)
    assert_gaps([line[GAP_METRIC] for line in steps], 4, is_patched)
    for report in (first, second):  # TRL's figure is the largest of all processes
        assert all(line.get(GAP_METRIC) == line.get(TRLS_GAP) for line in report["log"])
    weights, others = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    assert are_equal(weights, others)
    assert_serves(cluster, weights, "step-4")


def test_a_patched_mixture_has_no_gap_and_keeps_the_loss_that_balances_its_experts(tmp_path):
    folder = save_chat_model(tmp_path / "model", **FAMILIES["mixtral"])
    with served(folder, "--kv-blocks", 512) as cluster, ExitStack() as stack:

        def make(**options):
            return stack.enter_context(grpo(folder, cluster.grpc_address, tmp_path, bf16=False, **options))

        plain, patched = (trained(make, is_patched=each) for each in (False, True))
    assert logged(patched) == [0] * 3
    assert logged(patched, "aux_loss")[0] == pytest.approx(logged(plain, "aux_loss")[0], rel=0.02)


def test_an_adapter_gets_its_base_back_from_a_cluster_that_an_earlier_job_has_trained(make, cluster):
    trained(make, is_patched=True, **HOT)
    assert_gaps(logged(trained(make, is_patched=True, trainer=lora(), **HOT)), 3, is_patched=True)
    assert cluster.client.model_info().weights_version == "base"


def test_rollouts_from_weights_that_someone_else_sent_are_refused(make, cluster, folder):
    trainer = make(is_patched=True, **HOT)
    prompts = [trainer.train_dataset[0]["prompt"]]
    trainer.rollout_func(prompts, trainer)
    with Admin(cluster.grpc_address) as admin:
        admin.update_weights(folder, "foreign")
    with pytest.raises(BatonError, match="the weights 'foreign', but the trainer's are 'step-0'"):
        trainer.rollout_func(prompts, trainer)
