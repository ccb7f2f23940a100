"""A model's slip is read where it can mean only one thing. Otherwise its text stays text, streamed or whole."""

import jiter
import pytest

from baton.outputs import Finish, FinishReason, is_object
from baton.requests.replies import forms
from baton.requests.replies.forms import Thinking
from tests.support.replies import FORMS, calls_in, deltas, read, read_both_ways, reading_of

ARGUMENTS = {"path": "a.txt", "text": "hi"}
SAVE = ("save", ARGUMENTS)
CLOCK = ("clock", {})
JSON = '{"path": "a.txt", "text": "hi"}'
OBJECT = f'{{"name": "save", "arguments": {JSON}}}'
PATH = "<parameter=path>\na.txt\n</parameter>\n"
TEXT = "<parameter=text>\nhi\n</parameter>\n"
GLM_PATH = "<arg_key>path</arg_key>\n<arg_value>a.txt</arg_value>\n"
GLM_TEXT = "<arg_key>text</arg_key>\n<arg_value>hi</arg_value>\n"
BEGIN, SEPARATOR, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
QUERY = "<parameter=query>\nrain\n</parameter>\n"
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def short(value):
    return ascii(value)[-40:]


def xml(inside, name="save"):
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def tagged(inside):
    return f"<tool_call>\n{inside}\n</tool_call>"


def with_arguments(arguments, name="save"):
    return tagged(f'{{"name": "{name}", "arguments": {arguments}}}')


