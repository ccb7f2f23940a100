"""Each kind of file gives what its clean RGB version gives."""

import base64
import io
import zlib
from urllib.parse import quote

import numpy as np
import PIL.Image
import PIL.ImageChops
import PIL.ImageCms
import pytest

from baton.images import decoding
from baton.images.messages import ImageError
from tests.support.image_chats import file_of
from tests.support.image_files import (
    COLOUR,
    COLOUR_WITH_ALPHA,
    GREY,
    GREY_WITH_ALPHA,
    png,
    png_chunk,
    png_of,
    without_adobe_marker,
)

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.integers(256, size=(24, 40, 3), dtype=np.uint8)
SMOOTH = PIL.Image.fromarray(NOISE[:2, :3]).resize((96, 64))
ORIENTATION = 0x0112


def decoded(file):
    image = decoding.decode(file)
    assert image.mode == "RGB"
    return np.asarray(image)


def in_colour(grey):
    return np.stack([grey] * 3, axis=-1)


def over_white(colours, alpha):
    return np.rint(colours * (alpha[..., None] / 255) + (255.0 - alpha[..., None]))


def is_near(values, picture):
    """JPEG loses a little."""
    return np.abs(values - np.asarray(picture, float)).mean() < 3


def exif_with(orientation):
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = orientation
    return exif


def test_each_format_gives_its_first_frame():
    other = PIL.ImageChops.invert(SMOOTH)
    frames = {"save_all": True, "append_images": [other]}
    for form, options in ("PNG", {}), ("PNG", frames), ("WEBP", {}), ("WEBP", frames):
        assert np.array_equal(decoded(file_of(SMOOTH, form, lossless=True, **options)), SMOOTH), form
    for form, options in ("JPEG", {}), ("JPEG", {"progressive": True}), ("MPO", frames), ("WEBP", {}):
        assert is_near(decoded(file_of(SMOOTH, form, quality=95, **options)), SMOOTH), form
    few_colours = SMOOTH.quantize(64)
    assert np.array_equal(decoded(file_of(few_colours, "GIF", **frames)), few_colours.convert("RGB"))


@pytest.mark.parametrize("form", ["BMP", "TIFF", "ICO", "PPM", "EPS", "TGA"])
def test_no_other_decoder_is_used(form):
    with pytest.raises(ImageError, match="is not a JPEG, PNG, WebP or GIF"):
        decoding.decode(file_of(SMOOTH, form))


# How a camera stores an upright picture under each orientation, from EXIF's table of the first row and column.
STORED = {
    1: lambda upright: upright,
    2: lambda upright: upright[:, ::-1],
    3: lambda upright: upright[::-1, ::-1],
    4: lambda upright: upright[::-1],
    5: lambda upright: upright.swapaxes(0, 1),
    6: lambda upright: upright[:, ::-1].swapaxes(0, 1),
    7: lambda upright: upright[::-1, ::-1].swapaxes(0, 1),
    8: lambda upright: upright[::-1].swapaxes(0, 1),
}


