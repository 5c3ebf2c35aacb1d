"""One reply as a row of parts, which is how the Responses and the Messages API both give it."""

from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Literal

from otro_client.apis.gateway import Gateway
from otro_client.conversation import Conversation
from otro_client.replies.parser import Delta, MadeCall
from otro_client.requests.composer import Composed, Composer
from otro_client.requests.generation import Generation
from otro_client.session.guest import Candidate, Event
from otro_protocol import wire
from otro_protocol.wire import ApiError

# A call is held back until it is whole, and clients give up on a stream that stays silent.
QUIET_SECONDS = 10.0

Kind = Literal["reasoning", "text", "call"]


@dataclass(repr=False)
class Part:
    index: int
    kind: Kind
    call: MadeCall | None = None
    pieces: list[str] = field(default_factory=list)
    # If logprobs were asked for: each token, with the likeliest ones after it.
    tokens: list[list[Candidate]] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True, repr=False)
class Change:
    """The reply has begun or is still going on, or a part has opened, grown or closed."""

    what: Literal["begun", "quiet", "opened", "grown", "closed"]
    part: Part | None = None
    text: str = ""
    tokens: list[list[Candidate]] = field(default_factory=list)


class Reply:
    """`names` are the API's own for the parameters that errors name as OpenAI's chats do."""

    def __init__(
        self,
        gateway: Gateway,
        model: str,
        conversation: Conversation,
        generation: Generation,
        names: Mapping[str, str],
    ) -> None:
        self._gateway, self._names = gateway, names
        self._conversation, self._generation = conversation, generation
        self.model = model
        self.parts: list[Part] = []
        self.prompt_tokens = self.cached_tokens = self.tokens = self.reasoning_tokens = 0
        self.finish: Literal["stop", "length", "context"] | None = None
        # Known only with logprobs, since the guest leaves a stop string out of the text.
        self.stop_string: str | None = None
        self._open: Part | None = None
        self._unplaced: list[list[Candidate]] = []
        self._spelled = b""
        self._sent_max_tokens = False

    async def changes(self) -> AsyncGenerator[Change]:
        """Here `max_tokens` is only a ceiling: clients name more than the context has left."""
        try:
            try:
                async with aclosing(self._attempt(self._generation.max_tokens)) as changes:
                    async for change in changes:
                        yield change
            except ApiError as error:
                if error.code != "context_length_exceeded" or not self._sent_max_tokens:
                    raise
                async with aclosing(self._attempt(None)) as changes:
                    async for change in changes:
                        yield change
        except ApiError as error:
            raise renamed(error, self._names) from None

    async def _attempt(self, max_tokens: int | None) -> AsyncGenerator[Change]:
        def compose(composer: Composer) -> list[Composed]:
            generation = self._generation
            lengths = generation.hide_lengths or composer.defaults.hide_lengths
            if not (lengths and lengths.answer == "fixed"):  # Then it is a length, and no ceiling.
                fits = max_tokens is not None and max_tokens < composer.card.context_length
                generation = replace(generation, max_tokens=max_tokens if fits else None)
                self._sent_max_tokens = fits
            return [composer.chat(self._conversation, generation)]

        answer = await self._gateway.ask(self.model, compose)
        parser, heard = None, monotonic()
        async with aclosing(answer.events):
            async for event in answer.events:
                changes = []
                if parser is None:
                    self.model, parser = answer.plan.card.name, answer.plan.prompts[0].parser()
                    self.prompt_tokens, self.cached_tokens = (
                        event.prompt_tokens,
                        event.cached_tokens,
                    )
                    changes.append(Change("begun"))
                delta = parser.feed(event.text, last=event.finish is not None)
                self._count(event, delta)
                changes += self._grow(delta)
                if not changes and monotonic() - heard > QUIET_SECONDS:
                    changes.append(Change("quiet"))
                for change in changes:
                    heard = monotonic()
                    yield change
        if self.finish == "stop" and all(part.kind == "reasoning" for part in self.parts):
            # Clients look for a text or a call, and some would ask again without end.
            for change in self._begin("text"):
                yield change
        for change in self._close():
            yield change

    def _count(self, event: Event, delta: Delta) -> None:
        if event.is_token:
            self.tokens += 1
            if event.candidates:
                self._unplaced.append(event.candidates)
            # An end token has no candidates, and leaves nothing in which to find a stop string.
            earlier = self._spelled[-wire.MAX_STOP_BYTES :]
            self._spelled = earlier + event.candidates[0].spelling if event.candidates else b""
        if delta.reasoning:
            self.reasoning_tokens = self.tokens
        self.finish = event.finish or self.finish
        if event.finish == "length" and self.tokens != self._generation.max_tokens:
            self.finish = "context"
        if event.finish == "stop" and self._spelled and (stops := self._generation.stop):
            places = {stop: self._spelled.find(stop.encode()) for stop in stops}
            self.stop_string = min(stops, key=lambda stop: (places[stop] < 0, places[stop]))

    def _grow(self, delta: Delta) -> Iterator[Change]:
        texts: dict[Kind, str] = {"reasoning": delta.reasoning, "text": delta.content}
        for kind, text in texts.items():
            if text:
                if not self._open or self._open.kind != kind:
                    yield from self._begin(kind)
                yield self._append(text)
        for call in delta.calls:
            yield from self._begin("call", call)
            yield self._append(call.arguments)
            yield from self._close()

    def _begin(self, kind: Kind, call: MadeCall | None = None) -> Iterator[Change]:
        yield from self._close()
        self._open = Part(len(self.parts), kind, call)
        self.parts.append(self._open)
        yield Change("opened", self._open)

    def _append(self, text: str) -> Change:
        part, tokens, self._unplaced = self.parts[-1], self._unplaced, []
        part.pieces.append(text)
        part.tokens += tokens
        return Change("grown", part, text, tokens)

    def _close(self) -> Iterator[Change]:
        if part := self._open:
            self._open = None
            yield Change("closed", part)


async def count_prompt(
    gateway: Gateway,
    model: str,
    conversation: Conversation,
    generation: Generation,
    names: Mapping[str, str],
) -> int:
    """Only the guest has the tokenizer. An older one tells the count with an answer's token."""
    try:
        _, (data,) = await gateway.fetch(
            model, lambda composer: [composer.to_tokenize(conversation, generation)]
        )
        return data.prompt_tokens
    except ApiError as error:
        if error.code != "unsupported_by_guest":
            raise renamed(error, names) from None
    plain = replace(conversation, answer_schema=None, must_call=False)
    reply = Reply(gateway, model, plain, replace(generation, max_tokens=1), names)
    async for _ in reply.changes():
        pass
    return reply.prompt_tokens


def renamed(error: ApiError, names: Mapping[str, str]) -> ApiError:
    if not error.param or error.param not in names:
        return error
    message = str(error).replace(f"'{error.param}'", f"'{names[error.param]}'")
    return ApiError(message, status=error.status, code=error.code, param=names[error.param])
