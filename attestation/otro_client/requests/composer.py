"""Composes the requests for one model: a conversation or a plain prompt, and its reply's parser."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from otro_client.conversation import Conversation
from otro_client.replies.parser import THINK, THINK_END, TOOL_CALL, ReplyFormat, ReplyParser
from otro_client.requests.generation import Defaults, Generation
from otro_client.requests.padding import pad_request
from otro_client.requests.unsafe import calls_schema
from otro_client.templates.template import ChatTemplate, Rendering
from otro_protocol import wire
from otro_protocol.wire import ApiError, ModelCard


@dataclass(frozen=True, repr=False)
class Composed:
    request: wire.Request
    _reply_format: ReplyFormat

    def parser(self) -> ReplyParser:
        """Each choice needs its own, and all of its text goes through it."""
        return ReplyParser(self._reply_format)


class Composer:
    """Errors name parameters as OpenAI's chats do."""

    def __init__(self, card: ModelCard, defaults: Defaults | None = None) -> None:
        self.card, self.defaults = card, defaults or Defaults()
        self._templates = {
            name: ChatTemplate(source, card) for name, source in card.chat_templates.items()
        }

    def render(self, conversation: Conversation) -> Rendering:
        template = self._template_for(conversation)
        options = _template_options(conversation, template)
        return template.render_conversation(replace(conversation, template_options=options))

    def chat(self, conversation: Conversation, generation: Generation) -> Composed:
        template = self._template_for(conversation)
        schema, forced = conversation.answer_schema, conversation.must_call
        if forced and not conversation.callable_tools:
            message = "'tool_choice' asks for a tool that is not in 'tools'."
            raise ApiError(message, param="tool_choice")
        if not forced and conversation.tools and schema is not None:
            message = "With tools, 'response_format' needs 'tool_choice' to be 'none'."
            raise _unsupported("response_format", message)
        if not forced and any(tool.strict for tool in conversation.tools):
            message = "Strict tools need 'tool_choice' to be 'required' or a named function."
            raise _unsupported("tools", message)
        if forced:
            schema = calls_schema(conversation)
        if schema is not None:
            self._require_opt_in(generation, "tool_choice" if forced else "response_format")
            conversation = replace(conversation, effort="none")
        rendering = self.render(conversation)
        can_think = THINK_END in template.source and schema is None
        tagged = TOOL_CALL in template.source and TOOL_CALL not in self.card.control_tokens
        reply_format = ReplyFormat(
            can_think=can_think,
            starts_thinking=can_think and rendering.text.rstrip().endswith(THINK),
            tools=frozenset(tool.name for tool in conversation.tools),
            tagged_calls=tagged and not forced,
            parallel_calls=conversation.parallel_calls,
        )
        request = pad_request(rendering, generation, self.card, self.defaults, schema)
        return Composed(request, reply_format)

    def completion(
        self,
        prompt: str | list[int],
        generation: Generation,
        schema: Mapping[str, Any] | None = None,
    ) -> Composed:
        if schema is not None:
            self._require_opt_in(generation, "response_format")
        request = pad_request(prompt, generation, self.card, self.defaults, schema)
        return Composed(request, ReplyFormat())

    def _template_for(self, conversation: Conversation) -> ChatTemplate:
        uses_tools = conversation.tools or conversation.has_calls
        name = "tool_use" if uses_tools and "tool_use" in self._templates else "default"
        if not (template := self._templates.get(name)):
            message = f"{self.card.name} has no chat template. Use /v1/completions."
            raise _unsupported("messages", message)
        if uses_tools and "tools" not in template.variables:
            message = f"The chat template of {self.card.name} has no place for tools."
            raise _unsupported("tools" if conversation.tools else "messages", message)
        if conversation.tools and "<function=" in template.source:
            raise _unsupported("tools", "Tool calls that are written as XML are not supported.")
        return template

    def _require_opt_in(self, generation: Generation, param: str) -> None:
        if not (self.defaults.unsafe_structured_output or generation.unsafe_structured_output):
            raise ApiError(
                f"This '{param}' makes the engine follow a grammar, which branches on the schema "
                "and on every token of the answer, so the host could learn both. To accept that, "
                'add "unsafe_structured_output": true to the request (extra_body in the openai '
                "SDK), or start `otro proxy` or `otro serve` with --unsafe-structured-output.",
                code="opt_in_required",
                param=param,
            )


def _template_options(conversation: Conversation, template: ChatTemplate) -> dict[str, Any]:
    """An option that the template doesn't read changes nothing, and neither does such an effort."""
    asked = dict(conversation.template_options)
    if (effort := conversation.effort) is not None:
        asked = {"enable_thinking": effort != "none", "reasoning_effort": effort} | asked
    return {name: value for name, value in asked.items() if name in template.options}


def _unsupported(param: str, message: str) -> ApiError:
    return ApiError(message, code="unsupported_parameter", param=param)
