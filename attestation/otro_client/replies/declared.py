"""Parses a reply as the model's own `response_template` describes it."""

from contextlib import suppress
from typing import Any

import regex

from otro_client.replies.arguments import typed
from otro_client.replies.controls import plain
from otro_client.replies.markers import begun_at
from otro_client.replies.parser import Delta, ReplyFormat, ReplyParser
from otro_client.replies.response_template import SECONDS, Region, ResponseTemplate

_REASONING = ("thinking", "reasoning", "reasoning_content")
# Follows the first letter of text that spells a control token, so that no pattern matches it.
_BREAK = "\udcfd"


class DeclaredParser(ReplyParser):
    """In `_pending`, a control token is its name, as the template's patterns expect."""

    def __init__(self, reply_format: ReplyFormat, template: ResponseTemplate, prompt: str) -> None:
        super().__init__(reply_format)
        self._regions = template.fields
        self._outside = next((n for n, r in self._regions.items() if not r.opening), None)
        self._tools = {tool.name: tool for tool in reply_format.tools}
        self._unfinished_mark = self._letters = ""
        self._captures: dict[str, Any] = {}
        self._body: list[str] = []
        self._written: set[str | None] = set()
        self._enter(self._outside)
        self._pending = template.begun(prompt)
        self._advance(ended=False, settles=True)
        self._gap, self._delta = "", Delta()

    def _read(self, text: str, last: bool) -> None:
        controls = self._format.controls
        pairs, self._unfinished_mark = controls.split(self._unfinished_mark + text, last)
        for name, rest in pairs:
            if name:
                self._release(len(self._letters))
            self._pending += name
            self._letters += rest
        self._release(len(self._letters) if last else begun_at(self._letters, controls.tokens))
        self._advance(last)
        if last:
            self._leave("")

    def _release(self, count: int) -> None:
        letters, self._letters = self._letters[:count], self._letters[count:]
        names = self._format.controls.names
        self._pending += names.sub(lambda name: name[0][0] + _BREAK + name[0][1:], letters)

    def _advance(self, ended: bool, settles: bool = False) -> None:
        """With `settles`, a delimiter at the very end counts, though more text is to come."""
        while True:
            text, found = self._pending, self._next_delimiter(ended)
            name, match = found or (None, None)
            start = match.start() if match else len(text)
            self._write(text[:start])
            self._pending = text[start:]
            if not match or match.partial or not match[0]:
                return
            # More text could make it longer.
            if not (ended or settles) and text[match.end() :] in ("", "\n"):
                return
            self._pending = text[match.end() :]
            captures = {k: plain(v) for k, v in match.groupdict().items() if v is not None}
            if name is None:
                self._captures |= captures
            self._leave("" if name else match[0])
            self._enter(name or self._outside)
            if name:
                self._captures, self._opening = captures, match[0]

    def _next_delimiter(self, ended: bool) -> tuple[str | None, regex.Match[str]] | None:
        """With the name of the region that it opens, if it opens one."""
        watched: list[tuple[str | None, regex.Pattern[str] | None]] = []
        if self._name == self._outside:
            watched += [(name, region.opening) for name, region in self._regions.items()]
        if self._name:
            watched.append((None, self._regions[self._name].closing))
        searches = (
            (name, pattern.search(self._pending, partial=not ended, timeout=SECONDS))
            for name, pattern in watched
            if pattern
        )
        found = [(name, match) for name, match in searches if match]
        return min(found, key=lambda f: (f[1].start(), not f[1].partial, -f[1].end()), default=None)

    def _enter(self, name: str | None) -> None:
        self._name, self._opening, self._gap, self._has_text = name, "", "", False
        self._captures, self._body = {}, []

    def _write(self, text: str) -> None:
        if self._name == "tool_calls":
            self._body.append(text)
        elif self._name in (*_REASONING, "content"):
            region, text = self._regions[self._name], self._gap + self._as_text(text)
            if region.content_args.get("strip", True):
                text = text if self._has_text else text.lstrip()
                text, self._gap = text.rstrip(), text[len(text.rstrip()) :]
            if text and not self._has_text:
                text = (region.join or "") * (self._name in self._written) + text
                self._has_text = True
                self._written.add(self._name)
            if self._name == "content":
                self._delta.content += text
            else:
                self._delta.reasoning += text

    def _leave(self, closing: str) -> None:
        if self._name != "tool_calls":
            return
        body = "".join(self._body)
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            region = self._regions[self._name]
            calls = [
                self._call(region, value) for value in region.values(plain(body), self._captures)
            ]
            for call in calls:
                self._add_call(*call)
            return
        self._delta.content += self._as_text(self._opening + body + closing)

    def _call(self, region: Region, value: Any) -> tuple[str, dict[str, Any]]:
        function = value.get("function", value)
        tool, arguments = self._tools[function["name"]], function.get("arguments") or {}
        is_raw = region.content in ("xml-inline", "kv-lines")
        says_types = "value_parser_by" in region.content_args
        return tool.name, {
            key: typed(tool, key, item, is_raw)
            if isinstance(item, str) and not says_types
            else item
            for key, item in arguments.items()
        }

    def _as_text(self, text: str) -> str:
        return plain(self._format.controls.names.sub("", text))
