"""Flags whose value is an object, written as JSON or as `--flag.key value`."""

import json
from typing import Any

from baton.config.options import OptionError


def nest(path: str, text: str) -> dict[str, Any]:
    """Turn the path `a.b` and the text `1` into `{"a": {"b": 1}}`.

    As in vLLM, a text that is not JSON is a string, and a path that ends in `+` takes a list with commas.
    """
    value: Any
    if path.endswith("+"):
        value = text.split(",")
    else:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = text
    outermost, *inner = path.removesuffix("+").split(".")
    for key in reversed(inner):
        value = {key: value}
    return {outermost: value}


def merge_objects(name: str, texts: list[str]) -> dict[str, Any]:
    """Merge the JSON objects that the flag `name` was given. Of two values for one key, the later one wins."""
    merged: dict[str, Any] = {}
    for text in texts:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise OptionError(name, f"""must be a JSON object such as '{{"key": true}}', not {text!r:.60}""")
        _merge(merged, value)
    return merged


def _merge(merged: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(merged.get(key), dict) and isinstance(value, dict):
            _merge(merged[key], value)
        else:
            merged[key] = value
