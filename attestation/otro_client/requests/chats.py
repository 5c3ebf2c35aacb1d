"""One chat template of a model, with the way in which that model replies."""

from dataclasses import replace
from functools import cached_property

from otro_client.conversation import Conversation
from otro_client.replies import recognition
from otro_client.replies.controls import Controls
from otro_client.replies.formats import BARE_JSON, CallFormat, respelled
from otro_client.replies.parser import ReplyFormat
from otro_client.requests.errors import lacking, unsupported
from otro_client.requests.options import template_options
from otro_client.templates.fitting import render_fitted
from otro_client.templates.template import ChatTemplate, Rendering
from otro_protocol.wire import ModelCard


class ChatStyle:
    def __init__(self, source: str, card: ModelCard, controls: Controls) -> None:
        self.template = ChatTemplate(source, card)
        self._card, self._controls = card, controls
        self._reasoning = recognition.reasoning_format(self.template)

    @cached_property
    def calls(self) -> CallFormat | None:
        return recognition.call_format(self.template, self._card.control_tokens)

    @cached_property
    def reads_controls(self) -> bool:
        """The same for every chat, so that asking for marks says nothing about one."""
        return bool(self._controls.names.search(repr((self._reasoning, self.calls))))

    def render(self, conversation: Conversation) -> Rendering:
        if (
            conversation.tools or conversation.has_calls
        ) and "tools" not in self.template.variables:
            message = f"The chat template of {self._card.name} has no place for tools."
            raise unsupported("tools" if conversation.tools else "messages", message)
        options = template_options(conversation, self.template)
        return render_fitted(self.template, replace(conversation, template_options=options))

    def reply_format(self, conversation: Conversation, prompt: str) -> ReplyFormat:
        """Without calls. The prompt may end in open reasoning, or just after closing it."""
        reply = ReplyFormat(
            self._controls,
            continues=conversation.continues,
            tools=conversation.callable_tools,
            parallel_calls=conversation.parallel_calls,
            earlier_calls=sum(len(turn.calls) for turn in conversation.turns),
            is_json=conversation.answer_schema is not None,
        )
        if not (spelled := self._reasoning):
            return reply
        reasoning = respelled(spelled, self._controls.translate)
        if reasoning != spelled and not self._controls.are_marked:
            return reply
        is_open = prompt.rstrip().endswith(spelled.opening)
        if conversation.continues:
            said = len(conversation.turns[-1].text.strip()) + len(spelled.opening)
            own = prompt.rstrip()[-said - 2 :]
            is_open = own.rfind(spelled.opening) > own.rfind(spelled.closing)
        has_thought = prompt.rstrip().endswith(spelled.closing)
        return replace(reply, reasoning=reasoning, starts_thinking=is_open, has_thought=has_thought)

    def call_format(self, is_forced: bool) -> CallFormat:
        if not self.calls:
            # A grammar leaves the model no other way to write it.
            if is_forced:
                return BARE_JSON
            message = f"{self._card.name} writes tool calls in a form that OTRO cannot read."
            raise unsupported("tools", message)
        if not (calls := recognition.translated(self.calls, self._controls)):
            raise lacking("pass on the markers of this model's tool calls", "tools")
        return calls
