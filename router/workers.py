"""The router's link to one worker: its stubs, whether it is alive, and what it has cached."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from baton.concurrency import OpenCalls, until
from baton.errors import BatonError
from baton.models.caches import Cache
from baton.router.scheduling.placement import Candidate
from baton.transport import rpc
from baton.transport.members import Member
from baton.transport.trust import Trust
from baton.v1 import workers_pb2 as pb
from baton.v1.workers_pb2_grpc import ContextWorkerStub, GenerationWorkerStub, WorkerMonitorStub

_RETRY_S = 0.05
_TICK_S = 0.25
_UNKNOWN = dict.fromkeys(["running", "blocks_in_use", "kv_bytes_received"])


class Worker(Candidate):
    """It lasts as long as the worker's process. `on_change` hears when it becomes ready, or stops being so."""

    def __init__(self, member: Member, trust: Trust, timeout_s: float, on_change: Callable[[], None]) -> None:
        super().__init__(member.role, member.address.rpartition(":")[0])
        self.member = member
        self._timeout_s = timeout_s
        self._on_change = on_change
        self.calls = OpenCalls()  # of requests
        self._askings = OpenCalls()
        self._channel = rpc.open_channel(member.address, trust)
        self._monitor = WorkerMonitorStub(self._channel)
        self.prefill = ContextWorkerStub(self._channel).Prefill
        self.decode = GenerationWorkerStub(self._channel).Decode
        self.receive_kv = GenerationWorkerStub(self._channel).ReceiveKv
        self._loaded_version: str | None = None
        self._wanted_version = ""
        self.weights_digest = ""
        self.alive = False
        self._silent_s = 0.0
        self._tasks = [asyncio.create_task(self._watch()), asyncio.create_task(self._count_silence())]

    def follow(self, member: Member, weights_id: str) -> None:
        self.member = member
        self.role = member.role
        self._wanted_version = weights_id
        self._set_alive(self.alive)

    def doubt(self) -> None:
        """A call failed. Send no more until the worker's next sign of life."""
        self._set_alive(False)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._interrupt("has left the cluster")
        self._askings.interrupt("the worker has left")
        await until(lambda: not (self.calls or self._askings))  # closing the channel would cancel their whole tasks
        await self._channel.close()

    async def status(self) -> dict[str, Any]:
        if self.alive or self._loaded_version is None:  # a silent worker is not worth waiting for
            with suppress(BatonError), rpc.raising_errors():
                async with self._askings.new():
                    status = await self._monitor.GetStatus(pb.GetStatusRequest(), timeout=self._timeout_s)
                return {"state": status.state} | _UNKNOWN | dict(sorted(status.figures.items()))
        return {"state": "unreachable"} | _UNKNOWN

    def _set_alive(self, alive: bool) -> None:
        self.alive = alive
        ready = alive and self._loaded_version == self._wanted_version and not self.member.draining
        if ready != self.ready:
            self.ready = ready
            self._on_change()

    def _interrupt(self, what: str) -> None:
        self._set_alive(False)
        self.calls.interrupt(f"worker {self.member.id} {what}")

    async def _watch(self) -> None:
        while True:
            watch = self._monitor.WatchCache(pb.WatchCacheRequest(), wait_for_ready=True)
            with suppress(BatonError), rpc.open_call(watch) as call:
                async for changes in call:
                    if changes.weights_version:
                        self._loaded_version = changes.weights_version
                        self.weights_digest = changes.weights_digest
                        self.num_blocks = changes.num_blocks or None
                        self.shares_memory = changes.shares_memory
                        self.arithmetic_version = changes.arithmetic_version
                        self.caches = [Cache(c.kind, c.span, c.reach, c.num_blocks) for c in changes.caches]
                    self.cached.update(changes.stored)
                    self.cached.difference_update(changes.evicted)
                    self._silent_s = 0
                    self._set_alive(True)
            self._loaded_version = None
            self._set_alive(False)
            self.cached.clear()
            await asyncio.sleep(_RETRY_S)

    async def _count_silence(self) -> None:
        """In ticks and not by the clock, so that a pause of the router itself loses no worker."""
        while True:
            await asyncio.sleep(_TICK_S)
            self._silent_s += _TICK_S
            if self._silent_s > self._timeout_s:
                self._interrupt(f"has been silent for {self._timeout_s:g} s")


def describe(member: Member, status: dict[str, Any] | None, asleep: bool) -> dict[str, Any]:
    """A worker's entry in /cluster_info."""
    entry = {"id": member.id, "role": member.role, "pid": member.pid, "address": member.address}
    entry |= status or {"state": "starting"} | _UNKNOWN
    if member.draining and entry["state"] == "ready":
        entry["state"] = "draining"
    elif asleep and entry["state"] == "loading":
        entry["state"] = "asleep"
    return entry | {"restarts": member.restarts}
