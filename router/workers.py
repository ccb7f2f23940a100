"""The router's link to one worker: its stubs, whether it is up, and what it has cached."""

import asyncio
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from baton import rpc
from baton.config import Member
from baton.errors import BatonError
from baton.v1 import workers_pb2 as pb
from baton.v1.workers_pb2_grpc import ContextWorkerStub, GenerationWorkerStub, WorkerMonitorStub
from router.placement import Candidate

_RETRY_S = 0.2
_STATUS_TIMEOUT_S = 5


class Worker(Candidate):
    def __init__(self, member: Member) -> None:
        super().__init__(member.role, member.address.rpartition(":")[0])
        self.member = member
        self._channel = rpc.open_channel(member.address)
        self._monitor = WorkerMonitorStub(self._channel)
        self.prefill = ContextWorkerStub(self._channel).Prefill
        self.decode = GenerationWorkerStub(self._channel).Decode
        self.reached = asyncio.Event()
        self._watching = asyncio.create_task(self._watch())

    async def close(self) -> None:
        self._watching.cancel()
        await self._channel.close()

    async def describe(self) -> dict[str, Any]:
        try:
            with rpc.raising_errors():
                status = await self._monitor.GetStatus(pb.GetStatusRequest(), timeout=_STATUS_TIMEOUT_S)
        except BatonError:
            unknown = dict.fromkeys(["running", "blocks_in_use", "kv_bytes_received"])
            return asdict(self.member) | {"state": "unreachable"} | unknown
        return asdict(self.member) | {"state": "ready"} | dict(sorted(status.figures.items()))

    async def _watch(self) -> None:
        """The worker is ready for as long as this call stays open."""
        while True:
            watch = self._monitor.WatchCache(pb.WatchCacheRequest(), wait_for_ready=True)
            with suppress(BatonError), rpc.open_call(watch) as call:
                async for changes in call:
                    self.ready = True
                    self.reached.set()
                    self.cached.update(changes.stored)
                    self.cached.difference_update(changes.evicted)
            self.ready = False
            self.cached.clear()
            await asyncio.sleep(_RETRY_S)
