"""Converts Baton's values to its protobuf messages and back, so that protobuf's types stop at each service's edge."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, fields, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
from google.protobuf.message import Message as ProtoMessage

from baton.chat import Chat, Message, NamedTool
from baton.checks import MAX_LOGIT_BYTES
from baton.config.arithmetic import Arithmetic
from baton.errors import InvalidRequestError
from baton.outputs import (
    ChoiceDelta,
    Finish,
    FinishReason,
    LogitRows,
    Piece,
    PromptScores,
    RoutedExperts,
    Sample,
    Span,
    TopLogprobs,
    Usage,
    WeightsChange,
)
from baton.params import SamplingParams
from baton.requests.builder import Request
from baton.requests.images import ImageSpan
from baton.requests.markup import NO_MARKUP, Markup
from baton.requests.replies.forms import CALL_FORMS, THOUGHT_FORMS, Thinking
from baton.requests.replies.parser import ReplyFormat
from baton.requests.thoughts import ThoughtLimit
from baton.transport.images.parts import message_to_wire, with_parts_as_content
from baton.transport.tensors import FRAME_BYTES, TensorReader, new_floats, to_frames
from baton.v1 import inference_pb2 as pb
from baton.v1 import kv_pb2, workers_pb2

# These settings are enums on the wire. A value's number is its place in the list.
_ENUMS: dict[str, list[Any]] = {"early_stopping": [False, True, "never"], "logprobs_mode": ["raw", "processed"]}
_FORM_NAMES = {form: name for name, form in CALL_FORMS.items()}
_SLICE = 2**16  # so many items of a repeated field are copied at once
_TOKENS_PER_DELTA = 4096  # even with 20 alternatives for each token, such a delta is under 1 MiB
_TOKENS_PER_COLUMN_DELTA = 64  # a longer delta replays a reply, and travels with the other large output


def params_to_wire(params: SamplingParams) -> pb.SamplingParams:
    """Return a message with only the settings that were chosen, so that a server's defaults can fill the others."""
    given: dict[str, Any] = {}
    for name, value in vars(params).items():
        if value is getattr(SamplingParams, name) or not params.is_set(name):
            continue
        if name in _ENUMS:
            value = _ENUMS[name].index(value)
        elif name == "guided_decoding":
            value = asdict(value)
        elif name == "stop_token_sequences":
            value = [pb.TokenIds(ids=ids) for ids in value]
        given[name] = value
    return pb.SamplingParams(**given)


def _given(message: Any) -> dict[str, Any]:
    """Return the fields of a message that are set, as JSON would have them."""
    return {field.name: _plain(value) for field, value in message.ListFields()}


def _plain(value: Any) -> Any:
    if isinstance(value, bool | int | float | str | bytes):
        return value
    if isinstance(value, ProtoMessage):
        return _given(value)
    if isinstance(value, Mapping):
        return dict(value)
    return list(map(_given, value)) if isinstance(value[0], ProtoMessage) else to_list(value)


def to_list(values: Any) -> list[Any]:
    """Copy a repeated field a slice at a time. One copy of millions of items would keep the GIL from the streams."""
    return [each for start in range(0, len(values), _SLICE) for each in values[start : start + _SLICE]]


def params_from_wire(message: pb.SamplingParams) -> SamplingParams:
    given = _given(message)
    for name, values in _ENUMS.items():
        if name in given:
            if not 0 <= given[name] < len(values):
                raise InvalidRequestError(f"{name} has no value {given[name]}")
            given[name] = values[given[name]]
    given["stop_token_sequences"] = [list(each.ids) for each in message.stop_token_sequences]
    return SamplingParams(**given)


def chat_to_wire(chat: Chat, params: SamplingParams) -> pb.ChatRequest:
    given = {each.name: getattr(chat, each.name) for each in fields(chat) if each.name != "stands_in_for_images"}
    given["messages"] = [message_to_wire(message) for message in chat.messages]
    given["tools"] = [{"function": _function_to_wire(tool["function"])} for tool in chat.tools]
    given["chat_template_kwargs"] = json.dumps(chat.chat_template_kwargs) if chat.chat_template_kwargs else None
    if isinstance(chat.tool_choice, NamedTool):
        given["tool_name"] = given.pop("tool_choice").name
    return pb.ChatRequest(params=params_to_wire(params), **given)


def _function_to_wire(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"parameters": json.dumps(function["parameters"]) if "parameters" in function else None}


