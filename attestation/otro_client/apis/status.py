"""The routes that say what is served, and whether it is ready."""

import time
from datetime import UTC, datetime

from fastapi import APIRouter, Request

from otro_client.apis.bodies import Json
from otro_client.apis.gateway import Gateway
from otro_client.apis.refusals import speaks_anthropic
from otro_protocol.wire import ModelCard


def add_routes(routes: APIRouter, gateway: Gateway) -> None:
    created = int(time.time())

    def describe(request: Request, name: str, card: ModelCard) -> Json:
        if speaks_anthropic(request.scope):
            return {
                "id": name,
                "type": "model",
                "display_name": card.name,
                "created_at": datetime.fromtimestamp(created, UTC).isoformat(),
                "lifecycle": "active",
                "max_input_tokens": card.context_length,
            }
        return {
            "id": name,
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
        await gateway.models.guest.check_ready()
        return {"status": "ready"}

    @routes.get("/v1/models")
    async def list_models(request: Request) -> Json:
        card = (await gateway.models.current()).card
        names = [card.name, *(alias for alias in gateway.aliases if "*" not in alias)]
        data = [describe(request, name, card) for name in names]
        if speaks_anthropic(request.scope):
            return {"data": data, "has_more": False, "first_id": names[0], "last_id": names[-1]}
        return {"object": "list", "data": data}

    @routes.get("/v1/models/{name:path}")
    async def get_model(request: Request, name: str) -> Json:
        card = (await gateway.models.current()).card
        gateway.check_model(name, card.name)
        return describe(request, card.name, card)
