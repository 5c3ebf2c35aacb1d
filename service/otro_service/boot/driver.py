"""Brings up NVIDIA's driver. CUDA can't use the GPU until it has been verified and set ready."""

import os
import re
import stat
from contextlib import suppress

from otro_base.errors import UnavailableError
from otro_service.boot.system import GuestSystem, run

# For the driver's encrypted session with the GPU. otro_p384 loads only if it knows its answer.
CIPHERS = ("aesni_intel", "ecdsa_generic", "otro_p384")
_NVIDIA_MAJOR = 195
_REMEDY = "Pass one H100 in CC mode to the guest."
_CIPHER_REMEDY = "Give the guest the host's own CPU, with AES-NI and PCLMULQDQ."
# Linux's drivers of AES-GCM that use the CPU's instructions for both AES and GHASH.
_WITHOUT_TABLES = ("generic-gcm-aesni", "generic-gcm-vaes")
_MAX_LOG_RECORD = 8192
_LOG_LINES_SHOWN = 4


def start_driver(system: GuestSystem) -> None:
    load_ciphers(system)
    try:
        run("modprobe", "--all", "nvidia", "nvidia_uvm", remedy=_REMEDY)
        _make_devices(system)
        # The session can't be opened a second time without a reset of the GPU.
        run("nvidia-persistenced", "--uvm-persistence-mode", remedy=_REMEDY)
        _require_gpu_held(system)
    except UnavailableError as error:
        raise UnavailableError("; ".join([error.detail, *_logged(system)]), error.remedy) from error


def load_ciphers(system: GuestSystem) -> None:
    """Refuses unless every AES-GCM that the driver could be given is free of tables."""
    run("modprobe", "--all", *CIPHERS, remedy=_CIPHER_REMEDY)
    listing = (system.root / "proc/crypto").read_text()
    drivers = re.findall(r"^name +: gcm\(aes\)\ndriver +: (.*)$", listing, re.MULTILINE)
    if not drivers or not all(driver.startswith(_WITHOUT_TABLES) for driver in drivers):
        offered = ", ".join(drivers) or "none"
        detail = f"the GPU's keys need an AES-GCM without tables, and Linux offers {offered}"
        raise UnavailableError(detail, _CIPHER_REMEDY)


def _make_devices(system: GuestSystem) -> None:
    devices = (system.root / "proc/devices").read_text()
    (uvm_major,) = re.findall(r"^ *(\d+) nvidia-uvm$", devices, re.MULTILINE)
    nodes = {
        "nvidia0": os.makedev(_NVIDIA_MAJOR, 0),
        "nvidiactl": os.makedev(_NVIDIA_MAJOR, 255),
        "nvidia-uvm": os.makedev(int(uvm_major), 0),
        "nvidia-uvm-tools": os.makedev(int(uvm_major), 1),
    }
    for name, number in nodes.items():
        node = system.root / "dev" / name
        os.mknod(node, stat.S_IFCHR, number)
        node.chmod(0o666)


def _require_gpu_held(system: GuestSystem) -> None:
    """nvidia-persistenced reports success even if it could not open the GPU."""
    with suppress(FileNotFoundError):
        daemon = int((system.root / "run/nvidia-persistenced/nvidia-persistenced.pid").read_text())
        descriptors = (system.root / f"proc/{daemon}/fd").iterdir()
        if "/dev/nvidia0" in map(os.readlink, descriptors):
            return
    raise UnavailableError("nvidia-persistenced does not hold the GPU open", _REMEDY)


def _logged(system: GuestSystem) -> list[str]:
    """The driver's last lines in the kernel's log, which is the only place where it says why."""
    records = b""
    log = os.open(system.root / "dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
    with suppress(BlockingIOError, BrokenPipeError):
        while record := os.read(log, _MAX_LOG_RECORD):
            records += record
    os.close(log)
    return re.findall(r";(NVRM: .*)", records.decode(errors="replace"))[-_LOG_LINES_SHOWN:]
