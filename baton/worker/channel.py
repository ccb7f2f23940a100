"""The worker's end of its channel to a router. `router/workers.py` is the other end.

A router opens a stream on the channel for each Prefill or Decode, and each stream runs as a task here. A cancel from
the router cancels that task, and the end of the channel cancels them all. Each task frees what it held as it ends.

No stream writes to the socket. Each adds its output to the channel, and one writer sends all that has gathered as a
frame. The engine delivers a step's tokens together, so there is one frame a step.

A channel lasts as long as the backend that `BackendHolder` holds. An update, sleep or a crash therefore ends it.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, cast

from baton.concurrency import Mailbox, OpenCalls, until
from baton.errors import BatonError, UnavailableError
from baton.outputs import ChoiceDelta, Piece, join_deltas
from baton.requests.builder import Request, check_request
from baton.transport import rpc, wire
from baton.transport.members import FIRST_VERSION
from baton.transport.tensors import FRAME_BYTES
from baton.v1 import workers_pb2 as pb
from baton.worker.backend import Backend, CacheChange
from baton.worker.pixels import PixelPulls

_CHANGES_PER_FRAME = 32_768  # about 600 KiB
# Without credits, frames would queue up in the socket of a busy router, and a new request's first token would wait
# behind seconds of them. With credits they gather here, and the router gets several steps in one frame.
_CREDITS = 2
_BYTES_PER_CREDIT = 1024  # about 80 deltas, so a few streams seldom cost the router a message
_UNLOADED = "the worker has no weights loaded"


class BackendHolder:
    """Owns the backend and the calls that use it, which it ends if the backend fails or leaves. Use it on the loop."""

    def __init__(self) -> None:
        self.backend: Backend | None = None
        self.weights_id = FIRST_VERSION
        self.failure: str | None = None  # only a new process mends one
        self.loaded = asyncio.Event()
        self._calls = OpenCalls()
        self._is_running = False  # a backend that is being stopped may fail

    def install(self, backend: Backend, weights_id: str = FIRST_VERSION) -> None:
        self._is_running = True
        backend.start(self._fail)
        self._open(backend, weights_id)

    def _open(self, backend: Backend, weights_id: str) -> None:
        self.backend = backend
        self.weights_id = weights_id
        self.loaded.set()

    async def switch(self, change: Callable[[], Awaitable[None]], weights_id: str) -> None:
        """End every call, and let `change` bring other weights. If it fails, the backend is stopped."""
        backend = await self._close()
        assert backend
        try:
            await change()
        except BaseException:
            self._is_running = False
            await asyncio.to_thread(backend.stop)
            raise
        self._open(backend, weights_id)

    async def remove(self) -> None:
        """End every call, and stop the backend."""
        self._is_running = False
        if backend := await self._close():
            await asyncio.to_thread(backend.stop)

    async def _close(self) -> Backend | None:
        backend = self.backend
        self.backend = None
        self.loaded.clear()
        self._calls.interrupt(_UNLOADED)
        await until(lambda: not self._calls)
        return backend

    @asynccontextmanager
    async def using(self) -> AsyncIterator[Backend]:
        """Use the backend. The block ends with an error if the backend fails, leaves or takes other weights."""
        if self.backend is None or self.failure:
            raise UnavailableError(self.failure or _UNLOADED)
        async with self._calls.new():
            yield self.backend

    def _fail(self, failure: str) -> None:
        """End every call. The end of their channels tells the routers to send no more."""
        if self._is_running:
            self.failure = failure
            self._calls.interrupt(failure)


class Stream:
    """One Prefill or Decode. Its service and its backend send through it, and none of them waits for the router."""

    def __init__(self, stream_id: int, on_output: Callable[["Stream"], None]) -> None:
        self.id = stream_id
        self._on_output = on_output
        self.is_urgent = True  # it has yet to send its first output, or has an event such as a handoff or its end
        # The deltas were sent before the events. An event is made only when a frame has room for it.
        self.unsent_deltas: list[Piece] = []
        self.unsent_events: deque[Iterator[pb.Event]] = deque()

    @cached_property
    def handoff(self) -> asyncio.Future[pb.Handoff]:
        """The handoff that the router sends later, to a Decode that it opened early."""
        return asyncio.get_running_loop().create_future()

    @cached_property
    def pixels(self) -> PixelPulls:
        return PixelPulls(lambda wanted: self.send_event(pixels_wanted=wanted))

    def read_request(self, message: pb.WorkerRequest, backend: Backend) -> Request:
        """Return the stream's checked request. The pixels of its images, if it has any, come through this stream."""
        request = wire.request_from_wire(message)
        check_request(request, backend.info)
        return replace(request, pixels=self.pixels) if request.image_spans else request

    def send(self, pieces: list[Piece]) -> None:
        if not pieces:  # or else a frame with nothing in it would use up the stream's urgency
            return
        if not self.unsent_events and all(map(wire.fits_columns, pieces)):
            self.unsent_deltas += pieces
        else:
            outputs = wire.pieces_to_wire(join_deltas(pieces))
            self.unsent_events.append(pb.Event(stream_id=self.id, output=output) for output in outputs)
        self._on_output(self)

    def send_event(self, **kind: Any) -> None:
        self.unsent_events.append(iter([pb.Event(stream_id=self.id, **kind)]))
        self.is_urgent = True
        self._on_output(self)

    def send_error(self, error: BatonError) -> None:
        """End the stream. The error may quote a request's lone surrogate, which protobuf would refuse."""
        message = str(error)[: rpc.MAX_ERROR_CHARS].encode(errors="backslashreplace").decode()
        self.send_event(end=pb.End(status=error.grpc_status, message=message))

    def release_kv(self) -> None:
        self.send_event(kv_released=True)

    def prompt_computed(self, num_cached: int) -> None:
        self.send_event(cached_tokens=num_cached)


