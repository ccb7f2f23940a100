"""How each family of models writes its tool calls and its thoughts, and which one a template is of."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

MARKER = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")  # what a tokenizer may have as one added token
DSML = "｜DSML｜"  # DeepSeek's tags are ordinary text around this one added token


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class ObjectCall:
    """A call that is one JSON object with the name and the arguments: `{"name": "f", "arguments": {}}`."""

    arguments_key: str = "arguments"

    def spell(self, name: str, arguments: Any) -> str:
        return as_json({"name": name, self.arguments_key: arguments})


@dataclass(frozen=True)
class NamedCall:
    """A call that is `start`, the name, `middle`, the arguments in JSON, and `end`: `f[ARGS]{}`."""

    start: str
    middle: str
    end: str = ""
    id_marker: str = ""  # it follows the name in a form where the model then writes the call's id
    numbered: bool = False  # the name is written as `functions.NAME:NUMBER`, which is the id too

    @property
    def before_name(self) -> str:
        """Return the rest of `start`, after the marker that opens the call."""
        return MARKER.sub("", self.start, count=1)

    def spell(self, name: str, arguments: Any) -> str:
        head = f"functions.{name}:0" if self.numbered else name
        if self.id_marker:
            head += f"{self.id_marker}000000000"
        return self.start + head + self.middle + as_json(arguments) + self.end


@dataclass(frozen=True)
class TaggedCall:
    """A call whose arguments each stand between tags: `<function=f><parameter=city>Oslo</parameter></function>`.

    A string has no quotes, so only the tool's schema tells it from a number, unless the form `marks_strings`.
    """

    start: str
    after_name: str
    before_key: str
    after_key: str
    value_end: str
    after_value: str
    end: str  # empty if the form's closer ends it
    as_python: bool = False  # whether its constants are True, False and None
    quote: str = ""  # it stands around the function's name and around each key
    marks_strings: bool = False  # whether each key is followed by string="true" or string="false"

    @property
    def key_end(self) -> str:
        return self.after_key[: self.after_key.index(">") + 1]

    @property
    def value_start(self) -> str:
        """Return the tag between a key's end and its value, or "" if there is none."""
        return self.after_key.removeprefix(self.key_end).strip()

    @property
    def inner_tags(self) -> tuple[str, ...]:
        return (self.key_end, self.value_start) if self.value_start else ()

    def spell_name(self, name: str) -> str:
        """Write a call's start, up to its first argument."""
        return self.start + self.quote + name + self.quote + self.after_name

    def between_key_and_value(self, is_string: bool) -> str:
        mark = f' string="{as_json(is_string)}"' if self.marks_strings else ""
        return self.quote + mark + self.after_key

    def spell_value(self, value: Any) -> str:
        is_bare = isinstance(value, str) or (self.as_python and isinstance(value, bool | None))
        return str(value) if is_bare else as_json(value)

    def spell(self, name: str, arguments: Any) -> str:
        tagged = []
        for key, value in arguments.items() if isinstance(arguments, dict) else ():
            head = self.before_key + self.quote + key + self.between_key_and_value(isinstance(value, str))
            tagged.append(head + self.spell_value(value) + self.value_end + self.after_value)
        return self.spell_name(name) + "".join(tagged) + self.end


@dataclass(frozen=True)
class BracedCall:
    """A call that is `start`, the name, and an object with sorted, bare keys: `call:f{city:<|"|>Oslo<|"|>,days:2}`."""

    start: str
    quote: str  # the token on both sides of a string, in which nothing is escaped

    def spell_value(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, list):
            return "[" + ",".join(map(self.spell_value, value)) + "]"
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self.spell_value(value[key])}" for key in sorted(value, key=str.lower)) + "}"
        return as_json(value)

    def spell(self, name: str, arguments: Any) -> str:
        return self.start + name + self.spell_value(arguments if isinstance(arguments, dict) else {})


