"""Rewrites JSON schemas as people write them into those that a grammar can enforce."""

import json
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from llguidance import LLMatcher

from baton.params import GuidedDecoding
from baton.requests.replies.parameters import BRANCHES, Schema, parts_of, resolve

# The value of a naming keyword has schemas by name. That of a nesting keyword is one schema, or a list of them.
_NAMING = ("properties", "patternProperties", "$defs", "definitions")
_NESTING = ("items", "prefixItems", "additionalItems", "additionalProperties", *BRANCHES)
_OPENING = ("additionalProperties", "patternProperties", "unevaluatedProperties")
# llguidance can refuse these keywords even when it is lenient. If two conflict, the earlier one is kept.
_FALLIBLE = (
    *("type", "enum", "const", "properties", "required", *BRANCHES, "prefixItems", "items", "additionalItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"),
    *("minLength", "maxLength", "format", "pattern", "patternProperties", "additionalProperties"),
    *("minProperties", "maxProperties", "$schema"),
)


def _children(schema: Schema) -> Iterator[Any]:
    for key in _NAMING:
        if isinstance(schema.get(key), dict):
            yield from schema[key].values()
    for key in _NESTING:
        if key in schema:
            yield from schema[key] if isinstance(schema[key], list) else [schema[key]]


def _walk(root: Schema, starts: list[Any] | None = None) -> Iterator[Schema]:
    """Yield every schema once, through references too. The caller may change one before its children are reached."""
    pending = [root] if starts is None else starts.copy()
    seen = {}  # by id(); it holds the schemas, so that no id is used again
    while pending:
        schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen[id(schema)] = schema
            yield schema
            pending += [*_children(schema), resolve(root, schema.get("$ref"))]


def with_options(schema: Schema, options: dict[str, Any]) -> Schema:
    """Return the schema with options for llguidance. Options that it already has stay."""
    own = schema.get("x-guidance", {})
    return schema | {"x-guidance": options | own if isinstance(own, dict) else own}


def relax(schema: Schema) -> Schema:
    """Return a copy without what cannot be enforced, such as a pattern that looks ahead."""
    relaxed = deepcopy(schema)
    anchors = {f"#{each['$anchor']}" for each in _walk(relaxed) if "$anchor" in each}
    anchors |= {str(each["$id"]) for each in _walk(relaxed) if "$id" in each}
    for each in _walk(relaxed):
        if "$ref" in each:
            names_anchor = str(each["$ref"]).partition("#/")[0] in anchors
            if not names_anchor and resolve(relaxed, each["$ref"]) is None:
                del each["$ref"]
        dropped = _unenforceable(each)
        if {"properties", "patternProperties"} & dropped:
            dropped.add("additionalProperties")  # otherwise it would forbid what they allowed
        for key in dropped:
            each.pop(key, None)
    return with_options(relaxed, {"lenient": True})


def _unenforceable(schema: Schema) -> set[str]:
    """Return the keywords of one schema that llguidance refuses.

    Its children are left out. That finds the very keyword, and no chain of references can overflow this thread's stack.
    """
    shallow = {key: _without_children(key, schema[key]) for key in _FALLIBLE if key in schema}
    if _compiles(json.dumps(shallow)):
        return set()
    kept: Schema = {}
    for key, value in shallow.items():
        if _compiles(json.dumps(kept | {key: value})):
            kept[key] = value
    return shallow.keys() - kept.keys()


def _without_children(key: str, value: Any) -> Any:
    def stub(child: Any) -> Any:
        return {} if isinstance(child, dict) else child

    if key in _NAMING and isinstance(value, dict):
        return {name: stub(child) for name, child in value.items()}
    if key in _NESTING:
        return list(map(stub, value)) if isinstance(value, list) else stub(value)
    return value


def _compiles(schema: str) -> bool:
    lenient: Any = {"lenient": True}
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema, overrides=lenient))


def enforceable(guide: GuidedDecoding) -> GuidedDecoding:
    """Return a strict guide, as a worker needs it. One that is not strict loses what cannot be enforced."""
    return guide if guide.strict else GuidedDecoding(json=relax(json.loads(str(guide.json))))


def close_objects(parameters: Schema) -> Schema:
    """Return a copy in which an object that lists its properties has no others, unless its schema allows them."""
    root = deepcopy(parameters)
    schemas = list(_walk(root))
    wholes = {id(each): parts_of(root, each) for each in schemas if is_merged(each)}
    # A schema that describes its value together with others is left open. Only the whole is closed.
    merged = {id(part) for parts in wholes.values() for part in parts[1:]}
    described_twice = [each for parts in wholes.values() for each in _shared_children(parts)]
    merged |= {id(each) for each in _walk(root, described_twice)}
    closing = []
    for each in schemas:
        parts = wholes.get(id(each), [each])
        listed = [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]
        opened = any(key in part for part in parts for key in _OPENING)
        # Below the root, an empty list of properties is how people write "any object".
        if id(each) not in merged and not opened and (any(listed) or (listed and each is root)):
            required = [part["required"] for part in parts if isinstance(part.get("required"), list)]
            closing.append((each, [str(name) for names in listed + required for name in names]))
    for each, names in closing:
        if isinstance(own := each.get("properties", {}), dict):
            each["properties"] = own | {name: {} for name in names if name not in own}
            each["additionalProperties"] = False
    return root


def is_merged(schema: Schema) -> bool:
    """Return whether a value must fit several schemas at once. Closing one would forbid the others' properties."""
    count = len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0
    return count + sum(key in schema for key in ("properties", "$ref", "anyOf", "oneOf")) > 1


def _shared_children(parts: list[Schema]) -> list[Any]:
    """Return the schemas of the properties and items that several parts describe."""
    by_place = defaultdict(list)
    for part in parts:
        listed = part["properties"] if isinstance(part.get("properties"), dict) else {}
        for place, child in [*listed.items(), (None, part.get("items"))]:
            if child:
                by_place[place].append(child)
    return [child for children in by_place.values() if len(children) > 1 for child in children]
