"""Cuts an image into the tiles that transformers' processor makes of it, byte for byte.

Transformers' own functions decide every size, and Pillow resizes with the processor's filter, as it does there. But the
pixels stay in one Pillow image. A processor would copy them to NumPy and back for each step, which takes gigabytes for
a large photo. A `Plan` needs only an image's size, so an image's tokens can be counted before it is decoded.
"""

import copy
import hashlib
import struct
import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from baton.errors import StartupError
from baton.images.messages import ImageError, Layout, Measure, Setup, Tile
from baton.models.images.processing import ImageProcessing

Size = tuple[int, int]  # width and height
Box = tuple[int, int, int, int]  # left, top, right and bottom


class Cut(NamedTuple):
    """One tile: a part of the image, resized."""

    size: Size
    box: Box | None = None  # None stands for the whole image


class Plan(NamedTuple):
    cuts: list[Cut]
    steps: tuple[Size, ...] = ()  # the image is first resized to each of these in turn
    crops_in_a_row: int = 0


class Cutter(ABC):
    """Holds one model's image processor. The constructor refuses settings whose tiles the tower cannot read."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._processor = ImageProcessing(setup.module, setup.name, setup.settings_json).build()
        self._functions = sys.modules[type(self._processor).__module__]
        self._check_settings()
        self.cut(Image.new("RGB", (3, 2)))  # this finds settings of a wrong type, before a client's image does

    def _check_settings(self) -> None:  # noqa: B027 - Gemma 3 has no setting that could be wrong
        """Check the settings that an operator can change. The model's description has checked the others."""

    @abstractmethod
    def _plan(self, size: Size) -> Plan: ...

    def measure(self, size: Size) -> Measure:
        """Count an image's pixels and tokens. Both stay the same if its EXIF turns it."""
        tile_sizes = [cut.size for cut in self._checked_plan(size).cuts]
        side = self._setup.token_side
        return Measure(
            num_pixels=sum(width * height for width, height in [size, *tile_sizes]),
            num_tokens=sum((width // side) * (height // side) for width, height in tile_sizes),
        )

    def cut(self, image: Image.Image) -> tuple[Layout, bytes]:
        plan = self._checked_plan(image.size)
        for size in plan.steps:
            image = self._resized(image, size)
        side = self._setup.token_side
        tiles = []
        all_pixels = []
        for cut in plan.cuts:
            tile = self._resized(image.crop(cut.box) if cut.box else image, cut.size)
            num_rows = tile.height // side
            num_columns = tile.width // side
            if tile.size != (num_columns * side, num_rows * side):  # SmolVLM 2.2B reads 378 of 384 pixels
                tile = tile.crop((0, 0, num_columns * side, num_rows * side))
            pixels = tile.tobytes()
            digest = hashlib.sha256(struct.pack("<II", tile.height, tile.width))
            digest.update(pixels)
            tiles.append(Tile(num_rows, num_columns, digest.digest()))
            all_pixels.append(pixels)
        return Layout(tuple(tiles), plan.crops_in_a_row), b"".join(all_pixels)

    def _checked_plan(self, size: Size) -> Plan:
        try:
            return self._plan(size)
        except ValueError as error:
            raise ImageError(
                f"is {size[0]} by {size[1]} pixels, which the model's processor refuses: {error}"
            ) from None

    def _resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image if image.size == size else image.resize(size, self._processor.resample)


class _Idefics3(Cutter):
    """Stretches an image over a grid of square crops, and adds a small copy of the whole."""

    def _check_settings(self) -> None:
        setup = self._setup
        side = self._processor.max_image_size["longest_edge"]
        if side // setup.patch_side != setup.num_places:
            needed = setup.num_places * setup.patch_side
            raise StartupError(f"max_image_size is {side}, but the vision tower reads tiles of {needed} pixels")

    def _plan(self, size: Size) -> Plan:
        processor = self._processor
        side = processor.max_image_size["longest_edge"]
        steps = [self._first_size(size)] if processor.do_resize else []
        whole = Cut((side, side))
        if not processor.do_image_splitting:
            return Plan([whole], tuple(steps))
        steps.append(self._grid_size(steps[-1] if steps else size, side))
        width, height = steps[-1]
        if width == height == side:
            return Plan([whole], tuple(steps))
        corners = [(left, top) for top in range(0, height, side) for left in range(0, width, side)]
        crops = [Cut((side, side), (left, top, left + side, top + side)) for left, top in corners]
        return Plan([*crops, whole], tuple(steps), crops_in_a_row=width // side)

    def _first_size(self, size: Size) -> Size:
        wanted = self._processor.size
        if not wanted.longest_edge:
            return wanted.width, wanted.height
        height, width = self._functions.get_resize_output_image_size(_blank(size), wanted.longest_edge)
        return width, height

    def _grid_size(self, size: Size, side: int) -> Size:
        """Ask a copy of the processor, whose `resize` only tells the size that it was given."""
        asked = copy.copy(self._processor)
        asked.resize = lambda image, size, **_: (size.width, size.height)
        grid_size: Size = asked.resize_for_vision_encoder(_blank(size), side)
        return grid_size


class _Qwen(Cutter):
    """Keeps an image's size as nearly as whole tokens allow, between a least and a most of pixels."""

    def _check_settings(self) -> None:
        limits = self._processor.size
        if not 0 < limits.shortest_edge <= limits.longest_edge:
            raise StartupError(f"min_pixels is {limits.shortest_edge}, and max_pixels is {limits.longest_edge}")

    def _plan(self, size: Size) -> Plan:
        limits = self._processor.size
        height, width = self._functions.smart_resize(
            height=size[1],
            width=size[0],
            factor=self._setup.token_side,
            min_pixels=limits.shortest_edge,
            max_pixels=limits.longest_edge,
        )
        return Plan([Cut((width, height))])


class _Gemma3(Cutter):
    """Squeezes an image into one square. With *pan and scan*, a long image's crops follow as further squares."""

    def _plan(self, size: Size) -> Plan:
        processor = self._processor
        tile_size = processor.size.width, processor.size.height
        boxes = self._crop_boxes(size) if processor.do_pan_and_scan else []
        return Plan([Cut(tile_size), *(Cut(tile_size, box) for box in boxes)])

    def _crop_boxes(self, size: Size) -> list[Box]:
        """Return the crops, which lie one after the other along the longer side."""
        processor = self._processor
        crops = processor.pan_and_scan(  # the defaults are those of `Gemma3Processor`
            _blank(size),
            pan_and_scan_min_crop_size=processor.pan_and_scan_min_crop_size or 256,
            pan_and_scan_max_num_crops=processor.pan_and_scan_max_num_crops or 4,
            pan_and_scan_min_ratio_to_activate=processor.pan_and_scan_min_ratio_to_activate or 1.2,
        )
        boxes = []
        left = top = 0
        for _, height, width in (crop.shape for crop in crops):
            boxes.append((left, top, left + width, top + height))
            if size[0] >= size[1]:
                left += width
            else:
                top += height
        return boxes


class _Gemma4(Cutter):
    """Keeps an image's proportions, at the largest size that a number of tokens allows."""

    def _check_settings(self) -> None:
        setup = self._setup
        num_tokens = self._processor.max_soft_tokens
        most = setup.num_places // setup.group_side  # a long image has all its tokens in one row
        if num_tokens > most:
            raise StartupError(f"max_soft_tokens is {num_tokens}, but the vision tower has places for {most} in a row")

    def _plan(self, size: Size) -> Plan:
        setup = self._setup
        height, width = self._functions.get_aspect_ratio_preserving_size(
            height=size[1],
            width=size[0],
            patch_size=setup.patch_side,
            max_patches=self._processor.max_soft_tokens * setup.group_side**2,
            pooling_kernel_size=setup.group_side,
        )
        return Plan([Cut((width, height))])


_CUTTERS: dict[str, type[Cutter]] = {
    "Idefics3ImageProcessorPil": _Idefics3,
    "SmolVLMImageProcessorPil": _Idefics3,
    "Qwen2VLImageProcessorPil": _Qwen,
    "Gemma3ImageProcessorPil": _Gemma3,
    "Gemma4ImageProcessorPil": _Gemma4,
}


def cutter_for(setup: Setup) -> Cutter:
    return _CUTTERS[setup.name](setup)


def _blank(size: Size) -> Any:
    """Return an array in transformers' layout that takes no memory, for the functions that read only its shape."""
    width, height = size
    return np.broadcast_to(np.uint8(0), (3, height, width))
