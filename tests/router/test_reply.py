from array import array

import pytest

from baton import BatonError, SamplingParams
from baton.outputs import ChoiceDelta, Finish, FinishReason, PromptScores, Usage, WeightsChange
from baton.requests.builder import Request
from baton.router.reply import KnownTokens, Pins, Stitcher

DONE = Finish(FinishReason.LENGTH)


def stitcher(known=(), **fields):
    return Stitcher(Request("id", [1, 2, 3], SamplingParams(seed=9, **fields)), Pins(), known)


def resumed(choice, token_ids):
    return KnownTokens(choice, array("i", token_ids), array("d"))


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


def test_a_reply_that_was_resumed_without_its_logprobs_hands_the_later_ones_to_another_worker():
    reply = stitcher([resumed(0, [5, 6])], logprobs=0)
    reply.add([ChoiceDelta(0, 0, [5, 6]), ChoiceDelta(0, 2, [7], logprobs=[-1.0])])
    (known,) = reply.rewind()
    assert (list(known.token_ids), list(known.logprobs)) == ([5, 6, 7], [0, 0, -1])

    replayed = ChoiceDelta(0, 0, [5, 6, 7], logprobs=list(known.logprobs))
    last = ChoiceDelta(0, 3, [8], logprobs=[-2.0])
    assert [(delta.token_ids, delta.logprobs) for delta in reply.add([replayed, last])] == [([8], [-2.0])]


@pytest.mark.parametrize("num_replayed", [0, 1, 3])
def test_a_resumed_reply_that_is_aborted_keeps_its_tokens_score_and_changes_of_weights(num_replayed):
    token_ids, logprobs = [5, 6, 7], [-1.0, -2.0, -4.0]
    known = KnownTokens(0, array("i", token_ids), array("d", logprobs))
    pins = Pins(weights_changes={0: {2: "drew the last token", 3: "drew none"}})
    reply = Stitcher(Request("id", [1], SamplingParams(seed=9, logprobs=0)), pins, [known])
    if num_replayed:
        reply.add([ChoiceDelta(0, 0, token_ids[:num_replayed], logprobs=logprobs[:num_replayed])])
    *replayed, last = reply.abort()
    assert [token_id for delta in replayed for token_id in delta.token_ids] == token_ids[num_replayed:]
    assert (last.position, last.score, reply.finish()) == (3, -7.0, ([], Usage(1, 3, 0, 9)))
    assert last.weights_changes == (WeightsChange(2, "drew the last token"),)


def test_a_worker_that_dies_while_it_replays_a_resumed_reply_loses_none_of_the_clients_tokens():
    reply = stitcher([resumed(0, [5]), resumed(1, [6, 7, 8]), resumed(2, [9])], n=3)
    reply.add([ChoiceDelta(0, 0, [5, 4]), ChoiceDelta(1, 0, [6])])
    assert {known.choice: list(known.token_ids) for known in reply.rewind()} == {0: [5, 4], 1: [6, 7, 8], 2: [9]}
