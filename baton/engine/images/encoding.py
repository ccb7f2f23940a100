"""Gets a tile's embeddings: from the cache, from another request that wants them too, or from the encoder's thread."""

import asyncio
import itertools
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from baton.concurrency import CancelScope, until
from baton.config import EngineConfig
from baton.engine.images.cache import EmbeddingCache
from baton.engine.images.turns import Claimant, Turns
from baton.engine.runner import ImageEncoder, Interrupt, TileInterruptedError
from baton.errors import BatonError, InvalidRequestError, StepError, TransferError, UnavailableError
from baton.models.architecture import Architecture, Experts, Linear, Tower, parts_of
from baton.models.tensors.weights import Weights
from baton.requests.builder import Request
from baton.requests.images import ImageSpan, tile_name

logger = logging.getLogger(__name__)

_COUNTERS = "tiles_encoded", "tiles_cached", "pixel_bytes_received", "encoder_busy_us"
_PULL_TIMEOUT_S = 120  # or a request whose pixels never come would keep its blocks for ever


@dataclass(eq=False)
class _WantedTile:
    """What the requests that want one tile share. Each pulls it, and the first to have it starts the encoding."""

    pulls: set[CancelScope] = field(default_factory=set)  # one for each request, even after its pull
    encoding: asyncio.Future[np.ndarray] | None = None
    interrupt: Interrupt = field(default_factory=Interrupt)


