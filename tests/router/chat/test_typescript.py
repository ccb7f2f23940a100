"""Kimi's tools reach its template as its tokenizer's class would pass them: sorted, and as TypeScript."""

import json
import logging
import random
from contextlib import suppress

import pytest

from baton.router.chat.template import ChatTemplate
from baton.router.chat.turns import TurnWriter
from baton.router.chat.typescript import as_typescript
from tests.support.chats import HELLO
from tests.support.packages import overlay

SOURCE = "{{ tools_ts_str or tools | tojson }}{% if not messages %}<|tool_calls_section_begin|>{% endif %}"


def listed(parameters):
    template = ChatTemplate(SOURCE, {})
    function = {"name": "find", "description": "Look\n\nit up", "parameters": parameters}
    return template.render(TurnWriter(template).variables(HELLO, [function]))


def test_tools_are_declared_in_typescript():
    properties = {
        "query": {"type": "string", "description": "What", "maxLength": 9},
        "limit": {"type": "integer", "default": 5},
        "places": {"type": "array", "items": {"$ref": "#/$defs/Place"}},
    }
    place = {"type": "object", "properties": {"kind": {"enum": ["town", None]}}, "additionalProperties": False}
    assert listed({"properties": properties, "required": ["query"], "$defs": {"Place": place}}).splitlines() == [
        *("# Tools", "", "## functions", "namespace functions {"),
        *("interface Place {", '  kind?: "town" | None,', "  [k: string]: never", "}"),
        *("// Look", "", "// it up", "type find = (_: {"),
        *("  // What", "  // maxLength: 9", "  query: string,"),
        *("  // Default: 5", "  limit?: number,", "  places?: Array<Place>"),
        *("}) => any;", "}"),
    ]


def test_a_schema_that_typescript_cannot_show_is_listed_as_sorted_json():
    text = listed({"type": "object", "properties": {"v": {"oneOf": [{"type": "string"}]}}})
    assert text == json.dumps(json.loads(text), sort_keys=True) and "oneOf" in text


def random_schema(rng, depth):
    def child():
        return random_schema(rng, depth - 1)

    def of_object():
        properties = {name: child() for name in rng.sample("abc", rng.randrange(4))}
        others = rng.choice([{}, {"additionalProperties": child()}])
        return {"type": "object", "properties": properties, "required": rng.sample("abc", 1)} | others

    leaves = [
        *({"type": name} for name in ("string", "integer", "number", "boolean", "null", "array", ["integer", "null"])),
        *({}, {"enum": ["é", 1, True, None]}, {"$ref": "#"}, {"$ref": "#/$defs/Item"}),
    ]
    makers = [of_object, lambda: {"type": "array", "items": child()}, lambda: {"anyOf": [child(), child()]}]
    if rng.random() < 0.1:
        return rng.choice([True, False, {}])
    schema = rng.choice(makers)() if depth and rng.random() < 0.7 else rng.choice(leaves)
    notes = {"description": "a\n\nb", "default": rng.choice([True, 1.5, "é", [1]]), "minimum": 1, "pattern": "a"}
    return schema | dict(rng.sample([*notes.items(), ("maxItems", 2), ("maximum", 3)], rng.randrange(3)))


@pytest.mark.acceptance
def test_the_declarations_are_those_of_moonshots_code(tmp_path):
    """PaddleFormers ships that code."""
    overlay(tmp_path, "--no-deps", "--no-compile", "paddleformers")
    code = (tmp_path / "paddleformers/transformers/kimi_k25/tool_declaration_ts.py").read_text()
    theirs = {"logger": logging.getLogger(__name__), "__name__": "builtins"}
    exec(code.replace("from ...utils.log import logger", ""), theirs)
    rng = random.Random(0)
    num_declared = 0
    for _ in range(2000):
        properties = {name: random_schema(rng, 2) for name in "ab"}
        parameters = {"$defs": {"Item": random_schema(rng, 1)}, "properties": properties, "required": ["b"]}
        function = json.loads(json.dumps({"name": "f", "description": "d", "parameters": parameters}, sort_keys=True))
        expected = None
        with suppress(ValueError, AttributeError):
            expected = theirs["encode_tools_to_typescript_style"]([{"type": "function", "function": function}])
            num_declared += 1
        assert as_typescript([function]) == expected, function
    assert num_declared > 1000