@dataclass(frozen=True)
class CallForm:
    """How one family writes calls: `opener`, `before`, each `call` with `between` them, `after` and `closer`."""

    opener: str = ""  # without one, a call is a reply that starts with a brace
    before: str = ""
    between: str | None = None  # None if each call has an opener of its own, or there is only one
    after: str = ""
    closer: str = ""
    call: ObjectCall | NamedCall | TaggedCall | BracedCall = ObjectCall()
    joint: str = "\n"  # what stands between a closer and the next opener
    other_openers: tuple[str, ...] = ()  # the family's models write these too
    needs_opener: bool = False  # a grammar checks the calls, and it would not see one without its opener

    @property
    def openers(self) -> tuple[str, ...]:
        return self.opener, *self.other_openers

    @cached_property
    def call_openers(self) -> tuple[str, ...]:
        """Return the markers that say that a call follows. Where calls share an opener, each has its own too."""
        own = MARKER.findall(self.call.start)[:1] if isinstance(self.call, NamedCall) else []
        return tuple(filter(None, [*self.openers, *own]))

    @cached_property
    def call_closers(self) -> tuple[str, ...]:
        own = MARKER.findall(self.call.end) if isinstance(self.call, NamedCall) else []
        return tuple(filter(None, [self.closer, *own]))

    def unopened_starts(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the ways in which a call of one of these functions starts, if its opener was dropped."""
        if self.needs_opener:
            return ()
        match call := self.call:
            case TaggedCall(start=""):
                shapes = [f"NAME{gap}{call.before_key}" for gap in ("", "\n")]
            case TaggedCall():
                shapes = [call.spell_name("NAME").strip() + after for after in ("\n", "<", " <")]
            case NamedCall(numbered=True):
                shapes = [f"functions.NAME:{number}{call.middle}" for number in range(10)]
            case NamedCall():
                shapes = [f"{call.before_name}NAME{marker}" for marker in (call.id_marker, call.middle) if marker]
            case BracedCall():
                shapes = [call.start + "NAME{"]
            case ObjectCall():
                gaps = ("", " ") if self.closer and self.between is None else ()
                shapes = [f'{{"name":{gap}"NAME",{gap}"{call.arguments_key}"' for gap in gaps]
        return tuple(shape.replace("NAME", name) for name in names for shape in shapes)

    def unopened_in_text(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return those starts as they may follow other text. One that begins with the name must begin a line."""
        if isinstance(self.call, NamedCall) and self.call.start:
            return ()
        has_prefix = isinstance(self.call, ObjectCall) or bool(self.call.start)
        return tuple(start if has_prefix else f"\n{start}" for start in self.unopened_starts(names))

    @cached_property
    def markers(self) -> set[str]:
        texts = [*self.openers, self.closer, *(each for each in astuple(self.call) if isinstance(each, str))]
        return {marker for text in texts for marker in MARKER.findall(text)}

    @cached_property
    def tokens(self) -> set[str]:
        """Return all that a tokenizer may have as added tokens: the markers, and any token that is a part of them."""
        return self.markers | ({DSML} if DSML in self.opener else set())

    def spell(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Write calls as the family's models do. Each call is a name and its arguments."""
        start = self.opener + self.before
        end = self.after + self.closer
        between = end + self.joint + start if self.between is None else self.between
        return start + between.join(self.call.spell(*each) for each in calls) + end


QWEN = CallForm("<tool_call>", "\n", None, "\n", "</tool_call>")
QWEN_XML = replace(
    QWEN, call=TaggedCall("<function=", ">\n", "<parameter=", ">\n", "\n</parameter>", "\n", "</function>", True)
)
# MiMo puts no line breaks around a value, so any that a value starts or ends with are its own.
_MIMO_CALL = TaggedCall("<function=", ">\n", "<parameter=", ">", "</parameter>", "\n", "</function>", True)
MIMO = replace(QWEN, call=_MIMO_CALL, joint="")
_GLM_CALL = TaggedCall("", "\n", "<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "\n", "")
GLM = CallForm("<tool_call>", closer="</tool_call>", call=_GLM_CALL)
GLM_COMPACT = replace(
    GLM, call=replace(_GLM_CALL, after_name="", after_key="</arg_key><arg_value>", after_value=""), joint=""
)
GRANITE = CallForm("<|tool_call|>", "[", ", ", "]", other_openers=("<tool_call>",))
NEMOTRON = CallForm("<TOOLCALL>", "[", ", ", "]", "</TOOLCALL>")
GEMMA = CallForm("<|tool_call>", closer="<tool_call|>", call=BracedCall("call:", '<|"|>'), joint="")
_MINIMAX_CALL = replace(
    _MIMO_CALL, start="<invoke name=", before_key="<parameter name=", end="</invoke>", as_python=False, quote='"'
)
MINIMAX = CallForm("<minimax:tool_call>", "\n", "\n", "\n", "</minimax:tool_call>", _MINIMAX_CALL)
MISTRAL = CallForm("[TOOL_CALLS]", "[", ", ", "]")
MISTRAL_NAMED = CallForm("[TOOL_CALLS]", call=NamedCall("", "[ARGS]"), joint="")
MISTRAL_WITH_IDS = replace(MISTRAL_NAMED, call=NamedCall("", "[ARGS]", id_marker="[CALL_ID]"))
LLAMA = CallForm(call=ObjectCall("parameters"))
DEEPSEEK = CallForm(
    "<｜tool▁calls▁begin｜>",
    between="",
    closer="<｜tool▁calls▁end｜>",
    call=NamedCall("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
)
DEEPSEEK_FENCED = replace(
    DEEPSEEK,
    between="\n",
    call=NamedCall("<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n", "\n```<｜tool▁call▁end｜>"),
)
_DSML_CALL = replace(
    _MINIMAX_CALL,
    start=f"<{DSML}invoke name=",
    before_key=f"<{DSML}parameter name=",
    value_end=f"</{DSML}parameter>",
    end=f"</{DSML}invoke>",
    marks_strings=True,
)
DEEPSEEK_V32 = replace(MINIMAX, opener=f"<{DSML}function_calls>", closer=f"</{DSML}function_calls>", call=_DSML_CALL)
DEEPSEEK_V4 = replace(DEEPSEEK_V32, opener=f"<{DSML}tool_calls>", closer=f"</{DSML}tool_calls>")
KIMI = CallForm(
    "<|tool_calls_section_begin|>",
    between="",
    closer="<|tool_calls_section_end|>",
    call=NamedCall("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>", numbered=True),
)
# gpt-oss writes thoughts, content and a call as messages in channels, which `channels.py` reads.
HARMONY = CallForm(" to=functions.", call=NamedCall("", "<|channel|>commentary json<|message|>"))

# A request names its form to a worker by these keys.
CALL_FORMS = {
    "qwen": QWEN,
    "qwen_xml": QWEN_XML,
    "mimo": MIMO,
    "glm": GLM,
    "glm_compact": GLM_COMPACT,
    "granite": GRANITE,
    "nemotron": NEMOTRON,
    "gemma": GEMMA,
    "minimax": MINIMAX,
    "mistral": MISTRAL,
    "mistral_named": MISTRAL_NAMED,
    "mistral_with_ids": MISTRAL_WITH_IDS,
    "llama": LLAMA,
    "deepseek": DEEPSEEK,
    "deepseek_fenced": DEEPSEEK_FENCED,
    "deepseek_v32": DEEPSEEK_V32,
    "deepseek_v4": DEEPSEEK_V4,
    "kimi": KIMI,
    "harmony": HARMONY,
}

# A template has the first of these forms whose words all appear in it.
_TELLING_WORDS = (
    (HARMONY, ("<|channel|>", "<|message|>")),
    (DEEPSEEK_V32, (DSML, "function_calls>")),
    (DEEPSEEK_V4, (DSML, "tool_calls>")),
    (GEMMA, (GEMMA.opener, GEMMA.closer)),
    (MINIMAX, (MINIMAX.opener,)),
    (NEMOTRON, (NEMOTRON.opener,)),
    (DEEPSEEK_FENCED, (DEEPSEEK.opener, "```json")),
    (DEEPSEEK, (DEEPSEEK.opener,)),
    (KIMI, (KIMI.opener,)),
    (QWEN_XML, (QWEN.opener, "<function=", "<parameter=")),
    (GLM_COMPACT, (GLM.opener, "</arg_key><arg_value>")),
    (GLM, (GLM.opener, "<arg_key>")),
    (MISTRAL_WITH_IDS, ("[ARGS]", "[CALL_ID]")),
    (MISTRAL_NAMED, ("[ARGS]",)),
    (None, ("<function=",)),  # some share a marker with a form below, and write no JSON object after it
    (QWEN, (QWEN.opener,)),
    (GRANITE, (GRANITE.opener, "<|start_of_role|>")),
    (MISTRAL, (MISTRAL.opener,)),
    (LLAMA, ('"parameters": ', "<|start_header_id|>")),
)


def form_of(template: str, takes_tools: bool = True) -> CallForm | None:
    """Return the form in which a template writes earlier calls. A model that knows no tools is asked for Qwen's."""
    form = next((form for form, words in _TELLING_WORDS if all(word in template for word in words)), None)
    # DeepSeek's templates write calls although they list no tools.
    return form if takes_tools or form in (DEEPSEEK, DEEPSEEK_FENCED) else QWEN


class Thinking(Enum):
    """Whether the model can think, where its prompt ends."""

    NO = 1
    MAY_START = 2  # its reply may open with thoughts
    STARTED = 3  # the prompt has opened the thoughts


@dataclass(frozen=True)
class ThoughtForm:
    """How one family marks its thoughts."""

    opener: str
    closer: str
    before_closer: str = "\n"
    after_closer: str = "\n\n"
    reopener: str = ""  # how more thoughts would start, where the model may think again

    @property
    def markers(self) -> set[str]:
        return set(MARKER.findall(self.opener + self.closer))


THINK = ThoughtForm("<think>", "</think>")
MISTRAL_THINK = ThoughtForm("[THINK]", "[/THINK]", "", "")
GEMMA_THOUGHT = ThoughtForm("<|channel>thought", "<channel|>", "\n", "")
ANALYSIS = ThoughtForm("<|channel|>analysis<|message|>", "<|end|>", "", "<|start|>assistant", "<|channel|>analysis")
THOUGHT_FORMS = {form.opener: form for form in (THINK, MISTRAL_THINK, GEMMA_THOUGHT, ANALYSIS)}


def thoughts_of(template: str) -> ThoughtForm | None:
    if ANALYSIS.opener in template:
        return ANALYSIS
    return next((form for form in (THINK, MISTRAL_THINK, GEMMA_THOUGHT) if form.closer in template), None)
