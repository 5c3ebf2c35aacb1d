"""Builds the valgrind tool in tracer.c, and records a Python program of ours with it."""

import os
import shutil
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from otro_audit.stretches import LENGTH_BYTES, LIBRARY_VARIABLE
from otro_base.errors import UnavailableError

CACHE_LINE_BITS = 6

_PROGRAMS = ("gcc", "pkg-config", "valgrind")  # Debian's packages have the same names.
_HEAD = struct.Struct("<5Q")
_INSTRUCTION = np.dtype([("address", "<u8"), ("touched", "<u8"), ("function", "S48")])
SLOT = np.dtype([("table", "<u8"), ("keys_drawn", "<u8"), ("offset", "<i8")])
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "0"}


@dataclass(frozen=True)
class Trace:
    executed: int
    """How many instructions ran."""
    order: int
    """A digest of their addresses, in order."""
    code_pages: int
    """A digest of the moves from one page of code to another."""
    accesses: NDArray[np.void]
    """For each instruction that touched memory, a digest of the addresses that it `touched`."""
    slots: NDArray[np.void]
    """What the ORAM's slot load read, which `accesses` leaves out: the `offset` into a `table`.
    `keys_drawn` counts the times that the program had asked the kernel for random bytes."""


class Tracer:
    def __init__(self, folder: Path) -> None:
        """Compiles the tool into `folder`."""
        if missing := [program for program in _PROGRAMS if not shutil.which(program)]:
            raise UnavailableError(
                f"the audit needs {' and '.join(missing)}",
                f"On Debian or Ubuntu: sudo apt-get install {' '.join(missing)}",
            )
        self._folder, self._tool = folder, folder / "tracer-amd64-linux"
        self._library, sources = folder / "fork_each.so", Path(__file__).parent
        _build_step("gcc", "-shared", "-fPIC", sources / "fork_each.c", "-o", self._library)
        (address,) = _ask_pkg_config("--variable=valt_load_address")
        _build_step(
            *("gcc", "-O2", sources / "tracer.c", "-o", self._tool),
            *("-DVGA_amd64", "-DVGO_linux", "-DVGP_amd64_linux", "-DVGPV_amd64_linux_vanilla"),
            *("-static", "-no-pie", "-nodefaultlibs", "-nostartfiles", "-fno-stack-protector"),
            *("-u", "_start", f"-Wl,-Ttext-segment={address}"),
            *_ask_pkg_config("--cflags", "--libs"),
            "-lgcc-sup-amd64-linux",
        )

    def run(
        self,
        arguments: Sequence[str | Path],
        requests: Sequence[bytes],
        ignored_bits: int = 0,
        environment: Mapping[str, str] = os.environ,
    ) -> Iterator[Trace]:
        """One trace for each request. `arguments` are Python's, and lead to `trace_requests`.

        Data addresses lose their lowest `ignored_bits`.
        """
        environment = {**environment, **_ONE_THREAD, LIBRARY_VARIABLE: str(self._library)}
        environment["VALGRIND_LAUNCHER"] = shutil.which("valgrind") or ""
        with (
            tempfile.TemporaryFile(dir=self._folder) as standard_input,
            tempfile.TemporaryFile("w+", errors="replace", dir=self._folder) as log,
        ):
            standard_input.write(len(requests).to_bytes(LENGTH_BYTES))
            standard_input.writelines(len(r).to_bytes(LENGTH_BYTES) + r for r in requests)
            standard_input.seek(0)
            ours, theirs = os.pipe()
            options = ["--tool=tracer", "--quiet", "--vgdb=no", "--command-line-only=yes"]
            options += [f"--output-fd={theirs}", f"--ignored-bits={ignored_bits}"]
            process = subprocess.Popen(
                [self._tool, *options, sys.executable, "-P", *arguments],
                stdin=standard_input,
                stdout=log,
                stderr=log,
                pass_fds=[theirs],
                env=environment,
            )
            os.close(theirs)
            try:
                with os.fdopen(ours, "rb") as output:
                    for _ in requests:
                        if not (trace := _read_trace(output)):
                            process.wait()
                            log.seek(0)
                            raise UnavailableError(
                                f"the traced program failed: {log.read().strip()[-550:]}",
                                "Check that valgrind works here: valgrind --tool=none true",
                            )
                        yield trace
            finally:
                process.kill()
                process.wait()


def _read_trace(output: BinaryIO) -> Trace | None:
    if len(head := output.read(_HEAD.size)) < _HEAD.size:
        return None
    executed, order, code_pages, instructions, slots = _HEAD.unpack(head)
    arrays = []
    for count, kind in (instructions, _INSTRUCTION), (slots, SLOT):
        if len(data := output.read(count * kind.itemsize)) < count * kind.itemsize:
            return None
        arrays.append(np.frombuffer(data, kind))
    return Trace(executed, order, code_pages, *arrays)


def _ask_pkg_config(*question: str) -> list[str]:
    return _build_step("pkg-config", *question, "valgrind").split()


def _build_step(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, errors="replace")
    if result.returncode:
        raise UnavailableError(
            f"can't build the tracer: {result.stderr.strip()[-500:]}",
            "It needs valgrind's headers and libraries. On Debian or Ubuntu: "
            "sudo apt-get install valgrind libc6-dev. On Fedora they are in valgrind-tools-devel.",
        )
    return result.stdout
