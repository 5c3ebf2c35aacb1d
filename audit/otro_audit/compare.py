"""Compares traces that must look alike. Only the ORAM's slots may differ, and they are tested."""

from collections.abc import Sequence

import numpy as np

from otro_audit import slots
from otro_audit.tracer import Trace

BRANCH = "a branch"


def differences(traces: Sequence[Trace]) -> list[str]:
    """`BRANCH` if the instructions differ, then the function of each instruction whose addresses
    do, and then the faults of the slots."""
    first, *others = traces
    branches, places, faults = False, set(), set()
    for other in others:
        if first.accesses.tobytes() != other.accesses.tobytes():
            changed = np.setxor1d(first.accesses, other.accesses)
            places |= {
                (row["address"], row["function"].decode(errors="replace")) for row in changed
            }
        if (first.order, first.executed) != (other.order, other.executed):
            branches = True
        else:
            faults.update(slots.faults(first.slots, other.slots))
    return [BRANCH] * branches + sorted(function for _, function in places) + sorted(faults)
