"""OpenAI's chat completions: the body of a request, and the JSON of its reply."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from baton import chat, checks
from baton.chat import Chat, Message
from baton.checks import Check, boolean, integer, one_of, record
from baton.outputs import ChoiceDelta, Piece
from baton.params import MAX_TOP_LOGPROBS
from baton.router.chat.reader import ChatRequest, MessageReader
from baton.router.http.dialects import custom_chat
from baton.router.http.dialects.completions import SHARED_FIELDS, ChoiceRenderer, CompletionOptions
from baton.router.http.dialects.custom_chat import CustomCalls
from baton.router.http.dialects.logprobs import check_prompt_logprobs
from baton.router.http.replies import Json, encode
from baton.router.intake.intake import Intake

_OWN_FIELDS: dict[str, Check[Any]] = {
    "logprobs": boolean,
    "top_logprobs": integer(0, MAX_TOP_LOGPROBS),
    "enable_thinking": boolean,
    "modalities": checks.many(one_of("text"), 1, 1),
}
REQUEST = record(chat.CHECKS | custom_chat.CHECKS | SHARED_FIELDS | _OWN_FIELDS, ("messages",))


def parse(content: Any) -> tuple[CompletionOptions, Chat]:
    """Check a body, and return its options and its conversation."""
    given = REQUEST("", content)
    # Here `logprobs` is a switch, and `top_logprobs` has the number that `SamplingParams` calls `logprobs`.
    if given.pop("logprobs", False):
        given["logprobs"] = given.get("top_logprobs", 0)
    elif given.get("top_logprobs"):
        raise checks.FieldError("top_logprobs needs logprobs", "top_logprobs")
    return CompletionOptions.of(given, custom_tools=custom_chat.custom_names(content)), chat_of(given)


def chat_of(given: Json) -> Chat:
    """Return the conversation among a body's checked fields."""
    fields = {name: value for name, value in given.items() if name in chat.CHECKS}
    if "enable_thinking" in given:
        switch = {"enable_thinking": given["enable_thinking"]}
        fields["chat_template_kwargs"] = switch | given.get("chat_template_kwargs", {})
    return Chat.of_checked(fields)


async def build(intake: Intake, parsed: tuple[CompletionOptions, Chat], size: int) -> "ChatRenderer":
    options, conversation = parsed
    built = await intake.build_chat(conversation, options.params, options.stream, size, options.model)
    if built.request.params.prompt_logprobs is not None:
        check_prompt_logprobs([built.request], num_copies=1)
    return ChatRenderer(options, built, intake)


class ChatRenderer(ChoiceRenderer):
    def __init__(self, options: CompletionOptions, built: ChatRequest, intake: Intake) -> None:
        kind = "chat.completion.chunk" if options.stream else "chat.completion"
        super().__init__(options, [built.request], intake, id_prefix="chatcmpl", kind=kind)
        self._reader = MessageReader(built)
        self._custom_calls: dict[int, CustomCalls] = defaultdict(lambda: CustomCalls(options.custom_tools))  # by choice
        self._owes_prompt_logprobs = options.params.prompt_logprobs is not None
        self._has_first_token = False  # once it has come, the prompt has all its scores

    def _body(self, choices: list[Json], versions: Sequence[str], *, with_usage: bool, is_last: bool = False) -> Json:
        """As in vLLM, what concerns a chat's prompt stands beside the choices."""
        body = super()._body(choices, versions, with_usage=with_usage, is_last=is_last)
        if self._owes_prompt_logprobs and self._has_first_token:
            self._owes_prompt_logprobs = False
            body["prompt_logprobs"] = self._logprobs.for_prompt(0)
        if any("prompt_token_ids" in choice for choice in choices):
            body["prompt_token_ids"] = self.requests[0].prompt_ids
        return body

    def _shown(self, number: int, pieces: list[Piece]) -> list[Piece]:
        return self._reader.read(pieces)

    def _fill(self, choice: Json, number: int, delta: ChoiceDelta, is_first: bool) -> None:
        if is_first:
            self._has_first_token = True
        choice["delta" if self.streams else "message"] = self._message(delta, delta.message or {})
        if self._options.params.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_chat(delta)

    def _text_member(self, delta: ChoiceDelta) -> str:
        message = self._reader.read_message(delta)
        if "tool_calls" in message:
            return f'"delta":{encode(self._message(delta, message))}'
        content = encode(message["content"])
        if "reasoning_content" in message:
            thoughts = encode(message["reasoning_content"])
            return f'"delta":{{"content":{content},"reasoning_content":{thoughts},"reasoning":{thoughts}}}'
        return f'"delta":{{"content":{content}}}'

    def _message(self, delta: ChoiceDelta, parsed: Message) -> Json:
        message: Json = dict(parsed)
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]  # clients read one name or the other
        if self._options.custom_tools:
            parts = message.pop("tool_calls", ())
            calls = list(self._custom_calls[delta.index].rewrite(parts, is_last=delta.finish is not None))
            if calls:
                message["tool_calls"] = calls
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return message
