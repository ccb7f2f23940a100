"""What a reply has delivered so far, so that no token is lost or comes twice when its source changes.

A source that takes a reply over starts each choice from its first token again, because text and tool calls are read
from the start. That is a new worker for a router, and a new router for a client. Both drop the repeated part here.
"""

import operator
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, cast

import numpy as np

from baton.chat import Message
from baton.errors import BatonError
from baton.outputs import ChoiceDelta, LogitRows, Piece, RoutedExperts


class _Text:
    """Counts the characters of one text, such as a choice's or a call's arguments."""

    def __init__(self) -> None:
        self.num_delivered = 0
        self.num_to_drop = 0

    def add(self, text: str) -> str:
        """Return the part of the text that is new."""
        new = text[self.num_to_drop :]
        self.num_to_drop -= len(text) - len(new)
        self.num_delivered += len(new)
        return new


class ChoiceTranscript:
    """All that one choice has delivered."""

    def __init__(self) -> None:
        self.token_ids = array("i")
        # Usually one for each token, or none. After a resumption without logprobs, only the later tokens have one.
        self.logprobs = array("d")
        self.is_finished = False
        self.num_logit_rows = 0
        self.num_routed_tokens = 0
        self._text = _Text()
        self._message_texts: defaultdict[object, _Text] = defaultdict(_Text)
        self._next_position = 0  # that the present source will send

    @property
    def is_source_behind(self) -> bool:
        """Tell whether the present source has yet to repeat some of the text."""
        return self._text.num_to_drop > 0

    def restart(self) -> None:
        self._next_position = 0
        for text in (self._text, *self._message_texts.values()):
            text.num_to_drop = text.num_delivered

    def add(self, delta: ChoiceDelta) -> ChoiceDelta | None:
        """Cut the delta down to what is new. Return None if that is nothing."""
        if delta.position != self._next_position or self.is_finished:
            raise BatonError(f"choice {delta.index} got a token out of turn, at position {delta.position}")
        self._next_position += len(delta.token_ids)
        is_repeat = delta.position < len(self.token_ids)
        if is_repeat:
            self._drop_repeated_tokens(delta)
        delta.text = self._text.add(delta.text)
        if delta.message is not None:
            delta.message = self._new_part_of(delta.message)
        if is_repeat and not (delta.token_ids or delta.text or delta.finish or any((delta.message or {}).values())):
            return None
        self.token_ids.extend(delta.token_ids)
        if delta.logprobs:
            self.logprobs.extend(delta.logprobs)
        self.is_finished = delta.finish is not None
        return delta

    def _drop_repeated_tokens(self, delta: ChoiceDelta) -> None:
        repeated = self.token_ids[delta.position : self._next_position].tolist()
        if delta.token_ids[: len(repeated)] != repeated:
            raise BatonError(f"choice {delta.index} cannot be recovered: its new source drew other tokens")
        delta.position = len(self.token_ids)
        delta.token_ids = delta.token_ids[len(repeated) :]
        # Repeated tokens may come without their logprobs, so these are counted from the end.
        delta.logprobs = _last(len(delta.token_ids), delta.logprobs)
        delta.top_logprobs = _last(len(delta.token_ids), delta.top_logprobs)

    def _new_part_of(self, message: Message) -> Message:
        texts = self._message_texts
        new: dict[str, Any] = dict(message)
        for key in new.keys() & {"role", "content", "reasoning_content"}:
            new[key] = texts[key].add(new[key])
            if not new[key] and key != "content":
                del new[key]
        calls = []
        for part in new.pop("tool_calls", ()):
            index = part["index"]
            arguments = texts["arguments", index].add(part["function"]["arguments"])
            is_new_call = texts["id", index].add(part.get("id", ""))
            if is_new_call:
                calls.append(part)
            elif arguments:
                calls.append({"index": index, "function": {"arguments": arguments}})
        if calls:
            new["tool_calls"] = calls
        return cast(Message, new)


class Transcript:
    """All that one request's reply has delivered, by choice."""

    def __init__(self) -> None:
        self.choices: defaultdict[int, ChoiceTranscript] = defaultdict(ChoiceTranscript)
        self._is_restarted = False

    @property
    def num_tokens(self) -> int:
        return sum(len(choice.token_ids) for choice in self.choices.values())

    def restart(self) -> None:
        """Get ready for a new source. The prompt's own pieces have been delivered, since they precede any token."""
        self._is_restarted = True
        for choice in self.choices.values():
            choice.restart()

    def add(self, piece: Piece) -> Piece | None:
        """Return the part of the piece that is new, or None if all of it has been delivered."""
        if isinstance(piece, ChoiceDelta):
            choice = self.choices[piece.index]
            return None if self._is_restarted and choice.is_finished else choice.add(piece)
        if isinstance(piece, LogitRows) and piece.choice is not None:
            choice = self.choices[piece.choice]
            rows = _rows_from(choice.num_logit_rows, piece.position, piece.rows)
            choice.num_logit_rows += len(rows)
            return replace(piece, position=choice.num_logit_rows - len(rows), rows=rows) if len(rows) else None
        if isinstance(piece, RoutedExperts) and piece.choice is not None:
            choice = self.choices[piece.choice]
            rows = _rows_from(choice.num_routed_tokens, piece.position, piece.experts)
            choice.num_routed_tokens += len(rows)
            return replace(piece, position=choice.num_routed_tokens - len(rows), experts=rows) if len(rows) else None
        return None if self._is_restarted else piece


def score_of(logprobs: Sequence[float]) -> float | None:
    """Add the logprobs one by one, as a worker does. `sum` rounds differently from Python 3.12 on."""
    return reduce(operator.add, logprobs) if logprobs else None


def _last(count: int, values: list[Any]) -> list[Any]:
    return values[max(len(values) - count, 0) :]


def _rows_from(position: int, first_position: int, rows: np.ndarray) -> np.ndarray:
    return rows[max(position - first_position, 0) :]
