"""The variables with which a chat template is steered, such as `enable_thinking`."""

from typing import Any

from otro_client.conversation import Conversation
from otro_client.requests.errors import unsupported
from otro_client.templates.template import ChatTemplate

_SWITCHES = ("enable_thinking", "thinking")
# For a template that doesn't know the word itself.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def template_options(conversation: Conversation, template: ChatTemplate) -> dict[str, Any]:
    """One that the template doesn't read can't change anything, and is left out."""
    for name in conversation.template_options.keys() & template.reserved:
        message = f"'{name}' is not an option of the chat template."
        raise unsupported("chat_template_kwargs", message)
    asked: dict[str, Any] = {}
    if (effort := conversation.effort) is not None:
        asked = dict.fromkeys(template.inputs.intersection(_SWITCHES), effort != "none")
        is_known = f"'{effort}'" in template.source or f'"{effort}"' in template.source
        if is_known or effort != "none" or not asked:
            asked["reasoning_effort"] = effort if is_known else _NEAREST_EFFORT.get(effort, effort)
    asked |= conversation.template_options
    return {name: value for name, value in asked.items() if name in template.options}
