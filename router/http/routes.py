"""The routes of inference: the four that generate text, those of the tokenizer, and the list of models."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import fastapi
from fastapi.responses import Response

from baton import chat, checks
from baton.chat import Chat
from baton.checks import MAX_PROMPT_LENGTH, Check, boolean, record, text
from baton.concurrency import run_sized
from baton.errors import InvalidRequestError
from baton.requests.builder import MAX_TOKENIZED
from baton.router.http.dialects import chat_completions, completions, custom_chat
from baton.router.http.dialects.logprobs import token_name
from baton.router.http.dialects.messages import request as messages
from baton.router.http.dialects.messages.reply import MessageRenderer
from baton.router.http.dialects.responses import request as responses
from baton.router.http.dialects.responses.reply import ResponseRenderer
from baton.router.http.openapi import describe_api
from baton.router.http.receiving import parse_body, read_body
from baton.router.http.replies import Json, json_response
from baton.router.http.sending import Dialect
from baton.router.intake.intake import Intake
from baton.router.service import Router

Handler = Callable[[Intake, bytes], Awaitable[Json]]

DIALECTS: dict[str, Dialect[Any]] = {
    "/v1/completions": Dialect(completions.parse, completions.build),
    "/v1/chat/completions": Dialect(chat_completions.parse, chat_completions.build),
    "/v1/responses": Dialect(responses.parse, ResponseRenderer.build),
    "/v1/messages": Dialect(messages.parse, MessageRenderer.build),
}

_TOKENIZE = record(
    {
        "model": completions.MODEL_NAME,
        "prompt": text(MAX_PROMPT_LENGTH, 0),
        **{name: check for name, check in chat.CHECKS.items() if name != "return_token_ids"},
        **custom_chat.CHECKS,
        "add_special_tokens": boolean,
        "enable_thinking": boolean,
        "return_token_strs": boolean,
    }
)
_DETOKENIZE = record({"model": completions.MODEL_NAME, "tokens": checks.token_ids(MAX_TOKENIZED)}, ("tokens",))


class Description(NamedTuple):
    """What /openapi.json says of a route."""

    summary: str
    body: Check[Any]


POSTS = {
    "/v1/completions": Description("Continue one or more prompts.", completions.REQUEST),
    "/v1/chat/completions": Description("Answer a conversation.", chat_completions.REQUEST),
    "/v1/responses": Description("Answer a conversation in OpenAI's Responses form.", responses.REQUEST),
    "/v1/messages": Description("Answer a conversation in Anthropic's form.", messages.REQUEST),
    "/v1/messages/count_tokens": Description(
        "Count the prompt of a conversation in Anthropic's form.", messages.REQUEST
    ),
    "/tokenize": Description("Give the token ids of a prompt or a conversation.", _TOKENIZE),
    "/detokenize": Description("Give the text of token ids.", _DETOKENIZE),
}


def parse_tokenize(content: Any) -> tuple[Json, str | Chat]:
    """Return the checked fields of a body for /tokenize, and the prompt or the chat that is to be tokenized."""
    given = _TOKENIZE("", content)
    if "prompt" in given:
        chat_fields = [name for name in given if name in chat.CHECKS or name == "enable_thinking"]
        if chat_fields:
            raise InvalidRequestError(f"prompt and {chat_fields[0]} cannot go together")
        return given, given["prompt"]
    if "messages" not in given:
        raise InvalidRequestError("the request needs prompt or messages")
    return given, chat_completions.chat_of(given)


async def _tokenize(intake: Intake, body: bytes) -> Json:
    given, source = await parse_body(body, parse_tokenize, intake.info.takes_images)
    token_ids = await intake.tokenize(source, given.get("add_special_tokens"), len(body), given.get("model"))
    reply: Json = {"count": len(token_ids), "max_model_len": intake.info.max_model_len, "tokens": token_ids}
    if given.get("return_token_strs"):
        names = (token_name(intake.tokenizer, token_id) for token_id in token_ids)
        reply["token_strs"] = await run_sized(len(token_ids), list, names)
    return reply


async def _detokenize(intake: Intake, body: bytes) -> Json:
    given = await parse_body(body, partial(_DETOKENIZE, ""))
    intake.check_model(given.get("model"))
    return {"prompt": await intake.detokenize(given["tokens"])}


async def _count_tokens(intake: Intake, body: bytes) -> Json:
    translated = await parse_body(body, messages.parse, intake.info.takes_images)
    model = translated.given.get("model")
    token_ids = await intake.tokenize(translated.chat, translated.params.add_special_tokens, len(body), model)
    return {"input_tokens": len(token_ids)}


def _endpoint(router: Router, handle: Handler) -> Callable[[fastapi.Request], Awaitable[Response]]:
    async def endpoint(request: fastapi.Request) -> Response:
        with router.intake.unread.counting() as count:
            body = await read_body(request, count, checks.max_body_bytes(router.intake.info.takes_images))
            return json_response(await handle(router.intake, body))

    return endpoint


def tokenizer_routes(router: Router) -> fastapi.APIRouter:
    app = fastapi.APIRouter()
    app.add_api_route("/tokenize", _endpoint(router, _tokenize), methods=["POST"])
    app.add_api_route("/detokenize", _endpoint(router, _detokenize), methods=["POST"])
    app.add_api_route("/v1/messages/count_tokens", _endpoint(router, _count_tokens), methods=["POST"])
    return app


def model_routes(router: Router) -> fastapi.APIRouter:
    """Return the routes that describe the served models and the API."""
    app = fastapi.APIRouter()
    started = int(time.time())

    def served_names() -> list[str]:
        return [*router.intake.names, *router.intake.adapters]

    def describe_model(name: str) -> Json:
        intake = router.intake
        adapter = intake.check_model(name)
        model: Json = {"id": name, "object": "model", "created": started, "owned_by": "baton"}
        if adapter:
            model["parent"] = intake.info.model
        return model | {
            "max_model_len": intake.info.max_model_len,
            "has_chat_template": intake.can_chat(adapter),
            "takes_images": intake.info.takes_images,
            "arithmetic": router.arithmetic,
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [describe_model(name) for name in served_names()]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(describe_model(name))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        posts = {path: (route.summary, route.body.schema) for path, route in POSTS.items()}
        return json_response(describe_api(posts, served_names()))

    return app
