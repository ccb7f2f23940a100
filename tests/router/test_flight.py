"""A request's recovery, over scripted workers whose every token is 100 plus its position."""

import asyncio
import gc
import weakref
from dataclasses import dataclass, field, replace
from unittest.mock import Mock

import pytest

from baton import InvalidRequestError, SamplingParams, UnavailableError
from baton.config import RouterConfig
from baton.errors import DeadlineError, PeerMismatchError, StepError
from baton.outputs import ChoiceDelta, Finish, FinishReason, collect
from baton.requests.builder import Request
from baton.router.attempt import Suspects
from baton.router.flight import Flight, Phase, Shared
from baton.router.metrics import Metrics
from baton.router.reply import Reply
from baton.router.scheduling import Admission, Candidate
from baton.router.workers import SilenceError
from baton.transport.members import Member, View
from baton.v1 import workers_pb2 as pb
from tests.support.loops import in_a_loop, settled

LENGTH = 6
WHOLE = list(range(100, 100 + LENGTH))
HANGS = None
LOST = UnavailableError("the socket closed")
ENDED = pb.Event(end=pb.End())


class Stream:
    """It tells its listener of each step's output and events, and then of its ending."""

    def __init__(self, listener, steps, ending):
        self.listener = listener
        self.is_open = True
        self._playing = asyncio.create_task(self._play([*(each for step in steps for each in step), ending]))

    async def _play(self, script):
        for each in script:
            await settled()
            if isinstance(each, ChoiceDelta):
                self.listener.on_output([each])
            elif each is not HANGS:
                self.listener.on_event(self, each)

    def cancel(self):
        self.is_open = False
        self._playing.cancel()
        self._playing = Mock()  # a cancelled task would keep this stream alive


@dataclass(eq=False)
class Worker(Candidate):
    """`faults` has, for each stream in turn, how many steps it makes and how it then ends. Later streams are whole."""

    faults: list = field(default_factory=list)
    opened: list = field(default_factory=list)
    known: list = field(default_factory=list)
    is_responsive: bool = True
    num_doubts: int = 0

    def __post_init__(self):
        self.member = Member(f"{self.role}-0", self.role, 1, "a:1")

    def drain(self):
        self.member = replace(self.member, draining=True)

    def doubt(self):
        self.num_doubts += 1

    def fail(self, error):
        self.opened[-1].listener.on_event(self.opened[-1], error)

    def open(self, listener, weights_id, prefill=None, decode=None):
        if prefill:
            handoff = pb.Handoff(first_tokens=[pb.Sample(token_id=100)], kv_source={"handoff_id": "held"})
            steps, ending = [[pb.Event(handoff=handoff)]], HANGS
        else:
            steps, ending = self._decode(decode), ENDED
        count, ending = self.faults.pop(0) if self.faults else (None, ending)
        self.opened.append(Stream(listener, steps[:count], ending))
        return self.opened[-1]

    def _decode(self, message):
        known = [each.token_id for each in message.handoff.first_tokens]
        known += [token_id for each in message.known_choices for token_id in each.token_ids]
        self.known.append((known, message.HasField("handoff")))
        steps = [[ChoiceDelta(0, at, [token_id], str(at))] for at, token_id in enumerate(WHOLE)]
        steps[-1][0].finish = Finish(FinishReason.LENGTH)
        if message.HasField("handoff"):
            steps[1].append(pb.Event(kv_released=True))
        return steps


class Scene:
    def __init__(self, context=(), generation=(), **settings):
        config = RouterConfig(**settings)
        self.context = Worker("context", "a", ready=True, faults=list(context))
        self.generation = Worker("generation", "a", ready=True, faults=list(generation))
        admission = Admission(config, block_size=16, max_model_len=512)
        admission.workers = [self.context, self.generation]
        self.shared = Shared(config, admission, Suspects(config.max_retries), Metrics("tiny"), View(()))

    async def ask(self, **fields):
        """The reply's one choice. However the request ends, it leaves no stream open and nothing reserved."""
        reply = Reply(1)
        request = Request("id", [1, 2, 3], SamplingParams(seed=0, max_tokens=LENGTH, **fields))
        self.flight = Flight(self.shared, request, reply, index=0, arrival=0)
        try:
            await self.flight.run(None)
        finally:
            for worker in (self.context, self.generation):
                assert not any(stream.is_open for stream in worker.opened)
                assert (worker.load, worker.reserved_blocks.total()) == (0, 0)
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
    assert scene.context.opened[0].is_open == held
    scene.generation.fail(SilenceError("it has been silent"))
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
    scene.generation.drain()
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
        scene.generation.fail(SilenceError("it has left"))
    output = await task
    assert (output.token_ids, output.finish_reason, len(scene.generation.opened)) == (WHOLE[:3], "abort", 1)


