"""The one judge of whether a token ends its sequence."""

from dataclasses import dataclass

from baton.outputs import Finish, FinishReason
from baton.requests.builder import Request
from baton.requests.text import TextStream


@dataclass(frozen=True)
class StopCriteria:
    end_ids: frozenset[int]
    max_tokens: int | None
    min_tokens: int
    stop_sequences: tuple[list[int], ...]

    @classmethod
    def of(cls, request: Request, model_end_ids: frozenset[int], max_model_len: int | None) -> "StopCriteria":
        params = request.params
        return cls(
            end_ids=frozenset(params.stop_token_ids).union(() if params.ignore_eos else model_end_ids),
            max_tokens=params.max_tokens if max_model_len is None else request.max_new_tokens(max_model_len),
            min_tokens=params.min_tokens,
            stop_sequences=tuple(map(list, params.stop_token_sequences)),
        )

    def judge(self, token_ids: list[int], text: TextStream) -> Finish | None:
        """Judge the newest generated token, and add it to the text. A handed-off token is like any other."""
        token_id = token_ids[-1]
        if token_id in self.end_ids:
            if finish := _stop_at_end(text):
                return finish
            if text.include_stop:
                text.push(token_id, may_stop=False)
            return Finish(FinishReason.END_ID, token_id)
        may_stop = len(token_ids) >= self.min_tokens
        # A stop string is cut from the text, so it counts even on the last allowed token.
        if (stop := text.push(token_id, may_stop)) is not None:
            return Finish(FinishReason.STOP_WORDS, stop)
        if self.max_tokens is not None and len(token_ids) >= self.max_tokens:
            return _stop_at_end(text) or Finish(FinishReason.LENGTH)
        for sequence in self.stop_sequences if may_stop else ():
            if token_ids[-len(sequence) :] == sequence:
                return _stop_at_end(text) or Finish(FinishReason.STOP_WORDS, tuple(sequence))
        return None


def _stop_at_end(text: TextStream) -> Finish | None:
    """A stop string that waited to see whether a call follows takes effect when the text ends."""
    stop = text.end()
    return None if stop is None else Finish(FinishReason.STOP_WORDS, stop)
