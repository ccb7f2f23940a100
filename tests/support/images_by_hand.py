"""Images for the model of `by_hand.py`.

Each token stands for a *value*, which that model then takes as if it were an id:

    text                 its id
    an image's token     the red byte of its top left pixel
    with `whole` tiles   an image's token adds the byte of its tile's last token
    with `axes`          every token adds time + 2 * row + 3 * column of its rotary position

The runner gets all that from its chunks. `values_of` computes it from the request and its pixels alone.
"""

import asyncio
import hashlib
import random
import threading
from dataclasses import replace

import numpy as np

from baton import SamplingParams
from baton.models.architecture import Attention, PatchEmbedding, Tower, changed
from baton.models.rope import Rope
from baton.outputs import collect
from baton.requests.builder import Request
from baton.requests.images import ImageSpan
from tests.support.by_hand import MODULUS, HandPipeline, HandRunner, KnowingDrafter, backend_of, next_token
from tests.support.clusters import _loop

IMAGE_ID = 305
AXIS_WEIGHTS = 1, 2, 3
_rng = random.Random(0)


def with_tower(model, style, token_side=2):
    """`style` is "plain", "whole" or "axes". Nothing reads the parts of the tower that are None."""
    patches = PatchEmbedding(None, side=token_side)
    tower = Tower(token_id=IMAGE_ID, patches=patches, positions=None, branches=(), group_side=1, projector=None)
    architecture = replace(model.architecture, tower=tower)
    if style == "whole":
        architecture = changed(architecture, Attention, lambda each: replace(each, sees_whole_tile=True))
    if style == "axes":
        architecture = changed(architecture, Rope, lambda each: replace(each, axes=(0,) * len(each.frequencies)))
    return replace(model, architecture=architecture)


class Tile:
    def __init__(self, seed, num_rows=4, num_columns=9, token_side=2):
        shape = num_rows * token_side, num_columns * token_side, 3
        self.pixels = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
        self.reds = self.pixels[::token_side, ::token_side, 0].astype(int)
        self.digest = hashlib.sha256(self.pixels.tobytes()).digest()


def new_tile():
    return Tile(_rng.getrandbits(64))


def new_text(length):
    return _rng.choices(range(300), k=length)


class Pixels:
    """A request's source. A test may hold up or fail a read in `before_read`."""

    def __init__(self, tiles):
        self.tiles = {tile.digest: tile for tile in tiles}
        self.num_reads = 0

    async def before_read(self):
        pass

    async def read(self, digest):
        self.num_reads += 1
        await self.before_read()
        return self.tiles[digest].pixels.tobytes()


def request_of(*parts, image_id=IMAGE_ID, **settings):
    """Each part is a `Tile` or a list of ids."""
    prompt_ids = []
    spans = []
    for part in parts:
        if isinstance(part, Tile):
            spans.append(ImageSpan(len(prompt_ids), *part.reds.shape, part.digest))
            prompt_ids += [image_id] * part.reds.size
        else:
            prompt_ids += part
    params = SamplingParams(**{"seed": 0, "temperature": 0, "ignore_eos": True, "max_tokens": 8} | settings)
    pixels = Pixels(part for part in parts if isinstance(part, Tile))
    return Request("id", prompt_ids, params, image_spans=tuple(spans), pixels=pixels)


def start(cluster, request):
    """Give a request to the router of a cluster in this process, and return a future of its reply."""

    async def generate():
        timed = replace(request, params=request.params.unchecked(return_timeline=True))
        async with cluster.router.generate([timed]) as reply:
            return collect("", [piece async for some in reply for _, piece in some])

    return asyncio.run_coroutine_threadsafe(generate(), _loop)


