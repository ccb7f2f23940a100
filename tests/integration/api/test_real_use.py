"""Ordinary requests from programs that were written for other servers."""

import json
import re

import jsonschema
import pytest
import tokenizers

from baton import InvalidRequestError
from baton.errors import ContextLengthError
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo
from baton.params import SamplingParams
from baton.requests.builder import build_request
from tests.integration.api.test_chat import NO_THINKING, both_ways
from tests.support.chats import HELLO, TOOLS, chat, chat_fixture, chatting, events, post_chat, save_chat_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")  # openai's own

plain, qwen = map(chat_fixture, ("plain", "qwen"))

BOOLEAN = {"type": "object", "properties": {"v": {"type": "boolean"}}, "required": ["v"], "additionalProperties": False}


def test_a_stop_string_in_the_thoughts_ends_nothing(tmp_path):
    script = ["<think>", " Question:", "</think>", " Four", ". Question: five"]
    with chatting(save_chat_model(tmp_path, "qwen", script)) as cluster:
        (choice,) = both_ways(cluster, stop=["Question:"], temperature=0)
        assert (choice.message.reasoning_content, choice.message.content) == ("Question:", "Four. ")
        (choice,) = both_ways(cluster, stop=["</think>"], temperature=0)
        assert (choice.message.reasoning_content, choice.message.content) == ("Question:", "")


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_offset_points_at_its_token_with_a_tokenizer_that_adds_bos(plain, as_ids):
    prompt = plain.tokenizer("the fox  é the").input_ids if as_ids else "the fox  é the"
    fields = {"echo": True, "logprobs": 0, "max_tokens": 4, "guided_regex": "[a-z ]+x{9}"}
    (choice,) = plain.complete(prompt, **fields)["choices"]
    logprobs = choice["logprobs"]
    assert (logprobs["tokens"][0], logprobs["text_offset"][:2]) == ("<s>", [0, 3 * as_ids])
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[1:]:
        assert token.startswith("bytes:") or choice["text"].startswith(token, offset)
    pairs = zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    assert logprobs["top_logprobs"] == [None, *({token: logprob} for token, logprob in list(pairs)[1:])]


@pytest.mark.parametrize("prompt", ["One two", [0, 1]])
def test_offsets_leave_out_the_space_that_sentencepiece_puts_first(prompt):
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁One": 0, "▁two": 1}, unk_token="▁One"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    library.decoder = tokenizers.decoders.Metaspace()
    info = ModelInfo("", 2, 9, frozenset())
    request = build_request(prompt, SamplingParams(echo=True, logprobs=0), info, Tokenizer(library.to_str()), False)
    assert (request.echo, request.echo_offsets) == ("One two", [0, 3])


def continued(said):
    return {"messages": [*HELLO, {"role": "assistant", "content": said}], "continue_final_message": True}


@pytest.mark.parametrize("said", ['{"v": ', '{"v":', "{", '{"v":tr', '{\n  "v": ', '{"v": true}'])
@pytest.mark.parametrize("family", ["plain", "qwen"])
def test_a_prefill_and_its_reply_together_fit_the_schema(request, family, said):
    cluster = request.getfixturevalue(family)
    for choice in both_ways(cluster, **continued(said), guided_decoding={"json": BOOLEAN}, n=2):
        jsonschema.validate(json.loads(said + choice.message.content), BOOLEAN)


def test_a_lead_in_is_no_part_of_the_grammar_and_json_that_cannot_fit_is_refused(plain):
    def reply(said, **guide):
        return plain.client.chat(**continued(said), guided_decoding=guide).outputs[0].text

    assert reply("The answer is ", choice=["yes"]) == "yes"
    assert reply("ye", choice=["yes"]) == "s"
    jsonschema.validate(json.loads(reply("Here it is:\n", json=BOOLEAN)), BOOLEAN)
    with pytest.raises(InvalidRequestError, match="does not fit"):
        reply('{"w": ', json=BOOLEAN)


def test_a_forced_call_has_only_the_arguments_that_its_tool_declares(plain):
    parameters = {"type": "object", "properties": {"city": {"const": "Oslo"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "get_weather", "parameters": parameters}}]
    comma = plain.tokenizer.convert_tokens_to_ids(",")
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "logit_bias": {comma: 100}}
    (choice,) = both_ways(plain, **fields)
    assert choice.message.tool_calls[0].function.arguments == '{"city": "Oslo"}'
    whole = plain.client.chat(HELLO, seed=0, **fields).usage.completion_tokens
    (cut,) = both_ways(plain, max_tokens=whole - 4, **fields)
    assert (cut.finish_reason, cut.message.content, len(cut.message.tool_calls)) == ("length", None, 1)


def test_a_prompt_that_is_too_long_says_so_in_the_words_that_clients_look_for(plain):
    for refuse in (lambda: plain.client.generate("a b " * 2000), lambda: plain.client.generate([5] * 2048)):
        with pytest.raises(ContextLengthError, match=r"^context length exceeded: the prompt has .* prompt is too long"):
            refuse()


