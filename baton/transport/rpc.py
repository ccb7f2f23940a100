"""How Baton opens gRPC channels and servers, and how its errors cross them."""

import asyncio
import functools
import hmac
import logging
import math
import socket
import traceback
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from baton.checks import MAX_BODY_BYTES
from baton.concurrency import BackgroundTasks, Mailbox
from baton.errors import (
    AuthenticationError,
    BatonError,
    ConnectionLostError,
    InvalidRequestError,
    OverloadedError,
    StartupError,
    StorageError,
    UnavailableError,
    from_grpc_status,
)
from baton.transport.keys import FoundKey, find_key
from baton.transport.trust import PEER_NAME, Certificate, Trust

logger = logging.getLogger(__name__)

Context = Any  # grpc.aio.ServicerContext
Guard = Callable[[str, str], None]  # takes a call's method and its authorization, and raises to refuse it

_MAX_MEMBER_MESSAGE_BYTES = 2**30  # a recovery carries every known token of every choice

MAX_ERROR_CHARS = 600  # a status travels as a header, and a long one would be dropped
HEARTBEAT_S = 0.25  # the time between a worker's heartbeats, on its channel to a router

_REFUSED = "baton-refused"
_READERS = BackgroundTasks()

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
    ("grpc.server.max_pending_requests", 100_000),  # or a burst of calls would be cancelled at random
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
    ("grpc.server_max_unrequested_time_in_server", 3600),
]


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, backlog: int | None = None, shared: bool = False) -> socket.socket:
    """A successor can listen on a port that is `shared`, before this one has left."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=backlog, reuse_port=shared)
    except OSError as error:
        reason = str(error.strerror).split(" (while")[0]
        raise StartupError(f"cannot listen on {join_address(host, port)}: {reason}") from error


class _KeyedChannel:
    """Every call shows the key. An interceptor would do that too, but slows each message of a stream."""

    def __init__(self, channel: Any, key: str) -> None:
        self._channel = channel
        self._metadata = (("authorization", f"Bearer {key}"),)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._channel, name)
        if name not in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
            return found
        return lambda *args, **kwargs: functools.partial(found(*args, **kwargs), metadata=self._metadata)


def _channel(address: str, key: str | None, tls: Any, aio: bool, *more_options: tuple[str, Any]) -> Any:
    module: Any = grpc.aio if aio else grpc
    options = [*CHANNEL_OPTIONS, *more_options]
    channel = module.secure_channel(address, tls, options) if tls else module.insecure_channel(address, options)
    return _KeyedChannel(channel, key) if key else channel


def client_channel(
    address: str, api_key: str | FoundKey | None = None, tls_ca: str | Path | None = None, aio: bool = False
) -> Any:
    """A channel to a router. `grpcs://` turns TLS on, and so does `tls_ca`, a file of the authorities to trust.

    If `api_key` is None, the channel shows any API key that the cluster made. An empty one shows no key.
    """
    tls = None
    if tls_ca or address.startswith("grpcs://"):
        tls = grpc.ssl_channel_credentials(Path(tls_ca).read_bytes() if tls_ca else None)
    target = address.removeprefix("grpcs://").removeprefix("grpc://")
    key = find_key("api-key", target) if api_key is None else api_key
    if isinstance(key, FoundKey):
        dialed = join_address(key.ip, int(target.rpartition(":")[2]))
        return _channel(dialed, key.key, tls, aio, ("grpc.default_authority", target))  # TLS still checks the name
    if key and not (key.isascii() and key.isprintable()):
        raise AuthenticationError("a key must be printable ASCII")
    return _channel(target, key, tls, aio)


def open_channel(address: str, trust: Trust = Trust(), aio: bool = True, more: Sequence[tuple[str, Any]] = ()) -> Any:
    """A channel to another member of the cluster, with `more` of gRPC's options."""
    options = [("grpc.max_receive_message_length", _MAX_MEMBER_MESSAGE_BYTES), *more]
    if (ours := trust.certificate) is None:
        return _channel(address, trust.secret, None, aio, *options)
    tls = grpc.ssl_channel_credentials(ours.chain, ours.key, ours.chain)
    return _channel(address, trust.secret, tls, aio, *options, ("grpc.ssl_target_name_override", PEER_NAME))


def shows_key(authorization: str, key: str | None) -> bool:
    scheme, _, shown = authorization.partition(" ")
    return key is not None and scheme.lower() == "bearer" and hmac.compare_digest(shown.strip().encode(), key.encode())


class _Guarded(grpc.aio.ServerInterceptor):
    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        try:
            self._guard(
                handler_call_details.method, dict(handler_call_details.invocation_metadata).get("authorization", "")
            )
        except BatonError as error:
            return grpc.stream_stream_rpc_method_handler(functools.partial(_refuse, error))  # it fits every call
        return await continuation(handler_call_details)


