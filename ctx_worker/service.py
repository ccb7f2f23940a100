"""The context worker's service.

`Prefill` computes a prompt and answers with a handoff: the first tokens, unjudged, and a KV source.
The generation worker then pulls the blocks that it lacks with `FetchKv`. The blocks are held while
the `Prefill` or any `FetchKv` of them is open, so a dead router or peer strands nothing.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass

from baton.errors import InvalidRequestError, NotFoundError
from baton.outputs import Piece
from baton.requests.builder import Request, check_request
from baton.transport import rpc, wire
from baton.transport.tensors import FRAME_BYTES, to_frames
from baton.transport.trust import Trust
from baton.v1 import workers_pb2 as pb
from baton.worker.backend import Backend, Handoff
from baton.worker.holder import BackendHolder
from baton.worker.monitor import accept


@dataclass
class _Held:
    handoff: Handoff
    release: AsyncExitStack
    num_calls: int = 0


class ContextService:
    def __init__(self, holder: BackendHolder, address: str, trust: Trust) -> None:
        self._holder = holder
        self._address = address
        self._trust = trust
        self._held: dict[str, _Held] = {}

    @rpc.handler
    async def Prefill(self, message: pb.PrefillRequest, context: rpc.Context) -> None:
        async with self._holder.using(message.request.weights_version) as backend:
            await accept(context)
            await self._prefill(backend, wire.request_from_wire(message.request), context)

    async def _prefill(self, backend: Backend, request: Request, context: rpc.Context) -> None:
        check_request(request, backend.info)

        async def send(pieces: list[Piece]) -> None:
            for output in wire.pieces_to_wire(pieces):
                await context.write(pb.PrefillResponse(output=output))

        handoff_id = uuid.uuid4().hex
        release = AsyncExitStack()
        handoff = await release.enter_async_context(backend.prefill(request, send))
        self._held[handoff_id] = _Held(handoff, release)
        async with self._holding(handoff_id):
            source = pb.KvSource(
                address=self._address, handoff_id=handoff_id, identity=backend.identity, opaque=handoff.kv.opaque
            )
            source.signature = self._trust.sign(self._address.encode(), handoff_id.encode(), source.opaque)
            first_tokens = map(wire.sample_to_wire, handoff.first_tokens)
            reply = pb.Handoff(first_tokens=first_tokens, kv_source=source, cached_tokens=handoff.num_cached)
            await context.write(pb.PrefillResponse(handoff=reply))
            await _until_cancelled()

    @rpc.handler
    async def FetchKv(self, message: pb.FetchKvRequest, context: rpc.Context) -> None:
        # A handoff does not outlive its weights, so its id names their version.
        async with self._holder.using(""), self._holding(message.handoff_id) as handoff:
            if message.hold_only:
                await context.write(pb.FetchKvResponse())
                await _until_cancelled()
            first, stop = message.first_block, message.first_block + message.num_blocks
            if not (handoff.kv.read and 0 <= first <= stop <= handoff.kv.num_blocks):
                raise InvalidRequestError(f"blocks {first} to {stop} are not among the {handoff.kv.num_blocks} held")
            reply = pb.FetchKvResponse()
            size = 0
            async with aclosing(handoff.kv.read(first, stop)) as blocks:
                async for block in blocks:
                    for header, data in to_frames(block, handoff.kv.layout):
                        if size + len(data) > FRAME_BYTES:
                            await context.write(reply)
                            reply = pb.FetchKvResponse()
                            size = 0
                        reply.frames.add(header=header, data=data)
                        size += len(data)
            await context.write(reply)

    @asynccontextmanager
    async def _holding(self, handoff_id: str) -> AsyncIterator[Handoff]:
        if (held := self._held.get(handoff_id)) is None:
            raise NotFoundError("the handoff is no longer held")
        held.num_calls += 1
        try:
            yield held.handoff
        finally:
            held.num_calls -= 1
            if not held.num_calls:
                del self._held[handoff_id]
                await held.release.aclose()


async def _until_cancelled() -> None:
    await asyncio.Event().wait()