def test_hints_and_keys_that_clients_add_to_messages_change_nothing(qwen):
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    added = {"provider_specific_fields": {"refusal": None}, "thinking_blocks": [], "function_call": None}
    result = {"role": "tool", "content": "noon"}
    clean = [*HELLO, {"role": "assistant", "tool_calls": [call]}, result]
    marked = call | {"index": 0, "extra_content": {}, "function": call["function"] | {"x": 1}}
    resent = [*HELLO, {"role": "assistant", "tool_calls": [marked], **added}, result]
    hints = {"prediction": {"type": "content", "content": "a"}, "verbosity": "low", "prompt_cache_options": {}}
    hints |= {"request_id": "r", "stream_options": {"include_usage": True}, "stop": "", "reasoning_effort": "medium"}
    expected = chat(qwen, clean, seed=0, max_tokens=9)["choices"]
    assert chat(qwen, resent, seed=0, max_tokens=9, enable_thinking=True, **hints)["choices"] == expected
    (output,) = qwen.client.chat(resent, seed=0, max_tokens=9, stop=[""], reasoning_effort="low").outputs
    assert output.message["content"] == expected[0]["message"]["content"]


@pytest.mark.parametrize(
    ("name", "value", "pattern"),
    [
        ("guided_json", BOOLEAN, '{"v": (true|false)}'),
        ("guided_choice", ["fox", "dog"], "fox|dog"),
        ("guided_regex", "[0-9]{3}", "[0-9]{3}"),
        ("guided_grammar", 'root ::= "a" | "b"', "[ab]"),
    ],
)
def test_vllms_older_names_for_guides(plain, name, value, pattern):
    assert re.fullmatch(pattern, plain.complete("the", **{name: value})["choices"][0]["text"])


def test_a_prompt_is_cut_to_its_last_tokens(plain):
    def prompt_ids(prompt, **fields):
        return plain.complete(prompt, return_token_ids=True, **fields)["choices"][0]["prompt_token_ids"]

    text = "the quick brown fox. " * 1000
    whole = plain.tokenizer(text).input_ids
    assert prompt_ids(text, truncate_prompt_tokens=5, max_tokens=1) == whole[-5:]
    assert prompt_ids(whole, truncate_prompt_tokens=-1, max_tokens=3) == whole[-2045:]
    assert prompt_ids([5, 6], truncate_prompt_tokens=5, max_tokens=1) == [5, 6]
    assert prompt_ids(whole, truncate_prompt_tokens=-1, max_tokens=4096) == whole[-2047:]
    reply = plain.client.chat([{"role": "user", "content": text}], truncate_prompt_tokens=7, max_tokens=1)
    assert reply.usage.prompt_tokens == 7


def test_only_allowed_tokens_are_drawn_also_under_a_grammar(plain):
    def drawn(**fields):
        outputs = plain.client.generate("the", n=8, max_tokens=8, temperature=100, seed=0, **fields).outputs
        return {token_id for output in outputs for token_id in output.token_ids}

    assert drawn(allowed_token_ids=[7, 8, 332]) == {7, 8, 332}
    a, b, digit = plain.tokenizer.convert_tokens_to_ids(["a", "b", "1"])
    assert drawn(allowed_token_ids=[a, b, digit], guided_decoding={"regex": "[a-z]+"}) == {a, b}


def test_only_allowed_tools_are_called_and_all_stay_in_the_prompt(qwen):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    fields = {"tools": TOOLS, "n": 8, "temperature": 100, "parallel_tool_calls": False, **NO_THINKING}
    choices = both_ways(qwen, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, **fields)
    assert {choice.message.tool_calls[0].function.name for choice in choices} == {"clock"}
    opener = {qwen.tokenizer.convert_tokens_to_ids("<tool_call>"): 100}
    fields |= {"temperature": 3, "logit_bias": opener, "allowed_tools": ["clock"], "return_token_ids": True}
    outputs = qwen.client.chat(HELLO, **fields).outputs
    assert {each.message["tool_calls"][0]["function"]["name"] for each in outputs} == {"clock"}
    assert "weather" in qwen.tokenizer.decode(outputs[0].message["prompt_token_ids"])


def test_what_cannot_be_enforced_is_skipped_unless_strict_and_then_the_refusal_says_how(plain):
    letter = {"type": "string", "pattern": "^(?!x)[a-z]$", "maxLength": 1}
    letters = {"type": "array", "items": letter, "uniqueItems": True, "maxItems": 2}
    schema = {"type": "object", "properties": {"a": letters}, "required": ["a"], "additionalProperties": False}

    def ways(strict):
        tool = {"type": "function", "function": {"name": "f", "parameters": schema, "strict": strict}}
        yield {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
        yield {"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}}

    for fields in ways(strict=False):
        message = chat(plain, seed=0, **fields)["choices"][0]["message"]
        assert len(json.loads(message["content"] or message["tool_calls"][0]["function"]["arguments"])["a"]) <= 2
    assert "a" in json.loads(
        plain.client.generate("a", guided_decoding={"json": schema, "strict": False}).outputs[0].text
    )
    for fields in ways(strict=True):
        assert '"strict": false' in post_chat(plain, **fields).json()["error"]["message"]


def test_a_chats_prompt_logprobs_are_at_the_top_alone(plain):
    reply = chat(plain, prompt_logprobs=1, max_tokens=1)
    assert "prompt_logprobs" not in reply["choices"][0]
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    assert events(post_chat(plain, prompt_logprobs=1, max_tokens=1, stream=True))[0]["prompt_logprobs"]
