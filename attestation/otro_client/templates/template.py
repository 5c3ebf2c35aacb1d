"""Renders a conversation with the model's chat template, and finds its control tokens."""

import json
import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError, nodes

from otro_base.errors import OtroError
from otro_client.conversation import Conversation
from otro_client.templates import variables
from otro_client.templates.allowance import within_allowance
from otro_client.templates.sandbox import Sandbox
from otro_client.templates.traced import own, shadow
from otro_protocol.wire import ApiError, ModelCard

MAX_TEMPLATE_CHARACTERS = 256 << 10
ROLES = {role: own(role) for role in ("system", "user", "assistant", "tool")}
_FIXED_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")


class UnusableTemplateError(OtroError):
    """The model's chat template cannot be compiled."""


@dataclass(frozen=True, repr=False)
class Rendering:
    text: str
    controls: list[tuple[int, int]]  # Where the template's control tokens stand, in characters.

    def bitmap(self, size: int) -> bytes:
        """One bit for each of `size` bytes of UTF-8, set on those of the control tokens."""
        bits = bytearray(-(-size // 8))
        done = offset = 0
        for start, end in self.controls:
            first = offset + len(self.text[done:start].encode())
            done, offset = end, first + len(self.text[start:end].encode())
            for byte in range(first, offset):
                bits[byte // 8] |= 1 << byte % 8
        return bytes(bits)


class ChatTemplate:
    def __init__(self, source: str, card: ModelCard) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            raise UnusableTemplateError(
                f"The chat template is longer than {MAX_TEMPLATE_CHARACTERS:,} characters."
            )
        sandbox = Sandbox()
        try:
            self._template = sandbox.load(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise UnusableTemplateError(f"The chat template does not compile: {error}") from error
        self.source = source
        self.variables = {name.name for name in sandbox.parse(source).find_all(nodes.Name)}
        self.options = self.variables - {*_FIXED_VARIABLES, *card.template_tokens, *sandbox.globals}
        self._tokens = {name: own(token) for name, token in card.template_tokens.items()}
        longest_first = sorted(filter(None, card.control_tokens), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def render_conversation(self, conversation: Conversation) -> Rendering:
        """Up to where the assistant's next turn begins."""
        options = dict(conversation.template_options)
        return self.render(variables.messages(conversation), variables.tools(conversation), options)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        options: dict[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> Rendering:
        values = {
            **(options or {}),
            **self._tokens,
            "messages": [{**message, "role": ROLES[message["role"]]} for message in messages],
            "tools": tools,
            "documents": None,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            with within_allowance():
                text = self._template.render(values)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _refusal(f"refused this conversation: {error}") from error
        controls = [match.span() for match in self._control.finditer(shadow(text))]
        self._check_none_was_lost(text, [messages, tools, options])
        return Rendering(str.__str__(text), controls)

    def _check_none_was_lost(self, text: str, inputs: object) -> None:
        """An operation that isn't traced turns the template's token into text. Say so."""
        own_text = shadow(text)
        strays = {m[0] for m in self._control.finditer(text) if own_text[m.start()] == "\0"}
        if strays:
            from_tenant = json.dumps(inputs, ensure_ascii=False)
            for token in strays:
                if token[0] not in from_tenant:
                    raise _refusal(f"builds {token} in a way that OTRO cannot trace.")


def _refusal(reason: str) -> ApiError:
    return ApiError(f"The model's chat template {reason}", code="template_error", param="messages")
