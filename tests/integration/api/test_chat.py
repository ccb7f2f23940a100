"""Chat over HTTP and gRPC, with the real `openai` package."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from baton import AsyncClient, InvalidRequestError, SamplingParams
from baton.chat import Chat
from baton.outputs import collect
from baton.transport import rpc, wire
from baton.v1.inference_pb2_grpc import InferenceStub
from tests.support.chats import HELLO, TOOLS, chat, chat_fixture, chatting, events, post_chat, save_chat_model, tool
from tests.support.clusters import run
from tests.support.models import END_ID, OTHER_END_ID

pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")  # openai's own

plain, qwen, llama, mistral = map(chat_fixture, ("plain", "qwen", "llama", "mistral"))

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CALLED = [
    *HELLO,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Zürich"}'}}
        ],
    },
    {"role": "tool", "tool_call_id": "abcdefghi", "content": "<rain> & wind"},
]


def prompt_ids(cluster, messages, **fields):
    return chat(cluster, messages, max_tokens=1, return_token_ids=True, **fields)["choices"][0]["prompt_token_ids"]


def expected_ids(cluster, messages, **options):
    options = {"add_generation_prompt": True} | options
    return cluster.tokenizer.apply_chat_template(messages, return_dict=False, **options)


def both_ways(cluster, **fields):
    """A reply's choices, after checking that the stream and gRPC give the same."""
    fields = {"messages": HELLO, "seed": 0} | fields
    known = {name: fields[name] for name in ("messages", "tools", "tool_choice") if name in fields}
    whole = cluster.openai.chat.completions.create(model="tiny", **known, extra_body=fields).choices
    state = ChatCompletionStreamState()
    for chunk in cluster.openai.chat.completions.create(model="tiny", **known, extra_body=fields, stream=True):
        state.handle_chunk(chunk)

    def gist(message):
        calls = [
            (each["id"], each["function"]["name"], each["function"]["arguments"])
            for each in message.get("tool_calls") or ()
        ]
        return message["role"], message["content"] or "", message.get("reasoning_content"), calls

    expected = [(gist(each.message.model_dump()), each.finish_reason) for each in whole]
    streamed = sorted(state.current_completion_snapshot.choices, key=lambda each: each.index)
    assert [(gist(each.message.model_dump()), each.finish_reason) for each in streamed] == expected
    assert [(gist(each.message), each.finish_reason) for each in cluster.client.chat(**fields).outputs] == expected
    return whole


@pytest.mark.parametrize("family", ["qwen", "llama", "mistral"])
def test_the_prompt_is_the_one_that_transformers_makes(request, family):
    cluster = request.getfixturevalue(family)
    as_objects = json.loads(json.dumps(CALLED))
    as_objects[1]["content"] = ""
    as_objects[1]["tool_calls"][0]["function"]["arguments"] = {"city": "Zürich"}
    expected = expected_ids(cluster, as_objects, tools=TOOLS)
    assert prompt_ids(cluster, CALLED, tools=TOOLS) == expected
    assert cluster.http.post("/tokenize", json={"messages": CALLED, "tools": TOOLS}).json()["tokens"] == expected
    (output,) = cluster.client.chat(CALLED, tools=TOOLS, max_tokens=1, return_token_ids=True).outputs
    assert output.message["prompt_token_ids"] == expected


@pytest.mark.parametrize("add_special_tokens", [None, False, True])
def test_a_tokenizer_and_a_template_that_both_add_bos_give_one(plain, add_special_tokens):
    assert plain.tokenizer("a").input_ids[0] == 0
    token_ids = prompt_ids(plain, HELLO, add_special_tokens=add_special_tokens)
    assert (token_ids, token_ids.count(0)) == (expected_ids(plain, HELLO), 1)


def test_parts_developers_and_template_variables_reach_the_template(qwen):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}, *HELLO]
    joined = [{"role": "system", "content": "a\nb"}, *HELLO]
    expected = expected_ids(qwen, joined, enable_thinking=False)
    assert prompt_ids(qwen, parts, **NO_THINKING) == prompt_ids(qwen, parts, reasoning_effort="none") == expected
    assert prompt_ids(qwen, parts) == expected_ids(qwen, joined) != expected


