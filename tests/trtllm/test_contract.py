"""What the workers promise whichever backend computes, through real gRPC. transformers gives the expected values."""

import json
import re

import numpy as np
import pytest
import torch

from baton import InvalidRequestError, SamplingParams
from baton.outputs import Sample
from baton.transport import wire
from tests.support.models import END_ID, MAX_POSITIONS, OTHER_END_ID, byte_level_tokenizer, reference_logits
from tests.trtllm.support import PROMPT, decode, prefilled

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, seed=0)
CLOSE = {"abs": 2e-3}


@pytest.fixture(params=["precise", "trtllm"], ids=["native", "tensorrt_llm"])
def split(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["precise", "trtllm", "trtllm_unsplit"], ids=["native", "tensorrt_llm", "tensorrt_llm-unsplit"])
def cluster(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["precise", "trtllm_beams"], ids=["native", "tensorrt_llm"])
def beams(request):
    return request.getfixturevalue(request.param)


def generate(reference, **settings):
    settings = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None, "pad_token_id": 0} | settings
    return reference.generate(torch.tensor([PROMPT]), **settings)


@pytest.fixture(scope="module")
def expected(reference):
    return generate(reference)[0, len(PROMPT) :].tolist()


def logprobs_of(reference, token_ids):
    """One row for each generated token."""
    return torch.tensor(reference_logits(reference, PROMPT + token_ids)[len(PROMPT) - 1 : -1]).log_softmax(-1)


def test_each_token_is_streamed_once_with_its_logprobs(cluster, reference, expected):
    news = [each for part in cluster.client.stream(PROMPT, GREEDY, logprobs=2) for each in part.outputs]
    rows = logprobs_of(reference, expected)
    assert [i for each in news for i in each.token_ids] == expected
    assert [x for each in news for x in each.logprobs] == pytest.approx(rows[range(8), expected].tolist(), **CLOSE)
    assert [list(top) for each in news for top in each.top_logprobs] == rows.topk(2).indices.tolist()
    assert [each.finish_reason for each in news if each.finish_reason] == ["length"]


def test_a_handoff_carries_the_first_token_and_its_kv_is_pulled_and_released(split, expected):
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, seed=0, cache_salt="fresh")
    with split.counting("generation") as grew, prefilled(split, params) as handoff:
        assert [each.token_id for each in handoff.first_tokens] == expected[:1]
        assert split.total("blocks_in_use", "context") >= 3
        (output,), num_releases = decode(split, params, handoff.first_tokens, handoff.kv_source)
    assert (output.token_ids, num_releases) == (expected, 1)
    assert grew["kv_bytes_received"] > 0


@pytest.mark.parametrize(
    ("fields", "finish_reason"),
    [
        ({"max_tokens": 1}, "length"),
        ({"max_tokens": 1, "n": 3}, "length"),
        ({"logit_bias": {END_ID: 100}}, "stop"),
        ({"logit_bias": {OTHER_END_ID: 100}, "stop_token_ids": [9]}, "stop"),
        ({"logit_bias": {9: 100}, "stop_token_ids": [9], "ignore_eos": True, "n": 2}, "stop"),
        ({"logit_bias": {9: 100}, "stop_token_sequences": [[9]]}, "stop"),
    ],
    ids=str,
)
def test_the_first_token_can_end_a_request(cluster, fields, finish_reason):
    reply = cluster.client.generate(PROMPT, seed=0, **fields)
    count = fields.get("n", 1)
    assert [(len(each.token_ids), each.finish_reason) for each in reply.outputs] == [(1, finish_reason)] * count
    assert reply.usage.completion_tokens == count


