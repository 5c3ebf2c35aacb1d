"""Traces each request twice, once for the observer to learn it and once as its victim."""

import tempfile
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from otro_audit.compare import BRANCH, differences
from otro_audit.estimate import Sketches, sketch
from otro_audit.prompts import Prompt
from otro_audit.subjects import request
from otro_audit.tracer import CACHE_LINE_BITS, Trace, Tracer
from otro_base.errors import UnavailableError

SUBJECTS = ("-m", "otro_audit.subjects")

_NAMED = 5  # Of the places where two traces differ.


class Case(NamedTuple):
    prompt: Prompt
    chunk: int = 0
    """0 to encode it whole."""
    public: Hashable = None
    """Cases with the same value must look alike. None if it is not known."""


class Recording(NamedTuple):
    """The arrays are indexed by the run (learning or victim), and then by the case."""

    sketches: Sketches
    code_pages: Sketches
    findings: list[str]


def record(
    ours: list[Case], control: list[Case], path: Path, on_case: Callable[[], None]
) -> tuple[Recording, Recording]:
    """`path` is a tokenizer.json. Only the traces of our tokenizer are judged."""

    def of(subject: str, cases: list[Case]) -> Recording:
        # Cases that must look alike follow each other, so that no trace has to be kept.
        order = sorted(range(len(cases)), key=lambda at: repr(cases[at].public))
        requests = [request(cases[at].prompt.sealed, cases[at].chunk) for at in order for _ in "lv"]
        traces = tracer.run([*SUBJECTS, subject, path], requests, CACHE_LINE_BITS)
        sketches, pages, findings = [], [], list[str]()
        last: dict[Hashable, Trace] = {}
        for at, *pair in zip(order, traces, traces, strict=True):
            case = cases[at]
            if subject == "otro":
                findings += _judge(case, pair, last.get(case.public))
                last = {} if case.public is None else {case.public: pair[0]}
            sketches.append([sketch(trace) for trace in pair])
            pages.append([[trace.code_pages] for trace in pair])
            on_case()
        arrays = (
            np.array(a, np.uint64)[np.argsort(order)].swapaxes(0, 1) for a in (sketches, pages)
        )
        return Recording(next(arrays), next(arrays), list(dict.fromkeys(findings)))

    with tempfile.TemporaryDirectory(prefix="otro-audit-") as folder, ThreadPoolExecutor(1) as pool:
        tracer = Tracer(Path(folder))
        other = pool.submit(of, "unprotected", control)
        return of("otro", ours), other.result()


def _judge(case: Case, pair: list[Trace], twin: Trace | None) -> Iterator[str]:
    if BRANCH in (found := differences(pair)):
        raise shows_nothing("two traces of one prompt run different instructions")
    how = (
        "With overlap" if case.chunk else "With an escape" if case.prompt.takes_escape else "Whole"
    )
    if not len(pair[0].slots):
        raise shows_nothing("the tracer saw no ORAM slot being read")
    # Addresses that look random may still hold the text, as table[random + byte] does.
    if found:
        yield f"{how}, two traces of one prompt show {_list(found)}"
    elif twin and (found := differences([twin, pair[0]])):
        yield f"{how}, prompts with the same public values differ in {_list(found)}"


def _list(places: list[str]) -> str:
    names = list(dict.fromkeys(places))
    return ", ".join(names[:_NAMED]) + (" and more" if len(names) > _NAMED else "")


def shows_nothing(cause: str) -> UnavailableError:
    remedy = "Report this, with the versions of Python and valgrind."
    return UnavailableError(f"{cause}, so the audit shows nothing", remedy)
