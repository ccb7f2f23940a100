"""Seeded runs of faults under Ray: of the workers, of the controller and routers, and amid overlapping changes.

`make chaos` runs them all.
"""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice

import httpx
import psutil
import pytest

from baton import Client, SamplingParams
from baton.admin import Admin
from tests.support.changes import OverlappingChanges
from tests.support.clusters import served, wait_for
from tests.support.faults import num_recoveries, streamed
from tests.support.workloads import bits, random_prompt, random_requests

PER_ROUND = 50
NUM_SHORT_REQUESTS = 100_000
WORKER_TIMEOUT_S = 2
STOPS = [f"never {number}" for number in range(64)]
# Each is a signal, whom it hits, and whether a frozen worker is thawed or left for the controller to replace.
FAULTS = {
    "kill a generation worker": (signal.SIGKILL, "generation", 1, False),
    "freeze a context worker": (signal.SIGSTOP, "context", 1, True),
    "kill a context worker": (signal.SIGKILL, "context", 1, False),
    "freeze a generation worker for good": (signal.SIGSTOP, "generation", 1, False),
    "freeze a generation worker": (signal.SIGSTOP, "generation", 1, True),
    "kill both context workers": (signal.SIGKILL, "context", 2, False),
    "kill both generation workers": (signal.SIGKILL, "generation", 2, False),
    "stop a generation worker": (signal.SIGTERM, "generation", 1, False),
}
WIDE = [5, 6], SamplingParams(n=128, max_tokens=480, ignore_eos=True, seed=1, stop=STOPS, return_timeline=True)
WIDE_DEPTH = 128 * 350  # tokens


def mixed_requests(rng):
    """Half have no seed, and a few are long, so that a fault finds streams to break."""
    long = SamplingParams(max_tokens=400, ignore_eos=True, logprobs=1, n=2, presence_penalty=0.5)
    requests = [(random_prompt(rng, 60), long) for _ in range(5)] + random_requests(rng.random(), PER_ROUND - 5)
    return [(prompt, replace(params, seed=rng.choice([None, 1]), return_timeline=True)) for prompt, params in requests]


def play_round(cluster, rng, fault, wide):
    """Returns each request with its reply, or None if it was cancelled, and its longest pause."""
    number, role, count, thaw = FAULTS[fault]
    victims = [worker["pid"] for worker in rng.sample(cluster.workers(role), count)]
    requests = mixed_requests(rng)
    flowing = threading.Semaphore(0)
    patience = [rng.choice([1, 3]) if rng.random() < 0.1 else None for _ in requests]
    with ThreadPoolExecutor(PER_ROUND + 1) as pool:

        def send(indices):
            return [pool.submit(streamed, cluster.client, *requests[i], flowing.release, patience[i]) for i in indices]

        if wide:  # the fault finds it far into its reply, on a worker that it hits
            deep = threading.Event()
            wide_reply = pool.submit(streamed, cluster.client, *WIDE, deep.set, first=WIDE_DEPTH)
            deep.wait()
            busiest = sorted(cluster.workers(role), key=lambda worker: -worker["running"])
            victims = [worker["pid"] for worker in busiest[:count]]
        replies = send(range(15))
        for _ in range(rng.randrange(1, 8)):
            flowing.acquire()
        replies += send(range(15, PER_ROUND))
        for pid in victims:
            os.kill(pid, number)
        results = [reply.result() for reply in replies]
        if wide:
            requests.append(WIDE)
            results.append(wide_reply.result())
    if thaw:
        with suppress(ProcessLookupError):
            os.kill(victims[0], signal.SIGCONT)

    def mended():
        workers = cluster.workers()
        replaced = thaw or not any(worker["pid"] in victims for worker in workers)
        return replaced and {worker["state"] for worker in workers} == {"ready"}

    wait_for(mended, 180)
    return zip(requests, results, strict=True)


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("num_rounds", [4, pytest.param(20, marks=pytest.mark.acceptance, id="long")])
def test_faults_change_no_answer_and_leak_no_block(tiny_folder, baseline, num_rounds):
    answers = {}

    def expected(prompt, params, seed):
        if (key := repr((prompt, params, seed))) not in answers:
            answers[key] = bits(baseline.client.generate(prompt, params, seed=seed))
        return answers[key]

    rng = random.Random(0)
    counts = Counter()
    pauses = Counter()
    played = []
    shape = "--context", 2, "--generation", 2, "--kv-blocks", 8192, "--worker-timeout", WORKER_TIMEOUT_S
    with served(tiny_folder, *shape) as cluster:
        for index in range(num_rounds):
            fault = list(FAULTS)[index % len(FAULTS)]
            played += [(fault, *each) for each in play_round(cluster, rng, fault, wide=index >= 12)]
            cluster.assert_idle()
        counts["restarts"] = cluster.total("restarts")
    for fault, (prompt, params), (output, pause_s) in played:
        counts["requests"] += 1
        if output is None:
            counts["cancelled"] += 1
            continue
        assert bits(output) == expected(tuple(prompt), params, output.usage.seed), fault
        counts[f"recovered after: {fault}"] += num_recoveries(output) > 0
        counts["wide requests"] += params.n == 128
        counts["wide requests recovered"] += params.n == 128 and num_recoveries(output) > 0
        pauses[fault] = max(pauses[fault], round(pause_s, 2))
    print(*(f"{name}: {count}" for name, count in counts.items()), f"longest pauses in s: {dict(pauses)}", sep="\n")
    assert counts["cancelled"]
    assert counts["wide requests recovered"] or num_rounds <= 12
    assert counts["restarts"] >= 3
    assert counts["recovered after: kill a generation worker"]
    assert counts["recovered after: freeze a generation worker for good"]


