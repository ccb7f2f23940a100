"""Keeping a client's text from being read as the tokens that give a prompt its structure.

A template joins its own markers and the client's text into one string, in which `<|im_end|>` could be either's.
So the client's text is escaped before the template sees it. An escape goes inside each bracket, and
`a<|im_end|>` becomes `a<•|im_end|•>`. A marker with an escape inside it is then tokenized as ordinary text.

Every bracket is escaped, and not only those of whole markers, because a template can assemble a marker. One writes
`<KEY>` for each key of a schema, and another deletes `/think` from the middle of a message.
"""

import re
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate, groupby
from typing import Any

from baton.errors import ContextLengthError
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo
from baton.requests.builder import MAX_TOKENIZED, encode_prompt
from baton.requests.replies.forms import ANALYSIS, HARMONY, QWEN
from baton.router.chat.history import Turn
from baton.router.chat.template import ChatTemplate
from baton.router.chat.turns import TurnWriter

# It is half of a surrogate pair, which the checks on requests let no client send.
_ESCAPE = "\udbf0"
_SPELLED_ESCAPE = r"\udbf0"  # as `repr` and JSON in ASCII write it

_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")  # such as <think> or [INST], but no word and no run of spaces
_PUNCTUATION_AT_ENDS = re.compile(r"^\W+|\W+$")
_MAX_WORD_LENGTH = 128  # longer than the name of any marker
_SPLIT_AT = re.compile(r"""\.split\(['"]([^'"]+)['"]""")


class ReservedTokens:
    """The added tokens that only a template may write, for one template and one tokenizer.

    They are the special tokens, the end ids, those of images, and each other added tag that the template or its forms
    use, such as `<tool_response>`. The remaining added tokens, such as Gemma's `<table>`, are ordinary words.
    """

    def __init__(
        self,
        template: ChatTemplate,
        writer: TurnWriter,
        info: ModelInfo,
        tokenizer: Tokenizer,
        image_tokens: Collection[str] = (),
    ) -> None:
        self._info = info
        self._tokenizer = tokenizer
        special_ids = tokenizer.special_ids | info.end_ids | {tokenizer.added_ids[text] for text in image_tokens}
        of_forms = _markers_of_forms(writer)

        def is_used_tag(text: str) -> bool:
            is_used = text in template.source or text in of_forms or writer.frames_turns_with(text)
            return is_used and bool(_TAG.fullmatch(text))

        ids = {
            text: token_id
            for text, token_id in tokenizer.added_ids.items()
            if len(text.strip()) > 1 and (token_id in special_ids or is_used_tag(text))
        }
        self._ids = frozenset(ids.values())
        self.pattern = _any_of(ids)
        self.openers = {text[0] for text in ids if _is_punctuation(text[0])}
        self.closers = {text[-1] for text in ids if _is_punctuation(text[-1])}
        # A word that the template looks for, such as `type`, must reach it unchanged.
        self.names = {_PUNCTUATION_AT_ENDS.sub("", text) for text in ids} - template.words - {""}

        # A model writes some markers itself. They come back in an assistant's message, and are tokens again.
        of_replies = of_forms | (ids.keys() & _SPLIT_AT.findall(template.source))
        of_replies |= {text for text in ids if ids[text] not in special_ids and not writer.frames_turns_with(text)}
        of_replies -= {text for text in ids if ids[text] in info.end_ids}
        self.of_content = _any_of(of_replies)
        self.of_thoughts = _any_of(of_replies - {writer.thoughts.closer} if writer.thoughts else of_replies)

    def render(self, render: Callable[["Escaper | None"], str]) -> str:
        """Return the text of a prompt. It has escapes only if the client's text would otherwise make a marker.

        `render` runs the template, on text that it has passed through the escaper if it is given one.
        """
        escaper = Escaper(self)
        escaped = render(escaper)
        if not escaper.has_changed_text:
            return escaped
        escaped = escaped.replace(_SPELLED_ESCAPE, _ESCAPE)
        if escaper.has_met_marker:
            return escaped
        # An escape can mislead a template that looks into the text, so an innocent chat is rendered without any.
        plain = render(None)
        return plain if self.pattern.findall(plain) == self.pattern.findall(escaped) else escaped

    def encode(self, text: str, must_fit: bool) -> list[int]:
        """Tokenize the text that `render` returned, or a part of it."""
        parts = text.split(_ESCAPE)
        plain = "".join(parts)
        token_ids = encode_prompt(plain, False, self._info, self._tokenizer, must_fit)
        if len(parts) == 1 and not self._has_lookalike(plain, token_ids):
            return token_ids
        # `encode_prompt` has counted each marker as one token, but as text it may take one for each character.
        limit = max(MAX_TOKENIZED, self._info.max_model_len)
        if sum(map(len, self.pattern.findall(plain))) > limit:
            raise ContextLengthError(f"the prompt is too long: its special tokens may have {limit} characters in all")
        return self._tokenizer.encode_escaped(plain, list(accumulate(map(len, parts[:-1]))), self._ids)

    def _has_lookalike(self, text: str, token_ids: list[int]) -> bool:
        """Return whether the tokenizer's normalizer has made a marker of other characters, such as full-width ones."""
        if self._ids.isdisjoint(self._tokenizer.normalized_ids):
            return False
        return sum(map(self._ids.__contains__, token_ids)) > len(self.pattern.findall(text))


