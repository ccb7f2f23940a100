"""Every family's calls and thoughts: read whole and as they come, written by a grammar, and rendered back."""

import json
import random
from dataclasses import replace

import jsonschema
import llguidance
import numpy as np
import pytest

from baton import InvalidRequestError, SamplingParams
from baton.chat import Chat
from baton.models.tokenizer import Tokenizer
from baton.outputs import Finish, FinishReason, ModelInfo, as_unstreamed
from baton.requests.replies import forms
from baton.requests.replies.forms import Thinking
from baton.requests.replies.parser import ReplyFormat
from baton.router.chat.grammar import ReplyGrammar, reply_guide
from baton.router.chat.prompt import ChatBuilder
from baton.router.chat.template import TemplateSource
from tests.support import replies
from tests.support.chats import HELLO, tool
from tests.support.models import byte_level_tokenizer
from tests.support.packages import overlay
from tests.support.replies import deltas, read

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "z": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "o": {"type": "object", "properties": {"k": {"type": "array", "items": {"enum": ["é", 1]}, "maxItems": 2}}},
}
TOOLS = [tool("f", **PROPERTIES), tool("g")]
FUNCTIONS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
ARGUMENTS = '{"s": "7\\n\\"", "n": 3, "b": true, "z": null, "o": {"k": ["é", 1]}}'
_TAGS = [("s", '7\n"'), ("n", "3"), ("b", "true"), ("z", "null"), ("o", '{"k": ["é", 1]}')]
_XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in _TAGS)
_PAIRS = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in _TAGS)
_OBJECT = '{"name": "f", "arguments": ' + ARGUMENTS + "}"
_DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
_MIMO = (
    _XML.replace(">\n", ">").replace("\n</parameter>", "</parameter>\n").replace("true", "True").replace("null", "None")
)
_INVOKE = '<invoke name="f">\n' + "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in _TAGS)
_DSML = '<｜DSML｜invoke name="f">\n' + "".join(
    f'<｜DSML｜parameter name="{key}" string="{"true" if key == "s" else "false"}">{value}</｜DSML｜parameter>\n'
    for key, value in _TAGS
)
_BRACED = {"s": '<|"|>7\n"<|"|>', "n": "3", "b": "true", "z": "null", "o": '{k:[<|"|>é<|"|>,1]}'}


def braced(keys):
    return "<|tool_call>call:f{" + ",".join(f"{key}:{_BRACED[key]}" for key in keys) + "}<tool_call|>"


WRITTEN = {
    "QWEN": f"<tool_call>\n{_OBJECT}\n</tool_call>",
    "QWEN_XML": f"<tool_call>\n<function=f>\n{_XML}</function>\n</tool_call>".replace("true", "True").replace(
        "null", "None"
    ),
    "MIMO": f"<tool_call>\n<function=f>\n{_MIMO}</function>\n</tool_call>",
    "MINIMAX": f"<minimax:tool_call>\n{_INVOKE}</invoke>\n</minimax:tool_call>",
    "DEEPSEEK_V32": f"<｜DSML｜function_calls>\n{_DSML}</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "DEEPSEEK_V4": f"<｜DSML｜tool_calls>\n{_DSML}</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "GEMMA": braced(_BRACED),
    "NEMOTRON": f"<TOOLCALL>[{_OBJECT}]</TOOLCALL>",
    "GLM": f"<tool_call>f\n{_PAIRS}</tool_call>",
    "GLM_COMPACT": "<tool_call>f" + _PAIRS.replace(">\n", ">") + "</tool_call>",
    "GRANITE": f"<|tool_call|>[{_OBJECT}]",
    "MISTRAL": f"[TOOL_CALLS][{_OBJECT}]",
    "MISTRAL_NAMED": f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}",
    "MISTRAL_WITH_IDS": f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}",
    "LLAMA": _OBJECT.replace("arguments", "parameters"),
    "DEEPSEEK": _DEEPSEEK.format(f"f<｜tool▁sep｜>{ARGUMENTS}"),
    "DEEPSEEK_FENCED": _DEEPSEEK.format(f"function<｜tool▁sep｜>f\n```json\n{ARGUMENTS}\n```"),
    "KIMI": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "HARMONY": f" to=functions.f<|channel|>commentary json<|message|>{ARGUMENTS}",
}
CUT = Finish(FinishReason.LENGTH)
each_form = pytest.mark.parametrize("name", WRITTEN)


def reading_of(name, streamed=False):
    return replies.reading_of(name, FUNCTIONS, streams_calls=streamed)


