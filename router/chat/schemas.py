"""JSON schemas as people write them, made into those that a grammar enforces."""

import json
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from baton.params import GuidedDecoding

Schema = dict[str, Any]

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Keywords by what their value is: schemas by name, or else one schema or a list of them.
_NAMING = ("properties", "patternProperties", "$defs", "definitions")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_NESTING = ("items", "prefixItems", "additionalItems", "additionalProperties", *_BRANCHES)
_OPENING = ("additionalProperties", "patternProperties", "unevaluatedProperties")
# Those that llguidance can refuse even when it is lenient, the most telling first.
_FALLIBLE = (
    *("type", "enum", "const", "properties", "required", *_BRANCHES, "prefixItems", "items", "additionalItems"),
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
    """Every schema once, through references too. One may be changed before its children are reached."""
    pending = [root] if starts is None else starts.copy()
    seen = {}  # by id; holding them keeps the ids apart
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in seen:
            seen[id(schema)] = schema
            yield schema
            pending += [*_children(schema), _target(root, schema.get("$ref"))]


def _target(root: Schema, reference: Any) -> Any:
    """What a `$ref` within the schema points to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    found: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return found


def alternatives(root: Schema, schema: Any) -> list[Schema]:
    """The schemas that say what a value can be, past references and unions."""
    parts = _parts(root, schema) if isinstance(schema, dict) else []
    return [part for part in parts if part.keys() & {"type", "enum", "const"}]


def listed_values(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema["enum"] if isinstance(schema.get("enum"), list) else None


def type_names(schema: Schema) -> set[str]:
    if (values := listed_values(schema)) is not None:
        return {TYPE_NAMES[type(value)] for value in values}
    named = schema.get("type", [])
    return {each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)}


def _listed_properties(parameters: Schema) -> list[Schema]:
    return [part["properties"] for part in _parts(parameters, parameters) if isinstance(part.get("properties"), dict)]


def property_names(parameters: Schema) -> set[str]:
    return {name for listed in _listed_properties(parameters) for name in listed}


def required_names(parameters: Schema) -> set[str]:
    required = parameters.get("required")
    return set(map(str, required)) if isinstance(required, list) else set()


def _alternatives_for(parameters: Schema, key: str) -> list[Schema]:
    listed = _listed_properties(parameters)
    schema = next((each[key] for each in listed if key in each), parameters.get("additionalProperties"))
    return alternatives(parameters, schema)


def types_of(parameters: Schema, key: str) -> set[str]:
    """Return the types that an argument may have, or none if the schema does not tell."""
    return {name for each in _alternatives_for(parameters, key) for name in type_names(each)}


def has_type(name: str | None, types: set[str]) -> bool:
    return name in types or (name == "integer" and "number" in types)


def may_take(parameters: Schema, key: str, value: Any) -> bool:
    """Tell whether an argument may have this value, going by the types and the listed values alone."""

    def allows(schema: Schema) -> bool:
        listed = listed_values(schema)
        return has_type(TYPE_NAMES[type(value)], type_names(schema)) if listed is None else value in listed

    choices = _alternatives_for(parameters, key)
    return not choices or any(map(allows, choices))


def with_options(schema: Schema, options: dict[str, Any]) -> Schema:
    """With options for llguidance. The schema's own win."""
    own = schema.get("x-guidance", {})
    return schema | {"x-guidance": options | own if isinstance(own, dict) else own}


def relax(schema: Schema) -> Schema:
    """A copy without what cannot be enforced, such as a pattern that looks ahead."""
    relaxed = deepcopy(schema)
    anchors = {f"#{each['$anchor']}" for each in _walk(relaxed) if "$anchor" in each}
    anchors |= {str(each["$id"]) for each in _walk(relaxed) if "$id" in each}
    for each in _walk(relaxed):
        if (
            "$ref" in each
            and _target(relaxed, each["$ref"]) is None
            and str(each["$ref"]).partition("#/")[0] not in anchors
        ):
            del each["$ref"]
        dropped = _unenforceable(each)
        if {"properties", "patternProperties"} & dropped:
            dropped.add("additionalProperties")  # or it would forbid what they allowed
        for key in dropped:
            each.pop(key, None)
    return with_options(relaxed, {"lenient": True})


def _unenforceable(schema: Schema) -> set[str]:
    """One level at a time: that finds the keyword, and no chain of references can overflow this thread's stack."""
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
    """What a worker gets is always strict."""
    return guide if guide.strict else GuidedDecoding(json=relax(json.loads(str(guide.json))))


def close_objects(parameters: Schema) -> Schema:
    """A copy in which an object that lists its properties has no others, unless its schema allows them."""
    root = deepcopy(parameters)
    schemas = list(_walk(root))
    wholes = {id(each): _parts(root, each) for each in schemas if _is_merged(each)}
    merged = {id(part) for parts in wholes.values() for part in parts[1:]}
    described_twice = [each for parts in wholes.values() for each in _shared_children(parts)]
    merged |= {id(each) for each in _walk(root, described_twice)}
    closing = []
    for each in schemas:
        parts = wholes.get(id(each), [each])
        listed = [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]
        opened = any(key in part for part in parts for key in _OPENING)
        # Inside, an empty list of properties is how people write "any object".
        if id(each) not in merged and not opened and (any(listed) or (listed and each is root)):
            required = [part["required"] for part in parts if isinstance(part.get("required"), list)]
            closing.append((each, [str(name) for names in listed + required for name in names]))
    for each, names in closing:
        if isinstance(own := each.get("properties", {}), dict):
            each["properties"] = own | {name: {} for name in names if name not in own}
            each["additionalProperties"] = False
    return root


def _is_merged(schema: Schema) -> bool:
    """Whether a value has to fit several schemas at once. Closing one of those would forbid the others' properties."""
    count = len(schema["allOf"]) if isinstance(schema.get("allOf"), list) else 0
    return count + sum(key in schema for key in ("properties", "$ref", "anyOf", "oneOf")) > 1


def _shared_children(parts: list[Schema]) -> list[Any]:
    """The schemas of the properties and items that several parts describe."""
    by_place = defaultdict(list)
    for part in parts:
        listed = part["properties"] if isinstance(part.get("properties"), dict) else {}
        for place, child in [*listed.items(), (None, part.get("items"))]:
            if child:
                by_place[place].append(child)
    return [child for children in by_place.values() if len(children) > 1 for child in children]


def _parts(root: Schema, schema: Schema) -> list[Schema]:
    """The schema, and then all that describe the same value."""
    parts = [schema]
    seen = {id(schema)}
    for part in parts:  # it grows meanwhile
        branches = [each for key in _BRANCHES if isinstance(part.get(key), list) for each in part[key]]
        for each in [_target(root, part.get("$ref")), *branches]:
            if isinstance(each, dict) and id(each) not in seen:
                seen.add(id(each))
                parts.append(each)
    return parts