SLIPS = [
    ("QWEN_XML", xml(f"<parameter=path>\na.txt\n{TEXT}")),
    ("QWEN_XML", xml("<parameter=path>a.txt<parameter=text>hi</parameter>")),
    ("QWEN_XML", xml(f"{PATH}<parameter=text>\nhi\n")),
    ("QWEN_XML", f"<function=save>\n{PATH}{TEXT}</function></tool_call>"),
    ("QWEN_XML", f"<function=save>\n{PATH}{TEXT}</function>"),
    ("QWEN_XML", f"<tool_call>\n<function=save>\n{PATH}{TEXT}</tool_call>"),
    ("QWEN_XML", f"<tool_call>\n<function=save>\n{PATH}{TEXT}"),
    ("QWEN_XML", f"<tool_call>\n<function=save\n<parameter=path\na.txt\n</parameter>\n{TEXT}</function>"),
    ("QWEN_XML", xml(f'{PATH}<parameter name="text">hi</parameter>', name='"save"')),
    ("QWEN_XML", xml(f"{PATH}<text>\nhi\n</parameter>\n")),
    ("QWEN_XML", f"<tool_call>\n<function=save>\n{PATH}{TEXT}</function>\n</parameter>\n</tool_call>"),
    ("QWEN_XML", f"<tool_call>\n{xml(PATH + TEXT)}\n</tool_call>"),
    ("QWEN_XML", tagged(OBJECT)),
    ("QWEN_XML", f"<function=save>\n\n  {PATH}{TEXT}</function></tool_call>"),
    ("QWEN_XML", f"<function=save> {PATH}{TEXT}</function></tool_call>"),
    ("GLM", f"<tool_call>save\n<arg_key>path</arg_key>\n<arg_value>a.txt\n{GLM_TEXT}</tool_call>"),
    ("GLM", f"<tool_call>save\n{GLM_PATH}<arg_key>text</arg_key>hi</arg_value></tool_call>"),
    ("GLM", f"<tool_call>save\n{GLM_PATH}<arg_key>text<arg_value>hi</arg_value></tool_call>"),
    ("GLM", f"<tool_call>save\n{GLM_PATH}text</arg_key>\n<arg_value>hi</arg_value></tool_call>"),
    ("GLM", f"<tool_call>save\n{GLM_PATH}{GLM_TEXT}"),
    ("GLM", f"save\n{GLM_PATH}{GLM_TEXT}</tool_call>"),
    ("GLM_COMPACT", f"<tool_call>savepath</arg_key><arg_value>a.txt</arg_value>{GLM_TEXT}</tool_call>"),
    ("GLM_COMPACT", f"<tool_call>save{GLM_PATH}<arg_key>text</arg_key><arg_value>hi</tool_call>"),
    ("QWEN", f"{OBJECT}\n</tool_call>"),
    ("QWEN", f"<tool_call>\n{OBJECT}\n<tool_call>"),
    ("QWEN", tagged(OBJECT[:-1])),
    ("QWEN", tagged(f"{{{OBJECT}}}")),
    ("QWEN", tagged(f"```json\n{OBJECT}\n```")),
    ("QWEN", tagged(OBJECT.replace('"', "'"))),
    ("QWEN", tagged(OBJECT.replace("save", "functions.save"))),
    ("QWEN", tagged(OBJECT.replace("arguments", "args"))),
    ("QWEN", tagged(f'{{"type": "function", "function": {OBJECT}}}')),
    ("QWEN", tagged('{"name": "save", "path": "a.txt", "text": "hi"}')),
    ("QWEN", with_arguments('{path: "a.txt", text: "hi",}')),
    ("QWEN", with_arguments(forms.as_json(JSON))),
    ("QWEN", xml(PATH + TEXT)),
    ("GRANITE", tagged(OBJECT)),
    ("GRANITE", f"<|tool_call|><|tool_call|>{OBJECT}"),
    ("MISTRAL", f"[TOOL_CALLS][{OBJECT[:-1]}]"),
    ("MISTRAL", f"[TOOL_CALLS][{OBJECT},"),
    ("MISTRAL_NAMED", f"[TOOL_CALLS]save{JSON}"),
    ("MISTRAL_NAMED", f"save[ARGS]{JSON}"),
    ("MISTRAL_NAMED", f"[TOOL_CALLS][{OBJECT}]"),
    ("MISTRAL_WITH_IDS", f"[TOOL_CALLS]save[CALL_ID]abcdefghi{JSON}"),
    ("LLAMA", f'{{"type": "function", "function": "save", "parameters": {JSON}}}'),
    ("LLAMA", f'{{"name": "save", "parameters": {JSON}'),
    ("DEEPSEEK", f"{BEGIN}save{SEPARATOR}{JSON}{END}"),
    ("DEEPSEEK", f"<｜tool▁calls▁begin｜>save{JSON}<｜tool▁calls▁end｜>"),
    ("DEEPSEEK", f"{BEGIN}function{SEPARATOR}save\n```json\n{JSON}\n```{END}"),
    ("DEEPSEEK_FENCED", f"<｜tool▁calls▁begin｜>{BEGIN}function{SEPARATOR}save\n{JSON}{END}"),
    ("KIMI", f"<|tool_call_begin|> functions.save:0 <|tool_call_argument_begin|> {JSON} <|tool_call_end|>"),
    ("KIMI", f"<|tool_calls_section_begin|><|tool_call_begin|>functions.save{JSON}<|tool_calls_section_end|>"),
    ("HARMONY", f"<|channel|>commentary to=functions.save <|constrain|>json{JSON}<|call|>"),
    ("HARMONY", f"<|channel|>commentary to=functions.save<|channel|>commentary<|message|><|message|>{JSON}"),
    ("HARMONY", f"<|channel|>analysis to=functions.save code<|message|>{JSON}"),
    ("HARMONY", f"<|channel|>commentary to=functions.savejson<|message|>{JSON}"),
    ("HARMONY", f"<|channel|>commentary? to=save<|message|>{JSON}"),
]


@pytest.mark.parametrize(("name", "text"), SLIPS, ids=short)
def test_a_slip_with_one_meaning_is_read(name, text):
    message, label = read_both_ways(name, text)
    assert (calls_in(message), message["content"], label) == ([SAVE], "", "tool_calls")


