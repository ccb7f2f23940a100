"""The context worker's service.

`Prefill` computes a prompt and answers with a handoff: the first tokens, unjudged, and a KV source.
The generation worker then pulls the blocks that it lacks with `FetchKv`. The blocks are held while
the `Prefill` or any `FetchKv` of them is open, so a dead router or peer strands nothing.

A long prompt's blocks can also leave early, in parts, which `WatchKv` names as they are computed.

The same works backwards. In a conversation, only the generation worker has the KV of the last reply, so it hands that
over as the start of the next prompt.
"""

import asyncio
import itertools
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass

from baton.concurrency import Mailbox
from baton.errors import InvalidRequestError, NotFoundError
from baton.requests.builder import check_request
from baton.transport import rpc, wire
from baton.transport.tensors import FRAME_BYTES, to_frames
from baton.transport.trust import Trust
from baton.v1 import kv_pb2 as pb
from baton.v1 import workers_pb2
from baton.worker.backend import Backend, Handoff, KvOffer, PrefillPlan, Prefix
from baton.worker.channel import Stream
from baton.worker.fetch import Peers
from baton.worker.holder import BackendHolder


@dataclass
class _Held:
    offer: KvOffer
    release: AsyncExitStack
    num_calls: int = 0


class ContextService:
    def __init__(self, holder: BackendHolder, address: str, trust: Trust) -> None:
        self._holder = holder
        self._address = address
        self._trust = trust
        self._peers = Peers(trust)
        self._held: dict[str, _Held] = {}
        self._unwatched: dict[str, Mailbox[pb.KvPart]] = {}

    async def prefill(self, backend: Backend, message: workers_pb2.PrefillRequest, stream: Stream) -> None:
        """Serve one Prefill. The channel cancels this coroutine when the router cancels the stream."""
        request = wire.request_from_wire(message.request)
        check_request(request, backend.info)
        has_source = message.HasField("kv_source")
        if has_source and (request.params.scores_prompt or not 0 < message.source_tokens < len(request.prompt_ids)):
            raise InvalidRequestError("a KV source must hold only the start of a prompt, and that cannot be scored")

        handoff_id = uuid.uuid4().hex
        release = AsyncExitStack()
        parts: Mailbox[pb.KvPart] = Mailbox()
        async with self._offering_early(backend, handoff_id, parts, stream) as offer_early:
            with self._peers.open(message.kv_source, backend.arithmetic) if has_source else nullcontext() as kv:
                prefix = Prefix(kv, message.source_tokens, stream.release_kv) if kv else None
                plan = PrefillPlan(prefix, offer_early if message.offers_early else None, message.is_cached_prefix)
                handoff = await release.enter_async_context(backend.prefill(request, stream.send, plan))
            self._held[handoff_id] = _Held(handoff.kv, release)
            async with self._holding(handoff_id):
                parts.close()
                stream.send_event(handoff=self._to_wire(backend, handoff_id, handoff))
                await _until_cancelled()

    @asynccontextmanager
    async def _offering_early(
        self, backend: Backend, handoff_id: str, parts: Mailbox[pb.KvPart], stream: Stream
    ) -> AsyncIterator[Callable[[KvOffer | None], Awaitable[None]]]:
        """Yields what takes each part, or None to withdraw them all. Parts can be fetched until the block ends."""
        numbers = itertools.count()

        async def offer_early(offer: KvOffer | None) -> None:
            if offer is None:
                parts.close(NotFoundError("the prompt was preempted"))
                return
            number = next(numbers)
            part_id = f"{handoff_id}/{number}"
            self._held[part_id] = _Held(offer, AsyncExitStack())
            await offered.enter_async_context(self._holding(part_id))
            parts.put([pb.KvPart(handoff_id=part_id, opaque=offer.opaque, num_blocks=offer.num_blocks)])
            if not number:
                self._unwatched[handoff_id] = parts
                stream.send_event(early_source=self._source(backend, handoff_id, b""))

        async with AsyncExitStack() as offered:
            offered.callback(self._unwatched.pop, handoff_id, None)
            offered.callback(parts.close)
            yield offer_early

    def _source(self, backend: Backend, handoff_id: str, opaque: bytes) -> pb.KvSource:
        return pb.KvSource(
            address=self._address,
            handoff_id=handoff_id,
            opaque=opaque,
            signature=self._trust.sign(self._address.encode(), handoff_id.encode(), opaque),
            arithmetic=wire.arithmetic_to_wire(backend.arithmetic),
        )

    def _to_wire(self, backend: Backend, handoff_id: str, handoff: Handoff) -> workers_pb2.Handoff:
        return workers_pb2.Handoff(
            first_tokens=map(wire.sample_to_wire, handoff.first_tokens),
            kv_source=self._source(backend, handoff_id, handoff.kv.opaque),
            cached_tokens=handoff.num_cached,
        )

    @rpc.handler
    async def WatchKv(self, message: pb.WatchKvRequest, context: rpc.Context) -> None:
        if (unsent := self._unwatched.pop(message.handoff_id, None)) is None:
            raise NotFoundError("the early source is gone, or has a reader")
        async for parts in unsent:
            for part in parts:
                await context.write(part)

    @rpc.handler
    async def FetchKv(self, message: pb.FetchKvRequest, context: rpc.Context) -> None:
        # A handoff does not outlive its weights, so its id names their version.
        async with self._holder.using(), self._holding(message.handoff_id) as offer:
            if not offer.is_intact():
                raise NotFoundError("the blocks have been freed")
            if message.hold_only:
                with offer.serving():
                    await context.write(pb.FetchKvResponse())
                    await _until_cancelled()
            first, stop = message.first_block, message.first_block + message.num_blocks
            if not (offer.read and 0 <= first <= stop <= offer.num_blocks):
                raise InvalidRequestError(f"blocks {first} to {stop} are not among the {offer.num_blocks} held")
            reply = pb.FetchKvResponse()
            size = 0
            async with aclosing(offer.read(first, stop)) as blocks:
                async for block in blocks:
                    for header, data in to_frames(block, offer.layout):
                        if size + len(data) > FRAME_BYTES:
                            await context.write(reply)
                            reply = pb.FetchKvResponse()
                            size = 0
                        reply.frames.add(header=header, data=data)
                        size += len(data)
            if not offer.is_intact():
                raise NotFoundError("the blocks were freed while they were read")
            await context.write(reply)

    @asynccontextmanager
    async def _holding(self, handoff_id: str) -> AsyncIterator[KvOffer]:
        if (held := self._held.get(handoff_id)) is None:
            raise NotFoundError("the handoff is no longer held")
        held.num_calls += 1
        try:
            yield held.offer
        finally:
            held.num_calls -= 1
            if not held.num_calls:
                del self._held[handoff_id]
                await held.release.aclose()


async def _until_cancelled() -> None:
    await asyncio.Event().wait()
