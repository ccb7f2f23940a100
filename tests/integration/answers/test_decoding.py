"""Each way of decoding, through the split cluster, against transformers or arithmetic."""

import json
import random
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from baton import BatonError, InvalidRequestError
from baton.engine.core.collectors import LogitsBuffer
from baton.engine.sampling.grammar import GrammarCompiler
from baton.models.hub import describe
from tests.support.clusters import in_process
from tests.support.models import (
    END_ID,
    FAMILIES,
    OTHER_END_ID,
    VOCAB_SIZE,
    load_reference,
    reference_logits,
    save_tiny_model,
)
from tests.support.workloads import random_prompt

PROMPT = random_prompt(random.Random(0), 37)
END_IDS = [END_ID, OTHER_END_ID]


def log_softmax(rows):
    return torch.tensor(rows).log_softmax(-1).numpy()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        ({"logit_bias": {9: 4.5, END_ID: 3}}, {"sequence_bias": {(9,): 4.5, (END_ID,): 3.0}}),
        ({"logit_bias": {END_ID: 100}, "min_tokens": 5}, {"sequence_bias": {(END_ID,): 100.0}, "min_new_tokens": 5}),
        ({"bad_token_ids": list(range(3, 200))}, {"suppress_tokens": list(range(3, 200))}),
    ],
    ids=lambda fields: ",".join(fields),
)
def test_greedy_tokens_equal_transformers(precise, reference, ours, theirs):
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=30, eos_token_id=END_IDS, **theirs)
    (output,) = precise.client.generate(PROMPT, max_tokens=30, temperature=0, **ours).outputs
    assert output.token_ids == expected[0, len(PROMPT) :].tolist()


def test_a_bad_word_is_banned_with_and_without_a_space_but_its_start_is_not(split):
    q, z, space = (split.router.intake.tokenizer.encode(char)[0] for char in "QZ ")
    fields = {"logit_bias": {q: 60, z: 60, space: 60}, "max_tokens": 200, "seed": 0, "temperature": 3}
    assert "QZ" in split.client.generate(PROMPT, **fields).outputs[0].text
    text = split.client.generate(PROMPT, bad=["QZ"], **fields).outputs[0].text
    assert "QZ" not in text and "ZQ" in text


BEAM_CASES = [
    (width, length_penalty, early_stopping, repetition_penalty, end_rank)
    for width, (length_penalty, early_stopping, repetition_penalty, end_rank) in zip(
        [2, 3, 4, 5] * 4,
        [(p, e, 1.0, r) for p, r in [(1.0, 0), (0.0, 1), (2.0, 3), (-0.5, None)] for e in (False, True, "never")]
        + [(1.0, False, 1.5, 0), (0.7, True, 0.8, None)],
        strict=False,
    )
]


@pytest.mark.parametrize(("width", "length_penalty", "early_stopping", "repetition_penalty", "end_rank"), BEAM_CASES)
def test_beams_equal_transformers(
    precise, reference, width, length_penalty, early_stopping, repetition_penalty, end_rank
):
    """With `end_rank`, that one of the likeliest first tokens is an end id."""
    prompt = random_prompt(random.Random(f"{width} {length_penalty}"), 21)
    stop_ids = list(range(100, 125))
    if end_rank is not None:
        stop_ids.append(int(np.argsort(-reference_logits(reference, prompt)[-1])[end_rank]))
    end_ids = sorted({*END_IDS, *stop_ids})
    shared = {
        "length_penalty": length_penalty,
        "early_stopping": early_stopping,
        "repetition_penalty": repetition_penalty,
    }
    expected = reference.generate(
        torch.tensor([prompt]),
        max_new_tokens=18,
        num_beams=width,
        num_return_sequences=width,
        eos_token_id=end_ids,
        return_dict_in_generate=True,
        output_scores=True,
        **shared,
    )
    lengths = (expected.beam_indices >= 0).sum(1).tolist()
    beams = precise.client.generate(
        prompt, max_tokens=18, use_beam_search=True, n=width, stop_token_ids=stop_ids, **shared
    )
    sequences = [row[len(prompt) :][:length] for row, length in zip(expected.sequences.tolist(), lengths, strict=True)]
    assert [beam.token_ids for beam in beams.outputs] == sequences
    assert [beam.score for beam in beams.outputs] == pytest.approx(expected.sequences_scores.tolist(), abs=1e-3)


