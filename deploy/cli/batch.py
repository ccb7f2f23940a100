"""`baton generate --input`: a file of requests in, and their replies out in the same order.

A row is the body of a completions or chat request, so it is checked by the code that checks those.
Or it is in OpenAI's batch format, and so is its reply.
"""

import asyncio
import json
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

from baton import checks
from baton.client import AsyncClient
from baton.concurrency import Pacer
from baton.errors import BatonError, InvalidRequestError, UnavailableError
from baton.outputs import LOWEST_LOGPROB, CompletionOutput, RequestOutput, TopLogprobs
from baton.params import SamplingParams
from baton.router.http.dialects import chat_completions, completions
from baton.router.http.dialects.completions import CompletionOptions

Json = dict[str, Any]

_LABELS = ("id", "custom_id")  # copied to the reply
_OPENAI_ROW = checks.record(
    {
        "custom_id": checks.ignored,
        "method": checks.one_of("POST", "post"),
        "url": checks.one_of("/v1/completions", "/v1/chat/completions", "/v1/responses"),
        "body": checks.Check(checks.mapping, {}),
    },
    ("url", "body"),
)
_ABORTED = "an update or a sleep of the cluster cut the reply short"
_WINDOW = 16  # rows under way or waiting for an earlier one, in multiples of the concurrency


def numbered_rows(lines: Iterable[str]) -> Iterable[tuple[int, str]]:
    stripped = (line.lstrip("\ufeff").strip() for line in lines)  # joined files have a byte-order mark each
    return ((number, line) for number, line in enumerate(stripped, 1) if line)


class Answer(NamedTuple):
    reply: Json
    complaint: str | None = None  # if the row failed
    transient: bool = False  # whether another try could succeed


class BatchRunner:
    """`check_server` is awaited after each reply. If it raises, the run ends before that row."""

    def __init__(
        self, client: AsyncClient, defaults: Json, concurrency: int, check_server: Callable[[], Awaitable[None]]
    ) -> None:
        self._client = client
        self._check_server = check_server
        self._defaults = defaults
        self._pacer = Pacer(concurrency)
        self._window = _WINDOW * concurrency

    async def run(self, rows: Iterable[tuple[int, str]]) -> AsyncIterator[Answer]:
        running: deque[asyncio.Task[Answer]] = deque()
        try:
            for number, row in rows:
                running.append(asyncio.create_task(self._checked_answer(number, row)))
                while running and (running[0].done() or len(running) >= self._window):
                    yield await running.popleft()
            while running:
                yield await running.popleft()
        finally:
            for task in running:
                task.cancel()

    async def _checked_answer(self, number: int, row: str) -> Answer:
        answer = await self._answer(number, row)
        if not answer.transient:
            await self._check_server()
        return answer

    async def _answer(self, number: int, row: str) -> Answer:
        labels: Json = {}
        try:
            body = _load(row)
            if _is_openai_row(body):
                return await self._answer_as_openai(number, body)
            labels = {name: body.pop(name) for name in _LABELS if name in body}
            return Answer(labels | await self._pacer.run(lambda: self._send(self._with_defaults(body))))
        except BatonError as error:
            return _failed(labels | {"line": number, "error": str(error)}, number, error)

    async def _answer_as_openai(self, number: int, row: Json) -> Answer:
        reply: Json = {"id": f"batch_req_{number}", "custom_id": row.get("custom_id"), "response": None, "error": None}
        try:
            given = _OPENAI_ROW("the row", row)
            body = json.dumps(self._with_defaults(given["body"]), ensure_ascii=False).encode(errors="backslashreplace")
            status, content = await self._pacer.run(lambda: self._client.answer_row(given["url"], body))
            answer = json.loads(content)
            if _is_aborted(answer):
                raise UnavailableError(_ABORTED)
        except BatonError as error:
            return _failed(reply | {"error": {"code": error.openai_type, "message": str(error)}}, number, error)
        reply["response"] = {"status_code": status, "request_id": answer.get("id", ""), "body": answer}
        if status == 200:
            return Answer(reply)
        return Answer(reply, f"line {number}: {answer['error']['message']}", transient=status >= 500)

    def _with_defaults(self, body: Json) -> Json:
        own = {"max_tokens"} if "max_completion_tokens" in body else set()  # or the flag's would disagree with it
        return {name: value for name, value in self._defaults.items() if name not in own} | body

    async def _send(self, body: Json) -> Json:
        if "messages" in body:
            call, chat = chat_completions.parse(body)
            return _reply(await self._client.chat(chat, _settings(call), model=call.model), call)
        call, prompts = completions.parse(body)
        if len(prompts) > 1:
            raise InvalidRequestError("prompt must be one prompt: give each a row of its own")
        return _reply(await self._client.generate(prompts[0], _settings(call), model=call.model), call)


