"""A YAML file as keys that know their lines.

A value is read as the type that its option has, not as YAML would guess it. So `"8000"` is a port, and a model may
be named `no` or `1.10`.
"""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from baton.config.objects import parse_object

_BOOLEANS = yaml.SafeLoader.bool_values
_NO_BREAK = "\N{NO-BREAK SPACE}"
_PLAIN_SPACES = "this has a no-break space: use plain spaces"
_CURLY_QUOTES = tuple("“”„‘’«")


class Mistake(Exception):
    """Its text never quotes a value that could be a secret."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line


@dataclass(frozen=True)
class Entry:
    keys: tuple[str, ...]  # as written, from the top of the file
    line: int
    node: yaml.Node

    @property
    def key(self) -> str:
        return ".".join(self.keys)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(_name, self.keys))

    @property
    def is_empty(self) -> bool:
        return self.node.tag.endswith(":null")

    def mistake(self, problem: str) -> Mistake:
        return Mistake(self.line, f"{self.key if self.key.isprintable() else ascii(self.key)} {problem}".strip())

    def children(self) -> list["Entry"]:
        if self.is_empty:
            return []
        if not isinstance(self.node, yaml.MappingNode):
            raise self.mistake("must hold `key: value` lines, with a space after each colon")
        pairs = {
            _name(key.value): (key, value) for key, value in self.node.value
        }  # a merged key comes first, and loses
        return [Entry((*self.keys, key.value), key.start_mark.line + 1, value) for key, value in pairs.values()]

    def as_written(self) -> Any:
        try:
            return yaml.SafeLoader("").construct_document(self.node)
        except (yaml.YAMLError, ValueError) as error:
            raise self.mistake(f"cannot be read: {getattr(error, 'problem', error)}") from None

    def as_flag_value(self) -> Any:
        """Return the value as a command line would give it: a boolean, an object or a list, and otherwise text."""
        if not isinstance(self.node, yaml.ScalarNode):
            return self.as_written()
        text = self._text()
        return _BOOLEANS.get(text.lower(), text)

    def with_text(self, text: str | None) -> "Entry":
        """Return the same key on the same line with another value. None stands for `null`."""
        tag = "null" if text is None else "str"
        node = yaml.ScalarNode(f"tag:yaml.org,2002:{tag}", "null" if text is None else text, self.node.start_mark)
        return replace(self, node=node)

    def read(self, kind: Any, folder: Path) -> Any:
        """The value as `kind`. A path is relative to `folder`."""
        origin = get_origin(kind)
        parts = get_args(kind)
        if origin in (Union, UnionType):
            if self.is_empty and self.node.value and NoneType in parts:  # `null`; a blank key must not turn access off
                return None
            value = self.read(parts[0], folder)
            if value == ():
                raise self.mistake("has no value")
            return value
        if origin is tuple:
            nodes = self.node.value if isinstance(self.node, yaml.SequenceNode) else [self.node] * (not self.is_empty)
            return tuple(Entry(self.keys, node.start_mark.line + 1, node).read(parts[0], folder) for node in nodes)
        if origin is dict and isinstance(self.node, yaml.ScalarNode) and self.node.value.lstrip().startswith("{"):
            if (quoted := parse_object(self.node.value)) is None:
                raise self.mistake("is not JSON")
            return quoted  # vLLM's files quote an object, as its command lines do
        if origin is dict:
            return self.as_written() if self.children() else {}
        text = self._text()
        if origin is Literal:  # the option itself refuses any other value
            return {_name(part): part for part in parts}.get(_name(text), text)
        if kind is Path:
            return (folder / os.path.expanduser(text)).absolute()
        return text if kind is str else self._convert(text, kind)

    def _text(self) -> str:
        if not isinstance(self.node, yaml.ScalarNode):
            raise self.mistake("takes one value, not a list or more keys")
        if not self.node.tag.startswith("tag:yaml.org"):
            raise self.mistake("starts with `!`: put the value in quotes")
        text: str = self.node.value.strip()
        if self.is_empty or not text:
            raise self.mistake("has no value")
        if self.node.style is None and text.startswith(_CURLY_QUOTES):
            raise self.mistake("has curly quotes: use straight ones")
        return text

    def _convert(self, text: str, kind: type) -> Any:
        try:
            if kind is bool:
                return _BOOLEANS[text.lower()]
            return kind(re.sub(r"\.0$", "", text))  # not 8.000, which may mean 8000
        except (KeyError, ValueError):
            wanted = {bool: "true or false", int: "a whole number, in digits alone", float: "a number such as 0.5"}
            raise self.mistake(f"must be {wanted[kind]}, not {text!r:.40}") from None


def _name(text: str) -> str:
    return text.lower().replace("-", "_")


def read_document(content: bytes) -> list[Entry]:
    try:
        root = yaml.compose(content, yaml.SafeLoader)
        _settle_keys(root, set())
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            raise Mistake(1, f"the file has the control character {error.character:#04x}: save it as UTF-8") from None
        raise Mistake(
            content.count(b"\n", 0, error.position) + 1, "this is not UTF-8: save the file as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _explain(error) from None
    if root is None:
        raise Mistake(1, "the file is empty")
    return Entry((), root.start_mark.line + 1, root).children()


def _explain(error: yaml.MarkedYAMLError) -> Mistake:
    context = error.context or ""
    problem = error.problem or ""
    # An open quote or a missing colon is noticed lines later.
    mark = (error.context_mark if context.startswith("while scanning") else None) or error.problem_mark
    line = mark.line + 1 if mark else 1
    if mark and mark.buffer and (found := re.search(f"(^ *|:){_NO_BREAK}", mark.buffer, re.MULTILINE)):
        return Mistake(mark.buffer.count("\n", 0, found.end()) + 1, _PLAIN_SPACES)
    if r"'\t'" in problem:
        return Mistake(line, "this has a tab: use spaces")
    if "alias" in problem:
        return Mistake(line, "a value that starts with * needs quotes")
    if "escape" in problem:
        return Mistake(line, "a backslash in double quotes is an escape: use single quotes")
    if "mapping values" in problem or "block" in context or "simple key" in context:
        return Mistake(line, "this is not YAML: check the indentation up to here, and that a space follows each colon")
    return Mistake(line, f"this is not YAML: {context} {problem}".replace(":  ", ": "))


def _settle_keys(node: yaml.Node | None, visited: set[yaml.Node | None]) -> None:
    """Refuse a repeated key, of which YAML would keep the last, and then apply `<<` merges."""
    if node in visited or not isinstance(node, yaml.CollectionNode):
        return
    visited.add(node)
    lines: dict[str, int] = {}
    for item in node.value:
        key, value = item if isinstance(node, yaml.MappingNode) else (None, item)
        if key is not None:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise Mistake(line, "a key must be a word; a value that starts with { or [ needs quotes")
            if _NO_BREAK in key.value:
                raise Mistake(line, _PLAIN_SPACES)
            if _name(key.value) in lines:
                raise Mistake(line, f"{key.value} is already set on line {lines[_name(key.value)]}")
            lines[_name(key.value)] = line
        _settle_keys(value, visited)
    if isinstance(node, yaml.MappingNode):
        yaml.SafeLoader("").flatten_mapping(node)
