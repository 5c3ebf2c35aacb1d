"""The routes of Anthropic's Messages API."""

import asyncio

from fastapi import APIRouter, Request, Response

from otro_client.apis.gateway import Gateway
from otro_client.apis.messages.answers import MessageWriter
from otro_client.apis.messages.parameters import CountParameters, MessageParameters
from otro_client.apis.messages.turns import to_conversation
from otro_client.apis.refusals import answering
from otro_client.apis.reply import Reply, count_prompt

_NAMES = {
    "response_format": "output_config.format",
    "stop": "stop_sequences",
    "prompt": "messages",
    "continue_final_message": "messages",
}


def add_routes(routes: APIRouter, gateway: Gateway) -> None:
    @routes.post("/v1/messages")
    async def create_message(request: Request) -> Response:
        asked = await gateway.read(request, MessageParameters)
        conversation = await asyncio.to_thread(to_conversation, asked)
        generation = asked.generation(
            max_tokens=asked.max_tokens,
            stop=tuple(asked.stop_sequences),
            # The tokens' spellings come with their logprobs, and tell which stop string matched.
            top_logprobs=0 if asked.stop_sequences else None,
        )
        writer = MessageWriter(asked, Reply(gateway, asked.model, conversation, generation, _NAMES))
        return answering(request.scope, writer.chunks(), asked.stream, writer.error_event)

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> dict[str, int]:
        asked = await gateway.read(request, CountParameters)
        conversation = await asyncio.to_thread(to_conversation, asked)
        count = await count_prompt(gateway, asked.model, conversation, asked.generation(), _NAMES)
        return {"input_tokens": count}
