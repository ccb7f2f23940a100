"""Many requests share one channel between the router and a worker."""

from dataclasses import replace

import pytest

from baton import BatonError, SamplingParams
from baton.router import reply
from baton.router.reply import Stitcher
from baton.worker.channel import Outbox
from tests.support.clusters import wait_for
from tests.support.workloads import bits, generate_together

LONG = SamplingParams(max_tokens=100, ignore_eos=True, seed=0, logprobs=1)
REQUESTS = [([5, 3 + index], LONG) for index in range(32)]


def test_a_step_takes_at_most_one_frame_however_many_streams_it_has(baseline, monkeypatch):
    frames = []
    take_frame = Outbox.take_frame
    monkeypatch.setattr(Outbox, "take_frame", lambda self: frames.append(frame := take_frame(self)) or frame)
    with baseline.counting() as grew:
        generate_together(baseline.client, REQUESTS)
    sizes = [len(frame.deltas.token_ids) for frame in frames if frame and frame.deltas.token_ids]
    assert sum(sizes) > 32 * 80  # a reply's last token travels as an event, and its first few may
    assert len(sizes) <= grew["steps"] < 32 * 100 / 4


def test_a_client_that_reads_nothing_holds_up_no_other(baseline, monkeypatch):
    expected = [bits(each) for each in generate_together(baseline.client, REQUESTS)]
    monkeypatch.setattr(reply, "MAX_BACKLOG_BYTES", 2**18)
    heavy = {"prompt": [5, 6], "max_tokens": 500, "ignore_eos": True, "n": 32, "return_generation_logits": True}
    with baseline.http.stream("POST", "/v1/completions", json=heavy | {"stream": True}):
        wait_for(lambda: not all(each.caught_up.is_set() for each in baseline.router._replies.copy()))
        assert [bits(each) for each in generate_together(baseline.client, REQUESTS)] == expected


def test_a_bug_in_one_stream_ends_that_stream_alone(baseline, monkeypatch):
    add = Stitcher.add
    monkeypatch.setattr(Stitcher, "add", lambda self, pieces: 1 / 0 if self._params.seed == 13 else add(self, pieces))
    neighbour = baseline.client.stream([5, 6], replace(LONG, max_tokens=400, return_timeline=True))
    next(neighbour)
    with pytest.raises(BatonError, match="ZeroDivisionError"):
        baseline.client.generate([5, 6], LONG, seed=13)
    usage = list(neighbour)[-1].usage
    assert (usage.completion_tokens, [span.stage for span in usage.timeline].count("queue")) == (400, 1)
