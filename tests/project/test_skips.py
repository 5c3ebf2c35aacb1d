"""What a run says of the tests that it skips, and when it refuses to skip."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.data import REPOSITORY

TESTS = """
import pytest
from tests.data import data_path

@pytest.mark.parametrize("name", ["evidence/a", "evidence/b", "tokenizers/c"])
def test_data(name):
    data_path(name)

@pytest.mark.skipif(True, reason="frob is missing: apt-get install frob")
def test_program():
    pass
"""


@pytest.fixture
def run(tmp_path):
    """Runs those tests in tmp_path/clone."""
    clone = tmp_path / "clone"
    for name in ("tests/data.py", "tests/skips.py", "tools/testdata/__init__.py"):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, clone / name)
    for package in ("tests", "tools"):
        (clone / package / "__init__.py").touch()
    (clone / "test_some.py").write_text(TESTS)

    def run(*options, **variables):
        command = [sys.executable, "-m", "pytest", "-p", "tests.skips", "test_some.py", *options]
        variables |= {"PATH": os.environ["PATH"], "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(command, cwd=clone, env=variables, capture_output=True, text=True)

    return run


def test_without_data_a_run_passes_and_says_what_it_left_out(run):
    result = run()
    assert result.returncode == 0
    assert "2 on real TDX quotes" in result.stdout
    assert "1 on the real tokenizers" in result.stdout
    assert "`make test-data`" in result.stdout
    assert "1 skipped: frob is missing" in result.stdout


@pytest.mark.parametrize("place", ["shared/data", "clone/.test-data", "elsewhere"])
def test_with_data_a_missing_file_fails(run, tmp_path, place):
    (tmp_path / place / "evidence" / "a").mkdir(parents=True)
    result = run(**({"OTRO_TEST_DATA": str(tmp_path / place)} if place == "elsewhere" else {}))
    assert "2 failed, 1 passed, 1 skipped" in result.stdout
    assert "lacks evidence/b" in result.stdout


def test_a_missing_program_fails_where_all_should_be_installed(run):
    result = run("--require-programs")
    assert result.returncode == 1
    assert "3 skipped, 1 error" in result.stdout
    assert "--require-programs: frob is missing" in result.stdout