def test_beams_are_scored_by_capped_logits(tmp_path):
    folder = save_tiny_model(tmp_path, **FAMILIES["gemma4-moe"] | {"final_logit_softcapping": 2.0})
    reference = load_reference(folder)
    with in_process(describe(folder), compute_dtype="float32", kv_dtype="float32") as cluster:
        reply = cluster.client.generate(PROMPT, max_tokens=9, use_beam_search=True, n=3, ignore_eos=True)
    assert len(reply.outputs) == 3
    for beam in reply.outputs:
        logprobs = log_softmax(reference_logits(reference, PROMPT + beam.token_ids[:-1])[-9:])
        assert beam.score == pytest.approx(logprobs[range(9), beam.token_ids].mean(), abs=1e-3)


def test_beams_that_could_not_fit_an_empty_pool_are_refused(tiny):
    with in_process(tiny, kv_blocks=10) as cluster:
        with pytest.raises(InvalidRequestError, match="lower max_tokens"):
            cluster.client.generate([5] * 32, use_beam_search=True, n=4, max_tokens=34)
        reply = cluster.client.generate([5] * 32, use_beam_search=True, n=4, max_tokens=33, ignore_eos=True)
        assert reply.usage.completion_tokens == 4 * 33


def test_best_of_returns_the_likeliest_choices(split):
    fields = {"seed": 4, "max_tokens": 9, "ignore_eos": True}
    drawn = sorted(
        split.client.generate(PROMPT, n=6, logprobs=0, **fields).outputs, key=lambda each: -sum(each.logprobs)
    )
    best = split.client.generate(PROMPT, n=2, best_of=6, **fields)
    assert [(each.token_ids, each.logprobs) for each in best.outputs] == [(each.token_ids, []) for each in drawn[:2]]
    assert best.usage.completion_tokens == 18


def test_the_reported_seed_gives_the_answer_again(split):
    first, second = (split.client.generate(PROMPT, max_tokens=20, ignore_eos=True, temperature=3) for _ in range(2))
    again = split.client.generate(PROMPT, max_tokens=20, ignore_eos=True, temperature=3, seed=first.usage.seed)
    assert again.outputs == first.outputs != second.outputs


@pytest.mark.parametrize("fields", [{"n": 2, "top_k": 5}, {"n": 3, "use_beam_search": True}], ids=str)
def test_logits_and_logprobs_equal_transformers(precise, reference, fields):
    wanted = {"logprobs": 3, "prompt_logprobs": 2, "return_generation_logits": True, "return_context_logits": True}
    reply = precise.client.generate(PROMPT, max_tokens=11, seed=0, presence_penalty=1, **wanted, **fields)
    for output in reply.outputs:
        token_ids = PROMPT + output.token_ids
        logits = reference_logits(reference, token_ids[:-1])
        np.testing.assert_allclose(reply.context_logits, logits[: len(PROMPT)], atol=1e-3)
        np.testing.assert_allclose(output.generation_logits, logits[len(PROMPT) - 1 :], atol=1e-3)
        logprobs = log_softmax(logits)
        chosen = logprobs[range(len(logprobs)), token_ids[1:]]
        np.testing.assert_allclose(reply.prompt_logprobs + output.logprobs, chosen, atol=1e-3)
        counts = [2] * (len(PROMPT) - 1) + [3] * len(output.token_ids)
        for row, top, count in zip(logprobs, reply.prompt_top_logprobs + output.top_logprobs, counts, strict=True):
            assert list(top) == np.argsort(-row)[:count].tolist()
            np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-3)


def test_processed_logprobs_are_those_of_the_distribution_that_was_drawn_from(split):
    fields = {"temperature": 0.5, "top_k": 3, "logprobs": 5, "logprobs_mode": "processed", "max_tokens": 6, "seed": 0}
    (output,) = split.client.generate(PROMPT, return_generation_logits=True, **fields).outputs
    for row, token_id, logprob, top in zip(
        output.generation_logits, output.token_ids, output.logprobs, output.top_logprobs, strict=True
    ):
        kept = np.argsort(-row)[:3]
        assert top == pytest.approx(dict(zip(kept.tolist(), log_softmax(row[kept] / 0.5), strict=True)), abs=1e-5)
        assert logprob == top[token_id]


@pytest.mark.parametrize("fields", [{"n": 2, "top_p": 0.9}, {"n": 2, "use_beam_search": True}], ids=str)
def test_scoring_a_completion_returns_the_very_floats_that_generation_did(drafting, fields):
    for output in drafting.client.generate(
        PROMPT, max_tokens=40, seed=0, logprobs=4, logit_bias={9: 8}, **fields
    ).outputs:
        scored = drafting.client.generate(PROMPT + output.token_ids, max_tokens=1, prompt_logprobs=4)
        assert scored.prompt_logprobs[len(PROMPT) - 1 :] == output.logprobs
        assert scored.prompt_top_logprobs[len(PROMPT) - 1 :] == output.top_logprobs


