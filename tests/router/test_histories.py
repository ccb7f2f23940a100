"""Whatever an agent has in its history becomes a chat."""

import json
import random
import sys
import typing
from types import UnionType

import pytest
import typing_extensions
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.responses import ResponseInputItemParam, ToolParam
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from openai.types.shared_params import Reasoning

from baton.chat import Image, with_stand_ins
from baton.errors import InvalidRequestError
from baton.router.http.dialects.chat_completions import parse as parse_chat
from baton.router.http.dialects.conversation import Conversation
from baton.router.http.dialects.custom_chat import CustomCalls
from baton.router.http.dialects.custom_tools import InputStream, input_of
from baton.router.http.dialects.messages import request as messages
from baton.router.http.dialects.responses import request as responses
from baton.router.http.routes import parse_tokenize
from tests.support.image_chats import data_url

ASK = {"role": "user", "content": "Go on."}
PIXELS = "iVBORw0KGgo"
IMAGE_LINE = "[An image was left out here, because the model reads only text.]"
INPUT_IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PIXELS}"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXELS}}
SCREENSHOT = {"type": "computer_call_output", "call_id": "a", "output": INPUT_IMAGE | {"type": "computer_screenshot"}}
SEE = {"type": "text", "text": "See:"}
RAIN = {"type": "text", "text": "rain"}
USE = {"type": "tool_use", "id": "a", "name": "look", "input": {}}


def of_items(*items, **fields):
    return responses.parse({"input": list(items), **fields}).chat


def of_turns(*turns, **fields):
    return messages.parse({"messages": list(turns), **fields}).chat


def of_result(**fields):
    result = {"type": "tool_result", "tool_use_id": "a", **fields}
    return of_turns(ASK, {"role": "assistant", "content": [USE]}, {"role": "user", "content": [result]}).messages[-1]


def names(chat):
    return [tool["function"]["name"] for tool in chat.tools]


def calls(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


def function(name):
    return {"type": "function", "name": name}


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"About {name}.", "tools": list(tools)}


def samples(kind, depth=0):
    """Give values of one of the packages' types. Together they take every branch of every union in it."""
    origin = typing.get_origin(kind)
    inner = typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return samples(inner[0], depth)
    if origin is typing.Literal:
        return [inner[0]]
    if origin in (typing.Union, UnionType):
        return [value for each in inner for value in samples(each, depth)]
    if origin and len(inner) == 1 and inner[0] is not bytes:
        return [[value] for value in samples(inner[0], depth)]
    if not typing_extensions.is_typeddict(kind):
        return {str: ["word"], int: [1], float: [1.0], bool: [True], object: [{}], dict: [{}]}.get(origin or kind, [])
    hints = typing_extensions.get_type_hints(kind, include_extras=True) if depth < 6 else {}
    fields = {key: values for key, hint in hints.items() if (values := samples(hint, depth + 1))}
    first = {key: values[0] for key, values in fields.items()}
    return [first, *(first | {key: value} for key, values in fields.items() for value in values[1:])]


def test_every_item_and_tool_that_the_openai_package_knows_is_served():
    items = [item for item in samples(ResponseInputItemParam) if item["type"] != "item_reference"]
    assert len({item["type"] for item in items}) > 30
    for item in items:
        assert of_items(ASK, item, ASK).messages[-1] == ASK
    for tool in samples(ToolParam):
        assert len(of_items(ASK, tools=[tool]).tools) >= (tool["type"] in ("function", "custom", "namespace"))
    assert set(ResponseCreateParamsBase.__annotations__) <= set(responses.REQUEST.schema["properties"])


def test_every_block_tool_and_field_that_the_anthropic_package_knows_is_served():
    blocks = samples(BetaContentBlockParam)
    assert len({block["type"] for block in blocks}) > 20
    for block in blocks:
        role = "user" if block["type"] == "tool_result" else "assistant"
        assert of_turns(ASK, {"role": role, "content": [block]}, ASK).messages[-1] == ASK
    for tool in samples(BetaToolUnionParam):
        assert len(of_turns(ASK, tools=[tool]).tools) == (tool["type"] == "custom")
    refused = set()
    for field, hint in typing_extensions.get_type_hints(MessageCreateParamsBase).items():
        for value in samples(hint) if field not in ("messages", "tools") else ():
            try:
                of_turns(ASK, tools=[{"name": "word"}], **{field: value})
            except InvalidRequestError:
                refused.add(field)
    assert refused == {"compaction", "resumption", "thread"}  # each needs a server that keeps or shortens a history


