"""What reaches TensorRT-LLM, and what is left in it afterwards."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest

from baton import BatonError, InvalidRequestError, SamplingParams, UnavailableError
from baton.outputs import Sample
from baton.transport import wire
from tests.support.clusters import run, wait_for
from tests.support.images_by_hand import Tile, request_of, start
from tests.support.models import END_ID, OTHER_END_ID
from tests.trtllm.support import PROMPT, assert_nothing_held, decode, held_blocks, on_standin, prefilled

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, seed=0)


def calls(cluster):
    return [call for engine in cluster.engines for call in engine.probe.calls]


@pytest.fixture(params=["http", "grpc"])
def send(request, trtllm):
    """Returns the settings that the context and the generation engine got."""

    def send(**fields):
        fields |= {"max_tokens": 3, "seed": 1}
        (trtllm.complete if request.param == "http" else trtllm.client.generate)(PROMPT, **fields)
        both = [engine.probe.calls[-1] for engine in trtllm.engines]
        assert [call.kind for call in both] == ["context_only", "generation_only"]
        return [call.params for call in both]

    return send


@pytest.mark.parametrize(("fields", "top_k"), [({}, 0), ({"top_k": -1}, 0), ({"top_k": 7}, 7)], ids=str)
def test_top_k_and_the_default_temperature_arrive(send, fields, top_k):
    assert [(each.top_k, each.temperature) for each in send(**fields)] == [(top_k, 1.0)] * 2


def test_stop_token_ids_are_added_to_the_models_end_ids(send):
    assert [each.stop_token_ids for each in send(stop_token_ids=[9])] == [[END_ID, OTHER_END_ID, 9]] * 2
    assert [each.stop_token_ids for each in send(stop_token_ids=[9], ignore_eos=True)] == [[9]] * 2


@pytest.mark.parametrize(("logprobs", "flat"), [(None, False), (0, True), (2, False)])
def test_logprobs_are_flat_when_only_the_chosen_tokens_are_wanted(send, logprobs, flat):
    assert [(each.logprobs, each.logprobs_simple_format) for each in send(logprobs=logprobs)] == [(logprobs, flat)] * 2


def test_no_two_requests_of_a_reply_share_a_seed_and_each_has_the_salt(trtllm):
    trtllm.client.generate(PROMPT, GREEDY, n=2, temperature=1, cache_salt="tenant")
    assert len({call.params.seed for call in calls(trtllm)}) == 4
    assert {call.cache_salt for call in calls(trtllm)} == {"tenant"}


def test_the_engine_alone_gives_two_tokens_for_one_but_the_verdict_comes_first(trtllm, standin):
    async def without_baton():
        settings = standin.SamplingParams(max_tokens=1)
        blank = standin.DisaggregatedParams(request_type="context_only")
        first = await trtllm.engines[0].generate_async(PROMPT, settings, disaggregated_params=blank)
        ticket = first.outputs[0].disaggregated_params
        ticket.request_type = "generation_only"
        return await trtllm.engines[1].generate_async(PROMPT, settings, disaggregated_params=ticket)

    two = run(without_baton()).outputs[0].token_ids
    trtllm.engines[1].probe.calls.clear()
    (output,) = trtllm.client.generate(PROMPT, GREEDY, max_tokens=1).outputs
    assert (len(two), output.token_ids, output.finish_reason) == (2, two[:1], "length")
    assert not trtllm.engines[1].probe.calls


def test_a_handoff_whose_verdict_is_final_is_still_collected(trtllm):
    trtllm.engines[1].probe.no_transfers.set()
    with trtllm.counting() as grew:
        (output,) = trtllm.client.generate(PROMPT, logit_bias={9: 100}, stop_token_ids=[9]).outputs
        assert (output.token_ids, trtllm.engines[0].probe.held_blocks) == ([9], 3)
        trtllm.engines[1].probe.no_transfers.clear()
        assert_nothing_held(trtllm)
    assert grew["handoffs_received"] == 1


def test_a_cancel_while_decoding_aborts(trtllm):
    trtllm.engines[1].probe.no_steps.set()
    stream = trtllm.client.stream(PROMPT, GREEDY, n=2)
    next(stream)
    wait_for(lambda: trtllm.total("running", "generation") == 2)
    stream.close()
    assert_nothing_held(trtllm)
    assert [call.aborted for call in trtllm.engines[1].probe.calls] == [True, True]


def test_a_cancel_during_the_prefill_aborts(trtllm):
    trtllm.engines[0].probe.no_steps.set()
    body = json.dumps({"prompt": PROMPT})
    url = trtllm.http.base_url
    with closing(HTTPConnection(url.host, url.port)) as connection:
        connection.request("POST", "/v1/completions", body)
        wait_for(lambda: calls(trtllm))
    wait_for(lambda: [call.aborted for call in calls(trtllm)] == [True])
    assert_nothing_held(trtllm)


def test_a_cancel_during_the_transfer_aborts_only_once_the_kv_has_been_pulled(trtllm):
    probe = trtllm.engines[1].probe
    probe.no_transfers.set()
    probe.no_steps.set()
    stream = trtllm.client.stream(PROMPT, GREEDY)
    next(stream)
    wait_for(lambda: probe.calls)
    stream.close()
    wait_for(lambda: not trtllm.total("blocks_in_use", "context"))  # so the router has closed both calls
    assert (trtllm.engines[0].probe.held_blocks, probe.calls[0].aborted) == (3, False)
    probe.no_transfers.clear()
    assert_nothing_held(trtllm)
    assert probe.calls[0].aborted


def test_a_stop_string_aborts_the_request_that_would_run_on(trtllm):
    trtllm.client.generate(PROMPT, logit_bias={9: 100}, stop_token_sequences=[[9, 9, 9]])
    assert trtllm.engines[1].probe.calls[0].aborted


def test_a_handoff_that_times_out_is_freed_and_its_prompt_computed_again(trtllm, model):
    wanted = trtllm.client.generate(PROMPT, GREEDY).outputs
    with on_standin(model, backend_args={"cache_transceiver_config": {"kv_transfer_timeout_ms": 50}}) as cluster:
        with prefilled(cluster, GREEDY) as handoff:
            wait_for(lambda: not held_blocks(cluster))
            assert decode(cluster, GREEDY, handoff.first_tokens, handoff.kv_source) == (wanted, 1)
        assert (cluster.engines[0].probe.timeouts, cluster.total("failed_transfers")) == (1, 1)


def test_a_reply_with_a_grammar_is_not_resumed_without_it(trtllm):
    params = SamplingParams(seed=0, guided_decoding={"regex": ".{9}"})
    with pytest.raises(BatonError, match="cannot resume a reply with guided_decoding"):
        decode(trtllm, params, [wire.sample_to_wire(Sample(0, 70))])


def test_a_damaged_kv_source_is_refused(trtllm):
    with prefilled(trtllm, GREEDY) as handoff:
        damaged = type(handoff.kv_source)(address=handoff.kv_source.address, arithmetic=handoff.kv_source.arithmetic)
        damaged.opaque = handoff.kv_source.opaque[:-3]
        with pytest.raises(BatonError, match="KV source is not one of"):
            decode(trtllm, GREEDY, handoff.first_tokens, damaged)
        decode(trtllm, GREEDY, handoff.first_tokens, handoff.kv_source)


@pytest.mark.parametrize("context", [0, 1])
def test_the_engines_context_length_error_is_a_400(model, context):
    with on_standin(
        model, context=context, max_num_tokens=32, backend_args={"enable_chunked_prefill": False}
    ) as cluster:
        for stream in (False, True):
            response = cluster.http.post("/v1/completions", json={"prompt": PROMPT, "stream": stream})
            assert response.status_code == 400
            assert "context length exceeded" in response.text and "max_num_tokens (32)" in response.text
            assert "prompt is too long" in response.text
            assert response.json()["error"]["code"] == "context_length_exceeded"
        cluster.engines[0].max_seq_len = 20
        with pytest.raises(InvalidRequestError, match=r"context length exceeded: .*maximum context length"):
            cluster.client.generate(PROMPT[:30])
        assert len(cluster.client.generate(PROMPT[:9], GREEDY).outputs[0].token_ids) == 6


BEAMS = {"use_beam_search": True, "n": 3}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("trtllm", BEAMS, "max_beam_width 1, so it serves no use_beam_search"),
        ("trtllm_unsplit", {"bad": ["a"], "ignore_eos": True}, "bad with ignore_eos"),
        ("trtllm", {"guided_decoding": {"regex": "a+"}, "min_tokens": 2}, "min_tokens with guided_decoding"),
        ("trtllm_beams", {}, "only use_beam_search with 3 beams"),
        ("trtllm_beams", BEAMS | {"stop": "a"}, "stop with use_beam_search"),
        ("trtllm_beams", BEAMS | {"logprobs": 1}, "logprobs above 0 with use_beam_search"),
        ("trtllm_beams", BEAMS | {"early_stopping": "never"}, "early_stopping"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name_before_it_is_asked(request, name, fields, message):
    cluster = request.getfixturevalue(name)
    with pytest.raises(InvalidRequestError, match=message):
        cluster.client.generate(PROMPT, **fields)
    assert not calls(cluster)


def test_a_worker_refuses_images(trtllm):
    with pytest.raises(InvalidRequestError, match="TensorRT-LLM backend does not support images"):
        start(trtllm, request_of([5], Tile(0), [6])).result(60)
    assert not calls(trtllm)


def test_a_step_that_fails_is_resumed_from_the_tokens_so_far(trtllm, monkeypatch):
    wanted = trtllm.client.generate(PROMPT, GREEDY).outputs
    engine = trtllm.engines[1]

    def fail_once(token_ids):
        if len(token_ids) == len(PROMPT) + 3:
            monkeypatch.undo()
            raise RuntimeError("CUDA out of memory")
        return type(engine).logits(engine, token_ids)

    monkeypatch.setattr(engine, "logits", fail_once)
    assert trtllm.client.generate(PROMPT, GREEDY).outputs == wanted
    assert engine.probe.calls[-1].prompt == PROMPT + wanted[0].token_ids[:3]


def test_an_engine_that_dies_fails_its_requests_and_the_health_check(model):
    with on_standin(model, context=0) as cluster:
        probe = cluster.engines[0].probe
        probe.no_steps.set()
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(decode, cluster, GREEDY)
            wait_for(lambda: probe.calls)
            probe.healthy = False
            assert isinstance(reply.exception(), UnavailableError)
        wait_for(lambda: cluster.http.get("/health").status_code == 503)


def test_a_grammar_in_gbnf_is_converted_and_allowed_token_ids_hold(trtllm):
    guide = {"grammar": 'root ::= "a" [0-9] "z"'}
    assert re.fullmatch(r"a\dz", trtllm.client.generate(PROMPT, guided_decoding=guide, seed=0).outputs[0].text)
    with pytest.raises(InvalidRequestError, match="neither Lark nor GBNF"):
        trtllm.client.generate(PROMPT, guided_decoding={"grammar": "root ::= ("})
    (output,) = trtllm.client.generate(PROMPT, allowed_token_ids=[50, 60], max_tokens=8, seed=0).outputs
    assert set(output.token_ids) <= {50, 60}
