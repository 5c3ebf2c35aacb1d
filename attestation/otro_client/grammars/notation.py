"""How values are spelled: as JSON, or as one of the variations that models write in calls."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from otro_client.grammars.languages import (
    ANY_BYTES,
    EMPTY,
    Language,
    Literal,
    Machine,
    choice,
    literal,
    optional,
    repeat,
    sequence,
)
from otro_client.grammars.machines import both, determinised, without
from otro_client.grammars.patterns import ANY
from otro_client.grammars.terminals import terminal

# No more than one, since a model that may write any amount sometimes never stops.
SPACE = optional(literal(" "))
COMMA = sequence(",", SPACE)

_ESCAPES = {'"': '"', "\\": "\\", "\n": "n", "\t": "t", "\r": "r", "\b": "b", "\f": "f"}
_UNICODE_ESCAPE = r"\\u(?:[0-9a-cefA-CEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2}"
_SURROGATES = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_BARE_KEY = r"[0-9A-Za-z_$.-]+"


@dataclass(frozen=True)
class Notation:
    # With any, a string is raw text that holds none of them. Otherwise it is quoted as in JSON.
    raw_until: tuple[tuple[int, ...], ...] = ()
    # Whether the first of them stands on both sides of a string. Keys are then bare and sorted.
    is_delimited: bool = False
    constants: tuple[str, str, str] = ("true", "false", "null")

    def characters(self, regex_class: str) -> Language:
        """Each in just one spelling, so that sets of spellings combine as their strings do."""
        return terminal(regex_class) if self.raw_until else _escaped(regex_class)

    def text(self, text: str) -> Language:
        return literal(text if self.raw_until else json.dumps(text, ensure_ascii=False)[1:-1])

    def string(self, text: Language | None = None) -> Language:
        """Of any text, unless the spellings of some are given."""
        if not self.raw_until:
            return sequence('"', _any_escaped() if text is None else text, '"')
        delimiter = Literal(self.raw_until[0]) if self.is_delimited else EMPTY
        raw = repeat(terminal(ANY)) if text is None else text
        return sequence(delimiter, lacking(raw, self.raw_until), delimiter)

    def key(self, text: Language) -> Language:
        if self.is_delimited:
            return sequence(both(text, terminal(_BARE_KEY)), ":", SPACE)
        return sequence(self.string(text), ":", SPACE)

    def value(self, value: Any) -> Language:
        if isinstance(value, str):
            return self.string(self.text(value))
        if isinstance(value, list):
            return sequence("[", *_separated(map(self.value, value)), "]")
        if isinstance(value, dict):
            pairs = (sequence(self.key(self.text(k)), self.value(v)) for k, v in value.items())
            return sequence("{", *_separated(pairs), "}")
        if value is None or isinstance(value, bool):
            return literal(self.constants[2 if value is None else 1 - value])
        is_whole = abs(value) < 2**53 and Decimal(value) % 1 == 0
        return literal(json.dumps(int(value) if is_whole else value))


JSON = Notation()


def lacking(text: Language, markers: Iterable[tuple[int, ...]]) -> Language:
    """A marker with a control token in it can't occur in text anyway."""
    as_bytes = [Literal(marker) for marker in markers if marker and max(marker) < 256]
    return without(text, sequence(ANY_BYTES, choice(*as_bytes), ANY_BYTES)) if as_bytes else text


def _separated(items: Iterable[Language]) -> list[Language]:
    return [part for item in items for part in (COMMA, item)][1:]


@lru_cache(maxsize=512)
def _escaped(regex_class: str) -> Language:
    plain = terminal(regex_class)
    has = [c for c in _ESCAPES if isinstance(plain, Machine) and plain.accepts(c.encode())]
    escapes = "".join(rf"|\\\x{{{ord(_ESCAPES[c]):x}}}" for c in has)
    return terminal(rf"""[{regex_class}&&[^"\\\x00-\x1f]]{escapes}""")


@lru_cache(maxsize=1)
def _any_escaped() -> Language:
    return determinised(repeat(choice(_escaped(ANY), terminal(f"{_UNICODE_ESCAPE}|{_SURROGATES}"))))
