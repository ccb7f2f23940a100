"""How long a request near the size limit, made of the smallest parts, holds up another client's stream."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

import grpc

from baton.transport import rpc
from baton.v1 import inference_pb2 as pb
from tests.support.clusters import served

SIZE = 31 * 2**20


def bodies() -> dict[str, bytes]:
    items = {"ids": b"1,", "floats": b"-0.125,", "strings": b'"ab",', "lists": b"[],"}
    found = {name: b'{"prompt": [%b1]}' % (item * (SIZE // len(item))) for name, item in items.items()}
    return found | {"keys": json.dumps(dict.fromkeys(range(1_000_000))).encode()}


def messages() -> dict[str, tuple[str, bytes]]:
    empty = pb.ChatRequest(messages=[{}]).SerializeToString()
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [1] * 5_000_000})}}
    return {
        "messages": ("Chat", empty * (SIZE // len(empty))),
        "ids": ("Generate", pb.GenerateRequest(token_ids={"ids": [1] * SIZE}).SerializeToString()),
        "arguments": (
            "Chat",
            pb.ChatRequest(messages=[{"role": "assistant", "tool_calls": [call]}]).SerializeToString(),
        ),
    }


def longest_gap_s(cluster: Any, send: Callable[[], object]) -> float:
    with closing(cluster.client.stream("Once upon a time", ignore_eos=True)) as stream, ThreadPoolExecutor(1) as pool:
        next(stream)
        sending = pool.submit(send)
        last = time.perf_counter()
        longest_s = 0.0
        while not sending.done():
            next(stream)
            longest_s = max(longest_s, time.perf_counter() - last)
            last = time.perf_counter()
        with suppress(grpc.RpcError):  # its refusal
            sending.result()
    return longest_s


def main() -> None:
    with served() as cluster, rpc.client_channel(cluster.grpc_address) as channel:
        for name, body in bodies().items():
            send = partial(cluster.http.post, "/v1/completions", content=body)
            print(f"HTTP, {name}: {longest_gap_s(cluster, send):.2f} s")
        for name, (method, data) in messages().items():
            send = partial(channel.unary_unary(f"/baton.v1.Inference/{method}"), data)
            print(f"gRPC, {name}: {longest_gap_s(cluster, send):.2f} s")


if __name__ == "__main__":
    main()