@pytest.mark.parametrize("name", ["QWEN", "QWEN_XML", "GLM", "MISTRAL_NAMED", "DEEPSEEK", "KIMI", "GEMMA"])
def test_a_call_without_its_opener_may_follow_text_and_other_calls(name):
    form = getattr(forms, name)
    text = "Saving.\n" + form.spell([SAVE, SAVE]).replace(form.opener, "")
    message, _ = read_both_ways(name, text)
    assert (message["content"], calls_in(message)) == ("Saving.", [SAVE, SAVE])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("QWEN_XML", "before\n</parameter>\nafter"),
        ("QWEN_XML", "<parameter=other>\nno key of this tool"),
        ("QWEN_XML", "<parameter=path>\nis given already"),
        ("QWEN_XML", '<function>\n<parameter name="x">\n1\n</parameter>\n</function>'),
        ("QWEN_XML", "<parameter>\n1\n</parameter>"),
        ("QWEN_XML", "it ends in </parameter>"),
        ("QWEN_XML", "</tool_call>"),
        ("QWEN_XML", f"Call it so:\n{xml(PATH + TEXT)}\n{xml(PATH + TEXT)}\nand wait."),
        ("GLM", "before</arg_value>after"),
        ("GLM", f"Call it so:\n<tool_call>save\n{GLM_PATH}</tool_call>"),
        ("MIMO", "\nbefore</parameter>after\n"),
        ("MINIMAX", '<a>\n<parameter name="x">1</parameter>\n</a>'),
        ("MINIMAX", forms.MINIMAX.spell([SAVE])),
        ("DEEPSEEK_V4", '</parameter>\n<parameter name="path">'),
        ("GEMMA", '",a:{[}<tool_call|>'),
        ("QWEN", tagged(OBJECT)),
        ("HARMONY", "<|end|><|start|>assistant"),
    ],
    ids=short,
)
def test_a_marker_inside_a_value_belongs_to_it(name, value):
    call = "save", {"path": "a.txt", "text": value}
    message, _ = read_both_ways(name, getattr(forms, name).spell([call]))
    assert (calls_in(message), message["content"]) == ([call], "")


@pytest.mark.parametrize(
    ("optional", "after", "is_read"),
    [
        ({"type": "integer"}, "after", True),
        ({"type": "integer"}, "5", False),
        ({"type": "integer"}, "<parameter-extra>\n5", False),
        ({"type": "boolean"}, "True", False),
        ({"enum": ["w", "a"]}, "after", True),
        ({"enum": ["w", "a"]}, "a", False),
        ({"type": "string"}, "after", False),
    ],
)
def test_a_closing_tag_is_text_unless_an_omitted_argument_could_follow_it(optional, after, is_read):
    functions = {"save": {"properties": {"text": {"type": "string"}, "extra": optional}}}
    call = "save", {"text": f"before\n</parameter>\n{after}"}
    message, _ = read_both_ways("QWEN_XML", forms.QWEN_XML.spell([call]), functions=functions)
    assert calls_in(message) == ([call] if is_read else [])


@pytest.mark.parametrize("name", ["MIMO", "MINIMAX", "DEEPSEEK_V4"])
def test_an_empty_argument_that_has_lost_its_opening_tag_is_not_dropped(name):
    form = getattr(forms, name)
    text = form.spell([("find", {"query": "rain", "limit": 5, "under": ""})])
    start = text.rindex(form.call.before_key)
    message, _ = read_both_ways(name, text[:start] + text[text.index(form.call.value_end, start) :])
    assert not calls_in(message)


def test_a_misplaced_start_of_the_next_call_does_not_cut_a_call_short():
    text = forms.MINIMAX.spell([("find", {"query": "rain", "limit": 5})])
    message, _ = read_both_ways("MINIMAX", text.replace("rain</parameter>", 'rain</parameter><invoke name="clock">'))
    assert not calls_in(message)


def test_a_value_does_not_swallow_the_next_call():
    second = "<tool_call></tool_call>\nfind\n<arg_key>query</arg_key>\n<arg_value>rain</arg_value>\n</tool_call>"
    message, _ = read_both_ways("GLM", f"<tool_call>save\n{GLM_PATH}{GLM_TEXT}{second}")
    assert calls_in(message) == [("find", {"query": "rain"})]


def test_a_value_whose_closing_tag_was_dropped_may_end_in_a_tag_that_it_opened():
    message, _ = read_both_ways("QWEN_XML", xml(f"{PATH}<parameter=text>\n<p>\nhi\n</p>\n"))
    assert calls_in(message) == [("save", {"path": "a.txt", "text": "<p>\nhi\n</p>"})]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("HARMONY", "<|channel|>commentary to=functions.clock<|message|>"),
        ("KIMI", "<|tool_call_begin|>functions.clock:0<|tool_call_argument_begin|><|tool_call_end|>"),
    ],
)
def test_a_tool_without_parameters_needs_no_arguments(name, text):
    assert calls_in(read_both_ways(name, text)[0]) == [CLOCK]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"query": "a\n\tb"}', {"query": "a\n\tb"}),
        (r'{"query": "\d+\.txt"}', {"query": r"\d+\.txt"}),
        ("{'query': 'it\\'s \"so\"', 'tags': [True, None,]}", {"query": 'it\'s "so"', "tags": [True, None]}),
        ("null", {}),
    ],
)
def test_json_is_mended(written, meant):
    assert calls_in(read_both_ways("QWEN", with_arguments(written, name="find"))[0]) == [("find", meant)]