def test_a_final_message_can_be_continued_or_left_closed(plain):
    begun = [*HELLO, {"role": "assistant", "content": "the lazy"}]
    closed = expected_ids(plain, begun, add_generation_prompt=False)
    continued = expected_ids(plain, begun, add_generation_prompt=False, continue_final_message=True)
    assert prompt_ids(plain, begun, add_generation_prompt=False) == closed
    assert prompt_ids(plain, begun, continue_final_message=True) == continued != closed


def test_a_template_that_knows_no_tools_is_told_about_them_in_text(plain):
    prompt = plain.tokenizer.decode(prompt_ids(plain, CALLED, tools=TOOLS))
    assert json.dumps(TOOLS[0]["function"], ensure_ascii=False) in prompt
    assert 'assistant: <tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call><eot>' in prompt
    assert "user: The call is done, and returned: <rain> & wind" in prompt


def test_a_chat_is_the_completion_of_its_prompt(plain):
    fields = {"n": 2, "seed": 5, "temperature": 0.7}
    expected = plain.client.generate(expected_ids(plain, HELLO), max_tokens=12, logprobs=2, **fields)
    reply = plain.openai.chat.completions.create(
        model="tiny", messages=HELLO, max_completion_tokens=12, logprobs=True, top_logprobs=2, user="u", **fields
    )
    assert (reply.object, reply.usage.completion_tokens) == ("chat.completion", expected.usage.completion_tokens)
    assert reply.weights_version == expected.usage.weights_version != ""
    for choice, output in zip(reply.choices, expected.outputs, strict=True):
        assert (choice.message.content, choice.finish_reason) == (output.text, output.finish_reason)
        entries = choice.logprobs.content
        assert [each.logprob for each in entries] == output.logprobs
        assert [[top.logprob for top in each.top_logprobs] for each in entries] == [
            list(top.values()) for top in output.top_logprobs
        ]
        spelled = bytes(byte for each in entries for byte in each.bytes).decode(errors="replace")
        assert spelled == plain.tokenizer.decode(output.token_ids)
    both_ways(plain, max_tokens=12, **fields)


def test_the_unary_call_and_both_python_clients_agree(plain):
    params = SamplingParams(seed=1, max_tokens=9, n=2)
    expected = plain.client.chat(HELLO, params).outputs
    stub = InferenceStub(rpc.client_channel(plain.grpc_address))
    unary = stub.Chat(wire.chat_to_wire(Chat.parse({"messages": HELLO}), params))
    assert collect("", wire.PieceReader().read(unary)).outputs == expected

    async def ask():
        async with AsyncClient(plain.grpc_address) as client:
            chats = [each async for news in client.stream_chat(HELLO, params) for each in news.outputs]
            texts = [each async for news in client.stream(expected_ids(plain, HELLO), params) for each in news.outputs]
            return (await client.chat(HELLO, params)).outputs, chats, texts

    whole, chats, texts = run(ask())
    assert whole == expected
    for output in expected:
        assert "".join(each.message["content"] for each in chats if each.index == output.index) == output.text
        assert "".join(each.text for each in texts if each.index == output.index) == output.text


def test_the_async_openai_client_streams_with_usage(plain):
    async def ask():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(**plain.openai_options, http_client=http) as client:
            fields = {"model": (await client.models.retrieve("tiny")).id, "seed": 3, "max_tokens": 8}
            stream = await client.chat.completions.create(
                messages=HELLO, stream=True, stream_options={"include_usage": True}, **fields
            )
            completion = await client.completions.create(prompt=[expected_ids(plain, HELLO)], **fields)
            return [chunk async for chunk in stream], completion

    (*chunks, last), completion = run(ask())
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == completion.choices[0].text
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert (last.choices, last.usage.total_tokens) == ([], completion.usage.total_tokens)
    assert {chunk.weights_version for chunk in [*chunks, last]} == {completion.weights_version}


class Trip(pydantic.BaseModel):
    class Stop(pydantic.BaseModel):
        city: Literal["Oslo", "Zürich"]

    first: Stop
    by_train: bool


