"""Translates the messages and tools of OpenAI's chats into a conversation."""

from otro_client.apis.bodies import Json, past_arguments
from otro_client.apis.parameters import (
    AllowedChoice,
    ChatParameters,
    FunctionTool,
    Message,
    Parameters,
)
from otro_client.conversation import Call, Conversation, Tool, Turn
from otro_client.requests.errors import unsupported


def to_conversation(chat: ChatParameters) -> Conversation:
    if chat.add_generation_prompt == chat.continue_final_message:
        message = "'add_generation_prompt' can only be the opposite of 'continue_final_message'."
        raise unsupported("add_generation_prompt", message)
    choice, named = _choice(chat)
    offered = [] if choice == "none" else [tool.function for tool in chat.tools]
    return Conversation(
        turns=tuple(map(_turn, chat.messages)),
        tools=tuple(Tool(f.name, f.description, f.parameters, f.strict) for f in offered),
        template_options=chat.chat_template_kwargs,
        effort=chat.reasoning_effort,
        continues=chat.continue_final_message,
        callable=None if named is None else frozenset(tool.function.name for tool in named),
        must_call=choice == "required",
        parallel_calls=chat.parallel_tool_calls and not isinstance(chat.tool_choice, FunctionTool),
        answer_schema=answer_schema(chat),
    )


def answer_schema(parameters: Parameters) -> Json | None:
    if given := parameters.response_format.json_schema:
        return given.schema_
    return {"type": "object"} if parameters.response_format.type == "json_object" else None


def _choice(chat: ChatParameters) -> tuple[str, list[FunctionTool] | None]:
    """Whether to call a tool, and which ones if not any."""
    if isinstance(choice := chat.tool_choice, AllowedChoice):
        return choice.allowed_tools.mode, choice.allowed_tools.tools
    return (choice, None) if isinstance(choice, str) else ("required", [choice])


def _turn(message: Message) -> Turn:
    return Turn(
        role="system" if message.role == "developer" else message.role,
        text="\n".join(part.text for part in message.content) or message.refusal or "",
        speaker=message.name,
        reasoning=message.reasoning_content or message.reasoning,
        calls=tuple(
            Call(call.id, call.function.name, past_arguments(call.function.arguments))
            for call in message.tool_calls
        ),
        answers=message.tool_call_id,
    )
