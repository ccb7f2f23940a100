"""Builds the request of a conversation: its prompt, its grammar, and the format in which its reply is parsed."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from baton import checks
from baton.chat import RESERVED_VARIABLES, Chat
from baton.errors import InvalidRequestError
from baton.images.messages import Layout
from baton.models.tokenizer import Tokenizer
from baton.outputs import ModelInfo
from baton.params import SamplingParams
from baton.requests.builder import build_request, check_vocabulary
from baton.requests.replies.channels import FINAL
from baton.requests.replies.forms import ANALYSIS, HARMONY, QWEN, THINK, CallForm, Thinking, ThoughtForm, thoughts_of
from baton.requests.replies.parser import ReplyFormat
from baton.requests.thoughts import ThoughtLimit
from baton.router.chat.escaping import Escaper, ReservedTokens
from baton.router.chat.grammar import ReplyGrammar, continuing, reply_guide
from baton.router.chat.history import Turn, in_strict_order
from baton.router.chat.images import ImageWriter, Prompt, after_images, check_marks, marked_tiles, with_marks
from baton.router.chat.reader import ChatRequest
from baton.router.chat.template import ChatTemplate, TemplateSource
from baton.router.chat.turns import TurnWriter, with_plain_schema
from baton.router.images.families import ImageFamily

_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_TAIL_TOKENS = 16  # enough of a prompt's end to see an empty pair of think markers


class ChatBuilder:
    """Owns one model's or adapter's chat templates. It keeps nothing of a request, so threads may share it."""

    def __init__(
        self, source: TemplateSource, info: ModelInfo, tokenizer: Tokenizer, images: ImageFamily | None = None
    ) -> None:
        self._info = info
        self._tokenizer = tokenizer
        self._default = ChatTemplate(source.default, source.special_tokens)
        self._tool_use = ChatTemplate(source.tool_use, source.special_tokens) if source.tool_use else self._default
        self._default_kwargs = source.default_kwargs
        self._writers = {each: TurnWriter(each) for each in {self._default, self._tool_use}}
        image_tokens = (images.image_token, *images.markers) if images else ()
        self._reserved = {
            each: ReservedTokens(each, writer, info, tokenizer, image_tokens) for each, writer in self._writers.items()
        }
        self._image_writers = {
            each: ImageWriter(each, writer, images, tokenizer.added_ids[images.image_token])
            for each, writer in self._writers.items()
            if images
        }

    def build(self, chat: Chat, params: SamplingParams, streaming: bool, layouts: Sequence[Layout] = ()) -> ChatRequest:
        """Return a chat's request. `layouts` has one for each of the chat's images."""
        chat = with_marks(chat) if layouts else chat
        form = self._call_form(chat)
        must_fit = not params.truncate_prompt_tokens
        prompt_ids, image_spans = self._prompt(chat, bool(params.add_special_tokens), must_fit, layouts)
        thoughts = self._writers[self._template(chat)].thoughts
        thinking, begun = self._state_after_prompt(chat, prompt_ids, thoughts)
        thoughts = thoughts or THINK
        if form and chat.tool_choice != "auto":
            begun = ""  # a forced call comes after whatever has been said
        given, begun = continuing(params.guided_decoding, begun if params.guided_decoding else "")
        params = params.unchecked(guided_decoding=given)
        guide = reply_guide(chat, form, thinking, given, ReplyGrammar(self._tokenizer.added_ids, thoughts))
        if guide and guide is params.guided_decoding:
            thinking = Thinking.NO  # this grammar holds from the first token
        elif guide:
            if params.ignore_eos:
                raise InvalidRequestError("a tool call's grammar ends on an end id, which ignore_eos drops")
            params = params.unchecked(guided_decoding=guide)
        if chat.return_token_ids and params.logprobs is None:
            params = params.unchecked(logprobs=0)
        functions = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in chat.tools}
        reply_format = ReplyFormat(thinking, form, functions, chat.parallel_tool_calls, streaming, thoughts)
        request = replace(
            build_request(prompt_ids, params, self._info, self._tokenizer, streaming, image_spans),
            begun=begun,
            thought_limit=self._thought_limit(chat.thinking_token_budget, thinking, thoughts),
        )
        return ChatRequest.of(request, reply_format, chat.return_token_ids, self._tokenizer)

    def _thought_limit(self, budget: int | None, thinking: Thinking, form: ThoughtForm) -> ThoughtLimit | None:
        if budget is None or thinking is Thinking.NO:
            return None
        ending = form.before_closer + form.closer + form.after_closer
        return ThoughtLimit(
            num_tokens=budget,
            opener=form.opener if thinking is Thinking.MAY_START else "",
            closer=form.closer,
            ending_ids=tuple(self._tokenizer.encode(ending, add_special_tokens=False)),
            reopening_ids=tuple(self._tokenizer.encode(form.reopener, add_special_tokens=False)),
        )

    def prompt_ids(
        self, chat: Chat, add_special_tokens: bool, must_fit: bool, layouts: Sequence[Layout] = ()
    ) -> list[int]:
        return self._prompt(with_marks(chat) if layouts else chat, add_special_tokens, must_fit, layouts).token_ids

    def _prompt(self, chat: Chat, add_special_tokens: bool, must_fit: bool, layouts: Sequence[Layout]) -> Prompt:
        """Render and tokenize a chat. If a turn carries its ids, they stand for that turn and for all before it."""
        messages = chat.messages
        writer = self._writers[self._template(chat)]
        reserved = self._reserved[self._template(chat)]
        turns = writer.turns(messages)
        carrier = next((at for at, each in enumerate(messages) if "prompt_token_ids" in each), None)
        known: list[int] = []
        # A mark in the text shows where a message ends, whatever the template puts around it.
        start_mark = uuid.uuid4().hex
        end_mark = uuid.uuid4().hex
        closer = ""  # it follows the start mark, if that stands in a call
        if carrier is not None:
            known = messages[carrier]["prompt_token_ids"] + messages[carrier]["generation_token_ids"]
            check_vocabulary(f"the ids of messages[{carrier}]", known, self._info.vocab_size)
            turns[carrier], start_mark, closer = _stand_in(turns[carrier], start_mark, writer)
        if chat.continue_final_message:
            turns[-1] = turns[-1] | {"content": f"{turns[-1]['content']}{end_mark} "}
        text = reserved.render(partial(self._render, chat, turns))
        if (known and text.count(start_mark) != 1) or (chat.continue_final_message and end_mark not in text):
            raise InvalidRequestError("the chat template drops or repeats the message that the prompt must keep")
        if layouts:
            check_marks(text, turns)
        earlier_text = ""
        if known:
            earlier_text, _, text = text.partition(start_mark)
            if closer:
                text = text.partition(closer)[2]
        if chat.continue_final_message:
            text, _, after = text.rpartition(end_mark)
            text = text if after.startswith(" ") else text.rstrip()  # the template trims its messages
        images = self._image_writers.get(self._template(chat))
        token_ids = reserved.encode(images.spell(text, layouts) if images else text, must_fit)
        if known:
            start = known
            token_ids = self._after_end(known[-1], token_ids)
        else:
            start = self._tokenizer.encode("")[:1] if add_special_tokens else []
            start = [] if token_ids[: len(start)] == start else start
        if not images:
            return Prompt(start + token_ids)
        earlier_spans = [] if carrier is None else images.match(chat, carrier, marked_tiles(earlier_text, layouts))
        return images.expand(Prompt(start, earlier_spans), token_ids, marked_tiles(text, layouts))

    def _after_end(self, last_id: int, token_ids: list[int]) -> list[int]:
        """Return the ids that follow a turn with known ids. If the model ended that turn, drop the template's end."""
        if last_id not in self._info.end_ids and last_id not in self._tokenizer.special_ids:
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
        form = self._writers[self._tool_use].form
        if form is None and chat.tool_choice == "auto":
            raise InvalidRequestError(
                "tool_choice auto is not supported, because the chat template writes calls in an unknown form: "
                "use required, none or a named function"
            )
        return form or QWEN

    def _state_after_prompt(self, chat: Chat, prompt_ids: list[int], form: ThoughtForm | None) -> tuple[Thinking, str]:
        """Return whether the model can think where the prompt ends, and any start of the answer that it has."""
        tail = self._tokenizer.decode(prompt_ids[-_TAIL_TOKENS:])
        said = self._said(chat, tail)
        if form is None:
            return Thinking.NO, said
        if form == ANALYSIS and chat.continue_final_message and "generation_token_ids" not in chat.messages[-1]:
            return Thinking.NO, said  # the names of channels in a message are only text
        if form == ANALYSIS and chat.continue_final_message and not self._is_mid_thought(prompt_ids, said, form):
            return Thinking.NO, said.rpartition(FINAL)[2]
        if tail.rstrip().endswith(form.opener) or self._is_mid_thought(prompt_ids, said, form):
            return Thinking.STARTED, ""
        if tail.rstrip().endswith(form.closer) or chat.continue_final_message:
            return Thinking.NO, said.rpartition(form.closer)[2].lstrip() if form.closer in said else said
        return Thinking.MAY_START, ""

    def _said(self, chat: Chat, tail: str) -> str:
        """Return the assistant's turn so far. It is empty unless the reply continues that turn."""
        last = chat.messages[-1]
        if not chat.continue_final_message or last["role"] != "assistant":
            return ""
        if "generation_token_ids" in last:
            return b"".join(map(self._tokenizer.token_bytes, last["generation_token_ids"])).decode(errors="ignore")
        content = after_images(str(last.get("content", "")))
        return content if tail[-1:] == content[-1:] else content.rstrip()

    def _is_mid_thought(self, prompt_ids: list[int], said: str, form: ThoughtForm) -> bool:
        """Return whether the turn so far is open thoughts. Their opener is its start, or stands just before it."""
        end = self._tokenizer.decode(prompt_ids[-len(said.encode()) - _TAIL_TOKENS :])  # a token has a byte at least
        before = end.rpartition(said.strip())[0] if said.strip() else end
        opened = before.rstrip().endswith(form.opener) or said.lstrip().startswith(form.opener)
        return opened and form.closer not in said

    def _render(self, chat: Chat, turns: list[Turn], escaper: Escaper | None) -> str:
        template = self._template(chat)
        functions = [tool["function"] for tool in chat.tools]
        asked = _variables(chat, template)
        if escaper:
            turns = list(map(escaper.turn, turns))
            functions = list(map(escaper.fields, functions))
            asked = escaper.fields(asked)
        defaults = {template.name_for(key): value for key, value in self._default_kwargs.items()}
        variables = {"documents": None} | defaults | asked
        variables["add_generation_prompt"] = chat.add_generation_prompt is not False and not chat.continue_final_message
        writer = self._writers[template]
        render = self._image_writers.get(template, template).render
        refusals = []
        for version in _versions(turns, functions):
            try:
                return render(variables | writer.variables(*version))
            except InvalidRequestError as refusal:
                refusals.append(refusal)
        raise refusals[-1]


