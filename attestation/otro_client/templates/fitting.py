"""Fits a conversation to a template that would refuse it as it is, or leave part of it out."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, groupby

from otro_client.conversation import Conversation, Tool, Turn
from otro_client.templates.template import ChatTemplate, Rendering
from otro_protocol.wire import ApiError

# Where the text of a turn that is to be continued ends. No tenant's text holds a surrogate.
_CONTINUATION = "\ud800\ud800"


def render_fitted(
    template: ChatTemplate, conversation: Conversation, add_generation_prompt: bool = True
) -> Rendering:
    """A conversation that the template takes whole is rendered as transformers renders it."""
    if conversation.continues:
        return _continued(template, conversation)
    refusal = None
    for fitted in _fittings(conversation):
        try:
            rendering = template.render_conversation(fitted, add_generation_prompt)
        except ApiError as error:
            refusal = refusal or error
            continue
        # With one system turn there is no later one, so some fitting passes this or is refused.
        later = (turn.text.strip() for turn in fitted.turns[1:] if turn.role == "system")
        if all(text in rendering.text for text in later):
            return rendering
    assert refusal
    raise refusal


def _fittings(conversation: Conversation) -> Iterator[Conversation]:
    """Each change alone, and then with those before it."""
    changes: list[Callable[[Conversation], Conversation]] = [
        _with_one_system_turn,
        _with_alternating_roles,
        _with_short_ids,
        _with_one_call_a_turn,
        _with_complete_tools,
        _with_no_reasoning_beside_text,
        _with_arguments_as_text,
    ]
    together = accumulate(changes, lambda so_far, change: change(so_far), initial=conversation)
    tried = [conversation]
    yield conversation
    for fitted in (*(change(conversation) for change in changes), *together):
        if fitted not in tried:
            tried.append(fitted)
            yield fitted


def _continued(template: ChatTemplate, conversation: Conversation) -> Rendering:
    *earlier, last = conversation.turns
    if last.role != "assistant" or last.calls:
        message = "Only a last message of the assistant's, without tool calls, can be continued."
        raise ApiError(message, param="continue_final_message")

    def render(text: str) -> Rendering:
        turns = (*earlier, replace(last, text=text))
        return render_fitted(template, replace(conversation, turns=turns, continues=False), False)

    rendering = render(last.text + _CONTINUATION + " ")
    if (end := rendering.text.rfind(_CONTINUATION)) < 0:
        message = "The model's chat template leaves out the message that is to be continued."
        raise ApiError(message, code="template_error", param="continue_final_message")
    text = rendering.text[:end]
    if not rendering.text.startswith(" ", end + len(_CONTINUATION)):
        # The template trims a message, so the model has never seen one go on after a space.
        text = text.rstrip()
    return Rendering(text, [span for span in rendering.controls if span[1] <= len(text)])


def _with_one_system_turn(conversation: Conversation) -> Conversation:
    system = [turn.text for turn in conversation.turns if turn.role == "system"]
    others = (turn for turn in conversation.turns if turn.role != "system")
    first = [Turn("system", "\n\n".join(system))] if system else []
    return replace(conversation, turns=(*first, *others))


def _with_alternating_roles(conversation: Conversation) -> Conversation:
    turns: list[Turn] = []
    for role, group in groupby(conversation.turns, lambda turn: turn.role):
        same = [*group]
        if role != "tool" and not any(turn.calls for turn in same[:-1]):
            same = [replace(same[-1], text="\n\n".join(turn.text for turn in same if turn.text))]
        turns += same
    return replace(conversation, turns=tuple(turns))


def _with_short_ids(conversation: Conversation) -> Conversation:
    """Mistral's templates take only ids of nine letters and digits."""

    def short(given: str) -> str:
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    turns = (
        replace(
            turn,
            calls=tuple(replace(call, id=short(call.id)) for call in turn.calls),
            answers=turn.answers and short(turn.answers),
        )
        for turn in conversation.turns
    )
    return replace(conversation, turns=tuple(turns))


def _with_one_call_a_turn(conversation: Conversation) -> Conversation:
    """Llama's templates take no more. Each later call moves to just before its result."""
    turns: list[Turn] = []
    waiting: dict[str | None, Turn] = {}
    for turn in conversation.turns:
        if turn.role != "tool":
            turns += waiting.values()
            waiting = {call.id: Turn("assistant", calls=(call,)) for call in turn.calls[1:]}
        elif turn.answers in waiting:
            turns.append(waiting.pop(turn.answers))
        turns.append(replace(turn, calls=turn.calls[:1]))
    fitted = replace(conversation, turns=(*turns, *waiting.values()))
    counts = (sum(len(turn.calls) for turn in each.turns) for each in (conversation, fitted))
    return fitted if len({*counts}) == 1 else conversation


def _with_complete_tools(conversation: Conversation) -> Conversation:
    def complete(tool: Tool) -> Tool:
        parameters = {"type": "object", "properties": {}, **(tool.parameters or {})}
        return replace(tool, description=tool.description or "", parameters=parameters)

    return replace(conversation, tools=tuple(map(complete, conversation.tools)))


def _with_no_reasoning_beside_text(conversation: Conversation) -> Conversation:
    """gpt-oss's template has one place for both, before a call."""

    def joined(turn: Turn) -> Turn:
        if not (turn.calls and turn.text and turn.reasoning):
            return turn
        return replace(turn, text="", reasoning=f"{turn.reasoning}\n\n{turn.text}")

    return replace(conversation, turns=tuple(map(joined, conversation.turns)))


def _with_arguments_as_text(conversation: Conversation) -> Conversation:
    def as_text(turn: Turn) -> Turn:
        calls = (
            replace(c, arguments=json.dumps(c.arguments, ensure_ascii=False)) for c in turn.calls
        )
        return replace(turn, calls=tuple(calls))

    return replace(conversation, turns=tuple(map(as_text, conversation.turns)))