def as_text(message):
    """Give what a model of text reads of a message."""
    return with_stand_ins(message["content"], lambda image: IMAGE_LINE)


def test_an_image_keeps_its_place_and_its_name_wherever_it_is():
    url = INPUT_IMAGE["image_url"]
    said = {"role": "user", "content": [SEE, SEE, INPUT_IMAGE, INPUT_IMAGE, SEE]}
    images = [Image(url, "input[1].content[2]"), Image(url, "input[1].content[3]")]
    assert of_items(ASK, said).messages[1]["content"] == ["See:\nSee:", *images, "See:"]
    for kind in "function_call_output", "custom_tool_call_output":
        (result,) = of_items({"type": kind, "call_id": "a", "output": [INPUT_IMAGE]}).messages
        assert result["content"] == [Image(url, "input[0].output[0]")]
    assert of_items(SCREENSHOT).messages[0]["content"] == [Image(url, "input[0].output")]

    url = f"data:image/*;base64,{PIXELS}"
    linked = {"type": "image", "source": {"type": "url", "url": "https://pictures.test/a.png"}}
    images = [Image(url, "messages[0].content[0]"), Image("https://pictures.test/a.png", "messages[0].content[1]")]
    assert of_turns({"role": "user", "content": [IMAGE, linked]}).messages[0]["content"] == images
    document = {"type": "document", "title": "Log", "source": {"type": "content", "content": [IMAGE]}}
    inner = Image(url, "messages[2].content[0].content[0].source.content[0]")
    assert of_result(content=[document])["content"] == ["Log", inner]
    assert of_items(ASK).stands_in_for_images and of_turns(ASK).stands_in_for_images
    assert PIXELS not in str(of_items(said, {"type": "image_generation_call", "result": PIXELS}))


def test_a_model_of_text_reads_a_line_for_each_image_even_a_broken_one():
    empty = {"type": "text", "text": ""}
    by_id = {"type": "input_image", "file_id": "file-1"}
    for image in INPUT_IMAGE, IMAGE, by_id, {"type": "image", "source": 7}, {"type": "image_url", "image_url": ""}:
        said = {"role": "user", "content": [empty, image, image, SEE]}
        expected = f"\n{IMAGE_LINE}\n{IMAGE_LINE}\nSee:"
        assert as_text(of_items(said).messages[0]) == as_text(of_turns(said).messages[0]) == expected
        assert as_text(of_result(content=[image, SEE], is_error=True)) == f"Error: {IMAGE_LINE}\nSee:"
        assert as_text(of_result(content=[SEE, image], is_error=True)) == f"Error: See:\n{IMAGE_LINE}"
        assert of_items({"role": "assistant", "content": [image]}, ASK).messages[0]["content"] == IMAGE_LINE
        assert of_turns(ASK, system=[SEE, image]).messages[0]["content"] == f"See:\n{IMAGE_LINE}"
    assert as_text(of_items(SCREENSHOT).messages[0]) == IMAGE_LINE
    assert "file_id" in of_items({"role": "user", "content": [by_id]}).images[0].defect


def test_chat_takes_an_image_in_each_spelling_and_drops_its_hints():
    as_object = {"type": "image_url", "image_url": {"url": "data:a", "detail": "low"}, "uuid": "seen"}
    as_string = {"type": "image_url", "image_url": "data:b"}
    result = {"role": "tool", "tool_call_id": "a", "content": [as_string]}
    _, chat = parse_chat({"messages": [{"role": "user", "content": [RAIN, RAIN, as_object, RAIN]}, result]})
    assert [each["content"] for each in chat.messages] == [
        ["rain\nrain", Image("data:a", "messages[0].content[2]"), "rain"],
        [Image("data:b", "messages[1].content[0]")],
    ]
    assert not chat.stands_in_for_images


