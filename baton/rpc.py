"""How Baton opens gRPC channels and servers, and how its errors cross them."""

import functools
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from baton.errors import BatonError, StartupError, from_grpc_status

Context = Any  # grpc.aio.ServicerContext

_KEEPALIVE = [("grpc.keepalive_time_ms", 10_000), ("grpc.keepalive_timeout_ms", 20_000)]
CHANNEL_OPTIONS = [
    *_KEEPALIVE,
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.enable_http_proxy", 0),  # http_proxy is meant for the model hub, not for the cluster
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_SERVER_OPTIONS = [
    *_KEEPALIVE,
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5000),
    ("grpc.so_reuseport", 0),  # or two servers would silently share a port
    ("grpc.server.max_pending_requests", 100_000),  # or a burst of calls would be cancelled at random
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.server_max_unrequested_time_in_server", 3600),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, backlog: int | None = None) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=backlog)
    except OSError as error:
        reason = str(error.strerror).split(" (while")[0]
        raise StartupError(f"cannot listen on {join_address(host, port)}: {reason}") from error


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)


def bind_server(host: str, port: int) -> tuple[grpc.aio.Server, str]:
    """A server that has yet to be started, and its address. Port 0 picks a free one."""
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    try:
        return server, join_address(host, server.add_insecure_port(join_address(host, port)))
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {join_address(host, port)}") from error


def handler(method: Callable[[Any, Any, Context], Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """End a servicer's call with the status of any `BatonError` that it raises."""

    @functools.wraps(method)
    async def handle(self: Any, request: Any, context: Context) -> Any:
        try:
            return await method(self, request, context)
        except BatonError as error:
            # A status travels as a header, and a long one would be dropped.
            await context.abort(grpc.StatusCode[error.grpc_status], str(error)[:600])

    return handle


@contextmanager
def raising_errors() -> Iterator[None]:
    """Turn a failed call's status back into a `BatonError`."""
    try:
        yield
    except grpc.RpcError as error:
        raise from_grpc_status(error.code().name, error.details() or error.code().name) from None


@contextmanager
def open_call(call: Any) -> Iterator[Any]:
    """A streaming call that raises `BatonError`s, and is cancelled on leaving if it is still open."""
    try:
        with raising_errors():
            yield call
    finally:
        call.cancel()
