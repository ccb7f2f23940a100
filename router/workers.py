"""The router's end of its channel to a worker. `baton/worker/channel.py` is the other end.

All of this router's requests on the worker share the channel, each as a stream. The channel also tells the router
whether the worker is alive, which weights and arithmetic it has, and which blocks it has cached.

The router reads every frame at once, whatever its clients do. A client that falls far behind has its stream cancelled
(see `router/flight.py`), so a slow client holds up only itself.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, Protocol, cast

import grpc

from baton.concurrency import OpenCalls, until
from baton.errors import BatonError, ConnectionLostError, UnavailableError, from_grpc_status
from baton.models.caches import Cache, Kind
from baton.outputs import Piece
from baton.router.scheduling import Candidate
from baton.transport import rpc, wire
from baton.transport.members import Member
from baton.transport.tensors import FRAME_BYTES
from baton.transport.trust import Trust
from baton.v1 import workers_pb2 as pb
from baton.v1.workers_pb2_grpc import WorkerStub

_RECONNECT_S = 0.05
_RESPONSIVE_S = 4 * rpc.HEARTBEAT_S  # a worker that is silent for longer is probably frozen, though not yet given up
_MANY_DELTAS = 64  # sending fewer to their clients takes the loop less than two milliseconds
_REST_PER_WORK = 7  # with a worker's two credits, its running streams then take about a quarter of the time
_LONGEST_REST_S = 1.0  # the time that was measured may include a long pause that the frame did not cause
_UNKNOWN_FIGURES = dict.fromkeys(["running", "blocks_in_use", "kv_bytes_received"])


class SilenceError(UnavailableError):
    """A worker has stopped answering, while its connections may still be open. Whoever waits for it would hang."""


class Listener(Protocol):
    """The owner of a stream. The channel calls it as each frame is read, so it must not wait."""

    def on_output(self, pieces: list[Piece]) -> None: ...

    def on_event(self, stream: "Stream", event: pb.Event | BatonError) -> None:
        """Take an event other than output. An error is the stream's last."""


class Stream:
    """One Prefill or Decode on a worker."""

    def __init__(self, worker: "Worker", stream_id: int, listener: Listener) -> None:
        self.worker = worker
        self.id = stream_id
        self.listener = listener
        self.reader = wire.PieceReader()

    def send_handoff(self, handoff: pb.Handoff) -> None:
        if self.id in self.worker.streams:
            self.worker.send(pb.Command(stream_id=self.id, handoff=handoff))

    async def send_pixels(self, piece: pb.PixelPiece) -> None:
        if self.id in self.worker.streams:
            await self.worker.send_in_turn(pb.Command(stream_id=self.id, pixels=piece))

    def cancel(self) -> None:
        """Have the worker free all that it holds for this stream. Nothing happens if the stream has ended."""
        if self.worker.streams.pop(self.id, None):
            self.worker.send(pb.Command(stream_id=self.id, cancel=True))


