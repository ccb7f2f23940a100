"""A ticket is what a generation engine needs to pull one sequence's KV: TensorRT-LLM's `DisaggregatedParams`.

A handoff's opaque bytes are its tickets in msgpack, by choice. All beams share one.
"""

import secrets
from dataclasses import fields
from typing import Any

import msgpack

from baton.errors import InvalidRequestError
from baton.trtllm.package import Package

_LOGPROB = 1  # a msgpack extension type
_MIN_GLOBAL_ID = 2**40  # the ids below are those that an engine gives its own requests
_NOT_SENT = {"request_type", "first_gen_logits"}  # the context worker sends the first logits to the router itself


class Tickets:
    def __init__(self, package: Package) -> None:
        self._package = package

    def blank(self) -> Any:
        """What asks a context engine for a ticket."""
        unique = _MIN_GLOBAL_ID + secrets.randbits(62)
        return self._package.DisaggregatedParams(request_type="context_only", disagg_request_id=unique)

    def pack(self, tickets: dict[int, Any]) -> bytes:
        names = {each.name for each in fields(self._package.DisaggregatedParams)} - _NOT_SENT
        plain = {choice: {name: getattr(ticket, name) for name in names} for choice, ticket in tickets.items()}
        return bytes(msgpack.packb(plain, default=_pack_logprob))

    def unpack(self, opaque: bytes) -> dict[int, Any]:
        def logprob(_: int, data: bytes) -> Any:
            return self._package.Logprob(*msgpack.unpackb(data))

        try:
            plain = msgpack.unpackb(opaque, ext_hook=logprob, strict_map_key=False)
            kind = self._package.DisaggregatedParams
            return {choice: kind(request_type="generation_only", **values) for choice, values in plain.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise InvalidRequestError("the KV source is not one of this TensorRT-LLM's") from error


def ticket_of(result: Any) -> Any:
    """None if the context engine kept nothing, as after an end id."""
    ticket = result.outputs[0].disaggregated_params
    kept = any(output.finish_reason in ("length", "not_finished") for output in result.outputs)
    return ticket if kept and ticket and ticket.ctx_request_id is not None else None


def _pack_logprob(value: Any) -> Any:
    return msgpack.ExtType(_LOGPROB, msgpack.packb([value.logprob, value.rank]))
