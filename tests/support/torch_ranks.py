"""The torch-level model on a CPU, where no worker runs it. Tests stand it in for the model on GPUs."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import MagicMock, Mock, patch

import numpy as np
import torch

from baton.engine.cpu.routines import CpuRoutines
from baton.engine.kv.cpu import SharedPool
from baton.engine.kv.regions import RANK_LAYOUT, Regions
from baton.engine.kv.transfer import Received
from baton.engine.parts import DeviceParts
from baton.engine.pipeline.local import ChildStages
from baton.engine.pipeline.server import StageServer
from baton.engine.torch.rank import Rank, RunnerSpec
from baton.engine.torch.runner import TorchRunner
from baton.engine.torch_loading import load_tower
from baton.models.formats.dtypes import numpy_dtype
from baton.models.stages import Stage
from baton.models.tensors.sharding import Shard, dtype_name
from baton.worker.backend import KvOffer

PLAIN_KERNELS = "tests.support.plain_kernels"
INTERPRETED_KERNELS = "tests.support.interpreted"


class TensorRoutines(CpuRoutines):
    """The compiled sampling routines, for rows of logits that are tensors and have no padding."""

    def __init__(self, vocab_size):
        super().__init__(vocab_size)
        self._vocab_size = vocab_size

    def load(self, logits, rows, slots):
        self._work[slots, : self._vocab_size] = logits.numpy()[rows, : self._vocab_size]
        self._work[slots, self._vocab_size :] = -np.inf


class HostMover:
    """Moves one cache's blocks as a `GpuMover` does over gRPC: with all their heads together."""

    def __init__(self, spec, index):
        cache = spec.caches[index]
        self._pools = spec.host_pools(index).view(torch.uint8).numpy().view(numpy_dtype(dtype_name(cache, spec.config)))
        num_heads = cache.layers[0].kept.num_heads
        self._heads = [Shard(rank, len(self._pools)).of(num_heads) for rank in range(len(self._pools))]
        self._shape = num_heads, *self._pools.shape[3:]
        addresses = [pool.ctypes.data for pool in self._pools]
        self.regions = Regions(RANK_LAYOUT, addresses, [], cache.num_blocks, num_heads, self._pools[0, 0, 0].nbytes)

    def offer(self, block_ids, may_copy=True):
        async def read(first, stop):
            for block_id in block_ids[first:stop]:
                block = np.empty(self._shape, self._pools.dtype)
                for pool, heads in zip(self._pools, self._heads, strict=True):
                    block[heads] = pool[block_id]
                yield block

        return KvOffer(b"", len(block_ids), RANK_LAYOUT, read)

    async def receive(self, kv, first_block, block_ids):
        blocks = np.empty((len(block_ids), *self._shape), self._pools.dtype)
        await kv.fetch(first_block, list(blocks), RANK_LAYOUT)
        for pool, heads in zip(self._pools, self._heads, strict=True):
            pool[block_ids] = blocks[:, heads]
        return Received(blocks.nbytes, shared=False)


def load_on_cpu_ranks(model, config, draft=None, kernels=PLAIN_KERNELS, stage=Stage()):
    """Return the parts that `load_on_gpus` would, in float32 unless the inputs are to be FP8."""
    config = config if config.compute_dtype == "fp8" else replace(config, compute_dtype="float32")

    def load(spec):
        pools = [SharedPool(len(spec.devices) * spec.pool_bytes(index)) for index in range(len(spec.caches))]
        runner = TorchRunner(replace(spec, pool_files=tuple(pool.file for pool in pools)), RANK_LAYOUT, lambda *_: None)
        for pool in pools:
            runner.closing.callback(pool.close)
        return runner

    with ExitStack() as on_failure:
        runner = load(RunnerSpec(model, config, ("cpu",) * config.tensor_parallel_size, kernels, stage=stage))
        on_failure.callback(runner.close)
        drafting = load(RunnerSpec(draft, config, ("cpu",), kernels, is_draft=True)) if draft else None
        image_encoder = load_tower(runner)
        on_failure.pop_all()
    movers = [HostMover(runner.spec, index) for index in range(len(runner.caches))]
    routines = TensorRoutines(model.architecture.vocab_size)
    draft_routines = TensorRoutines(draft.architecture.head.features) if draft else None
    return DeviceParts(runner, drafting, routines, movers, runner.on_loss, draft_routines, image_encoder=image_encoder)


@contextmanager
def torch_workers(kernels=PLAIN_KERNELS, routines=None):
    """Within the block, `in_process` loads the torch-level model. All stages of a worker are in this process.

    `routines` makes the sampler's routines from the size of the vocabulary.
    """

    def load_stage(model, config, stage, draft=None, **_):
        parts = load_on_cpu_ranks(model, config, draft, kernels, stage)
        return parts._replace(routines=routines(model.architecture.vocab_size)) if routines else parts

    def start(stages, config):
        return [StageServer(stages.trust) for _ in range(config.pipeline_parallel_size - 1)]

    with (
        patch("baton.engine.loading.load_stage", load_stage),
        patch("baton.engine.pipeline.server.load_stage", load_stage),
        patch.object(ChildStages, "start", start),
    ):
        yield


class _ChildThreads:
    """Stands for `Children`, whose processes each take seconds to import torch."""

    def __init__(self, count, files):
        self._folder = tempfile.TemporaryDirectory()
        self.folder = self._folder.name
        self.on_loss = []
        self._threads = ThreadPoolExecutor(count)
        self._served = []
        self._pending = []

    def build(self, kind, arguments):
        self._served = [kind(*each) for each in arguments]

    def call(self, method, *arguments):
        self._pending = [self._threads.submit(getattr(each, method), *arguments) for each in self._served]

    def results(self):
        return [each.result() for each in self._pending]

    def kill(self):
        while self._served:
            self._served.pop().close()

    dismiss = kill

    def close(self):
        self.kill()
        self._threads.shutdown(wait=False)
        self._folder.cleanup()


def ranks_in_threads():
    """Within the block, a new runner's other ranks are threads. They still meet through gloo."""
    return patch("baton.engine.torch.runner.Children", _ChildThreads)


def stand_in_for_graphs(monkeypatch):
    """Give new runners graphs of 1, 4 and 32 rows. Return a list that gets the rows of each replay.

    The stand-in for a graph repeats the last call on the same buffers, as a real one does.
    """
    calls = []
    replays = []
    compute = Rank._compute

    class Graph(Mock):
        def capture_end(self):
            self.call = calls[-1]

        def replay(self):
            replays.append(self.call[2].num_rows)
            compute(*self.call)

    monkeypatch.setattr(Rank, "_compute", lambda *arguments: calls.append(arguments) or compute(*arguments))
    monkeypatch.setattr(RunnerSpec, "graph_rows", (1, 4, 32))
    for name in ("graph_pool_handle", "Stream", "stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    return replays