# Each is a signal, whom it hits, and the change that is under way.
CONTROL_FAULTS = [
    (number, victim, change)
    for change in (None, "scale", "update")
    for victim in ("controller", "router")
    for number in (signal.SIGKILL, signal.SIGSTOP)
]


class Clients:
    """Short requests, until `stop` is set. None streams in an update, which ends streams that are between routers."""

    def __init__(self, client, baseline):
        rng = random.Random(1)
        settings = [SamplingParams(max_tokens=rng.randrange(1, 9), seed=seed, logprobs=0) for seed in range(200)]
        self._requests = [(random_prompt(rng, rng.randrange(1, 40)), params) for params in settings]
        self._expected = [bits(baseline.client.generate(*request)) for request in self._requests]
        self._client = client
        self.may_stream = True
        self.streaming = set()
        self.outcomes = []
        self.stop = threading.Event()

    def run(self, seed):
        rng = random.Random(seed)
        while not self.stop.is_set():
            index = rng.randrange(len(self._requests))
            self.streaming.add(seed)
            if self.may_stream and rng.random() < 0.5:
                self._stream(index, cancels=rng.random() < 0.04)
            else:
                self.streaming.discard(seed)
                assert bits(self._client.generate(*self._requests[index])) == self._expected[index]
                self.outcomes.append("whole")

    def _stream(self, index, cancels):
        with closing(self._client.stream(*self._requests[index])) as stream:
            parts = [each for news in islice(stream, 1 if cancels else None) for each in news.outputs]
        if not cancels:
            (expected,) = self._expected[index].outputs
            assert "".join(each.text for each in parts) == expected.text
            assert [value for each in parts for value in each.token_ids] == expected.token_ids
            assert [value for each in parts for value in each.logprobs] == expected.logprobs
        self.outcomes.append("cancelled" if cancels else "streamed")


