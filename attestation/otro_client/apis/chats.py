"""Translates the messages and tools of OpenAI's chats into a conversation."""

from typing import Any

from otro_client.apis.parameters import ChatParameters, Message, Parameters, parse_json
from otro_client.conversation import Call, Conversation, Tool, Turn


def to_conversation(chat: ChatParameters) -> Conversation:
    offered = [] if chat.tool_choice == "none" else [tool.function for tool in chat.tools]
    named = None if isinstance(chat.tool_choice, str) else chat.tool_choice.function.name
    return Conversation(
        turns=tuple(_turn(message, index) for index, message in enumerate(chat.messages)),
        tools=tuple(Tool(f.name, f.description, f.parameters, f.strict) for f in offered),
        template_options=chat.chat_template_kwargs,
        effort=chat.reasoning_effort,
        continues=chat.continue_final_message,
        callable=None if named is None else frozenset([named]),
        must_call=chat.tool_choice not in ("none", "auto"),
        parallel_calls=chat.parallel_tool_calls and named is None,
        answer_schema=answer_schema(chat),
    )


def answer_schema(parameters: Parameters) -> dict[str, Any] | None:
    if given := parameters.response_format.json_schema:
        return given.schema_
    return {"type": "object"} if parameters.response_format.type == "json_object" else None


def _turn(message: Message, index: int) -> Turn:
    calls = []
    for number, call in enumerate(message.tool_calls):
        param = f"messages[{index}].tool_calls[{number}].function.arguments"
        arguments = parse_json(call.function.arguments or "{}", f"'{param}'", param)
        calls.append(Call(call.id, call.function.name, arguments))
    return Turn(
        role="system" if message.role == "developer" else message.role,
        text="\n".join(part.text for part in message.content),
        speaker=message.name,
        reasoning=message.reasoning_content or message.reasoning,
        calls=tuple(calls),
        answers=message.tool_call_id,
    )
