"""Clients of the public gRPC service: one that blocks, and one for asyncio."""

import os
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from baton import chat
from baton.chat import Chat
from baton.errors import InvalidRequestError
from baton.outputs import ModelInfo, Piece, RequestOutput, collect
from baton.params import FIELD_NAMES, Prompt, SamplingParams
from baton.requests.builder import LOGITS_CHUNK_SIZE
from baton.transport import rpc, wire
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import BatchStub, InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:8001"
API_KEY_VARIABLE = "BATON_API_KEY"

Messages = Sequence[Mapping[str, Any]] | Chat
WireRequest = pb.GenerateRequest | pb.ChatRequest
Received = tuple[str, list[Piece]]  # one message: its request's id, and its pieces


def generate_request(prompt: Prompt, params: SamplingParams) -> pb.GenerateRequest:
    settings = wire.params_to_wire(params)
    try:
        given: dict[str, Any] = {"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": list(prompt)}}
        return pb.GenerateRequest(params=settings, **given)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"prompt must be text or a list of token ids: {error}") from None


def _settings(params: SamplingParams | None, fields: dict[str, Any], whole: bool) -> SamplingParams:
    if unknown := fields.keys() - FIELD_NAMES:
        raise InvalidRequestError(f"there is no setting {', '.join(map(repr, sorted(unknown)))}")
    params = replace(params or SamplingParams(), **fields)
    if whole and params.return_generation_logits and params.logits_chunk_size is None:
        return replace(params, logits_chunk_size=LOGITS_CHUNK_SIZE)
    return params


def _generation(prompt: Prompt, params: SamplingParams | None, fields: dict[str, Any], whole: bool) -> WireRequest:
    return generate_request(prompt, _settings(params, fields, whole))


def _chat(messages: Messages, params: SamplingParams | None, fields: dict[str, Any], whole: bool) -> WireRequest:
    if not isinstance(messages, Chat):
        options = {name: fields.pop(name) for name in chat.CHECKS if name in fields}
        messages = Chat.parse({"messages": messages} | options)
    return wire.chat_to_wire(messages, _settings(params, fields, whole))


def _whole(messages: list[Received]) -> RequestOutput:
    """Every call is a stream, because a reply may not fit one message."""
    return collect(messages[-1][0], (piece for _, pieces in messages for piece in pieces))


def _model_info(info: pb.ModelInfo) -> ModelInfo:
    return ModelInfo(
        model=info.model,
        vocab_size=info.vocab_size,
        max_model_len=info.max_model_len,
        end_ids=frozenset(info.end_ids),
        weights_version=info.weights_version,
        weights_digest=info.weights_digest,
    )


class _Connected:
    _aio = False

    def __init__(
        self, address: str = DEFAULT_ADDRESS, api_key: str | None = None, tls_ca: str | Path | None = None
    ) -> None:
        """The key defaults to BATON_API_KEY. An address with `grpcs://` turns TLS on, and so does `tls_ca`."""
        key = os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key
        self._channel = rpc.client_channel(address, key, tls_ca, self._aio)
        self._stub = InferenceStub(self._channel)

    def _open(self, request: WireRequest) -> Any:
        start = self._stub.ChatStream if isinstance(request, pb.ChatRequest) else self._stub.GenerateStream
        return rpc.open_call(start(request))


class Client(_Connected):
    """Threads may share one. Settings are a `SamplingParams`, its fields as keywords, or both."""

    def generate(self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any) -> RequestOutput:
        return _whole(list(self._call(_generation(prompt, params, fields, whole=True))))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any
    ) -> Generator[RequestOutput, None, None]:
        """Yield what is new. Closing the iterator cancels the request."""
        return self._news(_generation(prompt, params, fields, whole=False))

    def chat(self, messages: Messages, params: SamplingParams | None = None, **fields: Any) -> RequestOutput:
        """Keywords may also be a chat's options, such as `tools`. Each output has a `message`."""
        return _whole(list(self._call(_chat(messages, params, fields, whole=True))))

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None, **fields: Any
    ) -> Generator[RequestOutput, None, None]:
        return self._news(_chat(messages, params, fields, whole=False))

    def model_info(self) -> ModelInfo:
        with rpc.raising_errors():
            return _model_info(self._stub.GetModelInfo(pb.GetModelInfoRequest()))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _news(self, request: WireRequest) -> Generator[RequestOutput, None, None]:
        with closing(self._call(request)) as messages:  # some Pythons keep a closed generator's variables alive
            for request_id, pieces in messages:
                if pieces:
                    yield collect(request_id, pieces)

    def _call(self, request: WireRequest) -> Generator[Received, None, None]:
        reader = wire.PieceReader()
        with self._open(request) as call:
            for message in call:
                yield message.request_id, reader.read(message)


class AsyncClient(_Connected):
    """As `Client`, with a coroutine for each request. Make it on the event loop that will use it."""

    _aio = True

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any) -> RequestOutput:
        return _whole([each async for each in self._call(_generation(prompt, params, fields, whole=True))])

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield what is new. Closing the iterator, or cancelling its task, cancels the request."""
        return self._news(_generation(prompt, params, fields, whole=False))

    async def chat(self, messages: Messages, params: SamplingParams | None = None, **fields: Any) -> RequestOutput:
        return _whole([each async for each in self._call(_chat(messages, params, fields, whole=True))])

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None, **fields: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        return self._news(_chat(messages, params, fields, whole=False))

    async def model_info(self) -> ModelInfo:
        with rpc.raising_errors():
            return _model_info(await self._stub.GetModelInfo(pb.GetModelInfoRequest()))

    async def answer_row(self, url: str, body: bytes) -> tuple[int, bytes]:
        """The HTTP status and body for a row of a batch file."""
        with rpc.open_call(BatchStub(self._channel).Answer(pb.BatchRow(url=url, body=body))) as call:
            parts = [part async for part in call]
        return parts[0].status_code, b"".join(part.body for part in parts)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _news(self, request: WireRequest) -> AsyncGenerator[RequestOutput, None]:
        async with aclosing(self._call(request)) as messages:
            async for request_id, pieces in messages:
                if pieces:
                    yield collect(request_id, pieces)

    async def _call(self, request: WireRequest) -> AsyncGenerator[Received, None]:
        reader = wire.PieceReader()
        with self._open(request) as call:
            async for message in call:
                yield message.request_id, reader.read(message)
