"""How a worker sizes its pool, gives its memory back, and reads another process's."""

import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from baton import SamplingParams
from baton.config import EngineConfig
from baton.engine import loading, torch_loading
from baton.engine.footprint import rank_bytes
from baton.engine.kv import gpu as mover
from baton.engine.runner import Chunk
from baton.engine.torch.gpu.driver import DriverError
from baton.engine.torch.gpu.pinned import release_cached_memory
from baton.errors import StartupError
from baton.models.hub import describe
from tests.support.clusters import run, wait_for
from tests.support.gpus import like_llama_8b, on_gpus, with_random_weights
from tests.support.models import save_tiny_model
from tests.support.workloads import bits

MODEL = like_llama_8b(num_hidden_layers=2)
alone = pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU's memory to itself")


async def stop(backend):
    backend.start(pytest.fail)
    backend.stop()


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def test_auto_takes_the_gpu_and_the_checkpoints_16_bits(tiny, tmp_path):
    sized = loading.size_pool(EngineConfig(), tiny)
    assert (sized.device, sized.compute_dtype, sized.token_budget) == ("cuda", "bfloat16", 4096)
    half = describe(save_tiny_model(tmp_path, dtype=torch.float16))
    assert loading.size_pool(EngineConfig(), half).compute_dtype == "float16"


@pytest.mark.parametrize(
    ("settings", "num_workers", "named"),
    [
        ({"kv_blocks": 10**9}, 1, "--kv-blocks is 1000000000"),
        ({}, 1000, "use fewer workers"),
        ({"free_gpu_memory_fraction": 1e-9}, 1, "--free-gpu-memory-fraction"),
        ({"tensor_parallel_size": 32}, 1, "--tensor-parallel-size is 32"),
    ],
)
def test_what_does_not_fit_is_refused(settings, num_workers, named):
    with pytest.raises(StartupError, match=named):
        loading.size_pool(EngineConfig(**settings), with_random_weights(MODEL), None, num_workers)


@alone
def test_two_workers_divide_a_gpu_survive_their_largest_step_and_give_all_back():
    model = with_random_weights(MODEL)
    run(stop(loading.load_backend("context", model, EngineConfig(kv_blocks=8))))  # the kernels' code stays loaded
    before = free_bytes()
    config = loading.size_pool(EngineConfig(free_gpu_memory_fraction=0.98), model, None, 2)
    backends = [loading.load_backend(role, model, config) for role in ("context", "generation")]
    count = config.token_budget + config.max_batch_size
    for backend in backends:
        assert backend._engine.runner.forward([Chunk([3] * count, 0, [list(range(count))], count)])[-1].isfinite().all()
    spare = 2 * rank_bytes(MODEL, config, 1)
    assert 0 < free_bytes() < 0.02 * before + spare / 2
    for backend in backends:
        run(stop(backend))
    assert abs(free_bytes() - before) < 2**26


@alone
def test_a_pool_that_no_longer_fits_is_refused_and_nothing_stays_allocated(tiny):
    release_cached_memory()
    before = free_bytes()
    with pytest.raises(StartupError, match="too little free memory"):
        loading.load_backend("context", tiny, EngineConfig(kv_blocks=10**9, max_model_len=512))
    assert abs(free_bytes() - before) < 2**26


_PEER = """
import pickle, sys, torch
from baton.engine import torch_loading
model, config = pickle.load(sys.stdin.buffer)
parts = torch_loading.load_on_gpus(model, config, None, lambda *_: None)
pool = parts.runner.rank.pools[0].normal_()
pickle.dump((parts.movers[0].offer([6, 7, 2, 0]).opaque, pool.cpu().numpy()), sys.stdout.buffer)
sys.stdout.flush()
sys.stdin.read()
"""


def test_blocks_are_copied_straight_from_another_process_whose_memory_is_then_let_go(tiny):
    config = loading.size_pool(EngineConfig(kv_blocks=8), tiny)
    with torch.cuda.device(torch.cuda.device_count() - 1):
        parts = torch_loading.load_on_gpus(tiny, config, None, lambda *_: None)
    pool = parts.runner.rank.pools[0].zero_()
    with subprocess.Popen([sys.executable, "-c", _PEER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:
        pickle.dump((tiny, config), peer.stdin)
        peer.stdin.flush()
        opaque, theirs = pickle.load(peer.stdout)
        received = run(parts.movers[0].receive(SimpleNamespace(opaque=opaque, held=nullcontext), 1, [3, 4, 5]))
        assert received.shared and received.num_bytes == 3 * theirs[0].nbytes and parts.movers[0]._peers
        wait_for(lambda: not parts.movers[0]._peers)
    expected = np.zeros_like(theirs)
    expected[[3, 4, 5]] = theirs[[7, 2, 0]]
    np.testing.assert_array_equal(pool.cpu().numpy(), expected)
    parts.runner.close()


def test_a_pool_that_cannot_be_mapped_is_read_over_grpc_in_parts(tiny, baseline, monkeypatch):
    def refuse(*_):
        raise DriverError("no peer access")

    monkeypatch.setattr(mover, "Mapping", refuse)
    monkeypatch.setattr(mover, "_STAGED_BYTES", 10_000)  # three blocks
    request = list(range(3, 120)), SamplingParams(max_tokens=9, seed=0, logprobs=2)
    with on_gpus(tiny) as cluster:
        mover._in_this_process.clear()
        assert bits(cluster.client.generate(*request)) == bits(baseline.client.generate(*request))
        assert (cluster.total("kv_bytes_shared"), cluster.total("failed_transfers")) == (0, 0)
        assert cluster.total("kv_bytes_received") == 8 * 3072