class TileEncoding:
    """Owns the encoder, its thread and the cache of embeddings. The backend and its feeds call it on the loop."""

    waits_for_stages = False  # the watchdog asks; a tower is never divided

    def __init__(
        self,
        encoder: ImageEncoder,
        tower: Tower,
        config: EngineConfig,
        on_cache_change: Callable[[dict[bytes, bool]], object],
    ) -> None:
        self._encoder = encoder
        self._token_side = tower.token_side
        self._thread = ThreadPoolExecutor(1, "baton-encoder")
        self._cache = EmbeddingCache(config.encoder_cache_bytes, on_cache_change)
        self._turns = Turns()
        self._wanted: dict[bytes, _WantedTile] = {}  # by name
        self._counters = Counter(dict.fromkeys(_COUNTERS, 0))
        self._tile_numbers = itertools.count()
        # The watchdog reads these.
        self.thread_id: int | None = None
        self.turn: int | None = None  # the number of the tile that is being encoded
        self.num_tokens = 0  # of that tile

    def stats(self) -> dict[str, int]:
        return {**self._counters, "tiles_wanted": len(self._wanted), "encoder_cache_bytes": self._cache.num_bytes}

    async def embeddings_of(self, request: Request, span: ImageSpan, claimant: Claimant) -> np.ndarray:
        """Return a tile's embeddings. If another request is cancelled or fails to pull the tile, this one goes on."""
        name = tile_name(span, request.params.cache_salt)
        if (cached := self._cache.get(name)) is not None:
            self._counters["tiles_cached"] += 1
            return cached
        shape = span.num_rows * self._token_side, span.num_columns * self._token_side, 3
        with self._wanting(name) as (tile, pull):
            if tile.encoding is None:
                async with pull, self._turns.taken_by(claimant, math.prod(shape)) as turn:
                    with self._turns.pulling(turn):
                        pixels = await self._pull(request, span, shape)
                    if tile.encoding is None:
                        tile.encoding = asyncio.wrap_future(self._thread.submit(self._encode, pixels, tile.interrupt))
                        for other in tile.pulls - {pull}:
                            other.cancel()
                        return await self._result_of(name)
            self._counters["tiles_cached"] += 1
            return await self._result_of(name)

    def is_with_encoder(self, request: Request, span: ImageSpan) -> bool:
        """Tell whether a tile's pixels have gone to the encoder's thread."""
        tile = self._wanted.get(tile_name(span, request.params.cache_salt))
        return bool(tile and tile.encoding)

    def stage_weights(self, weights: Weights) -> Callable[[], Awaitable[None]]:
        """Get ready for an update, in any thread. Return what switches to it, once no call is open."""
        commit = self._encoder.stage_weights(weights)

        async def switch() -> None:
            await until(lambda: not self._wanted)  # a cancelled request's tasks end a little after its call
            await asyncio.wrap_future(self._thread.submit(commit))
            self._cache.clear()

        return switch

    async def forget_cached(self) -> None:
        self._cache.clear()

    def close(self) -> None:
        """Break off all tiles, and end the encoder. This blocks, so call it off the loop."""
        self._thread.shutdown(wait=False)  # so no tile comes after the interrupts
        for tile in list(self._wanted.values()):
            tile.interrupt.set()
        self._thread.shutdown()
        self._encoder.close()

    @contextmanager
    def _wanting(self, name: bytes) -> Iterator[tuple[_WantedTile, CancelScope]]:
        """Count a request among those that want a tile. When the last one leaves, the encoder breaks the tile off."""
        tile = self._wanted.setdefault(name, _WantedTile())
        pull = CancelScope()
        tile.pulls.add(pull)
        try:
            yield tile, pull
        finally:
            tile.pulls.remove(pull)
            if not tile.pulls:
                del self._wanted[name]
                tile.interrupt.set()
                if tile.encoding:
                    tile.encoding.cancel()

    async def _pull(self, request: Request, span: ImageSpan, shape: tuple[int, int, int]) -> np.ndarray:
        assert request.pixels
        try:
            async with asyncio.timeout(_PULL_TIMEOUT_S):
                data = await request.pixels.read(span.digest)
        except TimeoutError:
            raise TransferError(f"the router sent no pixels of an image in {_PULL_TIMEOUT_S} s") from None
        self._counters["pixel_bytes_received"] += len(data)
        if len(data) != math.prod(shape):
            raise InvalidRequestError(f"a tile of {shape[0]} by {shape[1]} pixels came with {len(data)} bytes")
        return np.frombuffer(data, np.uint8).reshape(shape)

    async def _result_of(self, name: bytes) -> np.ndarray:
        encoding = self._wanted[name].encoding
        assert encoding
        embeddings = await asyncio.shield(encoding)  # a cancel is of this request alone
        self._cache.put(name, embeddings)
        return embeddings

    def _encode(self, pixels: np.ndarray, interrupt: Interrupt) -> np.ndarray:
        """Encode a tile, in the encoder's thread."""
        self.thread_id = threading.get_native_id()
        self.num_tokens = pixels.shape[0] * pixels.shape[1] // self._token_side**2
        self.turn = next(self._tile_numbers)
        start = time.perf_counter()
        try:
            interrupt.check()
            embeddings = self._encoder.encode(pixels.copy(), interrupt)  # a kernel may not take a read-only array
        except TileInterruptedError:
            raise UnavailableError("the worker has stopped") from None  # in any other case, no request waits for it
        except BatonError as error:  # the router would retry a `StepError`, and then refuse the request for minutes
            logger.warning("the encoder refused a tile: %s", error)
            raise
        except Exception as error:
            logger.exception("the encoder failed on a tile of %d by %d pixels", *pixels.shape[:2])
            raise StepError(f"an image could not be encoded: {error!r}") from None
        finally:
            self.turn = None
            self._counters["encoder_busy_us"] += int(1e6 * (time.perf_counter() - start))
            self._encoder.rest()
        self._counters["tiles_encoded"] += 1
        return embeddings


def encoding_cost(model: Architecture) -> float:
    """Estimate how many prompt tokens take as long to compute as one image token takes to encode.

    It counts only the matmuls. SmolVLM-256M's tower has 85 million weights, and reads 16 patches for a token. Its
    language model has 106 million, so the cost is 13.
    """
    if model.tower is None:
        return 0.0
    per_token = _num_weights(model.branches)  # this has one expert of each mixture
    for experts in parts_of(model.branches, Experts):
        per_token += (experts.routing.top_k - 1) * _num_weights(experts.template)
    return model.tower.group_side**2 * _num_weights(model.tower.branches) / per_token


def _num_weights(part: object) -> int:
    return sum(linear.features * linear.depth for linear in parts_of(part, Linear))
