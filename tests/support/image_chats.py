"""Chats with images, and the requests that a router's intake makes of them."""

import asyncio
import base64
import io
from contextlib import contextmanager

import numpy as np

from baton import SamplingParams
from baton.chat import Chat, Image
from baton.config import IntakeConfig
from baton.router.intake.intake import Intake, IntakeSetup


def file_of(picture, form="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, form, **options)
    return buffer.getvalue()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def part_of(source):
    """Return the part for a text, a URL in a list, a file's bytes or a picture."""
    if isinstance(source, str):
        return {"type": "text", "text": source}
    if isinstance(source, Image):
        return source
    if not isinstance(source, list):
        source = [data_url(source if isinstance(source, bytes) else file_of(source))]
    return {"type": "image_url", "image_url": {"url": source[0]}}


def said(role, *parts, **fields):
    return {"role": role, "content": list(map(part_of, parts)), **fields}


def chat_of(*messages, stands_in=False, **fields):
    parsed = Chat.parse({"messages": list(messages), **fields})
    return Chat(**vars(parsed) | {"stands_in_for_images": stands_in})


@contextmanager
def intake_for(model, max_model_len=100_000, **options):
    intake = Intake(IntakeSetup.read(IntakeConfig(**options), model), model, max_model_len)
    try:
        yield intake
    finally:
        asyncio.run(intake.close())


async def building(intake, chat, **settings):
    return (await intake.build_chat(chat, SamplingParams(**settings), streaming=False, size=0)).request


def request_of(intake, chat, **settings):
    return asyncio.run(building(intake, chat, **settings))


def tiles_of(request, tower):
    """Return each span's pixels, as a worker would get them."""

    async def read():
        return [await request.pixels.read(span.digest) for span in request.image_spans]

    side = tower.token_side
    return [
        np.frombuffer(pixels, np.uint8).reshape(span.num_rows * side, span.num_columns * side, 3)
        for span, pixels in zip(request.image_spans, asyncio.run(read()), strict=True)
    ]
