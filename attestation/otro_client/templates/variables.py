"""Writes a conversation as the variables that Hugging Face's chat templates read."""

from typing import Any

from otro_client.conversation import Conversation, Tool, Turn


def messages(conversation: Conversation) -> list[dict[str, Any]]:
    return [_message(turn) for turn in conversation.turns]


def tools(conversation: Conversation) -> list[dict[str, Any]] | None:
    return [_tool(tool) for tool in conversation.tools] or None


def _message(turn: Turn) -> dict[str, Any]:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for call in turn.calls
    ]
    return _given(
        role=turn.role,
        content=turn.text,
        name=turn.speaker,
        tool_call_id=turn.answers,
        reasoning_content=turn.reasoning,
        thinking=turn.reasoning,
        tool_calls=calls or None,
    )


def _tool(tool: Tool) -> dict[str, Any]:
    function = _given(
        name=tool.name, description=tool.description, parameters=tool.parameters, strict=tool.strict
    )
    return {"type": "function", "function": function}


def _given(**fields: Any) -> dict[str, Any]:
    """Templates test for a key, and print whole objects in the order of their keys."""
    return {name: value for name, value in fields.items() if value is not None}
