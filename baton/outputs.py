"""The pieces in which a reply travels from a worker to a client, and the whole reply that they add up to."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import chain
from typing import Any, Literal, NamedTuple, NoReturn, cast

import numpy as np

from baton.chat import Message, ToolCall
from baton.concurrency import LONG, SHORT

TopLogprobs = dict[int, float]  # token id -> logprob, likeliest first

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


@dataclass(frozen=True)
class ModelInfo:
    model: str
    vocab_size: int
    max_model_len: int
    end_ids: frozenset[int]
    # The following fields can change while the model stays the same, so they are not compared.
    weights_version: str = field(default="", compare=False)
    weights_digest: str = field(default="", compare=False)  # it covers the arithmetic too; "" if unknown
    adapters: dict[str, str] = field(default_factory=dict, compare=False)  # each adapter's digest, by its name
    settings_digest: str = field(default="", compare=False)  # it covers the other settings that decide a reply
    arithmetic: dict[str, str] = field(default_factory=dict, compare=False)  # what else decides the logits, by name
    # Programs build this class by position, so later fields come last.
    takes_images: bool = False


class FinishReason(Enum):
    END_ID = 1
    LENGTH = 2
    STOP_WORDS = 3
    ABORT = 4  # a weight update or a sleep did not wait for the reply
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
    weights_changes: tuple[WeightsChange, ...] = ()  # only a delta with a `finish` has them


@dataclass(frozen=True)
class PromptScores:
    """The logprobs of a prompt's tokens, from `position` on."""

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
    """A stage of a request. Its times are in seconds since the router took the request."""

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
NumberedPieces = list[tuple[int, Piece]]  # a call may have several requests, and each piece has the number of its own


def as_text_delta(batch: NumberedPieces) -> ChoiceDelta | None:
    """Return the pieces as one delta, if they only add a little text to the middle of one choice. Else return None.

    Nearly every chunk of a stream is like that, so the front doors have a quick way to send such a delta.
    """
    number, first = batch[0]
    if type(first) is not ChoiceDelta or not first.position or first.finish or first.logprobs:
        return None
    if len(batch) == 1:
        return first if len(first.token_ids) <= SHORT else None
    token_ids: list[int] = []
    texts = []
    for other_number, piece in batch:
        if type(piece) is not ChoiceDelta or other_number != number or piece.index != first.index or piece.finish:
            return None
        token_ids += piece.token_ids
        texts.append(piece.text)
        if len(token_ids) > SHORT:
            return None
    return ChoiceDelta(first.index, first.position, token_ids, "".join(texts))


def estimate_size(pieces: Iterable[Piece]) -> int:
    """Return a size for `run_sized` that reflects how long it takes to render these pieces.

    A piece and a logprob count as 1 each. Ids and tensors are rendered in bulk, so many of their numbers count as 1.
    """
    total = 0
    for piece in pieces:
        if isinstance(piece, ChoiceDelta | PromptScores):
            num_alternatives = len(piece.top_logprobs[0]) if piece.top_logprobs else 0
            total += 1 + len(piece.logprobs) * (1 + num_alternatives)
        if isinstance(piece, ChoiceDelta):
            total += len(piece.token_ids) // 16
        elif isinstance(piece, LogitRows):
            total += piece.rows.size // 64
        elif isinstance(piece, RoutedExperts):
            total += piece.experts.size // 64
        if total > LONG:  # counting them all would itself hold up the event loop
            break
    return total


def is_object(text: str) -> bool:
    """Tell whether a call's arguments are complete. Those of a streamed call that broke off never are."""
    try:
        return isinstance(json.loads(text, parse_constant=_refuse_constant), dict)
    except (ValueError, RecursionError):
        return False


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _join_calls(parts: list[ToolCall]) -> list[ToolCall]:
    """Join the streamed parts of calls. A part without an id has more of the arguments of the call before it."""
    calls: list[tuple[ToolCall, list[str]]] = []
    for part in parts:
        if "id" in part or not calls:
            calls.append((part, []))
        calls[-1][1].append(part["function"]["arguments"])
    return [{**first, "function": {**first["function"], "arguments": "".join(texts)}} for first, texts in calls]


def _join_messages(messages: list[Message]) -> Message:
    stretches: dict[str, list[Any]] = {}
    for message in messages:
        for key, value in message.items():
            stretches.setdefault(key, []).append(value)
    joined: dict[str, Any] = {
        key: "".join(values) if isinstance(values[0], str) else list(chain.from_iterable(values))
        for key, values in stretches.items()
    }
    if "tool_calls" in joined:
        joined["tool_calls"] = _join_calls(joined["tool_calls"])
    return cast(Message, joined)