def values_of(style, request, token_ids, tiles, brightness=0):
    """Walk through a sequence as transformers' `get_rope_index` does."""
    tile_at = {span.start: tiles[span.digest] for span in request.image_spans}
    weights = AXIS_WEIGHTS if style == "axes" else (0, 0, 0)
    values = []
    position = 0
    while len(values) < len(token_ids):
        if tile := tile_at.get(len(values)):
            reds = tile.reds + brightness
            seen = reds[-1, -1] if style == "whole" else 0
            for (row, column), red in np.ndenumerate(reds):
                values.append(red + seen + np.dot(weights, (position, position + row, position + column)))
            position += max(reds.shape)
        else:
            values.append(token_ids[len(values)] + sum(weights) * position)
            position += 1
    return [int(value) % MODULUS for value in values]


def reply_to(style, caches, request, length=None, tiles=None, known=(), brightness=0):
    token_ids = [*request.prompt_ids, *known]
    for _ in range(length or request.params.max_tokens):
        values = values_of(style, request, token_ids, tiles or request.pixels.tiles, brightness)
        token_ids.append(next_token(caches, values))
    return token_ids[len(request.prompt_ids) + len(known) :]


class HandEncoder:
    """Its one weight is a brightness, which it adds to each byte. It encodes only while its `gate` is open."""

    def __init__(self, token_side):
        self.gate = threading.Event()
        self.gate.set()
        self.begun = []  # the digest of each tile
        self.brightness = 0
        self._token_side = token_side

    def encode(self, pixels, interrupt):
        self.begun.append(hashlib.sha256(pixels.tobytes()).digest())
        self.before_tile()
        while not self.gate.wait(0.005):
            interrupt.check()
        reds = pixels[:: self._token_side, :: self._token_side, 0]
        return reds.reshape(-1, 1, 1).astype(np.float32) + self.brightness

    def before_tile(self):
        pass

    def stage_weights(self, weights):
        return lambda: setattr(self, "brightness", weights.brightness)

    def rest(self):
        pass

    def close(self):
        pass


class _Seeing:
    """Mixed into a runner, this turns each chunk's tokens into their values."""

    style = "plain"

    def forward(self, chunks, drawn=()):
        ids = [token_id for batch in drawn for token_id in batch]
        chunks = [each if each.draw is None else each._replace(token_ids=[ids[each.draw]]) for each in chunks]
        return super().forward([each._replace(token_ids=self._values(each), draw=None) for each in chunks])

    def _values(self, chunk):
        values = np.array(chunk.token_ids)
        positions = np.arange(chunk.start, chunk.start + len(values))
        rope_positions = np.stack([positions + chunk.rope_shift] * 3, axis=1)
        if images := chunk.images:
            assert (values[images.places] == IMAGE_ID).all()
            values[images.places] = images.embeddings[:, 0, 0]
            rope_positions = images.rope_positions
            if self.style == "whole":  # a chunk that ends inside a tile fails here
                values[images.places] += values[images.last_seen[images.places] - chunk.start]
                assert (np.delete(images.last_seen, images.places) == np.delete(positions, images.places)).all()
        if self.style == "axes":
            values += rope_positions @ AXIS_WEIGHTS
        else:
            assert chunk.rope_shift == 0
        return (values % MODULUS).tolist()


class _SeeingRunner(_Seeing, HandRunner):
    pass


class _SeeingPipeline(_Seeing, HandPipeline):
    pass


class SeeingDrafter(KnowingDrafter):
    """A worker has no pixels, so a test puts the `tiles` here."""

    def __init__(self, caches, style):
        super().__init__(caches)
        self.tiles = {}
        self._style = style

    def next_four(self, each):
        known = each.sequence.token_ids[len(each.request.prompt_ids) :]
        return reply_to(self._style, self._model, each.request, 4, self.tiles, known)


def seeing_backend(model, config, caches, style, burst_hold=None, token_side=2):
    """Return a backend, which has the test's handles as `encoder` and `drafter`."""
    num_stages = config.pipeline_parallel_size
    runner = _SeeingPipeline(caches, num_stages) if num_stages > 1 else _SeeingRunner(caches)
    runner.style = style
    drafter = None if config.speculation == "none" else SeeingDrafter(caches, style)
    encoder = HandEncoder(token_side)
    backend = backend_of(with_tower(model, style, token_side), config, runner, drafter, burst_hold, encoder)
    backend.encoder = encoder
    backend.drafter = drafter
    return backend
