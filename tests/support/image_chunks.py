"""A prompt with images as transformers computes it, cut into chunks for a runner. No tower of Baton's takes part."""

import random

import numpy as np
import torch

from baton.engine.runner import Chunk, ChunkImages
from baton.models.caches import NO_BLOCK
from tests.support.runners import pools_of
from tests.support.vision import VisionReference, draw_picture

NUM_LATER_TOKENS = 8  # of text after the prompt, which a test can decode


class ImagePrompt:
    """Two pictures among text. Its embeddings and positions are what transformers gives its language model."""

    def __init__(self, folder, sizes=((56, 40), (24, 48))):
        reference = VisionReference(folder)
        first, second = ({"type": "image", "image": draw_picture(seed, *size)} for seed, size in enumerate(sizes))
        text = {"type": "text", "text": "a" * NUM_LATER_TOKENS}
        inputs = reference.inputs([{"role": "user", "content": [first, text, second, text]}])
        given = {}
        model = reference.model.model
        language_model = getattr(model, "language_model", None) or model.text_model
        language_model.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True)
        with torch.no_grad():
            outputs = reference.model(**inputs, output_hidden_states=True)
        self.logits = outputs.logits[0].numpy()
        self.hidden_states = [each[0].numpy() for each in outputs.hidden_states]
        self.token_ids = inputs["input_ids"][0].tolist()
        self.is_image = np.array(self.token_ids) == reference.model.config.image_token_id
        self._embeddings = self._all_levels(given)
        positions = np.arange(len(self.token_ids))
        on_axes = given.get("position_ids")
        has_axes = on_axes is not None and on_axes.ndim == 3
        self._rope_positions = on_axes[-3:, 0].T.numpy() if has_axes else positions[:, None].repeat(3, 1)
        self._last_seen = positions
        for position in positions[-2::-1].tolist():
            if self.is_image[position] and self.is_image[position + 1]:
                self._last_seen[position] = self._last_seen[position + 1]

    def _all_levels(self, given):
        """Return [tokens, levels, size], in which only the rows of images count."""
        deep = given.get("deepstack_visual_embeds") or []
        levels = given["inputs_embeds"][0, :, None].repeat(1, 1 + len(deep), 1).numpy()
        for level, features in enumerate(deep, 1):
            levels[self.is_image, level] = features.numpy()
        return levels

    def end_of_tile(self, stop):
        """Return `stop`, or the end of the tile that it would cut."""
        return int(self._last_seen[stop - 1]) + 1

    def chunk(self, start, stop, tables, num_outputs):
        chunk = Chunk(self.token_ids[start:stop], start, tables, num_outputs)
        (places,) = np.nonzero(self.is_image[start:stop])
        if not len(places):
            return chunk._replace(rope_shift=int(self._rope_positions[start, 0]) - start)
        embeddings = self._embeddings[start + places]
        images = ChunkImages(places, embeddings, self._rope_positions[start:stop], self._last_seen[start:stop])
        return chunk._replace(images=images)

    def tables_in(self, runner):
        return [list(range(cache.blocks_for(len(self.token_ids)))) for cache in runner.caches]

    def all_logits(self, runner):
        length = len(self.token_ids)
        return runner.to_host(runner.forward([self.chunk(0, length, self.tables_in(runner), length)]))


def check_same_bits_in_any_chunks(runner, prompt, expected, chunk_sizes, seed=0):
    """The prompt shares its steps with plain text, and its last tokens are decoded one by one.

    Where a chunk must end with its tile, the next one starts inside that tile again, as after a hit in the cache.
    """
    rng = random.Random(seed)
    model = runner.weights.model.architecture
    length = len(prompt.token_ids)
    shuffled = [rng.sample(range(cache.num_blocks), cache.num_blocks) for cache in runner.caches]
    other = Chunk([5, 6, 7], 0, [blocks[-1:] for blocks in shuffled], 1)
    other_logits = runner.to_host(runner.forward([other]))
    for pool in pools_of(runner):
        pool[:] = np.nan  # what an earlier request may have left
    num_starts_in_tiles = 0
    start = 0
    while start < length:
        wanted = max(min(start + rng.choice(chunk_sizes), length - NUM_LATER_TOKENS), start + 1)
        stop = prompt.end_of_tile(wanted) if model.sees_whole_tiles else wanted
        num_outputs = rng.randint(0, stop - start) if stop - start > 1 else 1
        tables = [
            [NO_BLOCK] * cache.live(start).start + blocks[cache.live(start).start : cache.blocks_for(stop)]
            for cache, blocks in zip(runner.caches, shuffled, strict=True)
        ]
        chunks = [prompt.chunk(start, stop, tables, num_outputs), other]
        logits = [expected[stop - num_outputs : stop], other_logits]
        order = rng.choice([[0], [0, 1], [1, 0]]) if num_outputs else [1, 0]
        ours = runner.to_host(runner.forward([chunks[index] for index in order]))
        same = ours.tobytes() == np.concatenate([logits[index] for index in order]).tobytes()
        assert same, f"positions {start} to {stop} differ"
        num_starts_in_tiles += start > 0 and prompt.end_of_tile(start) > start
        start = wanted
    assert num_starts_in_tiles
