"""A request's recovery, over scripted workers whose every token is 100 plus its position."""

import asyncio
from dataclasses import dataclass, field

import grpc
import pytest

from baton import InvalidRequestError, SamplingParams, UnavailableError
from baton.concurrency import OpenCalls
from baton.config import RouterConfig
from baton.errors import DeadlineError, StepError
from baton.outputs import ChoiceDelta, Finish, FinishReason, collect
from baton.requests.builder import Request
from baton.router.flight import Flight, Shared
from baton.router.metrics import Metrics
from baton.router.reply import Reply
from baton.router.scheduling.admission import Admission
from baton.router.scheduling.placement import Candidate
from baton.router.scheduling.suspects import Suspects
from baton.transport import wire
from baton.transport.members import Member, View
from baton.v1 import workers_pb2 as pb
from tests.support.loops import in_a_loop, settled

LENGTH = 6
WHOLE = list(range(100, 100 + LENGTH))
HANGS = object()
LOST = UnavailableError("the socket closed")


class Call:
    """It gives its messages, and then its ending."""

    def __init__(self, messages, ending):
        self.messages = messages
        self.ending = ending
        self.closed = asyncio.Event()

    async def initial_metadata(self):
        return [("accepted", "1")]

    async def read(self):
        await settled()
        if self.messages:
            return self.messages.pop(0)
        if self.ending is HANGS:
            await self.closed.wait()
        elif self.ending:
            raise self.ending
        return grpc.aio.EOF

    def cancel(self):
        self.closed.set()


@dataclass(eq=False)
class Worker(Candidate):
    """`faults` has, for each call in turn, how many messages it gives and how it then ends. Later calls are whole."""

    faults: list = field(default_factory=list)
    opened: list = field(default_factory=list)
    known: list = field(default_factory=list)
    calls: OpenCalls = field(default_factory=OpenCalls)
    alive: bool = True
    draining: bool = False
    num_doubts: int = 0

    @property
    def member(self):
        return Member(f"{self.role}-0", self.role, 1, "a:1", draining=self.draining)

    def doubt(self):
        self.num_doubts += 1

    def prefill(self, message, timeout):
        handoff = pb.Handoff(first_tokens=[pb.Sample(token_id=100)], kv_source=pb.KvSource(handoff_id="held"))
        return self._open([pb.PrefillResponse(handoff=handoff)], HANGS)

    def decode(self, message, timeout):
        known = [each.token_id for each in message.known_tokens]
        known += [token_id for each in message.known_choices for token_id in each.token_ids]
        self.known.append((known, message.HasField("kv_source")))
        deltas = [ChoiceDelta(0, at, [token_id], str(at)) for at, token_id in enumerate(WHOLE)]
        deltas[-1].finish = Finish(FinishReason.LENGTH)
        messages = [pb.DecodeResponse(output=next(wire.pieces_to_wire([delta]))) for delta in deltas]
        messages[1].kv_released = message.HasField("kv_source")
        return self._open(messages, None)

    def _open(self, messages, ending):
        count, ending = self.faults.pop(0) if self.faults else (None, ending)
        self.opened.append(Call(messages[:count], ending))
        return self.opened[-1]


class Scene:
    def __init__(self, context=(), generation=(), **settings):
        config = RouterConfig(**settings)
        self.context = Worker("context", "a", ready=True, faults=list(context))
        self.generation = Worker("generation", "a", ready=True, faults=list(generation))
        admission = Admission(config, block_size=16, max_model_len=512)
        admission.workers = [self.context, self.generation]
        self.shared = Shared(config, admission, Suspects(config.max_retries), Metrics("tiny"), View(()))

    async def ask(self, **fields):
        """The reply's one choice. However the request ends, it leaves no call open and nothing reserved."""
        reply = Reply(1)
        request = Request("id", [1, 2, 3], SamplingParams(seed=0, max_tokens=LENGTH, **fields))
        self.flight = Flight(self.shared, request, reply, index=0, arrival=0)
        try:
            await self.flight.run(None)
        finally:
            for worker in (self.context, self.generation):
                assert all(call.closed.is_set() for call in worker.opened)
                assert (worker.load, worker.reserved_blocks.total(), len(worker.calls)) == (0, 0, 0)
        return collect("id", [piece for _, piece in await anext(reply)]).outputs[0]

    async def hanging(self):
        """Start a request, and return once its worker has gone silent."""
        task = asyncio.create_task(self.ask())
        await asyncio.sleep(1)
        return task


