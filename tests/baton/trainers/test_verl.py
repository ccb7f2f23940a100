"""The parts of verl's backend that need no verl. `tests/integration/cluster/test_verl.py` runs the real one."""

import asyncio
import json
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest

from baton import BatonError, InvalidRequestError
from baton.models.hub import describe
from baton.trainers.verl.sampler import Policy, Sampler
from baton.trainers.verl.settings import Settings
from tests.support.clusters import in_process, run, wait_for
from tests.support.models import FAMILIES, save_tiny_model

PROMPT = [5, 6, 7]
REQUEST = {"temperature": 0.7, "top_p": 1, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}
LONG = 30_000  # tokens, which no reply reaches before a test stops it


@dataclass
class Config:
    """Some fields of verl's `RolloutConfig`, and one that a later verl might add."""

    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0
    ignore_eos: bool = True
    seed: int = 42
    dtype: str = "float32"
    logprobs_mode: str = "processed_logprobs"
    enable_rollout_routing_replay: bool = False
    prompt_length: int = 8
    response_length: int = 12
    max_model_len: int | None = None
    free_cache_engine: bool = True
    enable_sleep_mode: bool = True
    engine_kwargs: dict = field(default_factory=dict)
    checkpoint_engine: object = field(default_factory=lambda: SimpleNamespace(backend="naive"))
    val_kwargs: object = field(default_factory=lambda: SimpleNamespace(do_sample=False, temperature=0))
    mtp: dict | None = None
    qat: dict | None = None
    quantization: str | None = None
    max_num_seqs: int = 256
    from_a_later_verl: int = 0


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """It has experts, and its own sampling defaults are far from verl's."""
    folder = tmp_path_factory.mktemp("experts")
    save_tiny_model(folder, **FAMILIES["qwen3-moe"] | {"max_position_embeddings": 2**15})
    defaults = folder / "defaults.json"
    defaults.write_text(json.dumps({"top_k": 2, "top_p": 0.3, "min_p": 0.5, "repetition_penalty": 2}))
    options = {"compute_dtype": "float32", "enable_return_routed_experts": True, "kv_blocks": 4096}
    with in_process(
        describe(str(folder)), context=0, intake={"generation_config": str(defaults)}, **options
    ) as running:
        yield running


@pytest.fixture
def make_sampler(cluster):
    made = []

    def make(**options):
        config = Config(engine_kwargs={"baton": {"address": cluster.grpc_address}}, **options)
        made.append(Sampler(Settings.read(config)))
        return made[-1]

    yield make
    for sampler in made:
        run(sampler.close())
    cluster.assert_idle()


def draw(sampler, prompts):
    async def gather():
        return await asyncio.gather(*(sampler.generate(prompt, REQUEST) for prompt in prompts))

    return [tuple(turn.token_ids) for turn in run(gather())]


async def cut_off(sampler, cluster, request):
    """Start a long reply, and pause once the cluster has drawn some of it."""
    before = await asyncio.to_thread(cluster.total, "tokens_generated")
    task = asyncio.create_task(sampler.generate(PROMPT, request | {"max_tokens": LONG}))
    await asyncio.to_thread(wait_for, lambda: cluster.total("tokens_generated") > before + 300)
    await sampler.pause()
    return await task


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_a_turn_has_the_tokens_and_logprobs_of_verls_settings_and_not_of_the_clusters(cluster, make_sampler, mode):
    turn = run(
        make_sampler(logprobs_mode=f"{mode}_logprobs").generate(
            PROMPT, {"seed": 3, "logprobs": True, "temperature": 0.7}
        )
    )
    plain = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": True, "max_tokens": 12}
    reply = cluster.client.generate(PROMPT, seed=3, temperature=0.7, logprobs=0, logprobs_mode=mode, **plain)
    assert (turn.token_ids, turn.logprobs) == (reply.outputs[0].token_ids, reply.outputs[0].logprobs)
    assert not turn.is_aborted


def test_a_group_has_distinct_rollouts_that_depend_on_the_seed_and_the_step_but_not_on_the_order(make_sampler):
    group = draw(make_sampler(), [PROMPT] * 4)
    assert len(set(group)) == 4
    assert draw(make_sampler(), [[9], PROMPT] * 4)[1::2] == group
    assert not {*draw(make_sampler(seed=43), [PROMPT] * 4)} & {*group}
    later = make_sampler()
    later.set_policy(Policy(step=1))
    assert not {*draw(later, [PROMPT] * 4)} & {*group}


