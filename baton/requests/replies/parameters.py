"""Answers questions about a tool's parameters, which a JSON schema describes. That schema may be malformed."""

from typing import Any
from urllib.parse import unquote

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
BRANCHES = ("allOf", "anyOf", "oneOf")


def resolve(root: Schema, reference: Any) -> Any:
    """Return what a `$ref` within the schema points to, or None."""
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
    """Return the schemas that say what a value can be, after following references and unions."""
    parts = parts_of(root, schema) if isinstance(schema, dict) else []
    return [part for part in parts if part.keys() & {"type", "enum", "const"}]


def listed_values(schema: Schema) -> list[Any] | None:
    """Return the only values that a schema allows, or None if it lists none."""
    if "const" in schema:
        return [schema["const"]]
    values = schema.get("enum")
    return values if isinstance(values, list) else None


def type_names(schema: Schema) -> set[str]:
    if (values := listed_values(schema)) is not None:
        return {TYPE_NAMES[type(value)] for value in values}
    named = schema.get("type", [])
    return {each for each in (named if isinstance(named, list) else [named]) if isinstance(each, str)}


def _listed_properties(parameters: Schema) -> list[Schema]:
    return [part["properties"] for part in parts_of(parameters, parameters) if isinstance(part.get("properties"), dict)]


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


def parts_of(root: Schema, schema: Schema) -> list[Schema]:
    """Return the schema, and then all the schemas that describe the same value through references and unions."""
    parts = [schema]
    seen = {id(schema)}
    for part in parts:  # the list grows during the loop
        branches = [each for key in BRANCHES if isinstance(part.get(key), list) for each in part[key]]
        for each in [resolve(root, part.get("$ref")), *branches]:
            if isinstance(each, dict) and id(each) not in seen:
                seen.add(id(each))
                parts.append(each)
    return parts