def functions(message):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]


@each_form
def test_a_call_is_read_whole_and_letter_by_letter(name):
    message, label = whole = read(reading_of(name), [WRITTEN[name]])
    assert (message["content"], functions(message), label) == ("", [("f", ARGUMENTS)], "tool_calls")
    assert (as_unstreamed(read(reading_of(name, streamed=True), WRITTEN[name])[0]), label) == whole


def random_reply(rng, name):
    """Its text, thoughts, content and calls."""
    form = getattr(forms, name)

    def words(*more):
        return "".join(rng.choices(["a", "é😀", " ", "\n", '"', "\\", "<", "}", "1", *more], k=rng.randrange(6)))

    def arguments():
        values = {"s": words("</"), "n": rng.randrange(-9, 99), "b": rng.random() < 0.5, "o": {"k": [words()]}}
        return dict(rng.sample([*values.items(), ("z", rng.choice([None, "Non" + words()]))], rng.randrange(6)))

    calls = [
        (rng.choice("fff"), arguments())
        for _ in range(rng.randint(1, 3 if form.opener.strip() == form.opener != "" else 1))
    ]
    thoughts = f"t{words()}t" * rng.randrange(2)
    content = f"c{words()}c" * (rng.randrange(2) and name != "LLAMA")
    if name == "HARMONY":
        messages = [("analysis", thoughts), ("commentary", content)]
        text = "".join(
            f"<|channel|>{channel}<|message|>{body}<|end|><|start|>assistant" for channel, body in messages if body
        )
    else:
        text = f"<think>\n{thoughts}\n</think>\n\n" * bool(thoughts) + content
    return text + form.spell(calls), thoughts, content, calls


@each_form
def test_any_way_of_cutting_a_valid_reply_streams_the_unstreamed_message(name):
    rng = random.Random(0)
    for _ in range(60):
        text, thoughts, content, calls = random_reply(rng, name)
        message, _ = whole = read(reading_of(name), [text])
        assert (message.get("reasoning_content", ""), message["content"]) == (thoughts, content), text
        assert [(each, json.loads(arguments)) for each, arguments in functions(message)] == calls, text
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(40)))
        parts = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        streamed, label = read(reading_of(name, streamed=True), parts)
        assert (as_unstreamed(streamed), label) == whole and functions(streamed) == functions(message), parts


@each_form
def test_a_call_that_is_cut_short_streams_as_far_as_it_got(name):
    text = WRITTEN[name]
    streamed = []
    for length in range(len(text)):
        parts = [text[at : min(at + 9, length)] for at in range(0, length, 9)]
        message, label = read(reading_of(name, streamed=True), parts, CUT)
        assert (message, label) == read(reading_of(name, streamed=True), [text[:length]], CUT)
        assert (as_unstreamed(message), label) == read(reading_of(name), [text[:length]], CUT)
        streamed += [arguments for _, arguments in functions(message)]
    assert streamed == sorted(streamed, key=len) and all(map(ARGUMENTS.startswith, streamed))
    assert {'{"s": "7', ARGUMENTS[:-4]} <= set(streamed)
    cut = text[: text.index("é")]
    message, _ = read(reading_of(name), [cut], CUT)
    assert not functions(message) and cut.endswith(message["content"]) and message["content"]


@each_form
def test_the_name_comes_before_the_arguments_are_written(name):
    text = WRITTEN[name]
    news = [
        call
        for delta in deltas(reading_of(name, streamed=True), text[: text.index("7") + 1])[:-1]
        for call in delta.message.get("tool_calls", ())
    ]
    assert (news[0]["function"]["name"], news[0]["index"], len(news[0]["id"]) > 0) == ("f", 0, True)
    assert all(each.keys() == {"index", "function"} for each in news[1:])


