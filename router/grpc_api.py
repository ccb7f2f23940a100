"""The gRPC front door."""

from collections.abc import Callable, Iterable
from typing import Any

import grpc

from baton import rpc, wire
from baton.chat import Chat
from baton.errors import InvalidRequestError
from baton.outputs import Piece, join_deltas
from baton.params import SamplingParams
from baton.requests import Request
from baton.v1 import inference_pb2 as pb
from router.chat.reader import MessageReader
from router.grpc_parsing import load
from router.intake import run_sized
from router.service import Router

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_MAX_UNARY_LOGIT_BYTES = 3 * 2**20  # clients refuse messages past 4 MiB by default

Read = Callable[[Iterable[Piece]], list[Piece]]


def _read_prompt(data: bytes) -> tuple[str | None, str | list[int], SamplingParams]:
    message = load(pb.GenerateRequest, data)
    prompt = wire.to_list(message.token_ids.ids) if message.HasField("token_ids") else message.text
    return message.model if message.HasField("model") else None, prompt, wire.params_from_wire(message.params)


def _read_chat(data: bytes) -> tuple[str | None, Chat, SamplingParams]:
    message = load(pb.ChatRequest, data)
    model = message.model if message.HasField("model") else None
    return model, wire.chat_from_wire(message), wire.params_from_wire(message.params)


class InferenceService:
    """Its calls take bytes, since gRPC would parse a request of any size on the event loop."""

    def __init__(self, router: Router) -> None:
        self._router, self._intake = router, router.intake

    def add_to(self, server: grpc.aio.Server) -> None:
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        write = pb.GenerateResponse.SerializeToString
        calls: dict[str, Any] = {
            "Generate": unary(self.Generate, response_serializer=write),
            "GenerateStream": stream(self.GenerateStream, response_serializer=write),
            "Chat": unary(self.Chat, response_serializer=write),
            "ChatStream": stream(self.ChatStream, response_serializer=write),
            "GetModelInfo": unary(self.GetModelInfo, response_serializer=pb.ModelInfo.SerializeToString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, calls)])

    @rpc.handler
    async def Generate(self, data: bytes, context: rpc.Context) -> pb.GenerateResponse:
        return await self._whole(*await self._build(data, streaming=False), context)

    @rpc.handler
    async def GenerateStream(self, data: bytes, context: rpc.Context) -> None:
        await self._stream(*await self._build(data, streaming=True), context)

    @rpc.handler
    async def Chat(self, data: bytes, context: rpc.Context) -> pb.GenerateResponse:
        return await self._whole(*await self._build_chat(data, streaming=False), context)

    @rpc.handler
    async def ChatStream(self, data: bytes, context: rpc.Context) -> None:
        await self._stream(*await self._build_chat(data, streaming=True), context)

    @rpc.handler
    async def GetModelInfo(self, data: bytes, context: rpc.Context) -> pb.ModelInfo:
        info = self._intake.info
        return pb.ModelInfo(
            model=info.model, vocab_size=info.vocab_size, max_model_len=info.max_model_len, end_ids=sorted(info.end_ids)
        )

    async def _build(self, data: bytes, streaming: bool) -> tuple[Request, Read]:
        with self._intake.reading(len(data)):
            model, prompt, params = await run_sized(len(data), _read_prompt, data)
            self._intake.check_model(model)
            return await self._intake.build(prompt, params, streaming), list

    async def _build_chat(self, data: bytes, streaming: bool) -> tuple[Request, Read]:
        with self._intake.reading(len(data)):
            model, conversation, params = await run_sized(len(data), _read_chat, data)
            self._intake.check_model(model)
            chat = await self._intake.build_chat(conversation, params, streaming, len(data))
        return chat.request, MessageReader(chat).read

    async def _whole(self, request: Request, read: Read, context: rpc.Context) -> pb.GenerateResponse:
        info = self._intake.info
        if 4 * info.vocab_size * request.num_logit_rows(info.max_model_len) > _MAX_UNARY_LOGIT_BYTES:
            raise InvalidRequestError("these logits may not fit one message: call GenerateStream or ChatStream")
        async with self._router.generate([request], context.time_remaining()) as reply:
            pieces = [piece async for batch in reply for _, piece in batch]
        whole = pb.GenerateResponse()
        for part in wire.pieces_to_wire(read(join_deltas(pieces)), request.id):
            whole.MergeFrom(part)
        return whole

    async def _stream(self, request: Request, read: Read, context: rpc.Context) -> None:
        async with self._router.generate([request], context.time_remaining()) as reply:
            async for batch in reply:
                for part in wire.pieces_to_wire(read(join_deltas(piece for _, piece in batch)), request.id):
                    await context.write(part)