class Worker(Candidate):
    """Owns the channel to one worker process, and opens it again whenever it ends.

    `on_change` hears when the worker becomes ready for requests, or stops being so.
    """

    def __init__(self, member: Member, trust: Trust, timeout_s: float, on_change: Callable[[], None]) -> None:
        super().__init__(member.role, member.address.rpartition(":")[0])
        self.member = member
        self._timeout_s = timeout_s
        self._on_change = on_change
        self._connection = rpc.open_channel(member.address, trust)
        self._stub = WorkerStub(self._connection)

        self.streams: dict[int, Stream] = {}
        self._stream_ids = count()
        self._unsent_commands: deque[pb.Command] = deque()
        self._unsent_credits = 0
        self._has_unsent = asyncio.Event()
        self._all_sent = asyncio.Event()
        self._large_command = asyncio.Lock()

        self.weights_id: str | None = None  # of the weights that it has loaded; None until it says hello
        self._wanted_weights_id = ""
        self._is_doubted = False
        self._silent_s = 0.0
        self._status_calls = OpenCalls()
        self._tasks = [asyncio.create_task(self._stay_connected()), asyncio.create_task(self._count_silence())]

    @property
    def is_responsive(self) -> bool:
        return self._silent_s <= _RESPONSIVE_S

    def follow(self, member: Member, weights_id: str) -> None:
        """Take what the controller says of this worker, and the weights that it is meant to have."""
        self.member = member
        self.role = member.role
        self._wanted_weights_id = weights_id
        self._update_ready()

    def doubt(self) -> None:
        """Send the worker no more requests until its next frame, because one has failed."""
        self._is_doubted = True
        self._update_ready()

    def open(self, listener: Listener, weights_id: str | None, **command: Any) -> Stream:
        """Open a stream with a `prefill` or a `decode` command, if the worker still has these weights."""
        if self.weights_id is None or self._silent_s > self._timeout_s:
            raise UnavailableError(f"worker {self.member.id} does not answer")
        if self.weights_id != weights_id:
            raise UnavailableError(f"worker {self.member.id} has weights {self.weights_id!r}, not {weights_id!r}")
        stream = Stream(self, next(self._stream_ids), listener)
        self.streams[stream.id] = stream
        self.send(pb.Command(stream_id=stream.id, **command))
        return stream

    def send(self, command: pb.Command) -> None:
        self._unsent_commands.append(command)
        self._has_unsent.set()

    async def send_in_turn(self, command: pb.Command) -> None:
        """Send a large command. Only one is queued at a time, so the commands of other streams go between them."""
        async with self._large_command:
            if command.stream_id in self.streams:
                self.send(command)
                self._all_sent.clear()
                await self._all_sent.wait()

    async def status(self) -> dict[str, Any]:
        """Ask the worker for its state and figures. A worker that is silent is not waited for."""
        if self.is_responsive:
            with suppress(BatonError), rpc.raising_errors():
                async with self._status_calls.new():
                    status = await self._stub.GetStatus(pb.GetStatusRequest(), timeout=self._timeout_s)
                return {"state": status.state} | _UNKNOWN_FIGURES | dict(sorted(status.figures.items()))
        return {"state": "unreachable"} | _UNKNOWN_FIGURES

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._forget_channel(SilenceError(f"worker {self.member.id} has left the cluster"))
        self._status_calls.interrupt("the worker has left")
        await until(lambda: not self._status_calls)  # closing the connection would cancel their whole tasks
        await self._connection.close()

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._run_channel()
            except BatonError as error:
                if not isinstance(error, ConnectionLostError):
                    self._silent_s = 0  # the worker itself has ended the channel, so it still answers
                self._forget_channel(UnavailableError(str(error)))
            await asyncio.sleep(_RECONNECT_S)

    async def _run_channel(self) -> None:
        loop = asyncio.get_running_loop()
        with rpc.open_call(self._stub.Connect(wait_for_ready=True)) as call:
            writing = asyncio.create_task(self._write_frames(call))
            try:
                while (frame := await call.read()) is not grpc.aio.EOF:
                    started_s = time.perf_counter()
                    self._read_frame(frame)
                    if frame.takes_credit:  # the tasks that the frame has woken run before this callback
                        loop.call_soon(self._rest_and_return_credit, started_s, len(frame.deltas.stream_ids))
            finally:
                writing.cancel()
        raise UnavailableError(f"worker {self.member.id} has closed its channel")

    def _rest_and_return_credit(self, started_s: float, num_deltas: int) -> None:
        """Keep the credit of a frame of many streams for a few times as long as sending its tokens on took.

        Meanwhile the worker joins several steps into one frame, and a chunk of five tokens costs the router little
        more than a chunk of one. So the loop keeps time for new requests. Their first tokens need no credit.
        """
        worked_s = time.perf_counter() - started_s
        rest_s = min(_REST_PER_WORK * worked_s, _LONGEST_REST_S) if num_deltas >= _MANY_DELTAS else 0
        asyncio.get_running_loop().call_later(rest_s, self._return_credit)

    def _return_credit(self) -> None:
        self._unsent_credits += 1
        self._has_unsent.set()

    async def _write_frames(self, call: Any) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the call has ended, and its reader learns why
            while True:
                await self._has_unsent.wait()
                frame = pb.RouterFrame(credits=self._unsent_credits)
                self._unsent_credits = 0
                num_bytes = 0
                while self._unsent_commands and num_bytes < FRAME_BYTES:
                    frame.commands.append(command := self._unsent_commands.popleft())
                    num_bytes += command.ByteSize()
                if not self._unsent_commands:
                    self._has_unsent.clear()
                    self._all_sent.set()
                await call.write(frame)

    def _read_frame(self, frame: pb.WorkerFrame) -> None:
        if frame.HasField("hello"):
            self._read_hello(frame.hello)
        if frame.HasField("cache_changes"):
            self.cached.update(frame.cache_changes.stored)
            self.cached.difference_update(frame.cache_changes.evicted)
        self._silent_s = 0
        self._is_doubted = False
        self._update_ready()
        for stream_id, delta in wire.from_columns(frame.deltas):
            if stream := self.streams.get(stream_id):  # or else a cancel is on its way to the worker
                try:
                    stream.listener.on_output([delta])
                except Exception as error:
                    _fail(stream, error)
        for event in frame.events:
            if stream := self.streams.get(event.stream_id):
                try:
                    self._read_event(stream, event)
                except Exception as error:
                    _fail(stream, error)

    def _read_hello(self, hello: pb.Hello) -> None:
        self.weights_id = hello.weights_id
        self.arithmetic = wire.arithmetic_from_wire(hello.arithmetic)
        self.reply_key = self.arithmetic.reply_key
        self.caches = [Cache(cast(Kind, each.kind), each.span, each.reach, each.num_blocks) for each in hello.caches]
        self.num_blocks = hello.num_blocks or None
        self.shares_memory = hello.shares_memory
        self.encoding_cost = hello.encoding_cost

    def _read_event(self, stream: Stream, event: pb.Event) -> None:
        if event.HasField("output"):
            stream.listener.on_output(stream.reader.read(event.output))
            return
        if event.HasField("end"):
            del self.streams[stream.id]
        if event.end.status:
            stream.listener.on_event(stream, from_grpc_status(event.end.status, event.end.message))
        else:
            stream.listener.on_event(stream, event)

    def _forget_channel(self, error: UnavailableError) -> None:
        """Forget all that came over the channel. The worker frees what its streams held, once it sees the end."""
        self.weights_id = None
        self._update_ready()
        for stream in list(self.streams.values()):
            _fail(stream, error)
        self._unsent_commands.clear()
        self._unsent_credits = 0
        self._has_unsent.clear()
        self._all_sent.set()
        self.cached.clear()

    async def _count_silence(self) -> None:
        """Count sleeps and not the clock's time, so that a pause of the router itself loses no worker."""
        while True:
            await asyncio.sleep(rpc.HEARTBEAT_S)
            self._silent_s += rpc.HEARTBEAT_S
            if not self.is_responsive:
                self._status_calls.interrupt("the worker is silent")
            if self._silent_s > self._timeout_s:
                self.doubt()
                error = SilenceError(f"worker {self.member.id} has been silent for {self._timeout_s:g} s")
                for stream in list(self.streams.values()):
                    _fail(stream, error)

    def _update_ready(self) -> None:
        is_usable = self.weights_id == self._wanted_weights_id and not self._is_doubted
        ready = is_usable and not self.member.draining
        is_finishing = is_usable and self.member.draining
        if (ready, is_finishing) != (self.ready, self.is_finishing):
            self.ready = ready
            self.is_finishing = is_finishing
            self._on_change()


def _fail(stream: Stream, error: Exception) -> None:
    """End one stream with an error, and leave the others alone."""
    stream.cancel()
    stream.listener.on_event(stream, rpc.as_baton_error(error, f"a stream of worker {stream.worker.member.id}"))


def describe(member: Member, status: dict[str, Any] | None, asleep: bool) -> dict[str, Any]:
    """Make a worker's entry in /cluster_info."""
    entry = {"id": member.id, "role": member.role, "pid": member.pid, "address": member.address}
    entry |= status or {"state": "starting"} | _UNKNOWN_FIGURES
    if member.draining and entry["state"] == "ready":
        entry["state"] = "draining"
    elif asleep and entry["state"] == "loading":
        entry["state"] = "asleep"
    if member.stages:
        entry["stages"] = [{"host": stage.host, "pid": stage.pid} for stage in member.stages]
    return entry | {"restarts": member.restarts}
