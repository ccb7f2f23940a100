"""Writes a reply as a Response, or as its events."""

import math
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from baton.errors import BatonError, ContextLengthError, InvalidRequestError, OverloadedError
from baton.outputs import is_object
from baton.router.chat.reader import ChatRequest
from baton.router.http.dialects.blocks import Block, BlockRenderer, parse_arguments
from baton.router.http.dialects.custom_tools import InputStream, input_of
from baton.router.http.dialects.responses.request import ResponseRequest
from baton.router.http.dialects.responses.tools import TOOL_SEARCH
from baton.router.http.replies import Json, encode, error_body
from baton.router.intake.intake import Intake

# The keys of these two tables are a block's kind or, for a call, the type of its tool.
_ID_PREFIXES = {"thoughts": "rs", "text": "msg", "function": "fc", "custom": "ctc", TOOL_SEARCH: "tsc"}
_EVENT_NAMES = {
    "thoughts": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}


def _failure_details(error: BatonError) -> Json:
    """Return an error's code and message.

    Codex sends a request again unless the code blames the prompt, and it reads the time to wait from the message.
    """
    if isinstance(error, OverloadedError):
        message = f"{error}. Please try again in {math.ceil(error.retry_after_s)}s."
        return {"code": "rate_limit_exceeded", "message": message}
    if isinstance(error, ContextLengthError):
        return {"code": "context_length_exceeded", "message": str(error)}
    return {
        "code": "invalid_prompt" if isinstance(error, InvalidRequestError) else "server_error",
        "message": str(error),
    }


