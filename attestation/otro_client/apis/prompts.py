"""Translates the parameters of OpenAI's chats and completions for the composer."""

from dataclasses import replace

from otro_client.apis.chats import answer_schema, to_conversation
from otro_client.apis.parameters import (
    MAX_ANSWERS,
    ChatParameters,
    CompletionParameters,
    Parameters,
)
from otro_client.requests.composer import Composed, Composer
from otro_client.requests.generation import Defaults, Generation
from otro_protocol import wire
from otro_protocol.wire import ApiError, ModelCard


def compose_chat(chat: ChatParameters, composer: Composer) -> list[Composed]:
    if chat.top_logprobs and not chat.logprobs:
        raise ApiError("'top_logprobs' needs 'logprobs' to be true.", param="top_logprobs")
    top_logprobs = chat.top_logprobs if chat.logprobs else None
    generation = _generation(chat, chat.max_completion_tokens or chat.max_tokens, top_logprobs)
    return [composer.chat(to_conversation(chat), generation)]


def compose_completion(completion: CompletionParameters, composer: Composer) -> list[Composed]:
    prompts = completion.prompt
    if len(prompts) * completion.n > MAX_ANSWERS:
        raise ApiError(f"A request can ask for {MAX_ANSWERS} answers at most.", param="prompt")
    generation = _generation(completion, completion.max_tokens, completion.logprobs)
    # Otherwise the gateway has all that it needs for an echo. Spellings come with logprobs.
    is_plain = completion.logprobs is None and isinstance(prompts[0], str)
    # On the wire, only an echo may have no tokens after it.
    if completion.max_tokens == 0 or (completion.echo and not is_plain):
        generation = replace(generation, echo=True, top_logprobs=completion.logprobs or 0)
    schema = answer_schema(completion)
    return [composer.completion(prompt, generation, schema) for prompt in prompts]


class Prompts:
    """The padded requests of a model, for a program that sends them itself."""

    def __init__(
        self, card: ModelCard, unsafe_structured_output: bool = False, overlap: bool = True
    ) -> None:
        self.card = card
        self.composer = Composer(card, Defaults(overlap, unsafe_structured_output))

    def chat(self, chat: ChatParameters) -> tuple[wire.Request, Composed]:
        (composed,) = compose_chat(chat, self.composer)
        return composed.request, composed

    def completion(self, completion: CompletionParameters) -> list[wire.Request]:
        return [composed.request for composed in compose_completion(completion, self.composer)]


def _generation(asked: Parameters, max_tokens: int | None, top_logprobs: int | None) -> Generation:
    return asked.generation(
        n=asked.n,
        max_tokens=max_tokens,
        min_tokens=asked.min_tokens,
        stop=tuple(asked.stop),
        logit_bias={int(id_): bias for id_, bias in asked.logit_bias.items()},
        top_logprobs=top_logprobs,
    )
