"""The verdict on handed-off tokens, with no model anywhere."""

import random
from types import SimpleNamespace

import pytest

from baton import InvalidRequestError, SamplingParams
from baton.gen_worker.service import judge, replay
from baton.models.tokenizer import Tokenizer
from baton.outputs import Finish, FinishReason, Sample, join_deltas
from baton.requests.builder import Request
from tests.support.models import END_ID, byte_level_tokenizer

TOKENIZER = Tokenizer(byte_level_tokenizer().to_str())
A, B, C = (TOKENIZER.encode(letter)[0] for letter in "abc")
LENGTH = Finish(FinishReason.LENGTH)
ENDED = Finish(FinishReason.END_ID, END_ID)


def verdict(first_tokens, max_model_len=100, **fields):
    params = SamplingParams(**{"seed": 0, "n": len(first_tokens)} | fields)
    if params.use_beam_search:
        known = [Sample(0, token_id, score=-1.0 - rank) for rank, token_id in enumerate(first_tokens)]
    else:
        known = [Sample(choice, token_id) for choice, token_id in enumerate(first_tokens)]
    return judge(Request("id", [C] * 5, params), known, frozenset([END_ID]), max_model_len, TOKENIZER)


def stopped(word):
    return Finish(FinishReason.STOP_WORDS, word)


@pytest.mark.parametrize(
    ("token_id", "fields", "text", "finish"),
    [
        (A, {"max_tokens": 1}, "a", LENGTH),
        (A, {"max_tokens": 2}, "a", None),
        (A, {"max_model_len": 6}, "a", LENGTH),
        (A, {"max_model_len": 6, "max_tokens": 50}, "a", LENGTH),
        (A, {"max_model_len": 7}, "a", None),
        (A, {"max_model_len": None}, "a", None),
        (A, {"max_model_len": None, "max_tokens": 1}, "a", LENGTH),
        (END_ID, {}, "", ENDED),
        (END_ID, {"max_tokens": 1, "stop_token_sequences": [[END_ID]]}, "", ENDED),
        (END_ID, {"stop_token_ids": [A]}, "", ENDED),
        (END_ID, {"ignore_eos": True}, "", None),
        (A, {"ignore_eos": True, "stop_token_ids": [A]}, "", Finish(FinishReason.END_ID, A)),
        (A, {"stop_token_sequences": [[A]]}, "a", stopped((A,))),
        (A, {"stop_token_sequences": [[A]], "max_tokens": 1}, "a", LENGTH),
        (A, {"stop": "a"}, "", stopped("a")),
        (A, {"stop": "a", "max_tokens": 1}, "", stopped("a")),
        (A, {"stop": "a", "include_stop_str_in_output": True}, "a", stopped("a")),
        (A, {"stop": "a", "min_tokens": 2}, "a", None),
        (A, {"stop": "ab", "max_tokens": 1}, "a", LENGTH),
        (A, {"stop": "ca", "stop_token_sequences": [[C, A]]}, "a", None),  # the prompt is no part of a stop word
    ],
)
def test_the_first_token_is_judged(token_id, fields, text, finish):
    result = verdict([token_id], **fields)
    (delta,) = result.deltas
    assert (delta.position, delta.token_ids, delta.text, delta.finish) == (0, [token_id], text, finish)
    assert len(result.search.live) == (finish is None)


@pytest.mark.parametrize(
    ("fields", "texts", "word"),
    [({"stop": "ab"}, ["", ""], "ab"), ({"stop_token_sequences": [[A, B]]}, ["a", "b"], (A, B))],
)
def test_a_stop_word_can_start_at_the_first_token_and_end_at_the_second(fields, texts, word):
    result = verdict([A], **fields)
    deltas = result.deltas + result.search.advance([Sample(0, B)])
    assert [(delta.text, delta.finish) for delta in deltas] == [(texts[0], None), (texts[1], stopped(word))]


def test_all_choices_can_stop_together_each_for_its_own_reason():
    result = verdict([END_ID, A, B], max_tokens=1, stop="b")
    assert [delta.finish for delta in result.deltas] == [ENDED, LENGTH, stopped("b")]
    assert not result.search.live


def test_one_choice_stops_while_another_goes_on_and_nothing_is_said_twice():
    result = verdict([END_ID, A], max_tokens=2)
    assert [choice.index for choice in result.search.live] == [1]
    deltas = result.deltas + result.search.advance([Sample(0, B), Sample(1, B), Sample(1, C)])
    assert [(each.index, each.position, each.finish) for each in deltas] == [
        (0, 0, ENDED),
        (1, 0, None),
        (1, 1, LENGTH),
    ]


def test_all_beams_can_stop_together():
    result = verdict([A, END_ID, B, C], use_beam_search=True, n=2, max_tokens=1)
    assert [(each.token_ids, each.finish, each.score) for each in result.deltas] == [
        ([A], LENGTH, -1),
        ([END_ID], ENDED, -2),
    ]
    assert not result.search.live


def test_a_finished_beam_is_pooled_and_the_width_stays_alive():
    result = verdict([END_ID, A, B, C], use_beam_search=True, n=2)
    assert [beam.token_ids for beam in result.search.live] == [[A], [B]]
    assert [(beam.token_ids, beam.finish) for beam in result.search.finished] == [([END_ID], ENDED)]
    assert result.deltas == []


def test_a_token_for_a_choice_that_does_not_exist_is_refused():
    with pytest.raises(InvalidRequestError, match="choice 1 of 1"):
        verdict([A, B], n=1)


@pytest.mark.parametrize("seed", range(10))
def test_a_replay_in_slices_gives_what_token_after_token_gave(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("baton.gen_worker.service._SLICE_TOKENS", 7)
    token_ids = TOKENIZER.encode("".join(rng.choices("abé ", k=60)))
    logprobs = [-rng.random() for _ in token_ids]
    request = Request("id", [5], SamplingParams(seed=0, logprobs=0, stop=["abab", "é é "], max_tokens=seed + 60))
    samples = [Sample(0, *each) for each in zip(token_ids, logprobs, strict=True)]
    expected = judge(request, samples, frozenset(), 512, TOKENIZER)
    search = judge(request, [], frozenset(), 512, TOKENIZER).search
    deltas = list(replay(search, [SimpleNamespace(index=0, token_ids=token_ids, logprobs=logprobs)], 333))
    assert join_deltas(deltas) == join_deltas(expected.deltas)
    assert (search.live, max(len(each.token_ids) for each in deltas) <= 7) == (expected.search.live, True)
