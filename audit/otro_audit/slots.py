"""Tests the ORAM slots of two traces, which may differ only because they are random.

In an epoch, sound slots are drawn without repeats from a whole table, and those of two traces are
independent. Each test is passed by such slots except with a chance below `_FALSE_ALARM`.
"""

from collections.abc import Iterator
from functools import cache
from itertools import count
from math import comb, log, sqrt

import numpy as np
from numpy.typing import NDArray

REPEAT = "a slot that is read twice under one key"
FIXED_DIFFERENCE = "slots at a fixed difference"
FIXED_BIT = "a bit of the slots that is the same under another key"
TOO_FEW = "a table with too few slots read to test them"

_FALSE_ALARM = 2.0**-50
_SMALLEST_TABLE = 129 * 512
_WINDOW = 4096  # Reads that are tested together. Most of a table is then still to be drawn from.
_FEWEST = 5

Offsets = NDArray[np.int64]


def faults(first: NDArray[np.void], second: NDArray[np.void]) -> list[str]:
    """Both are the `slots` of traces with the same instructions."""
    found = set()
    for table in np.unique(first["table"]):
        here = first["table"] == table
        one, other = first["offset"][here], second["offset"][here]
        if len(one) < _FEWEST:
            found.add(TOO_FEW)
        # No epoch begins without a fresh key.
        starts = np.flatnonzero(np.diff(first["keys_drawn"][here])) + 1
        if any(_commonest(epoch) > 1 for each in (one, other) for epoch in np.split(each, starts)):
            found.add(REPEAT)
        found.update(_dependences(one, other))
    return sorted(found)


def _dependences(first: Offsets, second: Offsets) -> Iterator[str]:
    """Regardless of epochs, or a program could escape these tests by drawing many keys."""
    for start in range(0, len(first), _WINDOW):
        one, other = first[start : start + _WINDOW], second[start : start + _WINDOW]
        differences = one - other, one ^ other, np.diff(one), np.diff(other)
        if max(map(_commonest, differences)) >= _too_common(len(one)):
            yield FIXED_DIFFERENCE
        if _share_a_bit(one, other):
            yield FIXED_BIT


def _commonest(values: Offsets) -> int:
    return int(np.unique(values, return_counts=True)[1].max(initial=0))


@cache
def _too_common(reads: int) -> int:
    """By the union bound: any one difference comes with a chance of one in the unread slots."""
    unread = _SMALLEST_TABLE - _WINDOW
    return next(k for k in count(2) if comb(reads, k) / unread ** (k - 1) < _FALSE_ALARM)


def _share_a_bit(one: Offsets, other: Offsets) -> bool:
    """By Hoeffding's bound on how many ones meet."""
    places = np.arange(int(max(one.max(), other.max())).bit_length())[:, None]
    ours, theirs = one >> places & 1, other >> places & 1
    ones = ours.sum(axis=1)
    excess = (ours & theirs).sum(axis=1) - ones * theirs.mean(axis=1)
    drawn = np.minimum(ones, len(one) - ones)
    return bool(np.any(np.abs(excess) > np.sqrt(drawn) * sqrt(log(2 / _FALSE_ALARM) / 2) + 1))
