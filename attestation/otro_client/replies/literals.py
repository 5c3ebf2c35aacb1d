"""Reads a value as models write one: JSON, Python's literals, or Gemma's notation, with slips."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from otro_client.replies.controls import plain

MAX_NESTING = 64

_SPACE = re.compile(r"\s*")
_STRING = re.compile(r"""(?s)"(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'""")
_ESCAPE = re.compile(r"(?s)\\(?:x([0-9a-fA-F]{2})|U(000[0-9a-fA-F]{5})|(u[0-9a-fA-F]{4}|.))|\"")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORD = re.compile(r"[\w$.+-]+")
_UNQUOTED = re.compile(r"[^,\]}\ud800-\udfff]+")
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}

T = TypeVar("T")


class Scanner:
    """Raises ValueError where the text is not what is asked for, or breaks off."""

    def __init__(self, text: str, delimiter: str = "") -> None:
        self.text, self.at, self._delimiter = text, 0, delimiter

    def match(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        """After any white space."""
        if found := regex.match(self.text, self._skipped()):
            self.at = found.end()
        return found

    def take(self, text: str) -> bool:
        if found := self.text.startswith(text, start := self._skipped()):
            self.at = start + len(text)
        return found

    def expect(self, text: str) -> None:
        if not self.take(text):
            raise ValueError

    @property
    def is_done(self) -> bool:
        return self._skipped() == len(self.text)

    def value(self, depth: int = 0) -> Any:
        if depth > MAX_NESTING:
            raise ValueError
        if self.take("{"):
            return dict(self.items("}", lambda: self.member(":", depth + 1)))
        for opening, closing in "[]", "()":
            if self.take(opening):
                return self.items(closing, lambda: self.value(depth + 1))
        if (string := self._string()) is not None:
            return string
        if not (word := self.match(_UNQUOTED if self._delimiter else _WORD)):
            raise ValueError
        if (spelled := word[0].strip()).lower() in _CONSTANTS:
            return _CONSTANTS[spelled.lower()]
        if _NUMBER.fullmatch(spelled):
            if isinstance(number := json.loads(spelled), int) or math.isfinite(number):
                return number
        elif self._delimiter:
            return spelled
        raise ValueError

    def member(self, sign: str, depth: int = 0) -> tuple[str, Any]:
        key = self._string()
        if key is None:
            key = self.word()
        self.expect(sign)
        return key, self.value(depth)

    def keywords(self) -> dict[str, Any]:
        """The arguments of a Python call, from after its opening parenthesis."""
        return dict(self.items(")", lambda: self.member("=")))

    def word(self) -> str:
        if not (word := self.match(_WORD)):
            raise ValueError
        return word[0]

    def items(self, closing: str, item: Callable[[], T]) -> list[T]:
        items = []
        while not self.take(closing):
            items.append(item())
            if not self.take(","):
                self.expect(closing)
                break
        return items

    def _string(self) -> str | None:
        if self._delimiter and self.take(self._delimiter):
            start, end = self.at, self.text.index(self._delimiter, self.at)
            self.at = end + len(self._delimiter)
            return plain(self.text[start:end])
        if not (quoted := self.match(_STRING)):
            return None
        inside = _ESCAPE.sub(_as_json, plain(quoted[0][1:-1]))
        return str(json.loads(f'"{inside}"', strict=False))

    def _skipped(self) -> int:
        space = _SPACE.match(self.text, self.at)
        return space.end() if space else self.at


def whole_value(text: str) -> list[Any]:
    """The one value that the text is, or none."""
    scanner = Scanner(text)
    with suppress(ValueError):
        value = scanner.value()
        return [value] if scanner.is_done else []
    return []


def _as_json(escape: re.Match[str]) -> str:
    """A backslash before what needs none stays, as it does in Python."""
    if code := escape[1] or escape[2]:
        return json.dumps(chr(int(code, 16)))[1:-1]
    if escape[3] in (None, "'"):
        return escape[3] or '\\"'
    return escape[0] if escape[3] in '"\\/bfnrt' or len(escape[3]) > 1 else "\\" + escape[0]
