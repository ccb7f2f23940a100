"""Pulling a handoff's blocks straight from the worker that holds them."""

import asyncio
import hmac
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from baton.concurrency import BackgroundTasks
from baton.config.arithmetic import Arithmetic
from baton.errors import ForbiddenError, PeerMismatchError, TransferError
from baton.transport import rpc, wire
from baton.transport.tensors import TensorReader
from baton.transport.trust import Trust
from baton.v1 import kv_pb2 as pb
from baton.v1.kv_pb2_grpc import KvTransferStub

IDLE_S = 30  # a channel is closed after this long, since its worker may have left


class KvPull:
    """Reads the blocks of one lease from the worker that gave it."""

    def __init__(self, stub: KvTransferStub, source: pb.KvSource) -> None:
        self._stub = stub
        self.handoff_id = source.handoff_id
        self.opaque = source.opaque
        self.arithmetic = wire.arithmetic_from_wire(source.arithmetic)

    async def progress(self) -> AsyncGenerator[tuple["KvPull", int], None]:
        with rpc.open_call(self._stub.WatchKv(pb.WatchKvRequest(handoff_id=self.handoff_id))) as call:
            async for messages in rpc.read_ahead(call):
                latest = messages[-1]  # it includes the blocks of the others
                ready = copy(self)
                ready.opaque = latest.opaque
                yield ready, latest.num_blocks

    async def fetch(self, first_block: int, targets: list[np.ndarray], layout: str) -> None:
        remaining = iter(targets)

        def next_target(shape: list[int]) -> np.ndarray:
            if (target := next(remaining, None)) is None:
                raise TransferError("more blocks came than were asked for")
            return target

        reader = TensorReader(next_target, layout)
        request = pb.FetchKvRequest(handoff_id=self.handoff_id, first_block=first_block, num_blocks=len(targets))
        with rpc.open_call(self._stub.FetchKv(request)) as call:
            async for message in call:
                for frame in message.frames:
                    reader.add(frame)
        reader.close()
        if next(remaining, None) is not None:
            raise TransferError("fewer blocks came than were asked for")

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        request = pb.FetchKvRequest(handoff_id=self.handoff_id, hold_only=True)
        with rpc.open_call(self._stub.FetchKv(request)) as call:
            await call.read()
            yield
            # A lease that has ended never comes back, so finding it again proves that it was there all along.
            with rpc.open_call(self._stub.FetchKv(request)) as again:
                await again.read()


@dataclass
class _Peer:
    channel: Any
    stub: KvTransferStub
    num_calls: int = 0
    closing: asyncio.TimerHandle | None = None


def signature_of(source: pb.KvSource, trust: Trust) -> bytes:
    """Sign where a source says that its KV is, so that no worker can be made to pull from outside the cluster."""
    if not trust.secret:
        return b""
    parts = source.address.encode(), source.handoff_id.encode(), source.opaque
    message = b"".join(len(part).to_bytes(8) + part for part in parts)
    return hmac.digest(trust.secret.encode(), message, "sha256")


class Peers:
    """Owns a channel to each worker that has lately been fetched from."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._peers: dict[str, _Peer] = {}
        self._closing = BackgroundTasks()

    @contextmanager
    def open(self, source: pb.KvSource, arithmetic: Arithmetic) -> Iterator[KvPull]:
        signature = signature_of(source, self._trust)
        if not hmac.compare_digest(signature, source.signature):
            raise ForbiddenError("the KV source was not made by a member of this cluster")
        theirs = wire.arithmetic_from_wire(source.arithmetic)
        if theirs != arithmetic and (conflict := arithmetic.kv_conflict(theirs)):
            raise PeerMismatchError(conflict)
        if (address := source.address) not in self._peers:
            channel = rpc.open_channel(address, self._trust)
            self._peers[address] = _Peer(channel, KvTransferStub(channel))
        peer = self._peers[address]
        if peer.closing:
            peer.closing.cancel()
        peer.num_calls += 1
        try:
            yield KvPull(peer.stub, source)
        finally:
            peer.num_calls -= 1
            if not peer.num_calls:
                peer.closing = asyncio.get_running_loop().call_later(IDLE_S, self._close, address)

    def _close(self, address: str) -> None:
        self._closing.spawn(self._peers.pop(address).channel.close())
