"""Earlier calls, their results and tools' schemas, as other servers and clients leave them."""

import json
import re
import sys
import tracemalloc

import pytest

from baton.chat import Chat
from baton.router.chat.template import ChatTemplate
from baton.router.chat.turns import TurnWriter
from tests.router.chat.test_prompt import DESCRIBED, HABITS, TOKENIZER, builder, prompt
from tests.support.chats import HELLO, TEMPLATES
from tests.support.packages import overlay

_EACH = "{{ tools | tojson }}{% for turn in messages %}[{{ turn.role }}]{{ turn.tool_call_id }} {{ turn.content }}"
KIMI = (
    _EACH + "{% if turn.tool_calls %}<|tool_calls_section_begin|>{% endif %}{% for call in turn.tool_calls %}"
    "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}"
)
# As gpt-oss's does, it writes one call a turn, heads a result with the last call's name, and adds defaults to text.
HARMONY = (
    "{% set last = namespace(name=none) %}{% for tool in tools or [] %}"
    "{% for name, each in tool.function.parameters.properties.items() %}{{ name }}"
    "{% if each.keys() and each.enum and each.default is defined %}{{ ' // default: ' + each.default }}{% endif %}"
    "{% for key in each.required %}{% endfor %};{% endfor %}{% endfor %}"
    "{% for turn in messages %}{% if turn.tool_calls %}{% set last.name = turn.tool_calls[0].function.name %}"
    "to={{ last.name }}<|channel|><|message|>{{ turn.tool_calls[0].function.arguments | tojson }}<eot>"
    "{% elif turn.role == 'tool' %}{{ 'from=' + last.name }} {{ turn.content }};"
    "{% else %}{% set last.name = none %}[{{ turn.role }}]{{ turn.content }}{% endif %}{% endfor %}"
)
SCHEMAS = {
    "number": {"type": "integer", "enum": [1, 2], "default": 1},
    "nothing": {"type": ["string", "null"], "enum": ["a", None], "default": None},
    "either": {"oneOf": [{"type": "integer"}, {"type": "array"}], "default": [1]},
    "anything": True,
    "older": {"type": "object", "required": True, "properties": {"a": {"type": "string"}}},
}


def calling(*ids, arguments='{"k": 1}'):
    """The call at each index is of the function f0, f1 and so on."""
    functions = ({"name": f"f{index}", "arguments": arguments} for index in range(len(ids)))
    calls = [{"id": call_id, "function": function} for call_id, function in zip(ids, functions, strict=True)]
    return {"role": "assistant", "tool_calls": calls}


def result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": f"<{text}>"}


def tools_with(properties):
    return [{"function": {"name": "f", "parameters": {"type": "object", "properties": properties}}}]


def results_in(source, *messages):
    return re.findall(r"<(r\d)>", prompt(source, messages=[*HELLO, *messages], tools=DESCRIBED))


@pytest.mark.parametrize("source", [TEMPLATES["qwen"], TEMPLATES["mistral"], KIMI, HARMONY, *HABITS.values()], ids=len)
def test_results_reach_the_model_in_the_order_of_their_calls(source):
    histories = [
        [calling("a", "b", "c"), result("c", "r2"), result("a", "r0"), result("b", "r1")],
        [calling("a", "b", "c"), result("c", "r2"), result("unknown", "r0"), result(None, "r1")],
        [calling("a", "a", "b"), result("b", "r2"), result("a", "r0"), result("a", "r1")],
        [calling(None, None, None), result(None, "r0"), result(None, "r1"), result(None, "r2")],
        [calling("a", "b"), result("b", "r1"), result("a", "r0"), calling("a"), result("a", "r2")],
        [calling("a", "b", "c"), result("c", "r2"), *HELLO, result("b", "r1"), result("a", "r0")],
    ]
    for history in histories:
        assert results_in(source, *history) == ["r0", "r1", "r2"], history


def test_calls_in_adjacent_messages_each_get_their_own_result():
    first, second = ({"role": "assistant", "tool_calls": [call]} for call in calling("a", "b")["tool_calls"])
    text = prompt(HARMONY, messages=[*HELLO, first, second, result("b", "r1"), result("a", "r0")])
    assert re.findall(r"from=(\w+) <(\w+)>", text) == [("f0", "r0"), ("f1", "r1")]