class ResponseRenderer(BlockRenderer):
    def __init__(self, translated: ResponseRequest, chat: ChatRequest, intake: Intake) -> None:
        super().__init__(translated, chat, intake)
        self._created = int(time.time())
        self._numbers = count()
        self._tools = translated.toolbox.by_name
        self._text_format = translated.text_format
        # The history is not kept while the reply runs, because its images can take hundreds of megabytes.
        self._given = {name: value for name, value in translated.given.items() if name != "input"}
        self._parallel_tool_calls = translated.chat.parallel_tool_calls
        self._is_announced = False
        self._input = InputStream()  # it reads the open block, if that is a call of a custom tool

    def ping(self) -> Iterator[Json]:
        """Codex counts only events as signs of life, and the `openai` package wants response.created first."""
        if not self._is_announced:
            self._is_announced = True
            yield self._event("response.created", response=self._body())
        yield self._event("response.in_progress", response=self._body())

    def failure(self, error: BatonError) -> Iterator[Json]:
        details = _failure_details(error)
        yield self._event("error", **details, param=None, error=error_body(error)["error"] | details)
        yield self._event("response.failed", response=self._body() | {"status": "failed", "error": details})

    @property
    def _status(self) -> str:
        if self._finish is None:
            return "in_progress"
        return "incomplete" if self._finish.label in ("length", "abort") else "completed"

    def _body(self) -> Json:
        given = self._given
        params = self._request.params
        reason = "max_output_tokens" if self._finish and self._finish.label == "length" else None
        text_format = self._text_format
        if "schema" in text_format:
            text_format = {"name": ""} | text_format  # the API's clients need a name
        last = len(self._blocks) - 1
        return {
            "id": f"resp_{self._request.id}",
            "object": "response",
            "created_at": self._created,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": reason} if self._status == "incomplete" else None,
            "output": [self._item(each, self._status if each.index == last else "completed") for each in self._blocks],
            "usage": self._counts() if self._finish else None,
            "instructions": given.get("instructions"),
            "tools": [
                {"parameters": None, "strict": False} | tool if tool["type"] == "function" else tool
                for tool in self._tools.values()
            ],
            "tool_choice": given.get("tool_choice", "auto"),
            "parallel_tool_calls": self._parallel_tool_calls,
            "text": {"format": text_format},
            "temperature": params.temperature,
            "top_p": params.top_p,
            "max_output_tokens": params.max_tokens,
            "store": False,
            **self._common_fields,
        }

    def _counts(self) -> Json:
        usage = self._usage
        thoughts = "".join(block.text for block in self._blocks if block.kind == "thoughts")
        num_thought = len(self._intake.tokenizer.encode(thoughts, add_special_tokens=False))
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(num_thought, usage.completion_tokens)},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _kind(self, block: Block) -> str:
        """Give a block's kind or, for a call, its tool's type. A tool that the model made up counts as a function."""
        if block.kind != "call":
            return block.kind
        return str(self._tools[block.name]["type"]) if block.name in self._tools else "function"

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[self._kind(block)]}_{self._request.id}_{block.index}"

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._id(block), "status": status}
        if block.kind == "call":
            call, is_valid = self._call(block)
            if status == "completed" and not is_valid:
                item["status"] = "incomplete"
            return item | call
        content = [self._part(block)] if block.parts else []
        if block.kind == "thoughts":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _call(self, block: Block) -> tuple[Json, bool]:
        """Give a call's fields under the client's names, and whether its arguments are whole and valid."""
        tool = self._tools.get(block.name, {})
        arguments = block.text
        if self._kind(block) == TOOL_SEARCH:
            is_valid = is_object(arguments)
            search = parse_arguments(arguments) if is_valid else {}
            call = {"type": "tool_search_call", "call_id": block.call_id, "execution": "client", "arguments": search}
            return call, is_valid
        call = {"call_id": block.call_id, "name": tool.get("name", block.name)}
        if "namespace" in tool:
            call["namespace"] = tool["namespace"]
        if self._kind(block) == "function":
            return call | {"type": "function_call", "arguments": arguments}, is_object(arguments)
        # A client cannot tell half a script from a whole one, and would run it. So a broken call has no input.
        text = input_of(arguments)
        return call | {"type": "custom_tool_call", "input": text or ""}, text is not None

    @staticmethod
    def _part(block: Block) -> Json:
        part = {"type": _EVENT_NAMES[block.kind], "text": block.text}
        return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _block_event(self, kind: str, block: Block, **fields: Any) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(f"response.{kind}", **place, **fields)

    def _first_events(self) -> Iterator[Json]:
        return self.ping()

    def _opened(self, block: Block) -> Iterator[Json]:
        self._input = InputStream()
        yield self._event("response.output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            yield self._block_event("content_part.added", block, part=self._part(block))

    def _grew(self, block: Block, text: str) -> Iterator[Json]:
        kind = self._kind(block)
        if kind == "custom":
            text = self._input.add(text)
        if text and kind != TOOL_SEARCH:  # the API has no deltas for a search
            yield self._block_event(f"{_EVENT_NAMES[kind]}.delta", block, delta=text)

    def _encoded_delta(self, block: Block, text: str) -> str:
        name = f"response.{_EVENT_NAMES[block.kind]}.delta"
        logprobs = ',"logprobs":[]' if block.kind == "text" else ""
        return (
            f"event: {name}\n"
            f'data: {{"type":"{name}","sequence_number":{next(self._numbers)},"item_id":"{self._id(block)}",'
            f'"output_index":{block.index},"content_index":0,"delta":{encode(text)}{logprobs}}}\n\n'
        )

    def _closed(self, block: Block, is_last: bool) -> Iterator[Json]:
        item = self._item(block, self._status if is_last else "completed")
        match self._kind(block):
            case "function":
                done = {"name": item["name"], "arguments": item["arguments"]}
                yield self._block_event("function_call_arguments.done", block, **done)
            case "custom":
                if rest := item["input"][self._input.num_read :]:
                    yield self._block_event("custom_tool_call_input.delta", block, delta=rest)
                yield self._block_event("custom_tool_call_input.done", block, input=item["input"])
            case "thoughts" | "text":
                yield self._block_event(f"{_EVENT_NAMES[block.kind]}.done", block, text=block.text)
                yield self._block_event("content_part.done", block, part=self._part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _final_events(self) -> Iterator[Json]:
        yield self._event(f"response.{self._status}", response=self._body())
