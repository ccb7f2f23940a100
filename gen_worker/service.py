"""The generation worker's service.

Decode is the one way in, for a handoff, an unsplit request and a recovery alike. It first judges the known tokens, and
replies with that verdict. Only if a sequence still lives does the backend reserve blocks, pull the KV that exists,
compute the rest and decode.

The router may open a Decode early, while a long prompt is still being computed. The worker then pulls the prompt's
blocks as they are ready, and gives its verdict when the handoff arrives.
"""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from itertools import islice

from baton.errors import BatonError, InvalidRequestError
from baton.gen_worker.verdict import judge, replay
from baton.outputs import ChoiceDelta
from baton.requests.builder import Request, check_request
from baton.transport import wire
from baton.transport.trust import Trust
from baton.v1 import kv_pb2
from baton.v1 import workers_pb2 as pb
from baton.worker.backend import Backend
from baton.worker.channel import Stream
from baton.worker.fetch import Peers

_REPLAYING = ThreadPoolExecutor(1, "replay")
_SLICES_PER_TURN = 8


class GenerationService:
    def __init__(self, trust: Trust) -> None:
        self._peers = Peers(trust)

    async def decode(self, backend: Backend, message: pb.DecodeRequest, stream: Stream) -> None:
        """Serve one Decode. The channel cancels this coroutine when the router cancels the stream."""
        request = wire.request_from_wire(message.request)
        check_request(request, backend.info)
        if not message.HasField("early_source"):
            await self._decode(backend, request, message, stream)
            return
        pulling = asyncio.create_task(self._pull_early(backend, request, message.early_source))
        try:
            await self._decode(backend, request, pb.DecodeRequest(handoff=await stream.handoff), stream)
        finally:
            pulling.cancel()
            await asyncio.wait([pulling])

    async def _pull_early(self, backend: Backend, request: Request, source: kv_pb2.KvSource) -> None:
        with suppress(BatonError), self._peers.open(source, backend.arithmetic) as kv:  # the handoff brings the rest
            await backend.receive_early(request, kv)

    async def _decode(self, backend: Backend, request: Request, message: pb.DecodeRequest, stream: Stream) -> None:
        info = backend.info
        handoff = message.handoff
        known = [wire.sample_from_wire(sample) for sample in handoff.first_tokens]
        if not all(0 <= sample.token_id < info.vocab_size for sample in known):
            raise InvalidRequestError("a known token is outside the vocabulary")
        has_source = handoff.HasField("kv_source")
        if has_source and not known:
            raise InvalidRequestError("a KV source needs the first tokens that came with it")
        decoding = False
        with self._peers.open(handoff.kv_source, backend.arithmetic) if has_source else nullcontext() as kv:
            try:
                verdict = judge(request, known, info.end_ids, info.max_model_len, backend.tokenizer)
                stream.send([*verdict.deltas])
                if message.known_choices:
                    await _send_off_the_loop(replay(verdict.search, message.known_choices, info.vocab_size), stream)
                if decoding := bool(verdict.search.live):
                    await backend.decode(request, verdict.search, kv, stream)
            finally:
                if kv and not decoding:
                    backend.decline(request, kv)


async def _send_off_the_loop(deltas: Iterator[ChoiceDelta], stream: Stream) -> None:
    """Recoveries take turns in one thread, so neither heartbeats nor other streams wait for a long one."""
    loop = asyncio.get_running_loop()
    while some := await loop.run_in_executor(_REPLAYING, list, islice(deltas, _SLICES_PER_TURN)):
        stream.send([*some])
