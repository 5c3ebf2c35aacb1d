"""Parses a regular expression as the reference's library, Oniguruma, does."""

import re
from dataclasses import dataclass, replace
from typing import NoReturn

from tokenizers import Regex

from otro import pattern_characters as characters
from otro.errors import UnsupportedTokenizerError
from otro.pattern_characters import ANY, Characters

LONGEST = 16_384
DEEPEST = 32
MOST_CLASSES = 64


@dataclass(frozen=True)
class Row:
    parts: tuple["Tree", ...]


@dataclass(frozen=True)
class Either:
    options: tuple["Tree", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Tree"
    least: int
    most: int | None
    lazy: bool = False


@dataclass(frozen=True)
class Atomic:
    body: "Tree"


@dataclass(frozen=True)
class Ahead:
    body: "Tree"
    wanted: bool


@dataclass(frozen=True)
class Behind:
    body: Characters
    wanted: bool


Tree = Characters | Row | Either | Repeat | Atomic | Ahead | Behind

_CLASS_ESCAPE = r"\\[sSdDwWhH]|\\[pP]\{[^}]*\}"
_CHARACTER = r"\\x\{[0-9a-fA-F]{1,6}\}|\\x[0-7][0-9a-fA-F]|\\u[0-9a-fA-F]{4}"
_CHARACTER += r"|\\[tnrfvae]|\\[^0-9a-zA-Z]|[^\\]"
_CONTROLS = dict(zip("tnrfvae", "\t\n\r\f\v\a\x1b", strict=True))
_COUNTS = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_BEYOND = {
    r"\\[1-9]|\\k": "a back-reference",
    r"\\g": "a call of a group",
    r"\(\?\(": "a condition",
    r"\(\?[-a-zA-Z]+[:)]": "an option other than i and m",
    r"\\": "the escape",
    r"\(": "the group",
    "": "the syntax",
}


def refuse(what: str) -> NoReturn:
    raise UnsupportedTokenizerError(what)


def parse(expression: str) -> Tree:
    _check_length(expression)
    try:
        Regex(expression)
    except Exception as error:
        refuse(f"a pattern that the reference can't compile either ({error})")
    parser = _Parser(expression)
    tree = parser.either(_Scope())
    if parser.at < len(expression):
        parser.refuse_next()
    return tree


def literal(text: str) -> Tree:
    _check_length(text)
    return Row(tuple(map(characters.of, text)))


def _check_length(pattern: str) -> None:
    if len(pattern) > LONGEST:
        refuse(f"a pattern of more than {LONGEST:,} characters")


@dataclass(frozen=True)
class _Scope:
    depth: int = 0
    any_case: bool = False
    dot_takes_newline: bool = False

    def deeper(self) -> "_Scope":
        if self.depth == DEEPEST:
            refuse(f"groups and repeats nested more than {DEEPEST} deep")
        return replace(self, depth=self.depth + 1)

    def with_options(self, on: str, off: str) -> "_Scope":
        def setting(letter: str, before: bool) -> bool:
            return (before or letter in on) and letter not in off

        return _Scope(self.depth, setting("i", self.any_case), setting("m", self.dot_takes_newline))


class _Parser:
    def __init__(self, expression: str) -> None:
        self._expression, self.at = expression, 0
        self._classes: set[str] = set()
        self._last_fold = ""

    def _peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self._expression, self.at)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := self._peek(pattern):
            self.at = found.end()
        return found

    def refuse_next(self) -> NoReturn:
        name = next(name for pattern, name in _BEYOND.items() if self._peek(pattern))
        refuse(f"{name} at {self._expression[self.at : self.at + 8]!r}")

    def either(self, scope: _Scope) -> Tree:
        options = [self._row(scope)]
        while self._take(r"\|"):
            self._last_fold = ""
            options.append(self._row(scope))
        return options[0] if len(options) == 1 else Either(tuple(options))

    def _row(self, scope: _Scope) -> Tree:
        parts = []
        while not self._peek(r"[|)]|\Z"):
            if options := self._take(r"\(\?([im]*)-?([im]*)\)"):
                # It opens a group that runs to the end of this one, other alternatives included.
                parts.append(self.either(scope.with_options(*options.groups()).deeper()))
            else:
                parts.append(self._repeats(self._part(scope), scope))
        return parts[0] if len(parts) == 1 else Row(tuple(parts))

    def _repeats(self, body: Tree, scope: _Scope) -> Tree:
        least: int
        most: int | None
        if found := self._take(r"([?*+])([?+]?)"):
            (least, most), manner = _COUNTS[found[1]], found[2]
        elif found := self._take(r"\{([0-9]+)\}"):
            least, most, manner = int(found[1]), int(found[1]), ""
        # Unlike in Perl, a + after braces is not possessive, but a second repeat.
        elif found := self._take(r"\{(?!,\})([0-9]*),([0-9]*)\}(\??)"):
            least, most, manner = int(found[1] or 0), int(found[2]) if found[2] else None, found[3]
        else:
            return body
        if most is not None and most < least:
            refuse(f"the descending counts {found[0]}")
        if (most is None or most > 1) and _can_be_empty(body):
            refuse(f"a repeat, {found[0]}, of something that can be empty")
        repeat = Repeat(body, least, most, lazy=manner == "?")
        return self._repeats(Atomic(repeat) if manner == "+" else repeat, scope.deeper())

    def _part(self, scope: _Scope) -> Tree:
        if self._peek(r"\("):
            return self._group(scope.deeper())
        if found := self._take(r"[$^]|\\[AzZbB]"):
            return _anchor(found[0])
        if self._take(r"\."):
            return ANY if scope.dot_takes_newline else ANY ^ characters.of("\n")
        if found := self._take(_CLASS_ESCAPE):
            return self._class(found[0], scope)
        if self._peek(r"\["):
            return self._class(self._brackets(), scope)
        return self._character(_unescape((self._take(_CHARACTER) or self.refuse_next())[0]), scope)

    def _group(self, scope: _Scope) -> Tree:
        if options := self._take(r"\(\?([im]*)-?([im]*):"):
            scope, kind = scope.with_options(*options.groups()), None
        else:
            opening = self._take(r"\(\?(>|<?[=!])|\(\?<\w+>|\((?![?*])") or self.refuse_next()
            kind = opening[1]
        body = self.either(scope)
        if not self._take(r"\)"):
            self.refuse_next()
        if kind in ("<=", "<!"):
            if not isinstance(body, frozenset):
                refuse("a look-behind at anything but one character")
            return Behind(body, kind == "<=")
        return Atomic(body) if kind == ">" else Ahead(body, kind == "=") if kind else body

    def _brackets(self) -> str:
        """Only finds their end."""
        start, depth = self.at, 0
        while depth or self.at == start:
            if depth and self._peek(r"\[:"):
                self._take(r"\[:\^?[a-z]+:\]") or self.refuse_next()
            elif self._take(r"\[\^?\]?"):
                depth += 1
            elif self._take(r"\]"):
                depth -= 1
            elif not self._take(f"{_CLASS_ESCAPE}|{_CHARACTER}"):
                self.refuse_next()
        return self._expression[start : self.at]

    def _class(self, source: str, scope: _Scope) -> Characters:
        self._last_fold = ""
        self._count(expression := f"(?i:{source})" if scope.any_case else source)
        members = characters.matching(expression)
        if scope.any_case and re.match(r"\[[^^]", source):
            for character in characters.long_folds():
                if characters.holds(members, character):
                    _refuse_fold(character)
        return members

    def _character(self, character: str, scope: _Scope) -> Characters:
        if not scope.any_case:
            self._last_fold = ""
            return characters.of(character)
        fold = character.casefold()
        for other, long_fold in characters.long_folds().items():
            if long_fold == fold or long_fold[:2] == self._last_fold + fold:
                _refuse_fold(other)
        self._last_fold = fold
        if not character.isascii():
            self._count(character)
        return characters.in_any_case(character)

    def _count(self, question: str) -> None:
        """The reference takes some milliseconds for each."""
        self._classes.add(question)
        if len(self._classes) > MOST_CLASSES:
            refuse(f"more than {MOST_CLASSES} different classes of characters")


