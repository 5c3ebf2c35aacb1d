"""A pytest plugin that ends a run by saying what was skipped, why, and how to run it."""

import re
from collections import Counter

import pytest

from tests.data import NO_DATA

NO_PROGRAM = re.compile("apt-get install|is not installed")
KINDS_OF_DATA = {
    "tokenizers": "the real tokenizers of Llama-3.1, Qwen3, Gemma-3 and Phi-3",
    "evidence": "real TDX quotes, boot logs and NVIDIA reports",
    "text": "public prompts, and texts in many scripts",
    "vectors": "vectors of texts and their ids",
}


def pytest_addoption(parser):
    parser.addoption(
        "--require-programs",
        action="store_true",
        help="fail the tests that would skip because a program is not installed",
    )


def reason_of(report):
    return report.longrepr[2].removeprefix("Skipped: ")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and item.config.option.require_programs and NO_PROGRAM.search(reason_of(report)):
        report.outcome, report.longrepr = "failed", f"--require-programs: {reason_of(report)}"
    return report


def pytest_terminal_summary(terminalreporter):
    reasons = [reason_of(report) for report in terminalreporter.stats.get("skipped", [])]
    if not reasons:
        return
    write = terminalreporter.write_line
    terminalreporter.section("what was skipped", yellow=True)
    missing = [reason.removeprefix(NO_DATA) for reason in reasons if reason.startswith(NO_DATA)]
    if missing:
        write("Third parties' test data is not in the repository, so these tests did not run:")
        for kind, count in Counter(name.split("/")[0] for name in missing).most_common():
            write(f"{count:5} on {KINDS_OF_DATA.get(kind, kind)}")
        write("To run them, fetch it with `make test-data`, or name its folder in OTRO_TEST_DATA.")
    for reason, count in Counter(r for r in reasons if not r.startswith(NO_DATA)).most_common():
        write(f"{count:5} skipped: {reason}")