NO_CALLS = [
    ("QWEN_XML", xml(f"{PATH}</parameter>\n{TEXT}")),  # doubled, or the path's last line
    ("QWEN_XML", xml(f"{PATH}hi\n</parameter>\n")),  # a longer path, or a text without its tag
    ("QWEN_XML", xml(f"<parameter=path>\na.txt\n\n{TEXT}")),  # with or without a last line break
    ("QWEN_XML", xml(f"<parameter=path>\na.txt</path>\n{TEXT}")),
    ("QWEN_XML", xml(PATH + PATH.replace("a.txt", "b.txt") + TEXT)),
    ("QWEN_XML", xml(f"<parameter=text>\nsee\n{PATH}{PATH}")),
    ("QWEN_XML", f"<tool_call>\n<function=save>\n{PATH}</function>\n{TEXT}</tool_call>"),
    ("QWEN_XML", f"<tool_call>\n<function=save>\n{PATH}<parameter=text>\nhi\n</function>\n</parameter>\n</tool_call>"),
    ("QWEN_XML", f"<tool_call>\n<function=save>\n{PATH}<parameter=text>\nhi, and"),
    ("QWEN_XML", f"<tool_call>\n<function=save>\n{PATH}"),
    ("QWEN_XML", f"<tool_call>\n<function=save>\n<parameter=text>\nhi{xml(PATH + TEXT)}"),
    ("QWEN_XML", xml("<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n", name="unknown")),
    ("QWEN_XML", f"It looks so:\n```\n<function=save>\n{PATH}{TEXT}</function>\n```"),
    ("QWEN_XML", f"It looks so:\n<function=save>\n{PATH}{TEXT}</function>"),
    ("QWEN_XML", f"<function=unknown>\n{PATH}</function>\n</tool_call>"),
    ("QWEN_XML", xml(f"{QUERY}src\n</parameter>\n", name="find")),  # a longer query, or `under` without its tag
    ("QWEN_XML", xml("<parameter=query>rain</parameter>\n<parameter-limit>5</parameter>\n", name="find")),
    ("QWEN_XML", xml(f"{QUERY}<parameter=limit=5>\n</parameter>\n", name="find")),
    ("QWEN_XML", xml(f"{QUERY}<parameter=limit>\n</tool_call>\n5\n</parameter>\n", name="find")),
    ("QWEN_XML", xml(f"{PATH}<parameter=text>\nhi\n</value>\n")),
    ("QWEN_XML", xml(f"<parameter=path>\na.txt\n</tool_call></parameter>\n{TEXT}")),
    ("QWEN_XML", xml(f"{PATH}<parameter=text>\nhi\n<function=clock></parameter>\n")),
    ("QWEN_XML", "<function=find></tool_call>"),
    ("QWEN_XML", "Write <tool_call> and then <function=save>, and <parameter=path> next."),
    ("GLM", f"<tool_call>save\n{GLM_PATH}</tool_call>{GLM_TEXT}"),
    ("GLM", f"unsave\n{GLM_PATH}{GLM_TEXT}</tool_call>"),
    ("GLM", f"<tool_call>save\n{GLM_PATH}<arg_key>text</arg_key>\n<arg_value>hi</value>\n</tool_call>"),
    ("GLM", "<tool_call>save is the tool.</tool_call>"),
    ("QWEN", OBJECT),
    ("QWEN", tagged('{"name": "save", "arguments": {"path": "a.txt"}, "text": "hi"}')),
    ("QWEN", tagged('{"name": "save", "arguments": {"path": "a.txt"}}, "text": "hi"}}')),
    ("QWEN", tagged('{"name": "save", "arguments": {"path": {"a": 1, "text": "hi"}}')),
    ("QWEN", tagged(f'{{"name": "clock", "arguments": {JSON}, "name": "save"}}')),
    ("QWEN", tagged(f'{{"name": "save", "arguments": {{}}, "parameters": {JSON}}}')),
    ("QWEN", tagged('{"name": "save", "file": "a.txt"}')),
    ("QWEN", with_arguments('{"path": "a.txt", "text": "say "hi" now"}')),
    ("QWEN", with_arguments(r'{"path": "C:\new\dir", "text": "hi"}')),
    ("QWEN", with_arguments('{"text": "so: "' + tagged('{"name": "clock"}') + '"}')),
    ("QWEN", with_arguments(r'{"path": "a.json", "text": "{\"a\": {\"b\": \"c"}}\n"}')),
    ("QWEN", tagged(f'{{"name": "save"}}\n{JSON}')),
    ("MISTRAL_NAMED", r'[TOOL_CALLS]save[ARGS]{"path": "a.json", "text": "{\"a\": \"b"}"}'),
    ("QWEN", with_arguments(r'{"path": "a.jsx", "text": "<p style={{color: \"red"}}>hi</p>"}')),
    ("MISTRAL_NAMED", '[TOOL_CALLS]save[ARGS]{"path": "a", "text": "if (c == "}<b>") go"}'),
    ("MISTRAL_NAMED", r'[TOOL_CALLS]save[ARGS]{"path": "a", "text": "print("}\n{") ok"}'),
    ("MISTRAL_NAMED", '[TOOL_CALLS]find[ARGS]{"query": "rain"}, limit: 5}'),
    ("MISTRAL_NAMED", f"[TOOL_CALLS]save[ARGS]{{}}{JSON}"),
    ("MISTRAL_NAMED", "[TOOL_CALLS]find[ARGS]"),
    ("MISTRAL", f"[{OBJECT}]"),
    ("MISTRAL_NAMED", '[TOOL_CALLS]save[ARGS]{"path": "a.txt"}, "text": "hi"}'),
    ("MISTRAL_WITH_IDS", f"[TOOL_CALLS]saveabcdefghi[ARGS]{JSON}"),
    ("LLAMA", '{"name": "save", "description": "Saves.", "parameters": {"type": "object"}}'),
    ("KIMI", f"<|tool_call_begin|>call_7<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"),
]


