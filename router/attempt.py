"""One attempt at a request, on the workers that the queue chose for it.

1. A Prefill on the context worker computes the prompt, and answers with a handoff: the first tokens and a KV source.
2. A Decode on the generation worker judges those tokens, pulls the KV from the context worker, and streams the rest.
3. The attempt cancels the Prefill once the KV has arrived. That frees the prompt's blocks on the context worker.

An unsplit request and a recovery have only the Decode. Two things make a split request faster. If the generation worker
has more of the prompt cached than the context worker, a Prefill there first offers that part. And if a long prompt's KV
has to cross a network, the Decode opens early and pulls the KV while it is being computed.

However the attempt ends, it cancels every stream that is still open. So the workers free all that they hold for a
request whose client has left.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from baton.concurrency import run_sized
from baton.errors import BatonError
from baton.outputs import Piece
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.router.metrics.tracing import Trace
from baton.router.reply import KnownTokens, Stitcher
from baton.router.scheduling.admission import Admission, Ticket
from baton.router.workers import SilenceError, Stream, Worker
from baton.transport import wire
from baton.v1 import workers_pb2 as pb


@dataclass(frozen=True)
class Fault:
    """The worker on which an attempt failed."""

    worker: Worker
    may_be_caused: bool  # by this request; false if the worker was lost before the request reached it


class Attempt:
    """Owns one request's streams on its workers. A flight makes one for each attempt, and runs it once."""

    def __init__(
        self,
        ticket: Ticket,
        *,
        weights_id: str | None,
        stitcher: Stitcher,
        trace: Trace,
        on_output: Callable[[list[Piece]], None],
    ) -> None:
        self._ticket = ticket
        self._route = ticket.route
        self._weights_id = weights_id
        self._stitcher = stitcher
        self._trace = trace
        self.on_output = on_output  # the channel calls it directly, so no task wakes here for a token
        self._events: asyncio.Queue[tuple[Stream, pb.Event | BatonError]] = asyncio.Queue()
        self._streams: dict[Stream, Fault] = {}  # each with whom to blame if it fails
        self._exporting: set[Stream] = set()  # the Prefills that have answered, and now only hold their KV
        self.fault: Fault | None = None

    def on_event(self, stream: Stream, event: pb.Event | BatonError) -> None:
        self._events.put_nowait((stream, event))

    async def run(self, known: list[KnownTokens]) -> None:
        """Carry the reply from its `known` tokens to its end. If that fails on a worker, `fault` names the worker."""
        request = self._ticket.request
        id_lists = [request.params.allowed_token_ids or (), *(each.token_ids for each in known)]
        message = await run_sized(sum(map(len, id_lists)), _decode_request, request, known)
        generation = self._route.generation
        try:
            if self._route.context:
                await self._run_split(self._route.context, message)
            else:
                self._trace.begin("decode" if known else "prefill", generation.member.id)
                self._open(generation, decode=message)
                await self._follow_decode(prefill=None, counts_cached=not known)
        finally:
            for stream in self._streams:
                stream.cancel()

    async def _run_split(self, context: Worker, decode_request: pb.DecodeRequest) -> None:
        generation = self._route.generation
        self._trace.begin("prefill", context.member.id)
        prefill_request = pb.PrefillRequest(request=decode_request.request, offers_early=self._route.is_early)
        prefix, num_recomputed = await self._offer_cached_prefix(prefill_request)
        prefill = self._open(context, prefill=prefill_request)
        early_decode = None
        while not (event := await self._next_event(prefill)).HasField("handoff"):
            if prefix and event.kv_released:
                self._close(prefix)
            elif event.HasField("early_source"):
                decode_request.early_source.CopyFrom(event.early_source)
                early_decode = self._open(generation, decode=decode_request)
        self._exporting.add(prefill)
        if prefix:
            self._close(prefix)
        Admission.release_context(self._ticket)
        self._stitcher.prompt_computed(max(event.handoff.cached_tokens - num_recomputed, 0))

        self._trace.begin("transfer", generation.member.id)
        if early_decode:
            early_decode.send_handoff(event.handoff)
        else:
            decode_request.handoff.CopyFrom(event.handoff)
            self._open(generation, decode=decode_request)
        await self._follow_decode(prefill, counts_cached=True)

    async def _offer_cached_prefix(self, prefill_request: pb.PrefillRequest) -> tuple[Stream | None, int]:
        """Have the generation worker offer the start of the prompt, and make that the source of `prefill_request`.

        Returns the stream that holds the KV, and how many of its tokens were no longer cached and had to be computed.
        """
        num_tokens = self._route.num_prefix_tokens
        if not num_tokens:
            return None, 0
        start = _start_of(prefill_request.request, num_tokens)
        stream = self._open(self._route.generation, prefill=pb.PrefillRequest(request=start, is_cached_prefix=True))
        handoff = (await self._next_event(stream)).handoff
        self._exporting.add(stream)
        prefill_request.kv_source.CopyFrom(handoff.kv_source)
        prefill_request.source_tokens = num_tokens
        return stream, num_tokens - handoff.cached_tokens

    async def _follow_decode(self, prefill: Stream | None, counts_cached: bool) -> None:
        """Wait for the end of the Decode. Its tokens go to `on_output` meanwhile."""
        while not (event := await self._next_event()).HasField("end"):
            if prefill and event.kv_released:
                self._close(prefill)
            if counts_cached and event.HasField("cached_tokens"):
                self._stitcher.prompt_computed(event.cached_tokens)
            self._trace.begin("decode", self._route.generation.member.id)

    async def _next_event(self, source: Stream | None = None) -> pb.Event:
        """Return the next event, of `source` if one is given. Raise the error of any stream that the reply needs."""
        while True:
            stream, event = await self._events.get()
            if stream not in self._streams:
                continue
            if isinstance(event, pb.Event):
                if source in (None, stream):
                    return event
            # If the worker that holds the KV has died, its peer's pull fails and that peer computes the prompt itself.
            # If it is only silent, the pull would hang.
            elif stream not in self._exporting or isinstance(event, SilenceError):
                self.fault = self._streams[stream]
                raise event

    def _open(self, worker: Worker, **command: Any) -> Stream:
        try:
            stream = worker.open(self, self._weights_id, **command)
        except BatonError:
            self.fault = Fault(worker, may_be_caused=False)
            raise
        self._streams[stream] = Fault(worker, may_be_caused=worker.is_responsive)
        return stream

    def _close(self, stream: Stream) -> None:
        stream.cancel()
        self._streams.pop(stream, None)


def _decode_request(request: Request, known: list[KnownTokens]) -> pb.DecodeRequest:
    choices = (pb.KnownChoice(index=index, token_ids=ids, logprobs=logprobs) for index, ids, logprobs in known)
    return pb.DecodeRequest(request=wire.request_to_wire(request), known_choices=choices)


def _start_of(request: pb.WorkerRequest, num_tokens: int) -> pb.WorkerRequest:
    """Make a request for nothing but the KV of a prompt's first tokens."""
    given = request.params
    params = SamplingParams(temperature=0, seed=0, cache_salt=given.cache_salt or None, priority=given.priority)
    return pb.WorkerRequest(
        request_id=request.request_id,
        prompt_token_ids=request.prompt_token_ids[:num_tokens],
        params=wire.params_to_wire(params),
        adapter=request.adapter,
    )