@pytest.mark.parametrize(
    ("part", "fields", "named"),
    [
        ({"type": "image_url", "uuid": "seen"}, {}, "needs image_url"),
        ({"type": "image_url", "image_url": {"url": [PIXELS]}}, {}, r"content\[0\].image_url.url must be"),
        ({"type": "image_embeds", "image_embeds": PIXELS}, {}, "image_embeds"),
        (RAIN, {"mm_processor_kwargs": {"max_pixels": 9}}, "mm_processor_kwargs"),
        (RAIN, {"stands_in_for_images": True}, "stands_in_for_images"),
    ],
)
def test_chat_refuses_what_it_cannot_honour_of_an_image(part, fields, named):
    with pytest.raises(InvalidRequestError, match=named) as refusal:
        parse_chat({"messages": [{"role": "user", "content": [part]}], **fields})
    assert PIXELS not in str(refusal.value)


def test_messages_does_not_ignore_settings_of_the_image_processor():
    with pytest.raises(InvalidRequestError, match="mm_processor_kwargs"):
        of_turns(ASK, mm_processor_kwargs={"max_pixels": 9})


def test_chat_takes_what_the_openai_package_resends():
    custom = {"type": "custom", "id": "a", "custom": {"name": "run", "input": "ls"}}
    turn = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": [custom]}
    _, chat = parse_chat({"messages": [turn, ASK]})
    assert (chat.messages[0]["content"], calls(chat.messages[0])) == ("No.", [("run", {"input": "ls"})])


LEFT_OUT = "was left out here, because the model reads only text.]"
PARTS = [
    ({"type": "tool_reference", "tool_name": "Grep"}, "[The tool Grep is available.]"),
    ({"type": "document", "title": "Log", "source": {"type": "text", "data": "rain"}}, "Log\nrain"),
    ({"type": "document", "source": {"type": "content", "content": [RAIN, IMAGE]}}, f"rain\n{IMAGE_LINE}"),
    ({"type": "document", "source": {"type": "base64", "data": PIXELS}}, f"[A document {LEFT_OUT}"),
    ({"type": "search_result", "title": "Sky", "source": "sky.test", "content": [RAIN]}, "Sky\nsky.test\nrain"),
    ({"type": "input_file", "filename": "a.txt", "file_data": data_url("é".encode(), "text/plain")}, "a.txt\né"),
    ({"type": "input_file", "filename": "a", "file_data": data_url(b"\xff", "text/plain")}, f"[The file a {LEFT_OUT}"),
    ({"type": "input_file", "file_id": "file-1"}, f"[A file {LEFT_OUT}"),
    ({"type": "input_audio", "audio_url": "a"}, f"[Audio {LEFT_OUT}"),
    ({"type": "hologram"}, f"[Content of the type hologram {LEFT_OUT}"),
    ({"type": "text", "text": "cut \ud83d"}, "cut \ufffd"),
]


@pytest.mark.parametrize(("part", "text"), PARTS, ids=[part["type"] for part, _ in PARTS])
def test_a_part_gives_its_text_or_a_line_that_stands_in(part, text):
    assert as_text(of_result(content=[part])) == text
    assert as_text(of_items({"role": "user", "content": [part]}).messages[0]) == text


def test_hosted_tools_become_calls_and_results_without_what_is_encrypted():
    search = {"type": "web_search_call", "id": "ws", "action": {"query": "rain"}, "results": [{"title": "Sky"}]}
    _, asked, found = of_items(ASK, search).messages
    assert calls(asked) == [("web_search", {"action": {"query": "rain"}})]
    assert (found["tool_call_id"], found["content"]) == (
        asked["tool_calls"][0]["id"],
        '{"results": [{"title": "Sky"}]}',
    )

    shell = {"type": "local_shell_call", "id": "x", "call_id": "a", "action": {"command": ["ls"]}}
    _, asked, found = of_items(ASK, shell, {"type": "local_shell_call_output", "id": "a", "output": "b.txt"}).messages
    assert calls(asked) == [("local_shell", {"action": {"command": ["ls"]}})]
    assert found == {"role": "tool", "tool_call_id": "a", "content": "b.txt"}

    use = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "rain"}}
    hit = {"title": "Sky", "encrypted_content": "secret"}
    blocks = [use, {"type": "web_search_tool_result", "tool_use_id": "a", "content": [hit]}, RAIN]
    _, asked, found, said, _ = of_turns(ASK, {"role": "assistant", "content": blocks}, ASK).messages
    assert calls(asked) == [("web_search", {"query": "rain"})]
    assert (found["role"], found["content"], said["content"]) == ("tool", '[{"title": "Sky"}]', "rain")


