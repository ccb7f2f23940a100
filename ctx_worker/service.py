"""The context worker's service.

A Prefill computes a prompt, and answers with a handoff: the first tokens, and the id of a lease on the prompt's blocks.
It does not run the stop criteria on those tokens. The generation worker does, and then pulls the blocks that it lacks,
with `FetchKv`.

What frees the blocks: a lease is held by its Prefill and by each open `FetchKv`. When the last of them ends, `_holding`
leaves the backend's `prefill`, which calls `Engine.abort`, and `Jobs.end` frees the blocks. The router cancels the
Prefill once the KV has arrived, or when the client leaves (`router/attempt.py`). The end of the router's channel
cancels it too (`baton/worker/channel.py`). So a lost client, router or peer strands nothing.

There are two exceptions. The engine may revoke an early lease or a prefix's while it is held (`Lease` in
`baton/engine/core/jobs.py`), so every read checks afterwards that its blocks stayed intact. And TensorRT-LLM frees a
computed prompt only when it is pulled, or after a timeout (`baton/trtllm/backend.py`).

A long prompt's lease can be read early. `WatchKv` then tells how many of its blocks are ready.

A generation worker serves a Prefill too. In a conversation, only it has the KV of the last reply, so it leases that to
the context worker as the start of the next prompt.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from functools import partial

from baton.concurrency import Mailbox
from baton.errors import InvalidRequestError, NotFoundError
from baton.transport import rpc, wire
from baton.transport.tensors import FRAME_BYTES, to_frames
from baton.transport.trust import Trust
from baton.v1 import kv_pb2 as pb
from baton.v1 import workers_pb2
from baton.worker.backend import Backend, KvOffer, PrefillPlan, Prefix
from baton.worker.channel import BackendHolder, Stream
from baton.worker.fetch import Peers, signature_of


class _OpenLease:
    """The service's side of a lease: its id, the blocks that it has ready, and who holds it.

    The engine's side is `Lease`, in `baton/engine/core/jobs.py`.
    """

    def __init__(self, leases: dict[str, "_OpenLease"], on_first_blocks: Callable[[str], None]) -> None:
        self.id = uuid.uuid4().hex
        self.ready = KvOffer(b"")
        self.progress: Mailbox[pb.KvProgress] = Mailbox()
        self.is_watched = False
        self.num_holders = 0
        self.exit_stack = AsyncExitStack()  # closing it leaves the backend's `prefill`, which frees the blocks
        self._leases = leases
        self._on_first_blocks = on_first_blocks
        leases[self.id] = self

    def offer(self, offer: KvOffer) -> None:
        """Let a reader have the blocks that are ready so far."""
        if not self.ready.num_blocks:
            self._on_first_blocks(self.id)
        self.ready = offer
        self.progress.put([pb.KvProgress(num_blocks=offer.num_blocks, opaque=offer.opaque)])

    def revoke(self) -> None:
        """Fail the early reader. The handoff gets a new id, so no read of the old blocks can pass for a good one."""
        self.progress.close(NotFoundError("the prompt was preempted"))
        del self._leases[self.id]
        self.id = uuid.uuid4().hex
        self._leases[self.id] = self

    async def end(self) -> None:
        del self._leases[self.id]
        self.progress.close(NotFoundError("the handoff is no longer held"))
        await self.exit_stack.aclose()


class ContextService:
    """Owns a worker's leases. The channel calls `prefill`, and other workers call `FetchKv` and `WatchKv`."""

    def __init__(self, holder: BackendHolder, address: str, trust: Trust) -> None:
        self._holder = holder
        self._address = address
        self._trust = trust
        self._peers = Peers(trust)
        self._leases: dict[str, _OpenLease] = {}  # by id

    async def prefill(self, backend: Backend, message: workers_pb2.PrefillRequest, stream: Stream) -> None:
        """Serve one Prefill. The channel cancels this coroutine when the router cancels the stream."""
        request = stream.read_request(message.request, backend)
        has_source = message.HasField("kv_source")
        if has_source and (request.params.scores_prompt or not 0 < message.source_tokens < len(request.prompt_ids)):
            raise InvalidRequestError("a KV source must hold only the start of a prompt, and that cannot be scored")

        lease = _OpenLease(self._leases, partial(self._announce_early, backend, stream))
        async with self._holding(lease.id):
            with self._peers.open(message.kv_source, backend.arithmetic) if has_source else nullcontext() as kv:
                plan = PrefillPlan(
                    prefix=Prefix(kv, message.source_tokens, stream.release_kv) if kv else None,
                    early_reader=lease if message.offers_early else None,
                    is_cached_prefix=message.is_cached_prefix,
                )
                handoff = await lease.exit_stack.enter_async_context(backend.prefill(request, stream.send, plan))
            lease.ready = handoff.kv
            lease.progress.close()
            answer = workers_pb2.Handoff(
                first_tokens=map(wire.sample_to_wire, handoff.first_tokens),
                kv_source=self._source(backend, lease.id, handoff.kv.opaque),
                cached_tokens=handoff.num_cached,
            )
            stream.send_event(handoff=answer)
            await _until_cancelled()

    @asynccontextmanager
    async def _holding(self, lease_id: str) -> AsyncIterator[KvOffer]:
        """Hold a lease, and yield the blocks that it has ready. The last holder to leave frees them."""
        if (lease := self._leases.get(lease_id)) is None:
            raise NotFoundError("the handoff is no longer held")
        lease.num_holders += 1
        try:
            yield lease.ready
        finally:
            lease.num_holders -= 1
            if not lease.num_holders:
                await lease.end()

    def _announce_early(self, backend: Backend, stream: Stream, lease_id: str) -> None:
        stream.send_event(early_source=self._source(backend, lease_id, b""))

    def _source(self, backend: Backend, lease_id: str, opaque: bytes) -> pb.KvSource:
        source = pb.KvSource(
            address=self._address,
            handoff_id=lease_id,
            opaque=opaque,
            arithmetic=wire.arithmetic_to_wire(backend.arithmetic),
        )
        source.signature = signature_of(source, self._trust)
        return source

    @rpc.handler
    async def WatchKv(self, message: pb.WatchKvRequest, context: rpc.Context) -> None:
        lease = self._leases.get(message.handoff_id)
        if lease is None or lease.is_watched:
            raise NotFoundError("the early source is gone, or has a reader")
        lease.is_watched = True
        async for progress in lease.progress:
            await context.write(progress[-1])  # it includes the blocks of the others

    @rpc.handler
    async def FetchKv(self, message: pb.FetchKvRequest, context: rpc.Context) -> None:
        # A lease does not outlive its weights, so the request need not name their version.
        async with self._holder.using(), self._holding(message.handoff_id) as offer:
            if not offer.is_intact():
                raise NotFoundError("the blocks have been freed")
            if message.hold_only:
                with offer.serving():
                    await context.write(pb.FetchKvResponse())
                    await _until_cancelled()
            await _send_blocks(offer, message.first_block, message.first_block + message.num_blocks, context)


async def _send_blocks(offer: KvOffer, first: int, stop: int, context: rpc.Context) -> None:
    """Send blocks in messages of about 1 MiB. The last goes only if they are still intact, so the reader can tell."""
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


async def _until_cancelled() -> None:
    await asyncio.Event().wait()
