"""Decides which of a chat's images the model sees, and has those prepared.

Every image is first loaded and measured, the newest first, and checked against the request's limits. Only then is any
decoded. So a request that cannot be served costs little.

An agent sends its whole history with every turn, and cannot take an image back. If its chat `stands_in_for_images`, a
line of text therefore takes the place of an old image that cannot be used, and of the oldest images past a limit.
"""

import asyncio
import gc
import re
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from baton.chat import Chat, Image, stand_in_line, with_stand_ins
from baton.checks import FieldError
from baton.concurrency import run_sized
from baton.errors import BatonError, OverloadedError
from baton.images.messages import ImageError, Layout, Measure
from baton.outputs import ModelInfo
from baton.requests.builder import MAX_TOKENIZED, too_long
from baton.router.images.process import ProcessLost
from baton.router.images.setup import ImageSetup
from baton.router.images.store import ImageFile, TileStore

Counting = Callable[[], AbstractContextManager[Callable[[int], None]]]  # `UnreadBytes.counting`

# The limits of one request, beside --limit-mm-per-prompt.
MAX_REQUEST_BYTES = 512 * 2**20  # only fetched files can reach this, since a body is smaller
MAX_REQUEST_PIXELS = 4_000_000_000  # of images and tiles: 250 phone photos, or 500 screenshots, with SmolVLM's tiles
MAX_FETCHING_S = 60  # no further URL is fetched after this time

MAX_HELD_BYTES = 2**31  # of the files of all requests that are queued or running

_NUM_LOADED_AT_ONCE = 8
_MAX_LOST_PROCESSES = 2  # how many of a request's old images may end a process. Each makes other requests wait
_DATA_URL = re.compile(r"\s{0,64}data:", re.IGNORECASE)
_WEB_URL = re.compile(r"\s{0,64}https?://", re.IGNORECASE)
_ONE_TOO_MANY = "[An image was left out here, because the conversation has too many.]"
_UNREADABLE = "[An image was left out here, because it could not be read.]"


class _Measured(NamedTuple):
    image: Image
    file: ImageFile
    measure: Measure


class RequestPixels:
    """A request's `PixelSource`. It holds the request's files, to have tiles cut again that the cache has lost."""

    def __init__(self, store: TileStore, token_side: int, images: Sequence[tuple[_Measured, Layout]]) -> None:
        self._store = store
        self._bytes_per_token = 3 * token_side**2
        self._images = {tile.digest: image for image, layout in images for tile in layout.tiles}
        self._one_at_a_time = asyncio.Lock()  # so that the request keeps taking turns with the others

    async def read(self, digest: bytes) -> bytes:
        if digest not in self._images:
            raise BatonError("a worker asked for a tile that the request does not have")
        image, file, measure = self._images[digest]
        try:
            async with self._one_at_a_time:
                layout, pixels = await self._store.cut(file, measure)
        except ImageError as error:
            raise _refusal(image, str(error)) from None
        start = 0
        for tile in layout.tiles:
            stop = start + tile.num_tokens * self._bytes_per_token
            if tile.digest == digest:
                return pixels[start:stop]
            start = stop
        raise BatonError(f"{image.name} gave other pixels when it was prepared again")


class ReadChat(NamedTuple):
    """A chat that has only the images which the model will see."""

    chat: Chat
    layouts: Sequence[Layout] = ()  # one for each of `chat.images`
    pixels: RequestPixels | None = None


@dataclass
class _Omissions:
    """The lines of text that take the place of one chat's images."""

    chat: Chat
    lines: dict[int, str] = field(default_factory=dict)  # by the image's `id`; hashing one would read all its source
    num_lost_processes: int = 0

    @contextmanager
    def unless_unreadable(self, image: Image) -> Iterator[None]:
        """Surround work on one image. If that fails, refuse the request, or leave an agent's old image out."""
        try:
            yield
        except ImageError as error:
            if isinstance(error, ProcessLost):
                self.num_lost_processes += 1
            may_go_on = self.chat.stands_in_for_images and self.num_lost_processes <= _MAX_LOST_PROCESSES
            if not may_go_on or _is_in_newest_turn(image, self.chat):
                raise _refusal(image, str(error)) from None
            self.lines[id(image)] = _UNREADABLE

    def pass_limit(self, images: Sequence[Image], limit: str) -> None:
        """Refuse the request, or leave these oldest images out."""
        if not self.chat.stands_in_for_images:
            raise FieldError(f"the request has too many images: {limit}", images[-1].name)
        self.lines |= {id(image): _ONE_TOO_MANY for image in images}

    def applied(self) -> Chat:
        return _with_lines(self.chat, lambda image: self.lines.get(id(image))) if self.lines else self.chat