def _join_choice(deltas: list[ChoiceDelta]) -> ChoiceDelta:
    """Join consecutive deltas of one choice. Adding them up one by one would copy the text over and over."""
    last = deltas[-1]
    if len(deltas) == 1:
        return last
    messages = [each.message for each in deltas if each.message is not None]
    return ChoiceDelta(
        index=last.index,
        position=deltas[0].position,
        token_ids=[token_id for each in deltas for token_id in each.token_ids],
        text="".join([each.text for each in deltas]),
        logprobs=[logprob for each in deltas for logprob in each.logprobs],
        top_logprobs=[top for each in deltas for top in each.top_logprobs],
        finish=last.finish,
        score=last.score,
        message=_join_messages(messages) if messages else None,
        weights_changes=last.weights_changes,
    )


def join_deltas(pieces: Iterable[Piece]) -> list[Piece]:
    """Return the same pieces, with each choice's deltas joined into one. Routed experts move to the front.

    A joined delta takes the place of the choice's first. Without the move, its finish could overtake those experts.
    """
    routes: list[Piece] = []
    others: list[Piece | list[ChoiceDelta]] = []
    choices: dict[int, list[ChoiceDelta]] = {}
    for piece in pieces:
        if isinstance(piece, RoutedExperts):
            routes.append(piece)
        elif not isinstance(piece, ChoiceDelta):
            others.append(piece)
        elif piece.index in choices:
            choices[piece.index].append(piece)
        else:
            choices[piece.index] = [piece]
            others.append(choices[piece.index])
    return routes + [_join_choice(each) if isinstance(each, list) else each for each in others]


def as_unstreamed(message: Message) -> Message:
    """Turn a joined stream into the message of a whole reply: it has only finished calls, and they have no index."""
    whole = message.copy()
    calls = [call.copy() for call in whole.pop("tool_calls", ()) if is_object(call["function"]["arguments"])]
    for call in calls:
        del call["index"]
    if calls:
        whole["tool_calls"] = calls
    return whole


@dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    index: int
    text: str = ""
    message: Message = field(default_factory=Message)  # in a chat, this is `text` after it has been parsed
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    generation_logits: np.ndarray | None = None  # [tokens, vocabulary]
    routed_experts: np.ndarray | None = None  # [all its tokens but the last, layers with experts, top k]
    finish_reason: FinishLabel | None = None
    stop_reason: int | str | tuple[int, ...] | None = None
    score: float | None = None
    weights_changes: tuple[WeightsChange, ...] = ()  # the usage has the version that drew the first token


@dataclass(frozen=True, kw_only=True)
class RequestOutput:
    """A whole reply or, in a stream, what is new."""

    request_id: str
    outputs: list[CompletionOutput]
    prompt_logprobs: list[float]  # from the prompt's second token on
    prompt_top_logprobs: list[TopLogprobs]
    prompt_routed_experts: np.ndarray | None
    context_logits: np.ndarray | None  # [prompt tokens, vocabulary]
    usage: Usage | None  # once the reply is complete


def _output_of(delta: ChoiceDelta) -> CompletionOutput:
    return CompletionOutput(
        index=delta.index,
        text=delta.text,
        message=delta.message or {},
        token_ids=delta.token_ids,
        logprobs=delta.logprobs,
        top_logprobs=delta.top_logprobs,
        finish_reason=delta.finish.label if delta.finish else None,
        stop_reason=delta.finish.stop_reason if delta.finish else None,
        score=delta.score,
        weights_changes=delta.weights_changes,
    )


def collect(request_id: str, pieces: Iterable[Piece]) -> RequestOutput:
    """Add pieces up to the output that the Python clients return."""
    outputs: dict[int, CompletionOutput] = {}
    scores: list[PromptScores] = []
    logits: dict[int | None, list[np.ndarray]] = {}
    routes: dict[int | None, list[np.ndarray]] = {}
    usage = None
    for piece in join_deltas(pieces):
        match piece:
            case ChoiceDelta():
                outputs[piece.index] = _output_of(piece)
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
                outputs[choice] = replace(outputs.get(choice) or CompletionOutput(index=choice), **whole)
    return RequestOutput(
        request_id=request_id,
        outputs=[outputs[index] for index in sorted(outputs)],
        prompt_logprobs=[logprob for part in scores for logprob in part.logprobs],
        prompt_top_logprobs=[top for part in scores for top in part.top_logprobs],
        context_logits=np.concatenate(logits[None]) if None in logits else None,
        usage=usage,
        prompt_routed_experts=np.concatenate(routes[None]) if None in routes else None,
    )
