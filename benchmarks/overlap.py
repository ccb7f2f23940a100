"""How busy the engine's loop keeps a device whose steps take 10 ms, with 128 streams, penalties and top-p.

The device is a stand-in: a clock on which steps queue up. The host does its real work: it schedules, packs each step,
prepares the sampler's edits in torch, judges tokens, makes text and sends it over gRPC to another process.
"""

import asyncio
import multiprocessing
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from unittest.mock import patch

import numpy as np
import torch
import uvloop

from baton import SamplingParams
from baton.config import EngineConfig
from baton.config.arithmetic import Arithmetic
from baton.deploy.hosts.computing import SWITCH_INTERVAL_S
from baton.deploy.hosts.host import calm_garbage_collector
from baton.deploy.hosts.worker import serve_worker
from baton.engine.backend import NativeBackend
from baton.engine.core.engine import Engine
from baton.engine.kv.traffic import Traffic
from baton.engine.runner import Chunk
from baton.engine.sampling.sampler import Sampler
from baton.engine.torch import routines
from baton.engine.torch.kernels.batch import Paging, pack, unread_rows
from baton.models.caches import caches_of
from baton.models.description import ModelDescription
from baton.requests.builder import Request
from baton.router.workers import Worker
from baton.transport import wire
from baton.transport.trust import Trust
from baton.v1.workers_pb2 import DecodeRequest
from baton.worker.channel import BackendHolder

STEP_S = 0.010
STREAMS = 128
PROMPT = 512
STEPS = 500
SETTINGS = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.2, "ignore_eos": True}


class StandIn:
    """A runner. Its steps follow one another, and a copy to the host waits for those that were queued before it."""

    fingerprint = kv_layout = "stand-in"

    def __init__(self, model: ModelDescription, config: EngineConfig) -> None:
        self.caches = caches_of(model.architecture, config)
        self._pagings = [Paging.of(cache, 1) for cache in self.caches]
        self._logits = torch.zeros(STREAMS, model.architecture.vocab_size)
        self._free_at = 0.0
        self.starts: list[float] = []  # of the steps in which every stream decodes

    def forward(self, chunks: list[Chunk], drawn: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        pack(chunks, self._pagings, None)
        if drawn:
            unread_rows(chunks)
        start = max(time.perf_counter(), self._free_at)
        self._free_at = start + STEP_S
        if sum(chunk.num_outputs for chunk in chunks) == STREAMS:
            self.starts.append(start)
        return self._logits

    def start_download(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        copy = tensor.numpy().copy()
        done_at = self._free_at

        def wait() -> np.ndarray:
            time.sleep(max(done_at - time.perf_counter(), 0))
            return copy

        return wait

    def warm(self, first_unused: list[int]) -> bool:
        return False

    def rest(self) -> None:
        pass

    close = rest


def draw_anything(work: torch.Tensor, slots: torch.Tensor, settings: torch.Tensor, results: torch.Tensor) -> None:
    results[slots, 0] = (settings[:, 4] * work.shape[1]).floor().float()


def read_streams(address: str) -> None:
    from tests.support.streams import Recorded, connected

    async def read(worker: Worker, seed: int) -> None:
        params = SamplingParams(seed=seed, max_tokens=STEPS, **SETTINGS)
        request = Request(str(seed), random.choices(range(3, 300), k=PROMPT), params)
        await Recorded(worker, decode=DecodeRequest(request=wire.request_to_wire(request))).until("end")

    async def read_all() -> None:
        async with connected(address) as worker:
            await asyncio.gather(*(read(worker, seed) for seed in range(STREAMS)))

    uvloop.run(read_all())


async def busy_share(model: ModelDescription, overlap: bool) -> float:
    sizes = {"kv_blocks": 2**14, "max_model_len": PROMPT + STEPS, "max_num_tokens": 4096}
    config = EngineConfig(async_scheduling=overlap, **sizes)
    device = StandIn(model, config)
    sampler = Sampler(routines.CudaRoutines(model.architecture.vocab_size, torch.device("cpu")))
    holder = BackendHolder()
    traffic = Traffic(device, [], config, Arithmetic(), "127.0.0.1")
    holder.install(NativeBackend(model, config, Engine(device, sampler, None, config), traffic))
    server, address = await serve_worker(holder, Trust())
    calm_garbage_collector()
    reader = multiprocessing.get_context("spawn").Process(target=read_streams, args=(address,))
    with patch.object(routines, "start_download", device.start_download):
        reader.start()
        await asyncio.to_thread(reader.join)
    await server.stop(None)
    await holder.remove()
    return STEP_S * (len(device.starts) - 1) / (device.starts[-1] - device.starts[0])


async def main() -> None:
    from baton.models.hub import describe
    from tests.support.models import save_tiny_model

    sys.setswitchinterval(SWITCH_INTERVAL_S)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, patch.object(routines.sampling, "draw", draw_anything):
        model = describe(save_tiny_model(folder, max_position_embeddings=PROMPT + STEPS))
        for overlap in (False, True):
            print(f"overlap {overlap}: busy {await busy_share(model, overlap):.1%} of the time")


if __name__ == "__main__":
    uvloop.run(main())
