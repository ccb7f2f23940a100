"""Where each token starts in a text."""

import codecs
from collections.abc import Collection, Iterable

from baton.models.tokenizer import Tokenizer


class TextCursor:
    """Counts the characters that tokens add to a text. One counts in the token that has its first byte."""

    def __init__(self, tokenizer: Tokenizer, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._num_whole = start

    @property
    def offset(self) -> int:
        return self._num_whole + bool(self._decoder.getstate()[0])

    def advance(self, token_ids: Iterable[int], hidden: Collection[int] = ()) -> list[int]:
        """Returns where each token starts."""
        starts = []
        for token_id in token_ids:
            starts.append(self.offset)
            if token_id not in hidden:
                self._num_whole += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        return starts
