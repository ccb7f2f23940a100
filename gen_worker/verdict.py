"""The verdict: the stop criteria on each known token, before anything is allocated or scheduled."""

from dataclasses import dataclass

from baton.errors import InvalidRequestError
from baton.models.tokenizer import Tokenizer
from baton.outputs import ChoiceDelta, Sample
from baton.requests.builder import Request
from baton.requests.search import Search, start_search
from baton.requests.stopping import StopCriteria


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
    search = start_search(params, StopCriteria.of(request, end_ids, max_model_len), tokenizer)
    return Verdict(search, search.advance(known) if known else [])
