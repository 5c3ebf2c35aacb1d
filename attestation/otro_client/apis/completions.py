"""The routes of OpenAI's chats and completions."""

from functools import partial

from fastapi import APIRouter, Request, Response

from otro_client.apis.answers import ChatChoice, TextChoice, error_event, write_answer
from otro_client.apis.gateway import Gateway, Plan
from otro_client.apis.parameters import ChatParameters, CompletionParameters
from otro_client.apis.prompts import compose_chat, compose_completion
from otro_client.apis.refusals import answering


def add_routes(routes: APIRouter, gateway: Gateway) -> None:
    @routes.post("/v1/chat/completions")
    async def complete_chat(request: Request) -> Response:
        def choices(plan: Plan) -> list[ChatChoice]:
            return [ChatChoice(plan.prompts[0].parser(), chat.logprobs) for _ in range(chat.n)]

        chat = await gateway.read(request, ChatParameters)
        answer = await gateway.ask(chat.model, partial(compose_chat, chat))
        chunks = write_answer(answer, chat, choices)
        return answering(request.scope, chunks, chat.stream, error_event)

    @routes.post("/v1/completions")
    async def complete_text(request: Request) -> Response:
        def choices(plan: Plan) -> list[TextChoice]:
            texts = [prompt if isinstance(prompt, str) else "" for prompt in asked.prompt]
            return [
                TextChoice(composed.parser(), text, asked.echo, asked.logprobs is not None)
                for composed, text in zip(plan.prompts, texts, strict=True)
                for _ in range(asked.n)
            ]

        asked = await gateway.read(request, CompletionParameters)
        answer = await gateway.ask(asked.model, partial(compose_completion, asked))
        chunks = write_answer(answer, asked, choices)
        return answering(request.scope, chunks, asked.stream, error_event)