def test_a_result_without_a_call_gets_one_and_another_agents_message_is_not_the_assistants():
    output = {"type": "function_call_output", "name": "notify", "output": "done"}
    note = {"type": "agent_message", "author": "/root/a", "content": [{"type": "input_text", "text": "hi"}]}
    asked, found, told = of_items(output, note).messages
    assert (calls(asked), found["tool_call_id"]) == ([("notify", {})], asked["tool_calls"][0]["id"])
    assert told == {"role": "user", "content": "[A message from the agent /root/a]\nhi"}


def test_a_failed_result_is_marked_once():
    assert of_result(content="no file", status="failed")["content"] == "Error: no file"
    assert of_result(content="no file", is_error=True)["content"] == "Error: no file"
    assert of_result(content="ERROR 2", status="failed")["content"] == "ERROR 2"
    assert of_result(content="a file", status="completed")["content"] == "a file"
    for kind in "function_call_output", "apply_patch_call_output":
        failed = {"type": kind, "call_id": "a", "status": "failed", "output": "no file"}
        assert of_items(failed).messages[0]["content"] == "Error: no file"


def test_unknown_fields_of_messages_are_hints():
    def translated(**extra):
        return messages.parse(
            {
                "messages": [{"role": "user", "content": [RAIN | extra], **extra}],
                "tools": [{"name": "look", **extra}],
                "tool_choice": {"type": "any", **extra},
                "thinking": {"type": "enabled", "budget_tokens": 5, **extra},
                "output_config": {"effort": "low", **extra},
                **extra,
            }
        )

    assert translated(safeguards=[{"type": "dangerous_tool_use"}]) == translated()


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "none"},
        {"enable_thinking": False},
        {"parallel_tool_calls": False},
        {"allowed_tools": ["look"]},
        {"continue_final_message": False},
        {"return_token_ids": True},
        {"logprobs": 1},
        {"guided_regex": "a+"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_setting_of_chats_is_no_hint_in_messages(fields):
    with pytest.raises(InvalidRequestError, match=f"{next(iter(fields))} is not supported"):
        of_turns(ASK, **fields)


def test_a_tool_in_the_form_of_another_api_is_refused():
    in_chat = {"type": "function", "function": {"name": "a"}}
    in_responses = function("a") | {"parameters": {}}
    in_messages = {"name": "a", "input_schema": {}}
    in_mcp = {"name": "a", "inputSchema": {}}
    for tool in in_chat, in_responses, in_mcp:
        with pytest.raises(InvalidRequestError, match="input_schema"):
            of_turns(ASK, tools=[tool])
    for tool in in_messages, in_mcp:
        with pytest.raises(InvalidRequestError, match="use parameters"):
            of_items(ASK, tools=[function("a") | tool])


def test_reasoning_takes_openais_hints_but_no_other_servers_settings():
    for reasoning in samples(Reasoning):
        assert of_items(ASK, reasoning=reasoning).reasoning_effort == reasoning["effort"]
    with pytest.raises(InvalidRequestError, match="enabled"):
        of_items(ASK, reasoning={"enabled": False})


def test_encrypted_thoughts_make_no_empty_turn():
    assert of_items(ASK, {"type": "reasoning", "summary": [], "encrypted_content": "a"}, ASK).messages == (ASK, ASK)


def test_a_choice_reaches_only_the_tools_that_it_names():
    notes = namespace("notes", function("save"), function("find"))
    search = {"type": "tool_search", "execution": "client"}
    tools = [notes, namespace("files", function("save")), search]

    def allowed(*entries):
        choice = {"type": "allowed_tools", "mode": "auto", "tools": entries}
        return set(of_items(ASK, tools=tools, tool_choice=choice).allowed_tools)

    assert allowed({"type": "namespace", "name": "notes"}) == {"notes__save", "find"}
    assert allowed(namespace("notes", function("save"))) == {"notes__save"}
    assert allowed(search, function("find"), {"type": "web_search"}) == {"tool_search", "find"}
    with pytest.raises(InvalidRequestError, match="no function in the namespace files"):
        of_items(ASK, tools=tools, tool_choice=function("find") | {"namespace": "files"})


def test_a_namespaces_long_description_is_not_repeated_for_each_namesake():
    members = [function(f"f{number}") for number in range(100)]
    tools = [namespace("a", *members) | {"description": "word " * 100_000}, namespace("b", *members)]
    assert len(json.dumps(of_items(ASK, tools=tools).tools)) < len(json.dumps(tools))


def test_namesakes_are_qualified_in_the_tools_the_history_and_the_choice():
    tools = [namespace("notes", function("save"), function("find")), namespace("files", function("save"))]
    call = {"type": "function_call", "call_id": "a", "namespace": "files", "name": "save", "arguments": "{}"}
    chat = of_items(ASK, call, tools=tools, tool_choice=function("save") | {"namespace": "notes"})
    assert names(chat) == ["notes__save", "find", "files__save"]
    assert (calls(chat.messages[-1]), chat.tool_choice.name) == ([("files__save", {})], "notes__save")
    assert chat.tools[0]["function"]["description"] == "About notes."
    with pytest.raises(InvalidRequestError, match="several namespaces"):
        of_items(ASK, tools=tools, tool_choice=function("save"))


def test_a_qualified_name_is_valid_and_never_another_tools():
    spaces = [namespace(name, function("save")) for name in ("a", "my notes", "my_notes", "é" * 200)]
    shown = names(of_items(ASK, tools=[*spaces, function("save"), function("a__save")]))
    assert len(set(shown)) == 6 and shown[-2:] == ["save", "a__save"]


def test_a_custom_tool_is_a_function_of_one_string():
    tool = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"},
    }
    call = {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": 'a\n"b"'}
    chat = of_items({"type": "additional_tools", "role": "developer", "tools": [tool]}, ASK, call)
    ((key, schema),) = chat.tools[0]["function"]["parameters"]["properties"].items()
    assert schema["type"] == "string" and "start: A" in schema["description"]
    assert (chat.messages[0], calls(chat.messages[1])) == (ASK, [("patch", {key: 'a\n"b"'})])


def test_a_chats_custom_tool_is_the_same_function_as_in_responses():
    grammar = {"syntax": "regex", "definition": "a+"}
    tool = {"name": "patch", "description": "Edits."}
    in_responses = {"type": "custom", **tool, "format": {"type": "grammar", **grammar}}
    in_chat = {"type": "custom", "custom": tool | {"format": {"type": "grammar", "grammar": grammar}}}
    body = {"messages": [ASK], "tools": [in_chat, {"function": {"name": "look"}}]}
    call, chat = parse_chat(body)
    assert chat == parse_tokenize(body)[1]
    assert chat.tools == of_items(ASK, tools=[in_responses, function("look")]).tools
    assert call.custom_tools == {"patch"}
    named = {"type": "custom", "custom": {"name": "patch"}}
    assert parse_chat(body | {"tool_choice": named})[1].tool_choice.name == "patch"
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    assert parse_chat(body | {"tool_choice": allowed})[1].allowed_tools == ("patch",)


def test_a_chats_stream_numbers_its_calls_without_a_custom_one_that_broke_off():
    def begun(index, name, arguments):
        return {"index": index, "id": name, "type": "function", "function": {"name": name, "arguments": arguments}}

    def more(index, arguments):
        return {"index": index, "function": {"arguments": arguments}}

    two_strings = '{"input": "a", "cwd": "b"}'
    parts = [begun(0, "run", '{"input": "rm'), begun(1, "look", "{"), more(1, "}"), begun(2, "run", two_strings)]
    parts += [begun(3, "run", '{"input": "l'), more(3, 's"}')]
    assert list(CustomCalls({"run"}).rewrite(parts, is_last=True)) == [
        begun(0, "look", "{"),
        more(0, "}"),
        begun(1, "run", two_strings),
        {"index": 2, "id": "run", "type": "custom", "custom": {"name": "run", "input": "ls"}},
    ]


def test_items_change_the_tools_and_the_settings():
    def update(**fields):
        return {"type": "configuration_update", **fields}

    tools = [function("a"), namespace("sky", function("b"), function("c"))]
    without_sky = update(tools={"remove": [{"type": "namespace", "name": "sky"}]})
    with_c = update(tools={"add": [{"reference": function("c") | {"namespace": "sky"}}]})
    only_d = update(tools={"replace": [{"definition": function("d")}]})
    found = {"type": "tool_search_output", "call_id": "s", "tools": [function("e"), function("a")]}
    assert names(of_items(ASK, without_sky, with_c, tools=tools)) == ["a", "c"]
    assert names(of_items(ASK, only_d, tools=tools)) == ["d"]
    assert sorted(names(of_items(ASK, found, tools=tools))) == ["a", "b", "c", "e"]
    assert of_items(update(reasoning={"effort": "high"}), ASK, reasoning={"effort": "low"}).reasoning_effort == "high"


def test_system_messages_change_the_tools_and_the_effort_and_can_be_cleared():
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "a"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "c"}}},
    ]
    notice = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    turns = [ASK, {"role": "system", "content": changes}, notice, ASK, notice]
    chat = of_turns(
        *turns, {"role": "system", "output_config": {"effort": "low"}}, tools=[{"name": "a"}, {"name": "b"}]
    )
    assert (names(chat), chat.reasoning_effort) == (["b", "c"], "low")
    assert [each["content"] for each in chat.messages] == ["Go on.", "Go on.", "Hurry."]


