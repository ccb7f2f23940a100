"""Pulling a handoff's blocks straight from its context worker."""

import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np

from baton.errors import ForbiddenError, PeerMismatchError, TransferError
from baton.transport import rpc
from baton.transport.tensors import TensorReader
from baton.transport.trust import Trust
from baton.v1 import workers_pb2 as pb
from baton.v1.workers_pb2_grpc import ContextWorkerStub


class KvPull:
    def __init__(self, stub: ContextWorkerStub, source: pb.KvSource) -> None:
        self._stub = stub
        self._handoff_id = source.handoff_id
        self.opaque = source.opaque

    async def fetch(self, first_block: int, targets: list[np.ndarray], layout: str) -> None:
        remaining = iter(targets)

        def next_target(shape: list[int]) -> np.ndarray:
            if (target := next(remaining, None)) is None:
                raise TransferError("more blocks came than were asked for")
            return target

        reader = TensorReader(next_target, layout)
        request = pb.FetchKvRequest(handoff_id=self._handoff_id, first_block=first_block, num_blocks=len(targets))
        with rpc.open_call(self._stub.FetchKv(request)) as call:
            async for message in call:
                for frame in message.frames:
                    reader.add(frame)
        reader.close()
        if next(remaining, None) is not None:
            raise TransferError("fewer blocks came than were asked for")

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        request = pb.FetchKvRequest(handoff_id=self._handoff_id, hold_only=True)
        with rpc.open_call(self._stub.FetchKv(request)) as call:
            await call.read()
            yield
            # A handoff that was let go never comes back, so finding it again proves that it was there all along.
            with rpc.open_call(self._stub.FetchKv(request)) as again:
                await again.read()


class Peers:
    """One channel to each context worker that has been fetched from."""

    def __init__(self, trust: Trust) -> None:
        self._trust = trust
        self._stubs: dict[str, ContextWorkerStub] = {}

    def open(self, source: pb.KvSource, identity: dict[str, str]) -> KvPull:
        signature = self._trust.sign(source.address.encode(), source.handoff_id.encode(), source.opaque)
        if not hmac.compare_digest(signature, source.signature):
            raise ForbiddenError("the KV source was not made by a member of this cluster")
        for name, ours in identity.items():
            if (theirs := source.identity.get(name)) != ours:
                raise PeerMismatchError(f"the workers differ in {name}: context has {theirs}, generation has {ours}")
        if source.address not in self._stubs:
            self._stubs[source.address] = ContextWorkerStub(rpc.open_channel(source.address, self._trust))
        return KvPull(self._stubs[source.address], source)
