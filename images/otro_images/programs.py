"""Runs the outside programs that a build needs."""

import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from otro_base.errors import ToolError

_INSTALL = {
    "docker": "Install Docker. On Debian or Ubuntu: sudo apt-get install docker.io",
    "apt-get": "Lock on Debian or Ubuntu, after: sudo apt-get install debian-archive-keyring",
}


def run(*command: str | Path, remedy: str, environment: Mapping[str, str] | None = None) -> str:
    """Returns what the program printed. If it fails, the error has its last words."""
    program = str(command[0])
    if not shutil.which(program):
        raise ToolError(f"{program} is not installed", _INSTALL.get(program, remedy))
    result = subprocess.run(
        command, capture_output=True, stdin=subprocess.DEVNULL, errors="replace", env=environment
    )
    if result.returncode:
        raise ToolError(f"{Path(program).name}: {result.stderr.strip()[-500:]}", remedy)
    return result.stdout
