"""Faults to inject, and how to see that a request met one."""

import itertools
import threading
import time
from contextlib import contextmanager

import grpc

from baton.client import generate_request
from baton.deploy.hosts.worker import serve_worker
from baton.engine.cpu.runner import CpuRunner
from baton.outputs import collect
from baton.transport import rpc, wire
from baton.transport.trust import Trust


def num_recoveries(output):
    """From the timeline of a request that asked for one: each attempt starts in the queue."""
    return sum(span.stage == "queue" for span in output.usage.timeline) - 1


async def sever(cluster, role):
    """Close every socket of the in-process worker of this role that has a stream, and let it listen again."""
    members = cluster.router.view.members
    (busy,) = [each.member for each in cluster.router._workers.values() if each.role == role and each.streams]
    index = members.index(busy)
    await cluster.servers[index].stop(None)
    port = int(members[index].address.rpartition(":")[2])
    cluster.servers[index], _ = await serve_worker(cluster.holders[index], Trust(), port=port)


def status_of(channel, method):
    """The status of any kind of call with one empty message, as far as its first answer."""
    call = channel.stream_stream(method)(iter([b""]), timeout=30)
    try:
        next(call, None)
        return "OK"
    except grpc.RpcError as error:
        return error.code().name
    finally:
        channel.close()


def streamed(client, prompt, params, on_first=lambda: None, cancel_after=None, first=0, model=None):
    """A whole reply from its stream, or None if it was cancelled; and its longest wait for a message.

    `on_first` is called once, on the message that brings the reply to `first` tokens.
    """
    num_left = first
    pieces = []
    reader = wire.PieceReader()
    times = [time.monotonic()]
    request = generate_request(prompt, params)
    if model:
        request.model = model
    with rpc.open_call(client._stubs[0].GenerateStream(request)) as call:
        try:
            for message in call:
                times.append(time.monotonic())
                pieces += reader.read(message)
                if num_left is not None:
                    num_left -= sum(len(each.token_ids) for each in message.choices)
                    if num_left <= 0:
                        num_left = None
                        on_first()
                if len(times) - 1 == cancel_after:
                    return None, 0
        except grpc.RpcError:
            on_first()  # or the test would wait for ever, and not show the error
            raise
    return collect("", pieces), max(later - earlier for earlier, later in itertools.pairwise(times))


@contextmanager
def held_steps(monkeypatch):
    """No step runs until the block ends."""
    gate = threading.Event()
    forward = CpuRunner.forward
    monkeypatch.setattr(CpuRunner, "forward", lambda *arguments: gate.wait() and forward(*arguments))
    try:
        yield
    finally:
        gate.set()
