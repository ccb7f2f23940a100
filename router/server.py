"""Starts and stops a router's two front doors: the HTTP server and the gRPC server."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import uvicorn

from baton.config import AccessConfig, RouterConfig
from baton.errors import BatonError
from baton.router.access import Gatekeeper
from baton.router.admin import AdminService
from baton.router.grpc import services
from baton.router.http.app import make_app
from baton.router.http.batch import BatchService
from baton.router.http.receiving import ImpatientProtocol
from baton.router.service import Router
from baton.transport import rpc
from baton.transport.trust import Certificate
from baton.v1.inference_pb2_grpc import add_BatchServicer_to_server

_BACKLOG = 4096  # connections that wait to be accepted; Linux allows this many by default
LEAVING_S = 600  # how long a router that has been replaced lets its running requests go on
_GRACE_S = 1  # how long the last bytes of complete replies get to leave


@dataclass(frozen=True)
class Ports:
    http: int
    grpc: int


@asynccontextmanager
async def serving(
    router: Router,
    config: RouterConfig,
    access: AccessConfig = AccessConfig(),
    certificate: Certificate | None = None,
    shares_ports: bool = False,
) -> AsyncIterator[Ports]:
    """Serve until the context is left. A router that `is_leaving` then lets its running requests finish."""
    gatekeeper = Gatekeeper(access)
    admin = AdminService(router)

    def check_grpc(method: str, authorization: str) -> None:
        try:
            gatekeeper.check_grpc(method, authorization)
        except BatonError as error:
            router.refused(error, call_id="")
            raise

    with rpc.listen(config.host, config.port, _BACKLOG, shares_ports) as listener:
        grpc_server, address = rpc.bind_server(config.host, config.grpc_port, check_grpc, certificate, shares_ports)
        reporting = services.add_services(grpc_server, router, admin)
        add_BatchServicer_to_server(BatchService(router), grpc_server)
        await grpc_server.start()
        http_server = _http_server(make_app(router, admin, gatekeeper), certificate)
        http = asyncio.create_task(http_server.serve([listener]))
        try:
            yield Ports(listener.getsockname()[1], int(address.rpartition(":")[2]))
        finally:
            http_server.config.timeout_graceful_shutdown = LEAVING_S if router.is_leaving else _GRACE_S
            http_server.should_exit = True
            reporting.cancel()
            if router.is_leaving:
                # gRPC would wait for every open call, but a watch of the health service never ends. So the server
                # only refuses new calls here, and is stopped for good once the replies are complete.
                refusing = asyncio.create_task(grpc_server.stop(LEAVING_S))
                await asyncio.sleep(_GRACE_S)  # for calls that are on their way
                await router.await_replies(LEAVING_S)
                await asyncio.gather(refusing, grpc_server.stop(_GRACE_S))
            await asyncio.gather(http, grpc_server.stop(_GRACE_S))
            await router.close()


def _http_server(app: Any, certificate: Certificate | None) -> uvicorn.Server:
    options = uvicorn.Config(
        app,
        http=ImpatientProtocol,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        backlog=_BACKLOG,
    )
    if certificate:
        with tempfile.NamedTemporaryFile(buffering=0) as file:  # Python's ssl reads keys only from files
            file.write(certificate.chain + b"\n" + certificate.key)
            options.ssl_certfile = file.name
            options.load()
    return uvicorn.Server(options)
