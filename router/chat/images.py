"""Where a chat's images stand in its prompt.

All that fits turns to a template joins, moves and escapes texts. So an image travels through it as a *mark* in its
turn's text, which has the image's number. Only the template gets a list of parts, as transformers would give it. The
placeholders that the template writes then become marks again, and at last the text that the family's processor spells.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any, NamedTuple

from baton.chat import Chat
from baton.checks import FieldError
from baton.errors import InvalidRequestError
from baton.images.messages import Layout, Tile
from baton.requests.images import ImageSpan
from baton.router.chat.history import EarlierCall, Turn
from baton.router.chat.template import ChatTemplate
from baton.router.chat.turns import TurnWriter
from baton.router.images.families import ImageFamily

# It is half of a surrogate pair, which the checks on requests let no client send.
_EDGE = "\udbf1"
_MARK = re.compile(f"{_EDGE}([0-9]+){_EDGE}")

_ASKED: Turn = {"role": "user", "content": "question"}
_SHOWN = f"<before>{_EDGE}0{_EDGE}<after>"
_CALLING: Turn = {"role": "assistant", "content": "", "tool_calls": [EarlierCall("abcdefgh0", "probe", "{}", {})]}
_PROBES: dict[str, list[Turn]] = {
    "system": [{"role": "system", "content": _SHOWN}, _ASKED],
    "user": [{"role": "user", "content": _SHOWN}],
    "assistant": [_ASKED, {"role": "assistant", "content": _SHOWN}, _ASKED],
    "tool": [_ASKED, _CALLING, {"role": "tool", "tool_call_id": "abcdefgh0", "content": _SHOWN}],
}


class Prompt(NamedTuple):
    token_ids: list[int]
    spans: Sequence[ImageSpan] = ()


def with_marks(chat: Chat) -> Chat:
    """Return a chat whose contents are all texts. A mark has the index of its image in `chat.images`."""
    numbers = count()

    def marked(message: Any) -> Any:
        if not isinstance(message.get("content"), list):
            return message
        parts = (part if isinstance(part, str) else _mark(next(numbers)) for part in message["content"])
        return message | {"content": "".join(parts)}

    return replace(chat, messages=tuple(map(marked, chat.messages)))


def after_images(text: str) -> str:
    """Return the part of a turn's text that follows its last image."""
    return text.rpartition(_EDGE)[2]


