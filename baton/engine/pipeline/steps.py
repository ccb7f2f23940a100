"""What every stage does with a step, in the worker's own process or in another."""

from collections.abc import Sequence

import msgpack
import numpy as np

from baton.engine.core.tables import BlockCopy
from baton.engine.runner import Chunk, Rows, StageRunner
from baton.v1.stages_pb2 import StageRows


def pack_plan(copies: list[BlockCopy], chunks: list[Chunk]) -> bytes:
    """The bytes also keep the chunks' tables as they are now, while the scheduler goes on changing them."""
    plan: bytes = msgpack.packb([copies, chunks])
    return plan


def run_plan(runner: StageRunner, cache_indices: Sequence[int], plan: bytes, hidden: StageRows) -> Rows | None:
    """Make the stage's block copies, and compute its layers. A plan without chunks returns None."""
    copies, packed = msgpack.unpackb(plan)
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
    return runner.forward_stage(chunks, from_message(hidden) if hidden.num_rows else None)


def to_message(rows: np.ndarray | None) -> StageRows:
    return StageRows() if rows is None else StageRows(num_rows=len(rows), values=rows.tobytes())


def from_message(message: StageRows) -> np.ndarray:
    return np.frombuffer(message.values, np.float32).reshape(message.num_rows, -1)
