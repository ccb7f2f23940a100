"""KV through NIXL: the generation worker reads its peer's pool, by RDMA where UCX finds the hardware.

gRPC still carries the handoff and holds the blocks. NIXL's progress thread would spin all the time, so `Link` has a
thread of its own, which polls often only while a read is under way on either side.
"""

import asyncio
import ipaddress
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import msgpack
import psutil

from baton.engine.kv.regions import Regions
from baton.engine.kv.transfer import KvMover, Received, outlast_cancels
from baton.engine.runner import Fence
from baton.errors import StartupError, TransferError
from baton.worker.backend import KvOffer, RemoteKv

_IDLE_POLL_S = 0.1  # a read whose hold has broken still ends
_BUSY_POLL_S = 0.00005
_PEER_IDLE_S = 30  # a connection may keep a stopped peer's GPU memory from being freed

Descriptor = tuple[int, int, int]  # address, bytes, device. NIXL pickles anything but plain tuples


class Read(NamedTuple):
    targets: list[Descriptor]
    sources: list[Descriptor]


@dataclass
class _Reading:
    """A read that is under way."""

    peer: bytes  # its metadata
    handle: Any
    done: Future[None]


class Link:
    """Owns a worker's NIXL agent, and the one thread that uses it."""

    def __init__(self, pools: list[Regions], host: str) -> None:
        os.environ.setdefault("UCX_NET_DEVICES", ",".join([_interface_of(host), *_rdma_ports()]))
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        try:
            import nixl
        except ImportError as error:
            raise StartupError(f"--kv-transport nixl needs `pip install 'baton[nixl]'`: {error}") from error
        self._memory = "VRAM" if pools[0].gpus else "DRAM"
        regions = [
            (address, pool.rank_bytes, _device(pool, rank), "")
            for pool in pools
            for rank, address in enumerate(pool.addresses)
        ]
        try:
            self._agent = nixl.nixl_agent(uuid.uuid4().hex, nixl.nixl_agent_config(enable_prog_thread=False))
            self._registered = self._agent.register_memory(regions, self._memory)
            self.metadata: bytes = self._agent.get_agent_metadata()
        except Exception as error:  # its errors have no base of their own
            raise StartupError(f"NIXL cannot start on {os.environ['UCX_NET_DEVICES']}: {error}") from error
        self._peers: dict[bytes, tuple[bytes, float]] = {}  # by metadata: the name, and when it was last used
        self._readings: list[_Reading] = []
        self._num_served = 0
        self._commands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="baton-nixl", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()
        self._agent.deregister_memory(self._registered)
        del self._agent

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Poll often while a peer reads. Without RDMA, its read moves only when this side polls."""
        self._num_served += 1
        self._commands.put(lambda: None)
        try:
            yield
        finally:
            self._num_served -= 1

    async def read(self, peer: bytes, read: Read) -> None:
        """Read from a peer. Even a cancel waits until it has answered or died, since an abandoned read may write."""
        done: Future[None] = Future()
        self._commands.put(lambda: self._start(_Reading(peer, None, done), read))
        await outlast_cancels(asyncio.wrap_future(done))

    def _run(self) -> None:
        while True:
            with suppress(Empty):
                command = self._commands.get(
                    timeout=_BUSY_POLL_S if self._readings or self._num_served else _IDLE_POLL_S
                )
                if command is None:
                    return
                command()
            with suppress(Exception):  # a read that is at fault says so itself
                self._agent.get_new_notifs()
            for reading in self._readings.copy():
                with self._ending_on_error(reading):
                    self._note(reading, self._agent.check_xfer_state(reading.handle))
            long_ago = time.monotonic() - _PEER_IDLE_S
            for peer in [peer for peer, (_, used_at) in self._peers.items() if used_at < long_ago]:
                self._forget(peer)

    def _start(self, reading: _Reading, read: Read) -> None:
        agent = self._agent
        self._readings.append(reading)
        with self._ending_on_error(reading):
            name = self._peers[reading.peer][0] if reading.peer in self._peers else agent.add_remote_agent(reading.peer)
            self._peers[reading.peer] = name, time.monotonic()
            targets, sources = (agent.get_xfer_descs(each, self._memory) for each in read)
            reading.handle = agent.initialize_xfer("READ", targets, sources, name)
            self._note(reading, agent.transfer(reading.handle))

    def _note(self, reading: _Reading, state: str) -> None:
        if state == "ERR":
            raise TransferError("the read ended with an error")
        if state == "DONE":
            reading.handle.release()
            self._readings.remove(reading)
            reading.done.set_result(None)

    @contextmanager
    def _ending_on_error(self, reading: _Reading) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._readings.remove(reading)
            reading.handle = None
            self._forget(reading.peer)
            reading.done.set_exception(TransferError(f"NIXL: {error}"))

    def _forget(self, peer: bytes) -> None:
        if peer in self._peers and all(reading.peer != peer for reading in self._readings):
            with suppress(Exception):  # NIXL itself drops one that has gone
                self._agent.remove_remote_agent(self._peers.pop(peer)[0])


class NixlMover:
    """Moves one cache's blocks through NIXL. The `fallback` serves the tiers, and peers with another layout."""

    def __init__(self, fallback: KvMover, link: Link, fence: Callable[[], Fence]) -> None:
        self.regions = fallback.regions
        self._fallback = fallback
        self._link = link
        self._fence = fence

    def offer(self, block_ids: list[int], may_copy: bool = True) -> KvOffer:
        opaque = msgpack.packb([self._link.metadata, self.regions, block_ids])
        return replace(self._fallback.offer(block_ids, may_copy=False), opaque=opaque, serving=self._link.serving)

    async def receive(self, kv: RemoteKv, first_block: int, block_ids: list[int]) -> Received:
        ours = self.regions
        peer, regions, source_ids = msgpack.unpackb(kv.opaque) if kv.opaque else (None, ours, [])
        theirs = Regions(*regions)
        if peer is None or theirs.layout != ours.layout:
            return await self._fallback.receive(kv, first_block, block_ids)
        pairs = list(zip(source_ids[first_block:], block_ids, strict=False))
        if len(pairs) < len(block_ids):
            raise TransferError("the KV source has fewer blocks than the prompt")
        async with kv.held():
            if ours.gpus:  # a step that was launched before the blocks were freed may use them
                await asyncio.to_thread(self._fence())
            for read in self._reads(theirs, pairs):
                await self._link.read(peer, read)
        return Received(len(pairs) * ours.block_bytes, shared=False, by_nixl=True)

    def _reads(self, theirs: Regions, pairs: list[tuple[int, int]]) -> Iterator[Read]:
        ours = self.regions
        for rank in range(len(ours.addresses)):
            for source_rank, address in enumerate(theirs.addresses):
                if copies := ours.copies(rank, {source_rank: address}, len(theirs.addresses), pairs):
                    targets = [(target, size, _device(ours, rank)) for target, _, size in copies]
                    yield Read(targets, [(source, size, _device(theirs, source_rank)) for _, source, size in copies])


def _device(pool: Regions, rank: int) -> int:
    return pool.gpus[rank] if pool.gpus else 0


def _interface_of(host: str) -> str:
    """Return the network interface that has the host's address. By default, UCX would listen on every interface."""
    address = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    for name, entries in psutil.net_if_addrs().items():
        own = [each.address.partition("%")[0] for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)]
        if str(address) in own or (address.is_loopback and "127.0.0.1" in own):
            return name
    raise StartupError(f"no network interface has the address {host}: set UCX_NET_DEVICES")


def _rdma_ports() -> list[str]:
    return [f"{port.parents[1].name}:{port.name}" for port in sorted(Path("/sys/class/infiniband").glob("*/ports/*"))]
