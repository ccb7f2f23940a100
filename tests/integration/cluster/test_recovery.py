"""A worker is lost at each boundary of a request, and the client cannot tell."""

import asyncio
import hashlib
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from baton import BatonError, InvalidRequestError, SamplingParams, UnavailableError
from baton.concurrency import until
from baton.engine.backend import NativeBackend
from baton.engine.core import watchdog
from baton.engine.core.scheduler import Scheduler
from baton.engine.cpu.runner import CpuRunner
from baton.outputs import ChoiceDelta
from baton.transport.tensors import TensorReader
from baton.v1.workers_pb2 import End
from baton.worker.channel import Stream
from baton.worker.fetch import KvPull
from tests.support.clusters import in_process, run, wait_for
from tests.support.faults import held_steps, num_recoveries, sever
from tests.support.workloads import bits, generate_together, random_prompt, random_requests

PROMPT = random_prompt(random.Random(0), 50)
LONG = SamplingParams(max_tokens=20, ignore_eos=True, logprobs=2, return_timeline=True)
KINDS = [
    replace(LONG, n=3, repetition_penalty=1.3, frequency_penalty=0.5, return_generation_logits=True, echo=True),
    replace(LONG, n=2, use_beam_search=True),
    replace(LONG, n=2, ignore_eos=False, guided_decoding={"regex": "[a-m]{60}"}, stop=["abcd"]),
]


@pytest.fixture(scope="module")
def spare_cluster(tiny):
    settings = {"kv_transport": "grpc", "enable_prefix_caching": False, "speculation": "suffix"}
    with in_process(tiny, context=2, generation=2, router={"restart_timeout": 60}, **settings) as cluster:
        yield cluster


@pytest.fixture
def spare(spare_cluster):
    yield spare_cluster
    spare_cluster.assert_idle()


def assert_unchanged(output, baseline, prompt, params):
    """A request without a seed is held to the seed that it was given."""
    assert bits(output) == bits(baseline.client.generate(prompt, params, seed=output.usage.seed))


def inject(monkeypatch, cluster, boundary):
    """The worker that first reaches the boundary loses its sockets there. Returns the list of times that it did."""
    hits = []
    decode = NativeBackend.decode
    send = Stream.send

    silenced = []

    async def strike(role):
        if not hits:
            hits.append(asyncio.ensure_future(sever(cluster, role)))
            await asyncio.Event().wait()

    def silence(stream, role):
        """The router hears no more of this stream, and then loses its worker."""
        if not hits:
            silenced.append(stream)
            stream.send_event = lambda **_: None
            hits.append(asyncio.ensure_future(sever(cluster, role)))

    def send_event_but_no_handoff(self, send_event=Stream.send_event, **kind):
        if "handoff" in kind and not hits:
            silence(self, "context")
        else:
            send_event(self, **kind)

    async def decode_first(*arguments):
        await strike("generation")
        await decode(*arguments)

    def send_each(self, pieces):
        if self in silenced:
            return None
        for piece in pieces:
            is_token = isinstance(piece, ChoiceDelta)
            if is_token and not hits and (piece.finish if boundary == "on the last token" else piece.position == 1):
                return silence(self, "generation")
            send(self, [piece])

    def add_frame(self, frame, add=TensorReader.add):
        if not hits and frame.header and b"row-major" not in frame.header:
            hits.append(asyncio.ensure_future(sever(cluster, boundary.split()[0])))
        return add(self, frame)

    async def fetch_slowly(self, first_block, targets, layout, fetch=KvPull.fetch):
        await fetch(self, first_block, targets[:1], layout)
        await asyncio.shield(hits[0])
        await fetch(self, first_block + 1, targets[1:], layout)

    if boundary == "before the handoff":
        monkeypatch.setattr(Stream, "send_event", send_event_but_no_handoff)
    elif boundary == "between verdict and fetch":
        monkeypatch.setattr(NativeBackend, "decode", decode_first)
    elif boundary.endswith("mid-transfer"):
        monkeypatch.setattr(TensorReader, "add", add_frame)
        monkeypatch.setattr(KvPull, "fetch", fetch_slowly)
    else:
        monkeypatch.setattr(Stream, "send", send_each)
    return hits


