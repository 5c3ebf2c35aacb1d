"""Reads calls in a `CallFormat`, from where one may begin."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from otro_client.conversation import Tool
from otro_client.replies.arguments import typed
from otro_client.replies.controls import plain
from otro_client.replies.formats import ID, KEY, NAME, WORDS, CallFormat, Tags
from otro_client.replies.literals import Scanner, whole_value

Call = tuple[str, dict[str, Any]]

_BLANKS = {
    NAME: r"\s*(?P<name>[^\s<>()\[\]{}\"\ud800-\udfff]+)",
    KEY: r"(?P<key>[^<>\ud800-\udfff]{0,256}?)",
    ID: r"\w{0,64}",
    WORDS: r"[^{]{0,128}?",
}
_PYTHON_CALL = re.compile(r"([\w.-]+)\(")
_BETWEEN_CALLS = re.compile(r"[;,]")


class CallReader:
    """It reads from left to right and never beyond a call's last marker. So a call that is read
    from the beginning of a reply is the same as from the whole of it."""

    def __init__(self, call_format: CallFormat, tools: Iterable[Tool]) -> None:
        self._format = call_format
        self._tools = {tool.name: tool for tool in tools}
        wrapper = call_format.wrapper
        # A call is complete before the reply's end only if this has come.
        self.last_marker = wrapper[1] if wrapper else "".join(call_format.tail.split()[-1:])

    def read(self, text: str, ended: bool) -> tuple[list[Call], str] | None:
        """The calls and the text after them. Last markers may be missing once the reply `ended`."""
        scanner = Scanner(text, self._format.delimiter)
        with suppress(ValueError):
            if wrapper := self._format.wrapper:
                calls = self._wrapped(scanner, wrapper, ended)
            else:
                calls = [self._headed(scanner, ended)]
            if calls:
                return calls, text[scanner.at :]
        return None

    def _wrapped(self, scanner: Scanner, wrapper: tuple[str, str], ended: bool) -> list[Call]:
        opening, closing = wrapper
        scanner.expect(opening)
        calls, end = self._whole_calls(scanner, bool(opening)), scanner.at
        with suppress(ValueError):
            while True:
                scanner.match(_BETWEEN_CALLS)
                end = scanner.at
                calls += self._whole_calls(scanner, bool(opening))
        scanner.at = end
        if closing and scanner.take(closing):
            return calls
        goes_on = opening and (not closing or scanner.text[end:].lstrip().startswith(opening))
        return calls if ended and (scanner.is_done or goes_on) else []

    def _whole_calls(self, scanner: Scanner, is_marked: bool) -> list[Call]:
        if scanner.take("["):
            return scanner.items("]", lambda: self._whole_call(scanner, is_marked))
        return [self._whole_call(scanner, is_marked)]

    def _whole_call(self, scanner: Scanner, is_marked: bool) -> Call:
        if head := scanner.match(_PYTHON_CALL):
            return self._typed(head[1], scanner.keywords())
        if not isinstance(call := scanner.value(), dict):
            raise ValueError
        name = call.get("name", call.get("tool_name"))
        arguments = call.get("arguments", call.get("parameters"))
        if is_marked and len(call) == 1 and not isinstance(name, str):
            ((name, arguments),) = call.items()
        if isinstance(arguments, str):
            (arguments,) = whole_value(arguments or "{}")
        return self._offered(name).name, _as_object({} if arguments is None else arguments)

    def _headed(self, scanner: Scanner, ended: bool) -> Call:
        for spelling in self._format.heads:
            if (head := scanner.match(_regex(spelling))) and head["name"] in self._tools:
                break
            scanner.at = 0
        else:
            raise ValueError
        name, style = head["name"], self._format.arguments
        if isinstance(style, Tags):
            call = name, dict(self._tagged(scanner, style, self._tools[name], ended))
        elif self.last_marker and scanner.text[scanner.at :].lstrip().startswith(self.last_marker):
            call = name, {}
        elif style == "json":
            call = name, _as_object(scanner.value())
        else:
            call = self._typed(name, _as_object(scanner.value()))
        closed = [scanner.take(marker) for marker in self._format.tail.split()]
        if not (all(closed) or (ended and (any(closed) or self._is_at_boundary(scanner)))):
            raise ValueError
        return call

    def _is_at_boundary(self, scanner: Scanner) -> bool:
        markers = (*self._format.triggers, *filter(None, self._format.section[1:]))
        return scanner.is_done or scanner.text[scanner.at :].lstrip().startswith(markers)

    def _tagged(
        self, scanner: Scanner, tags: Tags, tool: Tool, ended: bool
    ) -> Iterable[tuple[str, Any]]:
        openings = [_regex(opening) for opening in (tags.opening, tags.typed_opening) if opening]
        closing = tags.closing.strip()
        while tag := next(filter(None, map(scanner.match, openings)), None):
            text, start = scanner.text, scanner.at
            end = text.find(closing, start)
            if tags.may_run_on:
                limit = end if end >= 0 else len(text)
                next_one = text.find(tags.opening.partition(KEY)[0], start, limit)
                last = text.find(self._format.tail.split()[0], start) if ended else -1
                end = next_one if next_one >= 0 else end if end >= 0 else last
            if end < 0:
                raise ValueError
            scanner.at = end + len(closing) * text.startswith(closing, end)
            key, raw = tag["key"].strip(), plain(text[start:end])
            if tags.may_run_on:
                raw = raw.removeprefix("\n").removesuffix("\n")
            if not tags.typed_opening:
                yield key, typed(tool, key, raw, is_raw=True)
            else:
                yield key, raw if tag.re is openings[0] else [*whole_value(raw), raw][0]

    def _typed(self, name: str, arguments: dict[str, Any]) -> Call:
        tool = self._offered(name)
        return name, {
            key: typed(tool, key, value, is_raw=False) if isinstance(value, str) else value
            for key, value in arguments.items()
        }

    def _offered(self, name: Any) -> Tool:
        if not isinstance(name, str) or name not in self._tools:
            raise ValueError
        return self._tools[name]


def _as_object(arguments: Any) -> dict[str, Any]:
    if not isinstance(arguments, dict):
        raise ValueError
    return arguments


@lru_cache(maxsize=256)
def _regex(spelling: str) -> re.Pattern[str]:
    """White space in a spelling may be any or none."""
    return re.compile(
        "".join(
            r"\s*" if letter.isspace() else _BLANKS.get(letter) or re.escape(letter)
            for letter in spelling.strip()
        )
    )
