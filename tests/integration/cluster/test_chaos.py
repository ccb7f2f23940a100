"""A seeded run of faults on 2 + 2 workers under Ray. `make chaos` runs the long form."""

import os
import random
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from baton import SamplingParams
from tests.support.clusters import served, wait_for
from tests.support.faults import num_recoveries, streamed
from tests.support.workloads import bits, random_prompt, random_requests

PER_ROUND = 50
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
    with served(tiny_folder, *shape, "--speculation", "ngram") as cluster:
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
