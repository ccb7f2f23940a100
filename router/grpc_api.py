"""The gRPC front door."""

from collections.abc import Callable, Iterable

from baton import rpc, wire
from baton.chat import Chat
from baton.errors import InvalidRequestError
from baton.outputs import Piece, join_deltas
from baton.params import SamplingParams
from baton.requests import Request
from baton.v1 import inference_pb2 as pb
from router.chat.reader import MessageReader
from router.intake import run_sized
from router.service import Router

_MAX_UNARY_LOGIT_BYTES = 3 * 2**20  # clients refuse messages past 4 MiB by default

Read = Callable[[Iterable[Piece]], list[Piece]]


def _read_prompt(message: pb.GenerateRequest) -> tuple[str | list[int], SamplingParams]:
    prompt = message.token_ids.ids[:] if message.HasField("token_ids") else message.text
    return prompt, wire.params_from_wire(message.params)


def _read_chat(message: pb.ChatRequest) -> tuple[Chat, SamplingParams]:
    return wire.chat_from_wire(message), wire.params_from_wire(message.params)


class InferenceService:
    def __init__(self, router: Router) -> None:
        self._router = router

    @rpc.handler
    async def Generate(self, message: pb.GenerateRequest | pb.ChatRequest, context: rpc.Context) -> pb.GenerateResponse:
        (request, read), info = await self._build(message, streaming=False), self._router.intake.info
        if 4 * info.vocab_size * request.num_logit_rows(info.max_model_len) > _MAX_UNARY_LOGIT_BYTES:
            raise InvalidRequestError("these logits may not fit one message: call GenerateStream or ChatStream")
        async with self._router.generate([request], context.time_remaining()) as reply:
            pieces = [piece async for batch in reply for _, piece in batch]
        whole = pb.GenerateResponse()
        for part in wire.pieces_to_wire(read(join_deltas(pieces)), request.id):
            whole.MergeFrom(part)
        return whole

    @rpc.handler
    async def GenerateStream(self, message: pb.GenerateRequest | pb.ChatRequest, context: rpc.Context) -> None:
        request, read = await self._build(message, streaming=True)
        async with self._router.generate([request], context.time_remaining()) as reply:
            async for batch in reply:
                for part in wire.pieces_to_wire(read(join_deltas(piece for _, piece in batch)), request.id):
                    await context.write(part)

    Chat, ChatStream = Generate, GenerateStream

    @rpc.handler
    async def GetModelInfo(self, message: pb.GetModelInfoRequest, context: rpc.Context) -> pb.ModelInfo:
        info = self._router.intake.info
        return pb.ModelInfo(
            model=info.model, vocab_size=info.vocab_size, max_model_len=info.max_model_len, end_ids=sorted(info.end_ids)
        )

    async def _build(self, message: pb.GenerateRequest | pb.ChatRequest, streaming: bool) -> tuple[Request, Read]:
        intake, size = self._router.intake, message.ByteSize()
        intake.check_model(message.model if message.HasField("model") else None)
        if isinstance(message, pb.GenerateRequest):
            return await intake.build(*await run_sized(size, _read_prompt, message), streaming), list
        chat = await intake.build_chat(*await run_sized(size, _read_chat, message), streaming, size)
        return chat.request, MessageReader(chat).read
