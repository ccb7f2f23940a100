"""A custom tool takes plain text. The model calls it as a function of one string: {"input": "the text"}."""

import json
import re

from baton.router.http.replies import Json

INPUT_KEY = "input"

_OPENING = re.compile(rf'\s*\{{\s*"{INPUT_KEY}"\s*:\s*"')
_MAX_OPENING = 64  # characters, with any usual spacing
# Characters and whole escapes of a JSON string. The two escapes of a surrogate pair stay together.
_WHOLE_CHARACTERS = re.compile(
    r"""(?: [^"\\\x00-\x1f]+
          | \\["\\/bfnrt]
          | \\u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}
          | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4} )*""",
    re.VERBOSE,
)
_MAX_ESCAPE = len(r"\ud83d\ude00")


def parameters_of(grammar: Json) -> Json:
    """Give the parameters of the function that stands for a custom tool. `grammar` is the tool's, or is empty."""
    description = "The tool's whole input, as plain text."
    if "definition" in grammar:
        description += f" It must follow this {grammar.get('syntax', 'lark')} grammar:\n{grammar['definition']}"
    return {
        "type": "object",
        "properties": {INPUT_KEY: {"type": "string", "description": description}},
        "required": [INPUT_KEY],
        "additionalProperties": False,
    }


def input_of(arguments: str) -> str | None:
    """Give the tool's input, or None if the arguments are not one string. That string may have any key."""
    try:
        # Objects become tuples of pairs, so that a key that stands twice counts twice.
        parsed = json.loads(arguments, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return None
    if isinstance(parsed, tuple) and len(parsed) == 1 and isinstance(text := parsed[0][1], str):
        return text
    return None


class InputStream:
    """Reads the input while the arguments are still being written. If they have another form, it reads nothing."""

    def __init__(self) -> None:
        self.num_read = 0  # characters of the input
        self._held = ""
        self._is_in_string = False
        self._has_ended = False

    def add(self, text: str) -> str:
        """Take more of the arguments, and return more of the input."""
        if self._has_ended:
            return ""
        self._held += text
        if not self._is_in_string:
            if not (opening := _OPENING.match(self._held)):
                self._has_ended = len(self._held) > _MAX_OPENING
                return ""
            self._is_in_string = True
            self._held = self._held[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole  # it matches the empty string
        self._held = self._held[whole.end() :]
        self._has_ended = len(self._held) >= _MAX_ESCAPE  # then what is held is no escape that more text completes
        more: str = json.loads(f'"{whole[0]}"')
        self.num_read += len(more)
        return more
