"""Play a workload against a server, over HTTP or gRPC, and note when each request's tokens arrive."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from baton import checks
from baton.bench.workloads import Item, Workload
from baton.client import generate_request
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.params import FIELD_NAMES, SamplingParams
from baton.transport import rpc
from baton.v1.inference_pb2 import GetModelInfoRequest
from baton.v1.inference_pb2_grpc import InferenceStub

_CONNECT_TIMEOUT_S = 30


@dataclass
class Record:
    """One request's times, in seconds."""

    sent_s: float
    input_tokens: int
    arrivals_s: list[float] = field(default_factory=list)  # of each message with tokens, since it was sent
    output_tokens: int = 0
    cached_tokens: int = 0
    error: str | None = None


Send = Callable[[Item, Record], Awaitable[None]]


async def play(
    workload: Workload,
    url: str,
    model: str | None = None,
    extra: dict[str, Any] | None = None,
    on_done: Callable[[], None] = lambda: None,
) -> list[Record]:
    """Send each request at its time. One that fails is recorded with its error, and the others go on."""
    slots = asyncio.Semaphore(workload.concurrency or len(workload.items))
    async with connect(url, model, extra or {}) as send:
        start = time.perf_counter()

        async def one(item: Item) -> Record:
            await asyncio.sleep(item.start_s)
            async with slots:
                record = Record(time.perf_counter() - start, len(item.prompt_ids))
                try:
                    await send(item, record)
                    if record.output_tokens < item.output_len or not record.arrivals_s:
                        raise BatonError(f"asked for {item.output_len} tokens, and usage shows {record.output_tokens}")
                except BatonError as error:
                    record.error = str(error)
            on_done()
            return record

        return await asyncio.gather(*map(one, workload.items))


def _settings(item: Item, extra: dict[str, Any]) -> dict[str, Any]:
    greedy = {"temperature": 0, "repetition_penalty": 1.0}  # a model's generation_config.json may set a penalty
    return {"max_tokens": item.output_len, "ignore_eos": True} | greedy | extra


@asynccontextmanager
async def connect(url: str, model: str | None, extra: dict[str, Any]) -> AsyncIterator[Send]:
    """`url` starts with http://, https:// or grpc://. `extra` adds to each request's settings."""
    scheme, _, address = url.partition("://")
    if scheme not in ("http", "https", "grpc"):
        raise InvalidRequestError(f"--url must start with http://, https:// or grpc://, not {url!r}")
    async with _grpc(address, model, extra) if scheme == "grpc" else _http(url, model, extra) as send:
        yield send


@asynccontextmanager
async def _grpc(address: str, model: str | None, extra: dict[str, Any]) -> AsyncIterator[Send]:
    checks.mapping("--extra-body", extra, FIELD_NAMES)
    async with rpc.open_channel(address) as channel:
        stub = InferenceStub(channel)
        with rpc.raising_errors():
            served = (await stub.GetModelInfo(GetModelInfoRequest(), timeout=_CONNECT_TIMEOUT_S)).model

        async def send(item: Item, record: Record) -> None:
            request = generate_request(item.prompt_ids, SamplingParams(**_settings(item, extra)))
            request.model = model or served
            sent = time.perf_counter()
            with rpc.open_call(stub.GenerateStream(request)) as call:
                async for message in call:
                    if message.choices:
                        record.arrivals_s.append(time.perf_counter() - sent)
                    record.output_tokens = message.usage.completion_tokens
                    record.cached_tokens = message.usage.cached_tokens

        yield send


@asynccontextmanager
async def _http(url: str, model: str | None, extra: dict[str, Any]) -> AsyncIterator[Send]:
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    key = os.environ.get("OPENAI_API_KEY")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S),
        headers={"Authorization": f"Bearer {key}"} if key else None,
        read_bufsize=2**22,  # a chunk is one line, and logprobs can make it long
    ) as session:
        try:
            async with session.get(f"{base}/models", raise_for_status=model is None) as response:
                name = model or (await response.json())["data"][0]["id"]
        except (aiohttp.ClientError, LookupError, ValueError) as error:
            raise UnavailableError(f"cannot list the models at {base}: {error}") from error

        async def send(item: Item, record: Record) -> None:
            body = {"model": name, "prompt": item.prompt_ids, "stream": True, "stream_options": {"include_usage": True}}
            sent = time.perf_counter()
            try:
                async with session.post(f"{base}/completions", json=body | _settings(item, extra)) as response:
                    if response.status != 200:
                        raise BatonError(f"HTTP {response.status}: {(await response.text())[:300]}")
                    async for line in response.content:
                        if line.startswith(b"data:") and b"{" in line[:7]:
                            _note(json.loads(line[5:]), record, time.perf_counter() - sent)
            except (aiohttp.ClientError, ValueError) as error:
                raise BatonError(repr(error)) from error

        yield send


def _note(chunk: dict[str, Any], record: Record, elapsed_s: float) -> None:
    if "error" in chunk:
        raise BatonError(str(chunk["error"])[:300])
    # Some servers send the finish in a chunk of its own, which is no token.
    if any(each.get("text") or not (each.get("finish_reason") and record.arrivals_s) for each in chunk["choices"]):
        record.arrivals_s.append(elapsed_s)
    if usage := chunk.get("usage"):
        record.output_tokens = usage["completion_tokens"]
        record.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
