"""The generation worker's service.

Decode is the one way in, for a handoff, an unsplit request and a recovery alike. It first runs the stop criteria on the
known tokens, and replies with the result, which is called the verdict. Only if a sequence still lives does the backend
reserve blocks, pull the KV that exists, compute the rest and decode.

The router may open a Decode early, while a long prompt is still being computed. The worker then pulls the prompt's
blocks as they are ready, and gives its verdict when the handoff arrives.
"""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice

from baton.errors import InvalidRequestError
from baton.models.tokenizer import Tokenizer
from baton.outputs import ChoiceDelta, Sample
from baton.requests.beams import BeamSearch
from baton.requests.builder import Request, check_vocabulary
from baton.requests.choices import IndependentChoices, Search, StopCriteria
from baton.transport import wire
from baton.transport.trust import Trust
from baton.v1 import workers_pb2 as pb
from baton.worker.backend import Backend, Decode
from baton.worker.channel import Stream
from baton.worker.fetch import Peers

_REPLAYING = ThreadPoolExecutor(1, "replay")
_SLICE_TOKENS = 256
_SLICES_PER_TURN = 8  # a recovery then gives way to the others


class GenerationService:
    """Owns the channels to the workers that this one pulls KV from. The router's channel calls `decode`."""

    def __init__(self, trust: Trust) -> None:
        self._peers = Peers(trust)

    async def decode(self, backend: Backend, message: pb.DecodeRequest, stream: Stream) -> None:
        """Serve one Decode. The channel cancels this coroutine when the router cancels the stream."""
        request = stream.read_request(message.request, backend)
        if not message.HasField("early_source"):
            await self._decode(backend, backend.decode, request, message, stream)
            return
        with self._peers.open(message.early_source, backend.arithmetic) as kv:
            async with backend.import_early(request, kv, stream) as decode:
                await self._decode(backend, decode, request, pb.DecodeRequest(handoff=await stream.handoff), stream)

    async def _decode(
        self, backend: Backend, decode: Decode, request: Request, message: pb.DecodeRequest, stream: Stream
    ) -> None:
        """Send the verdict on the known tokens, and call `decode` if a sequence lives on."""
        info = backend.info
        handoff = message.handoff
        known = [wire.sample_from_wire(sample) for sample in handoff.first_tokens]
        if not all(0 <= sample.token_id < info.vocab_size for sample in known):
            raise InvalidRequestError("a known token is outside the vocabulary")
        has_source = handoff.HasField("kv_source")
        if has_source and not known:
            raise InvalidRequestError("a KV source needs the first tokens that came with it")
        is_decoding = False
        with self._peers.open(handoff.kv_source, backend.arithmetic) if has_source else nullcontext() as kv:
            try:
                verdict = judge(request, known, info.end_ids, info.max_model_len, backend.tokenizer)
                stream.send([*verdict.deltas])
                if message.known_choices:
                    await _send_off_the_loop(replay(verdict.search, message.known_choices, info.vocab_size), stream)
                if verdict.search.live:
                    is_decoding = True
                    await decode(request, verdict.search, kv, stream)
            finally:
                if kv and not is_decoding:
                    backend.decline(request, kv)


@dataclass(frozen=True)
class Verdict:
    search: Search  # its live sequences are all that is left to decode
    deltas: list[ChoiceDelta]


def judge(
    request: Request, known: list[Sample], end_ids: frozenset[int], max_model_len: int | None, tokenizer: Tokenizer
) -> Verdict:
    """Start a request's search, and run the stop criteria on a handoff's first tokens. This needs no model."""
    params = request.params
    for sample in known:
        if params.use_beam_search and (sample.choice != 0 or sample.score is None):
            raise InvalidRequestError("a beam search's known tokens must be its first candidates, with their scores")
        if not 0 <= sample.choice < params.width:
            raise InvalidRequestError(f"a known token is for choice {sample.choice} of {params.width}")
    kind = BeamSearch if params.use_beam_search else IndependentChoices
    search = kind(request, StopCriteria.of(request, end_ids, max_model_len), tokenizer)
    return Verdict(search, search.advance(known) if known else [])


def replay(search: Search, known: Sequence[pb.KnownChoice], vocab_size: int) -> Iterator[ChoiceDelta]:
    """Judge a recovery's known tokens, which can be many. Each step of the iterator takes a few milliseconds."""
    if not isinstance(search, IndependentChoices):
        raise InvalidRequestError("a beam search starts over, so it has no known choices")
    for each in known:
        if not 0 <= each.index < len(search.choices) or len(each.logprobs) not in (0, len(each.token_ids)):
            raise InvalidRequestError(f"the known choice {each.index} is none of the request's, or lacks logprobs")
        choice = search.choices[each.index]
        for start in range(0, len(each.token_ids), _SLICE_TOKENS):
            token_ids = each.token_ids[start : start + _SLICE_TOKENS]
            check_vocabulary("a known choice", token_ids, vocab_size)
            if choice.finish is None:
                yield choice.replay(token_ids, each.logprobs[start : start + _SLICE_TOKENS], search.criteria)


async def _send_off_the_loop(deltas: Iterator[ChoiceDelta], stream: Stream) -> None:
    """Recoveries take turns in one thread, so neither heartbeats nor other streams wait for a long one."""
    loop = asyncio.get_running_loop()
    while some := await loop.run_in_executor(_REPLAYING, list, islice(deltas, _SLICES_PER_TURN)):
        stream.send([*some])
