"""The building blocks of a reply's grammar, in llguidance's Lark: fixed texts, free texts and JSON."""

import json
import re
from collections.abc import Mapping

from baton.errors import InvalidRequestError
from baton.requests.replies.forms import DSML, MARKER
from baton.requests.replies.parameters import Schema
from baton.router.chat.schemas import with_options

ANYTHING = "/(?s:.*)/"

# JSON gets one fixed style, because with free whitespace a model can pad a value for ever.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A marker is looked for only where it has no DSML in it, since that is a token by itself.
_TOKEN = re.compile(f"({DSML}|(?!</?{DSML})(?:{MARKER.pattern[1:-1]}))")


def json_value(schema: Schema) -> str:
    return "%json " + json.dumps(with_options(schema, _STYLE), ensure_ascii=False)


def quoted(text: str) -> str:
    """Return the expression for a text in which nothing is an added token."""
    return json.dumps(text, ensure_ascii=False)


def not_enforced(keyword: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f'{reason}, so their {keyword} cannot be enforced: give the tool "strict": false')


class Rules:
    """The rules of one grammar. Its methods return expressions, and keep the rules that those need."""

    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self.bodies: dict[str, str] = {}  # by the rule's name
        self._added_ids = added_ids

    def token_in(self, marker: str) -> str | None:
        """Return the added token that a marker is or has in it, if there is one."""
        token = DSML if DSML in marker else marker
        return token if token in self._added_ids else None

    def literal(self, text: str) -> str:
        """Return the expression for a fixed text. It names added tokens by their ids, as llguidance requires."""
        written = [""]  # texts and tokens alternate in it
        for part in _TOKEN.split(text):
            if part in self._added_ids:
                written += [f"<[{self._added_ids[part]}]>", ""]
            else:
                written[-1] += part
        return " ".join(part if at % 2 else quoted(part) for at, part in enumerate(written) if part)

    def text_without(self, *markers: str) -> str:
        """Return the expression for a text that is not empty, and has neither these markers nor their tokens."""
        return f"/(?s:.+)/ & {_lacking(*(self.token_in(marker) or marker for marker in markers))}"

    def text_until(self, name: str, marker: str) -> str:
        """Return the expression for any text and then the marker."""
        token = self.token_in(marker)
        if token is None:
            self.bodies[f"{name}[lazy]"] = f"{ANYTHING} {self.literal(marker)}"
            return name
        if not marker.startswith(token):
            return self._then_token(name.upper(), ANYTHING, marker, token)
        self.bodies[name.upper()] = self.text_without(marker)
        return f"{name.upper()}? {self.literal(marker)}"

    def unescaped_string(self, schema: Schema, end: str, strict: bool) -> str:
        """Return the expression for a string that is written as it is, and for the marker that ends it."""
        if strict and (asked := schema.keys() & {"pattern", "format"}):
            raise not_enforced(min(asked), "this model writes strings without JSON's quotes")
        least, most = (schema[key] if type(schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
        if not least and most == "":
            return self.text_until("value", end.strip())
        name = f"VALUE_{least}_{most}".replace("-", "_")
        text = f"/(?s:.{{{least or 0},{most}}})/"
        if token := self.token_in(end):
            return self._then_token(name, text, end, token)
        self.bodies[name] = f"({text} & {_lacking(end.strip())}) {quoted(end)}"
        return name

    def _then_token(self, name: str, text: str, marker: str, token: str) -> str:
        """Return the expression for a text and then a marker that has an added token.

        The lexer never goes back, so the marker's characters before that token must be in one lexeme with the text.
        """
        lead = marker.partition(token)[0]
        self.bodies[name] = f"({text} {quoted(lead) if lead else ''}) & {_lacking(token)}"
        return f"{name} {self.literal(marker.removeprefix(lead))}"


def _lacking(*texts: str) -> str:
    return f"~({ANYTHING} ({' | '.join(map(quoted, texts))}) {ANYTHING})"
