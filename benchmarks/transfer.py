"""KV over gRPC between two processes, against a bare gRPC stream of the same bytes."""

import multiprocessing
import statistics
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
import numpy as np
import uvloop

from baton import SamplingParams
from baton.models.hub import describe
from baton.requests.builder import Request
from baton.transport import rpc, wire
from baton.transport.tensors import FRAME_BYTES
from baton.v1 import workers_pb2 as pb
from baton.v1.kv_pb2 import KvSource
from baton.v1.kv_pb2_grpc import KvTransferStub
from baton.worker.fetch import KvPull
from benchmarks.common import new_prompts
from tests.support.streams import Recorded, connected

NUM_BLOCKS = 128
BLOCK_SHAPE = (1, 30, 3, 2, 1024)  # of the default model


def serve_bare(addresses: Any, num_bytes: int) -> None:
    frame = np.random.default_rng(0).bytes(FRAME_BYTES)

    async def send(request: bytes, context: Any) -> None:
        for _ in range(num_bytes // FRAME_BYTES):
            await context.write(frame)

    async def serve() -> None:
        server, address = rpc.bind_server("127.0.0.1", 0)
        handlers = {"Send": grpc.unary_stream_rpc_method_handler(send)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Bare", handlers)])
        await server.start()
        addresses.put(address)
        await server.wait_for_termination()

    uvloop.run(serve())


def serve_context_worker(addresses: Any, transport: str = "grpc") -> None:
    """Under `baton serve`, a worker would answer only the cluster's own members."""
    from tests.support.clusters import in_process
    from tests.support.models import REAL_MODEL

    with in_process(describe(REAL_MODEL), kv_transport=transport) as cluster:
        addresses.put(cluster.workers("context")[0]["address"])
        threading.Event().wait()


@asynccontextmanager
async def held_prompt(address: str) -> AsyncIterator[tuple[KvTransferStub, KvSource]]:
    """Have a context worker compute `NUM_BLOCKS` blocks, and hold them."""
    request = Request("", new_prompts().make(0, 16 * NUM_BLOCKS), SamplingParams(seed=0))
    async with connected(address) as worker:
        prefill = Recorded(worker, prefill=pb.PrefillRequest(request=wire.request_to_wire(request)))
        yield KvTransferStub(rpc.open_channel(address)), (await prefill.until("handoff")).kv_source


async def compare(context_address: str, bare_address: str, pool: np.ndarray) -> None:
    async with held_prompt(context_address) as (stub, source):
        await race(stub, source, rpc.open_channel(bare_address), pool)


async def race(stub: KvTransferStub, source: KvSource, bare: Any, pool: np.ndarray) -> None:
    rates: list[tuple[float, float]] = []
    for _ in range(31):
        start = time.perf_counter()
        await KvPull(stub, source).fetch(0, list(pool), source.arithmetic.kv_layout)
        middle = time.perf_counter()
        num_bytes = sum([len(frame) async for frame in bare.unary_stream("/Bare/Send")(b"")])
        rates.append((pool.nbytes / (middle - start), num_bytes / (time.perf_counter() - middle)))
    ours, theirs = (statistics.median(column) / 1e9 for column in zip(*rates, strict=True))
    print(f"KV {ours:.2f} GB/s, bare stream {theirs:.2f} GB/s, {ours / theirs:.0%}")


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    pool = np.ones((NUM_BLOCKS, *BLOCK_SHAPE), np.float16)
    context_address = spawn.Queue()
    bare_address = spawn.Queue()
    spawn.Process(target=serve_context_worker, args=(context_address,), daemon=True).start()
    spawn.Process(target=serve_bare, args=(bare_address, pool.nbytes), daemon=True).start()
    uvloop.run(compare(context_address.get(), bare_address.get(), pool))


if __name__ == "__main__":
    main()
