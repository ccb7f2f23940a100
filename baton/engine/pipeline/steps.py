"""What every stage does with a step, in the worker's own process or in another."""

from collections.abc import Sequence

import msgpack
import numpy as np

from baton.engine.core.tables import BlockCopy
from baton.engine.image_rows import image_rows_of
from baton.engine.runner import Chunk, ChunkImages, Rows, StageRunner
from baton.v1.stages_pb2 import StageRows, StageStep


def pack_steps(copies: list[BlockCopy], chunks: list[Chunk], image_levels: list[list[int]]) -> list[StageStep]:
    """Return each stage's message, which still lacks the results of the stage before. `image_levels` are by stage.

    The bytes also keep the chunks' tables as they are now, while the scheduler goes on changing them.
    """
    images = image_rows_of(chunks)
    plan = msgpack.packb([copies, list(map(_without_embeddings, chunks)) if images else chunks])
    if images is None:
        return [StageStep(plan=plan) for _ in image_levels]
    return [StageStep(plan=plan, embeddings=to_message(images.embeddings[:, levels])) for levels in image_levels]


def run_step(runner: StageRunner, cache_indices: Sequence[int], step: StageStep) -> Rows | None:
    """Make the stage's block copies, and compute its layers. A plan without chunks returns None."""
    copies, packed = msgpack.unpackb(step.plan)
    for cache, source, target in copies:
        if cache in cache_indices:
            runner.copy_block(cache_indices.index(cache), source, target)
    if not packed:
        runner.fence()()  # on a GPU, only the results of a step would show that its copies are done
        return None
    chunks = [
        Chunk(token_ids, start, [tables[index] for index in cache_indices], *rest)
        for token_ids, start, tables, *rest in packed
    ]
    if step.embeddings.num_rows:
        embeddings = from_message(step.embeddings)
        size = runner.weights.model.architecture.hidden_size
        chunks = _with_embeddings(chunks, embeddings.reshape(len(embeddings), -1, size))
    return runner.forward_stage(chunks, from_message(step.hidden) if step.hidden.num_rows else None)


def _without_embeddings(chunk: Chunk) -> Chunk:
    """Return the chunk as the plan has it. The rest of its images are lists, which msgpack can write."""
    if chunk.images is None:
        return chunk
    lists = [each.tolist() for each in chunk.images._replace(embeddings=np.zeros(0))]
    return chunk._replace(images=ChunkImages(*lists))


def _with_embeddings(chunks: list[Chunk], embeddings: np.ndarray) -> list[Chunk]:
    """Undo `_without_embeddings`, and deal the embeddings out to the chunks in order."""
    whole = []
    for chunk in chunks:
        if chunk.images is None:
            whole.append(chunk)
            continue
        images = ChunkImages(*map(np.array, chunk.images))
        own, embeddings = np.split(embeddings, [len(images.places)])
        whole.append(chunk._replace(images=images._replace(embeddings=own)))
    return whole


def to_message(rows: np.ndarray | None) -> StageRows:
    return StageRows() if rows is None else StageRows(num_rows=len(rows), values=rows.tobytes())


def from_message(message: StageRows) -> np.ndarray:
    return np.frombuffer(message.values, np.float32).reshape(message.num_rows, -1)
