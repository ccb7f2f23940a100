"""Workers with several ranks, as CPU processes; and the GPU's kernels through a handoff, in Triton's interpreter."""

import gc
import os
import pickle
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from baton import BatonError, SamplingParams
from baton.config import EngineConfig
from baton.engine import loading
from baton.engine.torch import children
from baton.engine.torch.rank import Rank
from baton.errors import StartupError
from tests.support.clusters import has_ended, in_process, run, served, wait_for
from tests.support.workloads import bits, random_prompt

PROMPT = random_prompt(random.Random(0), 50)
WANTED = {"max_tokens": 12, "seed": 3, "ignore_eos": True, "return_generation_logits": True}
REQUESTS = [
    (PROMPT, SamplingParams(temperature=0, **WANTED)),
    (PROMPT + PROMPT[:9], SamplingParams(n=3, top_p=0.9, repetition_penalty=1.2, **WANTED)),
    (PROMPT[::-1], SamplingParams(n=3, use_beam_search=True, **WANTED)),
]


def check_close(cluster, precise, requests=REQUESTS):
    for request in requests:
        ours, expected = (each.client.generate(*request).outputs for each in (cluster, precise))
        assert [each.token_ids for each in ours] == [each.token_ids for each in expected]
        for one, other in zip(ours, expected, strict=True):
            np.testing.assert_allclose(one.generation_logits, other.generation_logits, atol=1e-3)
    assert cluster.total("kv_bytes_received", "generation") > 0
    assert cluster.total("prompt_tokens_computed", "generation") == 0


def ranks_of(backend):
    children = getattr(backend._engine.runner, "children", None)
    return children.processes if children else []


@pytest.mark.parametrize(
    ("context", "generation", "transport"),
    [(2, 1, "auto"), (1, 2, "auto"), pytest.param(2, 6, "grpc", marks=pytest.mark.acceptance)],
)
def test_a_handoff_between_degrees_gives_the_tokens_of_one_rank(tiny, precise, context, generation, transport):
    settings = {"kv_dtype": "float32", "block_size": 32, "kv_transport": transport}
    with in_process(
        tiny, tensor_parallel_size=generation, on_context={"tensor_parallel_size": context}, **settings
    ) as cluster:
        check_close(cluster, precise)
        ranks = [rank for backend in cluster.backends for rank in ranks_of(backend)]
    assert len(ranks) == context + generation - 2 and all(rank.poll() is not None for rank in ranks)


@pytest.mark.parametrize("when", ["idle", "in a step"])
def test_when_a_rank_dies_its_worker_fails_as_a_whole(tiny, monkeypatch, when):
    with in_process(tiny, context=0, tensor_parallel_size=2) as cluster:
        (backend,) = cluster.backends
        stepping = threading.Event()
        step = Rank.step
        (rank,) = ranks_of(backend)
        if when == "in a step":
            monkeypatch.setattr(Rank, "step", lambda *given, **named: stepping.set() or step(*given, **named))
            psutil.Process(rank.pid).suspend()  # so that rank 0 waits for it in a collective
            with ThreadPoolExecutor(1) as pool:
                reply = pool.submit(cluster.client.generate, PROMPT, max_tokens=3)
                stepping.wait()
                rank.kill()
                with pytest.raises(BatonError):
                    reply.result()
        else:
            rank.kill()
        wait_for(lambda: not backend._engine._thread.is_alive())
        wait_for(lambda: cluster.http.get("/health").status_code == 503)
        monkeypatch.setattr(cluster, "assert_idle", lambda: None)  # a dead engine frees nothing


_WORKER = """
import pickle, sys
from baton.config import EngineConfig
from baton.engine.loading import load_backend
config = EngineConfig(kv_blocks=8, device=sys.argv[1], tensor_parallel_size=int(sys.argv[2]))
backend = load_backend("generation", pickle.load(sys.stdin.buffer), config)
print("torch" in sys.modules, flush=True)
sys.stdin.read()
"""


def start_worker(model, device, degree):
    """Returns its process, and whether it has imported torch."""
    command = [sys.executable, "-c", _WORKER, device, str(degree)]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=hidden)
    worker.stdin.write(pickle.dumps(model))
    worker.stdin.flush()
    return worker, worker.stdout.readline().strip()


def test_ranks_die_with_their_worker(tiny):
    worker, _ = start_worker(tiny, "cpu", 2)
    with worker:
        (rank,) = psutil.Process(worker.pid).children()
        worker.kill()
    wait_for(lambda: has_ended(rank))


def test_a_cpu_worker_with_one_rank_never_imports_torch(tiny):
    worker, imported = start_worker(tiny, "auto", 1)
    with worker:
        assert imported == b"False"


@pytest.mark.parametrize("degree", [1, 2])
def test_a_stopped_backend_leaves_no_rank_thread_or_pool(tiny, degree):
    def held():
        gc.collect()
        files = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
        pools = {
            line.split("baton-kv-")[1][:32] for line in files + maps.read_text().splitlines() if "baton-kv-" in line
        }
        threads = {each for each in threading.enumerate() if each.name.startswith("baton-")}
        return pools | threads | {each.pid for each in psutil.Process().children()}

    async def use(backend):
        backend.start(pytest.fail)
        backend.stop()

    maps = Path("/proc/self/maps")
    before = held()
    backend = loading.load_backend(
        "context", tiny, EngineConfig(device="cpu", tensor_parallel_size=degree, kv_blocks=8)
    )
    assert len(held() - before) >= 2 * degree - 1
    run(use(backend))
    del backend
    wait_for(lambda: held() <= before)


def test_a_degree_that_does_not_divide_the_heads_is_refused(tiny):
    with pytest.raises(StartupError, match=r"--tensor-parallel-size is 3, but .* allow only 1, 2, 6"):
        loading.size_pool(EngineConfig(device="cpu", tensor_parallel_size=3), tiny)


@pytest.mark.acceptance
def test_under_ray_a_worker_whose_rank_dies_is_restarted_with_new_ranks(tiny_folder):
    def ranks(worker):
        return [each for each in psutil.Process(worker["pid"]).children() if children.__name__ in each.cmdline()]

    with served(tiny_folder, "--device", "cpu", "--tensor-parallel-size", 2, "--kv-blocks", 64) as cluster:
        expected = bits(cluster.client.generate(*REQUESTS[0]))
        (before,) = cluster.workers("generation")
        assert before["kv_bytes_received"] > 0
        (rank,) = ranks(before)
        worker = psutil.Process(before["pid"])
        rank.kill()
        wait_for(lambda: has_ended(worker))
        wait_for(lambda: cluster.http.get("/health").status_code == 200, timeout_s=180)
        assert bits(cluster.client.generate(*REQUESTS[0])) == expected
        left = [rank for each in cluster.workers() for rank in ranks(each)]
    assert len(left) == 2
    wait_for(lambda: all(map(has_ended, left)))
