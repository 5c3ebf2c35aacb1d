"""Translates the items of the Responses API into a conversation."""

from collections.abc import Iterator, Sequence

from otro_client.apis.bodies import past_arguments
from otro_client.apis.histories import joined, unpack_reasoning
from otro_client.apis.responses.parameters import (
    AdditionalTools,
    AllowedChoice,
    CallOutput,
    Content,
    CustomCall,
    FunctionCall,
    Item,
    Message,
    NamedChoice,
    Reasoning,
    ResponseParameters,
    SearchCall,
    SearchOutput,
)
from otro_client.apis.responses.tools import INPUT, Offered, by_flat_name, flat_name
from otro_client.conversation import Call, Conversation, Turn
from otro_protocol.wire import ApiError


def to_conversation(
    asked: ResponseParameters, items: Sequence[Item]
) -> tuple[Conversation, dict[str, Offered]]:
    """`items` is the whole history, with no references. Also gives the tools by their names."""
    turns = [Turn("system", asked.instructions)] if asked.instructions else []
    turns += (turn for item in items for turn in _turns(item))
    if not turns:
        message = "The parameter 'input' is required."
        raise ApiError(message, code="missing_required_parameter", param="input")
    added = (i.tools for i in items if isinstance(i, AdditionalTools | SearchOutput))
    tools = by_flat_name(tool for group in [asked.tools, *added] for tool in group)

    choice, named = _choice(asked)
    output = asked.text.format
    conversation = Conversation(
        turns=joined(turns),
        tools=() if choice == "none" else tuple(tool.as_function() for tool in tools.values()),
        template_options=asked.chat_template_kwargs,
        effort=asked.reasoning.effort,
        callable=named
        if named is None
        else frozenset(flat_name(n.namespace, n.name) for n in named),
        must_call=choice == "required",
        parallel_calls=asked.parallel_tool_calls and not isinstance(asked.tool_choice, NamedChoice),
        answer_schema={"type": "object"} if output.type == "json_object" else output.schema_,
    )
    return conversation, tools


def _choice(asked: ResponseParameters) -> tuple[str, list[NamedChoice] | None]:
    """Whether to call a tool, and which ones if not any."""
    if isinstance(choice := asked.tool_choice, AllowedChoice):
        return choice.mode, choice.tools
    return (choice, None) if isinstance(choice, str) else ("required", [choice])


def _turns(item: Item) -> Iterator[Turn]:
    if isinstance(item, Message):
        yield Turn("system" if item.role == "developer" else item.role, _text(item.content))
    elif isinstance(item, Reasoning):
        if text := unpack_reasoning(item.encrypted_content) or _text(item.content or item.summary):
            yield Turn("assistant", reasoning=text)
    elif isinstance(item, FunctionCall | CustomCall | SearchCall):
        arguments = {INPUT: item.input} if isinstance(item, CustomCall) else item.arguments
        parsed = past_arguments(arguments) if isinstance(arguments, str) else arguments
        call = Call(item.call_id, flat_name(item.namespace, item.name), parsed)
        yield Turn("assistant", calls=(call,))
    elif isinstance(item, CallOutput):
        yield Turn("tool", _text(item.output), answers=item.call_id)
    elif isinstance(item, SearchOutput):
        found = ", ".join(by_flat_name(item.tools)) or "no further tool"
        yield Turn("tool", f"You can now call {found}.", answers=item.call_id)


def _text(content: Content) -> str:
    return "\n".join(part.text for part in content)
