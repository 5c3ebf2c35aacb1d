"""One `Split` as two passes over the text, each of which keeps only a small state.

The pass from the right notes at each character which steps can still lead to a match. With that,
the pass from the left takes the branch that a backtracking matcher would end up in, and never goes
back. The idea is from Frisch and Cardelli, "Greedy regular expression matching" (ICALP 2004).
"""

from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from typing import NamedTuple

from otro.pattern_program import Program, Prospects
from otro.pattern_syntax import Tree

# For each behaviour, which neighbours become one piece: whether the first is a match, and the next.
MERGES = {
    "Isolated": (),
    "Removed": (),
    "Contiguous": ((False, False), (True, True)),
    "MergedWithPrevious": ((False, True),),
    "MergedWithNext": ((True, False),),
}


@dataclass(frozen=True)
class Split:
    tree: Tree
    behaviour: str = "Isolated"
    invert: bool = False


class Blank(Enum):
    """A position of the text at which no character that counts begins."""

    NO_TEXT = auto()
    LATER_BYTE = auto()
    REMOVED = auto()


class Character(NamedTuple):
    bits: int
    starts: bool = False
    """Whether a piece begins here. One does after NO_TEXT and REMOVED in any case."""
    prospects: Prospects = b""


Symbol = Blank | Character


class _Place(NamedTuple):
    step: int | None
    """None if the last character was in no match."""
    previous: int


class Passes:
    """Each takes a state and a symbol, and gives the next state and the symbol to write.

    The state is None outside a piece of text.
    """

    def __init__(self, split: Split, program: Program, kept: int) -> None:
        """`kept` has the bits that later splits look at."""
        self._split, self._program, self._kept = split, program, kept

    def leftwards(self, after: Prospects | None, own: Character) -> tuple[Prospects | None, Symbol]:
        program = self._program
        prospects = program.before(own.bits, program.at_end if after is None else after)
        state = None if own.starts or prospects == program.at_end else prospects
        return state, Character(own.bits & (self._kept | program.behind), own.starts, prospects)

    def rightwards(self, place: _Place | None, own: Character) -> tuple[_Place | None, Symbol]:
        program, invert = self._program, self._split.invert
        starts = own.starts or place is None
        step, previous = (None, 0) if starts or place is None else place
        failures, resumes = program.outcome(own.prospects, previous)

        pieces = [step is not None]  # Whether each is a match, from the last character's on.
        if step is not None and not failures[step] and resumes[step] is not None:
            step = resumes[step]
        else:
            found = not failures[program.start]
            step = resumes[program.start] if found else None
            if step is not None or pieces[0]:
                pieces.append(step is not None)
            elif found:  # An empty match counts, unless another has just ended.
                pieces += [True, False]

        merges = MERGES[self._split.behaviour]
        starts |= any((a != invert, b != invert) not in merges for a, b in pairwise(pieces))
        removed = self._split.behaviour == "Removed" and pieces[-1] != invert
        written = Blank.REMOVED if removed else Character(own.bits & self._kept, starts)
        return _Place(step, own.bits & program.behind), written