def test_a_stop_id_is_listed_and_a_stop_string_is_cut(cluster, expected):
    (output,) = cluster.client.generate(PROMPT, GREEDY, stop_token_ids=[expected[4]]).outputs
    assert (output.token_ids, output.stop_reason) == (expected[: expected.index(expected[4]) + 1], expected[4])
    letter = byte_level_tokenizer().token_to_id("z")
    (output,) = cluster.client.generate(PROMPT, logit_bias={letter: 100}, stop="zzz").outputs
    assert (output.token_ids, output.text, output.stop_reason) == ([letter] * 3, "", "zzz")


@pytest.mark.parametrize("end_id", [END_ID, OTHER_END_ID])
def test_min_tokens_holds_back_every_end_id_and_ignore_eos_drops_it(cluster, end_id):
    (output,) = cluster.client.generate(PROMPT, min_tokens=4, max_tokens=9, logit_bias={end_id: 100}).outputs
    assert (output.token_ids.index(end_id), len(output.token_ids), output.finish_reason) == (4, 5, "stop")
    assert cluster.client.generate(PROMPT, GREEDY, logit_bias={end_id: 100}).outputs[0].token_ids == [end_id] * 8


def test_an_unset_max_tokens_is_the_room_left(cluster):
    (output,) = cluster.client.generate([5] * (MAX_POSITIONS - 3), ignore_eos=True).outputs
    assert (len(output.token_ids), output.finish_reason) == (3, "length")


def test_choices_differ_repeat_with_their_seed_and_may_be_greedy(cluster, expected):
    def choices(**fields):
        return [each.token_ids for each in cluster.client.generate(PROMPT, GREEDY, n=3, **fields).outputs]

    sampled = choices(temperature=2, seed=5)
    assert len(set(map(tuple, sampled))) == 3
    assert sampled == choices(temperature=2, seed=5) != choices(temperature=2, seed=6)
    assert choices() == choices(temperature=1e-40) == choices(temperature=3, top_k=1) == [expected] * 3


def test_one_choice_can_end_on_its_first_token_while_another_goes_on(split):
    fields = {"n": 2, "seed": 1, "temperature": 9, "ignore_eos": True}
    first = split.client.generate(PROMPT, max_tokens=1, **fields).outputs[0].token_ids
    reply = split.client.generate(PROMPT, max_tokens=5, stop_token_ids=first, **fields)
    assert [len(each.token_ids) for each in reply.outputs] == [1, 5]


def test_best_of_returns_the_likeliest_choice(cluster, reference):
    every = [each.token_ids for each in cluster.client.generate(PROMPT, GREEDY, temperature=1, n=4).outputs]
    best = max(every, key=lambda token_ids: logprobs_of(reference, token_ids)[range(8), token_ids].sum())
    (output,) = cluster.client.generate(PROMPT, GREEDY, temperature=1, best_of=4).outputs
    assert (output.token_ids, output.logprobs) == (best, [])


def test_penalties_and_bans_apply_from_the_first_token(cluster, reference, expected):
    def tokens(prompt=PROMPT, **fields):
        return cluster.client.generate(prompt, GREEDY, **fields).outputs[0].token_ids

    wanted = generate(reference, repetition_penalty=1.8, suppress_tokens=expected[:2])[0, len(PROMPT) :].tolist()
    assert tokens(repetition_penalty=1.8, bad_token_ids=expected[:2]) == wanted != expected
    # Counting the prompt's 60 would take 120 from the bias.
    assert tokens([9] * 60, logit_bias={9: 60}, frequency_penalty=2) == [9] * 8
    letter = byte_level_tokenizer().token_to_id("z")
    reply = cluster.client.generate([5], temperature=0, max_tokens=3, logit_bias={letter: 100}, bad="zz")
    assert [i == letter for i in reply.outputs[0].token_ids] == [True, False, True]


