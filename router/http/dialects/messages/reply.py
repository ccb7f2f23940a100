"""Writes a reply as one of Anthropic's messages, or as its events."""

from collections.abc import Iterator

from baton.errors import BatonError, OverloadedError
from baton.outputs import FinishReason
from baton.router.http.dialects.blocks import Block, BlockRenderer, parse_arguments
from baton.router.http.replies import ANTHROPIC_PATH, Json, encode, error_body

_SIGNATURE = "unsigned"  # some clients drop thoughts that have no signature


class MessageRenderer(BlockRenderer):
    def ping(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def failure(self, error: BatonError) -> Iterator[Json]:
        event = error_body(error, ANTHROPIC_PATH)
        if isinstance(error, OverloadedError):
            event["error"]["type"] = "overloaded_error"  # Claude Code waits and streams again only after this type
        yield event

    def _body(self) -> Json:
        return {
            "id": f"msg_{self._request.id}",
            "type": "message",
            "role": "assistant",
            "content": [self._content(block) for block in self._blocks],
            **self._stop(),
            "usage": self._counts(),
            **self._common_fields,
        }

    def _stop(self) -> Json:
        finish = self._finish
        if finish is None:
            reason = None
        elif finish.reason is FinishReason.LENGTH:
            has_max_tokens = self._usage.completion_tokens == self._request.params.max_tokens
            reason = "max_tokens" if has_max_tokens else "model_context_window_exceeded"
        elif finish.reason is FinishReason.STOP_WORDS and isinstance(finish.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop_reason}
        else:
            reason = {"tool_calls": "tool_use", "abort": "pause_turn", "stop": "end_turn"}[finish.label]
        return {"stop_reason": reason, "stop_sequence": None}

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }

    @staticmethod
    def _content(block: Block) -> Json:
        if block.kind == "call":
            arguments = parse_arguments(block.text or "{}")
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "thoughts":
            return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.parts else ""}
        return {"type": "text", "text": block.text}

    def _first_events(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._body()}

    def _opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": self._content(block)}

    def _grew(self, block: Block, text: str) -> Iterator[Json]:
        deltas = {
            "thoughts": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }
        yield {"type": "content_block_delta", "index": block.index, "delta": deltas[block.kind]}

    def _encoded_delta(self, block: Block, text: str) -> str:
        key = "thinking" if block.kind == "thoughts" else "text"
        return (
            "event: content_block_delta\n"
            f'data: {{"type":"content_block_delta","index":{block.index},'
            f'"delta":{{"type":"{key}_delta","{key}":{encode(text)}}}}}\n\n'
        )

    def _closed(self, block: Block, is_last: bool) -> Iterator[Json]:
        if block.kind == "thoughts":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signature}
        yield {"type": "content_block_stop", "index": block.index}

    def _final_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._counts()}
        yield {"type": "message_stop"}
