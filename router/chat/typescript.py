"""Tools as TypeScript, which Kimi K2.5 and its successors were trained to read.

Their template takes that text in a variable. Their tokenizer's class would fill it in, but Baton never runs a model's
code. The layout here is that class's, down to its oddities, such as Python's spelling of `True` among an enum's values.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from baton.requests.replies.parameters import Schema

_INDENT = "  "
_ROOT_NAME = "parameters"  # of the interface that a schema's reference to itself names
_IN_A_UNION = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}
_OF_NUMBERS = ("maximum", "minimum")
# These keywords become a comment.
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _OF_NUMBERS,
    "integer": _OF_NUMBERS,
    "array": ("maxItems", "minItems"),
}


def as_typescript(functions: Sequence[dict[str, Any]]) -> str | None:
    """Return the declarations, or None if a schema has no form in them. The template then lists the tools as JSON."""
    try:
        declarations = [_Declaration().of(function) for function in functions]
    except (AttributeError, LookupError, TypeError, ValueError):  # a schema may be malformed in any way
        return None
    return "# Tools\n\n## functions\nnamespace functions {\n" + "\n".join(declarations) + "\n}\n"


class _Declaration:
    """Writes one function, and remembers the definitions that it meets on the way."""

    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._refers_to_root = False

    def of(self, function: dict[str, Any]) -> str:
        parameters = function.get("parameters") or {}
        argument = self._object(parameters, "")
        lines = []
        if self._refers_to_root:
            argument = _ROOT_NAME
            fields = [self._field(parameters, name, _INDENT) for name in parameters.get("properties", {})]
            lines.append(f"interface {_ROOT_NAME} {_in_braces(fields, '')}")
        for name, schema in list(self._definitions.items()):
            lines.append(f"{_comment(schema.get('description'), '')}interface {name} {self._type(schema, '')}")
        lines.append(f"{_comment(function.get('description'), '')}type {function['name']} = (_: {argument}) => any;")
        return "\n".join(lines)

    def _type(self, schema: Any, indent: str) -> str:
        if schema is True or schema == {}:
            return "any"
        if schema is False:
            return "null"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(each, indent) for each in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{each}"' if isinstance(each, str) else str(each) for each in schema["enum"])
        match schema["type"]:
            case list(names):
                return " | ".join(_IN_A_UNION[name] for name in names)
            case "object":
                return self._object(schema, indent)
            case "array":
                return self._array(schema.get("items") or {}, indent)
            case name:
                return "number" if name == "integer" else str(name)

    def _reference(self, reference: str) -> str:
        if reference == "#":
            self._refers_to_root = True
            return _ROOT_NAME
        name = reference.rpartition("/")[2]
        if not reference.startswith("#/$defs/") or name not in self._definitions:
            raise ValueError(f"{reference} names no definition")
        return name

    def _array(self, item: Any, indent: str) -> str:
        inner = indent + _INDENT
        if comments := _comments_on(item, inner):
            return f"Array<\n{comments}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"

    def _object(self, schema: Schema, indent: str) -> str:
        self._definitions |= schema.get("$defs") or {}
        inner = indent + _INDENT
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in schema.get("required", ()), name))
        fields = [self._field(schema, name, inner) for name in names]
        others = schema.get("additionalProperties")
        if others is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _in_braces(fields, indent)

    def _field(self, owner: Schema, name: str, indent: str) -> str:
        schema = owner["properties"][name]
        comments = _comments_on(schema, indent)
        default = schema.get("default") if isinstance(schema, dict) else None
        if default is not None:
            spelled = default if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            comments += f"{indent}// Default: {spelled}\n"
        mark = "" if name in owner.get("required", ()) else "?"
        return f"{comments}{indent}{name}{mark}: {self._type(schema, indent)}"


def _in_braces(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def _comment(text: str | None, indent: str) -> str:
    """Make a comment of each line. An empty line stays empty."""
    if not text:
        return ""
    return re.sub(r"(?m)^(?=.)", f"{indent}// ", text) + "\n"


def _comments_on(schema: Any, indent: str) -> str:
    """Return a schema's description and its limits. Only a schema of one plain type has its limits shown."""
    if not isinstance(schema, dict):
        return ""
    comments = _comment(schema.get("description"), indent)
    if schema.keys().isdisjoint({"$ref", "anyOf", "enum"}):
        limits = [f"{key}: {schema[key]}" for key in _LIMITS.get(str(schema.get("type")), ()) if key in schema]
        if limits:
            comments += f"{indent}// {', '.join(limits)}\n"
    return comments