Serve = Callable[[Backend, Any, Stream], Awaitable[None]]  # it takes a PrefillRequest or a DecodeRequest


class Outbox:
    """Owns all that one router has yet to hear, and packs it into frames."""

    def __init__(self) -> None:
        self.may_have_frame = asyncio.Event()
        self._streams: dict[int, Stream] = {}  # by id, those with unsent output; the longest wait comes first
        self._cache_changes: dict[bytes, bool] = {}
        self._credits = _CREDITS
        self._unpaid_bytes = 0  # sent since the last frame that took a credit

    def add_output(self, stream: Stream) -> None:
        self._streams[stream.id] = stream
        self.may_have_frame.set()

    def drop_output(self, stream_id: int) -> None:
        if stream := self._streams.pop(stream_id, None):
            stream.unsent_events.clear()  # they refer to the stream, so their logits would wait for the collector

    def add_cache_changes(self, changes: list[CacheChange]) -> None:
        self._cache_changes.update(changes)
        self.may_have_frame.set()

    def add_credits(self, count: int) -> None:
        self._credits = min(self._credits + count, _CREDITS)  # a credit of an earlier channel may come late
        self.may_have_frame.set()

    def take_frame(self) -> pb.WorkerFrame | None:
        """Return None if there is nothing to send. Without a credit, only the urgent streams' output is sent."""
        streams = [stream for stream in self._streams.values() if self._credits or stream.is_urgent]
        if not (streams or (self._credits and self._cache_changes)):
            return None
        frame = pb.WorkerFrame(deltas=_take_deltas(streams))
        self._move_events(streams, frame)
        if self._cache_changes:
            self._move_cache_changes(frame.cache_changes)
        self._unpaid_bytes += frame.ByteSize()
        if self._credits and self._unpaid_bytes >= _BYTES_PER_CREDIT:
            self._unpaid_bytes = 0
            self._credits -= 1
            frame.takes_credit = True
        return frame

    def _move_events(self, streams: list[Stream], frame: pb.WorkerFrame) -> None:
        """Fill the frame with about 1 MiB of events. The streams take turns, so one's logits hold up no other."""
        room = FRAME_BYTES
        for stream in streams:
            events = stream.unsent_events
            if events and room <= 0:
                continue  # it keeps its place in line
            while events and room > 0:
                if (event := next(events[0], None)) is None:
                    events.popleft()
                else:
                    frame.events.append(event)
                    room -= event.ByteSize()
            stream.is_urgent = False
            del self._streams[stream.id]
            if events:  # it goes to the back of the line
                self._streams[stream.id] = stream

    def _move_cache_changes(self, message: pb.CacheChanges) -> None:
        for name in list(islice(self._cache_changes, _CHANGES_PER_FRAME)):
            is_cached = self._cache_changes.pop(name)
            (message.stored if is_cached else message.evicted).append(name)


def _take_deltas(streams: list[Stream]) -> pb.Deltas:
    stream_ids: list[int] = []
    deltas: list[Piece] = []
    for stream in streams:
        own = stream.unsent_deltas
        stream.unsent_deltas = []
        if len(own) > 1:
            own = join_deltas(own)
        deltas += own
        stream_ids += [stream.id] * len(own)
    return wire.to_columns(stream_ids, cast(list[ChoiceDelta], deltas))


