"""One worker's gRPC server. It offers both roles' services, so the role is only what the routers call it for."""

import grpc

from baton import rpc
from baton.engine.station import Station
from baton.engine.worker import Monitor
from baton.trust import Trust
from baton.v1 import workers_pb2_grpc as services
from ctx_worker.service import ContextService
from gen_worker.service import GenerationService


async def serve_worker(
    station: Station, trust: Trust, host: str = "127.0.0.1", port: int = 0
) -> tuple[grpc.aio.Server, str]:
    server, address = rpc.bind_member_server(host, port, trust)
    services.add_ContextWorkerServicer_to_server(ContextService(station, address, trust), server)
    services.add_GenerationWorkerServicer_to_server(GenerationService(station, trust), server)
    services.add_WorkerMonitorServicer_to_server(Monitor(station), server)
    await server.start()
    return server, address
