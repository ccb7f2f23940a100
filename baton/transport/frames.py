"""The tokens of one step as columns, which is how a frame carries them from a worker to a router.

A protobuf message for each stream would cost both sides more than the rest of their work on a token.
"""

from collections.abc import Iterator

from baton.outputs import ChoiceDelta, Piece
from baton.transport.wire import top_from_wire, top_to_wire
from baton.v1.workers_pb2 import Deltas

_MOST_TOKENS = 64  # a longer delta replays a reply, and travels with the other large output


def fits_columns(piece: Piece) -> bool:
    return type(piece) is ChoiceDelta and piece.finish is None and len(piece.token_ids) <= _MOST_TOKENS


def to_columns(stream_ids: list[int], deltas: list[ChoiceDelta]) -> Deltas:
    return Deltas(
        stream_ids=stream_ids,
        choices=[delta.index for delta in deltas],
        positions=[delta.position for delta in deltas],
        texts=[delta.text for delta in deltas],
        num_token_ids=[len(delta.token_ids) for delta in deltas],
        num_logprobs=[len(delta.logprobs) for delta in deltas],
        num_top_logprobs=[len(delta.top_logprobs) for delta in deltas],
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
        top_logprobs=[top_to_wire(top) for delta in deltas for top in delta.top_logprobs],
    )


def from_columns(columns: Deltas) -> Iterator[tuple[int, ChoiceDelta]]:
    """Yield each delta with the id of its stream."""
    token_ids = columns.token_ids[:]  # a slice is a list, which is much quicker to read
    logprobs = columns.logprobs[:]
    tops = [top_from_wire(top) for top in columns.top_logprobs]
    token_at = logprob_at = top_at = 0
    for stream_id, choice, position, text, num_tokens, num_logprobs, num_tops in zip(
        columns.stream_ids[:],
        columns.choices[:],
        columns.positions[:],
        columns.texts[:],
        columns.num_token_ids[:],
        columns.num_logprobs[:],
        columns.num_top_logprobs[:],
        strict=True,
    ):
        delta = ChoiceDelta(choice, position, token_ids[token_at : token_at + num_tokens], text)
        token_at += num_tokens
        if num_logprobs:
            delta.logprobs = logprobs[logprob_at : logprob_at + num_logprobs]
            delta.top_logprobs = tops[top_at : top_at + num_tops]
            logprob_at += num_logprobs
            top_at += num_tops
        yield stream_id, delta