class ImageWriter:
    """Writes images into the prompts of one template.

    Templates drop or refuse an image in some roles, as Qwen3.5's does in a system turn and Gemma 4's first did in a
    tool's result. The constructor finds those roles. Their turns keep a text, with the placeholder already in it.
    """

    def __init__(self, template: ChatTemplate, writer: TurnWriter, family: ImageFamily, token_id: int) -> None:
        self._template = template
        self._family = family
        self._token_id = token_id
        self._roles_with_parts = {role for role, turns in _PROBES.items() if self._writes_parts(writer, turns)}

    def render(self, variables: dict[str, Any]) -> str:
        """Run the template on turns with marks. If it has written each image once, the text has their marks again."""
        turns = variables["messages"]
        numbers = [number for turn in turns if _has_images(turn) for number in _MARK.findall(turn["content"])]
        if not numbers:
            return self._template.render(variables)
        fitted = [self._fitted(turn) if _has_images(turn) else turn for turn in turns]
        text = self._template.render(variables | {"messages": fitted})
        first, *others = text.split(self._family.placeholder)
        if len(others) != len(numbers):
            return text
        return first + "".join(_mark(number) + after for number, after in zip(numbers, others, strict=True))

    def spell(self, text: str, layouts: Sequence[Layout]) -> str:
        """Put the family's text in the place of each mark. Each tile is still a single token in that."""
        return _MARK.sub(lambda mark: self._family.spell(layouts[int(mark[1])]), text)

    def expand(self, start: Prompt, token_ids: list[int], tiles: Sequence[Tile]) -> Prompt:
        """Add the ids of a spelled text to the start of a prompt, and give each of its tiles all its tokens."""
        if token_ids.count(self._token_id) != len(tiles):
            raise InvalidRequestError("the chat template writes an image's token where the messages have no image")
        expanded = list(start.token_ids)
        spans = list(start.spans)
        done = 0
        for tile in tiles:
            at = token_ids.index(self._token_id, done)
            expanded += token_ids[done:at]
            spans.append(ImageSpan(len(expanded), tile.num_rows, tile.num_columns, tile.digest))
            expanded += [self._token_id] * tile.num_tokens
            done = at + 1
        return Prompt(expanded + token_ids[done:], spans)

    def match(self, chat: Chat, carrier: int, tiles: Sequence[Tile]) -> list[ImageSpan]:
        """Match the tiles before a turn that carries its prompt's ids to the runs of the image token in those ids.

        One such token by itself needs no tile, since the model may have generated it in an earlier turn.
        """
        spans: list[ImageSpan] = []
        has_stray_run = False
        for start, length in _runs(chat.messages[carrier]["prompt_token_ids"], self._token_id):
            tile = tiles[len(spans)] if len(spans) < len(tiles) else None
            if tile and tile.num_tokens == length:
                spans.append(ImageSpan(start, tile.num_rows, tile.num_columns, tile.digest))
            elif length > 1:
                has_stray_run = True
        if has_stray_run or len(spans) < len(tiles):
            name = f"messages[{carrier}].prompt_token_ids"
            raise FieldError(f"the image tokens in {name} do not match the images of the messages before it", name)
        return spans

    def _fitted(self, turn: Turn) -> Turn:
        if turn["role"] in self._roles_with_parts:
            return _with_parts(turn)
        before, after = self._family.frame
        return turn | {"content": _MARK.sub(before + self._family.placeholder + after, turn["content"])}

    def _writes_parts(self, writer: TurnWriter, turns: list[Turn]) -> bool:
        variables = writer.variables(turns, [])
        variables["messages"] = [_with_parts(turn) if _has_images(turn) else turn for turn in variables["messages"]]
        try:
            text = self._template.render(variables | {"add_generation_prompt": True})
        except InvalidRequestError:
            return False
        return all(text.count(each) == 1 for each in ("<before>", self._family.placeholder, "<after>"))


def check_marks(text: str, turns: Sequence[Turn]) -> None:
    """Refuse a rendered text unless it has each image of these turns once."""
    wanted = [number for turn in turns for number in _MARK.findall(turn["content"])]
    if sorted(_MARK.findall(text)) != sorted(wanted):
        raise InvalidRequestError("the chat template drops or repeats an image of these messages")


def check_has_no_image(prompt_ids: list[int], image_token_id: int) -> None:
    """Refuse a completion's prompt that has an image's tokens, since the model would read them without the pixels.

    One such token by itself is a plain token. A model may generate it, and a prompt of random ids may have it.
    """
    if image_token_id not in prompt_ids:
        return
    for start, length in _runs(prompt_ids, image_token_id):
        if length > 1:
            raise FieldError(
                f"prompt has an image's tokens from token {start} on, but a completion takes no images: send a chat",
                "prompt",
            )


def marked_tiles(text: str, layouts: Sequence[Layout]) -> list[Tile]:
    """Return the tiles of the images whose marks a text has, in the text's order."""
    return [tile for number in _MARK.findall(text) for tile in layouts[int(number)].tiles]


def _runs(token_ids: list[int], image_token_id: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the length of each run of the image token."""
    start = 0
    for is_image, run in groupby(token_ids, key=lambda each: each == image_token_id):
        length = len(list(run))
        if is_image:
            yield start, length
        start += length


def _mark(number: int | str) -> str:
    return f"{_EDGE}{number}{_EDGE}"


def _has_images(turn: Turn) -> bool:
    return isinstance(turn["content"], str) and _EDGE in turn["content"]


def _with_parts(turn: Turn) -> Turn:
    parts = []
    for at, text in enumerate(_MARK.split(turn["content"])):
        if at % 2:  # every second item is a mark's number
            parts.append({"type": "image"})
        elif text:
            parts.append({"type": "text", "text": text})
    return turn | {"content": parts}
