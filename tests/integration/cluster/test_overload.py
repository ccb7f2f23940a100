"""More requests than there is room for: who waits, who is refused, and what a slow client costs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from baton import SamplingParams
from baton.concurrency import until
from baton.errors import DeadlineError, OverloadedError
from baton.gen_worker.service import GenerationService
from baton.outputs import collect
from baton.router import reply
from baton.router import scheduling as admission
from tests.support.clusters import in_process, run, wait_for
from tests.support.faults import held_steps
from tests.support.workloads import bits, generate_together, random_requests

GUARANTEED = {"capacity_scheduler_policy": "guaranteed_no_evict"}
SHORT = SamplingParams(max_tokens=4, ignore_eos=True, seed=0)


@pytest.fixture
def narrow(tiny):
    """One request runs, and two wait."""
    with in_process(tiny, context=0, max_batch_size=1, router={"max_queued_requests": 2}) as cluster:
        yield cluster


def test_no_admitted_request_is_preempted_or_waits_for_blocks(tiny, baseline):
    long = [([9, seed + 3] * 20, replace(SHORT, max_tokens=150, n=1 + seed % 2)) for seed in range(8)]
    requests = long + random_requests(seed=2, count=40)
    expected = [bits(baseline.client.generate(*request)) for request in requests]
    preemptions = []
    for router in ({}, GUARANTEED):
        with in_process(tiny, kv_blocks=40, router=router) as cluster:
            assert [bits(each) for each in generate_together(cluster.client, requests)] == expected
            preemptions.append(cluster.total("preemptions"))
    assert preemptions[0] > preemptions[1] == 0


def test_requests_without_max_tokens_share_a_pool_that_could_not_hold_all_their_room(tiny, monkeypatch):
    monkeypatch.setattr(admission, "HEADROOM_TOKENS", 16)
    with in_process(tiny, context=0, kv_blocks=32, router=GUARANTEED) as cluster, ThreadPoolExecutor(12) as pool:
        with held_steps(monkeypatch):
            replies = [pool.submit(cluster.client.generate, [5] * 16, stop_token_ids=[*range(60)]) for _ in range(12)]
            wait_for(lambda: cluster.info()["queued"] == 12 - 32 // 3)  # a block each of prompt, headroom and spare
        assert all(each.result().usage.completion_tokens for each in replies)


def test_a_full_queue_refuses_with_a_hint_and_a_higher_priority_goes_first(narrow, monkeypatch):
    def send(priority, queued):
        future = pool.submit(narrow.client.generate, [5], SHORT, priority=priority)
        future.add_done_callback(lambda _: ended.append(priority))
        wait_for(lambda: narrow.info()["queued"] == queued and narrow.total("running"))
        return future

    ended = []
    with ThreadPoolExecutor(4) as pool, held_steps(monkeypatch):
        send(0, queued=0), send(1, queued=1)
        last = send(2, queued=2)
        for stream in (False, True):
            refusal = narrow.http.post("/v1/completions", json={"prompt": "a", "priority": 2, "stream": stream})
            assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        send(-1, queued=2)
        assert isinstance(last.exception(), OverloadedError)
        assert last.exception().retry_after_s == 1
        order = []
        decode = GenerationService._decode
        monkeypatch.setattr(
            GenerationService,
            "_decode",
            lambda *given: order.append(given[3].params.priority) or decode(*given),
        )
    assert (order, sorted(ended)) == ([-1, 1], [-1, 0, 1, 2])


def test_a_deadline_ends_a_request_in_the_queue_and_on_a_worker(narrow, monkeypatch):
    with ThreadPoolExecutor(1) as pool, held_steps(monkeypatch):
        running = pool.submit(narrow.client.generate, [5], SHORT, timeout=500)
        wait_for(lambda: narrow.total("running"))
        with pytest.raises(DeadlineError, match="did not finish"):
            narrow.client.generate([5], SHORT, timeout=0.05)
        assert narrow.http.post("/v1/completions", json={"prompt": "a", "timeout": 0.05}).status_code == 408
        assert narrow.info()["queued"] == 0
    assert running.result().usage.completion_tokens == 4
    with held_steps(monkeypatch), pytest.raises(DeadlineError):
        narrow.client.generate([5], SHORT, timeout=0.2)
    narrow.assert_idle()


@pytest.mark.parametrize("updated", [False, True])
def test_a_client_that_falls_behind_holds_no_worker_and_no_update_and_loses_nothing(
    tiny, baseline, monkeypatch, updated
):
    monkeypatch.setattr(reply, "MAX_BACKLOG_BYTES", 20_000)
    params = replace(SHORT, max_tokens=500, n=8, return_generation_logits=True)

    async def read_late(router):
        (request,) = await router.intake.build([[5, 6]], params, streaming=True)
        async with router.generate([request]) as pieces:
            await asyncio.to_thread(wait_for, lambda: not pieces.caught_up.is_set())
            await asyncio.to_thread(cluster.assert_idle)
            assert cluster.backends[1].stats()["tokens_generated"] < 8 * 499
            if updated:
                router.follow(replace(router.view, state="paused"))
                await until(lambda: not router.report().num_requests)
                router.follow(replace(router.view, state="serving", weights_version="next", weights_id="next"))
            return collect("", [piece async for batch in pieces for _, piece in batch])

    with in_process(tiny) as cluster:
        output = run(read_late(cluster.router))
        expected = baseline.client.generate([5, 6], params)
    if not updated:
        assert bits(output) == bits(expected)
        return
    assert output.usage.weights_version == "0"
    for ours, whole in zip(output.outputs, expected.outputs, strict=True):
        assert (ours.finish_reason, ours.token_ids) == ("abort", whole.token_ids[: len(ours.token_ids)])


@pytest.mark.parametrize(
    "fields", [{"n": 2, "logprobs": 1}, {"n": 2, "use_beam_search": True}, {"best_of": 3}], ids=str
)
def test_an_abort_before_any_token_finishes_every_choice_on_both_doors(narrow, monkeypatch, fields):
    with ThreadPoolExecutor(2) as pool, held_steps(monkeypatch):
        by_grpc = pool.submit(narrow.client.generate, [5], SHORT, **fields)
        by_http = pool.submit(narrow.complete, [5], **fields)
        wait_for(lambda: narrow.info()["queued"] == 1)

        async def sleep():
            narrow.router.follow(replace(narrow.router.view, state="asleep", mode="abort"))
            await until(lambda: not narrow.router.report().num_requests)

        run(sleep())
    count = fields.get("n", 1)
    assert [(each.finish_reason, each.token_ids) for each in by_grpc.result().outputs] == [("abort", [])] * count
    assert [(each["finish_reason"], each["text"]) for each in by_http.result()["choices"]] == [("abort", "")] * count


def test_a_request_that_outlasts_the_drain_gets_an_error(tiny, monkeypatch):
    async def drain(router):
        router.follow(replace(router.view, state="draining"))
        await until(lambda: not router.report().num_requests)

    with (
        in_process(tiny, router={"drain_timeout": 0}) as cluster,
        ThreadPoolExecutor(1) as pool,
        held_steps(monkeypatch),
    ):
        running = pool.submit(cluster.http.post, "/v1/completions", json={"prompt": "a"})
        wait_for(lambda: cluster.total("running"))
        run(drain(cluster.router))
        assert (running.result().status_code, "shutting down" in running.result().text) == (503, True)