@pytest.mark.parametrize("orientation", STORED)
def test_exif_turns_a_photo_upright(orientation):
    stored = PIL.Image.fromarray(STORED[orientation](np.asarray(SMOOTH)))
    exif = exif_with(orientation)
    for form in "PNG", "WEBP":
        assert np.array_equal(decoded(file_of(stored, form, exif=exif, lossless=True)), SMOOTH), form
    assert is_near(decoded(file_of(stored, "JPEG", exif=exif, quality=95)), SMOOTH)
    rows = [row.tobytes() for row in np.asarray(stored)]
    late_exif = png_chunk(b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0"))
    assert np.array_equal(decoded(png(stored.size, 8, COLOUR, rows, after=late_exif)), SMOOTH)


def test_broken_exif_and_colour_profiles_change_nothing():
    profile = PIL.ImageCms.ImageCmsProfile(PIL.ImageCms.createProfile("LAB")).tobytes()
    plain = decoded(file_of(SMOOTH, "JPEG"))
    for options in {"exif": b"Exif\0\0nonsense"}, {"exif": exif_with(9)}, {"icc_profile": profile}:
        assert np.array_equal(decoded(file_of(SMOOTH, "JPEG", **options)), plain)
    for picture, form in (SMOOTH, "PNG"), (SMOOTH, "WEBP"), (SMOOTH.convert("CMYK"), "JPEG"):
        plain = decoded(file_of(picture, form))
        for each in profile, bytes(600_000):  # a printer's profile is that large, and takes many of a JPEG's segments
            assert np.array_equal(decoded(file_of(picture, form, icc_profile=each)), plain), form


def test_apples_variant_of_png_is_refused_by_name():
    """It starts with a chunk of its own, and has BGRA pixels that are compressed without zlib's header."""
    standard = png((1, 1), 8, COLOUR_WITH_ALPHA, [b"abcd"])
    signature, header = standard[:8], standard[8:33]
    pixels = png_chunk(b"IDAT", zlib.compress(b"\0cbad", wbits=-15))
    apples = signature + png_chunk(b"CgBI", b"\x50\0\x20\x06") + header + pixels + png_chunk(b"IEND", b"")
    with pytest.raises(ImageError, match="Apple's CgBI format"):
        decoding.size_of(apples)


def test_every_value_under_every_alpha_lies_over_white():
    values, alpha = np.indices((256, 256))
    colours = np.stack([values, 255 - values, values // 2], axis=-1)
    picture = PIL.Image.fromarray(np.dstack([colours, alpha]).astype(np.uint8))
    for form in "PNG", "WEBP":
        assert np.array_equal(decoded(file_of(picture, form, lossless=True)), over_white(colours, alpha))
    as_transformers = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    assert np.array_equal(decoded(file_of(picture)), as_transformers)
    grey = png_of(np.dstack([values, alpha]), 8, GREY_WITH_ALPHA)
    assert np.array_equal(decoded(grey), over_white(in_colour(values), alpha))


def test_a_palettes_transparent_entries_lie_over_white():
    indices = RANDOM.integers(4, size=(9, 7), dtype=np.uint8)
    palette = NOISE[0, :4]
    picture = PIL.Image.fromarray(indices)
    picture.putpalette(palette.tobytes())
    assert np.array_equal(decoded(file_of(picture)), palette[indices])
    alphas = np.array([255, 0, 90, 200], np.uint8)
    graded = file_of(picture, transparency=alphas.tobytes())
    assert np.array_equal(decoded(graded), over_white(palette[indices], alphas[indices]))
    for form in "PNG", "GIF":
        expected = over_white(palette[indices], 255 * (indices != 2))
        assert np.array_equal(decoded(file_of(picture, form, transparency=2)), expected), form


@pytest.mark.parametrize("depth", [1, 2, 4, 8, 16])
def test_grey_of_every_depth_is_spread_over_a_byte_and_its_key_is_white(depth):
    values = RANDOM.integers(2**depth, size=(9, 7))
    key = values[0, 0] = 2**depth // 3
    values[0, 1] = key ^ 1
    expected = values >> 8 if depth == 16 else values * 255 // (2**depth - 1)
    assert np.array_equal(decoded(png_of(values, depth, GREY)), in_colour(expected))
    keyed = png_of(values, depth, GREY, [key])
    assert np.array_equal(decoded(keyed), in_colour(np.where(values == key, 255, expected)))


@pytest.mark.parametrize("depth", [8, 16])
def test_only_the_very_colour_of_a_key_is_white(depth):
    values = RANDOM.integers(2**depth, size=(9, 7, 3))
    values[0, 1] = values[0, 0] ^ 1
    values[5, 5] = values[0, 0]
    expected = values >> (depth - 8)
    assert np.array_equal(decoded(png_of(values, depth, COLOUR)), expected)
    expected[0, 0] = expected[5, 5] = 255
    assert np.array_equal(decoded(png_of(values, depth, COLOUR, values[0, 0].tolist())), expected)


def test_alpha_of_sixteen_bits_lies_over_white():
    values = RANDOM.integers(2**16, size=(9, 7, 4))
    high = values >> 8
    assert np.array_equal(decoded(png_of(values, 16, COLOUR_WITH_ALPHA)), over_white(high[..., :3], high[..., 3]))
    grey = png_of(values[..., 2:], 16, GREY_WITH_ALPHA)
    assert np.array_equal(decoded(grey), over_white(in_colour(high[..., 2]), high[..., 3]))


def test_cmyk_is_inverted_only_where_adobes_marker_says_so():
    inks = SMOOTH.convert("CMYK")
    adobes = file_of(inks, "JPEG", quality=95)  # Pillow stores the inks inverted, and adds the marker
    plain = without_adobe_marker(file_of(PIL.ImageChops.invert(inks), "JPEG", quality=95))
    assert "adobe" not in PIL.Image.open(io.BytesIO(plain)).info
    assert is_near(decoded(adobes), SMOOTH)
    assert is_near(decoded(plain), SMOOTH)
    assert is_near(decoded(file_of(SMOOTH.convert("L"), "JPEG", quality=95)), SMOOTH.convert("L").convert("RGB"))


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_truncated_file_is_refused(form):
    file = file_of(PIL.Image.fromarray(NOISE), form)
    for length in 0, 3, 20, len(file) // 2, len(file) - 40:
        with pytest.raises(ImageError, match="broken"):
            decoding.decode(file[:length])


def test_data_urls_are_read_as_they_are_really_sent():
    file = file_of(PIL.Image.fromarray(NOISE))
    file += b"\0" * ((1 - len(file)) % 3)
    digits = base64.b64encode(file).decode()
    assert digits.endswith("==") and "+" in digits and "/" in digits
    for url in (
        f"data:image/png;base64,{digits}",
        f"data:image/jpeg;base64,{digits}",
        f"data:;base64,{digits}",
        f" DATA:Image/PNG;charset=utf-8;BASE64, {digits}\n",
        f"data:image/png,{digits}",
        f"data:image/png;base64,data:image/png;base64,{digits}",
        f"data:image/png;base64,{digits.rstrip('=')}",
        f"data:image/png;base64,{quote(digits, safe='')}",
        "data:image/png;base64," + base64.encodebytes(file).decode().replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(file).decode()}",
        f"data:image/png,{quote(file)}",
    ):
        assert decoding.file_in(url.encode()) == file, url[:50]
    for url in "data:image/png;base64", f"data:image/png;base64,b'{digits}'", "data:;base64,AAAAA":
        with pytest.raises(ImageError, match="is a data URL"):
            decoding.file_in(url.encode())
