"""The models of a service's replicas. There are two while the operator changes the model."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from otro_client.requests.composer import Composer
from otro_client.requests.generation import Defaults
from otro_client.session.guest import GuestClient
from otro_client.templates.template import UnusableTemplateError
from otro_protocol.wire import ApiError, ModelCard

T = TypeVar("T")


class Models:
    def __init__(self, guest: GuestClient, defaults: Defaults) -> None:
        self.guest, self._defaults = guest, defaults
        self._known: deque[Composer] = deque(maxlen=4)
        self._last: Composer | None = None
        self._compiling = asyncio.Lock()

    async def load(self, card: ModelCard) -> Composer:
        """Raises UnusableTemplateError."""
        async with self._compiling:
            composer = next((known for known in self._known if known.card == card), None)
            if composer is None:
                composer = await asyncio.to_thread(Composer, card, self._defaults)
                self._known.append(composer)
        self._last = composer
        return composer

    async def of(self, card: ModelCard) -> Composer:
        try:
            return await self.load(card)
        except UnusableTemplateError as error:
            raise ApiError(str(error), code="template_error") from error

    async def last(self) -> Composer:
        """That of the replica which was met last."""
        return self._last or await self.of(await self.guest.card())

    async def current(self) -> Composer:
        """That of a replica which answers now or, if none does, the last."""
        if self._last:
            with suppress(ApiError):
                return await self.of(await self.guest.card())
        return await self.last()


class Draft(Generic[T]):
    """What one request becomes, made again if it reaches a replica with another model."""

    # For the replica that the request went to last.
    made: T

    def __init__(self, models: Models, make: Callable[[Composer], T]) -> None:
        self._models, self._make = models, make
        self._by_model: dict[Composer, T] = {}
        self._making = asyncio.Lock()

    async def begin(self) -> T:
        """Refuses a wrong request before it is sent, unless the model has changed to fit it."""
        last = await self._models.last()
        try:
            return await self._for(last)
        except ApiError:
            if (current := await self._models.current()) is last:
                raise
        return await self._for(current)

    async def for_card(self, card: ModelCard) -> T:
        return await self._for(await self._models.of(card))

    async def _for(self, composer: Composer) -> T:
        async with self._making:
            if composer not in self._by_model:
                self._by_model[composer] = await asyncio.to_thread(self._make, composer)
        self.made = self._by_model[composer]
        return self.made
