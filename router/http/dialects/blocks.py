"""What the replies of Responses and Messages share: they are a list of blocks, for thoughts, text and each call."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from baton.chat import Message
from baton.outputs import ChoiceDelta, Finish, NumberedPieces, Usage, WeightsChange, join_deltas
from baton.router.chat.reader import ChatRequest, MessageReader
from baton.router.http.dialects.requests import Translated
from baton.router.http.replies import Json, encode
from baton.router.intake.intake import Intake

Kind = Literal["thoughts", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # only a call has a name and an id
    call_id: str = ""
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.parts)


def parse_arguments(text: str) -> Any:
    """Read a call's arguments for a dialect that has them as an object. A number beyond a float stays a string."""
    return json.loads(text, parse_float=lambda digits: number if math.isfinite(number := float(digits)) else digits)


class BlockRenderer(ABC):
    """Owns one reply's blocks, and is a `sending.Renderer`. A subclass writes its dialect's events and its body."""

    names_events = True

    def __init__(self, translated: Translated, chat: ChatRequest, intake: Intake) -> None:
        self.streams: bool = translated.given.get("stream", False)
        self.requests = [chat.request]
        self._request = chat.request
        self._intake = intake
        self._reader = MessageReader(chat)
        self._blocks: list[Block] = []
        self._finish: Finish | None = None
        self._usage = Usage(len(chat.request.prompt_ids), 0, 0, chat.request.params.seed or 0)
        self._version: str | None = None
        self._changes: tuple[WeightsChange, ...] = ()

    @classmethod
    async def build(cls, intake: Intake, translated: Translated, size: int) -> Self:
        streams = translated.given.get("stream", False)
        chat = await intake.build_chat(translated.chat, translated.params, streams, size, translated.given.get("model"))
        return cls(translated, chat, intake)

    def whole(self, batch: NumberedPieces, versions: Sequence[str]) -> Json:
        for _ in self.events(batch, versions):
            pass
        return self._body()

    def events(self, batch: NumberedPieces, versions: Sequence[str]) -> Iterator[Json]:
        if self._version is None:
            self._version = versions[0]
            yield from self._first_events()
        for piece in self._reader.read(join_deltas(piece for _, piece in batch)):
            if isinstance(piece, Usage):
                self._usage = piece
            elif isinstance(piece, ChoiceDelta):
                yield from self._add(piece.message or {})
                self._finish = piece.finish
                self._changes = piece.weights_changes

    def text_events(self, delta: ChoiceDelta, version: str) -> str:
        message = self._reader.read_message(delta)
        if self._blocks and "tool_calls" not in message:
            block = self._blocks[-1]
            content = message["content"]
            thoughts = message.get("reasoning_content")
            if block.kind == "text" and content and not thoughts:
                block.parts.append(content)
                return self._encoded_delta(block, content)
            if block.kind == "thoughts" and thoughts and not content:
                block.parts.append(thoughts)
                return self._encoded_delta(block, thoughts)
        return "".join(f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in self._add(message))

    def last_events(self, versions: Sequence[str]) -> Iterator[Json]:
        if self._blocks:
            yield from self._closed(self._blocks[-1], is_last=True)
        yield from self._final_events()

    @property
    def _common_fields(self) -> Json:
        """Return the fields of a body that are the same in both dialects."""
        model = self._request.adapter_name or self._intake.info.model
        fields: Json = {"model": model, "seed": self._usage.seed, "weights_version": self._version}
        if self._changes:
            fields["weights_changes"] = [change._asdict() for change in self._changes]
        return fields

    def _add(self, message: Message) -> Iterator[Json]:
        """Add the next part of the message to the blocks, and yield the events that tell of it."""
        # The rest of an open call comes first, because a block that has been closed takes no more.
        calls = message.get("tool_calls", [])
        for call in (each for each in calls if "id" not in each):
            yield from self._write("call", call["function"]["arguments"])
        yield from self._write("thoughts", message.get("reasoning_content", ""))
        yield from self._write("text", message.get("content", ""))
        for call in (each for each in calls if "id" in each):
            yield from self._open(Block("call", len(self._blocks), call["function"]["name"], call["id"]))
            yield from self._write("call", call["function"]["arguments"])

    def _write(self, kind: Kind, text: str) -> Iterator[Json]:
        if not text:
            return
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._open(Block(kind, len(self._blocks)))
        self._blocks[-1].parts.append(text)
        yield from self._grew(self._blocks[-1], text)

    def _open(self, block: Block) -> Iterator[Json]:
        if self._blocks:
            yield from self._closed(self._blocks[-1], is_last=False)
        self._blocks.append(block)
        yield from self._opened(block)

    @abstractmethod
    def _body(self) -> Json:
        """Return the reply so far, as one object."""

    @abstractmethod
    def _first_events(self) -> Iterator[Json]:
        """Yield the events that open the stream."""

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]:
        """Yield the events for a new block, which is still empty."""

    @abstractmethod
    def _grew(self, block: Block, text: str) -> Iterator[Json]:
        """Yield the events for text that has been added to a block."""

    @abstractmethod
    def _encoded_delta(self, block: Block, text: str) -> str:
        """Return the event that `_grew` would yield for a block of text or thoughts, as it is sent."""

    @abstractmethod
    def _closed(self, block: Block, is_last: bool) -> Iterator[Json]:
        """Yield the events for a block that is complete."""

    @abstractmethod
    def _final_events(self) -> Iterator[Json]:
        """Yield the events that end a complete stream."""
