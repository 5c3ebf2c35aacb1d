"""The OpenAI routes."""

import asyncio
import re
import time
from collections.abc import Sequence
from typing import Any

import httpx
from fastapi import APIRouter, Depends, FastAPI, Request, Response

from otro_client.apis.answers import ChatChoice, TextChoice, error_event, write_answer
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
    """An OpenAI endpoint for the guest that `client` reaches."""
    guest = GuestClient(client)
    card = await guest.card()
    prompts = Prompts(card, unsafe_structured_output, overlap)
    model = {
        "id": card.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "otro",
        "max_model_len": card.context_length,
    }
    routes = APIRouter(dependencies=[Depends(_refuse_web_pages)])

    @routes.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @routes.get("/ready")
    async def ready() -> dict[str, str]:
        await guest.check_ready()
        return {"status": "ready"}

    @routes.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @routes.get("/v1/models/{name:path}")
    async def get_model(name: str) -> dict[str, Any]:
        _check_model(name, card.name)
        return model

    @routes.post("/v1/chat/completions")
    async def complete_chat(request: Request) -> Response:
        body = await read_body(request, MAX_BODY_BYTES)
        chat = await asyncio.to_thread(ChatParameters.parse, body)
        _check_model(chat.model, card.name)
        padded, reply_format = await asyncio.to_thread(prompts.chat, chat)
        choices = [ChatChoice(reply_format, chat.logprobs) for _ in range(chat.n)]
        return answer([padded], choices, chat)

    @routes.post("/v1/completions")
    async def complete_text(request: Request) -> Response:
        body = await read_body(request, MAX_BODY_BYTES)
        completion = await asyncio.to_thread(CompletionParameters.parse, body)
        _check_model(completion.model, card.name)
        padded = await asyncio.to_thread(prompts.completion, completion)
        texts = [prompt if isinstance(prompt, str) else "" for prompt in completion.prompt]
        choices = [
            TextChoice(text, completion.echo, completion.logprobs is not None)
            for text in texts
            for _ in range(completion.n)
        ]
        return answer(padded, choices, completion)

    def answer(
        requests: list[wire.Request],
        choices: Sequence[ChatChoice | TextChoice],
        parameters: Parameters,
    ) -> Response:
        events = interleave([guest.generate(r, prompt) for prompt, r in enumerate(requests)])
        chunks = write_answer(events, choices, parameters, card.name)
        media_type = "text/event-stream" if parameters.stream else "application/json"
        return StreamedResponse(chunks, media_type, error_event)

    app = new_app()
    app.include_router(routes)
    return app


def _check_model(asked: str, served: str) -> None:
    if asked.lower() not in ("", "default", served.lower(), served.lower().rpartition("/")[2]):
        message = f"The model '{asked[:200]}' is not served here. Use '{served}'."
        raise ApiError(message, status=404, code="model_not_found", param="model")


async def _refuse_web_pages(request: Request) -> None:
    """Any page can post to loopback, and one whose name resolves to loopback can read it too."""
    if "origin" in request.headers or not _LOCAL_HOST.fullmatch(request.headers.get("host", "")):
        message = "This endpoint serves local programs, at localhost or 127.0.0.1, not web pages."
        raise ApiError(message, status=403, code="forbidden_origin")
