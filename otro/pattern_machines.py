"""Compiles a pre-tokenizer to the tables that native/encode/pattern.cpp runs without branching.

`pattern_syntax` parses an expression, with its sets from `pattern_characters`. `pattern_program`
turns the tree into the steps of a backtracking matcher, and `pattern_passes` does that matcher's
work in one pass from each end of the text. Here each pass becomes a table, which is then shrunk.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple, TypeVar

from otro.pattern_characters import CODE_POINTS, Characters
from otro.pattern_passes import Blank, Character, Passes, Split, Symbol
from otro.pattern_program import Program
from otro.pattern_syntax import refuse

MOST_STATES = 256  # And as many symbols, since each is a byte.
MOST_ENTRIES = 1 << 16  # Of a table before it is made small.

# These mirror native/encode/pattern.h. No text has the two code points.
_NO_TEXT, _LATER_BYTE = 0xD800, 0xD801
_STARTS, _REMOVED = 1, 2

State = TypeVar("State", bound=Hashable)
Item = TypeVar("Item", bound=Hashable)


class Machine(NamedTuple):
    """Both tables have a row for each state, and a column for each symbol. It starts in state 0."""

    leftwards: bool
    states: list[list[int]]
    outputs: list[list[int]]


class Compiled(NamedTuple):
    symbols: dict[int, int]
    """What the first machine reads for each code point, up to the next that is listed."""
    machines: list[Machine]


def compile_splits(splits: Sequence[Split]) -> Compiled:
    bits: dict[Characters, int] = {}
    programs = [Program(split.tree, bits) for split in splits]
    classes = _classes(bits)
    symbols = first_symbols = list(dict.fromkeys(classes.values()))
    machines = []
    for at, (split, program) in enumerate(zip(splits, programs, strict=True)):
        passes = Passes(split, program, reduce(or_, (p.used for p in programs[at + 1 :]), 0))
        there, symbols = _explore(True, passes.leftwards, symbols)
        back, symbols = _explore(False, passes.rightwards, symbols)
        machines += [there, back]

    # What a machine must tell apart follows from the next one, so they shrink from the last.
    names = list(map(_verdict, symbols))
    for at in reversed(range(len(machines))):
        machines[at], names = _shrink(machines[at], names)
    name_of = dict(zip(first_symbols, names, strict=True))
    return Compiled({point: name_of[symbol] for point, symbol in classes.items()}, machines)


def _classes(bits: dict[Characters, int]) -> dict[int, Symbol]:
    changes = defaultdict(int, dict.fromkeys((0, _NO_TEXT, _LATER_BYTE, _LATER_BYTE + 1), 0))
    for members, bit in bits.items():
        for point in members - {CODE_POINTS}:
            changes[point] |= bit
    classes: dict[int, Symbol] = {}
    current = 0
    for point in sorted(changes):
        classes[point] = Character(current := current ^ changes[point])
    return classes | {_NO_TEXT: Blank.NO_TEXT, _LATER_BYTE: Blank.LATER_BYTE}


def _verdict(symbol: Symbol) -> int:
    if isinstance(symbol, Character):
        return _STARTS * symbol.starts
    return {Blank.NO_TEXT: _STARTS, Blank.LATER_BYTE: 0, Blank.REMOVED: _STARTS | _REMOVED}[symbol]


def _explore(
    leftwards: bool,
    step: Callable[[State | None, Character], tuple[State | None, Symbol]],
    symbols: list[Symbol],
) -> tuple[Machine, list[Symbol]]:
    """The machine of all the states that can be reached, and the symbols that it writes."""
    machine = Machine(leftwards, [], [])
    states: list[State | None] = [None]
    numbers: dict[State | None, int] = {None: 0}
    written: dict[Symbol, int] = {}
    for state in states:
        if len(states) * len(symbols) > MOST_ENTRIES:
            refuse(f"patterns that need a table of more than {MOST_ENTRIES:,} entries")
        row = [
            step(state, symbol)
            if isinstance(symbol, Character)
            else (state if symbol is Blank.LATER_BYTE else None, symbol)
            for symbol in symbols
        ]
        for following, _ in row:
            if numbers.setdefault(following, len(states)) == len(states):
                states.append(following)
        machine.states.append([numbers[following] for following, _ in row])
        machine.outputs.append([written.setdefault(output, len(written)) for _, output in row])
    return machine, list(written)


def _shrink(machine: Machine, names: list[int]) -> tuple[Machine, list[int]]:
    """Renames its outputs, merges states and symbols that act alike, and names the symbols."""
    outputs = [tuple(map(names.__getitem__, row)) for row in machine.outputs]
    groups, before = _numbered(outputs, "states"), None
    while groups != before:
        leads = [tuple(map(groups.__getitem__, row)) for row in machine.states]
        groups, before = _numbered(zip(groups, leads, strict=True), "states"), groups
    kept = _firsts(groups)
    tables = [leads[state] for state in kept], [outputs[state] for state in kept]
    symbols = _numbered(zip(*tables[0], *tables[1], strict=True), "kinds of character")
    columns = _firsts(symbols)
    narrow = ([[row[column] for column in columns] for row in table] for table in tables)
    return Machine(machine.leftwards, *narrow), symbols


def _numbered(items: Iterable[Item], what: str) -> list[int]:
    numbers: dict[Item, int] = {}
    result = [numbers.setdefault(item, len(numbers)) for item in items]
    if len(numbers) > MOST_STATES:
        refuse(f"patterns that need more than {MOST_STATES} {what}")
    return result


def _firsts(numbers: list[int]) -> list[int]:
    return [numbers.index(number) for number in range(max(numbers) + 1)]