@each_form
def test_no_text_breaks_a_reader_or_depends_on_how_it_is_cut(name):
    rng = random.Random(0)
    text = WRITTEN[name]
    for _ in range(40):
        broken = "".join(
            text[start : start + rng.randrange(120)] for start in [0, *rng.choices([0, *range(len(text))], k=3)]
        )
        for reading in (reading_of(name), replace(reading_of(name, streamed=True), parallel_calls=False)):
            assert read(reading, broken) == read(reading, [broken]), broken
        assert all(isinstance(json.loads(each), dict) for _, each in functions(read(reading_of(name), [broken])[0]))


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        ({"type": "string"}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "None of it", "None of it"),
        ({"type": ["string", "number"]}, "2", 2),
        ({"type": ["string", "number"]}, "[]", "[]"),
        ({"$ref": "#/$defs/code"}, "007", "007"),
        ({"type": "integer"}, "many", "many"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"quoted"', '"quoted"'),
        ({"type": "array"}, "['x', None]", ["x", None]),
    ],
)
def test_a_value_without_quotes_takes_its_type_from_the_schema(schema, written, expected):
    parameters = {"properties": {"v": schema}, "$defs": {"code": {"type": "string"}}}
    text = f"<tool_call>f<arg_key>v</arg_key><arg_value>{written}</arg_value></tool_call>"
    message, _ = read(ReplyFormat(form=forms.GLM, functions={"f": parameters}), [text])
    assert json.loads(functions(message)[0][1]) == {"v": expected}


@pytest.mark.parametrize(("mark", "schema", "expected"), [("true", "integer", "7"), ("false", "string", 7)])
def test_deepseeks_tag_says_whether_a_value_is_a_string(mark, schema, expected):
    text = forms.DEEPSEEK_V4.spell([("f", {"v": "7"})]).replace("true", mark)
    reading = ReplyFormat(form=forms.DEEPSEEK_V4, functions={"f": {"properties": {"v": {"type": schema}}}})
    assert json.loads(functions(read(reading, [text])[0])[0][1]) == {"v": expected}


def test_a_streamed_call_is_mended_or_does_not_end_as_one():
    def streamed(arguments):
        message, label = read(
            reading_of("QWEN", streamed=True), f'<tool_call>{{"name": "f", "arguments": {arguments}}}'
        )
        return functions(message)[0][1], label

    assert streamed('{"s": "a\n\tb"}') == ('{"s": "a\\n\\tb"}', "tool_calls")
    assert streamed('{"s": "a" + (1)}')[1] == "stop"


def test_an_end_tag_inside_a_value_belongs_to_it():
    text = "<tool_call><function=f><parameter=s><a></parameter> </a></parameter>\n</function></tool_call>"
    for streamed in (False, True):
        assert functions(read(reading_of("QWEN_XML", streamed), text)[0]) == [("f", '{"s": "<a></parameter> </a>"}')]


def test_channels_as_the_models_write_them():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    answer, _ = read(reading_of("HARMONY"), thought + "<|channel|>final<|message|>Yes.<|return|>")
    assert answer == {"role": "assistant", "reasoning_content": "Hm.", "content": "Yes."}
    call = thought + "<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}<|call|>"
    assert functions(read(reading_of("HARMONY"), call)[0]) == [("g", "{}")]
    assert read(replace(reading_of("HARMONY"), form=None), call)[0]["content"] == "{}"
    stray = "<|channel|>commentary to=assistant<|channel|>final<|message|>Yes."
    assert read(reading_of("HARMONY", streamed=True), stray)[0] == {"role": "assistant", "content": "Yes."}
    assert read(reading_of("HARMONY"), "No header.")[0]["content"] == "No header."


def tokenizer_with(markers):
    library = byte_level_tokenizer()
    library.add_special_tokens(sorted(markers))
    return library


@pytest.mark.parametrize("has_tokens", [True, False])
@each_form
def test_the_grammar_takes_the_familys_spelling_and_writes_only_valid_calls(name, has_tokens):
    reading = reading_of(name)
    markers = {forms.DSML if forms.DSML in each else each for each in reading.markers}
    library = tokenizer_with(
        {each for each in markers if not each.startswith(("</par", "</fun"))} if has_tokens else ()
    )
    tokenizer = Tokenizer(library.to_str())
    short = {
        "s": {"type": "string", "maxLength": 4},
        "z": {"enum": ["x", None]},
        "n": {"type": "integer", "minimum": 0, "maximum": 9},
    }
    tools = [tool("f", strict=True, **PROPERTIES | short), tool("g")]

    def matcher(tools, thinking):
        chat = Chat.parse({"messages": HELLO, "tools": tools, "tool_choice": "required"})
        guide = reply_guide(chat, reading.form, thinking, None, ReplyGrammar(tokenizer.added_ids, reading.thoughts))
        theirs = llguidance.LLTokenizer(library.to_str(), eos_token=1)
        return llguidance.LLMatcher(theirs, llguidance.grammar_from("grammar", guide.grammar), log_level=0)

    taking = matcher(TOOLS, Thinking.MAY_START)
    written = braced(sorted(_BRACED)) if name == "GEMMA" else WRITTEN[name]
    assert taking.consume_tokens(tokenizer.encode(written)) and taking.is_accepting(), taking.get_error()
    rng = random.Random(0)
    for _ in range(8):
        writing = matcher(tools, Thinking.MAY_START)
        text = b""
        writing.consume_tokens(thought := tokenizer.encode(reading.thoughts.opener + reading.thoughts.closer))
        for token_id in thought:
            text += tokenizer.token_bytes(token_id)
        while 1 not in (
            allowed := np.flatnonzero(
                np.unpackbits(np.frombuffer(writing.compute_bitmask(), np.uint8), bitorder="little")
            )
        ):
            token_id = int(rng.choice(allowed))
            assert writing.consume_token(token_id), writing.get_error()
            text += tokenizer.token_bytes(token_id)
        message, label = read(reading, [text.decode()])
        assert (message["content"], label) == ("", "tool_calls"), text
        for each, arguments in functions(message):
            jsonschema.validate(json.loads(arguments), tools[each == "g"]["function"]["parameters"])