class ImageReader:
    """Owns all that one router has for images. `Intake` calls it on the event loop."""

    def __init__(self, setup: ImageSetup, info: ModelInfo, counting: Counting) -> None:
        self._setup = setup
        self._info = info
        self._counting = counting
        self.store = TileStore(setup.process)
        self.held_bytes = 0
        self._next_collection = 0.0
        if setup.allowed_hosts:
            from baton.router.images.fetching import fetch  # aiohttp is slow to import, and most routers never fetch

            self._fetch = fetch

    async def read(self, chat: Chat, salt: str | None, must_fit: bool) -> ReadChat:
        """Prepare a chat's images. A `salt` of None keeps them out of the cache."""
        omissions = _Omissions(chat)
        measured = await self._measure_all(chat.images, salt, must_fit, omissions)
        num_tokens = sum(each.measure.num_tokens for each in measured)
        if num_tokens >= max(self._info.max_model_len, 0 if must_fit else MAX_TOKENIZED):
            raise too_long(f"more than {num_tokens}", self._info)
        prepared = []
        for each in measured:
            with omissions.unless_unreadable(each.image):
                prepared.append((each, await self.store.layout(each.file, each.measure)))
        prepared.reverse()
        return ReadChat(
            chat=await run_sized(len(omissions.lines), omissions.applied),
            layouts=[layout for _, layout in prepared],
            pixels=RequestPixels(self.store, self._setup.process.token_side, prepared) if prepared else None,
        )

    async def close(self) -> None:
        await self.store.close()

    async def _measure_all(
        self, images: list[Image], salt: str | None, must_fit: bool, omissions: _Omissions
    ) -> list[_Measured]:
        """Return the newest images that are within the request's limits, the newest first."""
        most = self._setup.max_images
        if len(images) > most:
            omissions.pass_limit(images[:-most], f"it has {len(images)}, and --limit-mm-per-prompt allows {most}")
        waiting = images[-most:]
        fetch_deadline = time.monotonic() + MAX_FETCHING_S
        files: list[ImageFile | BaseException] = []  # of the last images that are waiting
        measured = []
        num_bytes = 0
        num_pixels = 0
        while waiting:
            if not files:
                loads = (self._load(each, salt, fetch_deadline) for each in waiting[-_NUM_LOADED_AT_ONCE:])
                files = await asyncio.gather(*loads, return_exceptions=True)
            image = waiting.pop()
            with omissions.unless_unreadable(image):
                file = _unless_failed(files)
                num_bytes += len(file.source)
                measure = await self.store.measure(file)
                if must_fit or omissions.chat.stands_in_for_images:  # an agent's count has to match its usage
                    self._check_fits_alone(measure)
                num_pixels += measure.num_pixels
                if num_bytes > MAX_REQUEST_BYTES or num_pixels > MAX_REQUEST_PIXELS:
                    limit = f"they may have {MAX_REQUEST_BYTES >> 20} MiB and {MAX_REQUEST_PIXELS:,} pixels in all"
                    omissions.pass_limit([*waiting, image], limit)
                    break
                measured.append(_Measured(image, file, measure))
        return measured

    def _check_fits_alone(self, measure: Measure) -> None:
        """Blame an image that is longer than the context. Told that its prompt is, an agent would compact in vain."""
        if measure.num_tokens >= self._info.max_model_len:
            raise ImageError(
                f"takes {measure.num_tokens} tokens, and prompt and reply together may have "
                f"{self._info.max_model_len}: scale it down, or give the server --mm-processor-kwargs"
            )

    async def _load(self, image: Image, salt: str | None, fetch_deadline: float) -> ImageFile:
        if image.defect:
            raise ImageError(image.defect)
        source = image.source
        if isinstance(source, str) and not _DATA_URL.match(source):
            source = await self._fetched(source, fetch_deadline)
        # Hashing is a hundred times as fast as the tokenizing by which `run_sized` judges a size.
        file = await run_sized(len(source) // 100, ImageFile.of, source, salt)
        self._hold(file)
        return file

    async def _fetched(self, url: str, deadline: float) -> bytes:
        if not _WEB_URL.match(url):
            raise ImageError("must be a data URL, or an HTTP or HTTPS URL: the server reads no files for a client")
        if not self._setup.allowed_hosts:
            raise ImageError("is a URL, but the server has no --allowed-media-domains: send a data URL")
        if time.monotonic() > deadline:
            raise ImageError(f"was not fetched, because the request's newer images took over {MAX_FETCHING_S} s")
        with self._counting() as count:
            return await self._fetch(url, self._setup.allowed_hosts, count)

    def _hold(self, file: ImageFile) -> None:
        """Count a file's bytes for as long as anything refers to the file."""
        size = len(file.source)
        if self.held_bytes + size > MAX_HELD_BYTES and time.monotonic() > self._next_collection:
            self._next_collection = time.monotonic() + 1
            gc.collect()  # a request that has ended can linger in a cycle of references
        if self.held_bytes + size > MAX_HELD_BYTES:
            raise OverloadedError(f"the router holds {self.held_bytes >> 20} MiB of other requests' images")
        self.held_bytes += size
        weakref.finalize(file, self._release, size)

    def _release(self, size: int) -> None:
        self.held_bytes -= size


def without_images(chat: Chat, why: str | None) -> Chat:
    """Return the chat for a model that takes no images, or refuse it."""
    if chat.stands_in_for_images:
        return _with_lines(chat, lambda _: stand_in_line("An image", takes_images=False))
    because = f", because {why}" if why else ""
    raise _refusal(chat.images[0], f"is an image, but the model takes no images{because}: send text")


def _with_lines(chat: Chat, line_for: Callable[[Image], str | None]) -> Chat:
    messages: Sequence[Mapping[str, Any]] = chat.messages
    changed: Any = tuple(
        {**each, "content": with_stand_ins(each["content"], line_for)} if "content" in each else each
        for each in messages
    )
    return replace(chat, messages=changed)


def _is_in_newest_turn(image: Image, chat: Chat) -> bool:
    """Return whether an image is in the user's last message, or in the tools' results that end the chat.

    An earlier message or result does not count even if it was never answered. So a user can go on after a refusal.
    """
    has_met_result = False
    for message in reversed(chat.messages):
        if has_met_result and message["role"] != "tool":
            break
        content = message.get("content")
        if isinstance(content, list) and any(part is image for part in content):
            return True
        if message["role"] == "user":
            break
        has_met_result = message["role"] == "tool"
    return False


def _unless_failed(files: list[ImageFile | BaseException]) -> ImageFile:
    """Take the last of these files, or raise the error that stands in its place."""
    if isinstance(file := files.pop(), BaseException):
        raise file
    return file


def _refusal(image: Image, reason: str) -> FieldError:
    return FieldError(f"{image.name} {reason}", image.name)