def _versions(turns: list[Turn], functions: list[dict[str, Any]]) -> Iterator[tuple[list[Turn], list[dict[str, Any]]]]:
    """Yield a chat's turns and functions as they are, and then in the simpler shapes that more templates take."""
    yield turns, functions
    plain = list(map(with_plain_schema, functions))
    if plain != functions:
        yield turns, plain
    if (ordered := in_strict_order(turns)) != turns:
        yield ordered, functions
        if plain != functions:
            yield ordered, plain


def _stand_in(turn: Turn, mark: str, writer: TurnWriter) -> tuple[Turn, str, str]:
    """Return a short turn to render in place of one whose ids are known, and a text that shows where it ends.

    If the third value is not empty, the turn ends only with the first such closer after that text.
    """
    form = writer.form
    if form == HARMONY and "tool_calls" in turn:  # a result is headed by the name of the call before it
        call = turn["tool_calls"][-1]._replace(text=f'{{"{mark}": 0}}', arguments={mark: 0})
        return {"role": "assistant", "content": "", "tool_calls": [call]}, call.text, ""
    if form and form.closer and writer.loses_stray_results and "tool_calls" in turn:  # its results need its calls
        calls = [call._replace(text="{}", arguments={}) for call in turn["tool_calls"]]
        calls[-1] = calls[-1]._replace(text=f'{{"{mark}": 0}}', arguments={mark: 0})
        return {"role": "assistant", "content": "", "tool_calls": calls}, mark, form.closer
    return {"role": "assistant", "content": mark}, mark, ""


