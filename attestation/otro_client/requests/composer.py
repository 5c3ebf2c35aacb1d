"""Composes the requests for one model: a conversation or a plain prompt, and its reply's parser."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from otro_client.conversation import Conversation
from otro_client.grammars.answers import GrammarError, grammar_table
from otro_client.replies.controls import Controls
from otro_client.replies.declared import DeclaredParser
from otro_client.replies.formats import BARE_JSON
from otro_client.replies.markers import MarkerParser
from otro_client.replies.parser import ReplyFormat, ReplyParser
from otro_client.replies.recognition import MARKERS
from otro_client.replies.response_template import ResponseTemplate
from otro_client.requests.chats import ChatStyle
from otro_client.requests.errors import lacking, unsupported
from otro_client.requests.generation import Defaults, Generation
from otro_client.requests.padding import Constraint, Padding
from otro_client.requests.unsafe import calls_schema
from otro_client.templates.template import Rendering
from otro_protocol import wire
from otro_protocol.features import Feature
from otro_protocol.wire import ApiError, ModelCard

_OPT_IN = (
    "The engine's own grammar branches on the schema and on every token of the answer, so the host "
    'could learn both. To use it and accept that, add "unsafe_structured_output": true to the '
    "request (extra_body in the openai SDK), or start `otro proxy` or `otro serve` with "
    "--unsafe-structured-output."
)


@dataclass(frozen=True, repr=False)
class Composed:
    request: wire.Request
    # Each choice needs its own, and all of its text goes through it.
    parser: Callable[[], ReplyParser]


class Composer:
    """Errors name parameters as OpenAI's chats do."""

    def __init__(self, card: ModelCard, defaults: Defaults | None = None) -> None:
        self.card, self.defaults = card, defaults or Defaults()
        self._controls = Controls(
            card.control_tokens, MARKERS, Feature.CONTROL_MARKS in card.features
        )
        self._padding = Padding(card, self.defaults, self._controls.names)
        self._styles = {
            name: ChatStyle(source, card, self._controls)
            for name, source in card.chat_templates.items()
        }

    def render(self, conversation: Conversation) -> Rendering:
        return self._style(conversation).render(conversation)

    def to_tokenize(
        self, source: Conversation | str, generation: Generation, add_special_tokens: bool = True
    ) -> wire.Request:
        """A conversation has the special tokens that its template writes, and no others."""
        prompt = source if isinstance(source, str) else self.render(source)
        return self._padding.to_tokenize(prompt, generation, add_special_tokens)

    def chat(self, conversation: Conversation, generation: Generation) -> Composed:
        style, schema, forced = (
            self._style(conversation),
            conversation.answer_schema,
            conversation.must_call,
        )
        if forced and not conversation.callable_tools:
            message = "'tool_choice' asks for a tool that is not in 'tools'."
            raise ApiError(message, param="tool_choice")
        tools = conversation.callable_tools
        is_constrained = forced or schema is not None or any(tool.strict for tool in tools)
        if is_constrained and conversation.continues:
            message = "A message can't be continued under a schema, a forced call or a strict tool."
            raise unsupported("continue_final_message", message)
        if (forced or schema is not None) and self._allows_unsafe(generation):
            # Programs that opt in were written for answers that begin with the JSON.
            conversation = replace(conversation, effort=conversation.effort or "none")

        rendering = style.render(conversation)
        reply = style.reply_format(conversation, rendering.text)
        if not is_constrained and (declared := self._declared):
            request = self._padding.request(rendering, generation, Constraint(), True)
            return Composed(request, partial(DeclaredParser, reply, declared, rendering.text))
        param = "tool_choice" if forced else "tools" if schema is None else "response_format"
        # The engine's grammar takes one schema, so it can't leave the model a choice.
        has_unsafe_way = forced or not tools
        constraint = Constraint()
        if not is_constrained or self._has_grammars(generation, param, has_unsafe_way):
            reply = replace(reply, calls=style.call_format(forced) if tools else None)
        if is_constrained:
            if not (table := self._table(reply, schema, forced, generation, has_unsafe_way)):
                return self._unsafe_chat(style, conversation, generation)
            constraint = Constraint(table)
        request = self._padding.request(rendering, generation, constraint, style.reads_controls)
        return Composed(request, partial(MarkerParser, reply))

    def completion(
        self,
        prompt: str | list[int],
        generation: Generation,
        schema: Mapping[str, Any] | None = None,
    ) -> Composed:
        reply, constraint = ReplyFormat(self._controls, continues=True), Constraint()
        if schema is not None:
            self._has_grammars(generation, "response_format", has_unsafe_way=True)
            table = self._table(reply, schema, False, generation, has_unsafe_way=True)
            constraint = Constraint(table, None if table else schema)
        request = self._padding.request(prompt, generation, constraint, False)
        return Composed(request, partial(MarkerParser, reply))

    @cached_property
    def _declared(self) -> ResponseTemplate | None:
        spec = self.card.response_template
        return ResponseTemplate.load(spec) if spec and self._controls.are_marked else None

    def _style(self, conversation: Conversation) -> ChatStyle:
        uses_tools = conversation.tools or conversation.has_calls
        name = "tool_use" if uses_tools and "tool_use" in self._styles else "default"
        if name not in self._styles:
            raise unsupported(
                "messages", f"{self.card.name} has no chat template. Use /v1/completions."
            )
        return self._styles[name]

    def _allows_unsafe(self, generation: Generation) -> bool:
        return self.defaults.unsafe_structured_output or generation.unsafe_structured_output

    def _has_grammars(self, generation: Generation, param: str, has_unsafe_way: bool) -> bool:
        """If not, it raises unless the request may go the unsafe way."""
        if Feature.GRAMMAR in self.card.features:
            return True
        if not has_unsafe_way:
            raise lacking("follow a grammar that allows both calls and an answer", param)
        if not self._allows_unsafe(generation):
            message = f"This guest's release cannot hide a grammar. {_OPT_IN}"
            raise ApiError(message, code="opt_in_required", param=param)
        return False

    def _table(
        self,
        reply: ReplyFormat,
        schema: Mapping[str, Any] | None,
        forced: bool,
        generation: Generation,
        has_unsafe_way: bool,
    ) -> bytes:
        """Empty if the request is to go the unsafe way, which it has allowed."""
        if Feature.GRAMMAR not in self.card.features:
            return b""
        try:
            return grammar_table(reply, schema, forced)
        except GrammarError as error:
            if not (error.is_valid and has_unsafe_way):
                raise
            if self._allows_unsafe(generation):
                return b""
            raise ApiError(f"{error} {_OPT_IN}", code=error.code, param=error.param) from None

    def _unsafe_chat(
        self, style: ChatStyle, conversation: Conversation, generation: Generation
    ) -> Composed:
        """That grammar holds from the first token, and leaves no room to think."""
        if conversation.template_options.get("enable_thinking"):
            raise unsupported("chat_template_kwargs", "The unsafe grammar rules out thinking.")
        rendering = style.render(replace(conversation, effort="none"))
        schema, reply = conversation.answer_schema, ReplyFormat(self._controls)
        if conversation.must_call:
            schema = calls_schema(conversation)
            reply = replace(reply, calls=BARE_JSON, tools=conversation.callable_tools)
        request = self._padding.request(rendering, generation, Constraint(b"", schema), False)
        return Composed(request, partial(MarkerParser, reply))
