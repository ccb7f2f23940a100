"""What both kinds of worker report: their status, their cache, and that they are alive."""

import asyncio

from baton import rpc
from baton.engine.station import Station
from baton.v1 import workers_pb2 as pb

_HASHES_PER_MESSAGE = 32_768
_HEARTBEAT_S = 0.25


async def accept(context: rpc.Context) -> None:
    """Tell the router that the request has arrived. If this worker dies from now on, the request may be why."""
    await context.send_initial_metadata((("accepted", "1"),))


class Monitor:
    def __init__(self, station: Station) -> None:
        self._station = station

    @rpc.handler
    async def GetStatus(self, request: pb.GetStatusRequest, context: rpc.Context) -> pb.WorkerStatus:
        if (backend := self._station.backend) is None:
            return pb.WorkerStatus(state="loading")
        return pb.WorkerStatus(figures=backend.figures(), state="failed" if self._station.failure else "ready")

    @rpc.handler
    async def WatchCache(self, request: pb.WatchCacheRequest, context: rpc.Context) -> None:
        await self._station.loaded.wait()
        async with self._station.using("") as backend, backend.watch_cache() as mailbox:
            num_blocks = backend.figures().get("blocks")
            await context.write(pb.CacheChanges(weights_version=self._station.weights_version, num_blocks=num_blocks))
            while True:
                try:
                    async with asyncio.timeout(_HEARTBEAT_S):
                        changes = await anext(mailbox)
                except TimeoutError:
                    await context.write(pb.CacheChanges())
                    continue
                for start in range(0, len(changes), _HASHES_PER_MESSAGE):
                    latest = dict(changes[start : start + _HASHES_PER_MESSAGE])
                    stored = [block_hash for block_hash, cached in latest.items() if cached]
                    await context.write(pb.CacheChanges(stored=stored, evicted=latest.keys() - stored))