def _variables(chat: Chat, template: ChatTemplate) -> dict[str, Any]:
    """Return the template's variables that a chat asks for. Each way to ask for thinking becomes the template's own."""
    variables = dict(chat.chat_template_kwargs)
    switch = template.thinking_switch
    effort = chat.reasoning_effort
    if effort is not None:
        reads_effort = "reasoning_effort" in template.variables
        # gpt-oss's template writes any level as it is given. One that looks for `high`, as GLM-5.3's does, takes an
        # unknown level for its default.
        writes_any_level = not switch and "high" not in template.words
        passes_none = reads_effort and ("none" in template.words or writes_any_level)
        if effort == "none" and not passes_none:
            variables["enable_thinking"] = False
        elif reads_effort:
            variables["reasoning_effort"] = effort
        elif effort not in _LEVELS:
            raise checks.refuse("reasoning_effort", f"one of none, {', '.join(_LEVELS)}", effort)
        if switch and "enable_thinking" not in variables:
            variables.setdefault(switch, effort != "none")
    if switch and chat.thinking_token_budget is not None and "enable_thinking" not in variables:
        variables.setdefault(switch, chat.thinking_token_budget > 0)
    if switch != "enable_thinking" and isinstance(variables.get("enable_thinking"), bool):
        wanted = variables.pop("enable_thinking")
        thinks = thoughts_of(template.source) is not None
        if switch:
            variables[switch] = wanted
        elif wanted != thinks:
            how = "always" if thinks else "never"
            raise InvalidRequestError(f"enable_thinking and reasoning_effort cannot change a model that {how} thinks")
    if unread := [key for key in variables if key not in template.variables or key in RESERVED_VARIABLES]:
        named = ", ".join(f"{key!a:.100}" for key in unread[:32])
        raise InvalidRequestError(f"chat_template_kwargs has {named}, which the chat template does not take")
    return variables
