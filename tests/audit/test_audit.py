"""`otro audit` on real traces, and its estimator and model on cases that can be worked by hand."""

import json
import random
import subprocess
import sys
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from typer.testing import CliRunner

from otro_audit import estimate, prompts, recording, study
from otro_audit.cli import app
from otro_audit.paper import PublishedScheme
from otro_audit.public import Reference
from otro_audit.slots import REPEAT
from otro_audit.tracer import SLOT, Trace
from otro_base.errors import UnavailableError
from tests.audit import planted
from tests.data import REPOSITORY, data_path

OTRO = Path(sys.executable).with_name("otro")

# For SmolLM2 every digit is a token, and each of these words with its space.
WORDS = [" information", " development", " government", " understand", " experience", " the", " a"]
PINS = ["PIN 1234", "PIN 9071", "PIN 0000", "PIN 5555"]
PAIRS = ["Hello, world", "Thanks! Yes"]
ESCAPING = ["x" * 300 + " 1", "x" * 300 + " 2"]


def write(folder, texts):
    (path := folder / "prompts.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in texts)
    )
    return path


def long_text(*parts):
    """Has the same length and tokens for any order of the parts, but not in each 4 KiB."""
    return "".join(word * count for word, count in parts)


def test_the_command(tmp_path):
    early = long_text((" a", 1100), (" information", 400))
    late = long_text((" information", 400), (" a", 1100))
    path = write(tmp_path, [*PINS, *PAIRS, *ESCAPING, early, late, "y" * 70_000, PINS[0]])
    command = [OTRO, "audit", "--prompts", path, "--json", "--plot", tmp_path / "plot.svg"]
    report = json.loads(subprocess.check_output(command))

    def figures(name):
        return report[name]["recovered"], report[name]["bits"]

    assert figures("unprotected") == (1, 0)
    assert figures("otro") == figures("lengths_only") == (3 / 8, (4 * 2 + 2 + 2) / 8)
    assert figures("otro_with_overlap") == (4 / 8, (4 * 2 + 2) / 8)
    assert figures("otro_with_escapes") == pytest.approx((4 / 10, (4 * 2 + 2 + 2 + 2) / 10))
    assert report["otro_with_escapes"]["escape_share"] == 3 / 11
    assert report["paper_unpadded"]["bits"] < report["paper_padded"]["bits"]
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.full
def test_a_planted_leak_fails_the_audit(tmp_path, monkeypatch):
    (program := tmp_path / "revealing.py").write_text(
        "import runpy, otro\n"
        "encode = otro.Tokenizer.encode_secret\n"
        "otro.Tokenizer.encode_secret = lambda *call: encode(*call).reveal()\n"
        "runpy.run_module('otro_audit.subjects', run_name='__main__')\n"
    )
    monkeypatch.setattr(recording, "SUBJECTS", [program])
    result = CliRunner().invoke(app, ["--prompts", write(tmp_path, PINS)])
    assert (result.exit_code, "LEAK" in result.output) == (1, True), result.output


@pytest.mark.full
def test_leaks_count_behind_a_random_offset_in_an_escape_and_in_overlap(tmp_path, monkeypatch):
    monkeypatch.setenv(planted.LIBRARY_VARIABLE, planted.build(tmp_path))
    monkeypatch.setattr(recording, "SUBJECTS", [planted.__file__])
    result = CliRunner().invoke(app, ["--prompts", write(tmp_path, PINS[:2]), "--json"])
    assert result.exit_code == 1, result.output
    ours = json.loads(result.stdout)["otro"]
    assert ours["leaks"]
    escape, overlap, whole = sorted(ours["findings"], key=lambda f: (f.startswith("Whole"), f))
    assert whole == "Whole, two traces of one prompt show plant"
    assert escape == "With an escape, prompts with the same public values differ in plant"
    assert overlap.startswith("With overlap, two traces of one prompt show")
    assert REPEAT in overlap


@pytest.mark.full
@pytest.mark.parametrize("family", ["smollm2", "qwen3", "phi3"])
def test_on_the_public_prompts(tokenizer_folder, family):
    options = ["--tokenizer", tokenizer_folder(family), "--sample", "100", "--json"]
    command = [OTRO, "audit", "--prompts", data_path("text/prompts.jsonl"), *options]
    report = json.loads(subprocess.check_output(command, cwd=REPOSITORY))
    assert report["unprotected"]["recovered"] > 0.95
    assert report["otro"]["bits"] == report["lengths_only"]["bits"] > 0.3


@pytest.mark.parametrize(("orders", "complaint"), [((1, 2), "instructions"), ((1, 1), "no ORAM")])
def test_noise_or_a_missing_oram_does_not_pass_for_protection(orders, complaint):
    nothing = np.zeros(0, SLOT)
    case = recording.Case(prompts.Prompt("", None, prompts.Escapes()))
    with pytest.raises(UnavailableError, match=complaint):
        list(recording._judge(case, [Trace(1, o, 1, nothing, nothing) for o in orders], None))


