"""Traces each prompt twice, once for the observer to learn it and once as its victim."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import tokenizers

from otro import Tokenizer
from otro_audit.estimate import (
    Counts,
    Sketches,
    recovered,
    sketch,
    suspects_by_trace,
    suspects_by_value,
)
from otro_audit.paper import PublishedScheme
from otro_audit.prompts import Prompt, assess, draw
from otro_audit.tracer import CACHE_LINE_BITS, Tracer
from otro_base.errors import UnavailableError

STEP_BYTES = 4096  # The tokenizer finishes a shorter text in one step, so it has no early chunks.
SUBJECTS = ("-m", "otro_audit.subjects")

_LEAST_RECOVERED = 0.5  # Of the control.
_NOISY_CELLS = 16  # Two for the load of an ORAM slot, which a compiler may unroll.
_OURS, _LENGTHS = "code, lines, lengths", "bucket, tokens"


@dataclass(frozen=True)
class Observer:
    sees: str
    source: Literal["traced", "modelled", "computed"]
    suspects: Counts


@dataclass(frozen=True)
class Study:
    observers: dict[str, Observer]
    prompts_in_file: int
    escapes_in_file: int

    @property
    def leaks(self) -> bool:
        """Whether the traces of our tokenizer rule out any prompt that the lengths don't."""
        ours, lengths = self.observers["otro"], self.observers["lengths_only"]
        return bool(np.any(ours.suspects < lengths.suspects))

    @property
    def prompts_with_twins(self) -> int:
        """Only a prompt that shares its lengths with another can show a leak."""
        return int(np.count_nonzero(self.observers["lengths_only"].suspects > 1))


class _Recording(NamedTuple):
    """Indexed by the run (learning or victim), and then by the prompt."""

    sketches: Sketches
    code_pages: Sketches


Progress = Callable[[int], None]
Job = tuple[Literal["otro", "unprotected"], int, list[Prompt]]  # The int is a chunk, or 0.


def conduct(
    texts: list[str], path: Path, most: int, chunk: int, on_trace: Progress = lambda _: None
) -> Study:
    """`path` is a tokenizer.json. After each trace, `on_trace` is told how many there will be."""
    with Tokenizer.from_pretrained(path, workers=0) as tokenizer:
        everything = assess(texts, tokenizer)
    sample = sorted(draw(everything, most), key=lambda prompt: prompt.escapes)
    usual = [prompt for prompt in sample if not prompt.escapes]
    long = [at for at, prompt in enumerate(usual) if len(prompt.sealed) >= STEP_BYTES]
    jobs: list[Job] = [("otro", 0, sample), ("unprotected", 0, usual)]
    jobs += [("otro", chunk, [usual[at] for at in long])] if long else []
    ours, control, *chunked = _record(jobs, path, on_trace)

    reference = tokenizers.Tokenizer.from_file(str(path))
    reference.no_truncation()
    reference.no_padding()
    lengths = np.array([(len(p.sealed), len(reference.encode(p.text))) for p in sample], np.uint64)
    count, paper = len(usual), PublishedScheme(reference)
    whole = _with_lengths(ours.sketches[:, :count], lengths[:count])
    overlapped = whole.copy()
    if chunked:
        overlapped[long] = _with_lengths(chunked[0].sketches, lengths[long])

    def with_tokens(value: Callable[[str], int]) -> Counts:
        return suspects_by_value([(value(p.text), lengths[at, 1]) for at, p in enumerate(usual)])

    pairs = list(map(tuple, lengths))
    observers = {
        "unprotected": Observer("code, cache lines", "traced", _best_effort(control.sketches)),
        "unprotected_code_pages": Observer(
            "code pages", "traced", _best_effort(control.code_pages)
        ),
        "paper_unpadded": Observer("accesses, tokens", "modelled", with_tokens(paper.accesses)),
        "paper_padded": Observer("epochs, tokens", "modelled", with_tokens(paper.epochs)),
        "otro": Observer(_OURS, "traced", whole),
        "lengths_only": Observer(_LENGTHS, "computed", suspects_by_value(pairs[:count])),
        "otro_with_overlap": Observer(_OURS, "traced", overlapped),
        "otro_with_escapes": Observer(_OURS, "traced", _with_lengths(ours.sketches, lengths)),
        "lengths_only_with_escapes": Observer(_LENGTHS, "computed", suspects_by_value(pairs)),
    }
    if recovered(observers["unprotected"].suspects) < _LEAST_RECOVERED:
        raise _shows_nothing("the observer failed on the unprotected tokenizer too")
    return Study(observers, len(everything), sum(prompt.escapes for prompt in everything))


def _record(jobs: list[Job], path: Path, on_trace: Progress) -> list[_Recording]:
    total = sum(2 * len(prompts) for *_, prompts in jobs)

    def record(job: Job) -> _Recording:
        subject, chunk, prompts = job
        requests = [prompt.sealed.padded for prompt in prompts] * 2
        sketches, pages = [], []
        for trace in tracer.run([*SUBJECTS, subject, path, str(chunk)], requests, CACHE_LINE_BITS):
            sketches.append(sketch(trace))
            pages.append(trace.code_pages)
            on_trace(total)
        shape = 2, len(prompts), -1
        return _Recording(np.reshape(sketches, shape), np.array(pages, np.uint64).reshape(shape))

    with tempfile.TemporaryDirectory(prefix="otro-audit-") as folder, ThreadPoolExecutor(2) as pool:
        tracer = Tracer(Path(folder))
        return list(pool.map(record, jobs))


def _with_lengths(runs: Sketches, lengths: Sketches) -> Counts:
    """The network and the engine show the lengths anyway, so the observer is given them."""
    known, victims = (np.hstack([run, lengths]) for run in runs)
    suspects = suspects_by_trace(known, victims)
    # Noise must not pass for protection.
    noise = known != victims
    if noise[:, 0].any() or noise.sum(axis=1).max() > _NOISY_CELLS or not suspects.all():
        raise _shows_nothing("two traces of one prompt differ in more than ORAM slots")
    return suspects


def _best_effort(runs: Sketches) -> Counts:
    """An observer who is misled has learned nothing."""
    suspects = suspects_by_trace(*runs)
    return np.where(suspects, suspects, len(suspects))


def _shows_nothing(cause: str) -> UnavailableError:
    remedy = "Report this, with the versions of Python and valgrind."
    return UnavailableError(f"{cause}, so the audit shows nothing", remedy)
