"""Splits a reply into reasoning, content and tool calls while it streams."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

THINK, THINK_END = "<think>", "</think>"
TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class ReplyFormat:
    can_think: bool = False
    starts_thinking: bool = False
    tools: frozenset[str] = frozenset()
    tagged_calls: bool = False  # Otherwise, a reply that calls tools is nothing but JSON.
    parallel_calls: bool = True


@dataclass(frozen=True, repr=False)
class MadeCall:
    # Among the calls of its reply.
    index: int
    id: str
    name: str
    # A JSON object.
    arguments: str


@dataclass
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[MadeCall] = field(default_factory=list)


class ReplyParser:
    """Gives the same result however the text is cut. What only looks like a call stays content.

    Each state is a method that consumes what it can of `_pending`, and returns whether it moved to
    another state. White space next to a tag is layout and is dropped.
    """

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.calls = 0
        self._format = reply_format
        self._pending = ""
        self._call: list[str] = []
        self._after_tag = reply_format.starts_thinking
        self._may_think = reply_format.can_think
        self._ended = False
        self._delta = Delta()
        self._state: Callable[[], bool] = self._thinking if self._after_tag else self._opening

    def feed(self, text: str, last: bool = False) -> Delta:
        self._pending += text
        self._ended = last
        self._delta = Delta()
        while True:
            if self._after_tag:
                self._pending = self._pending.lstrip()
                self._after_tag = not self._pending
            if not self._state():
                return self._delta

    def _opening(self) -> bool:
        start = self._pending.lstrip()
        bare_calls = self._format.tools and not self._format.tagged_calls
        if self._may_think and start.startswith(THINK):
            self._pending, self._after_tag = start.removeprefix(THINK), True
            self._state = self._thinking
        elif not self._ended and (
            THINK.startswith(start) if self._may_think else bare_calls and not start
        ):
            return False
        elif bare_calls and start.startswith(("{", "[")):
            self._state = self._bare_calls
        else:
            self._state = self._content
        return True

    def _thinking(self) -> bool:
        text, found = self._take_until(THINK_END)
        self._delta.reasoning += text.rstrip() if found else text
        if found:
            self._state, self._after_tag, self._may_think = self._opening, True, False
        return found

    def _content(self) -> bool:
        if not (self._format.tools and self._format.tagged_calls):
            self._delta.content += self._pending
            self._pending = ""
            return False
        text, found = self._take_until(TOOL_CALL)
        kept = text.rstrip() if found else text
        self._delta.content += kept
        if found:
            self._state, self._call = self._tagged_call, [text[len(kept) :], TOOL_CALL]
        return found

    def _tagged_call(self) -> bool:
        text, found = self._take_until(TOOL_CALL_END)
        self._call.append(text)
        if found or self._ended:
            self._after_tag = self._emit_calls("".join(self._call[2:]))
            if not self._after_tag:
                self._delta.content += "".join(self._call) + TOOL_CALL_END * found
            self._state = self._content
        return found

    def _bare_calls(self) -> bool:
        self._call.append(self._pending)
        self._pending = ""
        if self._ended and not self._emit_calls(text := "".join(self._call)):
            self._delta.content += text
        return False

    def _take_until(self, tag: str) -> tuple[str, bool]:
        """Holds back what may yet become the tag, and the white space before that."""
        text, found, self._pending = self._pending.partition(tag)
        if not found and not self._ended:
            begun = next(n for n in reversed(range(len(tag))) if text.endswith(tag[:n]))
            safe = len(text[: len(text) - begun].rstrip())
            text, self._pending = text[:safe], text[safe:]
        return text, bool(found)

    def _emit_calls(self, text: str) -> bool:
        values = _json_values(text)
        functions = [function for value in values if (function := self._function(value))]
        if not functions or len(functions) < len(values):
            return False
        for function in functions:
            if self._format.parallel_calls or not self.calls:
                call_id = f"call_{secrets.token_hex(12)}"
                self._delta.calls.append(MadeCall(self.calls, call_id, **function))
                self.calls += 1
        return True

    def _function(self, call: Any) -> dict[str, str] | None:
        if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
            return None
        arguments = call.get("arguments", call.get("parameters", {}))
        if name not in self._format.tools or not isinstance(arguments, dict):
            return None
        # A lone surrogate goes back to being the escape that it was in the model's JSON.
        text = json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
        return {"name": name, "arguments": text}


def _json_values(text: str) -> list[Any]:
    """The items of a JSON list, or values that follow each other. Nothing if there is more."""
    values: list[Any] = []
    rest = text.strip()
    while rest:
        try:
            value, end = json.JSONDecoder().raw_decode(rest)
        except (ValueError, RecursionError):
            return []
        values += value if isinstance(value, list) else [value]
        rest = rest[end:].lstrip("; \t\r\n")
    return values
