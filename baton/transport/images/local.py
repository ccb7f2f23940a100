"""Reads the images that a program hands to a client: a file's bytes, a path or a Pillow image.

Only clients use this module. A router never reads a file that a request names.
"""

import io
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baton.chat import Image
from baton.errors import InvalidRequestError

_PNG_MODES = ("1", "L", "LA", "I;16", "I;16B", "P", "RGB", "RGBA")
_WRAPPERS = ("image", "image_pil")  # transformers' and vLLM's parts, each with the image under the name of its type


def read_local_images(messages: Any) -> Any:
    """Return messages as `Chat.parse` takes them. Whatever is wrong with them is left for that to refuse."""
    if not isinstance(messages, list | tuple):
        return messages
    return [_read_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def has_local_images(messages: Any) -> bool:
    if not isinstance(messages, list | tuple):
        return False
    return any(_local_image_in(part) is not None for message in messages for part in _parts_of(message))


def _parts_of(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _read_message(name: str, message: Any) -> Any:
    content = [_read_part(f"{name}.content[{index}]", part) for index, part in enumerate(_parts_of(message))]
    return {**message, "content": content} if content else message


def _read_part(name: str, part: Any) -> Any:
    if isinstance(part, str):  # a string is always a text, and never a file's name
        return {"type": "text", "text": part}
    given = _local_image_in(part)
    return part if given is None else read_image(name, given)


def _local_image_in(part: Any) -> Any:
    """Return the bytes, the path or the Pillow image that a part is or wraps, or None."""
    is_wrapped = isinstance(part, Mapping) and part.get("type") in _WRAPPERS
    given = part.get(part["type"]) if is_wrapped else part
    is_image = isinstance(given, bytes | bytearray | memoryview | os.PathLike) or _is_from_pillow(given)
    return given if is_image else None


def _is_from_pillow(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # a program that has such an image has imported Pillow itself
    return pillow is not None and isinstance(value, pillow.Image)


def read_image(name: str, given: Any) -> Image:
    """Read a file's bytes, a path or a Pillow image. Errors call it `name`, here and at the router."""
    try:
        if isinstance(given, os.PathLike):
            data = Path(given).read_bytes()
        else:
            data = _as_png(given) if _is_from_pillow(given) else bytes(given)
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"{name} cannot be read: {error}") from None
    if not data:
        raise InvalidRequestError(f"{name} is empty")
    return Image(data, name)


def _as_png(picture: Any) -> bytes:
    """PNG loses nothing, and it keeps the EXIF by which the router turns the picture, as it would turn its file."""
    exif = picture.getexif()
    if picture.mode == "I":
        picture = picture.convert("I;16")
    elif picture.mode not in _PNG_MODES:
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    file = io.BytesIO()
    picture.save(file, "PNG", exif=exif, icc_profile=None, compress_level=1)
    return file.getvalue()
