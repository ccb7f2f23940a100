"""What `baton verify` makes of replies and counters, without any process."""

import math
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from baton import CompletionOutput, RequestOutput, SamplingParams
from baton.deploy.cli.app import app
from baton.deploy.deployment import Summary
from baton.deploy.verification import procedure
from baton.deploy.verification.clusters import Counters
from baton.deploy.verification.judging import Outcome, Row, conclusion, first_difference, judge, table
from baton.deploy.verification.trials import Trial
from baton.deploy.verification.workload import Probe

PROBE = Probe("greedy", "text", SamplingParams())
CHOICE = CompletionOutput(
    index=0,
    text="ab",
    token_ids=[5, 6],
    logprobs=[0.0, -1.5],
    top_logprobs=[{5: 0.0}, {7: -0.5, 6: -1.5}],
    finish_reason="length",
)
ONE_BIT_OFF = float(np.nextafter(np.float32(-1.5), np.float32(0)))


def reply(prompt_logprobs=(-1.5,), **changes):
    return RequestOutput(
        request_id="",
        outputs=[replace(CHOICE, **changes)],
        prompt_logprobs=list(prompt_logprobs),
        prompt_top_logprobs=[],
        prompt_routed_experts=None,
        context_logits=None,
        usage=None,
    )


def trial(*outputs, has_run=True):
    return Trial([(PROBE, output) for output in outputs], has_run, "what the counters show")


def rows_with(cached):
    return judge({"alone": trial(reply()), "cached": cached})


def test_equal_bits_on_a_path_that_ran_pass():
    rows = rows_with(trial(reply(), reply()))
    assert table(rows) == [
        "path    bits       tokens  evidence",
        "alone   reference       2  what the counters show",
        "cached  same            4  what the counters show",
    ]
    assert conclusion(rows).startswith("Passed")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"logprobs": [0.0, ONE_BIT_OFF]}, f"the logprob of token 1 is {ONE_BIT_OFF}, and alone it is -1.5"),
        ({"logprobs": [-0.0, -1.5]}, "the logprob of token 0 is -0.0"),
        ({"top_logprobs": [{5: 0.0}, {7: -0.5, 6: ONE_BIT_OFF}]}, "top logprobs at token 1"),
        ({"top_logprobs": [{5: 0.0}, {6: -1.5, 7: -0.5}]}, "top logprobs at token 1"),
        ({"prompt_logprobs": [ONE_BIT_OFF]}, "the logprob of prompt token 1"),
        ({"token_ids": [5, 8]}, "token 1 is 8, and alone it is 6"),
        ({"token_ids": [5], "logprobs": [0.0], "top_logprobs": [{5: 0.0}]}, "in place of token 1"),
        ({"text": "aB"}, "the text is 'aB'"),
        ({"finish_reason": "abort"}, "the finish reason"),
    ],
    ids=str,
)
def test_a_planted_difference_fails_and_is_located(changes, words):
    rows = rows_with(trial(reply(), reply(**changes)))
    assert rows[1].outcome is Outcome.DIFFERENT
    assert table(rows)[-1].startswith("cached: 1 of 2 replies differ")
    assert words in table(rows)[-1]
    assert conclusion(rows) == "FAILED: cached."


def test_a_missing_choice_is_a_difference_and_equal_nans_are_none():
    two = replace(reply(), outputs=[CHOICE, replace(CHOICE, index=1)])
    assert first_difference(reply(), two)
    assert first_difference(reply(logprobs=[0.0, math.nan]), reply(logprobs=[0.0, math.nan])) is None


@pytest.mark.parametrize("dead", [trial(reply(), has_run=False), trial()], ids=["no counter grew", "no reply"])
def test_equal_bits_on_a_dead_path_fail(dead):
    rows = rows_with(dead)
    assert rows[1].outcome is Outcome.NOT_RUN
    assert conclusion(rows) == "FAILED: cached."


def test_replies_that_all_lack_logprobs_prove_nothing():
    bare = trial(reply(logprobs=[], top_logprobs=[]))
    assert [row.outcome for row in judge({"alone": bare, "cached": bare})] == [Outcome.NOT_RUN] * 2


def test_a_skipped_path_is_named_and_is_not_counted_as_passed():
    rows = rows_with(Row("cached", Outcome.SKIPPED, "it is off"))
    assert conclusion(rows).startswith("Passed: 0 paths")
    assert conclusion(rows).endswith("Not checked: cached.")


def test_counters_grow_by_process_and_by_role():
    before = Counters(
        [
            {"pid": 1, "address": "a", "role": "context", "steps": 5},
            {"pid": 2, "address": "a", "role": "generation", "steps": 90},
        ]
    )
    after = Counters(
        [
            {"pid": 1, "address": "a", "role": "context", "steps": 7},
            {"pid": 3, "address": "a", "role": "generation", "steps": 4},
        ]
    )
    assert after.since(before, "steps") == 2 + 4
    assert after.since(before, "steps", "generation") == 4
    assert after.since(before, "a counter that no worker has") == 0


def test_workers_on_two_nodes_may_have_one_process_id():
    def counters(steps_at_a, steps_at_b):
        worker = {"pid": 1, "role": "generation"}
        return Counters(
            [worker | {"address": "a", "steps": steps_at_a}, worker | {"address": "b", "steps": steps_at_b}]
        )

    assert counters(7, 93).since(counters(5, 90), "steps") == 2 + 3


@pytest.mark.parametrize(
    ("outcome", "status"),
    [(Outcome.SAME, 0), (Outcome.SKIPPED, 0), (Outcome.DIFFERENT, 1), (Outcome.NOT_RUN, 1), (Outcome.ERROR, 1)],
)
def test_the_exit_status_follows_from_the_rows(monkeypatch, outcome, status):
    report = procedure.Report([Row("cached", outcome, "why")], [], Summary((), [], 512))
    monkeypatch.setattr(procedure, "verify", lambda *_, **__: report)
    result = CliRunner().invoke(app, ["verify"])
    assert (result.exit_code, f"cached  {outcome.value}" in result.stdout) == (status, True)