def chat_from_wire(message: pb.ChatRequest) -> Chat:
    given = {name: value for name, value in _given(message).items() if name not in ("params", "model", "resume")}
    messages = enumerate(given.get("messages", ()))
    given["messages"] = [with_parts_as_content(f"messages[{index}]", each) for index, each in messages] or None
    if "tool_name" in given:
        given["tool_choice"] = {"function": {"name": given.pop("tool_name")}}
    return Chat.parse(given)


def _message_from_wire(message: pb.ChatMessage) -> Message:
    given = _given(message)
    if message.prompt_token_ids:  # the two lists that go with these may be empty, and protobuf then drops them
        given.setdefault("generation_token_ids", [])
        given.setdefault("generation_log_probs", [])
    return cast(Message, given)


def request_to_wire(request: Request) -> workers_pb2.WorkerRequest:
    return workers_pb2.WorkerRequest(
        request_id=request.id,
        prompt_token_ids=request.prompt_ids,
        params=params_to_wire(request.params),
        markup=None if request.markup == NO_MARKUP else _markup_to_wire(request.markup),
        begun=request.begun,
        adapter=request.adapter,
        thought_limit=workers_pb2.ThoughtLimit(**vars(request.thought_limit)) if request.thought_limit else None,
        image_spans=[workers_pb2.ImageSpan(**span._asdict()) for span in request.image_spans],
    )


def request_from_wire(message: workers_pb2.WorkerRequest) -> Request:
    return Request(
        id=message.request_id,
        prompt_ids=list(message.prompt_token_ids),
        params=params_from_wire(message.params),
        markup=_markup_from_wire(message.markup) if message.HasField("markup") else NO_MARKUP,
        begun=message.begun,
        adapter=message.adapter,
        thought_limit=_limit_from_wire(message.thought_limit) if message.HasField("thought_limit") else None,
        image_spans=tuple(ImageSpan(at.start, at.num_rows, at.num_columns, at.digest) for at in message.image_spans),
    )


def _markup_to_wire(markup: Markup) -> workers_pb2.Markup:
    return workers_pb2.Markup(
        marker_ids=markup.marker_ids,
        content_stops=markup.content_stops,
        reply_format=_format_to_wire(markup.reply_format) if markup.reply_format else None,
    )


def _markup_from_wire(message: workers_pb2.Markup) -> Markup:
    return Markup(
        marker_ids=frozenset(message.marker_ids),
        content_stops=tuple(message.content_stops),
        reply_format=_format_from_wire(message.reply_format) if message.HasField("reply_format") else None,
    )


def _format_to_wire(reply_format: ReplyFormat) -> workers_pb2.ReplyFormat:
    """Leave out what only says how the router sends the calls."""
    message = workers_pb2.ReplyFormat(thinking=reply_format.thinking.name, thoughts_opener=reply_format.thoughts.opener)
    if form := reply_format.form:
        message.call_form = _FORM_NAMES[replace(form, needs_opener=False)]
        message.needs_opener = form.needs_opener
        message.functions = json.dumps(reply_format.functions, ensure_ascii=False, separators=(",", ":"))
    return message


def _format_from_wire(message: workers_pb2.ReplyFormat) -> ReplyFormat:
    reply_format = ReplyFormat(thinking=Thinking[message.thinking], thoughts=THOUGHT_FORMS[message.thoughts_opener])
    if not message.call_form:
        return reply_format
    form = replace(CALL_FORMS[message.call_form], needs_opener=message.needs_opener)
    return replace(reply_format, form=form, functions=json.loads(message.functions))


def _limit_from_wire(limit: workers_pb2.ThoughtLimit) -> ThoughtLimit:
    return ThoughtLimit(
        limit.num_tokens, limit.opener, limit.closer, tuple(limit.ending_ids), tuple(limit.reopening_ids)
    )


def arithmetic_to_wire(arithmetic: Arithmetic) -> kv_pb2.Arithmetic:
    return kv_pb2.Arithmetic(**vars(arithmetic))


def arithmetic_from_wire(message: kv_pb2.Arithmetic) -> Arithmetic:
    return Arithmetic(**{each.name: getattr(message, each.name) for each in fields(Arithmetic)})


def top_to_wire(top: TopLogprobs) -> pb.TopLogprobs:
    return pb.TopLogprobs(token_ids=top.keys(), logprobs=top.values())


def top_from_wire(message: pb.TopLogprobs) -> TopLogprobs:
    return dict(zip(message.token_ids, message.logprobs, strict=False))


def _optional(message: Any, name: str) -> Any:
    return getattr(message, name) if message.HasField(name) else None


