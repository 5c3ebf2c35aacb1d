"""Translates the messages and tools of OpenAI's chats into a conversation."""

from otro_client.apis.parameters import ChatParameters, Message, parse_json
from otro_client.conversation import Call, Conversation, Tool, Turn


def to_conversation(chat: ChatParameters) -> Conversation:
    offered = [] if chat.tool_choice == "none" else [tool.function for tool in chat.tools]
    return Conversation(
        turns=tuple(_turn(message, index) for index, message in enumerate(chat.messages)),
        tools=tuple(Tool(f.name, f.description, f.parameters, f.strict) for f in offered),
    )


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
