"""The OpenAI routes."""

import asyncio
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import httpx
from fastapi import APIRouter, Depends, FastAPI, Request, Response

from otro_client.apis.answers import ChatChoice, Plan, TextChoice, error_event, write_answer
from otro_client.apis.models import Draft, Models
from otro_client.apis.parameters import (
    MAX_BODY_BYTES,
    ChatParameters,
    CompletionParameters,
    Parameters,
)
from otro_client.apis.prompts import Prompts
from otro_client.session.guest import GuestClient
from otro_protocol import wire
from otro_protocol.http.streaming import StreamedResponse, interleave, new_app, read_body
from otro_protocol.wire import ApiError

_LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


async def create_gateway(
    client: httpx.AsyncClient, *, overlap: bool = True, unsafe_structured_output: bool = False
) -> FastAPI:
    """An OpenAI endpoint for the guest that `client` reaches. Fails now if it can't be used."""
    models = _models(client, overlap, unsafe_structured_output)
    await models.load(await models.guest.card())
    return _gateway(models)


def create_lazy_gateway(
    client: httpx.AsyncClient, *, overlap: bool = True, unsafe_structured_output: bool = False
) -> FastAPI:
    """The same, but it leaves the guest alone until a request needs it."""
    return _gateway(_models(client, overlap, unsafe_structured_output))


def _models(client: httpx.AsyncClient, overlap: bool, unsafe_structured_output: bool) -> Models:
    return Models(
        GuestClient(client), lambda card: Prompts(card, unsafe_structured_output, overlap)
    )


def _gateway(models: Models) -> FastAPI:
    created = int(time.time())
    routes = APIRouter(dependencies=[Depends(_refuse_web_pages)])

    async def describe_model() -> dict[str, Any]:
        card = (await models.current()).card
        return {
            "id": card.name,
            "object": "model",
            "created": created,
            "owned_by": "otro",
            "max_model_len": card.context_length,
        }

    @routes.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @routes.get("/ready")
    async def ready() -> dict[str, str]:
        await models.guest.check_ready()
        return {"status": "ready"}

    @routes.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [await describe_model()]}

    @routes.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        _check_model(name, (model := await describe_model())["id"])
        return model

    @routes.post("/v1/chat/completions")
    async def complete_chat(request: Request) -> Response:
        body = await read_body(request, MAX_BODY_BYTES)
        chat = await asyncio.to_thread(ChatParameters.parse, body)
        return await _answer(models, chat, partial(_plan_chat, chat))

    @routes.post("/v1/completions")
    async def complete_text(request: Request) -> Response:
        body = await read_body(request, MAX_BODY_BYTES)
        completion = await asyncio.to_thread(CompletionParameters.parse, body)
        return await _answer(models, completion, partial(_plan_completion, completion))

    app = new_app()
    app.include_router(routes)
    return app


def _plan_chat(chat: ChatParameters, prompts: Prompts) -> Plan:
    _check_model(chat.model, prompts.card.name)
    padded, composed = prompts.chat(chat)
    choices = [ChatChoice(composed.parser(), chat.logprobs) for _ in range(chat.n)]
    return Plan(prompts.card.name, [padded], choices)


def _plan_completion(completion: CompletionParameters, prompts: Prompts) -> Plan:
    _check_model(completion.model, prompts.card.name)
    padded = prompts.completion(completion)
    texts = [prompt if isinstance(prompt, str) else "" for prompt in completion.prompt]
    choices = [
        TextChoice(text, completion.echo, completion.logprobs is not None)
        for text in texts
        for _ in range(completion.n)
    ]
    return Plan(prompts.card.name, padded, choices)


async def _answer(
    models: Models, parameters: Parameters, make_plan: Callable[[Prompts], Plan]
) -> Response:
    async def prepare(prompt: int, card: wire.ModelCard) -> wire.Request:
        return (await draft.for_card(card)).requests[prompt]

    draft = Draft(models, make_plan)
    streams = [
        models.guest.generate(padded, prompt, partial(prepare, prompt))
        for prompt, padded in enumerate((await draft.begin()).requests)
    ]
    chunks = write_answer(interleave(streams), parameters, lambda: draft.made)
    media_type = "text/event-stream" if parameters.stream else "application/json"
    return StreamedResponse(chunks, media_type, error_event)


def _check_model(asked: str, served: str) -> None:
    if asked.lower() not in ("", "default", served.lower(), served.lower().rpartition("/")[2]):
        message = f"The model '{asked[:200]}' is not served here. Use '{served}'."
        raise ApiError(message, status=404, code="model_not_found", param="model")


async def _refuse_web_pages(request: Request) -> None:
    """Any page can post to loopback, and one whose name resolves to loopback can read it too."""
    if "origin" in request.headers or not _LOCAL_HOST.fullmatch(request.headers.get("host", "")):
        message = "This endpoint serves local programs, at localhost or 127.0.0.1, not web pages."
        raise ApiError(message, status=403, code="forbidden_origin")
