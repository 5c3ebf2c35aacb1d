"""The steps of a backtracking matcher, and where each would lead without having to try.

An atomic group never goes back on its choices, so it matters where a match fails. A step's *depth*
is 1, and one more for each atomic group around it. Its *failure* at a place in the text is 0 if the
match succeeds from there, and otherwise the depth that it has come out to when it fails. A choice
takes its second branch only if the first fails at the choice's own depth.
"""

from enum import Enum, auto
from graphlib import TopologicalSorter
from typing import NamedTuple

from otro.pattern_characters import Characters
from otro.pattern_syntax import Ahead, Atomic, Behind, Either, Repeat, Row, Tree, refuse

MOST_STEPS = 512
ACCEPTED = 0  # The step at which a match ends.

# The failure of each step that takes a character. It sums up all the text from a place onwards.
Prospects = bytes


class _Kind(Enum):
    ACCEPT = auto()
    TAKE = auto()
    CHOOSE = auto()
    LEAVE_ATOMIC = auto()
    LOOK_AHEAD = auto()
    LOOK_BEHIND = auto()


class _Step(NamedTuple):
    kind: _Kind
    depth: int
    then: int = ACCEPTED
    other: int = ACCEPTED
    """A choice's second branch, or the start of what is looked ahead at."""
    bit: int = 0
    wanted: bool = True


class Outcome(NamedTuple):
    """For each step, at one place in the text."""

    failures: list[int]
    resumes: list[int | None]
    """Where a successful match goes on after the next character, or None if it ends before it."""


class Program:
    """A character is given as an int, with the bit of each set that holds it."""

    def __init__(self, tree: Tree, bits: dict[Characters, int]) -> None:
        """Adds its sets to `bits`."""
        self._bits, self._steps = bits, [_Step(_Kind.ACCEPT, 0)]
        self.start = self._add(tree, ACCEPTED, 1)
        steps = dict(enumerate(self._steps))
        self._takers = [at for at, step in steps.items() if step.kind is _Kind.TAKE]
        needs = {at: (s.then, s.other) for at, s in steps.items() if at and s.kind != _Kind.TAKE}
        self._order = [at for at in TopologicalSorter(needs).static_order() if at in needs]
        self._outcomes: dict[tuple[Prospects, int], Outcome] = {}

        self.used = sum({step.bit for step in self._steps})
        self.behind = sum({step.bit for step in self._steps if step.kind is _Kind.LOOK_BEHIND})
        self.at_end = bytes(steps[at].depth for at in self._takers)

    def before(self, character: int, after: Prospects) -> Prospects:
        failures = self.outcome(after, character & self.behind).failures
        return bytes(
            min(step.depth, failures[step.then]) if character & step.bit else step.depth
            for step in map(self._steps.__getitem__, self._takers)
        )

    def outcome(self, prospects: Prospects, previous: int) -> Outcome:
        """`previous` is the character before the place, or 0 at the start of the text."""
        if known := self._outcomes.get((prospects, previous)):
            return known
        failures = [0] * len(self._steps)
        resumes: list[int | None] = [None] * len(self._steps)
        for at, failure in zip(self._takers, prospects, strict=True):
            failures[at], resumes[at] = failure, self._steps[at].then
        for at in self._order:
            kind, depth, then, other, bit, wanted = self._steps[at]
            holds = True
            if kind is _Kind.CHOOSE and failures[then] >= depth:
                then = other
            elif kind is _Kind.LOOK_AHEAD:
                holds = (failures[other] == 0) == wanted
            elif kind is _Kind.LOOK_BEHIND:
                holds = bool(previous & bit) == wanted
            failures[at] = min(depth, failures[then]) if holds else depth
            resumes[at] = resumes[then]
        return self._outcomes.setdefault((prospects, previous), Outcome(failures, resumes))

    def _add(self, tree: Tree, then: int, depth: int) -> int:
        """Returns the first of the steps that match `tree` and go on to `then`."""
        match tree:
            case Row(parts):
                for part in reversed(parts):
                    then = self._add(part, then, depth)
                return then
            case Either(options):
                *firsts, rest = (self._add(option, then, depth) for option in options)
                for first in reversed(firsts):
                    rest = self._new(_Step(_Kind.CHOOSE, depth, first, rest))
                return rest
            case Repeat():
                return self._add_repeat(tree, then, depth)
            case Atomic(body):
                return self._add(body, self._new(_Step(_Kind.LEAVE_ATOMIC, depth, then)), depth + 1)
            case Ahead(body, wanted):
                other = self._add(body, ACCEPTED, 1)
                return self._new(_Step(_Kind.LOOK_AHEAD, depth, then, other, wanted=wanted))
            case Behind(members, wanted):
                bit = self._bit(members)
                return self._new(_Step(_Kind.LOOK_BEHIND, depth, then, bit=bit, wanted=wanted))
        return self._new(_Step(_Kind.TAKE, depth, then, bit=self._bit(tree)))

    def _add_repeat(self, repeat: Repeat, then: int, depth: int) -> int:
        def choice(more: int) -> _Step:
            return _Step(_Kind.CHOOSE, depth, *((then, more) if repeat.lazy else (more, then)))

        first, least = then, repeat.least
        if repeat.most is None:
            loop = self._new(choice(then))
            body = self._add(repeat.body, loop, depth)
            self._steps[loop] = choice(body)
            first, least = (body, least - 1) if least else (loop, 0)
        else:
            for _ in range(repeat.most - least):
                first = self._new(choice(self._add(repeat.body, first, depth)))
        for _ in range(least):
            first = self._add(repeat.body, first, depth)
        return first

    def _bit(self, members: Characters) -> int:
        return self._bits.setdefault(members, 1 << len(self._bits))

    def _new(self, step: _Step) -> int:
        if len(self._steps) == MOST_STEPS:
            refuse(f"a pattern of more than {MOST_STEPS} steps, with its repeats written out")
        self._steps.append(step)
        return len(self._steps) - 1