def sample_to_wire(sample: Sample) -> workers_pb2.Sample:
    top = None if sample.top_logprobs is None else top_to_wire(sample.top_logprobs)
    return workers_pb2.Sample(
        choice=sample.choice, token_id=sample.token_id, logprob=sample.logprob, top_logprobs=top, score=sample.score
    )


def sample_from_wire(message: workers_pb2.Sample) -> Sample:
    top = top_from_wire(message.top_logprobs) if message.HasField("top_logprobs") else None
    return Sample(message.choice, message.token_id, _optional(message, "logprob"), top, _optional(message, "score"))


def _finish_to_wire(finish: Finish) -> pb.Finish:
    message = pb.Finish(reason=f"FINISH_REASON_{finish.reason.name}")
    match finish.stop_reason:
        case int(end_id):
            message.end_id = end_id
        case str(stop):
            message.stop_string = stop
        case tuple(ids):
            message.stop_token_sequence.ids.extend(ids)
    return message


def _finish_from_wire(message: pb.Finish) -> Finish:
    kind = message.WhichOneof("stop_reason")
    value = getattr(message, kind) if kind else None
    return Finish(FinishReason(message.reason), tuple(value.ids) if isinstance(value, pb.TokenIds) else value)


def _split(delta: ChoiceDelta) -> Iterator[ChoiceDelta]:
    """Cut a long delta into parts of bounded size. The last part has all of its text, and its finish."""
    for start in range(0, len(delta.token_ids), _TOKENS_PER_DELTA):
        stop = start + _TOKENS_PER_DELTA
        lists: dict[str, Any] = {}
        for name in ("token_ids", "logprobs", "top_logprobs"):
            values = getattr(delta, name)
            # A resumed reply's replayed tokens come first and may lack logprobs, so those belong to the last tokens.
            num_without = len(delta.token_ids) - len(values)
            lists[name] = values[max(start - num_without, 0) : max(stop - num_without, 0)]
        if stop < len(delta.token_ids):
            yield ChoiceDelta(delta.index, delta.position + start, **lists)
        else:
            yield replace(delta, position=delta.position + start, **lists)


def _delta_to_wire(delta: ChoiceDelta) -> pb.ChoiceDelta:
    message = pb.ChoiceDelta(index=delta.index, position=delta.position, token_ids=delta.token_ids, text=delta.text)
    if delta.logprobs:
        message.logprobs.extend(delta.logprobs)
        message.top_logprobs.extend(map(top_to_wire, delta.top_logprobs))
    if delta.finish:
        message.MergeFrom(pb.ChoiceDelta(finish=_finish_to_wire(delta.finish), score=delta.score))
        message.weights_changes.extend(pb.WeightsChange(**each._asdict()) for each in delta.weights_changes)
    if delta.message is not None:
        message.message.CopyFrom(pb.ChatMessage(**cast(dict[str, Any], delta.message)))
    return message


def _routes_to_wire(piece: RoutedExperts) -> Iterator[pb.RoutedExperts]:
    _, num_layers, top_k = piece.experts.shape
    count = FRAME_BYTES // (2 * num_layers * top_k)  # tokens in one message, at two bytes for an expert's number
    for at in range(0, len(piece.experts), count):
        experts = piece.experts[at : at + count].astype("<i2").tobytes()
        yield pb.RoutedExperts(
            choice=piece.choice, position=piece.position + at, num_layers=num_layers, top_k=top_k, experts=experts
        )


def _parts(pieces: Iterable[Piece]) -> Iterator[tuple[str, Any]]:
    """Yield messages of bounded size, each with the name of the field of `GenerateResponse` that it belongs in."""
    for piece in pieces:
        if isinstance(piece, ChoiceDelta):
            deltas = _split(piece) if len(piece.token_ids) > _TOKENS_PER_DELTA else (piece,)
            for delta in deltas:
                yield "choices", _delta_to_wire(delta)
        elif isinstance(piece, PromptScores):
            top = map(top_to_wire, piece.top_logprobs)
            yield "prompt_scores", pb.PromptScores(position=piece.position, logprobs=piece.logprobs, top_logprobs=top)
        elif isinstance(piece, LogitRows):
            for header, data in to_frames(piece.rows):
                frame = pb.TensorFrame(header=header, data=data)
                yield "logits", pb.LogitsFrame(choice=piece.choice, position=piece.position, frame=frame)
        elif isinstance(piece, RoutedExperts):
            yield from (("routed_experts", part) for part in _routes_to_wire(piece))
        else:
            yield "usage", pb.Usage(**asdict(piece))