LOGITS_CASES = [
    {"n": 3},
    {"n": 3, "use_beam_search": True, "stop_token_ids": list(range(100, 130))},
    {"n": 3, "stop_token_ids": list(range(100, 130))},
    {"logit_bias": {9: 100}},  # it repeats itself, so drafts are accepted
]


@pytest.mark.parametrize("fields", LOGITS_CASES, ids=lambda fields: ",".join(fields))
def test_logits_are_equal_for_every_chunk_size(baseline, drafting, fields):
    fields = {"max_tokens": 21, "seed": 1, "return_generation_logits": True} | fields
    expected = baseline.client.generate(PROMPT, **fields).outputs
    assert [each.generation_logits.shape for each in expected] == [
        (len(each.token_ids), VOCAB_SIZE) for each in expected
    ]
    assert "stop_token_ids" not in fields or min(len(each.token_ids) for each in expected) < 21
    with drafting.counting() as grew:
        for size in (1, 3, 8, 1000):
            whole = drafting.client.generate(PROMPT, logits_chunk_size=size, **fields).outputs
            parts = [
                each
                for news in drafting.client.stream(PROMPT, logits_chunk_size=size, **fields)
                for each in news.outputs
            ]
            for ours, theirs in zip(whole, expected, strict=True):
                rows = [part.generation_logits for part in parts if part.index == ours.index]
                streamed = np.concatenate([each for each in rows if each is not None])
                assert ours.generation_logits.tobytes() == streamed.tobytes() == theirs.generation_logits.tobytes()
    assert "logit_bias" not in fields or grew["drafts_accepted"] > 0


@pytest.mark.parametrize(
    ("streamed", "fields", "copies"),
    [
        (False, {}, [8, 8, 4]),
        (True, {}, [1] * 20),
        (True, {"logits_chunk_size": 3}, [3] * 6 + [2]),
        (False, {"logits_chunk_size": 1000}, [20]),
        (False, {"use_beam_search": True, "n": 2}, [16, 16, 8]),
    ],
)
def test_logits_move_to_the_host_once_a_chunk(split, monkeypatch, streamed, fields, copies):
    kind = type(split.backends[0]._engine.runner)
    seen = []
    to_host = kind.to_host
    monkeypatch.setattr(kind, "to_host", lambda runner, rows: seen.append(len(rows)) or to_host(runner, rows))
    call = split.client.stream if streamed else lambda *prompt, **settings: [split.client.generate(*prompt, **settings)]
    list(call(PROMPT, max_tokens=21, ignore_eos=True, return_generation_logits=True, **fields))
    assert seen == [1, *copies]  # the context worker's row comes first


