"""Workers with several ranks: their answers, and what becomes of their threads and processes."""

import gc
import os
import pickle
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from baton import BatonError
from baton.config import EngineConfig
from baton.engine import loading
from baton.engine.torch.rank import Rank
from baton.errors import StartupError
from tests.support.clusters import has_ended, in_process, run, wait_for
from tests.support.torch_ranks import torch_workers
from tests.support.workloads import bits, generate_together, random_prompt, random_requests

PROMPT = random_prompt(random.Random(0), 50)


@pytest.mark.parametrize(
    ("context", "generation", "transport"),
    [(2, 1, "auto"), (1, 2, "auto"), pytest.param(2, 6, "grpc", marks=pytest.mark.acceptance)],
)
def test_a_handoff_between_degrees_gives_the_bits_of_one_rank(tiny, baseline, context, generation, transport):
    requests = random_requests(seed=3, count=24)
    expected = [bits(baseline.client.generate(*each)) for each in requests]
    degrees = {"tensor_parallel_size": generation, "on_context": {"tensor_parallel_size": context}}
    with in_process(tiny, block_size=32, kv_transport=transport, enable_prefix_caching=False, **degrees) as cluster:
        assert list(map(bits, generate_together(cluster.client, requests))) == expected
        assert (cluster.total("ranks", "context"), cluster.total("ranks", "generation")) == (context, generation)
        assert cluster.total("kv_bytes_received") > 0 == cluster.total("prompt_tokens_computed", "generation")
        assert (cluster.total("kv_bytes_shared") > 0) == (context == 1)


@pytest.mark.parametrize("when", ["idle", "in a step"])
def test_when_a_rank_dies_its_worker_fails_as_a_whole(tiny, monkeypatch, when):
    """Only the model that GPUs run has a process for each rank."""
    with torch_workers(), in_process(tiny, context=0, tensor_parallel_size=2) as cluster:
        (backend,) = cluster.backends
        stepping = threading.Event()
        step = Rank.step
        (rank,) = backend._engine.runner.children.processes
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
config = EngineConfig(kv_blocks=8, tensor_parallel_size=2, pipeline_parallel_size=2)
backend = load_backend("generation", pickle.load(sys.stdin.buffer), config)
print("torch" in sys.modules, flush=True)
sys.stdin.read()
"""


def test_a_cpu_worker_never_imports_torch_and_its_children_die_with_it(tiny):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-c", _WORKER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=hidden) as worker:
        worker.stdin.write(pickle.dumps(tiny))
        worker.stdin.flush()
        assert worker.stdout.readline().strip() == b"False"
        (child,) = psutil.Process(worker.pid).children()
        worker.kill()
    wait_for(lambda: has_ended(child))


@pytest.mark.parametrize(
    ("layout", "workers"),
    [
        ({}, nullcontext),
        ({"tensor_parallel_size": 2}, nullcontext),
        ({"tensor_parallel_size": 2}, torch_workers),
        ({"pipeline_parallel_size": 2}, nullcontext),
    ],
    ids=["one rank", "two ranks", "two ranks of torch", "two stages"],
)
def test_a_stopped_backend_leaves_no_process_thread_or_pool(tiny, layout, workers):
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
    with workers():
        backend = loading.load_backend("context", tiny, EngineConfig(device="cpu", kv_blocks=8, **layout))
    assert held() - before
    run(use(backend))
    del backend
    wait_for(lambda: held() <= before)


def test_a_degree_that_does_not_divide_the_heads_is_refused(tiny):
    with pytest.raises(StartupError, match=r"--tensor-parallel-size is 3, but .* allow only 1, 2, 6"):
        loading.size_pool(EngineConfig(device="cpu", tensor_parallel_size=3), tiny)
