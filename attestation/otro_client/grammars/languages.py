"""Sets of texts, written as expressions over the symbols of `otro_protocol.automaton`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

# Bit n is set for symbol n.
Symbols = int
Row = tuple[tuple[Symbols, int], ...]


@dataclass(frozen=True, eq=False, repr=False)
class Machine:
    """A deterministic automaton that starts in state 0. It can accept from each of its states."""

    rows: tuple[Row, ...]
    accepting: frozenset[int]

    @property
    def size(self) -> int:
        return len(self.rows)

    def accepts(self, symbols: Iterable[int]) -> bool:
        state = 0
        for symbol in symbols:
            state = next((to for on, to in self.rows[state] if on >> symbol & 1), -1)
            if state < 0:
                return False
        return state in self.accepting


@dataclass(frozen=True, eq=False, repr=False)
class Literal:
    symbols: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.symbols)


@dataclass(frozen=True, eq=False, repr=False)
class Sequence:
    parts: tuple["Language", ...]

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


@dataclass(frozen=True, eq=False, repr=False)
class Choice:
    options: tuple["Language", ...]

    @cached_property
    def size(self) -> int:
        return sum(option.size for option in self.options)


@dataclass(frozen=True, eq=False, repr=False)
class Repeat:
    item: "Language"
    least: int
    most: int | None
    separator: "Language"

    @cached_property
    def size(self) -> int:
        return max(1, self.least, self.most or 0) * (1 + self.item.size + self.separator.size)


@dataclass(frozen=True, eq=False, repr=False)
class Members:
    """Items in their order, each with whether it is required."""

    items: tuple[tuple["Language", bool], ...]
    separator: "Language"

    @cached_property
    def size(self) -> int:
        return sum(item.size + self.separator.size for item, _ in self.items)


# Each has a `size`, which is about the number of states that it needs.
Language = Machine | Literal | Sequence | Choice | Repeat | Members

NOTHING: Language = Choice(())
EMPTY = Literal(())
_BYTES = (1 << 256) - 1
ANY_BYTES = Machine((((_BYTES, 0),),), frozenset([0]))


def literal(text: str) -> Literal:
    return Literal(tuple(text.encode()))


def sequence(*parts: Language | str) -> Language:
    if any(part is NOTHING for part in parts):
        return NOTHING
    return Sequence(tuple(literal(part) if isinstance(part, str) else part for part in parts))


def choice(*options: Language) -> Language:
    possible = tuple(option for option in options if option is not NOTHING)
    return NOTHING if not possible else possible[0] if len(possible) == 1 else Choice(possible)


def optional(language: Language) -> Language:
    return choice(EMPTY, language)


def repeat(
    item: Language, least: int = 0, most: int | None = None, separator: Language = EMPTY
) -> Language:
    if most is not None and most < least:
        return NOTHING
    if item is NOTHING or most == 0:
        return NOTHING if least else EMPTY
    return Repeat(item, least, most, separator)


def members(items: Iterable[tuple[Language, bool]], separator: Language) -> Language:
    kept = tuple((item, required) for item, required in items if required or item is not NOTHING)
    return NOTHING if any(item is NOTHING for item, _ in kept) else Members(kept, separator)
