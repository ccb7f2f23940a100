"""The real engine over a model whose tokens can be computed by hand. Every test ends with empty pools."""

import asyncio
import random
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from baton import SamplingParams
from baton.config import EngineConfig
from baton.engine.core import pipelining
from baton.engine.core.jobs import Prefilled
from baton.errors import StepError
from baton.gen_worker.service import judge
from baton.outputs import collect
from baton.requests.builder import Request
from baton.worker.cores import BurstHold, BusyFlag
from tests.support.by_hand import check_logprobs, full, greedy_reply, hand_backend, state, window
from tests.support.clusters import run, wait_for

ROOMY = {"full": (full(64),), "window": (full(64), window(64)), "state": (full(64), state(32))}
TIGHT = {"full": (full(10),), "window": (window(7),), "state": (full(10), state(6))}
each_kind = pytest.mark.parametrize("kind", ROOMY)
each_overlap = pytest.mark.parametrize("overlap", [False, True], ids=["in-turn", "overlapped"])
STAGES = {"pipeline_parallel_size": 3}
each_loop = pytest.mark.parametrize(
    "loop", [{}, {"async_scheduling": True}, STAGES], ids=["in-turn", "overlapped", "in-stages"]
)
with_and_without_stages = pytest.mark.parametrize("loop", [{}, STAGES], ids=["in-turn", "in-stages"])


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(300), k=length)


class Worker:
    def __init__(self, backend):
        self.backend = backend
        self.runner = backend._engine.runner

    def __getitem__(self, figure):
        return self.backend.stats()[figure]

    def generate(self, *prompts, **settings):
        """The requests all reach the engine before its next step. One that fails gives its error."""
        params = SamplingParams(**{"seed": 0, "temperature": 0, "ignore_eos": True} | settings)

        async def one(prompt):
            request = Request("", prompt, params)
            search = judge(request, [], frozenset(), 512, self.backend.tokenizer).search
            pieces = []
            replies = SimpleNamespace(send=pieces.extend, prompt_computed=lambda _: None)
            await self.backend.decode(request, search, None, replies)
            return collect("", pieces)

        async def together():
            gate = threading.Event()
            self.backend._engine.between_steps(gate.wait)
            replies = asyncio.gather(*map(one, prompts), return_exceptions=True)
            await asyncio.sleep(0)
            gate.set()
            return await asyncio.wait_for(replies, 60)

        return run(together())

    def check_greedy(self, *prompts, length):
        replies = self.generate(*prompts, max_tokens=length)
        expected = [greedy_reply(self.runner.caches, prompt, length) for prompt in prompts]
        assert [reply.outputs[0].token_ids for reply in replies] == expected


@pytest.fixture
def worker_with(tiny):
    @contextmanager
    def started(caches, burst_hold=None, **settings):
        config = EngineConfig(**{"device": "cpu", "max_model_len": 512, "speculation": "none"} | settings)
        worker = Worker(hand_backend(tiny, config, caches, burst_hold))

        async def start():
            worker.backend.start(pytest.fail)

        run(start())
        try:
            yield worker
            wait_for(lambda: (worker["blocks_in_use"], worker["running"], worker["waiting"]) == (0, 0, 0))
        finally:
            worker.backend.stop()

    return started


def test_the_first_tokens_are_those_of_the_arithmetic(worker_with):
    with worker_with(ROOMY["full"]) as worker:
        (reply,) = worker.generate([5, 7, 2], max_tokens=3)
    assert reply.outputs[0].token_ids == [5 + 14 + 6, 25 + 4 * 25, (125 + 5 * 125) % 331]


def test_a_block_that_holds_something_else_changes_the_reply(worker_with):
    prompt = prompt_of(40)
    with worker_with(ROOMY["full"]) as worker:
        (first,) = worker.generate(prompt, max_tokens=1)
        worker.runner.pools[0][0, 3] += 1
        (second,) = worker.generate(prompt, max_tokens=1)
    assert second.outputs[0].token_ids[0] == first.outputs[0].token_ids[0] + 1


@each_kind
@pytest.mark.parametrize(("budget", "num_steps"), [(1, 70), (7, 10), (64, 2)])
def test_a_prompt_is_computed_in_chunks(worker_with, kind, budget, num_steps):
    with worker_with(ROOMY[kind], max_num_tokens=budget) as worker:
        worker.check_greedy(prompt_of(70), length=5)
        assert (worker["steps"], worker["prompt_tokens_computed"]) == (num_steps + 4, 70)


