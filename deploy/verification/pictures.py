"""The requests with images whose replies are compared. They take every path that the requests of text take."""

import base64
import io
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from PIL import Image, ImageDraw

from baton.config import EngineConfig
from baton.deploy.verification.workload import Probe, Workload, blocks_of, reply_length, three_tokens
from baton.errors import ContextLengthError
from baton.models.architecture import Architecture
from baton.models.caches import caches_of, resume_unit
from baton.params import SamplingParams

_SIZE = 320, 96  # a model that cuts images into square tiles makes few of a wide one
_SHAPES = "red", "gold", "navy", "white", "green", "black", "orange"


def make_image_workload(
    model: Architecture, engine: EngineConfig, max_model_len: int, count_tokens: Callable[[Probe], int]
) -> Workload:
    """Make the probes, and have `count_tokens` tell the length of each one's prompt.

    Both prompts start with a picture of the same size, so their first blocks have equal tokens. If a cache took one for
    the other, the second reply would differ.
    """
    first = _picture("skyblue", _SHAPES)
    second = _picture("pink", _SHAPES[::-1])
    reply_tokens = reply_length(engine)

    def probe(name: str, parts: list[dict[str, Any]], **fields: Any) -> Probe:
        params = SamplingParams(max_tokens=1, ignore_eos=True, logprobs=5, seed=0, return_timeline=True, **fields)
        uncounted = Probe(name, [{"role": "user", "content": parts}], params)
        num_prompt = count_tokens(uncounted)
        if num_prompt + reply_tokens > max_model_len:
            raise ContextLengthError(
                f"a chat with pictures has {num_prompt:,} tokens, which leaves no room for a reply"
            )
        return replace(uncounted, params=replace(params, max_tokens=reply_tokens), num_prompt_tokens=num_prompt)

    greedy = probe("one picture", [first, _text("What is in this picture?")], temperature=0)
    probes = [
        greedy,
        probe("two pictures", [second, _text("How does that differ from this?"), first], **three_tokens(model)),
    ]
    cached_tokens = resume_unit(caches_of(model, engine.with_blocks(1)))
    return Workload(
        probes=probes,
        greedy=greedy,
        batchable=probes,
        cacheable=[each for each in probes if each.num_prompt_tokens > cached_tokens],
        num_blocks=sum(blocks_of(each, engine) for each in probes),
        can_preempt=True,
    )


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _picture(background: str, colours: tuple[str, ...]) -> dict[str, Any]:
    """Draw a rising row of discs, so that no two tiles are alike. Return it as a part of a message."""
    picture = Image.new("RGB", _SIZE, background)
    pen = ImageDraw.Draw(picture)
    for index, colour in enumerate(colours):
        pen.circle((25 + 45 * index, 75 - 9 * index), radius=18, fill=colour)
    file = io.BytesIO()
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