@pytest.mark.parametrize("params", KINDS, ids=["choices", "beams", "grammar"])
@pytest.mark.parametrize(
    "boundary",
    [
        "before the handoff",
        "between verdict and fetch",
        "context mid-transfer",
        "generation mid-transfer",
        "after the first token",
        "on the last token",
    ],
)
def test_a_worker_lost_at_a_boundary_changes_nothing(spare, baseline, monkeypatch, boundary, params):
    assert run(until(lambda: spare.router.report().is_clear, 60))
    with monkeypatch.context() as patch:
        hits = inject(patch, spare, boundary)
        failed_before = spare.total("failed_transfers")
        output = spare.client.generate(PROMPT, params)
    assert len(hits) == 1
    if boundary == "context mid-transfer":  # the generation worker makes up for it alone
        assert spare.total("failed_transfers") == failed_before + 1
    else:
        assert num_recoveries(output) >= 1
    assert_unchanged(output, baseline, PROMPT, params)


def cut(stream):
    stream.send_event(end=End(status="UNAVAILABLE", message="cut"))
    stream.send_event = lambda **_: None  # the callers drop its later pieces themselves


def test_a_cut_after_any_piece_of_any_request_changes_nothing(spare, baseline, monkeypatch):
    rng = random.Random(0)
    send = Stream.send
    requests = random_requests(seed=4, count=120)
    decode = NativeBackend.decode
    cuts = {}

    async def plan_a_cut(self, request, search, kv, stream):
        left = cuts.setdefault(request.id, [rng.randrange(20), rng.randrange(40)])
        cuts[stream] = left.pop(0) if left else -1
        await decode(self, request, search, kv, stream)

    def send_until_the_cut(self, pieces):
        for piece in pieces:
            if cuts.get(self) == 0:
                return cut(self)
            cuts[self] = cuts.get(self, 0) - 1
            send(self, [piece])

    with monkeypatch.context() as patch:
        patch.setattr(NativeBackend, "decode", plan_a_cut)
        patch.setattr(Stream, "send", send_until_the_cut)
        with spare.counting() as grew:
            outputs = generate_together(spare.client, [(p, replace(s, return_timeline=True)) for p, s in requests])
    assert sum(map(num_recoveries, outputs)) > 60
    assert grew["drafts_accepted"] > 0
    for output, (prompt, params) in zip(outputs, requests, strict=True):
        assert_unchanged(output, baseline, prompt, params)


def test_decoding_that_fails_for_good_after_three_tokens_is_an_error(spare, monkeypatch):
    send = Stream.send
    received = []

    def send_three(self, pieces):
        send(self, [piece for piece in pieces if piece.position < 3])
        if any(piece.position >= 3 for piece in pieces):
            cut(self)

    monkeypatch.setattr(Stream, "send", send_three)
    with pytest.raises(UnavailableError, match="given up after 3 attempts"):
        received.extend(news.outputs[0] for news in spare.client.stream([7, 8], LONG))
    assert (sum(len(each.token_ids) for each in received), {each.finish_reason for each in received}) == (3, {None})
    events = spare.http.post("/v1/completions", json={"prompt": [7, 9], "stream": True, "ignore_eos": True}).text
    assert ('"error"' in events, '"length"' in events, '"stop"' in events) == (True, False, False)


def test_a_request_that_kills_workers_is_found_out_and_refused_when_sent_again(tiny, baseline, monkeypatch):
    poison = [13] * 13
    add = Scheduler.add
    innocents = [([5, seed + 3], replace(LONG, max_tokens=400)) for seed in range(12)]
    monkeypatch.setattr(Scheduler, "add", lambda self, group: 1 / 0 if group.prompt_ids == poison else add(self, group))
    with in_process(tiny, context=0, generation=4) as cluster, ThreadPoolExecutor(1) as pool:
        replies = pool.submit(generate_together, cluster.client, innocents)
        wait_for(lambda: all(worker["tokens_generated"] for worker in cluster.workers()))
        with pytest.raises(UnavailableError, match="given up"):
            cluster.client.generate(poison, LONG)
        for _ in range(5):
            with pytest.raises(InvalidRequestError, match="failed 3 times in a row on this request"):
                cluster.client.generate(poison, LONG)
        for output, (prompt, params) in zip(replies.result(), innocents, strict=True):
            assert_unchanged(output, baseline, prompt, params)
        assert sorted(worker["state"] for worker in cluster.workers()) == ["failed"] * 3 + ["ready"]
        cluster.assert_idle = lambda: None  # a crashed engine frees nothing