@pytest.mark.parametrize(("name", "text"), NO_CALLS, ids=short)
def test_what_could_mean_two_things_stays_text(name, text):
    assert read_both_ways(name, text) == ({"role": "assistant", "content": text}, "stop")


@pytest.mark.parametrize("several", [True, False])
@pytest.mark.parametrize("arguments", ['{"path": "a.txt"}, "text": "hi"', '{"path" "a.txt"}', '{"path": a.txt}'])
def test_a_broken_call_takes_no_other_with_it_and_its_stream_never_looks_finished(arguments, several):
    broken = with_arguments(arguments)
    text = f"So.\n{broken}\n{tagged(OBJECT)}"
    message, label = read_both_ways("QWEN", text, parallel_calls=several)
    assert (calls_in(message), message["content"], label) == ([SAVE], f"So.\n{broken}", "stop")
    streamed, _ = read(reading_of("QWEN", streams_calls=True, parallel_calls=several), text)
    assert [is_object(call["function"]["arguments"]) for call in streamed["tool_calls"]] == [False, True]


@pytest.mark.parametrize(
    "arguments", ["{", '{"path": ', '{"path": "a', '{"path": "a.txt"', '{"tags": [[1', '{"path": "a"}, "text": "b"}']
)
def test_a_client_that_completes_json_cannot_complete_a_broken_call(arguments):
    """Anthropic's SDK reads a call with jiter. LangChain gives up only at a bracket that does not match."""
    streamed, _ = read(reading_of("MISTRAL_NAMED", streams_calls=True), f"[TOOL_CALLS]save[ARGS]{arguments}")
    sent = streamed["tool_calls"][0]["function"]["arguments"]
    with pytest.raises(ValueError):
        jiter.from_json(sent.encode(), partial_mode=True)
    assert any("[}" in outside_strings for outside_strings in sent.split('"')[::2])


