"""Reads an image file as people send it, and returns the upright RGB image that a viewer would show.

Colour profiles are ignored, as transformers ignores them. So a model sees the values that it sees there, no library
parses a stranger's profile, and the tiles do not depend on that library's version.
"""

import binascii
import io
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote_to_bytes

import numpy as np
from PIL import (
    ExifTags,
    GifImagePlugin,
    Image,
    ImageChops,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    UnidentifiedImageError,
    WebPImagePlugin,
)

from baton.images.messages import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE, MAX_PROCESS_BYTES, ImageError

# No other decoder ever sees a client's bytes. The one for JPEG also opens MPO.
_FORMATS = (
    JpegImagePlugin.JpegImageFile.format,
    PngImagePlugin.PngImageFile.format,
    WebPImagePlugin.WebPImageFile.format,
    GifImagePlugin.GifImageFile.format,
)
# A client that adds the head to a URL which already has one sends it twice.
_DATA_URL_HEAD = re.compile(rb"\s*(?:data:[^,]{0,1024},){1,2}", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_TO_UPRIGHT = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BRIGHTEST_GREY = {"L;2": 3, "L;4": 15}  # by Pillow's name for how a PNG stores its pixels
_TOO_MANY_PIXELS = f"has more than {MAX_IMAGE_PIXELS:,} pixels: scale it down"


def configure_pillow() -> None:
    """Set Pillow's limits, which hold for the whole process."""
    # Pillow checks this one wherever a size can grow, as at a GIF's frame that is larger than its canvas.
    Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS
    PngImagePlugin.MAX_TEXT_CHUNK = 32 * 2**20  # editors leave more than the default of 1 MiB of their history there
    warnings.simplefilter("ignore")  # a client's odd metadata does not belong in the operator's log
    warnings.simplefilter("error", Image.DecompressionBombWarning)


def file_in(data_url: bytes) -> bytes:
    """Return the file in a data URL. Its media type is often wrong, so only the file's own first bytes count."""
    head = _DATA_URL_HEAD.match(data_url)
    if not head:
        raise ImageError("is a data URL without a comma before its data")
    data = unquote_to_bytes(data_url[head.end() :])
    digits = data.translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        if b"base64" in head[0].lower():
            raise ImageError("is a data URL whose base64 is broken") from None
        return data


def size_of(file: bytes) -> tuple[int, int]:
    """Return an image's width and height as they are stored. No pixel is decoded."""
    with _refusing_broken_files():
        return _open(file).size


def decode(file: bytes) -> Image.Image:
    """Return the first frame in RGB, turned as its EXIF says, and with white behind whatever is transparent."""
    with _refusing_broken_files():
        image: Image.Image = _open(file)
        stored_mode = _stored_mode(image)
        image.load()
        turn = _turn_of(image)
        image = _in_eight_bits(image, stored_mode, file)
        image = _over_white(image)
        return image if turn is None else image.transpose(turn)


@contextmanager
def _refusing_broken_files() -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise ImageError(_TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise ImageError("is not a JPEG, PNG, WebP or GIF image, or its header is broken") from None
    except MemoryError:
        raise ImageError(f"needs more than {MAX_PROCESS_BYTES >> 30} GiB to be decoded: scale it down") from None
    except Exception as error:  # Pillow's parsers raise errors of many types
        raise ImageError(f"is a broken or truncated image: {str(error)!a:.200}") from None


def _open(file: bytes) -> ImageFile.ImageFile:
    """Read a file's header, and check it against the limits."""
    if len(file) > MAX_IMAGE_BYTES:
        raise ImageError(f"is larger than {MAX_IMAGE_BYTES >> 20} MiB")
    if file[12:16] == b"CgBI":  # Pillow would take its header, and then call its pixels broken
        raise ImageError("is in Apple's CgBI format, which is not a standard PNG: export it again")
    if math.prod(_canvas_size(file)) > MAX_IMAGE_PIXELS:
        raise ImageError(_TOO_MANY_PIXELS)
    image = Image.open(io.BytesIO(file), formats=_FORMATS)
    if max(image.size) > MAX_IMAGE_SIDE:
        raise ImageError(f"has a side of more than {MAX_IMAGE_SIDE:,} pixels: scale it down")
    return image


def _canvas_size(file: bytes) -> tuple[int, int]:
    """Return the size that a PNG or an extended WebP claims. Pillow 11 makes an animation's canvas before it checks."""
    match file[12:16]:  # both formats name their first chunk here
        case b"IHDR":
            return int.from_bytes(file[16:20]), int.from_bytes(file[20:24])
        case b"VP8X":
            return 1 + int.from_bytes(file[24:27], "little"), 1 + int.from_bytes(file[27:30], "little")
        case _:
            return 0, 0


def _stored_mode(image: Image.Image) -> str:
    """Return how a PNG stores its pixels, such as RGB;16B. Pillow forgets that once it has decoded them."""
    return str(image.tile[0].args) if isinstance(image, PngImagePlugin.PngImageFile) and image.tile else ""


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a photo whose EXIF is broken
        return None


def _in_eight_bits(image: Image.Image, stored_mode: str, file: bytes) -> Image.Image:
    """Mend the cases that Pillow's `convert` gets wrong. Of 16 bits the high byte counts, as Pillow has it for colour.

    A PNG's *key* is the one colour that stands for transparency, and has as many bits as the stored pixels.
    """
    key = image.info.get("transparency")
    if image.mode == "I;16":  # `convert` would make white of every value past 255
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        if key is not None:
            grey[values == key] = 255
        return Image.fromarray(grey)
    if stored_mode == "RGB;16B" and key is not None:
        return _with_wide_key_as_white(image, key, file)
    if stored_mode in _BRIGHTEST_GREY and key is not None:
        brightest = _BRIGHTEST_GREY[stored_mode]
        image.info["transparency"] = (key & brightest) * (255 // brightest)
    # Pillow takes every JPEG's inks for inverted, but only those with Adobe's marker are.
    if image.mode == "CMYK" and "adobe" not in image.info:
        return ImageChops.invert(image)
    return image


def _with_wide_key_as_white(high_bytes: Image.Image, key: tuple[int, ...], file: bytes) -> Image.Image:
    """Whiten the pixels that equal a key of 16 bits. Decoding with the other byte order gives their low bytes."""
    low_bytes = _open(file)
    low_bytes.tile = [tile._replace(args="RGB;16L") for tile in low_bytes.tile]
    high_key, low_key = np.divmod(key, 256)
    values = np.array(high_bytes)
    values[((values == high_key) & (np.asarray(low_bytes) == low_key)).all(axis=-1)] = 255
    return Image.fromarray(values)


def _over_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(layer, mask=layer)
    return canvas