def pieces_to_wire(pieces: Iterable[Piece], request_id: str = "") -> Iterator[pb.GenerateResponse]:
    """Pack pieces into as few messages as stay well below gRPC's limit of 4 MiB."""
    message = None
    size = 0
    for name, part in _parts(pieces):
        if message is None:
            message = pb.GenerateResponse(request_id=request_id)
            size = 0
        if name == "usage":
            message.usage.CopyFrom(part)
        else:
            getattr(message, name).append(part)
        size += part.ByteSize()
        if size >= FRAME_BYTES:
            yield message
            message = None
    if message is not None:
        yield message


class PieceReader:
    """Turns one stream's messages back into pieces."""

    @cached_property
    def _tensors(self) -> TensorReader:
        """Logits can span several messages. Few streams have any, so this is made when the first arrive."""
        return TensorReader(new_floats(MAX_LOGIT_BYTES))

    def read(self, message: pb.GenerateResponse) -> list[Piece]:
        pieces: list[Piece] = []
        for scores in message.prompt_scores:
            top = [top_from_wire(each) for each in scores.top_logprobs]
            pieces.append(PromptScores(scores.position, list(scores.logprobs), top))
        for part in message.logits:
            if (rows := self._tensors.add(part.frame)) is not None:
                pieces.append(LogitRows(_optional(part, "choice"), part.position, rows))
        for routes in message.routed_experts:
            experts = np.frombuffer(routes.experts, "<i2").reshape(-1, routes.num_layers, routes.top_k)
            pieces.append(RoutedExperts(_optional(routes, "choice"), routes.position, experts))
        for each in message.choices:
            delta = ChoiceDelta(each.index, each.position, each.token_ids[:], each.text)
            if each.logprobs:
                delta.logprobs = each.logprobs[:]
                delta.top_logprobs = list(map(top_from_wire, each.top_logprobs))
            if each.HasField("finish"):
                delta.finish = _finish_from_wire(each.finish)
                delta.score = _optional(each, "score")
                delta.weights_changes = tuple(
                    WeightsChange(at.position, at.weights_version) for at in each.weights_changes
                )
            if each.HasField("message"):
                delta.message = _message_from_wire(each.message)
            pieces.append(delta)
        if message.HasField("usage"):
            usage = message.usage
            counts = usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens
            timeline = tuple(Span(each.stage, each.worker, each.start_s, each.end_s) for each in usage.timeline)
            pieces.append(Usage(*counts, usage.seed, usage.weights_version, timeline))
        return pieces


def fits_columns(piece: Piece) -> bool:
    return type(piece) is ChoiceDelta and piece.finish is None and len(piece.token_ids) <= _TOKENS_PER_COLUMN_DELTA


def to_columns(stream_ids: list[int], deltas: list[ChoiceDelta]) -> workers_pb2.Deltas:
    """Pack a step's deltas. A message for each would cost both sides more than the rest of their work on a token."""
    return workers_pb2.Deltas(
        stream_ids=stream_ids,
        choices=[delta.index for delta in deltas],
        positions=[delta.position for delta in deltas],
        texts=[delta.text for delta in deltas],
        num_token_ids=[len(delta.token_ids) for delta in deltas],
        num_logprobs=[len(delta.logprobs) for delta in deltas],
        num_top_logprobs=[len(delta.top_logprobs) for delta in deltas],
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
        top_logprobs=[top_to_wire(top) for delta in deltas for top in delta.top_logprobs],
    )


def from_columns(columns: workers_pb2.Deltas) -> Iterator[tuple[int, ChoiceDelta]]:
    """Yield each delta with the id of its stream."""
    token_ids = columns.token_ids[:]  # a slice is a list, which is much quicker to read
    logprobs = columns.logprobs[:]
    tops = [top_from_wire(top) for top in columns.top_logprobs]
    token_at = logprob_at = top_at = 0
    for stream_id, choice, position, text, num_tokens, num_logprobs, num_tops in zip(
        columns.stream_ids[:],
        columns.choices[:],
        columns.positions[:],
        columns.texts[:],
        columns.num_token_ids[:],
        columns.num_logprobs[:],
        columns.num_top_logprobs[:],
        strict=True,
    ):
        delta = ChoiceDelta(choice, position, token_ids[token_at : token_at + num_tokens], text)
        token_at += num_tokens
        if num_logprobs:
            delta.logprobs = logprobs[logprob_at : logprob_at + num_logprobs]
            delta.top_logprobs = tops[top_at : top_at + num_tops]
            logprob_at += num_logprobs
            top_at += num_tops
        yield stream_id, delta
