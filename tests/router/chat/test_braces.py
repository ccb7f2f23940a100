"""The grammar of Gemma 4's arguments allows what their schema allows. The package jsonschema is the judge."""

import json

import jsonschema
import llguidance
import pytest

from baton import InvalidRequestError
from baton.chat import Chat
from baton.models.tokenizer import Tokenizer
from baton.requests.replies.forms import GEMMA, GEMMA_THOUGHT, Thinking
from baton.router.chat.grammar import ReplyGrammar, reply_guide
from tests.support.chats import HELLO
from tests.support.models import byte_level_tokenizer
from tests.support.replies import calls_in, read_both_ways

LIBRARY = byte_level_tokenizer()
LIBRARY.add_special_tokens(sorted(GEMMA.markers))
TOKENIZER = Tokenizer(LIBRARY.to_str())
INTEGER = {"type": "integer"}
CLOSED = {"type": "object", "additionalProperties": False}
SCHEMAS = [
    {},
    {"type": ["string", "null"], "minLength": 1, "maxLength": 2},
    {"type": "string", "maxLength": 1},
    {"type": "number", "minimum": 1, "exclusiveMaximum": 12},
    {"enum": ["a", 1, 12, None, [1]]},
    {"anyOf": [{"type": "boolean"}, {"type": "array", "items": INTEGER}]},
    {"type": "array", "minItems": 2},
    {"type": "array", "maxItems": 1},
    {"type": "array", "minItems": 1, "maxItems": 2, "items": {"$ref": "#/$defs/tree"}},
    {"type": "object", "additionalProperties": INTEGER},
    CLOSED,
    CLOSED | {"properties": {"b": INTEGER, "a": INTEGER, "C": {}}},
    CLOSED | {"properties": {"b": INTEGER, "a": INTEGER, "C": {}}, "required": ["b"]},
]
VALUES = [
    *("", "a", 'é"', "a\nb", 0, 1, 1.5, 12, True, None, [], [1], ["a", 2], [1, 2, 3], [[[]], []]),
    *({}, {"a": 1}, {"b": 2}, {"a": "x"}, {"a": 1, "C": {"k": []}}, {"a": 1, "b": 2, "C": 3}, {"d": 1}),
]


def parameters_of(schema):
    tree = {"type": "array", "items": {"$ref": "#/$defs/tree"}}
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], "$defs": {"tree": tree}}


def matcher_of(parameters, strict=True):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]
    chat = Chat.parse({"messages": HELLO, "tools": tools, "tool_choice": "required"})
    guide = reply_guide(chat, GEMMA, Thinking.NO, None, ReplyGrammar(TOKENIZER.added_ids, GEMMA_THOUGHT))
    theirs = llguidance.LLTokenizer(LIBRARY.to_str(), eos_token=1)
    return llguidance.LLMatcher(theirs, llguidance.grammar_from("grammar", guide.grammar), log_level=0)


def takes(matcher, arguments):
    assert not matcher.is_error(), matcher.get_error()
    trying = matcher.deep_copy()
    return trying.consume_tokens(TOKENIZER.encode(GEMMA.spell([("f", arguments)]))) and trying.is_accepting()


@pytest.mark.parametrize("schema", SCHEMAS, ids=json.dumps)
def test_the_grammar_takes_the_values_that_fit_the_schema(schema):
    parameters = parameters_of(schema)
    matcher = matcher_of(parameters)
    validator = jsonschema.Draft202012Validator(parameters)
    taken = [value for value in VALUES if takes(matcher, {"v": value})]
    assert taken == [value for value in VALUES if validator.is_valid({"v": value})] != []


@pytest.mark.parametrize(
    "schema", [{"type": "string", "pattern": "a"}, {"oneOf": [{}]}, {"allOf": [{}, {}]}, {"$ref": "elsewhere"}]
)
def test_what_cannot_be_enforced_is_refused_only_of_a_strict_tool(schema):
    with pytest.raises(InvalidRequestError, match="cannot be enforced"):
        matcher_of(parameters_of(schema))
    assert takes(matcher_of(parameters_of(schema), strict=False), {"v": "b"})


def test_every_value_is_parsed_back():
    calls = [("f", {"v": value}) for value in VALUES]
    assert calls_in(read_both_ways("GEMMA", GEMMA.spell(calls))[0]) == calls


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ('{ "a": "x", <|"|>b:c<|"|>: None, }', {"a": "x", "b:c": None}),
        ("{a:x}", None),
        ("{a:1 b:2}", None),
        ("{a:[1}}", None),
        ("{a:1},b:2}", None),
    ],
)
def test_a_slip_is_read_only_if_it_has_one_meaning(written, expected):
    message, _ = read_both_ways("GEMMA", f"<|tool_call>call:f{written}<tool_call|>")
    assert calls_in(message) == ([("f", expected)] if expected else [])