def test_other_servers_ids_get_mistrals_form_and_keep_it_as_the_chat_grows():
    source = TEMPLATES["mistral"].replace("[INST]", "[INST]({{ turn.tool_call_id }})")
    history = [*HELLO, calling("call_x-1", "Ab3dEf6hI"), result("Ab3dEf6hI", "r1"), result("call_x-1", "r0")]
    longer = [*history, calling("call_x-1"), result("call_x-1", "r2"), result("toolu_of_a_lost_call", "r3")]
    text = prompt(source, messages=longer, tools=DESCRIBED)
    of_calls = re.findall(r'"id": "([A-Za-z0-9]{9})"', text)
    assert (len(set(of_calls)), of_calls[1]) == (3, "Ab3dEf6hI")
    assert re.findall(r"\((\w{9})\)<r\d>", text)[:3] == of_calls
    assert text.startswith(prompt(source, messages=history, tools=DESCRIBED))


def test_other_servers_ids_get_kimis_form_which_names_the_function():
    history = [calling("call_1", "functions.other:0"), result("functions.other:0", "r1"), result("call_1", "r0")]
    history += [calling("functions.f0:7"), result("functions.f0:7", "r2")]
    text = prompt(KIMI, messages=[*HELLO, *history], tools=DESCRIBED)
    expected = ["functions.f0:0", "functions.f1:1", "functions.f0:7"]
    assert re.findall(r"call_begin\|>(.+?)<", text) == re.findall(r"\[tool\](\S+) <r", text) == expected


def test_a_template_that_takes_any_id_gets_the_clients_own():
    source = _EACH + "{{ turn.tool_calls | default('') | tojson }}{% endfor %}"
    assert prompt(source, messages=[*HELLO, calling("call_x-1"), result("call_x-1", "r0")]).count("call_x-1") == 2


def test_schemas_that_a_template_trips_over_are_served():
    text = prompt(HARMONY, messages=HELLO, tools=tools_with(SCHEMAS))
    assert text.startswith("number // default: 1;nothing // default: null;either;anything;older;")
    assert prompt(HARMONY, messages=HELLO, tools=[{"function": {"name": "f"}}]) == "[user]the quick fox"
    unchanged = prompt(TEMPLATES["qwen"], messages=HELLO, tools=tools_with(SCHEMAS))
    assert json.dumps(SCHEMAS) in unchanged


def test_a_result_whose_call_was_trimmed_away_reaches_the_model():
    assert results_in(HARMONY, {"role": "assistant", "content": "a"}, result("lost", "r0")) == ["r0"]


def test_a_call_that_was_cut_short_does_not_end_a_chat_on_a_template_that_loops_over_arguments():
    source = _EACH + "{% for call in turn.tool_calls %}{{ call.function.arguments.items() }}{% endfor %}{% endfor %}"
    assert results_in(source, calling("a", arguments='{"k'), result("a", "r0")) == ["r0"]


STRICT = (
    "{{ tools | tojson }}|{% for turn in messages %}"
    "{% set before = 'system' if loop.first else loop.previtem.role %}"
    "{% if turn.role not in {'system': ['user'], 'user': ['assistant'], 'assistant': ['user', 'tool'], "
    "'tool': ['tool', 'user', 'assistant']}[before] or not (turn.content or turn.tool_calls) %}"
    "{{ raise_exception('out of order') }}{% endif %}[{{ turn.role }}]{{ turn.content }}"
    "{% for call in turn.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
)
ASK = {"role": "user", "content": "q"}
SAID = {"role": "assistant", "content": "s"}
UNRULY = {
    "an empty reply": ([ASK, SAID | {"content": ""}, ASK], "[user]q\n\nq"),
    "thoughts alone": ([ASK, {"role": "assistant", "reasoning_content": "hm"}, ASK], "[user]q\n\nq"),
    "a greeting": ([SAID, ASK], "[user]Begin.[assistant]s[user]q"),
    "two replies": ([ASK, SAID, SAID, ASK], "[user]q[assistant]s\n\ns[user]q"),
    "a result first": ([result("a", "r"), ASK], "[user]The call is done, and returned: <r>\nWhat is the answer?\n\nq"),
    "a late result": (
        [ASK, calling("a"), ASK, result("a", "r")],
        '[user]q[assistant]{"k": 1}[tool]<r>[user]q',
    ),
}