def test_parse_gives_objects_for_a_response_format_and_for_a_tool(plain):
    fields = {"model": "tiny", "messages": HELLO, "seed": 0}
    message = plain.openai.chat.completions.parse(**fields, response_format=Trip).choices[0].message
    assert isinstance(message.parsed, Trip)
    tools = [openai.pydantic_function_tool(Trip)]
    named = {"type": "function", "function": {"name": "Trip"}}
    called = plain.openai.chat.completions.parse(**fields, tools=tools, tool_choice=named).choices[0].message
    (call,) = called.tool_calls
    assert isinstance(call.function.parsed_arguments, Trip)
    result = {"role": "tool", "tool_call_id": call.id, "content": "booked"}
    for resent in ([message, *HELLO, called], [message.model_dump(), *HELLO, called.model_dump()]):
        plain.openai.chat.completions.create(model="tiny", messages=[*HELLO, *resent, result], max_tokens=1)


@pytest.mark.parametrize("family", ["plain", "qwen", "llama", "mistral"])
def test_a_model_of_random_weights_makes_a_required_or_named_call(request, family):
    cluster = request.getfixturevalue(family)
    fields = {"tools": TOOLS, "n": 4, "temperature": 3, **NO_THINKING}
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    required = both_ways(cluster, tool_choice="required", **fields)
    single = both_ways(cluster, tool_choice="required", parallel_tool_calls=False, **fields)
    named = both_ways(cluster, tool_choice={"type": "function", "function": {"name": "weather"}}, **fields)
    for choice in required + single + named:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert len({call.id for call in choice.message.tool_calls}) == len(choice.message.tool_calls) > 0
        for call in choice.message.tool_calls:
            jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
    assert [len(choice.message.tool_calls) for choice in single] == [1] * 4
    assert [[call.function.name for call in choice.message.tool_calls] for choice in named] == [["weather"]] * 4


@pytest.mark.parametrize(("family", "opener"), [("qwen", "<tool_call>"), ("llama", "{"), ("mistral", "[TOOL_CALLS]")])
def test_a_strict_tool_is_optional_but_a_call_of_it_is_valid(request, family, opener):
    cluster = request.getfixturevalue(family)
    fields = {
        "tools": [tool("weather", strict=True, city={"const": "Oslo"})],
        "parallel_tool_calls": False,
        **NO_THINKING,
    }
    opener_id = cluster.tokenizer.convert_tokens_to_ids(opener)
    (called,) = both_ways(cluster, logit_bias={opener_id: 100}, **fields)
    assert [call.function.arguments for call in called.message.tool_calls] == ['{"city": "Oslo"}']
    (spoken,) = both_ways(cluster, logit_bias={opener_id: -100}, max_tokens=10, **fields)
    assert spoken.message.content and not spoken.message.tool_calls


@pytest.mark.parametrize("forced", [False, True])
def test_a_grammar_leaves_room_for_thoughts(qwen, forced):
    think, end_think, letter = qwen.tokenizer.convert_tokens_to_ids(["<think>", "</think>", "Q"])
    fields = {"logit_bias": {think: 100, letter: 100, end_think: 70}, "frequency_penalty": 2, "temperature": 0}
    fields["chat_template_kwargs"] = {"force_thinking": forced}
    (answer,) = both_ways(qwen, guided_decoding={"json": {"const": [1, 2]}}, **fields)
    (call,) = both_ways(qwen, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False, **fields)
    assert set(answer.message.reasoning_content) == set(call.message.reasoning) == {"Q"}
    assert (answer.message.content, call.message.tool_calls[0].function.name) == ("[1, 2]", "clock")
    assert both_ways(qwen, guided_decoding={"regex": "abc"}, **fields)[0].message.content == "abc"


_ARGUMENTS = '{"city":  "Z\\u00fcrich"}'
SCRIPTS = {
    "qwen": [
        *("<think>", "\nHm, ", "rain?\n", "</think>", "\n\nLet me look.\n\n", "<tool_call>", '\n{"name": "wea'),
        *('ther", "arguments": ' + _ARGUMENTS + "}\n", "</tool_call>"),
    ],
    "llama": ["<|python_tag|>", '{"name": "weather", "param', 'eters": ' + _ARGUMENTS + "}"],
    "mistral": ["Let me look.", "<s>", "[TOOL_CALLS]", ' [{"name": "weather", "arguments": ' + _ARGUMENTS + "}]"],
}