def test_a_blind_tracer_does_not_pass_for_protection(tmp_path, monkeypatch):
    def record(ours, control, *_):
        blanks = (np.ones((2, len(cases), 3), np.uint64) for cases in (ours, control))
        return [recording.Recording(blank, blank, []) for blank in blanks]

    monkeypatch.setattr(study, "record", record)
    result = CliRunner().invoke(app, ["--prompts", write(tmp_path, PINS[:2])])
    assert (result.exit_code, "unprotected tokenizer too" in result.output) == (3, True)


def test_a_set_that_can_show_nothing_is_an_error(tmp_path):
    result = CliRunner().invoke(app, ["--prompts", write(tmp_path, [PINS[0], PAIRS[0], *ESCAPING])])
    assert (result.exit_code, "could show no leak" in result.output) == (2, True), result.output


def test_the_observer_sees_past_a_random_cell():
    profiles = np.array([[1, 5, 10], [1, 5, 11], [1, 6, 12], [2, 5, 13]], np.uint64)
    victims = profiles + np.array([0, 0, 10], np.uint64)
    assert estimate.suspects_by_trace(profiles, victims).tolist() == [2, 2, 1, 1]


def test_bits_in_a_subset_are_the_mean_over_all_subsets():
    values = "aaaabbcd"
    exact = np.mean([estimate.bits(estimate.suspects_by_value(s)) for s in combinations(values, 4)])
    suspects = estimate.suspects_by_value(values)
    assert estimate.bits_in_subset(suspects, 4) == pytest.approx(exact, abs=0.02)
    assert estimate.bits_in_subset(suspects, 8) == pytest.approx(estimate.bits(suspects))


def test_the_papers_accesses_are_the_lookups_of_a_plain_bpe(tokenizer_folder):
    reference = tokenizers.Tokenizer.from_file(str(tokenizer_folder("gpt2") / "tokenizer.json"))
    merges = json.loads(reference.to_str())["model"]["merges"]
    ranks = {tuple(pair): rank for rank, pair in enumerate(merges)}

    def lookups(parts):
        count = len(parts) - 1
        while found := [(ranks[p], at) for at, p in enumerate(pairwise(parts)) if p in ranks]:
            at = min(found)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
            count += (at > 0) + (at < len(parts) - 1)
        return count

    scheme, rng = PublishedScheme(reference), random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices([*WORDS, *"aeinst ,1é患\n"], k=20))
        words = reference.pre_tokenizer.pre_tokenize_str(text)
        assert scheme.accesses(text) == sum(lookups(list(word)) for word, _ in words)


def test_the_sample_is_seeded_and_bounded(tokenizer_folder):
    reference = Reference(tokenizer_folder("smollm2") / "tokenizer.json")
    short = prompts.assess([f"Number {n}" for n in range(50)], reference)
    long = prompts.assess([f"{n} " * 2000 for n in range(10)], reference)
    assert len(prompts.draw(short, 20)) == 20
    assert prompts.draw(short, 20) == prompts.draw(short, 20) != short[:20]
    assert len(prompts.draw(long, 20)) == 5


def test_prompts_as_people_save_them(tmp_path):
    lines = ['{"id": 1, "text": "a\u2028b"}', "", ' {"prompt": "c"} ', '"d"', '"c"']
    (path := tmp_path / "p.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert prompts.read_texts(path) == ["a\u2028b", "c", "d"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b'"a"\nHello\n', "line 2 is not JSON"),
        (b'"a"\n' + b"[" * 100_000, "line 2 is not JSON"),
        (b'{"question": "a"}', "line 1 holds no prompt"),
        (b'{"text": "a", "prompt": "b"}', "has both"),
        (b'"\\ud800"', "surrogate"),
        (b'"a"\n"a"', "needs 2 to"),
        ('"a"\n"b"'.encode("utf-16"), "not UTF-8"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_named(tmp_path, content, complaint):
    (path := tmp_path / "p.jsonl").write_bytes(content)
    result = CliRunner().invoke(app, ["--prompts", path])
    assert (result.exit_code, complaint in result.output) == (2, True), result.output


def test_a_missing_program_is_named(tmp_path, monkeypatch):
    for program in "gcc", "pkg-config":
        (tmp_path / program).symlink_to(sys.executable)
    monkeypatch.setenv("PATH", str(tmp_path))
    result = CliRunner().invoke(app, ["--prompts", write(tmp_path, PINS)])
    assert result.exit_code == 3
    assert "sudo apt-get install valgrind\n" in result.output
