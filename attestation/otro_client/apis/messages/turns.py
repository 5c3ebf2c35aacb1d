"""Translates Anthropic's messages and tools into a conversation."""

import json
from collections.abc import Iterator

from otro_client.apis.histories import joined, unpack_reasoning
from otro_client.apis.messages.parameters import (
    ClientTool,
    CountParameters,
    DefinedTool,
    Document,
    Message,
    Text,
    Thinking,
    ToolChange,
    ToolResult,
    ToolUse,
)
from otro_client.conversation import Call, Conversation, Tool, Turn
from otro_protocol.wire import ApiError

# Claude Code's first block of the system prompt. It is meant for the server and not for the model.
_ATTRIBUTION = "x-anthropic-billing-header:"
_ROLES = {Thinking: "assistant", ToolUse: "assistant", ToolResult: "user", ToolChange: "system"}


def to_conversation(asked: CountParameters) -> Conversation:
    choice, messages = asked.tool_choice, asked.messages
    system = "\n".join(b.text for b in asked.system if not b.text.startswith(_ATTRIBUTION))
    turns = [Turn("system", system)] if system else []
    last_user = max((n for n, message in enumerate(messages) if message.role == "user"), default=0)
    for number, message in enumerate(messages):
        if message.clear_at == "never" or number >= last_user:
            turns += _turns(message, f"messages[{number}]")
    if not (whole := joined(turns)):
        raise ApiError("'messages' has nothing for the model to read.", param="messages")
    efforts = ["medium", asked.output_config.effort, *(m.output_config.effort for m in messages)]
    output = asked.output_config.format or asked.output_format
    return Conversation(
        turns=whole,
        tools=() if choice.type == "none" else _tools(asked),
        template_options=asked.chat_template_kwargs,
        effort="none" if asked.thinking.type == "disabled" else [*filter(None, efforts)][-1],
        continues=whole[-1].role == "assistant" and bool(whole[-1].text) and not whole[-1].calls,
        callable=frozenset([choice.name]) if choice.type == "tool" else None,
        must_call=choice.type in ("any", "tool"),
        parallel_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
        answer_schema=output.schema_ if output else None,
    )


def _turns(message: Message, param: str) -> Iterator[Turn]:
    if not message.content and message.role != "system":
        yield Turn(message.role)
    for number, block in enumerate(message.content):
        if (role := _ROLES.get(type(block), message.role)) != message.role:
            place = f"{param}.content[{number}]"
            raise ApiError(f"'{place}' belongs in a message of the {role}.", param=place)
        if isinstance(block, Text | Document):
            yield Turn(message.role, block.text)
        elif isinstance(block, Thinking):
            yield Turn("assistant", reasoning=unpack_reasoning(block.signature) or block.thinking)
        elif isinstance(block, ToolUse):
            yield Turn("assistant", calls=(Call(block.id, block.name, block.input),))
        elif isinstance(block, ToolResult):
            text = "\n".join(part.text for part in block.content)
            yield Turn("tool", "Error: " * block.is_error + text, answers=block.tool_use_id)


def _tools(asked: CountParameters) -> tuple[Tool, ...]:
    """Those of the request, as its system messages have changed them."""
    known, removed = {tool.name: tool for tool in asked.tools}, set()
    blocks = (block for message in asked.messages for block in message.content)
    for change in (block for block in blocks if isinstance(block, ToolChange)):
        if isinstance(change.tool, DefinedTool):
            known[name := change.tool.definition.name] = change.tool.definition
        else:
            name = change.tool.name
        if change.type == "tool_removal":
            removed.add(name)
        else:
            removed.discard(name)
    return tuple(_tool(tool) for name, tool in known.items() if name not in removed)


def _tool(tool: ClientTool) -> Tool:
    examples = [f"Example: {json.dumps(e, ensure_ascii=False)}" for e in tool.input_examples]
    description = "\n".join(filter(None, [tool.description, *examples]))
    return Tool(tool.name, description or tool.description, tool.input_schema, tool.strict)
