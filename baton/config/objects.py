"""Flags whose value is an object, written as JSON or as `--flag.key value`."""

import json
from typing import Any


def nest(path: str, text: str) -> dict[str, Any]:
    """Turn the path `a.b` and the text `1` into `{"a": {"b": 1}}`.

    As in vLLM, a text that is not JSON is a string, and a path that ends in `+` takes a list with commas.
    `False` is a boolean too: as a string, a template would take it for true.
    """
    value: Any
    if path.endswith("+"):
        value = text.split(",")
    else:
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except (ValueError, RecursionError):
            value = text
    outermost, *inner = path.removesuffix("+").split(".")
    for key in reversed(inner):
        value = {key: value}
    return {outermost: value}


def parse_object(text: str) -> dict[str, Any] | None:
    """Return None if the text is not a JSON object."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def merge(merged: dict[str, Any], more: dict[str, Any]) -> None:
    """Add `more` at every depth. Of two values for one key, the later one wins."""
    for key, value in more.items():
        if isinstance(merged.get(key), dict) and isinstance(value, dict):
            merge(merged[key], value)
        else:
            merged[key] = value