@pytest.mark.parametrize("history", UNRULY)
def test_a_history_in_an_order_that_the_template_refuses_goes_on(history):
    messages, expected = UNRULY[history]
    assert prompt(STRICT, messages=messages) == f"null|{expected}"
    assert re.findall(r"\[(\w+)\]", prompt(KIMI, messages=messages)) == [each["role"] for each in messages]


def test_a_call_may_have_an_id_as_long_as_gateways_make_it():
    call_id = "call_x__thought__" + "A" * 3000
    assert results_in(KIMI, calling(call_id, "b"), result("b", "r1"), result(call_id, "r0")) == ["r0", "r1"]


def test_a_rollout_goes_on_after_a_call_whose_name_heads_its_result():
    carrier = calling("a") | {"prompt_token_ids": [5], "generation_token_ids": [6, 2]}
    chat = Chat.parse({"messages": [*HELLO, carrier, result("a", "r0")], "tools": DESCRIBED})
    token_ids = builder(HARMONY).prompt_ids(chat, False, must_fit=True)
    assert (token_ids[:3], TOKENIZER.decode(token_ids[3:])) == ([5, 6, 2], "from=f0 <r0>;")


def bytes_allocated(work):
    """Add up what each line of `work` allocates. A string that grows by one turn at a time counts every time."""
    total = 0
    before = 0

    def note(frame, event, argument):
        nonlocal total, before
        current, peak = tracemalloc.get_traced_memory()
        total += peak - before
        before = current
        tracemalloc.reset_peak()
        return note

    tracemalloc.start()
    sys.settrace(note)
    try:
        work()
    finally:
        sys.settrace(None)
        tracemalloc.stop()
    return total


@pytest.mark.parametrize("role", ["user", "tool"])
def test_adjacent_turns_are_joined_with_work_in_proportion_to_their_number(role):
    writer = TurnWriter(ChatTemplate(HABITS["alternating, and no system"], {}))

    def work_for(count):
        turns = writer.turns([{"role": role, "content": "a" * 1000}] * count)
        assert len(writer.variables(turns, [])["messages"]) == 1
        return bytes_allocated(lambda: writer.variables(turns, []))

    assert work_for(400) < 5 * work_for(100)


@pytest.mark.acceptance
def test_real_templates_take_other_servers_histories_and_any_schema(tmp_path):
    overlay(tmp_path, "--no-deps", "trl")
    of_images = ("idefics", "llava", "smolvlm")  # they read content only as a list of parts
    files = [each for each in tmp_path.glob("trl/chat_templates/*.jinja") if not each.name.startswith(of_images)]
    sources = {file.name: file.read_text() for file in files if "_training" not in file.name}
    assert len(sources) > 100
    histories = [
        [calling("call_0123456789", "toolu_01"), result("toolu_01", "r1"), result("call_0123456789", "r0")],
        [calling(None, None, arguments='{"k'), result(None, "r0"), result(None, "r1")],
    ]
    for name, source in sources.items():
        build = builder(source)
        for history in histories:
            tools = [*tools_with(SCHEMAS), {"function": {"name": "bare"}}]
            chat = Chat.parse({"messages": [*HELLO, *history], "tools": tools})
            text = TOKENIZER.decode(build.prompt_ids(chat, False, must_fit=True))
            assert re.findall(r"<(r\d)>", text) == ["r0", "r1"], name
        for history, (messages, _) in UNRULY.items():
            assert build.prompt_ids(Chat.parse({"messages": messages}), False, must_fit=True), (name, history)
    assert "number?: number, // default: 1," in prompt(
        sources["gptoss.jinja"], messages=HELLO, tools=tools_with(SCHEMAS)
    )