def test_logits_and_prompt_scores_are_whole_though_the_prompt_is_cached(cluster, reference, expected):
    cluster.client.generate(PROMPT, GREEDY)
    assert cluster.client.generate(PROMPT, GREEDY).usage.cached_tokens == 32
    fields = {"return_context_logits": True, "return_generation_logits": True, "logits_chunk_size": 3}
    reply = cluster.client.generate(PROMPT, GREEDY, n=2, prompt_logprobs=1, **fields)
    logits = reference_logits(reference, PROMPT + expected)
    scores = torch.tensor(logits[: len(PROMPT) - 1]).log_softmax(-1)
    np.testing.assert_allclose(reply.context_logits, logits[: len(PROMPT)], atol=2e-3)
    for output in reply.outputs:
        np.testing.assert_allclose(output.generation_logits, logits[len(PROMPT) - 1 : -1], atol=2e-3)
    assert reply.prompt_logprobs == pytest.approx(scores[range(len(scores)), PROMPT[1:]].tolist(), **CLOSE)
    assert [list(top) for top in reply.prompt_top_logprobs] == scores.topk(1).indices.tolist()
    assert reply.usage.cached_tokens == 0


def test_processed_logprobs_leave_out_what_was_filtered(cluster):
    reply = cluster.client.generate(PROMPT, GREEDY, temperature=1, top_k=2, logprobs=5, logprobs_mode="processed")
    tops = reply.outputs[0].top_logprobs
    assert [len(top) for top in tops] == [2] * 8
    assert [np.exp(list(top.values())).sum() for top in tops] == pytest.approx([1] * 8, **CLOSE)


def test_a_grammar_masks_the_first_token_and_a_bad_one_is_refused(cluster):
    def text(**guide):
        return cluster.client.generate(PROMPT, seed=1, max_tokens=40, guided_decoding=guide).outputs[0].text

    assert re.fullmatch("[a-f]{3}-[0-9]{2}", text(regex="[a-f]{3}-[0-9]{2}"))
    assert text(choice=["a.b (c)", "[x]|y+"]) in ("a.b (c)", "[x]|y+")
    assert json.loads(text(json={"enum": [12, "no"]})) in (12, "no")
    with pytest.raises(InvalidRequestError, match=r"(?i)guided.decoding"):
        text(regex="(")


@pytest.mark.parametrize("max_tokens", [1, 5])
def test_beams_are_those_of_transformers(beams, reference, max_tokens):
    search = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.5, "max_new_tokens": max_tokens}
    wanted = generate(reference, return_dict_in_generate=True, output_scores=True, **search)
    fields = {"use_beam_search": True, "n": 2, "best_of": 3, "length_penalty": 0.5, "max_tokens": max_tokens}
    outputs = beams.client.generate(PROMPT, GREEDY, **fields).outputs
    assert [each.token_ids for each in outputs] == wanted.sequences[:, len(PROMPT) :].tolist()
    assert [each.score for each in outputs] == pytest.approx(wanted.sequences_scores.tolist(), **CLOSE)


def test_a_beam_that_ends_on_its_first_token_goes_no_further(beams, expected):
    fields = {"use_beam_search": True, "n": 3, "max_tokens": 4, "stop_token_ids": expected[:1], "length_penalty": 0}
    best = beams.client.generate(PROMPT, GREEDY, **fields).outputs[0]
    assert (best.token_ids, best.finish_reason) == (expected[:1], "stop")


def test_decode_goes_on_from_known_tokens_without_a_kv_source(split):
    params = SamplingParams(temperature=0, n=3, seed=0, max_tokens=8, ignore_eos=True, frequency_penalty=2)
    whole = split.client.generate(PROMPT, params).outputs
    known = [Sample(each.index, i) for each, n in zip(whole, [5, 0, 8], strict=True) for i in each.token_ids[:n]]
    assert decode(split, params, map(wire.sample_to_wire, known))[0] == whole


def test_a_stream_that_is_closed_frees_everything(cluster):
    for count in (1, 2, 5):
        stream = cluster.client.stream(PROMPT, ignore_eos=True, n=2)
        assert len([next(stream) for _ in range(count)]) == count
        stream.close()
        cluster.assert_idle()
