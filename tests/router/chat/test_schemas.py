"""What llguidance enforces of the changed schemas, judged by examples."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from baton.router.chat.schemas import close_objects, relax
from tests.support.models import END_ID, byte_level_tokenizer

TOKENIZER = LLTokenizer(byte_level_tokenizer().to_str(), eos_token=END_ID)


def accepts(schema, value):
    matcher = LLMatcher(TOKENIZER, LLMatcher.grammar_from_json_schema(schema), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(TOKENIZER.tokenize_str(json.dumps(value))) and matcher.is_accepting()


def having(*names, **more):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}, **more}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": "^(?!x)[a-z]$", "maxLength": 1}, "a", "ab"),
        ({"type": "string", "pattern": r"^(a)\1$", "minLength": 2}, "aa", "a"),
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, 2], ["a"]),
        ({"type": "string", "format": "binary"}, "a", 1),
        ({"type": "integer", "not": {"const": 3}}, 1, "a"),
        ({"oneOf": [having("a"), having("b")]}, {"a": 1}, 1),
        ({"type": "array", "items": {"type": "float"}}, [1.5], 1),
        ({"type": "array", "items": {"$ref": "other.json#/thing"}}, [1], 1),
        ({"type": "array", "items": {"$ref": "#/$defs/missing"}}, [1], 1),
        ({"type": "integer", "required": True}, 1, "a"),
        ({"type": "object", "patternProperties": {"^(?!x)": {}}, "additionalProperties": False}, {"a": 1}, 1),
        ({"$defs": {"a": {"type": "string", "pattern": "(?=a)"}}, "$ref": "#/$defs/a"}, "a", 1),
        ({"components": {"a": {"type": "string", "pattern": "(?=a)"}}, "$ref": "#/components/a"}, "a", 1),
        (having("a", patternProperties={"a.*": {}}, required=["a"]), {"a": 1}, {"a": "x"}),
    ],
    ids=lambda each: json.dumps(each)[:50],
)
def test_a_relaxed_schema_keeps_what_can_be_enforced(schema, good, bad):
    assert (accepts(relax(schema), good), accepts(relax(schema), bad)) == (True, False)


def test_a_property_that_is_named_like_a_keyword_and_a_good_pattern_stay():
    schema = having("pattern", "type", "$ref") | {"items": {"type": "string", "pattern": "^a+$"}}
    assert relax(schema) == schema | {"x-guidance": {"lenient": True}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (having("a"), {"a": 1}, {"a": 1, "z": 1}),
        (having(), {}, {"z": 1}),
        (having("a", required=["b"]), {"b": 1}, {"b": 1, "z": 1}),
        (having("a", additionalProperties={"type": "string"}), {"z": "x"}, {"z": 1}),
        ({"properties": {"free": having()}}, {"free": {"z": 1}}, {"z": 1}),
        ({"properties": {"list": {"items": having("a")}}}, {"list": [{"a": 1}]}, {"list": [{"z": 1}]}),
        ({"properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": having("a")}}, {"x": {"a": 1}}, {"x": {"z": 1}}),
        ({"anyOf": [having("a"), having("b")]}, {"b": 1}, {"z": 1}),
        ({"allOf": [{"$ref": "#/$defs/a"}, having("b")], "$defs": {"a": having("a")}}, {"a": 1}, {"z": 1}),
        ({"allOf": [{"properties": {"a": having(name)}} for name in "xy"]}, {"a": {"x": 1, "y": 1}}, {"z": 1}),
        (having("a", anyOf=[having("b", required=["b"])]), {"a": 1, "b": 1}, {"a": 1, "b": 1, "z": 1}),
    ],
    ids=lambda each: json.dumps(each)[:50],
)
def test_an_object_that_lists_properties_is_closed_unless_it_is_opened(schema, good, bad):
    assert (accepts(close_objects(schema), good), accepts(close_objects(schema), bad)) == (True, False)
