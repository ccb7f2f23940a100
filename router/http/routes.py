"""The routes of inference: OpenAI's, Anthropic's, and vLLM's for the tokenizer."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import fastapi
from fastapi.responses import Response

from baton.checks import Check
from baton.router.chat.reader import ChatRequest
from baton.router.http import parsing
from baton.router.http.dialects.messages import request as messages
from baton.router.http.dialects.messages.reply import MessageRenderer
from baton.router.http.dialects.requests import Translated
from baton.router.http.dialects.responses import request as responses
from baton.router.http.dialects.responses.reply import ResponseRenderer
from baton.router.http.openapi import describe_api
from baton.router.http.receiving import read_body
from baton.router.http.rendering import ChatRenderer, CompletionRenderer, token_name
from baton.router.http.replies import Json, json_response
from baton.router.http.sending import GeneratedResponse
from baton.router.intake.intake import Intake
from baton.router.intake.sizes import run_sized
from baton.router.service import Router

T = TypeVar("T")
Asked = TypeVar("Asked", bound=Translated)
Handler = Callable[[Router, bytes], Awaitable[Response]]


async def _parse(parse: Callable[[Any], T], body: bytes) -> T:
    return await run_sized(len(body), lambda: parse(parsing.load(body)))


async def completions(router: Router, body: bytes) -> GeneratedResponse:
    """Continue one or more prompts."""
    intake = router.intake
    call, prompts = await _parse(parsing.parse_completion, body)
    requests = await intake.build(prompts, call.params, call.stream, call.model)
    return GeneratedResponse(router, CompletionRenderer(call, requests, intake))


async def chat(router: Router, body: bytes) -> GeneratedResponse:
    """Answer a conversation."""
    intake = router.intake
    call, conversation = await _parse(parsing.parse_chat, body)
    request = await intake.build_chat(conversation, call.params, call.stream, len(body), call.model)
    return GeneratedResponse(router, ChatRenderer(call, request, intake))


async def _translated(router: Router, body: bytes, parse: Callable[[Any], Asked]) -> tuple[Asked, ChatRequest, Intake]:
    intake = router.intake
    asked = await _parse(parse, body)
    streams = asked.given.get("stream", False)
    return (
        asked,
        await intake.build_chat(asked.chat, asked.params, streams, len(body), asked.given.get("model")),
        intake,
    )


async def respond(router: Router, body: bytes) -> GeneratedResponse:
    """Answer a conversation in OpenAI's Responses form."""
    return GeneratedResponse(router, ResponseRenderer(*await _translated(router, body, responses.parse)))


async def create_message(router: Router, body: bytes) -> GeneratedResponse:
    """Answer a conversation in Anthropic's form."""
    return GeneratedResponse(router, MessageRenderer(*await _translated(router, body, messages.parse)))


async def count_tokens(router: Router, body: bytes) -> Response:
    """Count the prompt of a conversation in Anthropic's form."""
    asked = await _parse(messages.parse, body)
    model = asked.given.get("model")
    token_ids = await router.intake.tokenize(asked.chat, asked.params.add_special_tokens, len(body), model)
    return json_response({"input_tokens": len(token_ids)})


async def tokenize(router: Router, body: bytes) -> Response:
    """Give the token ids of a prompt or a conversation."""
    intake = router.intake
    given, source = await _parse(parsing.parse_tokenize, body)
    token_ids = await intake.tokenize(source, given.get("add_special_tokens"), len(body), given.get("model"))
    reply: Json = {"count": len(token_ids), "max_model_len": intake.info.max_model_len, "tokens": token_ids}
    if given.get("return_token_strs"):
        reply["token_strs"] = await run_sized(
            len(token_ids), list, (token_name(intake.tokenizer, i) for i in token_ids)
        )
    return json_response(reply)


async def detokenize(router: Router, body: bytes) -> Response:
    """Give the text of token ids."""
    given = await _parse(lambda content: parsing.DETOKENIZE("", content), body)
    router.intake.check_model(given.get("model"))
    return json_response({"prompt": await router.intake.detokenize(given["tokens"])})


POSTS: dict[str, tuple[Handler, Check[Any]]] = {
    "/v1/completions": (completions, parsing.COMPLETION),
    "/v1/chat/completions": (chat, parsing.CHAT),
    "/v1/responses": (respond, responses.REQUEST),
    "/v1/messages": (create_message, messages.REQUEST),
    "/v1/messages/count_tokens": (count_tokens, messages.REQUEST),
    "/tokenize": (tokenize, parsing.TOKENIZE),
    "/detokenize": (detokenize, parsing.DETOKENIZE),
}


def _endpoint(router: Router, handle: Handler) -> Callable[[fastapi.Request], Awaitable[Response]]:
    async def endpoint(request: fastapi.Request) -> Response:
        with router.intake.unread.counting() as count:
            return await handle(router, await read_body(request, count))

    return endpoint


def inference(router: Router) -> fastapi.APIRouter:
    app = fastapi.APIRouter()
    started = int(time.time())
    for path, (handle, _) in POSTS.items():
        app.add_api_route(path, _endpoint(router, handle), methods=["POST"])

    def served_names() -> list[str]:
        return [*router.intake.names, *router.intake.adapters]

    def card(name: str) -> Json:
        intake = router.intake
        adapter = intake.check_model(name)
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "baton",
            **({"parent": intake.info.model} if adapter else {}),
            "max_model_len": intake.info.max_model_len,
            "has_chat_template": intake.can_chat(adapter),
        }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(map(card, served_names()))})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return json_response(card(name))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        posts = {path: (str(handle.__doc__), check.schema) for path, (handle, check) in POSTS.items()}
        return json_response(describe_api(posts, served_names()))

    return app
