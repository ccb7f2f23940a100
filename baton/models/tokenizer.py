"""Text and token ids.

Generated text is decoded from each token's own bytes. So it does not depend on what came before (a
SentencePiece token keeps its leading space), a stream waits only for the rest of a character, and a
beam forks by copying a few fields.
"""

import json
import re
from collections.abc import Sequence
from itertools import zip_longest

import tokenizers

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
_SPELLED_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(_HIDDEN)}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# It would leave a token's spaces out of its offsets, and changes no id.
_TRIMMING = re.compile(r'"trim_offsets":\s*true')


class Tokenizer:
    def __init__(self, serialized: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(_TRIMMING.sub('"trim_offsets": false', serialized))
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

    def starts(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each of a text's tokens starts in it. One that the tokenizer adds, such as BOS, takes no room."""
        starts = []
        last_end = 0
        encoding = self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        spans = encoding.offsets
        for token_id, (start, end), following in zip_longest(encoding.ids, spans, spans[1:]):
            starts.append(max(start, last_end))
            is_added_space = (
                following and start <= following[0] < end <= following[1] and self.token_bytes(token_id) == b" "
            )
            if not is_added_space:  # that one has the span of the letter after it
                last_end = max(end, last_end)
        return starts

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