@pytest.mark.parametrize(
    ("family", "thoughts", "content"),
    [("qwen", "Hm, rain?", "Let me look."), ("llama", None, None), ("mistral", None, "Let me look.")],
)
def test_auto_reads_each_familys_own_form(tmp_path, family, thoughts, content):
    with chatting(save_chat_model(tmp_path, family, SCRIPTS[family]), context=0) as cluster:
        (choice,) = both_ways(cluster, tools=TOOLS, temperature=0)
        (call,) = choice.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("weather", _ARGUMENTS)
        assert (getattr(choice.message, "reasoning_content", None), choice.message.content) == (thoughts, content)
        assert choice.finish_reason == "tool_calls"
        result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
        both_ways(cluster, messages=[*HELLO, choice.message.model_dump(), result], tools=TOOLS, temperature=0)

        (unparsed,) = both_ways(cluster, tools=TOOLS, tool_choice="none", temperature=0)
        assert (unparsed.finish_reason, unparsed.message.tool_calls) == ("stop", None)
        assert _ARGUMENTS in unparsed.message.content


def test_an_emoji_and_a_stop_string_are_whole_from_the_first_token(plain):
    assert both_ways(plain, guided_decoding={"choice": ["😀ab"]})[0].message.content == "😀ab"
    chunks = events(post_chat(plain, guided_decoding={"choice": ["QZ and more"]}, stop="QZ", stream=True))
    assert {chunk["choices"][0]["delta"]["content"] for chunk in chunks} == {""}


def test_what_load_tools_send_is_accepted(plain):
    response = plain.http.post(
        "/v1/chat/completions",
        headers={"x-request-id": "bench-7"},
        json={
            "messages": [{"role": "user", "name": "ann", "content": [{"type": "text", "text": "the"}]}],
            "stop": None,
            "logprobs": None,
            "tools": None,
            "repetition_penalty": 1.0,
            "metadata": {"a": "b"},
            "max_completion_tokens": 4,
            "ignore_eos": True,
            "stream": True,
            "return_timeline": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        },
    )
    *chunks, last = events(response)
    assert response.headers["x-request-id"] == "bench-7"
    assert all(chunk["usage"]["completion_tokens"] and chunk["object"] == "chat.completion.chunk" for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 4)
    assert {"prefill", "decode"} <= {span["stage"] for span in last["timeline"]}
    assert ["timeline" in chunk for chunk in [*chunks, last]] == [False] * len(chunks) + [True]


@pytest.mark.parametrize("given", [b"\xff\xfe", b"a\tb", b"a" * 300, b""], ids=len)
def test_a_request_id_that_is_no_short_plain_text_is_replaced(plain, given):
    response = plain.http.post("/v1/chat/completions", headers={"x-request-id": given}, json={})
    assert (response.status_code, len(response.headers["x-request-id"])) == (400, 32)


def test_tokenize_and_detokenize_are_the_tokenizers(plain):
    text = "the fox é😀 " * 1000  # more than the context length
    for add in (True, False):
        reply = plain.http.post("/tokenize", json={"prompt": text, "add_special_tokens": add}).json()
        assert reply["tokens"] == plain.tokenizer(text, add_special_tokens=add).input_ids
        assert reply["count"] == len(reply["tokens"]) > reply["max_model_len"]
    assert plain.http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": text}
    assert plain.http.post("/tokenize", json={"prompt": "the", "return_token_strs": True}).json()["token_strs"] == [
        "<s>",
        "the",
    ]
    assert plain.http.post("/detokenize", json={"tokens": list(range(333))}).status_code == 200
    for path, body in [
        ("/detokenize", {"tokens": [333]}),
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a", "messages": HELLO}),
    ]:
        assert plain.http.post(path, json=body).status_code == 400


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


