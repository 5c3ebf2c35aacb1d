"""Runs Ansible. Each host reads its own JSON file and may write one, so no value is templated."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otro_base import files
from otro_base.errors import UnavailableError, UsageError

FOLDER = Path(__file__).with_name("ansible")

_MAX_INVENTORY_BYTES = 1 << 20
_SETTINGS = {
    "ANSIBLE_NOCOLOR": "1",
    "ANSIBLE_NOCOWS": "1",
    "PYTHONWARNINGS": "ignore",
    "ANSIBLE_STDOUT_CALLBACK": "default",
    "ANSIBLE_CALLBACK_RESULT_FORMAT": "json",
    "ANSIBLE_INVENTORY_ENABLED": "yaml",
    "ANSIBLE_INVENTORY_UNPARSED_FAILED": "1",
    "ANSIBLE_DUPLICATE_YAML_DICT_KEY": "error",
}
# The operator's own environment overrides these.
_DEFAULTS = {
    "ANSIBLE_PIPELINING": "1",
    "ANSIBLE_FORKS": "32",
    "ANSIBLE_PYTHON_INTERPRETER": "auto_silent",
}


@dataclass(frozen=True)
class Outcome:
    answers: Mapping[str, str]
    # Each host and task that changed something.
    changes: Sequence[tuple[str, str]]
    failures: Mapping[str, str]


def require_no_failures(failures: Mapping[str, str]) -> None:
    if failures:
        causes = "\n".join(f"  {host}: {cause}" for host, cause in failures.items())
        remedy = f"{causes}\nCorrect that, and run the command again."
        raise UnavailableError(f"{', '.join(failures)} failed", remedy)


def list_inventory(path: Path) -> Any:
    files.read_text(path, _MAX_INVENTORY_BYTES)
    result = _run("ansible-inventory", "--inventory", path.absolute(), "--list")
    if result.returncode:
        raise UsageError(f"Ansible can't read {path}", result.stderr.strip()[-2000:])
    return json.loads(result.stdout)


def play(playbook: str, inventory: Path, inputs: Mapping[str, Any], *options: str) -> Outcome:
    """Runs on the hosts that have an input, which the playbook sees as `otro`."""
    if not inputs:
        return Outcome({}, [], {})
    with tempfile.TemporaryDirectory(prefix="otro-") as name:
        exchange = Path(name)
        for host, value in inputs.items():
            (exchange / f"{host}.in").write_text(json.dumps(value, default=str))
        result = _run(
            "ansible-playbook",
            *("--inventory", inventory.absolute(), "--limit", ",".join(inputs)),
            *("--extra-vars", json.dumps({"otro_exchange": name})),
            *options,
            FOLDER / f"{playbook}.yml",
        )
        answers = {path.stem: path.read_text() for path in exchange.glob("*.out")}
    failures: dict[str, str] = {}
    changes, task = [], ""
    for line in result.stdout.splitlines():
        if match := re.match(r"(?:TASK|RUNNING HANDLER) \[(?:\w+ : )?(.*)\]", line):
            task = match[1]
        elif match := re.match(r"changed: \[([^] ]+)", line):
            changes.append((match[1], task))
        elif match := re.match(r"(?:fatal|failed): \[([^] ]+).*? => (\{\".*)", line):
            failures.setdefault(match[1], f"{task}: {_cause(match[2])}")
    if result.returncode and not failures:
        failures = dict.fromkeys(inputs, (result.stderr + result.stdout).strip()[-2000:])
    return Outcome(answers, list(dict.fromkeys(changes)), failures)


def _cause(text: str) -> str:
    try:
        result = json.loads(text)
    except ValueError:
        return text
    return str(result.get("stderr") or result.get("msg") or text).strip()[-2000:]


def _run(program: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    if not (path := Path(sys.executable).with_name(program)).exists():
        remedy = "Run `make setup`, or `pip install '.[deploy]'` in the checkout."
        raise UsageError("Ansible is not installed", remedy)
    return subprocess.run(
        [path, *arguments],
        env=_DEFAULTS | os.environ | _SETTINGS,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
