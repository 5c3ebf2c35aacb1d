"""`otro tokenize`, and CPUs that can't run it."""

import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from otro.cli import app

MAIN = "from otro.cli import main; main()"


def tokenize(*arguments, **options):
    command = [sys.executable, "-c", MAIN, "tokenize", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, **options)


def test_it_shows_ids_and_tokens(folder):
    result = tokenize("--tokenizer", folder("gpt2"), "Hello \U0001f9a6\n", text=True)
    assert result.stdout.splitlines() == [
        "  15496  'Hello'",
        r"  12520  b' \xf0\x9f'",
        r"     99  b'\xa6'",
        r"     99  b'\xa6'",
        r"    198  '\n'",
    ]


def test_standard_input_is_taken_byte_for_byte(folder, pair):
    result = tokenize("--tokenizer", folder("like-gpt2"), "--json", input=b"a\r\n\xc3\xa9")
    assert json.loads(result.stdout) == pair("like-gpt2")[1].encode("a\r\n\u00e9").ids


def test_errors_are_one_line(folder, tmp_path):
    result = CliRunner().invoke(app, ["tokenize", "--tokenizer", str(tmp_path), "a"])
    assert result.exit_code == 1
    assert result.stderr == f"error: there is no tokenizer.json in {tmp_path}\n"
    result = CliRunner().invoke(
        app, ["tokenize", "--tokenizer", str(folder("like-gpt2"))], input=b"a\xff"
    )
    assert result.stderr == "error: standard input is not UTF-8 at byte 1\n"


@pytest.mark.parametrize(
    ("cpu", "missing"), [("Nehalem", "AVX2 and AES-NI"), ("max,-aes", "AES-NI")]
)
def test_an_emulated_cpu_without_the_instructions_gets_a_clear_error(folder, cpu, missing):
    qemu = shutil.which("qemu-x86_64")
    assert qemu, "this test needs qemu-x86_64 (Debian: apt-get install qemu-user)"
    script = f"import otro; otro.Tokenizer.from_pretrained({str(folder('like-gpt2'))!r})"
    command = [qemu, "-cpu", cpu, sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"UnsupportedCpuError: this CPU lacks {missing}, which" in result.stderr