@in_a_loop
async def test_a_context_worker_that_freezes_during_the_fetch_is_the_one_that_is_doubted(caplog):
    scene = Scene(generation=[(1, HANGS)])
    task = await scene.hanging()
    scene.context.fail(SilenceError("it has been silent"))
    assert (await task).token_ids == WHOLE
    assert (scene.context.num_doubts, scene.generation.num_doubts) == (1, 0)
    assert "a fault on context-0" in caplog.text


@in_a_loop
async def test_a_context_worker_that_dies_after_its_handoff_does_not_end_the_attempt():
    scene = Scene(context=[(1, LOST)])
    assert (await scene.ask()).token_ids == WHOLE
    assert len(scene.generation.opened) == 1


@in_a_loop
async def test_a_worker_that_was_frozen_before_the_request_came_costs_no_strike():
    scene = Scene(generation=[(0, LOST)] * 3, max_retries=0)
    scene.generation.is_responsive = False
    assert (await scene.ask()).token_ids == WHOLE


@in_a_loop
async def test_a_kept_reply_waits_without_a_worker_and_names_the_weights_of_each_token():
    scene = Scene(generation=[(3, HANGS)])
    task = await scene.hanging()
    scene.shared.view = View((), state="paused")
    scene.flight.keep()
    await settled()
    assert (scene.flight.phase, scene.generation.opened[0].is_open) == (Phase.PAUSED, False)
    scene.shared.view = View((), weights_version="next", weights_id="1")
    scene.shared.unpaused.set()
    output = await task
    assert (output.token_ids, list(output.weights_changes)) == (WHOLE, [(3, "next")])


@in_a_loop
async def test_a_request_is_running_from_the_very_moment_of_its_admission():
    scene = Scene()
    admission = scene.shared.admission
    admission.paused = True
    task = await scene.hanging()
    assert scene.flight.phase is Phase.QUEUED
    admission.paused = False
    admission.dispatch()
    assert scene.flight.phase is Phase.RUNNING
    await task


@pytest.mark.parametrize("old_worker", ["draining", "gone"])
@in_a_loop
async def test_a_reply_goes_on_only_with_the_arithmetic_that_began_it(old_worker):
    scene = Scene(generation=[(3, HANGS)])
    old = scene.generation
    old.reply_key = 1
    task = await scene.hanging()
    new = Worker("generation", "a", ready=True, reply_key=2)
    old.drain()
    old.ready, old.is_finishing = False, True
    scene.shared.admission.workers = [new, old] if old_worker == "draining" else [new]
    old.fail(StepError("a step failed"))
    if old_worker == "draining":
        assert (await task).token_ids == WHOLE
    else:
        with pytest.raises(PeerMismatchError, match="the arithmetic that began this reply"):
            await task
    assert new.opened == []


@in_a_loop
async def test_a_reply_that_keeps_failing_on_the_draining_worker_that_it_needs_is_given_up():
    scene = Scene(generation=[(3, HANGS), *[(3, StepError("a step failed"))] * 20])
    old = scene.generation
    old.reply_key = 1
    task = await scene.hanging()
    old.drain()
    old.ready, old.is_finishing = False, True
    old.fail(StepError("a step failed"))
    with pytest.raises(StepError, match="given up after 3 attempts"):
        await task


@pytest.mark.parametrize("faults", [[], [(1, HANGS)]], ids=["finished", "cancelled"])
@in_a_loop
async def test_a_reply_is_freed_without_the_garbage_collector(faults):
    scene = Scene(generation=faults)
    reply = Reply(1)
    request = Request("id", [1, 2, 3], SamplingParams(seed=0, max_tokens=LENGTH))
    gc.disable()
    try:
        task = asyncio.create_task(Flight(scene.shared, request, reply, index=0, arrival=0).run(None))
        await asyncio.sleep(1)
        assert task.cancel() == bool(faults)
        await settled()
        alive = weakref.ref(reply)
        del task, reply
        scene.context.opened.clear()
        scene.generation.opened.clear()
        assert alive() is None
    finally:
        gc.enable()