async def _refuse(error: BatonError, request: Any, context: Context) -> None:
    """Not by `context.abort`, whose exception gRPC never frees, nor all that its traceback refers to."""
    context.set_code(grpc.StatusCode[error.grpc_status])
    context.set_details(str(error)[:MAX_ERROR_CHARS])
    if isinstance(error, OverloadedError):
        context.set_trailing_metadata((("retry-after", str(math.ceil(error.retry_after_s))),))
    elif isinstance(error, UnavailableError | StorageError):
        context.set_trailing_metadata(((_REFUSED, "1"),))


def _bind(
    host: str, port: int, guard: Guard | None, tls: Any, max_bytes: int, shared: bool = False
) -> tuple[grpc.aio.Server, str]:
    options = [*_SERVER_OPTIONS, ("grpc.max_receive_message_length", max_bytes), ("grpc.so_reuseport", int(shared))]
    server = grpc.aio.server(options=options, interceptors=[_Guarded(guard)] if guard else None)
    address = join_address(host, port)
    try:
        bound = server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}") from error
    return server, join_address(host, bound)


def bind_server(
    host: str, port: int, guard: Guard | None = None, certificate: Certificate | None = None, shared: bool = False
) -> tuple[grpc.aio.Server, str]:
    """A server that has yet to be started, and its address. Port 0 picks a free one."""
    tls = certificate and grpc.ssl_server_credentials([(certificate.key, certificate.chain)])
    return _bind(host, port, guard, tls, MAX_BODY_BYTES, shared)


def bind_member_server(host: str, port: int, trust: Trust) -> tuple[grpc.aio.Server, str]:
    """As `bind_server`, for the cluster's members alone."""

    def guard(method: str, authorization: str) -> None:
        if not shows_key(authorization, trust.secret):
            raise AuthenticationError("this call needs the cluster's secret")

    ours = trust.certificate
    tls = ours and grpc.ssl_server_credentials([(ours.key, ours.chain)], ours.chain, require_client_auth=True)
    return _bind(host, port, guard if trust.secret else None, tls, _MAX_MEMBER_MESSAGE_BYTES)


def handler(method: Callable[[Any, Any, Context], Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """End a servicer's call with the status of any `BatonError` that it raises."""

    @functools.wraps(method)
    async def handle(self: Any, request: Any, context: Context) -> Any:
        try:
            return await method(self, request, context)
        except Exception as error:
            has_caller_left = context.done() or isinstance(error, grpc.aio.BaseError)
            if isinstance(error, BatonError) or not has_caller_left:
                await _refuse(as_baton_error(error, method.__name__), request, context)

    return handle


def as_baton_error(error: Exception, what: str) -> BatonError:
    """Pass on one of Baton's own errors. Any other is a bug, so log where `what` raised it."""
    if isinstance(error, BatonError):
        return error
    trace = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s raised %s\n%s", what, type(error).__name__, trace)  # its own text could quote a prompt
    return BatonError(f"{what} failed: {error!r}")


@contextmanager
def raising_errors() -> Iterator[None]:
    """Turn a failed call's status back into a `BatonError`."""
    try:
        yield
    except grpc.RpcError as error:
        found = from_grpc_status(error.code().name, error.details() or error.code().name)
        trailers: Any = error.trailing_metadata() or ()
        is_batons = any(name == _REFUSED for name, _ in trailers)  # gRPC itself gives these two statuses too
        if isinstance(found, UnavailableError) and not is_batons:
            found = ConnectionLostError(str(found))
        if isinstance(found, OverloadedError) and is_batons:
            found = StorageError(str(found))
        if isinstance(found, OverloadedError):
            hints = [value for name, value in trailers if name == "retry-after"]
            # Without a hint it is gRPC's own refusal of a large message, which no retry would help.
            found = OverloadedError(str(found), float(hints[0])) if hints else InvalidRequestError(str(found))
        raise found from None


@contextmanager
def open_call(call: Any) -> Iterator[Any]:
    """A streaming call that raises `BatonError`s, and is cancelled on leaving if it is still open."""
    try:
        with raising_errors():
            yield call
    finally:
        call.cancel()


def read_ahead(call: Any) -> Mailbox[Any]:
    """An open call's messages, read by a task that nobody cancels. It ends when the call does.

    gRPC never frees a message that arrives for a cancelled read (grpc/grpc#43360), nor the 64 KiB buffer around it.
    """
    messages: Mailbox[Any] = Mailbox()

    async def read() -> None:
        try:
            with raising_errors():
                while (message := await call.read()) is not grpc.aio.EOF:
                    messages.put([message])
            messages.close()
        except asyncio.CancelledError:  # how gRPC says that this side has ended the call
            messages.close(UnavailableError("the call was cancelled"))
        except Exception as error:
            messages.close(error)

    _READERS.spawn(read())
    return messages


async def to_the_real_end(stream: AsyncIterable[Any], context: Context) -> AsyncIterator[Any]:
    """Yield a call's messages, and end only if its caller has finished them. A partial update cannot tell by itself.

    gRPC ends the stream of a call that was cut off like any other, and cancels the handler only a moment later.
    Sending the call's headers waits for that moment.
    """
    async for message in stream:
        yield message
    await context.send_initial_metadata(())
