"""Open a router's two front doors."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import uvicorn

from baton import rpc
from baton.config import RouterConfig
from router import grpc_services
from router.http.app import make_app
from router.service import Router

_BACKLOG = 4096


@dataclass(frozen=True)
class Addresses:
    http: str
    grpc: str


@asynccontextmanager
async def serving(router: Router, config: RouterConfig) -> AsyncIterator[Addresses]:
    """Serve once every worker has answered, until the context is left."""
    await router.reach()
    with rpc.listen(config.host, config.port, _BACKLOG) as listener:
        grpc_server, grpc_address = rpc.bind_server(config.host, config.grpc_port)
        reporting = grpc_services.add_services(grpc_server, router)
        await grpc_server.start()
        options = uvicorn.Config(
            make_app(router), log_level="warning", lifespan="off", backlog=_BACKLOG, timeout_graceful_shutdown=1
        )
        http_server = uvicorn.Server(options)
        http = asyncio.create_task(http_server.serve([listener]))
        try:
            yield Addresses(rpc.join_address(config.host, listener.getsockname()[1]), grpc_address)
        finally:
            http_server.should_exit = True
            reporting.cancel()
            await asyncio.gather(http, grpc_server.stop(None), router.close())
