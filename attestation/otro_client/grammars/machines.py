"""Makes one deterministic automaton of a language, within limits, and packs it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from otro_client.grammars.effort import spend
from otro_client.grammars.errors import too_many_states
from otro_client.grammars.languages import (
    NOTHING,
    Choice,
    Language,
    Literal,
    Machine,
    Members,
    Repeat,
    Row,
    Sequence,
    Symbols,
)
from otro_protocol import automaton

# No table holds more states of even a modest width.
MAX_STATES = 40_000
_ALL = (1 << automaton.SYMBOLS) - 1

State = TypeVar("State", bound=Hashable)


def determinised(language: Language) -> Language:
    """A `Machine`, or NOTHING."""
    if isinstance(language, Machine):
        return language
    if language.size > 4 * MAX_STATES:
        raise too_many_states()
    spend(language.size)
    graph = _Graph()
    end = graph.state()
    start = graph.closure([graph.add(language, end)])
    return _explore(start, graph.step, lambda states: end in states)


def both(one: Language, other: Language) -> Language:
    return _product(one, other, True)


def without(kept: Language, removed: Language) -> Language:
    return _product(kept, removed, False)


def trimmed(machine: Machine) -> Language:
    """Without the states that lead nowhere, in which an answer would be stuck."""
    sources = defaultdict(list)
    for state, row in enumerate(machine.rows):
        for _, target in row:
            sources[target].append(state)
    alive, pending = set(machine.accepting), [*machine.accepting]
    while pending:
        found = set(sources[pending.pop()]) - alive
        alive |= found
        pending += found
    if 0 not in alive:
        return NOTHING
    numbers, order, rows = {0: 0}, [0], []
    for state in order:
        row = tuple((symbols, to) for symbols, to in machine.rows[state] if to in alive)
        for _, target in row:
            if numbers.setdefault(target, len(order)) == len(order):
                order.append(target)
        rows.append(tuple((symbols, numbers[target]) for symbols, target in row))
    return Machine(tuple(rows), frozenset(numbers[s] for s in machine.accepting if s in numbers))


def table(machine: Machine) -> bytes:
    """An answer may end wherever the machine accepts."""
    end = 1 << automaton.END
    masks = {symbols for row in machine.rows for symbols, _ in row} | {end}
    classes = [_ALL]
    for mask in masks:
        classes = [part for each in classes for part in (each & mask, each & ~mask) if part]
    columns = {mask: [n for n, each in enumerate(classes) if each & mask] for mask in masks}
    ended = len(machine.rows) + automaton.START
    if (ended + 1) * len(classes) > automaton.MAX_CELLS:
        raise too_many_states()
    rows = [[automaton.DEAD] * len(classes) for _ in range(ended + 1)]
    for state, row in enumerate(machine.rows):
        cells = rows[state + automaton.START]
        for symbols, target in row:
            for column in columns[symbols]:
                cells[column] = target + automaton.START
        if state in machine.accepting:
            cells[columns[end][0]] = ended
    class_of = [
        next(n for n, each in enumerate(classes) if each >> symbol & 1)
        for symbol in range(automaton.SYMBOLS)
    ]
    return automaton.pack(class_of, rows)


class _Graph:
    """A nondeterministic automaton. Unlike a regular expression, it spells a list's item once."""

    def __init__(self) -> None:
        self._edges: list[Row] = []
        self._skips: list[list[int]] = []
        self._closures: dict[frozenset[int], frozenset[int]] = {}

    def state(self, edges: Row = (), skips: Iterable[int] = ()) -> int:
        self._edges.append(edges)
        self._skips.append([*skips])
        return len(self._edges) - 1

    def add(self, language: Language, then: int) -> int:
        """The state from which a text of the language leads to `then`."""
        match language:
            case Literal(symbols):
                for symbol in reversed(symbols):
                    then = self.state(((1 << symbol, then),))
                return then
            case Sequence(parts):
                for part in reversed(parts):
                    then = self.add(part, then)
                return then
            case Choice(options):
                starts = [self.add(option, then) for option in options]
                return self.state(skips=starts)
            case Machine(rows, accepting):
                first = len(self._edges)
                for number, row in enumerate(rows):
                    edges = tuple((symbols, first + target) for symbols, target in row)
                    self.state(edges, [then] if number in accepting else [])
                return first
            case Repeat():
                return self._add_repeat(language, then)
            case Members():
                return self._add_members(language, then)

    def _add_repeat(self, repeat: Repeat, then: int) -> int:
        start = self.add(repeat.item, after := self.state(skips=[then]))
        if repeat.most is None:
            self._skips[after].append(self.add(repeat.separator, start))
        for written in range((repeat.most or repeat.least) - 1, 0, -1):
            more = self.add(repeat.separator, start)
            after = self.state(skips=[more, then] if written >= repeat.least else [more])
            start = self.add(repeat.item, after)
        return start if repeat.least else self.state(skips=[start, then])

    def _add_members(self, members: Members, then: int) -> int:
        first = later = then
        for item, required in reversed(members.items):
            start = self.add(item, later)
            separated = self.add(members.separator, start)
            first = start if required else self.state(skips=[start, first])
            later = separated if required else self.state(skips=[separated, later])
        return first

    def closure(self, states: Iterable[int]) -> frozenset[int]:
        """Leaves out the states that only pass on, so that equal futures are one state."""
        if (key := frozenset(states)) not in self._closures:
            reached, pending = set(key), [*key]
            while pending:
                for state in self._skips[pending.pop()]:
                    if state not in reached:
                        reached.add(state)
                        pending.append(state)
            spend(len(reached))
            kept = (state for state in reached if self._edges[state] or not self._skips[state])
            self._closures[key] = frozenset(kept)
        return self._closures[key]

    def step(self, states: frozenset[int]) -> Iterable[tuple[Symbols, frozenset[int]]]:
        spend(len(states))
        by_symbols = defaultdict(list)
        for state in states:
            for symbols, target in self._edges[state]:
                by_symbols[symbols].append(target)
        parts: list[tuple[Symbols, list[int]]] = []
        covered = 0
        for symbols, targets in by_symbols.items():
            if symbols & covered:
                spend(len(parts))
                split = ((on & ~symbols, to) for on, to in parts)
                shared = ((on & symbols, to + targets) for on, to in parts if on & symbols)
                parts = [part for part in (*split, *shared) if part[0]]
            if symbols & ~covered:
                parts.append((symbols & ~covered, targets))
            covered |= symbols
        return [(symbols, self.closure(targets)) for symbols, targets in parts]


