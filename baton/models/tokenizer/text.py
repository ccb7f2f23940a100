"""Text and token ids.

Generated text is decoded from each token's own bytes. So it does not depend on what came before (a
SentencePiece token keeps its leading space), a stream waits only for the rest of a character, and a
beam forks by copying a few fields.
"""

import codecs
import json
import re
import uuid
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest

import tokenizers

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
# Byte-level BPE spells a visible Latin-1 byte as itself, and the others as the characters from U+0100 on.
SPELLED_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + i): byte for i, byte in enumerate(_HIDDEN)}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# It would leave a token's spaces out of its offsets, and changes no id.
_TRIMMING = re.compile(r'"trim_offsets":\s*true')


class Tokenizer:
    def __init__(self, serialized: str) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_str(_TRIMMING.sub('"trim_offsets": false', serialized))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        decoding = self._tokenizer.decoder  # its state is its part of the file, which is far quicker to parse
        decoder = json.loads(decoding.__getstate__()) if decoding else {"type": None}
        self._decoders = {each["type"] for each in decoder.get("decoders", [decoder])}
        added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = {i for i, token in added.items() if token.special}
        self.added_ids: dict[str, int] = {token.content: i for i, token in added.items()}  # special or not
        self._added = {i: token.content for i, token in added.items()}
        # These are looked for after the text is normalized, so other characters can spell them too.
        self.normalized_ids = {i for i, token in added.items() if token.normalized and self._tokenizer.normalizer}
        self._bytes: dict[int, bytes] = {}

        # This twin shares the vocabulary. Its two added tokens stand for the one that came before a text. Some
        # normalizers put a space after a token that is found before they run, and none after one that is found later.
        self._text_only = tokenizers.Tokenizer(self._tokenizer.model)
        self._text_only.normalizer = self._tokenizer.normalizer
        self._text_only.pre_tokenizer = self._tokenizer.pre_tokenizer
        self._stand_in = uuid.uuid4().hex
        self._normalized_stand_in = uuid.uuid4().hex
        self._text_only.add_special_tokens([self._stand_in])
        self._text_only.add_tokens([tokenizers.AddedToken(self._normalized_stand_in, normalized=True)])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def encode_escaped(self, text: str, escapes: Sequence[int], marker_ids: Collection[int]) -> list[int]:
        """Tokenize a text in which some spellings of added tokens are ordinary text.

        A token of `marker_ids` is not used where one of the sorted positions in `escapes` lies inside it, or where the
        text only normalizes to it. With an escape at 5, `<s>a<s>b</s>` is `<s>`, the text `a<s>b`, and `</s>`.
        """
        encoding = self._tokenizer.encode_batch([text], add_special_tokens=False)[0]
        found = encoding.ids
        token_ids: list[int] = []
        # A stretch is the text between two added tokens that stay. The tokenizer reads each stretch by itself.
        first_token = 0
        first_character = 0
        has_escaped_marker = False
        for at, (token_id, (start, end)) in enumerate(zip(found, encoding.offsets, strict=True)):
            if token_id not in self._added:
                continue
            is_escaped = bisect_right(escapes, start) < bisect_right(escapes, end - 1)
            if token_id in marker_ids and (is_escaped or self._added[token_id] not in text[start:end]):
                has_escaped_marker = True
                continue
            if has_escaped_marker:
                token_ids += self._encode_as_text(text[first_character:start], token_ids, marker_ids)
                first_token = at
            token_ids += found[first_token : at + 1]
            first_token = at + 1
            first_character = end
            has_escaped_marker = False
        if has_escaped_marker:
            return token_ids + self._encode_as_text(text[first_character:], token_ids, marker_ids)
        return token_ids + found[first_token:]

    def _encode_as_text(self, stretch: str, earlier_ids: list[int], marker_ids: Collection[int]) -> list[int]:
        # Some tokenizers put a space before the start of a whole text, and nowhere else.
        before = ""
        if earlier_ids:
            before = self._normalized_stand_in if earlier_ids[-1] in self.normalized_ids else self._stand_in
        found = self._text_only.encode_batch_fast([before + stretch], add_special_tokens=False)[0].ids
        if before:
            del found[0]
        # A vocabulary may also hold a marker as one of its ordinary pieces. Then each character is a token.
        spelled = {
            token_id: [each.id for character in marker for each in self._tokenizer.model.tokenize(character)]
            for token_id in set(found)
            if token_id in marker_ids and (marker := self._added[token_id]) in stretch
        }
        return [each for token_id in found for each in spelled.get(token_id, (token_id,))]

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
        if "ByteLevel" in self._decoders and all(char in SPELLED_BYTES for char in token):
            return bytes(SPELLED_BYTES[char] for char in token)
        if "ByteFallback" in self._decoders and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        if self._tokenizer.decoder is None:
            return f" {token}".encode() if token else b""
        return str(self._tokenizer.decoder.decode(["a", token])).removeprefix("a").encode()


class TextCursor:
    """Counts the characters that tokens add to a text. A character counts in the token that has its first byte."""

    def __init__(self, tokenizer: Tokenizer, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._num_whole = start

    @property
    def offset(self) -> int:
        return self._num_whole + bool(self._decoder.getstate()[0])

    def advance(self, token_ids: Iterable[int], hidden: Collection[int] = ()) -> list[int]:
        """Add tokens, and return where each starts. Those in `hidden` add no text."""
        starts = []
        for token_id in token_ids:
            starts.append(self.offset)
            if token_id not in hidden:
                self._num_whole += len(self._decoder.decode(self._tokenizer.token_bytes(token_id)))
        return starts
