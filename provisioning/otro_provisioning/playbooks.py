"""Runs Ansible. Each host reads its own JSON file and may write one, so no value is templated."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otro_base import files
from otro_base.errors import ToolError, UsageError

FOLDER = Path(__file__).with_name("ansible")

_MAX_INVENTORY_BYTES = 1 << 20
_INSTALL = "Run `make setup`, or `pip install '.[deploy]'` in the checkout."
_FAILURES = ("runner_on_failed", "runner_on_unreachable")
_SETTINGS = {
    "ANSIBLE_NOCOLOR": "1",
    "ANSIBLE_NOCOWS": "1",
    "PYTHONWARNINGS": "ignore",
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


def list_causes(failures: Mapping[str, str]) -> str:
    return "\n".join(f"  {name}: {cause}" for name, cause in failures.items())


def require_no_failures(failures: Mapping[str, str]) -> None:
    if failures:
        remedy = f"{list_causes(failures)}\nCorrect that, and run the command again."
        raise ToolError(f"{', '.join(failures)} failed", remedy)


def list_inventory(path: Path) -> Any:
    files.read_text(path, _MAX_INVENTORY_BYTES)
    result = subprocess.run(
        [_program("ansible-inventory"), "--inventory", path.absolute(), "--list"],
        env=_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    # Ansible only warns of a setting that is indented wrongly, and leaves it out.
    if result.returncode or "Skipping" in result.stderr:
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
        arguments = ["--inventory", str(inventory.absolute()), *options, f"{FOLDER / playbook}.yml"]
        events, complaint = _run(exchange, ["--limit", ",".join(inputs), *arguments])
        answers = {path.stem: path.read_text() for path in exchange.glob("*.out")}
    changes, failures = [], dict[str, str]()
    for kind, data in events:
        if kind == "runner_on_ok" and data["res"].get("changed"):
            changes.append((data["host"], data["task"]))
        elif kind in _FAILURES and not data.get("ignore_errors"):
            failures.setdefault(data["host"], f"{data['task']}: {_cause(data['res'])}")
    if complaint and not failures:
        failures = dict.fromkeys(inputs, complaint)
    return Outcome(answers, list(dict.fromkeys(changes)), failures)


def _run(exchange: Path, arguments: Sequence[str]) -> tuple[list[tuple[str, Any]], str | None]:
    """The kind and the data of each event and, if Ansible failed, what it said."""
    program = _program("ansible-playbook")
    try:
        from ansible_runner.interface import init_runner  # type: ignore[import-untyped]
    except ModuleNotFoundError:
        raise UsageError("ansible-runner is not installed", _INSTALL) from None
    events: list[dict[str, Any]] = []
    runner = init_runner(
        private_data_dir=str(exchange),
        suppress_env_files=True,
        project_dir=str(Path.cwd()),
        binary=str(program),
        cmdline=shlex.join(arguments),
        extravars={"otro_exchange": str(exchange)},
        envvars=_environment(),
        event_handler=events.append,
        quiet=True,
        # Or else it takes over Ctrl-C for good.
        cancel_callback=lambda: False,
    )
    # The runner would stop SSH from checking hosts' keys, and hide its questions in a terminal of
    # its own.
    if "ANSIBLE_HOST_KEY_CHECKING" not in os.environ:
        del runner.config.env["ANSIBLE_HOST_KEY_CHECKING"]
    runner.runner_mode, runner.config.subprocess_timeout = "subprocess", None
    runner.config.input_fd = subprocess.DEVNULL
    _, status = runner.run()
    said = "\n".join(event.get("stdout", "") for event in events).strip()[-2000:]
    complaint = (said or f"Ansible exited with {status}") if status else None
    return [(event["event"], event.get("event_data")) for event in events], complaint


def _cause(result: Mapping[str, Any]) -> str:
    item = next((item for item in result.get("results", ()) if item.get("failed")), result)
    return str(item.get("stderr") or item.get("msg") or item).strip()[-2000:]


def _program(name: str) -> Path:
    if not (path := Path(sys.executable).with_name(name)).exists():
        raise UsageError("Ansible is not installed", _INSTALL)
    return path


def _environment() -> dict[str, str]:
    return _DEFAULTS | os.environ | _SETTINGS
