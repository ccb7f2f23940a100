"""Turns the content of a history into the texts and images that the model reads.

An agent sends its whole history with every turn, so one refused part would end its conversation for good. Therefore a
part that has text gives that text, and a line of text stands in for any other part but an image. No image is refused
here either, because the router's `Intake` decides which images the model sees.
"""

import base64
import binascii
import re
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, TypeVar

from baton import checks
from baton.chat import MAX_PARTS, Content, Image, join_parts, stand_in_line, with_stand_ins
from baton.checks import Check, allowing, many, string_or
from baton.requests.replies.forms import as_json
from baton.router.http.dialects.requests import any_text, label, open_record
from baton.router.http.replies import Json

T = TypeVar("T")

IMAGE_TYPES = ("image", "input_image", "image_url", "computer_screenshot")
_MEDIA = {
    **dict.fromkeys(IMAGE_TYPES, "An image"),
    **dict.fromkeys(["audio", "input_audio"], "Audio"),
    "input_video_reference": "A video",
    "container_upload": "A file",
    "encrypted_content": "Encrypted content",
}
_TEXT_FILE = re.compile(r"data:(?:text/[\w.+-]+|application/(?:json|xml|yaml))(?:;charset=[\w-]+)?;base64,")
_DATA_URL = re.compile(r"data:[\w.+/;=-]{0,200};base64,")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_OPAQUE_KEYS = ("encrypted_", "signature", "fingerprint", "cache_control", "prompt_cache_", "internal_")
_MAX_DEPTH = 16  # `spell` shows so many levels; the hosted tools' deepest result has 6

# All requests share the checks below, and a check gets only a name and a value. So this reaches them by the context.
_takes_images = ContextVar("takes_images", default=False)


def parse_for_model(parse: Callable[[Any], T], takes_images: bool, content: Any) -> T:
    """Parse a request so that its stand-in lines give a reason that is true of the model."""
    token = _takes_images.set(takes_images)
    try:
        return parse(content)
    finally:
        _takes_images.reset(token)


def stand_in(what: str) -> str:
    return stand_in_line(what, _takes_images.get())


def read_image(name: str, part: Json) -> Image:
    """Read a part with one of `IMAGE_TYPES`. Clients mix the forms of the three APIs, so any type may have any form."""
    match part:
        case {"image_url": str(url) | {"url": str(url)}} | {"source": {"type": "url", "url": str(url)}} if url:
            return Image(url, name)
        case {"source": {"type": "base64", "data": str(data)}}:
            return Image(f"data:image/*;base64,{data}", name)  # the data tell their format, whatever media_type says
        case {"file_id": str()} | {"source": {"file_id": str()}}:
            return Image("", name, defect="has a file_id, but Baton stores no files: send the image itself")
    return Image("", name, defect="has neither a URL nor base64 data")


def lines(contents: Iterable[Content]) -> Content:
    """Join contents, with a newline between two texts."""
    return join_parts(part for each in contents for part in ([each] if isinstance(each, str) else each))


def only_text(content: Content) -> str:
    """Give the text of content in a place where no API has images, such as the assistant's turn."""
    return str(with_stand_ins(content, lambda image: stand_in("An image")))


@allowing(**any_text.schema)
def history_text(name: str, value: Any) -> str:
    """Check a text, and replace half an emoji with U+FFFD. A client in JavaScript leaves one when it cuts a text."""
    if isinstance(value, str) and not value.isascii():
        value = _LONE_SURROGATE.sub("\ufffd", value)
    return any_text(name, value)


def spell(value: Any) -> str:
    """Write the fields of a hosted tool's call or result as JSON, without what the model could not read."""
    readable = _readable(value, _MAX_DEPTH)
    return _LONE_SURROGATE.sub("\ufffd", readable if isinstance(readable, str) else as_json(readable))


def _readable(value: Any, depth: int) -> Any:
    if isinstance(value, str):
        return stand_in("A file") if _DATA_URL.match(value) else value
    if not isinstance(value, dict | list):
        return value
    if depth == 0:
        return "..."
    if isinstance(value, list):
        return [_readable(each, depth - 1) for each in value]
    kind = value.get("type")
    if kind == "base64":
        return stand_in("A file")
    if isinstance(kind, str) and kind in _MEDIA:
        return stand_in(_MEDIA[kind])
    kept = (key for key, item in value.items() if item is not None and not key.startswith(_OPAQUE_KEYS))
    return {key: _readable(value[key], depth - 1) for key in kept}


Reader = Callable[[str, Json], Content]  # from a part's name in the request, and the part, to its content


def _part(readers: Mapping[str, Reader]) -> Check[Content]:
    typed = open_record({"type": label}, "type")

    @allowing(**typed.schema)
    def check(name: str, value: Any) -> Content:
        kind = typed(name, value)["type"]
        if kind in readers:
            return readers[kind](name, checks.mapping(name, value))
        if kind in IMAGE_TYPES:
            return [read_image(name, value)]
        if kind in _MEDIA:
            return stand_in(_MEDIA[kind])
        if isinstance(value.get("text"), str):
            return history_text(f"{name}.text", value["text"])
        return stand_in(f"Content of the type {kind}")

    return check


def _joined(part: Check[Content]) -> Check[Content]:
    """Check a text, or a list of parts that make one content."""
    parts = many(part, MAX_PARTS)
    return string_or(history_text, Check(lambda name, value: lines(parts(name, value)), parts.schema))


def _field(key: str) -> Reader:
    check = open_record({key: history_text}, key)
    return lambda name, part: str(check(name, part)[key])


_TEXTS = {
    **dict.fromkeys(["text", "input_text", "output_text", "reasoning_text", "summary_text"], _field("text")),
    "refusal": _field("refusal"),
}
_inner_content = _joined(_part(_TEXTS))
_file = open_record({"filename": history_text})
_document = open_record({"title": history_text, "context": history_text, "source": open_record({"type": label})})
_search_result = open_record({"title": history_text, "source": history_text, "content": _inner_content})
_tool_name = _field("tool_name")


def _given_lines(*contents: Content | None) -> Content:
    return lines(filter(None, contents))


def _read_file(name: str, part: Json) -> Content:
    filename = _file(name, part).get("filename")
    data = part.get("file_data")
    if isinstance(data, str) and (head := _TEXT_FILE.match(data)):
        try:
            return _given_lines(filename, base64.b64decode(data[head.end() :].encode(errors="replace")).decode())
        except (binascii.Error, UnicodeDecodeError):
            pass  # the client took another kind of file for text
    return stand_in(f"The file {filename}" if filename else "A file")


def _read_document(name: str, part: Json) -> Content:
    document = _document(name, part)
    body: Content
    match document.get("source", {}).get("type"):
        case "text":
            body = history_text(f"{name}.source.data", part["source"].get("data"))
        case "content":
            body = _inner_content(f"{name}.source.content", part["source"].get("content"))
        case _:
            body = stand_in("A document")
    return _given_lines(document.get("title"), document.get("context"), body)


def _read_search_result(name: str, part: Json) -> Content:
    result = _search_result(name, part)
    return _given_lines(result.get("title"), result.get("source"), result.get("content"))


part_content = _part(
    {
        **_TEXTS,
        "input_file": _read_file,
        "document": _read_document,
        "search_result": _read_search_result,
        "tool_reference": lambda name, part: f"[The tool {_tool_name(name, part)} is available.]",
        "browser_state": lambda name, part: spell(part),
    }
)
history_content = _joined(part_content)