class Escaper:
    """Escapes the text of one request, and remembers what it has met."""

    def __init__(self, markers: ReservedTokens) -> None:
        self._markers = markers
        self.has_changed_text = False
        self.has_met_marker = False

    def turn(self, turn: Turn) -> Turn:
        escaped: Turn = {"role": turn["role"]}
        kept = {"content": self._markers.of_content, "reasoning_content": self._markers.of_thoughts}
        for key, value in turn.items():
            if turn["role"] == "assistant" and key in kept:
                escaped[key] = self._all_but(kept[key], value)
            elif key == "tool_calls":
                escaped[key] = [call._make(map(self.value, call)) for call in value]
            elif key != "role":
                escaped[key] = self.value(value)
        return escaped

    def fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Escape the values of an object whose keys are not the client's choice."""
        return {key: self.value(value) for key, value in fields.items()}

    def value(self, value: Any) -> Any:
        """Escape each string of a JSON value, its keys included."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, dict):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        return value

    def _all_but(self, kept: re.Pattern[str], text: str) -> str:
        parts = kept.split(text)
        parts[::2] = map(self._text, parts[::2])  # every second part is a marker that is kept
        return "".join(parts)

    def _text(self, text: str) -> str:
        markers = self._markers
        escaped = text.replace(_SPELLED_ESCAPE, _with_escape(_SPELLED_ESCAPE))
        if markers.pattern.search(text):
            self.has_met_marker = True
            escaped = markers.pattern.sub(lambda found: _with_escape(found[0]), escaped)  # some have no brackets
        elif len(word := text.strip()) <= _MAX_WORD_LENGTH and _PUNCTUATION_AT_ENDS.sub("", word) in markers.names:
            escaped = escaped.replace(word, _with_escape(word))  # the template may put both brackets around it
        for opener in markers.openers:
            escaped = escaped.replace(opener, opener + _ESCAPE)
        for closer in markers.closers:
            escaped = escaped.replace(closer, _ESCAPE + closer)
        if len(escaped) > len(text):
            self.has_changed_text = True
        return escaped


def _markers_of_forms(writer: TurnWriter) -> set[str]:
    """Return the markers of the model's calls and thoughts. Those of gpt-oss are left out, since they frame turns."""
    markers = set() if writer.form == HARMONY else set((writer.form or QWEN).tokens)
    if writer.thoughts and writer.thoughts != ANALYSIS:
        markers |= writer.thoughts.markers
    return markers


def _with_escape(text: str) -> str:
    return text[0] + _ESCAPE + text[1:]


def _is_punctuation(character: str) -> bool:
    return not (character.isalnum() or character.isspace())


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Return a pattern whose one group matches the longest of these texts."""
    return re.compile(f"({_as_trie(sorted(texts))})" if texts else "((?!))")


def _as_trie(texts: Iterable[str]) -> str:
    """Let sorted texts share their starts, so that a search does not try each of a thousand markers at every `<`.

    For example, `<a>`, `<ab>` and `<b>` give `<(?:a(?:b>|>)|b>)`.
    """
    branches = [
        re.escape(first) + _as_trie(text[1:] for text in group) if first else ""
        for first, group in groupby(texts, key=lambda text: text[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"
