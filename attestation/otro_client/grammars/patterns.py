"""Reads a schema's `pattern`, in ECMAScript's syntax, as the language of strings that match it."""

import re
from collections.abc import Callable

from otro_client.grammars.errors import BeyondAutomataError, SchemaError
from otro_client.grammars.languages import Language, choice, repeat, sequence
from otro_client.grammars.machines import both, without

MAX_CHARACTERS = 4096
MAX_NESTING = 24
ANY = r"[\s\S]"

_SPACE = r"\t-\r\p{Zs}\x{2028}\x{2029}\x{feff}"
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACE}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0}
_COUNT = re.compile(r"(?:([*+?])|\{(\d{1,9})(,(\d{1,9})?)?\})\??")
_GROUP = re.compile(r"\((?:\?:|\?P?<\w+>|(?!\?))")
_LOOK_AHEAD = re.compile(r"\(\?([=!])")
_PROPERTY = re.compile(r"[pP]\{[\w=]+\}")
_CODE_POINT = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|u\{([0-9a-fA-F]{1,6})\}")


def matching(pattern: str, spell: Callable[[str], Language]) -> Language:
    """`spell` gives the spellings of the characters of a class, which is in Rust's syntax."""
    if len(pattern) > MAX_CHARACTERS:
        raise BeyondAutomataError(f"has a pattern of more than {MAX_CHARACTERS:,} characters")
    reader = _Reader(pattern, spell)
    language = reader.alternatives(0, at_start=True, at_end=True)
    if reader.at < len(pattern):
        raise SchemaError("has a pattern with a ')' too many")
    return language


class _Reader:
    """A pattern matches anywhere in a string, so a branch without an anchor is given any text
    on that side. Anchors and look-ahead are understood at the string's ends only."""

    def __init__(self, pattern: str, spell: Callable[[str], Language]) -> None:
        self._pattern, self._spell, self.at = pattern, spell, 0
        self._anything = repeat(spell(ANY))

    def alternatives(self, depth: int, at_start: bool, at_end: bool) -> Language:
        if depth > MAX_NESTING:
            raise BeyondAutomataError(f"has a pattern nested more than {MAX_NESTING} deep")
        branches = [self._branch(depth, at_start, at_end)]
        while self._take("|"):
            branches.append(self._branch(depth, at_start, at_end))
        return choice(*branches)

    def _branch(self, depth: int, at_start: bool, at_end: bool) -> Language:
        if (at_start or at_end) and self._is_one_group():
            self._match(_GROUP)
            return self._closed(self.alternatives(depth + 1, at_start, at_end))
        is_anchored = at_start and self._take("^")
        conditions = []
        while is_anchored and at_end and (look := self._match(_LOOK_AHEAD)):
            conditions.append((look[1], self._closed(self.alternatives(depth + 1, False, True))))
        parts = [self._anything] if at_start and not is_anchored else []
        while not self._is_at_end(self.at):
            if at_end and self._pattern[self.at] == "$" and self._is_at_end(self.at + 1):
                self.at, at_end = self.at + 1, False
            else:
                parts.append(self._counted(self._atom(depth)))
        language = sequence(*parts, *([self._anything] if at_end else []))
        for kind, condition in conditions:
            language = (both if kind == "=" else without)(language, condition)
        return language

    def _is_one_group(self) -> bool:
        """Whether the branch is a group and nothing else, so that anchors may stand inside it."""
        if not _GROUP.match(self._pattern, self.at):
            return False
        depth = 0
        for piece in re.finditer(r"\\.|\[(?:\\.|[^\]\\])*\]|[()]", self._pattern[self.at :]):
            depth += {"(": 1, ")": -1}.get(piece[0], 0)
            if not depth:
                return self._is_at_end(self.at + piece.end())
        return False

    def _counted(self, atom: Language) -> Language:
        if not (count := self._match(_COUNT)):
            return atom
        if sign := count[1]:
            return repeat(atom, int(sign == "+"), 1 if sign == "?" else None)
        most = count[4] if count[3] else count[2]
        return repeat(atom, int(count[2]), int(most) if most else None)

    def _atom(self, depth: int) -> Language:
        if self._match(_GROUP):
            return self._closed(self.alternatives(depth + 1, False, False))
        if self._pattern[self.at] in "(^$":
            raise BeyondAutomataError("has a pattern with flags, or an assertion in its middle")
        if self._pattern[self.at] in "*+?":
            raise SchemaError("has a pattern that repeats nothing")
        if self._take("."):
            characters = r"[^\n\r\x{2028}\x{2029}]"
        else:
            characters = self._class() if self._take("[") else self._character()
        try:
            return self._spell(f"[{characters}]")
        except ValueError:
            raise SchemaError("has a pattern with an invalid class of characters") from None

    def _class(self) -> str:
        negation, items = "^" * self._take("^"), ""
        while not self._take("]"):
            items += (first := self._character())
            is_range = self._pattern.startswith("-", self.at) and first.startswith(r"\x")
            if is_range and not self._pattern.startswith("-]", self.at):
                self.at += 1
                last = self._character()
                items += ("-" if last.startswith(r"\x") else r"\x{2d}") + last
        return f"[{negation}{items or f'[^{ANY}]'}]"

    def _character(self) -> str:
        """Or a class of them, such as the digits."""
        is_escaped = self._take("\\")
        if self.at == len(self._pattern):
            raise SchemaError("has a pattern that breaks off")
        if is_escaped and (named := self._match(_PROPERTY)):
            return "\\" + named[0]
        if is_escaped and (number := self._match(_CODE_POINT)):
            return rf"\x{{{number[number.lastindex or 0]}}}"
        code = ord(letter := self._pattern[self.at])
        self.at += 1
        if is_escaped and letter in "dwsDWS":
            return f"[{'^' * letter.isupper()}{_CLASSES[letter.lower()]}]"
        if is_escaped and letter.isalnum():
            if letter not in _CONTROLS:
                raise BeyondAutomataError(f"has a pattern with \\{letter}")
            code = _CONTROLS[letter]
        return rf"\x{{{code:x}}}"

    def _closed(self, group: Language) -> Language:
        if not self._take(")"):
            raise SchemaError("has a pattern that lacks a ')'")
        return group

    def _is_at_end(self, at: int) -> bool:
        return self._pattern[at : at + 1] in ("", "|", ")")

    def _take(self, text: str) -> bool:
        found = self._pattern.startswith(text, self.at)
        self.at += found * len(text)
        return found

    def _match(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        if found := regex.match(self._pattern, self.at):
            self.at = found.end()
        return found