def hurt_control(cluster, rng, fault, folder):
    """Returns whether it hit a change, which must still succeed. A frozen victim is left for the others to replace."""
    number, victim, change = fault
    info = cluster.info()
    pid = info["controller"]["pid"] if victim == "controller" else rng.choice(info["routers"])["pid"]
    generation = 3 - len(cluster.workers("generation")) if change == "scale" else len(cluster.workers("generation"))
    with Admin(cluster.grpc_address) as admin, ThreadPoolExecutor(1) as pool:
        if change == "scale":
            changing = pool.submit(admin.scale, generation=generation)
            wait_for(lambda: changing.done() or {each["state"] for each in cluster.workers()} != {"ready"})
        elif change == "update":
            changing = pool.submit(admin.update_weights, folder)
            wait_for(lambda: changing.done() or cluster.info()["state"] == "paused")
        was_hit = bool(change) and not changing.done()
        os.kill(pid, number)
        if change:
            changing.result()

    def mended():
        time.sleep(0.5)  # or asking would take the cores from what is starting
        with suppress(httpx.TransportError):
            info = cluster.info()
            states = [each["state"] for each in info["workers"]]
            is_replaced = pid not in [each["pid"] for each in [info["controller"], *info["routers"]]]
            return is_replaced and info["state"] == "serving" and states == ["ready"] * (1 + generation)

    wait_for(mended, 180)
    return was_hit


@pytest.mark.acceptance
@pytest.mark.timeout(3000)
def test_faults_of_the_controller_and_the_routers_fail_no_request(tiny_folder, baseline):
    rng = random.Random(0)
    num_hit = Counter()
    with served(tiny_folder, "--routers", 2, "--kv-blocks", 2048, "--worker-timeout", WORKER_TIMEOUT_S) as cluster:
        addresses = [router["grpc"] for router in cluster.info()["routers"]]
        with Client(addresses) as client, ThreadPoolExecutor(32) as pool:
            clients = Clients(client, baseline)
            running = [pool.submit(clients.run, seed) for seed in range(32)]
            try:
                for fault in CONTROL_FAULTS:
                    clients.may_stream = fault[2] != "update"
                    wait_for(lambda: clients.may_stream or not clients.streaming or any(e.done() for e in running))
                    num_hit[fault[1:]] += hurt_control(cluster, rng, fault, tiny_folder)
                    print(fault, len(clients.outcomes), flush=True)
                clients.may_stream = True
                while len(clients.outcomes) < NUM_SHORT_REQUESTS and not wait(running, 1, FIRST_EXCEPTION).done:
                    pass
            finally:
                clients.stop.set()
        for each in running:
            each.result()
        cluster.assert_idle()
        info = cluster.info()
        everything = psutil.Process(cluster.process.pid).children(recursive=True)
        assert actors_of(cluster) == {each["pid"] for each in [info["controller"], *info["routers"], *info["workers"]]}
    assert psutil.wait_procs(everything, 30)[1] == []
    print(dict(Counter(clients.outcomes)), f"changes that were hit: {dict(num_hit)}", info["controller"])
    assert num_hit["controller", "scale"] and num_hit["controller", "update"]


@pytest.mark.acceptance
@pytest.mark.timeout(1500)
def test_overlapping_changes_and_lost_controllers_spoil_no_reply_and_answer_every_caller(tiny_folder, tmp_path):
    seed = int(os.environ.get("BATON_CHAOS_SEED", "0"))
    with served(tiny_folder, "--kv-blocks", 1024, "--enable-lora", "--max-loras", 1, "--drain-timeout", 2) as cluster:
        run = OverlappingChanges(cluster, tiny_folder, tmp_path, seed)
        tally = run.play(num_restarts=2, num_kills=8)
        cluster.assert_idle()
        info = cluster.info()
        listed = {each["pid"] for each in [info["controller"], *info["routers"], *info["workers"]]}
        wait_for(lambda: actors_of(cluster) == listed)
    print(f"seed {seed}", *(f"{name}: {count}" for name, count in sorted(tally.items())), sep="\n")
    assert all(tally[f"{kind} succeeded"] for kind in ("scale", "restart", "update", "load", "unload", "sleep", "wake"))
    assert tally["calls that outlasted their controller"] >= 8
    assert tally["calls that overlapped another"] >= 8
    assert tally["replies on an adapter"] and tally["replies on updated weights"]


def actors_of(cluster):
    pids = set()
    for process in psutil.Process(cluster.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith(("ray::Worker", "ray::Router", "ray::Contr")):
                pids.add(process.pid)
    return pids
