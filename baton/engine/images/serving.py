"""What a backend does for requests with images: it checks them, and feeds their jobs."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from baton.config import EngineConfig
from baton.engine.core.engine import Engine
from baton.engine.core.jobs import Job
from baton.engine.core.watchdog import watch
from baton.engine.images.encoding import TileEncoding
from baton.engine.images.feed import TileFeed
from baton.engine.images.prompt import PromptImages
from baton.engine.runner import ImageEncoder
from baton.errors import InvalidRequestError
from baton.models.architecture import Architecture
from baton.requests.builder import Request
from baton.requests.images import check_spans

_TOKENS_PER_ALLOWANCE = 1024  # a larger tile may take longer than a step, since a photo can need minutes on a CPU


class ImageServing:
    """Joins an engine and an encoder. Only the backend of a model with a tower has one."""

    def __init__(
        self,
        model: Architecture,
        config: EngineConfig,
        engine: Engine,
        encoder: ImageEncoder,
        on_cache_change: Callable[[dict[bytes, bool]], object],
    ) -> None:
        assert model.tower and config.max_model_len
        self.encoding = TileEncoding(encoder, model.tower, config, on_cache_change)
        self._model = model
        self._token_id = model.tower.token_id
        self._token_budget = config.token_budget
        self._max_model_len = config.max_model_len
        self._engine = engine

    @contextmanager
    def feeding(self, job: Job) -> Iterator[None]:
        """Check a job's images, and bring it the tiles that it wants while the block runs. Submit it in the block."""
        request = job.request
        check_spans(request.image_spans, request.prompt_ids, self._token_id)
        feed = TileFeed(self.encoding, request, job.id, partial(self._engine.give_tile, job))
        loop = asyncio.get_running_loop()

        def on_wanted(tiles: frozenset[int]) -> None:
            loop.call_soon_threadsafe(feed.follow, tiles)

        job.images = PromptImages(request.image_spans, self._model, self._token_budget, on_wanted)
        self._check_room(request, job.images)
        try:
            yield
        finally:
            feed.close()

    async def watch(self, on_failure: Callable[[str], None]) -> None:
        on_stuck = partial(on_failure, "the worker's image encoder is stuck")
        await watch(self.encoding, on_stuck, lambda: max(self.encoding.num_tokens / _TOKENS_PER_ALLOWANCE, 1))

    def _check_room(self, request: Request, images: PromptImages) -> None:
        """Refuse a tile that must be computed whole, if a window's empty pool could not hold it."""
        longest = len(request.prompt_ids) + request.max_new_tokens(self._max_model_len) - 1
        for cache in self._engine.caches:
            needed = cache.policy.peak_blocks_in_chunks(longest, images.longest_whole)
            if needed > cache.num_blocks:
                raise InvalidRequestError(
                    f"an image of {images.longest_whole} tokens could need {needed} {cache.policy.noun} blocks, "
                    f"and a worker has {cache.num_blocks}: raise --kv-blocks"
                )
