"""From a conversation to a request: its prompt, its grammar, and how its reply is to be read."""

import json
import uuid
from collections.abc import Sequence
from typing import Any

from baton.chat import Chat, Message
from baton.errors import InvalidRequestError
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo
from baton.params import SamplingParams
from baton.requests.builder import build_request, check_vocabulary, encode_prompt
from baton.router.chat.forms import END_THINK, QWEN, THINK, CallForm, form_of
from baton.router.chat.grammar import ReplyGrammar, Thinking
from baton.router.chat.reader import ChatRequest, Reading
from baton.router.chat.template import ChatTemplate, TemplateSource
from baton.validation import checks
from baton.validation.limits import MAX_PROMPT_LENGTH

_TEMPLATE_KEYS = ("role", "content", "reasoning_content", "name", "tool_calls", "tool_call_id")
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_TAIL_TOKENS = 16  # enough of a prompt's end to see an empty pair of think markers
_TOOL_INSTRUCTIONS = "You can call these functions:\n{tools}\n\nTo call one, write:\n{example}"

Turn = dict[str, Any]  # a message as a template reads it


class ChatBuilder:
    def __init__(self, source: TemplateSource, info: ModelInfo, tokenizer: Tokenizer) -> None:
        self._info = info
        self._tokenizer = tokenizer
        self._default = ChatTemplate(source.default, source.special_tokens)
        self._tool_use = ChatTemplate(source.tool_use, source.special_tokens) if source.tool_use else self._default
        self._form = form_of(self._tool_use.source) if "tools" in self._tool_use.variables else QWEN
        self._grammar = ReplyGrammar(tokenizer.added_ids)
        self._specials = {i: text for text, i in tokenizer.added_ids.items() if i in tokenizer.special_ids}

    def build(self, chat: Chat, params: SamplingParams, streaming: bool) -> ChatRequest:
        form = self._call_form(chat)
        prompt_ids = self.prompt_ids(chat, bool(params.add_special_tokens), self._info)
        thinking = self._thinking(chat, prompt_ids)
        guide = self._grammar.guide(chat, form, thinking, params.guided_decoding)
        if guide and guide is params.guided_decoding:
            thinking = Thinking.NO  # this grammar holds from the first token
        elif guide:
            if params.ignore_eos:
                raise InvalidRequestError("a tool call's grammar ends on an end id, which ignore_eos drops")
            params = params.unchecked(guided_decoding=guide)
        if chat.return_token_ids and params.logprobs is None:
            params = params.unchecked(logprobs=0)
        markers = {form.opener, form.closer} if form else set()
        markers |= set() if thinking is Thinking.NO else {THINK, END_THINK}
        hidden: dict[int, str] = {}
        if params.skip_special_tokens and not markers.isdisjoint(self._specials.values()):
            params = params.unchecked(skip_special_tokens=False)
            hidden = {i: text for i, text in self._specials.items() if text not in markers}
        names = frozenset(tool["function"]["name"] for tool in chat.tools)
        request = build_request(prompt_ids, params, self._info, self._tokenizer, streaming)
        return ChatRequest(
            request, Reading(thinking, form, names, chat.parallel_tool_calls), chat.return_token_ids, hidden
        )

    def prompt_ids(self, chat: Chat, add_special_tokens: bool, info: ModelInfo) -> list[int]:
        """A turn that carries its ids is not rendered again, and neither is anything before it."""
        messages = list(chat.messages)
        carrier = next((at for at, each in enumerate(messages) if "prompt_token_ids" in each), None)
        known: list[int] = []
        # A mark in the text shows where a message ends, whatever the template puts around it.
        start_mark = uuid.uuid4().hex
        end_mark = uuid.uuid4().hex
        if carrier is not None:
            known = messages[carrier]["prompt_token_ids"] + messages[carrier]["generation_token_ids"]
            check_vocabulary(f"the ids of messages[{carrier}]", known, info.vocab_size)
            messages[carrier] = Message(role="assistant", content=start_mark)
        if chat.continue_final_message:
            messages[-1] = messages[-1] | Message(content=messages[-1].get("content", "") + end_mark)
        text = self._render(chat, messages)
        for mark, used, side in ((start_mark, known, 2), (end_mark, chat.continue_final_message, 0)):
            if used and text.count(mark) != 1:
                raise InvalidRequestError("the chat template drops or repeats the message that the prompt must keep")
            text = text.partition(mark)[side] if used else text
        checks.text(MAX_PROMPT_LENGTH, 0)("the rendered prompt", text)
        token_ids = encode_prompt(text, False, info, self._tokenizer)
        if known:
            return known + self._after_end(known[-1], token_ids)
        start = self._tokenizer.encode("")[:1] if add_special_tokens else []
        return token_ids if token_ids[: len(start)] == start else start + token_ids

    def _after_end(self, last_id: int, token_ids: list[int]) -> list[int]:
        """The template closes the turn. If the model did so itself, its own end id stands."""
        if last_id not in self._info.end_ids and last_id not in self._specials:
            return token_ids
        for at, token_id in enumerate(token_ids):
            if token_id == last_id or (token_id in self._info.end_ids and last_id in self._info.end_ids):
                return token_ids[at + 1 :]
            if self._tokenizer.token_bytes(token_id).strip():
                break
        return token_ids

    def _template(self, chat: Chat) -> ChatTemplate:
        return self._tool_use if chat.tools else self._default

    def _call_form(self, chat: Chat) -> CallForm | None:
        if not chat.tools or chat.tool_choice == "none":
            return None
        if self._form is None and chat.tool_choice == "auto":
            raise InvalidRequestError(
                "tool_choice auto is not supported, because the chat template writes calls in an unknown form: "
                "use required, none or a named function"
            )
        return self._form or QWEN

    def _thinking(self, chat: Chat, prompt_ids: list[int]) -> Thinking:
        if END_THINK not in self._template(chat).source:
            return Thinking.NO
        tail = self._tokenizer.decode(prompt_ids[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(THINK):
            return Thinking.STARTED
        return Thinking.NO if tail.endswith(END_THINK) or chat.continue_final_message else Thinking.MAY_START

    def _render(self, chat: Chat, messages: Sequence[Message]) -> str:
        template = self._template(chat)
        turns = [_turn(each, knows_developer="developer" in template.source) for each in messages]
        tools = [_tool(each["function"]) for each in chat.tools]
        if "tools" not in template.variables and "tool_calls" not in template.source:
            turns = [_with_calls_as_text(each) for each in turns]
        if tools and "tools" not in template.variables:
            turns = _with_tools_as_text(turns, tools)
        opens_turn = chat.add_generation_prompt is not False and not chat.continue_final_message
        own = {"messages": turns, "tools": tools or None, "add_generation_prompt": opens_turn}
        return template.render({"documents": None} | _variables(chat, template) | own)


def _variables(chat: Chat, template: ChatTemplate) -> dict[str, Any]:
    variables = dict(chat.chat_template_kwargs)
    if (effort := chat.reasoning_effort) is not None:
        if "reasoning_effort" in template.variables:
            variables["reasoning_effort"] = effort
        elif effort == "none":
            variables["enable_thinking"] = False
        else:
            raise checks.refuse("reasoning_effort", "'none' with this chat template, which has no levels", effort)
    if END_THINK not in template.source and variables.get("enable_thinking") is False:
        variables = {
            key: each for key, each in variables.items() if key != "enable_thinking" or key in template.variables
        }
    if unread := [key for key in variables if key not in template.variables or key in _OWN_VARIABLES]:
        raise InvalidRequestError(f"chat_template_kwargs has {unread[0]!a:.100}, which the chat template does not take")
    return variables


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    """With its keys in one order, so that the prompt is the same from every client."""
    keys = ("name", "description", "parameters")
    return {"type": "function", "function": {key: function[key] for key in keys if key in function}}


def _turn(message: Message, knows_developer: bool) -> Turn:
    given: Turn = {"content": "", **message}
    turn = {key: given[key] for key in _TEMPLATE_KEYS if key in given}
    if turn["role"] == "developer" and not knows_developer:
        turn["role"] = "system"
    if "tool_calls" in turn:
        turn["tool_calls"] = [_parsed_call(each) for each in turn["tool_calls"]]
    return turn


def _parsed_call(call: dict[str, Any]) -> dict[str, Any]:
    """Templates expect the arguments as an object. What is no JSON stays the text that some model wrote."""
    name = call["function"]["name"]
    arguments = call["function"].get("arguments") or "{}"
    try:
        arguments = checks.json_object(MAX_PROMPT_LENGTH)("arguments", arguments)
    except InvalidRequestError:
        arguments = str(arguments)
    return {"id": call.get("id", ""), "type": "function", "function": {"name": name, "arguments": arguments}}


def _with_tools_as_text(turns: list[Turn], tools: list[dict[str, Any]]) -> list[Turn]:
    """For a template that knows no tools, and would drop them."""
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
    instructions = _TOOL_INSTRUCTIONS.format(tools=listed, example=QWEN.spell("NAME", "{...}"))
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": instructions}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{instructions}"}, *turns[1:]]


def _with_calls_as_text(turn: Turn) -> Turn:
    if turn["role"] == "tool":
        return {"role": "user", "content": f"The function returned: {turn['content']}"}
    functions = (each["function"] for each in turn.get("tool_calls", ()))
    calls = [QWEN.spell(each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions]
    return turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))}
