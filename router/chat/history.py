"""The earlier turns of a chat: which result answers which call, the order of the turns, and the calls' ids."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from itertools import groupby
from typing import Any, NamedTuple

from baton import checks
from baton.chat import AnyMessage, ToolCall
from baton.checks import MAX_PROMPT_LENGTH
from baton.errors import InvalidRequestError

Turn = dict[str, Any]  # a message on its way to a template

SYSTEM_ROLES = ("system", "developer")

_TOOL_RESULT = "The call is done, and returned: {}\nWhat is the answer?"  # or a small model would call again
_OPENING: Turn = {"role": "user", "content": "Begin."}
_TEMPLATE_KEYS = ("role", "content", "reasoning_content", "name", "tool_calls", "tool_call_id")
_SHORT_ID_LENGTH = 9
_SHORT_ID = re.compile(f"[A-Za-z0-9]{{{_SHORT_ID_LENGTH}}}")


class EarlierCall(NamedTuple):
    id: str
    name: str
    text: str  # the arguments, as the client sent them
    arguments: dict[str, Any] | str  # the parsed text, or the text itself if it is no JSON object


class IdForm(Enum):
    """What a template, or the model that reads its prompts, needs of a call's id."""

    ANY = auto()
    PRESENT = auto()
    SHORT = auto()  # Mistral's nine letters and digits
    NUMBERED = auto()  # Kimi's `functions.NAME:NUMBER`, which is the only place that names the function


def turns_of(messages: Sequence[AnyMessage], id_form: IdForm) -> list[Turn]:
    """Return a turn for each message, with results in the order of their calls and ids in the template's form.

    Only results change places, and only with each other. Most templates write no ids, so a model can match
    results to calls by nothing but their order.
    """
    turns = list(map(_turn, messages))
    num_calls = 0
    for exchange in exchanges(turns):
        calls = [call for at in exchange for call in turns[at].get("tool_calls", ())]
        places = [at for at in exchange if turns[at]["role"] == "tool"]
        answered, strays = match_results(calls, [turns[at] for at in places])
        ids = [_call_id(call, num_calls + index, id_form) for index, call in enumerate(calls)]
        num_calls += len(calls)
        results = [_with_id(answered[index], ids[index], id_form) for index in sorted(answered)]
        results += [_with_stray_id(result, id_form) for result in strays]
        for at, result in zip(places, results, strict=True):
            turns[at] = result
        unused_ids = iter(ids)
        for at in exchange:
            if "tool_calls" in turns[at]:
                turns[at]["tool_calls"] = [call._replace(id=next(unused_ids)) for call in turns[at]["tool_calls"]]
    return turns


def exchanges(turns: Sequence[Turn]) -> Iterator[range]:
    """Divide turns into ranges: a run of the assistant's turns, and all that follows until it speaks again."""
    start = 0
    for at in range(1, len(turns)):
        if turns[at]["role"] == "assistant" and turns[at - 1]["role"] != "assistant":
            yield range(start, at)
            start = at
    yield range(start, len(turns))


def match_results(calls: Sequence[EarlierCall], results: Sequence[Turn]) -> tuple[dict[int, Turn], list[Turn]]:
    """Return each call's result by the call's index, and the results that are left over.

    A result belongs to the first open call that has its id. One whose id no call has takes the first call still open.
    """
    open_calls: dict[str, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        open_calls[call.id].append(index)
    answered = {}
    unknown = []
    repeated = []
    for result in results:
        indices = open_calls.get(result.get("tool_call_id", ""))
        if indices:
            answered[indices.popleft()] = result
        elif indices is None:
            unknown.append(result)
        else:
            repeated.append(result)
    unanswered = [index for index in range(len(calls)) if index not in answered]
    answered.update(zip(unanswered, unknown, strict=False))
    return answered, unknown[len(unanswered) :] + repeated


def result_as_text(turn: Turn) -> Turn:
    """Return a tool's result as a user's turn, and any other turn as it is."""
    return {"role": "user", "content": _TOOL_RESULT.format(turn["content"])} if turn["role"] == "tool" else turn


def with_stray_results_as_text(turns: Sequence[Turn]) -> list[Turn]:
    """Make a user's turn of each result that follows no call."""
    written: list[Turn] = []
    for exchange in exchanges(turns):
        own = turns[exchange.start : exchange.stop]
        written += own if any("tool_calls" in turn for turn in own) else map(result_as_text, own)
    return written


def in_strict_order(turns: Sequence[Turn]) -> list[Turn]:
    """Put turns in the order that the strictest templates ask for. It is for a template that refused the original.

    A user speaks first. The assistant speaks once at a time, and says something. Results come right after their calls.
    """
    spoken = [turn for turn in turns if turn["role"] != "assistant" or turn["content"] or "tool_calls" in turn]
    ordered: list[Turn] = []
    for is_assistant, run in groupby(with_stray_results_as_text(spoken), lambda turn: turn["role"] == "assistant"):
        if is_assistant:
            ordered.append(_joined(list(run)))
        else:
            ordered += sorted(run, key=lambda turn: turn["role"] != "tool")
    start = next((at for at, turn in enumerate(ordered) if turn["role"] not in SYSTEM_ROLES), None)
    if start is not None and ordered[start]["role"] == "assistant":
        ordered.insert(start, _OPENING)
    return ordered or list(turns)


def _joined(turns: list[Turn]) -> Turn:
    """Return one turn that has all that these turns of the assistant have."""
    joined = dict(turns[0])
    for key in ("reasoning_content", "content"):
        if texts := [turn[key] for turn in turns if turn.get(key)]:
            joined[key] = "\n\n".join(texts)
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined


def _turn(message: AnyMessage) -> Turn:
    given: Turn = {"content": "", **message}
    turn = {key: given[key] for key in _TEMPLATE_KEYS if key in given}
    if "tool_calls" in turn:
        turn["tool_calls"] = list(map(_earlier_call, turn["tool_calls"]))
    return turn


def _earlier_call(call: ToolCall) -> EarlierCall:
    text = call["function"].get("arguments") or "{}"
    try:
        arguments: dict[str, Any] | str = checks.json_object(MAX_PROMPT_LENGTH)("arguments", text)
    except InvalidRequestError:
        arguments = text
    return EarlierCall(id=call.get("id", ""), name=call["function"]["name"], text=text, arguments=arguments)


def _call_id(call: EarlierCall, number: int, form: IdForm) -> str:
    """Return an id in the template's form. `number` counts the calls before, so the id stays as the history grows."""
    if form is IdForm.NUMBERED:
        start = f"functions.{call.name}:"
        is_fit = call.id.startswith(start) and call.id[len(start) :].isdecimal()
        return call.id if is_fit else f"{start}{number}"
    if (form is IdForm.SHORT and not _SHORT_ID.fullmatch(call.id)) or (form is IdForm.PRESENT and not call.id):
        return _short_id(f"{number} {call.id}")
    return call.id


def _short_id(origin: str) -> str:
    return hashlib.blake2b(origin.encode()).hexdigest()[:_SHORT_ID_LENGTH]


def _with_id(result: Turn, call_id: str, form: IdForm) -> Turn:
    return result if form is IdForm.ANY else result | {"tool_call_id": call_id}


def _with_stray_id(result: Turn, form: IdForm) -> Turn:
    """Fit the id of a result that has no call. A client that shortens its history can leave such a result."""
    given = result.get("tool_call_id", "")
    if form is IdForm.SHORT and not _SHORT_ID.fullmatch(given):
        return result | {"tool_call_id": _short_id(given)}
    return result
