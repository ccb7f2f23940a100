"""Text and token ids.

Generated text is decoded from each token's own bytes. So it does not depend on what came before (a
SentencePiece token keeps its leading space), a stream waits only for the rest of a character, and a
beam forks by copying a few fields.
"""

import codecs
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
_SPELLED_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(_HIDDEN)}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, serialized: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(serialized)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        decoder = json.loads(serialized)["decoder"] or {"type": None}
        self._decoders = {each["type"] for each in decoder.get("decoders", [decoder])}
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = {i for i, token in added.items() if token.special}
        self.added_ids: dict[str, int] = {token.content: i for i, token in added.items()}  # special or not
        self._bytes: dict[int, bytes] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        """A whole text from its start, special tokens included."""
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=False))

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. An id that only the model knows adds nothing."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(self._tokenizer.id_to_token(token_id) or "")
        return self._bytes[token_id]

    def _spell(self, token: str) -> bytes:
        if "ByteLevel" in self._decoders and all(char in _SPELLED_BYTES for char in token):
            return bytes(_SPELLED_BYTES[char] for char in token)
        if "ByteFallback" in self._decoders and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if self._tokenizer.decoder is None:
            return f" {token}".encode() if token else b""
        return str(self._tokenizer.decoder.decode(["a", token])).removeprefix("a").encode()


@dataclass
class TextStream:
    """One sequence's generated text, cut at the first stop string."""

    tokenizer: Tokenizer
    stops: Sequence[str] = ()
    include_stop: bool = False
    skip_special: bool = True
    _half_character: bytes = b""
    _unsent: str = ""

    def push(self, token_id: int, may_stop: bool = True) -> str | None:
        """Add a token. Returns the stop string that it completes, if any."""
        if self.skip_special and token_id in self.tokenizer.special_ids:
            return None
        data = self._half_character + self.tokenizer.token_bytes(token_id)
        text, used = codecs.utf_8_decode(data, "replace", False)
        seen = len(self._unsent)
        self._half_character = data[used:]
        self._unsent += text
        if not (may_stop and self.stops):
            return None
        found = [(self._unsent.find(stop, max(seen - len(stop) + 1, 0)), stop) for stop in self.stops]
        start, stop = min((match for match in found if match[0] >= 0), default=(0, None))
        if stop is not None:
            self._half_character = b""
            self._unsent = self._unsent[: start + len(stop) * self.include_stop]
        return stop

    def take(self, final: bool) -> str:
        """The text that can be sent: all of it at the end, and until then all that cannot start a stop string."""
        text = self._unsent
        if final:
            text += self._half_character.decode(errors="replace")
            self._half_character = b""
        cut = len(text)
        if self.stops and not final:
            cut = next((i for i in range(cut) if self._starts_a_stop(text[i:])), cut)
        self._unsent = text[cut:]
        return text[:cut]

    def _starts_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self.stops)
