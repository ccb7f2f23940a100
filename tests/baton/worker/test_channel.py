"""How a worker packs its streams' output into frames, and keeps one stream's trouble from the others."""

import asyncio
import gc
import weakref
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np

from baton.concurrency import Mailbox
from baton.errors import InvalidRequestError
from baton.outputs import ChoiceDelta, Finish, FinishReason, LogitRows
from baton.transport.wire import from_columns
from baton.v1 import workers_pb2 as pb
from baton.worker.channel import Outbox, Stream, _Channel
from tests.support.loops import in_a_loop, settled


def streams(count):
    outbox = Outbox()
    return outbox, [Stream(index, outbox.add_output) for index in range(count)]


def delta(position, choice=0, **fields):
    return ChoiceDelta(choice, position, [100 + position], str(position), **fields)


def test_a_step_of_many_streams_is_one_frame_of_columns():
    outbox, many = streams(50)
    sent = [(each.id, delta(each.id, choice=each.id % 3)) for each in many]
    sent[7][1].logprobs = [-0.5]
    sent[9][1].logprobs, sent[9][1].top_logprobs = [-0.25], [{109: -0.25, 4: -2.0}]
    for stream, (_, own) in zip(many, sent, strict=True):
        stream.send([own])
    frame = outbox.take_frame()
    assert (list(from_columns(frame.deltas)), len(frame.events), outbox.take_frame()) == (sent, 0, None)


def test_a_stream_keeps_its_order_between_columns_and_events():
    outbox, (stream,) = streams(1)
    stream.send([delta(0)])
    stream.release_kv()
    stream.send([delta(1)])
    stream.send([delta(2, finish=Finish(FinishReason.LENGTH))])
    frame = outbox.take_frame()
    assert list(frame.deltas.token_ids) == [100]
    assert [event.kv_released or event.output.choices[0].position for event in frame.events] == [True, 1, 2]


def test_without_credits_steps_gather_and_then_leave_as_one_delta():
    outbox, many = streams(1000)
    frames = []
    for position in range(5):
        for stream in many:
            stream.send([delta(position)])
        frames.append(outbox.take_frame())
    assert [frame and frame.takes_credit for frame in frames] == [True, True, None, None, None]
    outbox.add_credits(1)
    joined = ChoiceDelta(0, 2, [102, 103, 104], "234")
    assert list(from_columns(outbox.take_frame().deltas)) == [(each.id, joined) for each in many]


def test_a_first_token_and_an_end_need_no_credit():
    outbox, many = streams(1000)
    for position in range(3):
        for stream in many:
            stream.send([delta(position)])
        outbox.take_frame()
    Stream(1000, outbox.add_output).send([delta(0)])
    many[5].send_event(end={})
    frame = outbox.take_frame()
    assert (list(from_columns(frame.deltas)), frame.takes_credit) == ([(5, delta(2)), (1000, delta(0))], False)
    assert [(event.stream_id, event.HasField("end")) for event in frame.events] == [(5, True)]
    assert outbox.take_frame() is None


def test_logits_hold_up_no_other_stream_and_take_turns():
    outbox, (first, second, chat) = streams(3)
    for stream in (first, second):
        stream.send([LogitRows(None, 0, np.zeros((4, 2**18), np.float32))])  # 4 MiB
    turns = []
    for position in range(8):
        chat.send([delta(position)])
        frame = outbox.take_frame()
        outbox.add_credits(frame.takes_credit)
        assert list(frame.deltas.token_ids) == [100 + position]
        assert frame.ByteSize() < 2**20 + 1024
        turns += [event.stream_id for event in frame.events]
    assert turns == [0, 1] * 4


def test_a_verdict_on_no_tokens_makes_no_frame():
    outbox, (stream,) = streams(1)
    stream.send([])
    assert (outbox.take_frame(), stream.is_urgent) == (None, True)


class Router:
    """The other end of a channel whose every Decode is `serve`. It returns no credits by itself."""

    def __init__(self, serve):
        self.events = []
        self._frames = Mailbox()
        backend = Mock(watch_cache=lambda: nullcontext(Mailbox()))
        self.channel = asyncio.create_task(_Channel(backend, self, serve, serve).run(self._incoming()))

    async def _incoming(self):
        async for frames in self._frames:
            for frame in frames:
                yield frame

    async def write(self, frame):
        self.events += frame.events
        await asyncio.sleep(0)

    async def send(self, credits=0, **command):
        self._frames.put([pb.RouterFrame(credits=credits, commands=[command] if command else [])])
        await settled()


@in_a_loop
async def test_a_cancel_frees_at_once_what_a_stream_that_has_ended_had_yet_to_send():
    logits = []

    async def serve(backend, message, stream):
        rows = np.zeros((8, 2**18), np.float32)  # 8 MiB
        logits.append(weakref.ref(rows))
        stream.send([LogitRows(0, 0, rows)])

    router = Router(serve)
    gc.disable()
    try:
        await router.send(decode={})
        assert (len(router.events), logits[0]() is None) == (2, False)
        await router.send(cancel=True)
        assert logits[0]() is None
    finally:
        gc.enable()
    await router.send(credits=2)
    assert len(router.events) == 2


@in_a_loop
async def test_an_error_that_is_not_unicode_ends_its_stream_alone():
    async def serve(backend, message, stream):
        raise InvalidRequestError("the schema has no \ud800" + "!" * 10_000)

    router = Router(serve)
    await router.send(decode={})
    (event,) = router.events
    assert (event.end.status, event.end.message[:25]) == ("INVALID_ARGUMENT", "the schema has no \\ud800!")
    assert len(event.end.message) < 1000
    assert not router.channel.done()


@in_a_loop
async def test_a_handoff_for_a_stream_that_has_stopped_waiting_harms_no_other():
    async def serve(backend, message, stream):
        try:
            async with asyncio.timeout(0):
                await stream.handoff
        finally:
            await asyncio.sleep(1)  # as while its last copy of KV ends

    router = Router(serve)
    await router.send(decode={})
    await router.send(handoff={})
    assert not router.channel.done()
