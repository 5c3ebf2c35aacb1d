"""The routes of OpenAI's Responses API."""

import asyncio
from collections import defaultdict

from fastapi import APIRouter, Request, Response

from otro_client.apis.access import caller_of
from otro_client.apis.bodies import Json
from otro_client.apis.gateway import Gateway
from otro_client.apis.refusals import answering
from otro_client.apis.reply import Reply, count_prompt
from otro_client.apis.responses.answers import ResponseWriter
from otro_client.apis.responses.parameters import ResponseParameters
from otro_client.apis.responses.store import Store, parsed
from otro_client.apis.responses.turns import to_conversation
from otro_client.requests.errors import unsupported

_NAMES = {
    "response_format": "text.format",
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "prompt": "input",
}


def add_routes(routes: APIRouter, gateway: Gateway) -> None:
    stores = defaultdict[str, Store](Store)

    def store_of(request: Request) -> Store:
        return stores[caller_of(request.scope)]

    @routes.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        asked, store = await gateway.read(request, ResponseParameters), store_of(request)
        items = store.history(asked)
        conversation, tools = await asyncio.to_thread(lambda: to_conversation(asked, parsed(items)))
        generation = asked.generation(
            max_tokens=asked.max_output_tokens,
            top_logprobs=asked.top_logprobs if asked.wants_logprobs else None,
        )
        reply = Reply(gateway, asked.model, conversation, generation, _NAMES)
        writer = ResponseWriter(asked, reply, tools, lambda response: store.keep(response, items))
        return answering(request.scope, writer.chunks(), asked.stream, writer.error_event)

    @routes.post("/v1/responses/input_tokens")
    async def count_tokens(request: Request) -> Json:
        asked = await gateway.read(request, ResponseParameters)
        items = store_of(request).history(asked)
        conversation, _ = await asyncio.to_thread(lambda: to_conversation(asked, parsed(items)))
        count = await count_prompt(gateway, asked.model, conversation, asked.generation(), _NAMES)
        return {"object": "response.input_tokens", "input_tokens": count}

    @routes.get("/v1/responses/{response_id}")
    async def get_response(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream", "false") != "false":
            raise unsupported("stream", "A stored response can't be streamed again.")
        return Response(store_of(request).response(response_id), media_type="application/json")

    @routes.delete("/v1/responses/{response_id}")
    async def delete_response(request: Request, response_id: str) -> Json:
        store_of(request).delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}
