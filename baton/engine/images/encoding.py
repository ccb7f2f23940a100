"""Gets a tile's embeddings: from the cache, from another request that wants them too, or from the encoder's thread."""

import asyncio
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from baton.concurrency import until
from baton.config import EngineConfig
from baton.engine.images.cache import EmbeddingCache
from baton.engine.images.turns import Claimant, Turns
from baton.engine.runner import ImageEncoder
from baton.errors import InvalidRequestError, StepError, TransferError
from baton.models.architecture import Architecture, Experts, Linear, Tower, parts_of
from baton.models.tensors.weights import Weights
from baton.requests.builder import Request
from baton.requests.images import ImageSpan, tile_name

logger = logging.getLogger(__name__)

_COUNTERS = "tiles_encoded", "tiles_cached", "pixel_bytes_received", "encoder_busy_us"
_PULL_TIMEOUT_S = 120  # a tile whose pixels never come would keep its turn for ever


@dataclass(eq=False)
class _WantedTile:
    """What the requests that want one tile share. The one that holds the lock does the work."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    num_wanting: int = 0
    embeddings: np.ndarray | None = None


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
        self._is_closed = False
        # The watchdog reads these.
        self.thread_id: int | None = None
        self.turn: int | None = None  # the number of the tile that is being encoded
        self.num_tokens = 0  # of that tile

    def stats(self) -> dict[str, int]:
        return {**self._counters, "tiles_wanted": len(self._wanted), "encoder_cache_bytes": self._cache.num_bytes}

    async def embeddings_of(self, request: Request, span: ImageSpan, claimant: Claimant) -> np.ndarray:
        """Return a tile's embeddings. If another request is cancelled or fails while it gets them, this one goes on."""
        name = tile_name(span, request.params.cache_salt)
        tile = self._wanted.setdefault(name, _WantedTile())
        tile.num_wanting += 1
        try:
            async with tile.lock:
                if tile.embeddings is None:
                    tile.embeddings = self._cache.get(name)
                if tile.embeddings is not None:
                    self._counters["tiles_cached"] += 1
                    return tile.embeddings
                async with self._turns.taken_by(claimant):
                    return await self._encode(name, await self._pull(request, span))
        finally:
            tile.num_wanting -= 1
            if not tile.num_wanting:
                del self._wanted[name]

    def stage_weights(self, weights: Weights) -> Callable[[], Awaitable[None]]:
        """Get ready for an update, in any thread. Return what switches to it, once no call is open."""
        commit = self._encoder.stage_weights(weights)

        async def switch() -> None:
            await until(
                lambda: not self._wanted
            )  # a cancelled request's last tile may still be on its way to the cache
            await asyncio.wrap_future(self._thread.submit(commit))
            self._cache.clear()

        return switch

    async def forget_cached(self) -> None:
        self._cache.clear()

    def close(self) -> None:
        """End the encoder, which breaks off the tile that it is at. This blocks, so call it off the loop."""
        self._is_closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._encoder.close()
        self._thread.shutdown()

    async def _pull(self, request: Request, span: ImageSpan) -> np.ndarray:
        """Return a tile's pixels, as [height, width, 3]."""
        assert request.pixels
        try:
            async with asyncio.timeout(_PULL_TIMEOUT_S):
                data = await request.pixels.read(span.digest)
        except TimeoutError:
            raise TransferError(f"the router sent no pixels of an image in {_PULL_TIMEOUT_S} s") from None
        self._counters["pixel_bytes_received"] += len(data)
        height = span.num_rows * self._token_side
        width = span.num_columns * self._token_side
        if len(data) != height * width * 3:
            raise InvalidRequestError(f"a tile of {height} by {width} pixels came with {len(data)} bytes")
        return np.frombuffer(data, np.uint8).reshape(height, width, 3)

    async def _encode(self, name: bytes, pixels: np.ndarray) -> np.ndarray:
        submitted = self._thread.submit(self._run_encoder, pixels)
        encoding = asyncio.wrap_future(submitted)
        try:
            return self._keep(name, await asyncio.shield(encoding))
        except asyncio.CancelledError:
            if not submitted.cancel():  # the encoder has begun and cannot stop, so others may as well have the result
                self._keep(name, await encoding)
            raise

    def _keep(self, name: bytes, embeddings: np.ndarray) -> np.ndarray:
        self._wanted[name].embeddings = embeddings
        self._cache.put(name, embeddings)
        return embeddings

    def _run_encoder(self, pixels: np.ndarray) -> np.ndarray:
        """Encode a tile, in the encoder's thread."""
        self.thread_id = threading.get_native_id()
        self.num_tokens = pixels.shape[0] * pixels.shape[1] // self._token_side**2
        self.turn = next(self._tile_numbers)
        start = time.perf_counter()
        try:
            embeddings = self._encoder.encode(pixels.copy())  # a kernel may not take an array that is read-only
        except Exception as error:
            if not self._is_closed:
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
