"""The gRPC front door."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import grpc

from baton.chat import Chat
from baton.errors import BatonError, InvalidRequestError
from baton.outputs import Piece, join_deltas
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.router.chat.reader import MessageReader
from baton.router.grpc.parsing import load
from baton.router.intake.sizes import run_sized, weight
from baton.router.service import Router, call_id_of
from baton.transport import rpc, wire
from baton.v1 import inference_pb2 as pb

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_MAX_UNARY_LOGIT_BYTES = 3 * 2**20  # clients refuse messages past 4 MiB by default

Read = Callable[[Iterable[Piece]], list[Piece]]


class _Unparsed(NamedTuple):
    """What a call gets, since gRPC would parse a request of any size on the event loop."""

    kind: type[pb.GenerateRequest | pb.ChatRequest]
    data: bytes

    def parse(self) -> tuple[str | None, str | list[int] | Chat, SamplingParams]:
        """The model that it names, what to continue, and the settings."""
        message = load(self.kind, self.data)
        if isinstance(message, pb.ChatRequest):
            source: str | list[int] | Chat = wire.chat_from_wire(message)
        else:
            source = wire.to_list(message.token_ids.ids) if message.HasField("token_ids") else message.text
        return message.model if message.HasField("model") else None, source, wire.params_from_wire(message.params)


def call_id_in(context: rpc.Context) -> str:
    return call_id_of(next((value for key, value in context.invocation_metadata() if key == "x-request-id"), None))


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
            "GetModelInfo": unary(self.GetModelInfo, response_serializer=pb.ModelInfo.SerializeToString),
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, calls)])

    @rpc.handler
    async def Generate(self, message: _Unparsed, context: rpc.Context) -> pb.GenerateResponse:
        call_id = call_id_in(context)
        request, read = await self._build(message, call_id, streaming=False)
        async with self._router.generate([request], context.time_remaining(), call_id) as reply:
            pieces = [piece async for batch in reply for _, piece in batch]

        def as_one_message() -> pb.GenerateResponse:
            whole = pb.GenerateResponse()
            for part in wire.pieces_to_wire(read(join_deltas(pieces)), request.id):
                whole.MergeFrom(part)
            return whole

        return await run_sized(weight(pieces), as_one_message)

    @rpc.handler
    async def GenerateStream(self, message: _Unparsed, context: rpc.Context) -> None:
        call_id = call_id_in(context)
        request, read = await self._build(message, call_id, streaming=True)
        async with self._router.generate([request], context.time_remaining(), call_id) as reply:
            async for batch in reply:
                for part in wire.pieces_to_wire(read(join_deltas(piece for _, piece in batch)), request.id):
                    await context.write(part)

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
        )

    async def _build(self, message: _Unparsed, call_id: str, streaming: bool) -> tuple[Request, Read]:
        info = self._router.intake.info
        try:
            with self._router.intake.unread.counting() as count:
                count(len(message.data))
                request, read = await self._read(message, streaming)
            if (
                not streaming
                and 4 * info.vocab_size * request.num_logit_rows(info.max_model_len) > _MAX_UNARY_LOGIT_BYTES
            ):
                raise InvalidRequestError("these logits may not fit one message: call GenerateStream or ChatStream")
        except BatonError as error:
            self._router.refused(error, call_id)
            raise
        return request, read

    async def _read(self, message: _Unparsed, streaming: bool) -> tuple[Request, Read]:
        intake = self._router.intake
        size = len(message.data)
        model, source, params = await run_sized(size, message.parse)
        intake.check_model(model)
        if not isinstance(source, Chat):
            (request,) = await intake.build([source], params, streaming)
            return request, list
        chat = await intake.build_chat(source, params, streaming, size)
        return chat.request, MessageReader(chat).read