def test_only_a_stop_string_that_is_the_closer_ends_a_call():
    text = f"<tool_call>save\n{GLM_PATH}{GLM_TEXT}"
    for stop, calls in (("</tool_call>", [SAVE]), ("<arg_key>", [])):
        assert calls_in(read_both_ways("GLM", text, finish=Finish(FinishReason.STOP_WORDS, stop))[0]) == calls


@pytest.mark.parametrize("name", [name for name in FORMS if name not in ("LLAMA", "HARMONY")])
def test_a_turn_that_ends_with_calls_inside_open_thoughts_makes_them(name):
    spell = getattr(forms, name).spell
    draft = f"Maybe {spell([CLOCK])} No."
    for thinking, opener in ((Thinking.MAY_START, "<think>\n"), (Thinking.STARTED, "")):
        message, label = read_both_ways(name, f"{opener}{draft}\n{spell([SAVE, CLOCK])}\n", thinking=thinking)
        assert (message["reasoning_content"], message["content"]) == (draft, "")
        assert (calls_in(message), label) == ([SAVE, CLOCK], "tool_calls")


@pytest.mark.parametrize(
    ("after", "finish"),
    [
        ("\nOr not.", Finish(FinishReason.END_ID)),
        ("</think>", Finish(FinishReason.END_ID)),
        ("", Finish(FinishReason.LENGTH)),
        ("", Finish(FinishReason.STOP_WORDS, "</tool_call>")),
    ],
)
def test_a_call_in_thoughts_that_does_not_end_the_turn_is_a_draft(after, finish):
    message, _ = read_both_ways("QWEN", f"<think>Hm. {tagged(OBJECT)}{after}", finish=finish)
    thoughts = f"Hm. {tagged(OBJECT)}{after}".removesuffix("</think>")
    assert message == {"role": "assistant", "content": "", "reasoning_content": thoughts}


@pytest.mark.parametrize(("start", "key"), [("<think>", "reasoning_content"), ("", "content")])
def test_text_that_mentions_a_marker_streams_on(start, key):
    text = "I could write <tool_call> here, but"
    early = deltas(reading_of("QWEN_XML", streams_calls=True), start + text)[:-1]
    assert "".join(delta.message.get(key, "") for delta in early) == text


def test_an_opener_of_thoughts_that_the_prompt_has_too_is_no_thought():
    message, _ = read_both_ways("QWEN", "<think>\nHm.</think>Yes.", thinking=Thinking.STARTED)
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")


LONG = "The sum is 4, as anyone can check who has the time and a few fingers."


@pytest.mark.parametrize(
    ("text", "thoughts", "content"),
    [
        ("<|channel|>final The sum is 4.", None, "The sum is 4."),
        (f"{THOUGHT}<|channel|>final {LONG}<|return|>", "Hm.", LONG),
        ("<|channel|>finalanalysis shows it.", None, "analysis shows it."),
        ("<|channel|>final <|constrain|>JSON<|message|>{}", None, "{}"),
        ("<|channel|>analysis Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.", "Hm.", "Yes."),
        ("<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Yes.", "Hm.", "Yes."),
        ("<|channel|>analysis<|message|>Hm.<|end|>assistant<|channel|>final<|message|>Yes.", "Hm.", "Yes."),
        (f"{THOUGHT}final<|message|>Yes.", "Hm.", "Yes."),
        (f"{THOUGHT}<|channel|>commentary?<|channel|>final<|message|>Yes.", "Hm.", "Yes."),
        ("<|channel|>commentary to=assistant<|message|>{}", None, "{}"),
        ("finally, a text without a header", None, "finally, a text without a header"),
    ],
    ids=short,
)
def test_a_header_of_gpt_oss_with_a_slip_loses_no_text(text, thoughts, content):
    message, label = read_both_ways("HARMONY", text)
    assert (message.get("reasoning_content"), message["content"], label) == (thoughts, content, "stop")


def test_no_piece_of_a_header_is_content_when_a_reply_is_cut_short():
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.save "
    text += "<|constrain|>json<|message|>"
    for length in range(len(text)):
        message, _ = read_both_ways("HARMONY", text[:length], finish=Finish(FinishReason.LENGTH))
        assert message["content"] == "" and "Hm.".startswith(message.get("reasoning_content", "")), text[:length]
