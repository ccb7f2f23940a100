"""The pieces that a reply travels in, and the whole that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, NamedTuple

import numpy as np

from baton.chat import Message, join_messages

TopLogprobs = dict[int, float]  # token id -> logprob, likeliest first

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


@dataclass(frozen=True)
class ModelInfo:
    model: str
    vocab_size: int
    max_model_len: int
    end_ids: frozenset[int]
    # These change while the model stays the same.
    weights_version: str = field(default="", compare=False)
    weights_digest: str = field(default="", compare=False)  # of the weights and the arithmetic, if a worker can tell
    adapters: dict[str, str] = field(default_factory=dict, compare=False)  # each name's digest
    settings_digest: str = field(default="", compare=False)  # of the server's other settings that decide a reply


class FinishReason(Enum):
    END_ID = 1
    LENGTH = 2
    STOP_WORDS = 3
    ABORT = 4  # by a weight update or sleep that did not wait
    TOOL_CALLS = 5  # a chat reply that called tools, and then stopped by itself


FinishLabel = Literal["stop", "length", "abort", "tool_calls"]
_LABELS: dict[FinishReason, FinishLabel] = {
    FinishReason.LENGTH: "length",
    FinishReason.ABORT: "abort",
    FinishReason.TOOL_CALLS: "tool_calls",
}


@dataclass(frozen=True)
class Finish:
    reason: FinishReason
    stop_reason: int | str | tuple[int, ...] | None = None  # the end id or the stop word

    @property
    def label(self) -> FinishLabel:
        return _LABELS.get(self.reason, "stop")


@dataclass(slots=True)
class Sample:
    """A token that was drawn, but not yet judged."""

    choice: int  # the choice or beam that it extends
    token_id: int
    logprob: float | None = None
    top_logprobs: TopLogprobs | None = None
    score: float | None = None  # a beam candidate's running score


class WeightsChange(NamedTuple):
    """From this position on, a choice's tokens were drawn by another version."""

    position: int
    weights_version: str


@dataclass(slots=True)
class ChoiceDelta:
    """The next tokens of one choice."""

    index: int
    position: int
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    finish: Finish | None = None
    score: float | None = None
    message: Message | None = None  # in a chat, what these tokens add to the assistant's message
    weights_changes: tuple[WeightsChange, ...] = ()  # with `finish`

    def extend(self, later: "ChoiceDelta") -> None:
        self.token_ids += later.token_ids
        self.text += later.text
        self.logprobs += later.logprobs
        self.top_logprobs += later.top_logprobs
        self.finish = later.finish
        self.score = later.score
        self.weights_changes = later.weights_changes
        if later.message is not None:
            self.message = join_messages(self.message or {}, later.message)


@dataclass(frozen=True)
class PromptScores:
    position: int
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]


@dataclass(frozen=True)
class LogitRows:
    choice: int | None  # None for the prompt's rows
    position: int
    rows: np.ndarray  # [rows, vocabulary]


@dataclass(frozen=True)
class RoutedExperts:
    choice: int | None  # None for the prompt's tokens
    position: int
    experts: np.ndarray  # [tokens, layers with experts, top k] of int16


@dataclass(frozen=True)
class Span:
    """A stage of a request, in seconds since the router took it."""

    stage: str  # queue, prefill, transfer or decode
    worker: str  # empty in the queue
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    seed: int
    weights_version: str = ""
    timeline: tuple[Span, ...] = ()


Piece = ChoiceDelta | PromptScores | LogitRows | RoutedExperts | Usage


def join_deltas(pieces: Iterable[Piece]) -> list[Piece]:
    """The same pieces, with each choice's deltas joined into one. Routed experts stay ahead of a choice's end."""
    routes: list[Piece] = []
    joined: list[Piece] = []
    choices: dict[int, ChoiceDelta] = {}
    for piece in pieces:
        if not isinstance(piece, ChoiceDelta):
            (routes if isinstance(piece, RoutedExperts) else joined).append(piece)
            continue
        if (whole := choices.get(piece.index)) is None:
            whole = choices[piece.index] = ChoiceDelta(piece.index, piece.position)
            joined.append(whole)
        whole.extend(piece)
    return routes + joined


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    finish_reason: FinishLabel | None = None
    stop_reason: int | str | tuple[int, ...] | None = None
    score: float | None = None
    generation_logits: np.ndarray | None = None  # [tokens, vocabulary]
    message: Message = field(default_factory=Message)  # of a chat; `text` has the same before it was parsed
    weights_changes: tuple[WeightsChange, ...] = ()  # the usage has the version that it began with
    routed_experts: np.ndarray | None = None  # [all its tokens but the last, layers with experts, top k]


@dataclass(frozen=True)
class RequestOutput:
    """A whole reply or, in a stream, what is new."""

    request_id: str
    outputs: list[CompletionOutput]
    prompt_logprobs: list[float]  # from the prompt's second token on
    prompt_top_logprobs: list[TopLogprobs]
    context_logits: np.ndarray | None  # [prompt tokens, vocabulary]
    usage: Usage | None  # once the reply is complete
    prompt_routed_experts: np.ndarray | None = None


def collect(request_id: str, pieces: Iterable[Piece]) -> RequestOutput:
    outputs: dict[int, CompletionOutput] = {}
    scores: list[PromptScores] = []
    logits: dict[int | None, list[np.ndarray]] = {}
    routes: dict[int | None, list[np.ndarray]] = {}
    usage = None
    for piece in join_deltas(pieces):
        match piece:
            case ChoiceDelta(index, _, token_ids, text, logprobs, top_logprobs, finish, score, message, changes):
                label, stop_reason = (finish.label, finish.stop_reason) if finish else (None, None)
                outputs[index] = CompletionOutput(
                    index,
                    text,
                    token_ids,
                    logprobs,
                    top_logprobs,
                    label,
                    stop_reason,
                    score,
                    None,
                    message or {},
                    changes,
                )
            case PromptScores():
                scores.append(piece)
            case LogitRows():
                logits.setdefault(piece.choice, []).append(piece.rows)
            case RoutedExperts():
                routes.setdefault(piece.choice, []).append(piece.experts)
            case Usage():
                usage = piece
    for name, by_choice in (("generation_logits", logits), ("routed_experts", routes)):
        for choice, rows in by_choice.items():
            if choice is not None:
                whole: dict[str, Any] = {name: np.concatenate(rows)}
                outputs[choice] = replace(outputs.get(choice) or CompletionOutput(choice), **whole)
    return RequestOutput(
        request_id=request_id,
        outputs=[outputs[index] for index in sorted(outputs)],
        prompt_logprobs=[logprob for part in scores for logprob in part.logprobs],
        prompt_top_logprobs=[top for part in scores for top in part.top_logprobs],
        context_logits=np.concatenate(logits[None]) if None in logits else None,
        usage=usage,
        prompt_routed_experts=np.concatenate(routes[None]) if None in routes else None,
    )
