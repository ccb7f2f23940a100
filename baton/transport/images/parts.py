"""Converts the content of a message with images to the parts of a `ChatMessage`, and back."""

from typing import Any

from baton.chat import AnyMessage, Image
from baton.checks import FieldError, text

_image_name = text(1024)


def message_to_wire(message: AnyMessage) -> dict[str, Any]:
    """Return the fields of a `ChatMessage`."""
    content = message.get("content")
    if not isinstance(content, list):
        return dict(message)
    return {**message, "content": None, "parts": [_part_to_wire(part) for part in content]}


def _part_to_wire(part: str | Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    return {"image" if isinstance(part.source, bytes) else "image_url": part.source, "name": part.name}


def with_parts_as_content(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the set fields of a `ChatMessage` as `Chat.parse` takes them."""
    if "parts" not in fields:
        return fields
    if fields.get("content"):
        raise FieldError(f"{name} has both content and parts", name)
    content = [_part_from_wire(f"{name}.parts[{index}]", part) for index, part in enumerate(fields["parts"])]
    return fields | {"content": content, "parts": None}


def _part_from_wire(name: str, part: dict[str, Any]) -> dict[str, Any] | Image:
    if "text" in part:
        return {"type": "text", "text": part["text"]}
    if source := part.get("image") or part.get("image_url"):
        return Image(source, _image_name(f"{name}.name", part.get("name", name)))
    raise FieldError(f"{name} needs a text, an image or an image_url", name)
