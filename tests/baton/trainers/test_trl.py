"""TRL's rollouts, for a stand-in with the attributes of `GRPOTrainer`. `test_grpo.py` runs the real one."""

import json
import math
from collections import defaultdict
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from baton import BatonError, InvalidRequestError
from baton.models.tokenizer.loading import load_tokenizer
from baton.trainers import exact
from baton.trainers.trl import GAP_METRIC, Rollouts
from tests.support.clusters import in_process
from tests.support.models import END_ID, MAX_POSITIONS, load_reference

CHAT = [{"role": "user", "content": "Hello"}]
MAX_TOKENS = 12
UNSET = (
    *("generation_kwargs", "vllm_structured_outputs_regex", "use_adaptive_entropy"),
    *("neftune_noise_alpha", "cast_lm_head_to_fp32", "use_liger_kernel"),
)


@pytest.fixture(scope="module")
def rollouts(tiny, tmp_path_factory):
    """The server's own defaults are far from the trainer's."""
    defaults = tmp_path_factory.mktemp("defaults") / "generation_config.json"
    defaults.write_text(json.dumps({"top_k": 2, "top_p": 0.3, "min_p": 0.5, "repetition_penalty": 2}))
    with (
        in_process(tiny, context=0, compute_dtype="float32", intake={"generation_config": str(defaults)}) as cluster,
        closing(Rollouts(cluster.grpc_address)) as rollouts,
    ):
        yield rollouts


class Trainer:
    """Its own logprobs are whatever a test puts into `logprobs`, and its loss is whether TRL's correction is on."""

    use_vllm = False
    logprobs = None

    def __init__(self, folder):
        sampling = {"temperature": 0.7, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}
        loss = {"vllm_importance_sampling_correction": True, "loss_type": "dapo", "entropy_coef": 0}
        self.args = SimpleNamespace(
            seed=0, max_completion_length=MAX_TOKENS, **sampling, **loss, **dict.fromkeys(UNSET)
        )
        self.state = SimpleNamespace(global_step=0)
        # Only the main process pushes weights.
        self.accelerator = SimpleNamespace(
            is_main_process=False,
            process_index=1,
            unwrap_model=lambda model: model,
            get_state_dict=lambda _: {},
            wait_for_everyone=lambda: None,
            gather=lambda tensor: tensor,
        )
        self.model = load_reference(folder).train()
        self.model_wrapped = self.model
        self.processing_class = load_tokenizer(folder)
        self.eos_token_ids = [END_ID]
        self._metrics = {"train": defaultdict(list), "eval": defaultdict(list)}

    def add_callback(self, callback):
        pass

    remove_callback = add_callback

    def _tokenize_prompts(self, prompts):
        texts = [each if isinstance(each, str) else f"{each[0]['content']}:" for each in prompts]
        return self.processing_class(texts)["input_ids"], None

    def _generate_single_turn(self, *_):
        raise AssertionError("the model's own `generate` must never sample")

    def _get_per_token_logps_and_entropies(self, *_, **__):
        return self.logprobs, None, None

    def _compute_loss(self, model, inputs):
        self._get_per_token_logps_and_entropies(model, None, None, 0)
        return self.use_vllm


@pytest.fixture
def trainer(tiny_folder):
    return Trainer(tiny_folder)


def compute_loss(trainer, own=(0.0,), **inputs):
    """The sampler's logprobs are all 0, so each of the trainer's `own` is that token's gap."""
    trainer.logprobs = torch.tensor([own])
    batch = {"completion_mask": [1] * len(own), "sampling_per_token_logps": [0.0] * len(own)} | inputs
    return trainer._compute_loss(trainer.model, {name: torch.tensor([row]) for name, row in batch.items()})


def test_a_rollout_ends_with_the_first_of_the_trainers_end_ids(rollouts, trainer):
    trainer.args.temperature = 0
    (unstopped,) = rollouts([CHAT], trainer)["completion_ids"]
    end_of_turn = unstopped[3]
    trainer.eos_token_ids = [END_ID, end_of_turn]
    assert len(unstopped) == MAX_TOKENS
    assert rollouts([CHAT], trainer)["completion_ids"] == [unstopped[: unstopped.index(end_of_turn) + 1]]


def test_an_end_id_that_only_the_server_knows_ends_no_rollout(rollouts, trainer, tiny):
    trainer.eos_token_ids = [0]
    trainer.args.temperature = 2
    trainer.args.max_completion_length = 48
    completions = rollouts(["Hello"] * 24, trainer)["completion_ids"]
    assert any(tiny.end_ids & {*ids[:-1]} for ids in completions)
    assert all(ids[-1] == 0 or len(ids) == 48 for ids in completions)


