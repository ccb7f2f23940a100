"""The gRPC front door's `Inference` service: it builds a call's request, runs it and sends back its pieces."""

import hashlib
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import grpc

from baton.chat import Chat
from baton.concurrency import run_sized
from baton.errors import BatonError, InvalidRequestError
from baton.outputs import ChoiceDelta, Piece, as_text_delta, estimate_size, join_deltas
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.router.chat.reader import MessageReader
from baton.router.grpc.large_requests import LargeRequest
from baton.router.grpc.parsing import load
from baton.router.intake.bodies import Count
from baton.router.reply import Reply
from baton.router.service import Router, call_id_of
from baton.transport import rpc, wire
from baton.v1 import inference_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_MAX_UNARY_LOGIT_BYTES = 3 * 2**20  # clients refuse messages past 4 MiB by default


class _Unparsed(NamedTuple):
    """The bytes of a request. A handler gets these, because gRPC would parse even a huge request on the event loop."""

    kind: type[pb.GenerateRequest | pb.ChatRequest]
    data: bytes

    def parse(self) -> "_Parsed":
        message = load(self.kind, self.data)
        if isinstance(message, pb.ChatRequest):
            source: str | list[int] | Chat = wire.chat_from_wire(message)
        else:
            source = wire.to_list(message.token_ids.ids) if message.HasField("token_ids") else message.text
        # A part of the message would keep all of it in memory, with its images, until the reply ends.
        resumed = deepcopy(message.resume) if message.HasField("resume") else None
        if resumed:
            message.params.seed = resumed.seed
        params = wire.params_from_wire(message.params)
        if resumed and resumed.choices:
            _check_resumed_choices(resumed, params)
        return _Parsed(message.model if message.HasField("model") else None, source, params, resumed)


def _check_resumed_choices(resumed: pb.Resumption, params: SamplingParams) -> None:
    if params.picks_best or params.use_beam_search or params.return_generation_logits:
        raise InvalidRequestError("with beams, best_of or generation logits, a reply resumes without its tokens")
    indices = {choice.index for choice in resumed.choices[: params.width]}
    if len(indices) != len(resumed.choices) or not indices <= set(range(params.width)):
        raise InvalidRequestError(f"resume.choices must each have another index from 0 to {params.width - 1}")
    if params.max_tokens and any(len(choice.token_ids) > params.max_tokens for choice in resumed.choices):
        raise InvalidRequestError("a choice in resume.choices has more than max_tokens")
    if any(len(choice.logprobs) not in (0, len(choice.token_ids)) for choice in resumed.choices):
        raise InvalidRequestError("a choice in resume.choices must have a logprob for each token, or none")


class _Parsed(NamedTuple):
    model: str | None
    source: str | list[int] | Chat  # the prompt, or the conversation
    params: SamplingParams
    resumed: pb.Resumption | None


class _Built(NamedTuple):
    """A call's request, and what is needed to send its reply."""

    request: Request
    reader: MessageReader | None  # only a chat has one
    resumed: pb.Resumption | None

    def responses(self, pieces: Iterable[Piece]) -> Iterable[pb.GenerateResponse]:
        joined = join_deltas(pieces)
        if self.reader:
            joined = self.reader.read(joined)
        return wire.pieces_to_wire(joined, self.request.id)

    def text_response(self, delta: ChoiceDelta) -> pb.GenerateResponse:
        """Return the one message that `responses` would give for a delta that has only text."""
        response = pb.GenerateResponse(request_id=self.request.id)
        choice = response.choices.add(
            index=delta.index, position=delta.position, token_ids=delta.token_ids, text=delta.text
        )
        if self.reader:
            message: Any = self.reader.read_message(delta)
            choice.message.CopyFrom(pb.ChatMessage(**message))
        return response


def _resumption(request: Request, reply: Reply) -> pb.Resumption:
    """Return what a client must send back to resume this reply at another router."""
    pins = reply.pins[0]
    return pb.Resumption(
        seed=request.params.seed,
        weights_version=reply.weights_versions[0],
        weights_id=pins.weights_id,
        adapter_digest=pins.adapter,
        arithmetic_version=pins.reply_key,
        images_digest=_images_digest(request),
        weights_changes=[
            pb.WeightsChange(choice=choice, position=position, weights_version=version)
            for choice, changes in pins.weights_changes.items()
            for position, version in changes.items()
        ],
    )


def _images_digest(request: Request) -> bytes:
    spans = request.image_spans
    return hashlib.sha256(b"".join(span.digest for span in spans)).digest() if spans else b""


async def _received(message: _Unparsed | LargeRequest, count: Count) -> _Unparsed:
    if isinstance(message, LargeRequest):
        return _Unparsed(pb.ChatRequest, await message.read(count))
    count(len(message.data))
    return message


def _header(context: rpc.Context, name: str) -> str:
    return str(next((value for key, value in context.invocation_metadata() if key == name), ""))


def call_id_in(context: rpc.Context) -> str:
    return call_id_of(_header(context, "x-request-id"))