@each_kind
@each_loop
@pytest.mark.parametrize("caching", [False, True])
def test_preempted_requests_go_on_where_they_were(worker_with, kind, loop, caching):
    with worker_with(TIGHT[kind], enable_prefix_caching=caching, **loop) as worker:
        worker.check_greedy(*(prompt_of(5 + seed, seed) for seed in range(4)), length=60)
        assert worker["preemptions"] > 0
        assert (worker["steps_overlapped"] > 0) == bool(loop)


@pytest.mark.parametrize(("kind", "num_cached"), [("full", 80), ("window", 80), ("state", 64)])
def test_the_next_turn_goes_on_from_the_cached_reply(worker_with, kind, num_cached):
    prompt = prompt_of(50)
    with worker_with(ROOMY[kind]) as worker:
        worker.check_greedy(prompt, length=40)  # it computes 89 tokens
        worker.check_greedy(prompt + greedy_reply(ROOMY[kind], prompt, 40) + [1, 2, 3], length=5)
        assert worker["prompt_tokens_cached"] == num_cached


@each_kind
@each_loop
@pytest.mark.parametrize("pools", [ROOMY, TIGHT], ids=["roomy", "tight"])
def test_choices_that_fork_inside_a_block_each_keep_their_own_tokens(worker_with, kind, loop, pools):
    prompt = prompt_of(21)
    with worker_with(pools[kind], **loop) as worker:
        (reply,) = worker.generate(prompt, n=4, temperature=3, logprobs=0, max_tokens=40)
        assert (worker["preemptions"] > 0) == (pools is TIGHT)
    assert len({tuple(output.token_ids) for output in reply.outputs}) == 4
    for output in reply.outputs:
        check_logprobs(pools[kind], prompt, output)


@each_kind
@with_and_without_stages
def test_each_beam_has_the_kv_of_its_own_parents(worker_with, kind, loop):
    prompt = prompt_of(21)
    with worker_with(ROOMY[kind], **loop) as worker:
        (reply,) = worker.generate(prompt, n=3, use_beam_search=True, logprobs=0, max_tokens=30)
    assert reply.outputs[0].token_ids == greedy_reply(ROOMY[kind], prompt, 30)
    assert len({tuple(output.token_ids) for output in reply.outputs}) == 3
    for output in reply.outputs:
        check_logprobs(ROOMY[kind], prompt, output)


@pytest.mark.parametrize("cache", [window(3), state(1)], ids=lambda cache: cache.kind)
def test_a_long_sequence_runs_in_the_few_blocks_that_its_policy_names(worker_with, cache):
    assert cache.policy.peak_blocks(240) == cache.num_blocks
    with worker_with((cache,)) as worker:
        worker.check_greedy(prompt_of(170), length=70)


def test_a_step_that_was_launched_past_a_stop_leaves_nothing_behind(worker_with):
    prompt = prompt_of(14)
    expected = greedy_reply(ROOMY["full"], prompt, 6)
    with worker_with(ROOMY["full"], async_scheduling=True) as worker:
        (reply,) = worker.generate(prompt, max_tokens=50, stop_token_ids=expected[-1:])
        assert (reply.outputs[0].token_ids, worker["steps"], worker["tokens_generated"]) == (expected, 7, 5)
        worker.check_greedy(prompt + expected, length=20)


@each_kind
@pytest.mark.parametrize("pools", [ROOMY, TIGHT], ids=["roomy", "tight"])
@with_and_without_stages
def test_right_drafts_save_steps_and_wrong_ones_leave_no_trace(worker_with, kind, pools, loop):
    with worker_with(pools[kind], speculation="ngram", adaptive_drafts=False, **loop) as worker:
        worker.check_greedy(prompt_of(13), prompt_of(14, 1), length=60)
        assert worker["drafts_proposed"] > worker["drafts_accepted"] > 30
        assert (worker["draft_branches_taken"] > 0) == (kind != "state")


