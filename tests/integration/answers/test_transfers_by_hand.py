"""Imports, leases and recovery in a whole cluster, over a model whose tokens can be computed by hand."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from baton import SamplingParams
from baton.client import generate_request
from baton.engine.core.scheduler import Scheduler
from baton.errors import TransferError
from baton.requests.builder import extend_hashes
from baton.worker.fetch import KvPull
from tests.support.by_hand import check_logprobs, full, greedy_reply, hand_backend, state, window
from tests.support.clusters import in_process, run, wait_for
from tests.support.faults import num_recoveries, sever

CACHES = {"full": (full(64),), "window": (full(64), window(32)), "state": (full(64), state(16))}
BLOCK_BYTES = 16 * 4
GREEDY = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, seed=0, return_timeline=True)
_rng = random.Random(0)


def new_prompt(length):
    return _rng.choices(range(300), k=length)


@contextmanager
def hand_cluster(model, caches, **settings):
    def load(role, model, config, draft):
        return hand_backend(model, replace(config, max_model_len=512), caches)

    settings = {"kv_transport": "grpc", "max_num_tokens": 48, "router": {"restart_timeout": 60}} | settings
    with in_process(model, load=load, **settings) as cluster:
        cluster.caches = caches
        yield cluster


@pytest.fixture(scope="module", params=CACHES)
def shared_cluster(request, tiny):
    with hand_cluster(tiny, CACHES[request.param]) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.assert_idle()


def check(cluster, prompt, reply=None):
    reply = reply or cluster.client.generate(prompt, GREEDY)
    assert reply.outputs[0].token_ids == greedy_reply(cluster.caches, prompt, 20)


@contextmanager
def stalled(backend, position):
    """The worker stops before any step that starts at this position or later. Yields an event that says it has."""
    reached, gate = threading.Event(), threading.Event()

    def wait(chunks):
        if chunks[0].start >= position:
            reached.set()
            gate.wait()

    backend._engine.runner.before_step = wait
    try:
        yield reached
    finally:
        gate.set()


@contextmanager
def six_blocks_sent_early(cluster):
    """Yields what waits until they have arrived. The rest of the prompt is computed only after the block."""
    before = cluster.total("kv_bytes_early")
    with stalled(cluster.backends[0], 96):
        yield lambda: wait_for(lambda: cluster.total("kv_bytes_early") - before == 6 * BLOCK_BYTES)


def live_bytes(caches, num_tokens):
    return sum(len(cache.live(num_tokens)) * cache.span * 4 for cache in caches)


def next_turn(cluster):
    """Return a prompt whose first 96 tokens only the generation worker has cached."""
    prompt = new_prompt(30)
    prompt += cluster.client.generate(prompt, GREEDY, max_tokens=70).outputs[0].token_ids + new_prompt(10)
    last_block = extend_hashes([], prompt[:96], 16, None)[-1]
    cluster.assert_idle()
    wait_for(lambda: any(last_block in each.cached for each in cluster.router._workers.values()))
    return prompt


@pytest.mark.parametrize("length", [1, 16, 33, 100])
def test_a_handoff_brings_the_live_blocks_and_no_others(cluster, length):
    with cluster.counting("generation") as grew:
        check(cluster, new_prompt(length))
    assert (grew["kv_bytes_received"], grew["prompt_tokens_computed"]) == (live_bytes(cluster.caches, length), 0)


@pytest.mark.parametrize("fields", [{"temperature": 3}, {"use_beam_search": True}], ids=["choices", "beams"])
def test_an_early_import_brings_each_block_once_and_then_forks(cluster, fields):
    prompt = new_prompt(150)
    with ThreadPoolExecutor() as pool, cluster.counting("generation") as grew:
        with six_blocks_sent_early(cluster) as wait_for_them:
            reply = pool.submit(cluster.client.generate, prompt, GREEDY, n=3, logprobs=0, **fields)
            wait_for_them()
        for output in reply.result().outputs:
            check_logprobs(cluster.caches, prompt, output)
    assert (grew["kv_bytes_received"], grew["prompt_tokens_computed"]) == (live_bytes(cluster.caches, 150), 0)


def test_a_client_that_leaves_during_an_early_import_frees_both_workers(cluster):
    with six_blocks_sent_early(cluster) as wait_for_them:
        call = cluster.client._stubs[0].GenerateStream(generate_request(new_prompt(150), GREEDY))
        wait_for_them()
        call.cancel()
        wait_for(lambda: not cluster.total("blocks_in_use", "generation"))


def test_a_preemption_revokes_an_early_lease_and_its_reader_frees_its_blocks_at_once(cluster, monkeypatch):
    prompt = new_prompt(200)
    context = cluster.backends[0]._engine
    may_go_on = threading.Event()

    def preempt():
        (group,) = context._scheduler.running
        context._scheduler._requeue(group)
        context._jobs.note_preempted(context._jobs.open[group.job_id])

    def admit(scheduler, schedule, admit=Scheduler._admit):
        return admit(scheduler, schedule) if may_go_on.is_set() or scheduler is not context._scheduler else []

    with ThreadPoolExecutor() as pool, cluster.counting("generation") as grew:
        with six_blocks_sent_early(cluster) as wait_for_them:
            reply = pool.submit(cluster.client.generate, prompt, GREEDY)
            wait_for_them()
            monkeypatch.setattr(Scheduler, "_admit", admit)
            preempted = context.between_steps(preempt)
        preempted.result()
        wait_for(lambda: not cluster.total("blocks_in_use"))
        context.between_steps(may_go_on.set)
        check(cluster, prompt, reply.result())
    assert (grew["broken_early_transfers"], grew["failed_transfers"], grew["prompt_tokens_computed"]) == (1, 0, 0)
    assert grew["kv_bytes_received"] == live_bytes(cluster.caches, 200)  # the blocks that had come stayed cached


@pytest.mark.parametrize("length", [40, 150], ids=["plain", "early"])
def test_an_import_that_is_cut_off_is_never_decoded_from_or_cached(cluster, monkeypatch, length):
    async def cut_off(kv, first_block, targets, layout):
        for target in targets:
            target[:] = 7
        raise TransferError("cut off")

    prompt = new_prompt(length)
    with monkeypatch.context() as patch, cluster.counting("generation") as grew:
        patch.setattr(KvPull, "fetch", cut_off)
        check(cluster, prompt)
    assert (grew["failed_transfers"], grew["prompt_tokens_computed"]) == (1, length)
    check(cluster, [*prompt, 5])


def test_the_context_worker_imports_the_last_reply_from_the_generation_worker(cluster):
    prompt = next_turn(cluster)
    with cluster.counting("context") as grew:
        check(cluster, prompt)
    assert (grew["prompt_tokens_computed"], grew["kv_bytes_received"] > 0) == (len(prompt) - 97, True)


def test_a_prefix_lease_is_revoked_for_a_request_that_lacks_room(tiny):
    with hand_cluster(tiny, (full(12),)) as cluster, ThreadPoolExecutor() as pool:
        turn = next_turn(cluster)
        other = new_prompt(100)  # with the 7 blocks of the lease, either worker is too small for both
        with stalled(cluster.backends[0], 0) as reached:
            first = pool.submit(cluster.client.generate, other, GREEDY)
            reached.wait()
            second = pool.submit(cluster.client.generate, turn, GREEDY)
            wait_for(lambda: cluster.total("blocks_in_use", "generation") == 7)
        # Now `other` holds the context worker's pool and waits for the lease's blocks, and the lease waits for `other`.
        check(cluster, other, first.result(60))
        check(cluster, turn, second.result(60))
        assert cluster.total("failed_transfers", "context") == 1


def test_a_reply_goes_on_after_its_worker_is_lost(cluster):
    prompt = new_prompt(40)
    with ThreadPoolExecutor() as pool:
        with stalled(cluster.backends[1], 50) as reached:
            reply = pool.submit(cluster.client.generate, prompt, GREEDY)
            reached.wait()
            run(sever(cluster, "generation"))
        check(cluster, prompt, reply.result())
    assert num_recoveries(reply.result()) == 1