class InferenceService:
    def __init__(self, router: Router) -> None:
        self._router = router

    def add_to(self, server: grpc.aio.Server) -> None:
        unary = grpc.unary_unary_rpc_method_handler
        stream = grpc.unary_stream_rpc_method_handler
        prompt = partial(_Unparsed, pb.GenerateRequest)
        chat = partial(_Unparsed, pb.ChatRequest)
        write = pb.GenerateResponse.SerializeToString
        calls: dict[str, Any] = {
            "Generate": unary(self.Generate, prompt, write),
            "GenerateStream": stream(self.GenerateStream, prompt, write),
            "Chat": unary(self.Generate, chat, write),
            "ChatStream": stream(self.GenerateStream, chat, write),
            "ChatStreamInPieces": grpc.stream_stream_rpc_method_handler(
                self.ChatStreamInPieces, pb.RequestPiece.FromString, write
            ),
            "GetModelInfo": unary(self.GetModelInfo, response_serializer=pb.ModelInfo.SerializeToString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, calls)])

    @rpc.handler
    async def Generate(self, message: _Unparsed, context: rpc.Context) -> pb.GenerateResponse:
        async with self._generating(message, context, streaming=False) as (built, reply):
            pieces = [piece async for batch in reply for _, piece in batch]

        def as_one_message() -> pb.GenerateResponse:
            whole = pb.GenerateResponse()
            for part in built.responses(pieces):
                whole.MergeFrom(part)
            return whole

        return await run_sized(estimate_size(pieces), as_one_message)

    @rpc.handler
    async def GenerateStream(self, message: _Unparsed, context: rpc.Context) -> None:
        await self._stream(message, context)

    @rpc.handler
    async def ChatStreamInPieces(self, pieces: object, context: rpc.Context) -> None:
        await self._stream(LargeRequest(context, self._router.intake.info.takes_images), context)

    async def _stream(self, message: _Unparsed | LargeRequest, context: rpc.Context) -> None:
        sent_weights_id = None
        async with self._generating(message, context, streaming=True) as (built, reply):
            async for batch in reply:
                delta = as_text_delta(batch)
                responses = [built.text_response(delta)] if delta else built.responses(piece for _, piece in batch)
                for response in responses:
                    # The first message says how to resume, and so does the first after each change of weights.
                    if sent_weights_id != reply.pins[0].weights_id:
                        sent_weights_id = reply.pins[0].weights_id
                        response.resume.CopyFrom(_resumption(built.request, reply))
                    await context.write(response)

    @rpc.handler
    async def GetModelInfo(self, data: bytes, context: rpc.Context) -> pb.ModelInfo:
        info = self._router.intake.info
        return pb.ModelInfo(
            model=info.model,
            vocab_size=info.vocab_size,
            max_model_len=info.max_model_len,
            end_ids=sorted(info.end_ids),
            weights_version=self._router.view.weights_version,
            weights_digest=self._router.weights_digest,
            adapters=self._router.view.adapters,
            settings_digest=info.settings_digest,
            arithmetic=self._router.arithmetic,
            takes_images=info.takes_images,
        )

    @asynccontextmanager
    async def _generating(
        self, message: _Unparsed | LargeRequest, context: rpc.Context, streaming: bool
    ) -> AsyncIterator[tuple[_Built, Reply]]:
        call_id = call_id_in(context)
        built = await self._build(message, call_id, streaming)
        timeout_s = context.time_remaining()
        traceparent = _header(context, "traceparent")
        async with self._router.generate([built.request], timeout_s, call_id, traceparent, built.resumed) as reply:
            yield built, reply

    async def _build(self, message: _Unparsed | LargeRequest, call_id: str, streaming: bool) -> _Built:
        info = self._router.intake.info
        try:
            with self._router.intake.unread.counting() as count:
                built = await self._read(await _received(message, count), streaming)
            logit_bytes = 4 * info.vocab_size * built.request.num_logit_rows(info.max_model_len)
            if not streaming and logit_bytes > _MAX_UNARY_LOGIT_BYTES:
                raise InvalidRequestError("these logits may not fit one message: call GenerateStream or ChatStream")
        except BatonError as error:
            self._router.refused(error, call_id)
            if isinstance(message, LargeRequest):
                await message.drop_the_rest()
            raise
        return built

    async def _read(self, message: _Unparsed, streaming: bool) -> _Built:
        intake = self._router.intake
        size = len(message.data)
        model, source, params, resumed = await run_sized(size, message.parse)
        if resumed and any(len(choice.token_ids) > intake.info.max_model_len for choice in resumed.choices):
            raise InvalidRequestError("a choice in resume.choices has more tokens than the model's max_model_len")
        if not isinstance(source, Chat):
            (request,) = await intake.build([source], params, streaming, model)
            return _Built(request, None, resumed)
        chat = await intake.build_chat(source, params, streaming, size, model)
        if resumed and resumed.images_digest != _images_digest(chat.request):
            raise InvalidRequestError("the reply cannot be resumed, because it began with other images")
        return _Built(chat.request, MessageReader(chat), resumed)
