"""The observer and the estimator. A result is the number of suspects for each prompt."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from otro_audit.tracer import Trace

Counts = NDArray[np.int64]
Sketches = NDArray[np.uint64]

# Each instruction falls into two cells. Two instructions share both only if they lie a multiple
# of 265,189 bytes apart, so one with random addresses does not hide another.
_CELLS = (509, 521)
_DRAWS = 20_000


@dataclass(frozen=True)
class Observer:
    sees: str
    source: Literal["traced", "modelled", "computed"]
    suspects: Counts


def sketch(trace: Trace) -> Sketches:
    """The order of instructions, and then sums of the digests of their data addresses."""
    parts = [np.array([trace.order], np.uint64)]
    for cells in _CELLS:
        parts.append(sums := np.zeros(cells, np.uint64))
        np.add.at(sums, trace.accesses["address"] % np.uint64(cells), trace.accesses["touched"])
    return np.concatenate(parts)


def suspects_by_trace(known: Sketches, victims: Sketches) -> Counts:
    """Row i of both is of prompt i. The suspects are the known traces most like a victim's.

    The count is 0 where the true prompt is not among them.
    """
    counts = np.zeros(len(victims), np.int64)
    for truth, victim in enumerate(victims):
        agreement = np.count_nonzero(known == victim, axis=1)
        if agreement[truth] == agreement.max():
            counts[truth] = np.count_nonzero(agreement == agreement[truth])
    return counts


def suspects_by_value(values: Sequence[Hashable]) -> Counts:
    alike = Counter(values)
    return np.array([alike[value] for value in values], np.int64)


def recovered(suspects: Counts) -> float:
    """The chance of naming the prompt, for an observer who picks one suspect at random."""
    return float(np.mean(1 / suspects))


def bits(suspects: Counts) -> float:
    """The entropy of the prompt, given the observation."""
    return float(np.mean(np.log2(suspects)))


def bits_in_subset(suspects: Counts, size: int) -> float:
    """The mean of `bits` over random subsets of the prompts, by seeded simulation."""
    rivals = np.tile(suspects - 1, -(-_DRAWS // len(suspects)))
    drawn = np.random.default_rng(0).hypergeometric(rivals, len(suspects) - 1 - rivals, size - 1)
    return bits(1 + drawn)