@pytest.mark.parametrize("error", [LOST, StepError("a step failed")])
@pytest.mark.parametrize("count", range(1, LENGTH))
@in_a_loop
async def test_a_stream_goes_on_from_its_tokens_and_repeats_none(count, error):
    scene = Scene(generation=[(count, error)])
    output = await scene.ask()
    assert (output.token_ids, output.text, output.finish_reason) == (WHOLE, "012345", "length")
    assert scene.generation.known == [([100], True), (WHOLE[:count], False)]
    assert (len(scene.context.opened), scene.generation.num_doubts) == (1, error is LOST)


@pytest.mark.parametrize("role", ["context", "generation"])
@in_a_loop
async def test_a_loss_before_the_first_token_starts_over_with_a_handoff(role):
    scene = Scene(**{role: [(0, LOST)]})
    assert (await scene.ask()).token_ids == WHOLE
    assert (len(scene.context.opened), scene.generation.known[-1]) == (2, ([100], True))
    assert getattr(scene, role).num_doubts == 1


@pytest.mark.parametrize(("count", "held"), [(1, True), (2, False)])
@in_a_loop
async def test_the_prompt_is_held_until_its_kv_has_arrived_and_a_silent_worker_is_left(count, held):
    scene = Scene(generation=[(count, HANGS)])
    task = await scene.hanging()
    assert scene.context.opened[0].closed.is_set() != held
    scene.generation.calls.interrupt("it has been silent")
    assert (await task).token_ids == WHOLE


@in_a_loop
async def test_a_request_is_given_up_after_losses_that_bring_no_token_and_then_refused():
    scene = Scene(generation=[(0, LOST)] * 3)
    with pytest.raises(UnavailableError, match="given up after 3 attempts"):
        await scene.ask()
    with pytest.raises(InvalidRequestError, match="workers failed 3 times in a row"):
        await scene.ask()
    assert (await scene.ask(temperature=0)).token_ids == WHOLE


@in_a_loop
async def test_losses_are_forgiven_while_each_attempt_brings_a_token():
    scene = Scene(generation=[(count, LOST) for count in range(1, LENGTH)], max_retries=1)
    assert (await scene.ask()).token_ids == WHOLE
    assert len(scene.generation.opened) == LENGTH


@in_a_loop
async def test_a_worker_that_was_meant_to_leave_costs_no_retry():
    scene = Scene(generation=[(0, LOST)] * 3, max_retries=0)
    scene.generation.draining = True
    assert (await scene.ask()).token_ids == WHOLE


@in_a_loop
async def test_a_refusal_is_not_tried_again():
    scene = Scene(generation=[(0, InvalidRequestError("bad grammar"))])
    with pytest.raises(InvalidRequestError, match="bad grammar"):
        await scene.ask()
    assert len(scene.generation.opened) == 1


@in_a_loop
async def test_a_deadline_ends_a_request_whose_worker_hangs():
    with pytest.raises(DeadlineError, match="in its 30 s"):
        await Scene(generation=[(3, HANGS)]).ask(timeout=30)


@pytest.mark.parametrize("cause", ["abort", "new weights"])
@in_a_loop
async def test_a_reply_that_cannot_go_on_ends_with_its_tokens_so_far(cause):
    scene = Scene(generation=[(3, HANGS)])
    task = await scene.hanging()
    if cause == "abort":
        scene.flight.abort()
    else:
        scene.shared.view = View((), weights_version="1", weights_id="1")
        scene.generation.calls.interrupt("it has left")
    output = await task
    assert (output.token_ids, output.finish_reason, len(scene.generation.opened)) == (WHOLE[:3], "abort", 1)


@in_a_loop
async def test_a_context_worker_that_freezes_during_the_fetch_is_the_one_that_is_doubted(caplog):
    scene = Scene(generation=[(1, HANGS)])
    task = await scene.hanging()
    scene.context.alive = False
    scene.context.calls.interrupt("it has been silent")
    assert (await task).token_ids == WHOLE
    assert (scene.context.num_doubts, scene.generation.num_doubts) == (1, 0)
    assert "a fault on context-0" in caplog.text
