"""TRL's rollouts, for a stand-in with the attributes of `GRPOTrainer`. An acceptance test runs the real one."""

import json
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from baton import InvalidRequestError
from baton.models.hub import load_tokenizer
from baton.trainers.trl import Rollouts
from tests.support.clusters import in_process
from tests.support.models import END_ID

CHAT = [{"role": "user", "content": "Hello"}]
MAX_TOKENS = 12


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


@pytest.fixture
def trainer(tiny_folder):
    sampling = {"temperature": 0.7, "top_p": 1.0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}
    unset = dict.fromkeys(("generation_kwargs", "vllm_structured_outputs_regex"))
    return SimpleNamespace(
        args=SimpleNamespace(seed=0, max_completion_length=MAX_TOKENS, **sampling, **unset),
        state=SimpleNamespace(global_step=0),
        # Only the main process pushes weights.
        accelerator=SimpleNamespace(
            is_main_process=False,
            process_index=1,
            unwrap_model=lambda model: model,
            get_state_dict=lambda _: {},
            wait_for_everyone=lambda: None,
        ),
        model=None,
        model_wrapped=None,
        processing_class=load_tokenizer(tiny_folder),
        chat_template="{{ messages[0].content }}:",
        chat_template_kwargs={},
        tools=[],
        eos_token_ids=[END_ID],
    )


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
    trainer.tools = [len]
    trainer.args.generation_kwargs = {"num_beams": 2}
    trainer.args.vllm_structured_outputs_regex = "yes|no"
    trainer.processing_class = SimpleNamespace(tokenizer=trainer.processing_class)
    with pytest.raises(InvalidRequestError, match=r"tools.*generation_kwargs.*outputs_regex.*a processor.*images"):
        rollouts([[{"role": "user", "content": [{"type": "image"}]}]], trainer)


def test_a_trl_that_does_not_say_where_rollouts_end_is_refused(rollouts, trainer):
    del trainer.eos_token_ids
    with pytest.raises(InvalidRequestError, match="has no eos_token_ids"):
        rollouts([CHAT], trainer)
