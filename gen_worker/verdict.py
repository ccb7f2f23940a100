"""The verdict: the stop criteria on each known token, before anything is allocated or scheduled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from baton.errors import InvalidRequestError
from baton.models.tokenizer import Tokenizer
from baton.outputs import ChoiceDelta, Sample
from baton.requests.builder import Request, check_vocabulary
from baton.requests.search import Choices, Search, start_search
from baton.requests.stopping import StopCriteria

SLICE = 256  # tokens


class KnownChoice(Protocol):
    index: int
    token_ids: Any  # its slices are lists
    logprobs: Any


@dataclass(frozen=True)
class Verdict:
    search: Search  # its live sequences are all that is left to decode
    deltas: list[ChoiceDelta]


def judge(
    request: Request, known: list[Sample], end_ids: frozenset[int], max_model_len: int | None, tokenizer: Tokenizer
) -> Verdict:
    params = request.params
    for sample in known:
        if params.use_beam_search and (sample.choice != 0 or sample.score is None):
            raise InvalidRequestError("a beam search's known tokens must be its first candidates, with their scores")
        if not 0 <= sample.choice < params.width:
            raise InvalidRequestError(f"a known token is for choice {sample.choice} of {params.width}")
    search = start_search(request, StopCriteria.of(request, end_ids, max_model_len), tokenizer)
    return Verdict(search, search.advance(known) if known else [])


def replay(search: Search, known: Sequence[KnownChoice], vocab_size: int) -> Iterator[ChoiceDelta]:
    """Judge a reply so far, a slice at a time. Each step of the iterator takes a few milliseconds."""
    if not isinstance(search, Choices):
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