def test_a_strict_pattern_without_quotes_is_refused():
    chat = Chat.parse({"messages": HELLO, "tools": [tool("f", strict=True, s={"type": "string", "pattern": "^a$"})]})
    with pytest.raises(InvalidRequestError, match="pattern cannot be enforced"):
        reply_guide(chat, forms.QWEN_XML, Thinking.NO, None, ReplyGrammar({}, forms.THINK))


def check_round_trip(source, form):
    """A reply as the template spells it is parsed, and the message then gives the same prompt."""
    library = byte_level_tokenizer()
    tokenizer = Tokenizer(library.to_str())
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    builder = ChatBuilder(TemplateSource(source, None, special), ModelInfo("", 333, 10**6, frozenset([1])), tokenizer)

    def prompt(*messages):
        chat = Chat.parse({"messages": [*HELLO, *messages], "tools": TOOLS})
        return tokenizer.decode(builder.prompt_ids(chat, False, must_fit=True))

    asked = builder.build(Chat.parse({"messages": HELLO, "tools": TOOLS}), SamplingParams(), streaming=False)
    assert asked.reply_format.form == form
    call_id = "functions.f:0" if form == forms.KIMI else "abcdefghi"
    call = {"id": call_id, "function": {"name": "f", "arguments": ARGUMENTS}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "<result>"}
    start = prompt()
    thoughts = "" if start.endswith("</think>\n\n") else "Hm."
    expected = prompt({"role": "assistant", "reasoning_content": thoughts, "tool_calls": [call]}, result)
    is_continued = expected.startswith(start)  # some templates drop the start of thoughts from earlier turns
    reply = expected[len(start) if is_continued else expected.rindex(form.opener) :]
    last = form.closer or ARGUMENTS + ("" if isinstance(form.call, forms.NamedCall) else "}" + form.after)
    reading = asked.reply_format if is_continued else replace(asked.reply_format, thinking=Thinking.NO)
    message, _ = read(reading, [reply[: reply.rindex(last) + len(last)]])
    assert (message["content"], functions(message)) == ("", [("f", ARGUMENTS)])
    assert (
        prompt(message, result | {"tool_call_id": message["tool_calls"][0]["id"]}).replace(
            message["tool_calls"][0]["id"], call_id
        )
        == expected
    )
    later = prompt({"role": "assistant", "content": "<answer>"}, {"role": "system", "content": "<notice>"}, *HELLO)
    assert later.index("<answer>") < later.index("<notice>")
    cut = {"role": "assistant", "tool_calls": [call | {"function": {"name": "f", "arguments": '{"s": "a'}}]}
    assert "<notice>" in prompt(*HELLO, cut, result, {"role": "user", "content": "<notice>"})
    return is_continued


REAL_TEMPLATES = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507"], forms.QWEN),
    **dict.fromkeys(["qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"], forms.QWEN_XML),
    "glm4moe": forms.GLM,
    "glm4_7": forms.GLM_COMPACT,
    "gptoss": forms.HARMONY,
    "deepseekv3": forms.DEEPSEEK_FENCED,
    "deepseekv3_v6": forms.DEEPSEEK,
    "mistral_medium_3_5": forms.MISTRAL_NAMED,
    "llama3_1": forms.LLAMA,
}


@pytest.mark.acceptance
def test_real_templates_render_their_own_replies_back(tmp_path):
    overlay(tmp_path, "--no-deps", "trl")
    for name, form in REAL_TEMPLATES.items():
        print(name, check_round_trip((tmp_path / f"trl/chat_templates/{name}.jinja").read_text(), form))