def _settings(call: CompletionOptions) -> SamplingParams:
    params = call.params
    if call.custom_tools:
        raise InvalidRequestError("a plain row takes only functions as tools: write the row in OpenAI's batch format")
    if call.stream or call.prompt_only or params.return_generation_logits or params.return_context_logits:
        raise InvalidRequestError("a row cannot ask for a stream, for logits or for a max_tokens of 0")
    return params


def _is_aborted(body: Json) -> bool:
    """The Responses API has no word for it, so such a reply is incomplete without a reason."""
    is_unexplained = body.get("incomplete_details") == {"reason": None}
    return is_unexplained or any(choice["finish_reason"] == "abort" for choice in body.get("choices", ()))


def _failed(reply: Json, number: int, error: BatonError) -> Answer:
    return Answer(reply, f"line {number}: {error}", transient=error.http_status >= 500)


def models_in(rows: Iterable[tuple[int, str]]) -> set[str]:
    """Return the names that the rows give as their `model`."""
    names = set()
    for _, row in rows:
        with suppress(InvalidRequestError):
            content = _load(row)
            names.add(str(checks.mapping("body", content.get("body", content)).get("model")))
    return names


def is_reply_to(row: str, content: Json) -> bool:
    """Return whether a line of output can be this row's reply. Only a row with a label can tell its own."""
    labels = {}
    with suppress(InvalidRequestError):
        given = _load(row)
        names = ["custom_id"] if _is_openai_row(given) else _LABELS
        labels = {name: given[name] for name in names if name in given}
    has_labels = all(str(content.get(name)) == str(label) for name, label in labels.items())
    return has_labels and ("choices" in content or "error" in content)


def _is_openai_row(row: Json) -> bool:
    return "body" in row or "url" in row


def has_failed(reply: Json) -> bool:
    return bool(reply.get("error")) or (reply.get("response") or {}).get("status_code", 200) != 200


def _load(row: str) -> Json:
    try:
        row.encode()
        content = json.loads(row)
    except UnicodeEncodeError:
        raise InvalidRequestError("the row is not UTF-8: save the file in that encoding") from None
    except json.JSONDecodeError as error:
        raise InvalidRequestError(f"the row is not JSON: {error.msg} at column {error.pos + 1}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the row is not JSON: {error}") from None
    return {"prompt": content} if isinstance(content, str) else checks.mapping("the row", content)


def _scores(prefix: str, logprobs: list[float], tops: list[TopLogprobs]) -> Json:
    given = {"logprobs": [max(each, LOWEST_LOGPROB) for each in logprobs], "top_logprobs": tops}
    return {prefix + name: values for name, values in given.items() if values}


def _choice(output: CompletionOutput, call: CompletionOptions) -> Json:
    choice: Json = {"message": output.message} if output.message else {"text": output.text}
    choice |= {"finish_reason": output.finish_reason} | _scores("", output.logprobs, output.top_logprobs)
    return choice | {"token_ids": output.token_ids} if call.return_token_ids else choice


def _reply(reply: RequestOutput, call: CompletionOptions) -> Json:
    if any(each.finish_reason == "abort" for each in reply.outputs):
        raise UnavailableError(_ABORTED)
    assert reply.usage
    usage = {name: value for name, value in asdict(reply.usage).items() if name != "cached_tokens" and value != ()}
    choices = [_choice(each, call) for each in reply.outputs]
    return {"choices": choices, "usage": usage} | _scores("prompt_", reply.prompt_logprobs, reply.prompt_top_logprobs)
