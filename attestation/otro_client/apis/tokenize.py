"""vLLM's route for the tokens of a prompt or of a chat."""

import struct

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import Field

from otro_client.apis.bodies import MAX_MESSAGES
from otro_client.apis.chats import to_conversation
from otro_client.apis.gateway import Gateway
from otro_client.apis.parameters import ChatParameters, Message
from otro_client.requests.composer import Composer
from otro_client.requests.errors import unsupported
from otro_protocol import wire
from otro_protocol.wire import ApiError


class TokenizeParameters(ChatParameters):
    """So the body of a chat can be sent as it is."""

    inert = ChatParameters.inert | {"return_token_strs": False}

    prompt: str | None = None
    messages: list[Message] = Field([], min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = None

    def compose(self, composer: Composer) -> list[wire.Request]:
        if (self.prompt is None) == (not self.messages):
            raise ApiError("Give either 'prompt' or 'messages'.", param="prompt")
        if self.messages and self.add_special_tokens:
            message = "A chat has the special tokens that its template writes, and no others."
            raise unsupported("add_special_tokens", message)
        if self.tools and not self.messages:
            raise ApiError("'tools' need 'messages'.", param="tools")
        source = to_conversation(self) if self.prompt is None else self.prompt
        special = self.add_special_tokens is not False
        return [composer.to_tokenize(source, self.generation(), special)]


def add_routes(routes: APIRouter, gateway: Gateway) -> None:
    @routes.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        asked = await gateway.read(request, TokenizeParameters)
        composer, (data,) = await gateway.fetch(asked.model, asked.compose)
        # Pads come before the ids, and the last row is filled up. No id's top byte is padding.
        words, count = b"".join(data.rows).rstrip(wire.PADDING), data.prompt_tokens
        tokens = struct.unpack_from(f"<{count}I", words, len(words) - 4 * count)
        context = composer.card.context_length
        return JSONResponse({"count": count, "max_model_len": context, "tokens": tokens})