def test_a_compactions_summary_replaces_what_came_before():
    compacted = {"role": "assistant", "content": [{"type": "compaction", "content": "So far: sun."}, RAIN]}
    chat = of_turns({"role": "user", "content": "old"}, compacted, ASK, system="Be brief.")
    assert [each["content"] for each in chat.messages] == ["Be brief.", "So far: sun.", "rain", "Go on."]


def characters_written(work):
    """Count the characters of the strings that `work` newly makes and keeps in a message or a variable."""
    total = 0
    seen = {}

    def trace(frame, event, returned):
        nonlocal total
        if "dialects" not in frame.f_code.co_filename:
            return None
        for value in (returned, *frame.f_locals.values()):
            for text in value.values() if isinstance(value, dict) else (value,):
                if isinstance(text, str) and id(text) not in seen:
                    seen[id(text)] = text
                    total += len(text)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return total


@pytest.mark.parametrize("add", [lambda to: to.say("assistant", "word"), lambda to: to.think("word")])
def test_adjacent_items_of_the_assistant_take_work_in_proportion(add):
    def work(count):
        conversation = Conversation()
        return characters_written(lambda: ([add(conversation) for _ in range(count)], conversation.messages()))

    assert 1000 <= work(1000) <= 4.5 * work(250)


def test_thirty_thousand_adjacent_items_make_one_message():
    said = [{"role": "assistant", "content": "a"}, {"type": "reasoning", "content": "b"}]
    _, reply = of_items(ASK, *said * 15_000).messages
    assert (reply["content"], reply["reasoning_content"]) == ("\n".join("a" * 15_000), "\n".join("b" * 15_000))


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_custom_input_streams_as_it_is_written_however_it_is_cut(ensure_ascii):
    generator = random.Random(0)
    for _ in range(200):
        text = "".join(generator.choices('ab "\\/\n\té😀u', k=30))
        arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii)
        size = generator.randint(1, 9)
        stream = InputStream()
        parts = [stream.add(arguments[at : at + size]) for at in range(0, len(arguments), size)]
        assert "".join(parts) == input_of(arguments) == text and len(list(filter(None, parts))) > 3


@pytest.mark.parametrize(
    "arguments",
    [
        '{"input": "rm -rf /tm',
        '{"input": "a", "cwd": "b"}',
        '{"input": "a", "input": "b"}',
        '{"input": 1}',
        '[["a", "b"]]',
    ],
)
def test_arguments_that_are_not_one_string_are_no_input(arguments):
    assert input_of(arguments) is None


def test_an_id_with_another_servers_signature_in_it_is_served():
    signed = "call_1__thought__" + "A" * 3000
    output = {"type": "function_call_output", "call_id": signed, "output": "ok"}
    _, asked, found = of_items(ASK, {"type": "function_call", "call_id": signed, "name": "look"}, output).messages
    assert asked["tool_calls"][0]["id"] == found["tool_call_id"] == signed
    assert of_result(tool_use_id=signed)["tool_call_id"] == signed