class _Channel:
    """Owns the streams of one router, for as long as that router's call is open and the backend stays."""

    def __init__(self, backend: Backend, context: rpc.Context, prefill: Serve, decode: Serve) -> None:
        self._backend = backend
        self._context = context
        self._prefill = prefill
        self._decode = decode
        self._outbox = Outbox()
        self._open: dict[int, tuple[Stream, asyncio.Task[None]]] = {}
        self._tasks = asyncio.TaskGroup()  # it ends only once every stream has freed what it held
        self._is_heartbeat_due = False

    async def run(self, incoming: AsyncIterator[pb.RouterFrame]) -> None:
        try:
            async with self._backend.watch_cache() as cache_changes, self._tasks:
                self._tasks.create_task(self._write_frames())
                self._tasks.create_task(self._beat())
                self._tasks.create_task(self._report_cache(cache_changes))
                async for frame in incoming:
                    self._obey(frame)
                raise UnavailableError("the router has closed the channel")
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _obey(self, frame: pb.RouterFrame) -> None:
        if frame.credits:
            self._outbox.add_credits(frame.credits)
        for command in frame.commands:
            kind = command.WhichOneof("kind")
            if kind == "prefill":
                self._start(command.stream_id, self._prefill, command.prefill)
            elif kind == "decode":
                self._start(command.stream_id, self._decode, command.decode)
            elif kind == "handoff":
                self._hand_off(command.stream_id, command.handoff)
            elif kind == "pixels":
                self._take_pixels(command.stream_id, command.pixels)
            else:
                self._cancel(command.stream_id)

    def _hand_off(self, stream_id: int, handoff: pb.Handoff) -> None:
        if stream_id in self._open:  # or else the stream has just failed
            stream, _ = self._open[stream_id]
            if not stream.handoff.cancelled():  # it has stopped waiting, as when its adapter is unloaded
                stream.handoff.set_result(handoff)

    def _take_pixels(self, stream_id: int, piece: pb.PixelPiece) -> None:
        if stream_id in self._open:
            stream, _ = self._open[stream_id]
            stream.pixels.receive(piece)

    def _cancel(self, stream_id: int) -> None:
        self._outbox.drop_output(stream_id)  # a stream that has ended may still have much to send
        if stream_id in self._open:
            _, task = self._open[stream_id]
            # The task starts before it is cancelled. With TensorRT-LLM, only a Decode that runs can free its handoff.
            task.get_loop().call_soon(task.cancel)

    def _start(self, stream_id: int, serve: Serve, message: pb.PrefillRequest | pb.DecodeRequest) -> None:
        stream = Stream(stream_id, self._outbox.add_output)
        self._open[stream_id] = stream, self._tasks.create_task(self._serve(stream, serve, message))

    async def _serve(self, stream: Stream, serve: Serve, message: pb.PrefillRequest | pb.DecodeRequest) -> None:
        """Run one stream. Its error ends that stream alone."""
        try:
            await serve(self._backend, message, stream)
        except Exception as error:
            stream.send_error(rpc.as_baton_error(error, f"request {message.request.request_id}"))
        else:
            stream.send_event(end=pb.End())
        finally:
            del self._open[stream.id]

    async def _write_frames(self) -> None:
        while True:
            self._outbox.may_have_frame.clear()
            frame = self._outbox.take_frame()
            if frame is None and not self._is_heartbeat_due:
                await self._outbox.may_have_frame.wait()
                continue
            self._is_heartbeat_due = False
            await self._context.write(frame or pb.WorkerFrame())

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(rpc.HEARTBEAT_S)
            self._is_heartbeat_due = True
            self._outbox.may_have_frame.set()

    async def _report_cache(self, cache_changes: Mailbox[CacheChange]) -> None:
        async for changes in cache_changes:
            self._outbox.add_cache_changes(changes)


class WorkerService:
    """Serves the routers' channels, and the worker's status."""

    def __init__(self, holder: BackendHolder, prefill: Serve, decode: Serve) -> None:
        self._holder = holder
        self._prefill = prefill
        self._decode = decode

    @rpc.handler
    async def Connect(self, incoming: AsyncIterator[pb.RouterFrame], context: rpc.Context) -> None:
        while not self._holder.loaded.is_set():
            await context.write(pb.WorkerFrame())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._holder.loaded.wait(), rpc.HEARTBEAT_S)
        async with self._holder.using() as backend:
            await context.write(pb.WorkerFrame(hello=_hello(backend, self._holder.weights_id)))
            await _Channel(backend, context, self._prefill, self._decode).run(incoming)

    @rpc.handler
    async def GetStatus(self, request: pb.GetStatusRequest, context: rpc.Context) -> pb.WorkerStatus:
        if (backend := self._holder.backend) is None:
            return pb.WorkerStatus(state="loading")
        return pb.WorkerStatus(figures=backend.stats(), state="failed" if self._holder.failure else "ready")


def _hello(backend: Backend, weights_id: str) -> pb.Hello:
    hello = pb.Hello(
        weights_id=weights_id,
        arithmetic=wire.arithmetic_to_wire(backend.arithmetic),
        num_blocks=backend.stats().get("blocks"),
        shares_memory=backend.shares_memory,
        encoding_cost=backend.encoding_cost,
    )
    for cache in backend.caches:
        hello.caches.add(kind=cache.kind, span=cache.span, reach=cache.reach, num_blocks=cache.num_blocks)
    return hello
