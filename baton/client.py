"""A blocking client of the public gRPC service."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import grpc

from baton import rpc, wire
from baton.outputs import Piece, RequestOutput, collect
from baton.params import SamplingParams
from baton.requests import LOGITS_CHUNK_SIZE, ModelInfo, Prompt
from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:8001"


def generate_request(prompt: Prompt, params: SamplingParams) -> pb.GenerateRequest:
    given: dict[str, Any] = {"text": prompt} if isinstance(prompt, str) else {"token_ids": pb.TokenIds(ids=prompt)}
    return pb.GenerateRequest(params=wire.params_to_wire(params), **given)


class Client:
    """Threads may share one. Settings are a `SamplingParams`, its fields as keywords, or both."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address, rpc.CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)

    def generate(self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any) -> RequestOutput:
        params = replace(params or SamplingParams(), **fields)
        if params.return_generation_logits and params.logits_chunk_size is None:
            params = replace(params, logits_chunk_size=LOGITS_CHUNK_SIZE)
        messages = list(self._call(prompt, params))  # a stream, because a reply may not fit one message
        return collect(messages[-1][0], (piece for _, pieces in messages for piece in pieces))

    def stream(self, prompt: Prompt, params: SamplingParams | None = None, **fields: Any) -> Iterator[RequestOutput]:
        """Yield what is new. Closing the iterator cancels the request."""
        for request_id, pieces in self._call(prompt, replace(params or SamplingParams(), **fields)):
            if pieces:
                yield collect(request_id, pieces)

    def model_info(self) -> ModelInfo:
        with rpc.raising_errors():
            info = self._stub.GetModelInfo(pb.GetModelInfoRequest())
        return ModelInfo(info.model, info.vocab_size, info.max_model_len, frozenset(info.end_ids))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, prompt: Prompt, params: SamplingParams) -> Iterator[tuple[str, list[Piece]]]:
        reader = wire.PieceReader()
        with rpc.open_call(self._stub.GenerateStream(generate_request(prompt, params))) as call:
            for message in call:
                yield message.request_id, reader.read(message)
