"""Sets up the observers, and decides whether our tokenizer leaks."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from otro import Tokenizer
from otro_audit import probes
from otro_audit.estimate import (
    Counts,
    Observer,
    Sketches,
    recovered,
    suspects_by_trace,
    suspects_by_value,
)
from otro_audit.paper import PublishedScheme
from otro_audit.prompts import Prompt, assess, draw
from otro_audit.public import STEP_BYTES, Reference
from otro_audit.recording import Case, record, shows_nothing
from otro_base.errors import UsageError

_BLIND = 0.5  # A guess between two prompts. The control must give away more.
_OURS, _LENGTHS = "code, lines, lengths", "bucket, tokens"


@dataclass(frozen=True)
class Study:
    observers: dict[str, Observer]
    findings: list[str]
    """What the traces of our tokenizer show beyond the public values."""
    prompts_in_file: int
    escapes_in_file: int

    @property
    def leaks(self) -> bool:
        return bool(self.findings)

    @property
    def prompts_with_twins(self) -> int:
        """Only prompts that share their lengths can be compared with each other."""
        return int(np.count_nonzero(self.observers["lengths_only"].suspects > 1))


def conduct(
    texts: list[str],
    path: Path,
    most: int,
    chunk: int,
    on_case: Callable[[int], None] = lambda _: None,
) -> Study:
    """`path` is a tokenizer.json. After each case, `on_case` is told how many there will be."""
    Tokenizer.from_pretrained(path, workers=0).close()  # It names what is wrong with a file.
    reference = Reference(path)
    everything = assess(texts, reference)
    sample = sorted(draw(everything, most), key=lambda prompt: prompt.takes_escape)
    usual = [prompt for prompt in sample if not prompt.takes_escape]
    pairs = [(len(prompt.sealed), reference.tokens(prompt.text)) for prompt in sample]
    count, lengths = len(usual), np.array(pairs, np.uint64)
    if len(set(pairs[:count])) == count:
        raise UsageError(
            f"no two of the {count:,} sampled prompts that take no escape have the same lengths, "
            "so their traces could show no leak",
            "Use more prompts, or a higher --sample.",
        )

    long = [at for at, prompt in enumerate(usual) if len(prompt.sealed) >= STEP_BYTES]
    cases = [_case(prompt, 0, reference) for prompt in sample]
    cases += [_case(usual[at], chunk, reference) for at in long]
    cases += _probes(reference)
    total = len(cases) + count
    ours, control = record(cases, list(map(Case, usual)), path, lambda: on_case(total))

    paper = PublishedScheme(reference.tokenizer)
    whole, chunked, _ = np.split(ours.sketches, [len(sample), len(sample) + len(long)], axis=1)
    by_trace = _with_lengths(whole[:, :count], lengths[:count])
    overlapped = by_trace.copy()
    overlapped[long] = _with_lengths(chunked, lengths[long])

    def with_tokens(value: Callable[[str], int]) -> Counts:
        return suspects_by_value([(value(p.text), lengths[at, 1]) for at, p in enumerate(usual)])

    observers = {
        "unprotected": Observer("code, cache lines", "traced", _best_effort(control.sketches)),
        "unprotected_code_pages": Observer(
            "code pages", "traced", _best_effort(control.code_pages)
        ),
        "paper_unpadded": Observer("accesses, tokens", "modelled", with_tokens(paper.accesses)),
        "paper_padded": Observer("epochs, tokens", "modelled", with_tokens(paper.epochs)),
        "otro": Observer(_OURS, "traced", by_trace),
        "lengths_only": Observer(_LENGTHS, "computed", suspects_by_value(pairs[:count])),
        "otro_with_overlap": Observer(_OURS, "traced", overlapped),
        "otro_with_escapes": Observer(_OURS, "traced", _with_lengths(whole, lengths)),
        "lengths_only_with_escapes": Observer(_LENGTHS, "computed", suspects_by_value(pairs)),
    }
    if recovered(observers["unprotected"].suspects) <= _BLIND:
        raise shows_nothing("the observer failed on the unprotected tokenizer too")
    escapes = sum(prompt.takes_escape for prompt in everything)
    return Study(observers, ours.findings, len(everything), escapes)


def _case(prompt: Prompt, chunk: int, reference: Reference) -> Case:
    bucket = len(prompt.sealed)
    ready = reference.chunks_ready(prompt.text, bucket, chunk) if chunk else ()
    public = bucket, reference.tokens(prompt.text), prompt.escapes, chunk, ready
    return Case(prompt, chunk, None if ready is None else public)


def _probes(reference: Reference) -> list[Case]:
    chunk = reference.tokens(probes.LONG[0]) // 2  # It ends well inside the first step.
    cases = [_case(prompt, 0, reference) for prompt in assess(probes.ESCAPING, reference)]
    cases += [_case(prompt, chunk, reference) for prompt in assess(probes.LONG, reference)]
    alike = Counter[Hashable](case.public for case in cases)
    if None in alike or 1 in alike.values():
        raise shows_nothing("with this tokenizer the probes don't come in pairs")
    return cases


def _with_lengths(runs: Sketches, lengths: Sketches) -> Counts:
    """The network and the engine show the lengths anyway, so the observer is given them."""
    return _best_effort(np.array([np.hstack([run, lengths]) for run in runs]))


def _best_effort(runs: Sketches) -> Counts:
    """An observer who is misled has learned nothing."""
    suspects = suspects_by_trace(*runs)
    return np.where(suspects, suspects, len(suspects))