BAD_ON_BOTH = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "needs content"),
    ({"messages": [{**HELLO[0], "reasoning_content": "a"}]}, "only in an assistant's"),
    ({"messages": [{"role": "assistant", "content": "a", "prompt_token_ids": [1]}, *HELLO]}, "generation_token_ids"),
    (
        {"messages": [{"role": "assistant", "prompt_token_ids": [1], "generation_token_ids": [999]}, *HELLO]},
        "vocabulary",
    ),
    ({"messages": [{"role": "assistant", "prompt_token_ids": [1], "generation_token_ids": [9]}]}, "add a turn"),
    (user("a b " * 2048), "context length"),
    (user("a\ud800"), "surrogate"),
    (user([{"type": "image_url", "image_url": {"url": "x"}}]), "takes no images"),
    ({"tools": [tool("a\ud800")]}, "name"),
    ({"tools": [tool("a", b={"description": "\ud800"})]}, "surrogate"),
    ({"tools": [tool("a"), tool("a")]}, "one name"),
    ({"tools": [{"type": "web_search"}]}, "tools[0]"),
    ({"tools": [tool("a", strict=True, b={"type": "wat"})], "tool_choice": "required"}, "wat"),
    ({"tools": TOOLS, "tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
    ({"tools": TOOLS, "guided_decoding": {"regex": "a"}}, "guided_decoding"),
    ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "tool_choice"),
    ({"tool_choice": "required"}, "tools"),
    ({"chat_template_kwargs": {"enable_thinkng": False}}, "enable_thinkng"),
    ({"chat_template_kwargs": {"messages": []}}, "messages"),
    ({"reasoning_effort": "heroic"}, "reasoning_effort"),
    ({"tools": TOOLS, "allowed_tools": ["other"]}, "allowed_tools"),
    ({"messages": [*HELLO, {"role": "assistant", "content": "a", "prefix": True}]}, "continue_final_message"),
    ({"colour": 1, "size": 2}, "'colour', 'size'"),
    ({"add_generation_prompt": True, "continue_final_message": True}, "disagree"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"top_k": 0.5}, "top_k"),
    ({"seed": 2**64}, "seed"),
    ({"max_tokens": 0}, "max_tokens"),
    *(({"logit_bias": {key: 1}}, "logit_bias") for key in ("999999", "-1", "abc")),
]
BAD_IN_JSON = [
    ({"logprobs": True, "top_logprobs": 60_000}, "top_logprobs"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"logprobs": 2}, "logprobs"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"functions": [{"name": "a"}]}, "functions"),
]


@pytest.mark.parametrize(("fields", "named"), BAD_ON_BOTH + BAD_IN_JSON, ids=lambda value: ascii(value)[:40])
def test_a_bad_chat_is_refused_before_any_stream(qwen, fields, named):
    for streamed in (False, True):
        response = post_chat(qwen, stream=streamed, **fields)
        assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
        assert named in response.json()["error"]["message"]
    if (fields, named) in BAD_ON_BOTH:
        with pytest.raises(InvalidRequestError) as refusal:
            qwen.client.chat(**{"messages": HELLO} | fields)
        assert named in str(refusal.value)


def test_errors_have_openais_fields(plain):
    def refusal(kind, **fields):
        with pytest.raises(kind) as raised:
            plain.openai.chat.completions.create(**{"model": "tiny", "messages": HELLO} | fields)
        return raised.value.param, raised.value.code

    assert refusal(openai.BadRequestError, temperature=-1) == ("temperature", None)
    assert refusal(openai.BadRequestError, **user("a b " * 9999)) == (None, "context_length_exceeded")
    assert refusal(openai.NotFoundError, model=plain.folder) == (None, "model_not_found")


def test_a_model_without_a_template_says_which_flag_gives_one(split):
    assert "--chat-template" in post_chat(split).json()["error"]["message"]


@pytest.mark.parametrize("family", ["plain", "qwen", "llama", "mistral"])
@pytest.mark.parametrize("ending", [[], [END_ID], [OTHER_END_ID]], ids=str)
def test_a_turn_that_carries_ids_is_kept_and_closed_once(request, family, ending):
    cluster = request.getfixturevalue(family)
    earlier = expected_ids(cluster, HELLO)
    letters = cluster.tokenizer.convert_tokens_to_ids(list("the"))
    turn = {
        "role": "assistant",
        "content": "the",
        "prompt_token_ids": earlier,
        "generation_token_ids": letters + ending,
    }
    token_ids = prompt_ids(cluster, [*HELLO, turn, *HELLO])
    closer = " </s>" if family == "mistral" else "<eot>"
    rendered = cluster.tokenizer.decode(expected_ids(cluster, [*HELLO, turn, *HELLO]))
    after = rendered.partition(f"the{closer}")[2]
    assert token_ids[: len(earlier) + 3] == earlier + letters
    assert (
        cluster.tokenizer.decode(token_ids[len(earlier) + 3 :]) == (cluster.tokenizer.decode(ending) or closer) + after
    )
    assert prompt_ids(cluster, [*HELLO, turn], continue_final_message=True) == earlier + letters + ending
