"""The headers of gpt-oss's messages. The router and the worker both read them here, so they agree on the content.

A well-formed header is `<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>`. Most of
its parts are optional, and the models drop, double and reorder them.
"""

import re
from typing import NamedTuple

from baton.requests.markers import markers_of

BODY = "<|message|>"
FINAL = f"<|channel|>final{BODY}"
ENDS = ("<|end|>", "<|call|>", "<|return|>")
_CHANNELS = ("analysis", "commentary", "final")
# A message whose end was dropped ends where the next header starts.
BODY_ENDS = (*ENDS, "<|start|>assistant", *(f"<|channel|>{name}" for name in _CHANNELS))
MARKERS = {BODY, *ENDS, "<|start|>", "<|channel|>", "<|constrain|>"}

_STARTS = markers_of(BODY, "<|start|>", "<|channel|>", "<|constrain|>", "to=", "assistant", *_CHANNELS)
_CHANNEL = f"(?P<channel>{'|'.join(_CHANNELS)})"
_ROLE = re.compile(rf"\s*(?:<\|start\|>)*(?:assistant)?{_CHANNEL}?")
_PART = re.compile(
    rf"""\s*(?: <\|channel\|> \s* {_CHANNEL}?
              | <\|constrain\|> (?i:\s*json)?
              | <\|start\|> (?:assistant)?
              | to=(?P<recipient>[^\s<{{]*)
              | json(?=\s*\{{) )
        | [^\s<]{{1,24}} (?=<\|channel\|>|<\|constrain\|>|\ to=)  # a stray word""",
    re.VERBOSE,
)
_REST = re.compile(r"[^<{]{0,24}(?:<\|message\|>)")  # such as " json" or " code"
_LOOKAHEAD = 48  # letters: more than a stray word and the longest marker
MAX_LENGTH = 512  # a function's name has 128 letters at most


class Header(NamedTuple):
    length: int
    channel: str  # empty if it names none
    recipient: str  # such as "functions.save"; empty if it names none
    is_closed: bool  # by <|message|>


_NO_HEADER = Header(0, "", "", is_closed=False)


def read_header(text: str, final: bool) -> Header | None:
    """Read the header that the text starts with, if any. Return None while more text could change the answer."""
    final = final or len(text) >= MAX_LENGTH
    text = text[:MAX_LENGTH]
    if _STARTS.match(text.lstrip(), 0) is None:
        return _NO_HEADER
    role = _ROLE.match(text)
    assert role
    channel = role["channel"] or ""
    recipient = ""
    end = role.end()
    while part := _PART.match(text, end):
        channel = part["channel"] or channel
        recipient = part["recipient"] or recipient
        end = part.end()
    if rest := _REST.match(text, end):
        return Header(rest.end(), channel, recipient, is_closed=True)
    if not final and len(text[end:].lstrip()) < _LOOKAHEAD:
        return None
    if "<|" not in text[:end] and not recipient.startswith("functions."):
        return _NO_HEADER  # it is a text that starts with a word such as "finally"
    return Header(len(text) - len(text[end:].lstrip()), channel, recipient, is_closed=False)


def may_be_unfinished(text: str, header: Header) -> bool:
    """Tell whether the rest of a text that was cut may be more of its header, as in `<|channel|>fin`."""
    rest = text[header.length :].strip()
    if not header.length:
        return rest.startswith(("<", "to=")) and _STARTS.match(rest, 0) is not None and len(rest.split()) == 1
    return len(rest) < _LOOKAHEAD and len(rest.split()) <= 1
