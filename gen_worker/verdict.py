"""The verdict on a recovery's tokens. A reply so far can be long, so it is judged a slice at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from baton.errors import InvalidRequestError
from baton.outputs import ChoiceDelta
from baton.requests.builder import check_vocabulary
from baton.requests.choices import IndependentChoices, Search

SLICE = 256  # tokens


class KnownChoice(Protocol):
    index: int
    token_ids: Any  # its slices are lists
    logprobs: Any


def replay(search: Search, known: Sequence[KnownChoice], vocab_size: int) -> Iterator[ChoiceDelta]:
    """Judge a reply so far, a slice at a time. Each step of the iterator takes a few milliseconds."""
    if not isinstance(search, IndependentChoices):
        raise InvalidRequestError("a beam search starts over, so it has no known choices")
    for each in known:
        if not 0 <= each.index < len(search.choices) or len(each.logprobs) not in (0, len(each.token_ids)):
            raise InvalidRequestError(f"the known choice {each.index} is none of the request's, or lacks logprobs")
        choice = search.choices[each.index]
        for start in range(0, len(each.token_ids), SLICE):
            token_ids = each.token_ids[start : start + SLICE]
            check_vocabulary("a known choice", token_ids, vocab_size)
            if choice.finish is None:
                yield choice.replay(token_ids, each.logprobs[start : start + SLICE], search.criteria)