def test_a_logits_buffer_that_overflows_is_an_error(split):
    runner = split.backends[1]._engine.runner
    buffer = LogitsBuffer(runner, Counter(), chunk_size=2, width=1, on_device=True)
    buffer.add(runner.new_rows(1))
    buffer.add(runner.new_rows(1))
    with pytest.raises(BatonError, match="overflowed"):
        buffer.add(runner.new_rows(1))


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["ok", "n"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("guide", "pattern"),
    [
        ({"json": SCHEMA}, r'\{"ok": (true|false), "n": \d\d?\}'),
        ({"regex": "é[0-9]{3}😀"}, "é[0-9]{3}😀"),
        ({"choice": ['say "hi"', "naïve 😀", "a|b"]}, r'say "hi"|naïve 😀|a\|b'),
        ({"grammar": 'start: "a" ("b" | "c")~2'}, "a[bc][bc]"),
        ({"grammar": 'root ::= "x" [0-9] "y"'}, "x[0-9]y"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("fields", [{"n": 6}, {"n": 3, "use_beam_search": True}, {"min_tokens": 60}], ids=str)
def test_a_grammar_holds_from_the_first_token(split, guide, pattern, fields):
    for output in split.client.generate(PROMPT, guided_decoding=guide, max_tokens=60, seed=0, **fields).outputs:
        assert re.fullmatch(pattern, output.text)
        assert output.finish_reason == "stop"


def test_json_object_gives_an_object(split):
    closers = {token_id: 6 for char in '"}' for token_id in split.router.intake.tokenizer.encode(char)}
    reply = split.complete(PROMPT, response_format={"type": "json_object"}, logit_bias=closers, n=8, seed=0)
    texts = [choice["text"] for choice in reply["choices"] if choice["finish_reason"] == "stop"]
    assert texts and all(isinstance(json.loads(text), dict) for text in texts)


def test_a_grammar_may_leave_fewer_beams_than_were_asked_for(split):
    fields = {"guided_decoding": {"choice": ["Q"]}, "use_beam_search": True, "return_generation_logits": True}
    outputs = split.client.generate(PROMPT, n=5, max_tokens=9, **fields).outputs
    assert [(each.text, len(each.generation_logits)) for each in outputs] == [("Q", 2)] * 2  # one for each end id


def test_beams_at_a_dead_end_leave_the_finished_ones(split):
    fields = {"guided_decoding": {"regex": "Q|XYZW"}, "bad": ["W"], "use_beam_search": True, "logprobs": 1}
    assert {each.text for each in split.client.generate(PROMPT, n=3, max_tokens=9, **fields).outputs} == {"Q"}


@pytest.mark.parametrize(
    "guide",
    [
        {"json": {"$ref": "#/d/0", "d": {str(i): {"items": {"$ref": f"#/d/{i + 1}"}} for i in range(1999)}}},
        {"grammar": "start:" + "(" * 400_000},
    ],
    ids=["refs", "brackets"],
)
def test_the_longest_chain_that_a_grammar_can_hold_overflows_no_stack(split, guide):
    with pytest.raises(InvalidRequestError, match="guided_decoding: "):
        split.client.generate(PROMPT, guided_decoding=guide)


def test_compiling_a_grammar_stalls_no_other_stream(split, monkeypatch):
    compiling = threading.Event()
    gate = threading.Event()
    compile_grammar = GrammarCompiler.compile

    def slowly(*arguments):
        compiling.set()
        gate.wait()
        return compile_grammar(*arguments)

    monkeypatch.setattr(GrammarCompiler, "compile", slowly)
    with ThreadPoolExecutor(1) as pool:
        guided = pool.submit(split.client.generate, PROMPT, guided_decoding={"choice": ["yes"]})
        compiling.wait()
        assert split.client.generate(PROMPT, max_tokens=9, ignore_eos=True).usage.completion_tokens == 9
        gate.set()
        assert guided.result().outputs[0].text == "yes"


def test_a_draft_model_that_is_the_target_is_always_accepted(tiny):
    for acceptance in ("exact", "rejection"):
        settings = {"speculation": "draft", "draft_model": tiny.name, "draft": tiny, "draft_acceptance": acceptance}
        with in_process(tiny, max_draft_branches=1, **settings) as cluster:
            cluster.client.generate(random_prompt(random.Random(1), 300), max_tokens=60, n=2, ignore_eos=True, seed=0)
            assert cluster.total("drafts_accepted") == cluster.total("drafts_proposed") > 80


def test_rejection_sampling_through_the_cluster_keeps_the_distribution(tiny, baseline):
    """With two tokens allowed, the share of each at a drafted position is known from the logprobs."""
    fields = {
        "logit_bias": {9: 100, 10: 100},
        "temperature": 4,
        "max_tokens": 30,
        "logprobs": 2,
        "logprobs_mode": "processed",
    }
    with in_process(tiny, speculation="suffix", draft_acceptance="rejection", max_batch_size=4) as cluster:
        outputs = [cluster.client.generate([9, 10] * 4, seed=seed, **fields).outputs[0] for seed in range(60)]
        assert 0 < cluster.total("drafts_accepted") < cluster.total("drafts_proposed")
    assert outputs[0] != baseline.client.generate([9, 10] * 4, seed=0, **fields).outputs[0]
    # A wrong rule would favour or shun the draft, which tends to repeat the token from two places back.
    steps = [(o.token_ids[i - 2], o.token_ids[i], o.top_logprobs[i]) for o in outputs for i in range(2, 30)]
    chances = np.exp([top[earlier] for earlier, _, top in steps])
    repeats = sum(earlier == token_id for earlier, token_id, _ in steps)
    assert abs(repeats - chances.sum()) < 4 * np.sqrt((chances * (1 - chances)).sum())


def test_a_stop_id_ends_a_reply_wherever_its_grammar_could_end(split):
    (stop_id,) = split.router.intake.tokenizer.encode("<s>", add_special_tokens=False)
    settings = {"stop_token_ids": [stop_id], "logit_bias": {stop_id: 100}, "temperature": 0, "max_tokens": 20}
    (output,) = split.client.generate("the", guided_decoding={"regex": "abc(d)*"}, **settings).outputs
    assert (output.text[:3], output.token_ids[-1], output.finish_reason) == ("abc", stop_id, "stop")
