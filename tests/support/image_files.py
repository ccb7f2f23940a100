"""Image files that Pillow does not write: PNGs of every depth, and small files that claim many pixels."""

import struct
import zlib

import numpy as np
import PIL.Image

from tests.support.image_chats import file_of

GREY, COLOUR, GREY_WITH_ALPHA, COLOUR_WITH_ALPHA = 0, 2, 4, 6  # PNG's colour types


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(size, depth, colour_type, rows, before=b"", after=b""):
    """`rows` has each row's bytes. `before` and `after` are chunks around the pixels."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + before + pixels + after + png_chunk(b"IEND", b"")


def png_of(values, depth, colour_type, key=()):
    """`values` is [height, width] or [height, width, channels]. `key` is the colour that stands for transparency."""
    bits = (values.reshape(len(values), -1, 1) >> np.arange(depth)[::-1]) & 1
    rows = [row.tobytes() for row in np.packbits(bits.reshape(len(values), -1).astype(np.uint8), axis=1)]
    before = png_chunk(b"tRNS", struct.pack(f">{len(key)}H", *key)) if key else b""
    return png(values.shape[1::-1], depth, colour_type, rows, before)


def without_adobe_marker(jpeg):
    start = jpeg.index(b"\xff\xee")
    return jpeg[:start] + jpeg[start + 2 + int.from_bytes(jpeg[start + 2 : start + 4]) :]


def _overwritten(file, marker, offset, data):
    start = file.index(marker) + offset
    return file[:start] + data + file[start + len(data) :]


def bombs(side=32_768):
    """Return files of under a kilobyte that each claim a square of this side, by their kind."""
    small = PIL.Image.new("RGB", (8, 8), "red")
    gif = file_of(small, "GIF")
    frame = b",\0\0\0\0"  # a GIF's frame starts with this, and then has its size
    disposing = file_of(small, "GIF", disposal=2, duration=10)
    animation = png_chunk(b"acTL", struct.pack(">II", 2, 0))
    animation += png_chunk(b"fcTL", struct.pack(">5I2H2B", 0, side, side, 0, 0, 1, 1, 1, 0))
    webp = file_of(small, "WEBP", save_all=True, append_images=[PIL.Image.new("RGB", (8, 8), "blue")])
    sides = struct.pack(">HH", side, side)
    return {
        "jpeg": _overwritten(file_of(small, "JPEG"), b"\xff\xc0", 5, sides),
        "progressive jpeg": _overwritten(file_of(small, "JPEG", progressive=True), b"\xff\xc2", 5, sides),
        "png": png((side, side), 1, GREY, [bytes(side // 8)] * 8),
        "animated png": png((side, side), 8, GREY, [bytes(side)], before=animation),
        "webp": _overwritten(webp, b"VP8X", 12, (side - 1).to_bytes(3, "little") * 2),
        "gif": _overwritten(gif, b"GIF", 6, struct.pack("<HH", side, side)),
        "gif frame": _overwritten(gif, frame, 5, struct.pack("<HH", side, side)),
        "disposed gif frame": _overwritten(disposing, frame, 5, struct.pack("<HH", side, side)),
        "distant gif frame": _overwritten(gif, frame, 1, struct.pack("<HH", side, side)),
    }
