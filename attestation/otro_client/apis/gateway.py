"""What the routes of all APIs share: reading a request, and sending it to the guest."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import TypeVar

import httpx
from fastapi import Request
from pydantic import TypeAdapter, ValidationError

from otro_base.errors import UsageError
from otro_base.schema import describe
from otro_client.apis.access import caller_of
from otro_client.apis.bodies import MAX_BODY_BYTES, Asking, Body
from otro_client.apis.models import Draft, Models
from otro_client.apis.options import Options
from otro_client.requests.composer import Composed, Composer
from otro_client.requests.generation import Defaults
from otro_client.requests.lengths import HideLengths
from otro_client.session.guest import Event, GuestClient
from otro_protocol import wire
from otro_protocol.http.streaming import interleave, read_body
from otro_protocol.wire import ApiError

B = TypeVar("B", bound=Body)


@dataclass(frozen=True, repr=False)
class Plan:
    """What to send to one model, and how to read its answers."""

    card: wire.ModelCard
    prompts: Sequence[Composed]


@dataclass(frozen=True, repr=False)
class Answer:
    events: AsyncGenerator[Event]
    _draft: Draft[Plan]

    @property
    def plan(self) -> Plan:
        """Ask at the first event, when it is known which model answers."""
        return self._draft.made


class Gateway:
    def __init__(self, client: httpx.AsyncClient, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
        aliases = options.get("aliases", ())
        self.aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
        self._cache_key = options.get("cache_key")
        self.models = Models(GuestClient(client), _defaults(options))

    async def read(self, request: Request, kind: type[B]) -> B:
        body = await asyncio.to_thread(kind.parse, await read_body(request, MAX_BODY_BYTES))
        if not isinstance(body, Asking):
            return body
        key = self._cache_key if body.prompt_cache_key is None else body.prompt_cache_key
        if key and (caller := caller_of(request.scope)):
            # Cache hits would otherwise let the holder of one API key probe another's prompts.
            key = f"{caller}\n{key}"
        return body.model_copy(update={"prompt_cache_key": key})

    async def ask(self, model: str, compose: Callable[[Composer], Sequence[Composed]]) -> Answer:
        """Refuses a wrong request now. Nothing is sent until the events are read."""

        def plan(composer: Composer) -> Plan:
            self.check_model(model, composer.card.name)
            return Plan(composer.card, compose(composer))

        async def prepare(prompt: int, card: wire.ModelCard) -> wire.Request:
            return (await draft.for_card(card)).prompts[prompt].request

        draft = Draft(self.models, plan)
        streams = [
            self.models.guest.generate(composed.request, prompt, partial(prepare, prompt))
            for prompt, composed in enumerate((await draft.begin()).prompts)
        ]
        return Answer(interleave(streams), draft)

    def check_model(self, asked: str, served: str) -> None:
        name = asked[:200].lower()
        if name in ("", "default", served.lower(), served.lower().rpartition("/")[2]):
            return
        if not any(fnmatchcase(name, alias.lower().replace("[", "[[]")) for alias in self.aliases):
            message = (
                f"The model '{asked[:200]}' is not served here. Use '{served}' or 'default', or "
                "give the proxy that name as an --alias."
            )
            raise ApiError(message, status=404, code="model_not_found", param="model")


def _defaults(options: Options) -> Defaults:
    try:
        lengths = TypeAdapter[HideLengths](HideLengths).validate_python(
            options.get("hide_lengths", False)
        )
    except ValidationError as error:
        raise UsageError(f"hide_lengths: {describe(error)}", "Correct that argument.") from None
    return Defaults(
        overlap=options.get("overlap", True),
        unsafe_structured_output=options.get("unsafe_structured_output", False),
        hide_lengths=lengths or None,
    )
