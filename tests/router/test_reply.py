import pytest

from baton import BatonError, SamplingParams
from baton.outputs import ChoiceDelta, Finish, FinishReason, PromptScores, Usage
from baton.requests.builder import Request
from baton.router.reply import Pins, Stitcher

DONE = Finish(FinishReason.LENGTH)


def stitcher(**fields):
    return Stitcher(Request("id", [1, 2, 3], SamplingParams(seed=9, **fields)), Pins())


def test_nothing_leaves_before_the_first_token():
    reply = stitcher()
    scores = PromptScores(1, [-1.0], [])
    first = ChoiceDelta(0, 0, [5], finish=DONE)
    reply.prompt_computed(0)
    assert (reply.add([scores]), reply.add([first]), reply.finish()) == ([], [scores, first], ([], Usage(3, 1, 0, 9)))


@pytest.mark.parametrize(("finish", "position"), [(None, 0), (None, 2), (DONE, 1)])
def test_a_repeated_skipped_or_late_token_is_an_error(finish, position):
    reply = stitcher()
    reply.add([ChoiceDelta(0, 0, [5], finish=finish)])
    with pytest.raises(BatonError, match="out of turn"):
        reply.add([ChoiceDelta(0, position, [5])])


def test_a_stream_that_ends_early_is_an_error_and_never_a_finish():
    reply = stitcher(n=2)
    reply.add([ChoiceDelta(0, 0, [5], finish=DONE), ChoiceDelta(1, 0, [6])])
    with pytest.raises(BatonError, match="before every choice had finished"):
        reply.finish()


def test_a_reply_that_was_resumed_without_its_logprobs_can_move_to_another_worker():
    reply = stitcher(logprobs=0)
    reply.add([ChoiceDelta(0, 0, [5, 6]), ChoiceDelta(0, 2, [7], logprobs=[-1.0])])
    (known,) = reply.rewind()
    assert (list(known.token_ids), list(known.logprobs)) == ([5, 6, 7], [])