def test_rollouts_come_from_the_trainers_distribution_whatever_the_servers_defaults(rollouts, trainer, reference):
    result = rollouts([CHAT], trainer)
    (prompt,), (completion,), (logprobs,) = (result[key] for key in ("prompt_ids", "completion_ids", "logprobs"))
    logits = reference(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    expected = (logits / 0.7).log_softmax(-1)[range(len(completion)), completion]
    assert logprobs == pytest.approx(expected.tolist(), abs=0.02)


def test_all_that_the_rollouts_would_ignore_is_refused_at_once(rollouts, trainer):
    trainer.args.generation_kwargs = {"num_beams": 2}
    trainer.args.vllm_structured_outputs_regex = "yes|no"
    trainer.processing_class = SimpleNamespace(tokenizer=trainer.processing_class)
    with pytest.raises(InvalidRequestError, match=r"generation_kwargs.*outputs_regex.*a processor.*images"):
        rollouts([[{"role": "user", "content": [{"type": "image"}]}]], trainer)


def test_a_trl_that_does_not_say_where_rollouts_end_is_refused(rollouts, trainer):
    del trainer.eos_token_ids
    with pytest.raises(InvalidRequestError, match="has no eos_token_ids"):
        rollouts([CHAT], trainer)


def test_a_trl_that_lacks_a_method_which_baton_replaces_is_refused(rollouts, trainer, monkeypatch):
    monkeypatch.delattr(Trainer, "_compute_loss")
    with pytest.raises(InvalidRequestError, match="has no _compute_loss"):
        rollouts([CHAT], trainer)


def test_a_turn_after_a_tool_is_sampled_anew_unless_the_rollout_fills_the_context(rollouts, trainer):
    first = rollouts([CHAT], trainer)
    turns, logprobs, _ = trainer._generate_single_turn([[5] * MAX_POSITIONS, *first["prompt_ids"]], None, 1)
    assert (turns[0], logprobs[0]) == ([], [])
    assert turns[1] != first["completion_ids"][0]
    assert len(turns[1]) == len(logprobs[1]) > 0
    with pytest.raises(InvalidRequestError, match="tools that return images"):
        trainer._generate_single_turn([[5], [5]], [None, ["a picture"]], 1)


def test_the_logged_gap_is_the_largest_of_all_batches_over_the_tokens_that_were_sampled(rollouts, trainer):
    rollouts([CHAT], trainer)
    logged = trainer._metrics["train"][GAP_METRIC]
    compute_loss(trainer, [-0.25, -8, -9], tool_mask=[1, 0, 1], completion_mask=[1, 1, 0])
    compute_loss(trainer, [-0.125])
    assert logged == [0.25]
    compute_loss(trainer, [-7.0], old_per_token_logps=[-0.5])  # the weights have changed since the rollout
    assert logged == [0.5]
    with pytest.warns(UserWarning, match="may drop whole rollouts"):
        compute_loss(trainer, [math.nan])
    assert logged == [math.inf]


def test_trls_correction_is_on_only_inside_the_loss(rollouts, trainer):
    rollouts([CHAT], trainer)
    assert (compute_loss(trainer), trainer.use_vllm) == (True, False)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.9},
        {"top_k": 5},
        {"min_p": 0.1},
        {"repetition_penalty": 1.1},
        {"loss_type": "vespo", "vllm_importance_sampling_mode": "sequence_mask"},
    ],
    ids=lambda settings: [*settings][-1],
)
def test_a_correction_that_would_be_unsound_stays_off_with_a_warning(rollouts, trainer, settings):
    vars(trainer.args).update(settings)
    with pytest.warns(UserWarning, match=f"correction is off.*{[*settings][-1]}"):
        rollouts([CHAT], trainer)
    assert compute_loss(trainer) is False


@pytest.mark.slow
def test_a_patched_model_gives_the_loss_the_samplers_logprobs_in_trls_padding(rollouts, trainer):
    exact.patch(trainer.model, compute_dtype="float32")
    result = rollouts([CHAT, "the fox rests in the other forest", "a"], trainer)
    width = MAX_TOKENS + 4
    input_ids, attention_mask = torch.zeros(2, 3, 16 + width, dtype=torch.long)
    expected = torch.zeros(3, width)
    for row, (prompt, completion, logprobs) in enumerate(zip(*result.values(), strict=True)):
        length = len(completion) - row
        own = slice(16 - len(prompt), 16 + length)
        input_ids[row, own] = torch.tensor(prompt + completion[:length])
        attention_mask[row, own] = 1
        expected[row, :length] = torch.tensor(logprobs[:length])
    score = trainer._get_per_token_logps_and_entropies
    logprobs, entropies, _ = score(trainer.model, input_ids, attention_mask, width, batch_size=2, compute_entropy=True)
    assert torch.equal(logprobs, expected)
    assert torch.equal(entropies > 0, attention_mask[:, 16:] == 1)
    assert (logprobs.requires_grad, entropies.requires_grad) == (True, False)


def test_a_patched_model_is_refused_with_all_that_would_leave_a_gap(rollouts, trainer):
    exact.patch(trainer.model, compute_dtype="float32", kv_dtype="float32")
    with pytest.raises(BatonError, match="kv_dtype is float32 in the trainer"):
        rollouts([CHAT], trainer)
    trainer.model.noise = torch.nn.Dropout(0.1)
    vars(trainer.args).update(top_p=0.9, neftune_noise_alpha=5, cast_lm_head_to_fp32=True, use_liger_kernel=True)
    with pytest.raises(InvalidRequestError, match=r"top_p; dropout.*neftune.*cast_lm_head.*liger"):
        rollouts([CHAT], trainer)
