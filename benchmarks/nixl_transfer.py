"""KV through NIXL between two processes, against the library alone. `UCX_TLS=tcp` keeps it off shared memory."""

import multiprocessing
import os
import statistics
import time
from typing import Any

import numpy as np
import psutil
import uvloop

from baton.config import EngineConfig
from baton.engine.core.tables import Wanted
from baton.engine.kv.cpu import CpuMover
from baton.engine.kv.nixl import Link, NixlMover
from baton.engine.kv.transfer import Movers
from baton.worker.fetch import KvPull
from benchmarks.transfer import BLOCK_SHAPE, NUM_BLOCKS, held_prompt, serve_context_worker

IDLE_S = 10


def bare_agent(pool: np.ndarray) -> Any:
    import nixl

    agent = nixl.nixl_agent(str(os.getpid()), nixl.nixl_agent_config(enable_prog_thread=False))
    agent.register_memory([(pool.ctypes.data, pool.nbytes, 0, "")], "DRAM")
    return agent


def serve_bare(pipe: Any) -> None:
    """It spins, but only between two messages."""
    pool = np.ones((NUM_BLOCKS, *BLOCK_SHAPE), np.float16)
    agent = bare_agent(pool)
    pipe.send((agent.get_agent_metadata(), pool.ctypes.data))
    while pipe.recv():
        while not pipe.poll():
            agent.get_new_notifs()
        pipe.recv()


async def compare(address: str, pipe: Any) -> None:
    async with held_prompt(address) as (stub, source):
        await race(stub, source, pipe)


async def race(stub: Any, source: Any, pipe: Any) -> None:
    pool = np.ones((NUM_BLOCKS, *BLOCK_SHAPE), np.float16)
    plain = CpuMover(pool, EngineConfig(kv_transport="nixl"), None)
    movers = Movers([NixlMover(plain, Link([plain.regions], "127.0.0.1"), lambda: lambda: None)], (), "nixl")
    agent = bare_agent(pool)
    metadata, theirs = pipe.recv()
    peer = agent.add_remote_agent(metadata)
    ends = [agent.get_xfer_descs([(each, pool.nbytes, 0)], "DRAM") for each in (pool.ctypes.data, theirs)]
    rates = []
    for _ in range(31):
        start = time.perf_counter()
        await movers.receive(KvPull(stub, source), 0, [Wanted(0, 0, list(range(NUM_BLOCKS)))])
        middle = time.perf_counter()
        pipe.send(True)
        handle = agent.initialize_xfer("READ", *ends, peer)
        state = agent.transfer(handle)
        while state == "PROC":
            state = agent.check_xfer_state(handle)
        rates.append((pool.nbytes / (middle - start), pool.nbytes / (time.perf_counter() - middle)))
        pipe.send(True)
    pipe.send(False)
    ours, bare = (statistics.median(column) / 1e9 for column in zip(*rates, strict=True))
    print(f"KV {ours:.2f} GB/s, bare {bare:.2f} GB/s, {ours / bare:.0%}")


def main() -> None:
    os.environ["UCX_NET_DEVICES"] = "lo"
    spawn = multiprocessing.get_context("spawn")
    addresses = spawn.Queue()
    pipe, theirs = spawn.Pipe()
    worker = spawn.Process(target=serve_context_worker, args=(addresses, "nixl"), daemon=True)
    worker.start()
    spawn.Process(target=serve_bare, args=(theirs,), daemon=True).start()
    uvloop.run(compare(addresses.get(), pipe))
    time.sleep(3)  # the worker's chores
    print(f"two idle workers and their router: {psutil.Process(worker.pid).cpu_percent(IDLE_S):.1f}% of a core")


if __name__ == "__main__":
    main()
