"""The limit on a chat's thinking tokens. Like every constraint, it follows from a sequence's tokens alone."""

import codecs
from dataclasses import dataclass

from baton.models.tokenizer import Tokenizer

_OPENING_TOKENS = 8  # an opener and the whitespace before it take no more
_CHARACTER_TOKENS = 3  # that it can take to finish a character


@dataclass(frozen=True)
class ThoughtLimit:
    num_tokens: int
    opener: str  # empty if the prompt has opened the thoughts
    closer: str
    ending_ids: tuple[int, ...]  # what the model is made to write: the closer, with the whitespace around it
    reopening_ids: tuple[int, ...] = ()  # what it may then no longer write

    def forced(self, token_ids: list[int], num_prompt: int, tokenizer: Tokenizer) -> int | None:
        """Return the token that must come next, while thoughts that reached the limit are being ended."""
        num_over = len(token_ids) - num_prompt - self.num_tokens
        if not 0 <= num_over < _OPENING_TOKENS + _CHARACTER_TOKENS + len(self.ending_ids):
            return None
        generated = token_ids[num_prompt:]
        spelled = list(map(tokenizer.token_bytes, generated))
        opener = self.opener.encode()
        starts = range(min(_OPENING_TOKENS, len(generated)) + 1)
        start = next((at for at in starts if b"".join(spelled[:at]).lstrip().startswith(opener)), None)
        if start is None or (cut := start + self.num_tokens) > len(generated):
            return None
        for _ in range(_CHARACTER_TOKENS):
            if _ends_inside_a_character(b"".join(spelled[:cut])):
                cut += 1
        written = tuple(generated[cut:])
        if cut > len(generated) or self.closer.encode() in b"".join(spelled[start:cut]):
            return None
        is_ending = len(written) < len(self.ending_ids) and written == self.ending_ids[: len(written)]
        return self.ending_ids[len(written)] if is_ending else None

    def banned(self, token_ids: list[int], num_prompt: int) -> list[int]:
        """Return the token that would open more thoughts, once the limit is spent."""
        before = list(self.reopening_ids[:-1])
        is_spent = len(token_ids) - num_prompt >= self.num_tokens + len(self.reopening_ids)
        is_next = token_ids[len(token_ids) - len(before) :] == before
        return list(self.reopening_ids[-1:]) if is_spent and is_next else []


def _ends_inside_a_character(data: bytes) -> bool:
    return codecs.utf_8_decode(data[-4:], "replace", False)[1] < len(data[-4:])
