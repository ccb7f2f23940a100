"""From TensorRT-LLM's outputs to Baton's samples and pieces.

Its token ids and logprobs are cumulative, its streamed logits are only the newest, and a generation engine may
lack either for the first token. All of them end at the newest token, so they are read from the end.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from baton.errors import BatonError
from baton.models.tokenizer import Tokenizer
from baton.outputs import ChoiceDelta, LogitRows, Piece, PromptScores, Sample, TopLogprobs
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.requests.choices import Choice, StopCriteria, TextStream


def samples_of(output: Any, first: int, choice: int, params: SamplingParams) -> list[Sample]:
    """An output's tokens from the `first` on."""
    token_ids = output.token_ids[first:]
    if not token_ids or not (params.logprobs is not None or params.picks_best or params.use_beam_search):
        return [Sample(choice, token_id) for token_id in token_ids]
    entries = _newest(output.logprobs, len(token_ids), "logprobs")
    return [
        Sample(choice, token_id, _logprob(entry, token_id), _top(entry, params.logprobs) if params.logprobs else None)
        for token_id, entry in zip(token_ids, entries, strict=True)
    ]


def logits_of(output: Any, num_tokens: int) -> np.ndarray:
    """The newest tokens' rows, as [tokens, vocabulary]."""
    return _to_host(_newest(output.generation_logits, num_tokens, "generation logits"))


def prompt_pieces(result: Any, prompt_ids: list[int], params: SamplingParams) -> list[Piece]:
    pieces: list[Piece] = []
    if params.return_context_logits:
        pieces.append(LogitRows(None, 0, _to_host(_newest(result.context_logits, len(prompt_ids), "context logits"))))
    if (count := params.prompt_logprobs) is not None and len(prompt_ids) > 1:
        # Entry i scores token i + 1, so the last one is for the first generated token.
        entries = _newest(result.outputs[0].prompt_logprobs, len(prompt_ids), "prompt logprobs")[:-1]
        logprobs = [_logprob(entry, token_id) for entry, token_id in zip(entries, prompt_ids[1:], strict=True)]
        pieces.append(PromptScores(1, logprobs, [_top(entry, count) for entry in entries] if count else []))
    return pieces


def beam_deltas(result: Any, request: Request, criteria: StopCriteria, tokenizer: Tokenizer) -> list[ChoiceDelta]:
    """The best `n` beams. Each is judged and scored here, so one that ran on past an end id is cut there."""
    params = request.params
    beams: dict[tuple[int, ...], tuple[float, list[ChoiceDelta]]] = {}
    for output in result.outputs:
        text = TextStream(tokenizer, (), params.include_stop_str_in_output, params.skip_special_tokens, request.markup)
        beam = Choice(0, text)
        deltas = [beam.accept(each, criteria) for each in samples_of(output, 0, 0, params) if beam.finish is None]
        if beam.finish:  # the others were still running when the search was decided
            beams[tuple(beam.token_ids)] = beam.score / len(beam.token_ids) ** params.length_penalty, deltas
    if not beams:
        raise BatonError("TensorRT-LLM ended a beam search with no finished beam")
    best = sorted(beams.values(), key=lambda beam: -beam[0])[: params.n]
    return [
        replace(delta, index=index, score=score if delta.finish else None)
        for index, (score, deltas) in enumerate(best)
        for delta in deltas
    ]


def _newest(values: Any, count: int, what: str) -> Any:
    if (found := 0 if values is None else len(values)) < count:
        raise BatonError(f"TensorRT-LLM returned {what} for {found} of {count} tokens")
    return values[found - count :]


def _logprob(entry: Any, token_id: int) -> float:
    return float(entry[token_id].logprob if isinstance(entry, dict) else entry)


def _top(entry: dict[int, Any], count: int) -> TopLogprobs:
    """An entry also has the chosen token, even if that is not among the likeliest."""
    possible = [(i, each.logprob) for i, each in entry.items() if each.logprob > -math.inf]
    return dict(sorted(possible, key=lambda item: -item[1])[:count])


def _to_host(rows: Any) -> np.ndarray:
    return np.array(rows.float().cpu().numpy())