@with_and_without_stages
def test_a_preempted_prompt_is_scored_once_and_every_token_has_its_row(worker_with, loop):
    prompts = [prompt_of(30, seed) for seed in range(3)]
    caches = TIGHT["full"]
    with worker_with(caches, max_num_tokens=7, **loop) as worker:
        asked = {"return_context_logits": True, "return_generation_logits": True, "logits_chunk_size": 3}
        replies = worker.generate(*prompts, max_tokens=50, **asked)
        assert worker["preemptions"] > 0
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.context_logits.argmax(1).tolist() == [greedy_reply(caches, prompt[:n], 1)[0] for n in range(1, 31)]
        assert reply.outputs[0].generation_logits.argmax(1).tolist() == greedy_reply(caches, prompt, 50)


@each_overlap
def test_a_step_that_fails_frees_its_requests_and_the_next_are_served(worker_with, overlap):
    with worker_with(ROOMY["full"], async_scheduling=overlap) as worker:
        worker.runner.before_step = lambda chunks: 1 / (chunks[0].start - 25)
        (failed,) = worker.generate(prompt_of(20), max_tokens=20)
        assert isinstance(failed, StepError)
        worker.runner.before_step = lambda chunks: None
        worker.check_greedy(prompt_of(20), length=20)


def test_streams_form_one_equal_batch_for_each_stage(worker_with):
    sizes = []
    with worker_with(ROOMY["full"], **STAGES) as worker:
        worker.runner.before_step = lambda chunks: sizes.append(len(chunks))
        worker.check_greedy(*(prompt_of(5, seed) for seed in range(12)), length=11)
        assert sizes[10:25] == [4] * 15  # they may not all begin, or end, in one step


def test_a_change_waits_until_the_stages_are_empty(worker_with):
    found = []
    with worker_with(ROOMY["full"], max_num_tokens=8, **STAGES) as worker:
        runner = worker.runner

        def ask_for_a_change(chunks):
            if chunks[0].start == 8:
                found.append(len(runner.steps))
                worker.backend._engine.between_steps(lambda: found.append(len(runner.steps)))

        runner.before_step = ask_for_a_change
        worker.check_greedy(prompt_of(100), length=3)
    assert found == [3, 0]


def test_in_stages_a_prompts_pace_is_that_of_its_own_steps(worker_with, monkeypatch):
    """The clock moves on by a second for each row that is computed."""
    rows = []
    monkeypatch.setattr(pipelining, "time", SimpleNamespace(perf_counter=lambda: sum(rows)))
    with worker_with(ROOMY["full"], max_num_tokens=64, **STAGES) as worker:
        engine = worker.backend._engine
        engine.report_blocks_to(lambda *_: None)
        worker.runner.before_step = lambda chunks: rows.extend(len(each.token_ids) for each in chunks)
        worker.check_greedy(prompt_of(5), prompt_of(6, 1), prompt_of(400, 2), length=20)
        assert engine.prompt_s_per_token == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize(("max_tokens", "expected"), [(9, [6, 2, 2]), (1, [2, 2, 2, 2, 2])])
def test_a_bursts_handoffs_wait_while_more_prompts_are_left_than_done(worker_with, tmp_path, max_tokens, expected):
    """A step finishes two of the ten prompts. A reply of one token wakes no generation worker, so it does not wait."""
    ours, _ = (BurstHold(BusyFlag.take(tmp_path / "busy", index), is_generation_worker=index) for index in range(2))
    sent = []
    with worker_with(ROOMY["full"], ours, max_num_tokens=10) as worker:
        engine = worker.backend._engine
        take_events = engine._jobs.take_events

        def counting(held):
            taken = take_events(held)
            sent.append(sum(isinstance(event, Prefilled) for events in taken.values() for event in events))
            return taken

        async def first_token(prompt):
            request = Request("", prompt, SamplingParams(seed=0, temperature=0, max_tokens=max_tokens))
            async with worker.backend.prefill(request, lambda _: None) as handoff:
                return handoff.first_tokens[0].token_id

        async def together(prompts):
            gate = threading.Event()
            engine.between_steps(gate.wait)
            tokens = asyncio.gather(*map(first_token, prompts))
            await asyncio.sleep(0)
            gate.set()
            return await tokens

        engine._jobs.take_events = counting
        prompts = [prompt_of(5, seed) for seed in range(10)]
        assert run(together(prompts)) == [greedy_reply(worker.runner.caches, prompt, 1)[0] for prompt in prompts]
    assert [count for count in sent if count] == expected
