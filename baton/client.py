"""Clients of the public gRPC service: one that blocks, and one for asyncio."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, aclosing, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from baton import chat, checks
from baton.chat import Chat
from baton.errors import InvalidRequestError, UnavailableError
from baton.outputs import ModelInfo, Piece, RequestOutput, as_unstreamed, collect
from baton.params import FIELD_NAMES, Prompt, SamplingParams
from baton.requests.builder import LOGITS_CHUNK_SIZE
from baton.transport import rpc, wire
from baton.transport.images.large_requests import MAX_WHOLE_BYTES, open_large_request
from baton.transport.images.local import has_local_images, read_local_images
from baton.transport.resuming import Resumer, Routers, WireRequest
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import BatchStub, InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:8001"
API_KEY_VARIABLE = "BATON_API_KEY"

Messages = Sequence[Mapping[str, Any]] | Chat
Received = tuple[str, list[Piece]]  # one message: its request's id, and its pieces

# It has one thread, because many chats may share a Pillow image, which is not safe to save from two threads.
_IMAGE_READER = ThreadPoolExecutor(1, "image-reader")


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
    model = fields.pop("model", None)
    return _for_model(generate_request(prompt, _settings(params, fields, whole)), model)


def _chat(messages: Messages, params: SamplingParams | None, fields: dict[str, Any], whole: bool) -> WireRequest:
    if not isinstance(messages, Chat):
        options = {name: fields.pop(name) for name in chat.CHECKS if name in fields}
        messages = Chat.parse({"messages": read_local_images(messages)} | options)
    model = fields.pop("model", None)
    return _for_model(wire.chat_to_wire(messages, _settings(params, fields, whole)), model)


async def _chat_off_the_loop(
    messages: Messages, params: SamplingParams | None, fields: dict[str, Any], whole: bool
) -> WireRequest:
    """As `_chat`, but a thread reads the files and writes the PNGs, if there are any."""
    if not has_local_images(messages):
        return _chat(messages, params, fields, whole)
    return await asyncio.get_running_loop().run_in_executor(_IMAGE_READER, _chat, messages, params, fields, whole)


def _for_model(request: WireRequest, model: Any) -> WireRequest:
    if model is not None:
        request.model = checks.text(4096)("model", model)
    return request


def _whole(messages: list[Received]) -> RequestOutput:
    """Every call is a stream, because a reply may not fit one message."""
    reply = collect(messages[-1][0], (piece for _, pieces in messages for piece in pieces))
    return replace(reply, outputs=[replace(each, message=as_unstreamed(each.message)) for each in reply.outputs])


def _model_info(info: pb.ModelInfo) -> ModelInfo:
    return ModelInfo(
        model=info.model,
        vocab_size=info.vocab_size,
        max_model_len=info.max_model_len,
        end_ids=frozenset(info.end_ids),
        weights_version=info.weights_version,
        weights_digest=info.weights_digest,
        adapters=dict(info.adapters),
        settings_digest=info.settings_digest,
        arithmetic=dict(info.arithmetic),
        takes_images=info.takes_images,
    )


class _Connected:
    _aio = False

    def __init__(
        self,
        address: str | Sequence[str] = DEFAULT_ADDRESS,
        api_key: str | None = None,
        tls_ca: str | Path | None = None,
    ) -> None:
        """With several routers of one cluster, in a list or between commas, a broken call goes on at another.

        The key defaults to BATON_API_KEY. An address with `grpcs://` turns TLS on, and so does `tls_ca`.
        """
        key = (os.environ.get(API_KEY_VARIABLE) or None) if api_key is None else api_key
        addresses = [each.strip() for each in (address.split(",") if isinstance(address, str) else address)]
        self._channels = [rpc.client_channel(each, key, tls_ca, self._aio) for each in addresses if each]
        if not self._channels:
            raise InvalidRequestError("a client needs the address of a router")
        self._stubs = list(map(InferenceStub, self._channels))
        self._routers = Routers(len(self._channels))

    def _open(self, resumer: Resumer) -> Any:
        index, request = resumer.next_call()
        stub = self._stubs[index]
        if not isinstance(request, pb.ChatRequest):
            return rpc.open_call(stub.GenerateStream(request))
        has_images = any(message.parts for message in request.messages)
        if has_images and len(data := request.SerializeToString()) > MAX_WHOLE_BYTES:
            return open_large_request(stub.ChatStreamInPieces, data, self._aio)
        return rpc.open_call(stub.ChatStream(request))

    @contextmanager
    def _passing_over(self, index: int, is_last: bool) -> Iterator[None]:
        """For a call that is simply made again at the next router."""
        try:
            with rpc.raising_errors():
                yield
        except UnavailableError:
            self._routers.failed(index)
            if is_last:
                raise

    def _in_turn(self) -> Iterator[tuple[int, AbstractContextManager[None]]]:
        for num_left in reversed(range(self._routers.count)):
            index = self._routers.next()
            yield index, self._passing_over(index, is_last=not num_left)


class Client(_Connected):
    """Threads may share one. Settings are a `SamplingParams`, its fields as keywords, or both.

    The keyword `model` picks an adapter.
    """

    def generate(self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any) -> RequestOutput:
        return _whole(list(self._call(_generation(prompt, params, fields, whole=True), whole=True)))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any
    ) -> Generator[RequestOutput, None, None]:
        """Yield what is new. Closing the iterator cancels the request."""
        return self._news(_generation(prompt, params, fields, whole=False))

    def chat(self, messages: Messages, params: SamplingParams | None = None, **fields: Any) -> RequestOutput:
        """Keywords may also be a chat's options, such as `tools`. Each output has a `message`.

        A message's content may list texts and images: OpenAI's parts, a file's bytes, a `Path` or a Pillow image.
        """
        return _whole(list(self._call(_chat(messages, params, fields, whole=True), whole=True)))

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None, **fields: Any
    ) -> Generator[RequestOutput, None, None]:
        return self._news(_chat(messages, params, fields, whole=False))

    def model_info(self) -> ModelInfo:
        for index, trying in self._in_turn():
            with trying:
                info = self._stubs[index].GetModelInfo(pb.GetModelInfoRequest())
                break
        return _model_info(info)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _news(self, request: WireRequest) -> Generator[RequestOutput, None, None]:
        # Some Pythons keep a closed generator's variables alive.
        with closing(self._call(request, whole=False)) as messages:
            for request_id, pieces in messages:
                if pieces:
                    yield collect(request_id, pieces)

    def _call(self, request: WireRequest, whole: bool) -> Generator[Received, None, None]:
        resumer = Resumer(request, self._routers, whole)
        while not resumer.is_complete:
            try:
                with self._open(resumer) as call:
                    for message in call:
                        pieces = resumer.read(message)
                        yield resumer.request_id, pieces
                return
            except UnavailableError as error:
                time.sleep(resumer.pause_after(error))


class AsyncClient(_Connected):
    """As `Client`, with a coroutine for each request. Make it on the event loop that will use it."""

    _aio = True

    async def generate(self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any) -> RequestOutput:
        return _whole([each async for each in self._call(_generation(prompt, params, fields, whole=True), whole=True)])

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield what is new. Closing the iterator, or cancelling its task, cancels the request."""
        return self._news(_generation(prompt, params, fields, whole=False))

    async def chat(self, messages: Messages, params: SamplingParams | None = None, **fields: Any) -> RequestOutput:
        request = await _chat_off_the_loop(messages, params, fields, whole=True)
        return _whole([each async for each in self._call(request, whole=True)])

    def stream_chat(
        self, messages: Messages, params: SamplingParams | None = None, **fields: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        if has_local_images(messages):
            return self._news_with_images(messages, params, fields)
        return self._news(_chat(messages, params, fields, whole=False))

    async def model_info(self) -> ModelInfo:
        for index, trying in self._in_turn():
            with trying:
                info = await self._stubs[index].GetModelInfo(pb.GetModelInfoRequest())
                break
        return _model_info(info)

    async def answer_row(self, url: str, body: bytes) -> tuple[int, bytes]:
        """The HTTP status and body for a row of a batch file."""
        for index, trying in self._in_turn():
            with trying, self._open_row(index, url, body) as call:
                parts = [part async for part in call]
                break
        return parts[0].status_code, b"".join(part.body for part in parts)

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _open_row(self, index: int, url: str, body: bytes) -> AbstractContextManager[Any]:
        stub = BatchStub(self._channels[index])
        if len(body) > MAX_WHOLE_BYTES:
            return open_large_request(stub.AnswerInPieces, body, is_async=True, url=url)
        return rpc.open_call(stub.Answer(pb.BatchRow(url=url, body=body)))

    async def _news_with_images(
        self, messages: Messages, params: SamplingParams | None, fields: dict[str, Any]
    ) -> AsyncGenerator[RequestOutput, None]:
        request = await _chat_off_the_loop(messages, params, fields, whole=False)
        async with aclosing(self._news(request)) as stream:
            async for news in stream:
                yield news

    async def _news(self, request: WireRequest) -> AsyncGenerator[RequestOutput, None]:
        async with aclosing(self._call(request, whole=False)) as messages:
            async for request_id, pieces in messages:
                if pieces:
                    yield collect(request_id, pieces)

    async def _call(self, request: WireRequest, whole: bool) -> AsyncGenerator[Received, None]:
        resumer = Resumer(request, self._routers, whole)
        while not resumer.is_complete:
            try:
                with self._open(resumer) as call:
                    async for message in call:
                        pieces = resumer.read(message)
                        yield resumer.request_id, pieces
                return
            except UnavailableError as error:
                await asyncio.sleep(resumer.pause_after(error))
