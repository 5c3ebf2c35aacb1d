"""Sets each measurement that a release predicts beside the one that a boot took."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest

from otro_attestation.boot.log import Event
from otro_attestation.boot.sequence import Step
from otro_provisioning.first_boot.report import Measurement

# Stands for a digest that can't be predicted, as of ACPI files that nobody could read.
UNKNOWN = bytes(48)


def compare_events(steps: Sequence[Step], events: Sequence[Event]) -> Iterator[Measurement]:
    """Aligned as a diff, so that one extra or missing event doesn't hide the rest."""
    usual = {digest: step.digests[0] for step in steps for digest in step.digests}
    ours = [(step.register, step.digests[0]) for step in steps]
    theirs = [(event.register, usual.get(event.digest, event.digest)) for event in events]
    for _, a, a_end, b, b_end in SequenceMatcher(None, ours, theirs, False).get_opcodes():
        for register in range(4):
            expected = [step for step in steps[a:a_end] if step.register == register]
            logged = [event for event in events[b:b_end] if event.register == register]
            for step, event in zip_longest(expected, logged):
                name = f"RTMR{register} {step.name if step else 'another event'}"
                row = compare(name, step.digests if step else (), event.digest if event else None)
                yield row.model_copy(update={"label": _label(event) if event else ""})


def compare(name: str, predicted: Sequence[bytes], measured: bytes | None) -> Measurement:
    verdicts = {
        "missing": measured is None,
        "unexpected": not predicted,
        "unknown": UNKNOWN in predicted,
        "differs": measured not in predicted,
        "equal": True,
    }
    return Measurement(
        name=name,
        predicted=tuple(digest for digest in predicted if digest != UNKNOWN),
        measured=measured,
        verdict=next(verdict for verdict, holds in verdicts.items() if holds),
    )


def _label(event: Event) -> str:
    words = re.findall(rb"[ -~]{4,}", event.data[:200].replace(b"\0", b""))
    return b" ".join(words).decode()[:80]