def test_a_step_that_one_request_breaks_does_not_fail_its_neighbours(tiny, baseline, monkeypatch):
    forward = CpuRunner.forward
    params = replace(LONG, max_tokens=500)

    def choke(self, chunks, drawn=()):
        return 1 / 0 if any(chunk.token_ids == [13] * 13 for chunk in chunks) else forward(self, chunks, drawn)

    monkeypatch.setattr(CpuRunner, "forward", choke)
    with in_process(tiny, context=0) as cluster, ThreadPoolExecutor(1) as pool:
        neighbours = pool.submit(generate_together, cluster.client, [([5, 6], replace(params, n=4))] * 3)
        wait_for(lambda: cluster.total("running") == 12)
        with pytest.raises(BatonError, match="a step failed"):
            cluster.client.generate([13] * 13, params)
        for output in neighbours.result():
            assert num_recoveries(output)
            assert_unchanged(output, baseline, [5, 6], replace(params, n=4))


@pytest.mark.parametrize("computing", [False, True], ids=["stuck", "long"])
def test_health_tells_a_stuck_step_from_a_long_one(tiny, monkeypatch, computing):
    release = threading.Event()
    forward = CpuRunner.forward
    looks = itertools.count()
    seconds = watchdog._processor_seconds

    def slow(self, chunks, drawn=()):
        while computing and not release.is_set():
            hashlib.sha256(bytes(2**20))  # like a kernel, it releases the GIL
        release.wait()
        return forward(self, chunks, drawn)

    def look(thread_id):
        if next(looks) > 2 * watchdog.IDLE_TICKS:
            release.set()
        return seconds(thread_id)

    monkeypatch.setattr(watchdog, "TICK_S", 0.03)
    monkeypatch.setattr(watchdog, "_processor_seconds", look)
    with in_process(tiny, context=0) as cluster:
        monkeypatch.setattr(CpuRunner, "forward", slow)
        reply = cluster.http.post("/v1/completions", json={"prompt": "the", "max_tokens": 2})
        found = reply.status_code, cluster.http.get("/health").status_code, cluster.workers()[0]["state"]
        release.set()
    assert found == ((200, 200, "ready") if computing else (503, 503, "failed"))


def test_every_log_line_names_its_request_and_holds_no_prompt(tiny, monkeypatch, caplog):
    caplog.set_level("INFO", "baton")
    settings = {"router": {"enable_log_requests": True, "restart_timeout": 60}, "kv_transport": "grpc"}
    with in_process(tiny, **settings) as cluster:
        inject(monkeypatch, cluster, "context mid-transfer")
        inject(monkeypatch, cluster, "after the first token")
        output = cluster.client.generate("a secret " * 8, LONG)
    lines = [each.getMessage() for each in caplog.records if each.name.startswith("baton")]
    assert len(lines) == 3, "a failed transfer, a recovery and the outcome"
    assert all(line.startswith(f"request {output.request_id}") and "secret" not in line for line in lines)


def test_a_request_that_a_draining_worker_could_not_finish_moves_and_uses_no_retry(tiny, baseline, monkeypatch):
    async def drain_and_remove(router):
        idle, busy = (each.member for each in sorted(router._workers.values(), key=lambda each: len(each.streams)))
        router.follow(replace(router.view, members=(replace(busy, draining=True), idle)))
        await until(lambda: not router.report().busy_workers)
        router.follow(replace(router.view, members=(idle,)))

    router = {"max_retries": 0, "drain_timeout": 0}
    with in_process(tiny, 0, 2, router) as cluster, ThreadPoolExecutor(1) as pool:
        with held_steps(monkeypatch):
            reply = pool.submit(cluster.client.generate, PROMPT, LONG)
            wait_for(lambda: cluster.total("running"))
            run(drain_and_remove(cluster.router))
        assert num_recoveries(reply.result()) == 1
    assert_unchanged(reply.result(), baseline, PROMPT, LONG)
