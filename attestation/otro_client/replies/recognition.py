"""Finds out from a chat template how its model writes reasoning and calls."""

from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from otro_client.conversation import Call, Conversation, Tool, Turn
from otro_client.replies.controls import Controls, has_control
from otro_client.replies.formats import (
    BARE_JSON,
    CALL_FORMATS,
    REASONING_FORMATS,
    CallFormat,
    ReasoningFormat,
    respelled,
)
from otro_client.replies.markers import MarkerParser
from otro_client.replies.parser import ReplyFormat
from otro_client.templates.fitting import render_fitted
from otro_client.templates.template import ChatTemplate
from otro_protocol.wire import ApiError

MARKERS = repr((CALL_FORMATS, REASONING_FORMATS))

_QUESTION = Turn("user", "probe_question")
_PARAMETERS = {
    "type": "object",
    "properties": {"probe_key": {"type": "string", "description": "A key"}},
    "required": ["probe_key"],
}
_TOOL = Tool("probe_tool", "A tool", _PARAMETERS)
_CALL = Call("probe0001", _TOOL.name, {"probe_key": "probe_value"})
_AS_TEXT = Controls((), "", are_marked=False)


def reasoning_format(template: ChatTemplate) -> ReasoningFormat | None:
    for each in REASONING_FORMATS:
        signs = [each.closing] if each.opening == "<think>" else [each.opening, each.closing]
        if all(sign in template.source for sign in signs):
            return each
    return None


def call_format(template: ChatTemplate, control_tokens: list[str]) -> CallFormat | None:
    """None if the template spells a call in a way that no format reads.

    Some templates never spell one. Then the tokenizer's markers count too, and where nothing
    shows a family, calls are taken to be JSON.
    """
    by_source = [f for f in CALL_FORMATS if all(sign in template.source for sign in f.signs)]
    if not (spelled := _spelled_call(template)):
        known = f"{template.source} {control_tokens}"
        by_tokens = [f for f in CALL_FORMATS if all(sign in known for sign in f.signs)]
        return [*by_source, *by_tokens, BARE_JSON][0]
    whole, alone = spelled
    for each in by_source:
        if _reads(each, whole if each.triggers else alone):
            return each
    if _reads(BARE_JSON, alone):
        # It may ask for markers around the JSON, and leave them out of the history.
        asked = [each for each in by_source if each.wrapper and each.arguments == "json"]
        return [*asked, BARE_JSON][0]
    # Kimi's template writes a call's id where the model writes the name.
    return next((f for f in by_source if f.ids == "numbered" and f.triggers[0] in whole), None)


def translated(calls: CallFormat, controls: Controls) -> CallFormat | None:
    """None if this guest drops markers without which calls can't be read."""
    result = respelled(calls, controls.translate)
    if not controls.are_marked and result != calls:
        is_json = calls.wrapper and calls.arguments != "delimited"
        return replace(result, wrapper=("", "")) if is_json else None
    if not result.wrapper and has_control(result.triggers[0]):
        # Otherwise a head that forgives a missing token would let its letters act.
        return replace(result, heads=tuple(h for h in result.heads if has_control(h[:2])))
    return result


def _spelled_call(template: ChatTemplate) -> tuple[str, str] | None:
    """All that follows the question, and just the part in which a call differs from an answer."""

    def after_question(turn: Turn) -> str:
        conversation = Conversation((_QUESTION, turn), (_TOOL,))
        rendering = render_fitted(template, conversation, add_generation_prompt=False)
        return rendering.text.rpartition(_QUESTION.text)[2]

    with suppress(ApiError):
        call = after_question(Turn("assistant", calls=(_CALL,)))
        answer = after_question(Turn("assistant", "§"))
        start, end = (
            _shared(call, answer),
            _shared(call[::-1], answer[::-1]),
        )
        if "probe_value" in call:
            return call, call[start : len(call) - end]
    return None


def _shared(one: str, other: str) -> int:
    return len([*takewhile(bool, map(str.__eq__, one, other))])


def _reads(calls: CallFormat, text: str) -> bool:
    # What ends the turn is not part of a reply.
    if not (calls.wrapper or calls.tail):
        text = text[: text.rfind("}") + 1]
    parser = MarkerParser(ReplyFormat(_AS_TEXT, calls=calls, tools=(_TOOL,)))
    read = [(call.name, call.arguments) for call in parser.feed(text, last=True).calls]
    return read == [(_TOOL.name, '{"probe_key": "probe_value"}')]