def _refuse_fold(character: str) -> NoReturn:
    refuse(f"ignoring case where {character!r} would equal {character.casefold()!r}")


def _unescape(source: str) -> str:
    if len(source) <= 2:
        return _CONTROLS.get(source[1:], source[-1])
    if (point := int(source[2:].strip("{}"), 16)) >= characters.CODE_POINTS:
        refuse(f"the escape {source}")
    return chr(point)


def _anchor(source: str) -> Tree:
    newline, start, end = characters.of("\n"), Behind(ANY, False), Ahead(ANY, False)
    if source in (r"\b", r"\B"):
        word, differ = characters.matching(r"\w"), source == r"\b"
        sides = (Row((Behind(word, side), Ahead(word, side != differ))) for side in (True, False))
        return Either(tuple(sides))
    anchors: dict[str, Tree] = {
        "^": Either((start, Row((Behind(newline, True), Ahead(ANY, True))))),
        "$": Ahead(ANY ^ newline, False),
        r"\A": start,
        r"\z": end,
        r"\Z": Ahead(Row((Repeat(newline, 0, 1), end)), True),
    }
    return anchors[source]


def _can_be_empty(tree: Tree) -> bool:
    match tree:
        case Row(parts):
            return all(map(_can_be_empty, parts))
        case Either(options):
            return any(map(_can_be_empty, options))
        case Repeat(body, least):
            return least == 0 or _can_be_empty(body)
        case Atomic(body):
            return _can_be_empty(body)
    return isinstance(tree, Ahead | Behind)
