"""What both kinds of worker share: a gRPC server that reports their status and their cache."""

from collections.abc import Callable

import grpc

from baton import rpc
from baton.engine.backend import Backend
from baton.v1 import workers_pb2 as pb
from baton.v1.workers_pb2_grpc import add_WorkerMonitorServicer_to_server

_HASHES_PER_MESSAGE = 32_768


class Monitor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @rpc.handler
    async def GetStatus(self, request: pb.GetStatusRequest, context: rpc.Context) -> pb.WorkerStatus:
        return pb.WorkerStatus(figures=self._backend.figures())

    @rpc.handler
    async def WatchCache(self, request: pb.WatchCacheRequest, context: rpc.Context) -> None:
        async with self._backend.watch_cache() as mailbox:
            await context.write(pb.CacheChanges())  # tells the router that this worker is up
            async for changes in mailbox:
                for start in range(0, len(changes), _HASHES_PER_MESSAGE):
                    latest = dict(changes[start : start + _HASHES_PER_MESSAGE])
                    stored = [block_hash for block_hash, cached in latest.items() if cached]
                    await context.write(pb.CacheChanges(stored=stored, evicted=latest.keys() - stored))


async def serve_worker(
    backend: Backend, add_service: Callable[[grpc.aio.Server, str], None], host: str, port: int
) -> tuple[grpc.aio.Server, str]:
    """Start a server with the service that `add_service(server, address)` adds. Returns both."""
    server, address = rpc.bind_server(host, port)
    add_service(server, address)
    add_WorkerMonitorServicer_to_server(Monitor(backend), server)
    await server.start()
    return server, address