def test_a_pause_returns_the_tokens_so_far_and_holds_new_requests_until_the_next_policy(cluster, make_sampler):
    sampler = make_sampler()

    async def scenario():
        aborted = await cut_off(sampler, cluster, REQUEST | {"seed": 1})
        await asyncio.to_thread(cluster.assert_idle)
        held = asyncio.create_task(sampler.generate(PROMPT, REQUEST))
        await asyncio.sleep(0)
        sampler.set_policy(Policy(step=7))
        await sampler.resume()
        whole = await sampler.generate(PROMPT, REQUEST | {"seed": 1, "max_tokens": len(aborted.token_ids)})
        return aborted, whole, await held

    aborted, whole, held = run(scenario())
    assert aborted.is_aborted and 0 < len(aborted.token_ids) < LONG
    assert (aborted.token_ids, aborted.logprobs) == (whole.token_ids, whole.logprobs)
    assert (held.step, held.is_aborted, len(held.token_ids)) == (7, False, 12)


def test_a_pause_can_abort_new_requests_instead(make_sampler):
    sampler = make_sampler()
    run(sampler.pause(aborts_arrivals=True))
    turn = run(sampler.generate(PROMPT, REQUEST))
    assert (turn.is_aborted, turn.token_ids, turn.logprobs) == (True, [], [])


def test_routed_experts_cover_the_prompt_and_every_token_that_is_returned(cluster, make_sampler):
    sampler = make_sampler(enable_rollout_routing_replay=True)
    turn = run(sampler.generate(PROMPT, REQUEST))
    scored = cluster.client.generate(PROMPT + turn.token_ids[:-1], max_tokens=1, return_routed_experts=True)
    np.testing.assert_array_equal(turn.routed_experts, scored.prompt_routed_experts)
    aborted = run(cut_off(sampler, cluster, REQUEST))
    assert (aborted.is_aborted, aborted.token_ids, aborted.routed_experts) == (True, [], None)


def test_a_reply_from_other_weights_than_the_trainers_is_an_error(make_sampler):
    sampler = make_sampler()
    sampler.set_policy(Policy(step=3, weights_version="step-3"))
    with pytest.raises(BatonError, match="weights '0', but the trainer's are 'step-3'"):
        run(sampler.generate(PROMPT, REQUEST))


def test_a_request_that_the_cluster_refuses_is_an_error_and_not_an_abort(make_sampler):
    with pytest.raises(InvalidRequestError, match="token"):
        run(make_sampler().generate([10**6], REQUEST))


@pytest.mark.parametrize(
    ("num_prompt_tokens", "requested", "max_model_len", "expected"),
    [
        (3, {}, None, 12),
        (15, {}, None, 5),
        (25, {}, None, 1),
        (3, {"max_tokens": 50}, None, 50),
        (3, {"max_new_tokens": 50}, 10, 7),
    ],
)
def test_a_turn_gets_the_room_that_is_left(num_prompt_tokens, requested, max_model_len, expected):
    settings = Settings.read(Config(max_model_len=max_model_len))
    assert settings.params_for(requested, num_prompt_tokens).max_tokens == expected


def test_what_could_change_an_answer_is_refused_by_name():
    Settings.read(Config(max_num_seqs=1))
    with pytest.raises(InvalidRequestError, match=r"rollout.quantization=fp8; rollout.from_a_later_verl=1$"):
        Settings.read(Config(quantization="fp8", from_a_later_verl=1))
    with pytest.raises(InvalidRequestError, match="n, prompt_logprobs in sampling_params"):
        Settings.read(Config()).params_for({"n": 2, "prompt_logprobs": 0}, 3)
    with pytest.raises(InvalidRequestError, match=r"rollout.max_model_len is 10"):
        Settings.read(Config(max_model_len=10)).params_for({}, 10)


def test_a_cluster_with_another_dtype_or_too_short_a_context_is_refused(cluster):
    short = replace(cluster.client.model_info(), max_model_len=19)
    Settings.read(Config(max_model_len=19)).check_cluster(short)
    with pytest.raises(InvalidRequestError, match=r"20 tokens .* --max-model-len is 19"):
        Settings.read(Config()).check_cluster(short)
    with pytest.raises(InvalidRequestError, match=r"rollout.dtype is bfloat16, but .* is float32"):
        Settings.read(Config(dtype="bfloat16")).check_cluster(cluster.client.model_info())
