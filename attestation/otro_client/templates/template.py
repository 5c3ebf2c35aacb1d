"""Renders a conversation with the model's chat template, and finds its control tokens."""

from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError, meta, nodes

from otro_base.errors import OtroError
from otro_client.conversation import Conversation
from otro_client.searching import any_of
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
        tree = sandbox.parse(source)
        self.variables = {name.name for name in tree.find_all(nodes.Name)}
        # Those that it may read before it has set them.
        self.inputs = meta.find_undeclared_variables(tree)
        self.reserved = {*_FIXED_VARIABLES, *card.template_tokens, *sandbox.globals}
        self.options = self.variables - self.reserved
        self._tokens = {name: own(token) for name, token in card.template_tokens.items()}
        self._control = any_of(card.control_tokens)
        names = filter(None, card.control_tokens)
        signs = (next((c for c in token if not c.isalnum()), token[0]) for token in names)
        self._spoiling = {ord(sign): "\ufffd" for sign in signs}

    def render_conversation(
        self, conversation: Conversation, add_generation_prompt: bool = True
    ) -> Rendering:
        messages, tools = variables.messages(conversation), variables.tools(conversation)
        options = dict(conversation.template_options)
        return self.render(messages, tools, options, add_generation_prompt)

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        options: dict[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> Rendering:
        text = self._render(messages, tools, options, add_generation_prompt)
        controls = [match.span() for match in self._control.finditer(shadow(text))]
        own_text = shadow(text)
        if any(own_text[match.start()] == "\0" for match in self._control.finditer(text)):
            self._check_none_was_lost(messages, tools, options, add_generation_prompt)
        return Rendering(str.__str__(text), controls)

    def _render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        options: dict[str, Any] | None,
        add_generation_prompt: bool,
    ) -> str:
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
                return self._template.render(values)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _refusal(f"refused this conversation: {error}") from error

    def _check_none_was_lost(self, *inputs: Any) -> None:
        """An operation that isn't traced turns the template's token into text. Say so.

        The tenant may have written the token too, or part of it. So it is rendered again without
        the sign that each token begins with, and a token that is still text is the template's.
        """
        messages, tools, options, add_generation_prompt = _spoiled(inputs, self._spoiling)
        try:
            text = self._render(messages, tools, options, add_generation_prompt)
        except (ApiError, KeyError):
            return
        own_text = shadow(text)
        for match in self._control.finditer(text):
            if own_text[match.start()] == "\0":
                raise _refusal(f"builds {match[0]} in a way that OTRO cannot trace.")


def _spoiled(value: Any, table: dict[int, str]) -> Any:
    if isinstance(value, dict):
        return {_spoiled(key, table): _spoiled(item, table) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spoiled(item, table) for item in value]
    return value.translate(table) if isinstance(value, str) else value


def _refusal(reason: str) -> ApiError:
    return ApiError(f"The model's chat template {reason}", code="template_error", param="messages")
