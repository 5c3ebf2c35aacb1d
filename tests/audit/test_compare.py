"""The comparison that the audit and all trace tests share, on planted leaks and on sound slots."""

import os
import random

import numpy as np
import pytest

from otro_audit import slots
from otro_audit.compare import differences
from otro_audit.tracer import SLOT
from tests.audit import planted
from tests.audit.planted import Plant
from tests.audit.traces import differing

TEXTS = [random.Random(seed).randbytes(256) for seed in (0, 0, 1)]


@pytest.fixture(scope="module")
def traces(tracer, tmp_path_factory):
    """For each plant: a text, the same again, and another."""
    library = {planted.LIBRARY_VARIABLE: planted.build(tmp_path_factory.mktemp("planted"))}
    requests = [bytes([plant]) + text for plant in Plant for text in TEXTS]
    recorded = iter(list(tracer.run([planted.__file__], requests, 6, os.environ | library)))
    return {plant: [next(recorded) for _ in TEXTS] for plant in Plant}


def test_fresh_slots_are_excused(traces):
    assert [len(trace.slots) for trace in traces[Plant.NONE]] == [256] * 3
    assert differing(traces[Plant.NONE]) == ["otro_read_slots"]


@pytest.mark.parametrize(
    ("plant", "finding"),
    [
        (Plant.LOOKUP, "plant"),
        (Plant.MASKED_LOOKUP, "plant"),
        (Plant.SHIFTED, slots.FIXED_DIFFERENCE),
        (Plant.FLIPPED, slots.FIXED_DIFFERENCE),
        (Plant.LOW_BIT, slots.FIXED_BIT),
        (Plant.REPEATING, slots.REPEAT),
        (Plant.FEW, slots.TOO_FEW),
        (Plant.TABLE, "otro_read_slots"),
    ],
)
def test_a_planted_leak_is_caught(traces, plant, finding):
    assert finding in differences(traces[plant])


def test_a_lookup_behind_a_random_offset_shows_without_a_second_text(traces):
    assert differences(traces[Plant.MASKED_LOOKUP][:2]) == ["plant"]


def epochs(*each):
    rows = [(1, key, slot // 4 * 12 + slot % 4) for key, e in enumerate(each) for slot in e]
    return np.array(rows, SLOT)


@pytest.mark.parametrize("reads", [5, 510, 4096, 65_536])
def test_sound_slots_pass_in_the_smallest_table(reads):
    rng = np.random.default_rng(0)
    for _ in range(1 + 8192 // max(reads, 512)):
        first, second = (epochs(*(rng.permutation(66_048)[:reads] for _ in "12")) for _ in "ab")
        assert slots.faults(first, second) == []


def test_a_key_that_serves_two_epochs_or_two_runs_is_caught():
    rng = np.random.default_rng(0)
    one, two, three = (rng.permutation(66_048)[:4096] for _ in range(3))
    assert slots.faults(epochs([*one, *two]), epochs([*two, *three])) == [slots.REPEAT]
    two[-20:] = one[-20:]  # The dummies that fill up an epoch.
    assert slots.FIXED_DIFFERENCE in slots.faults(epochs(one), epochs(two))


def test_slots_in_steps_are_caught_although_each_run_has_its_own():
    first, second = (np.arange(500) * step % 66_049 for step in (1234, 4321))
    assert slots.faults(epochs(first), epochs(second)) == [slots.FIXED_DIFFERENCE]


def test_a_key_for_each_read_excuses_nothing():
    trace = epochs(*([byte] for byte in TEXTS[0]))
    assert slots.FIXED_DIFFERENCE in slots.faults(trace, trace)


def test_sound_slots_pass_in_short_epochs():
    rng = np.random.default_rng(0)
    first, second = (epochs(*(rng.choice(66_048, 32, False) for _ in range(200))) for _ in "ab")
    assert slots.faults(first, second) == []