def _product(one: Language, other: Language, is_in_other: bool) -> Language:
    left, right = determinised(one), determinised(other)
    if not isinstance(left, Machine) or not isinstance(right, Machine):
        return NOTHING if is_in_other else left

    def step(pair: tuple[int, int]) -> Iterable[tuple[Symbols, tuple[int, int]]]:
        for symbols, target in left.rows[pair[0]]:
            for others, other_target in right.rows[pair[1]] if pair[1] >= 0 else ():
                if symbols & others:
                    yield symbols & others, (target, other_target)
                    symbols &= ~others
            if symbols and not is_in_other:
                yield symbols, (target, -1)

    def accepts(pair: tuple[int, int]) -> bool:
        return pair[0] in left.accepting and (pair[1] in right.accepting) == is_in_other

    return _explore((0, 0), step, accepts)


def _explore(
    start: State,
    step: Callable[[State], Iterable[tuple[Symbols, State]]],
    accepts: Callable[[State], bool],
) -> Language:
    numbers, order, rows = {start: 0}, [start], []
    for state in order:
        by_target: dict[int, Symbols] = defaultdict(int)
        for symbols, target in step(state):
            if (number := numbers.setdefault(target, len(order))) == len(order):
                order.append(target)
            by_target[number] |= symbols
        rows.append(tuple((symbols, target) for target, symbols in by_target.items()))
        spend(len(by_target))
        if len(order) > MAX_STATES:
            raise too_many_states()
    accepting = frozenset(number for state, number in numbers.items() if accepts(state))
    return trimmed(Machine(tuple(rows), accepting))
