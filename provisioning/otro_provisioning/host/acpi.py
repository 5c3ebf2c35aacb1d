"""Reads the ACPI files that QEMU gave a running guest's firmware.

The guest has no shell, so they come from QEMU's fw_cfg device, through its I/O ports in the
monitor. QEMU's docs/specs/fw_cfg.rst has the protocol.
"""

import re
import shlex
import struct

from otro_base.errors import ToolError
from otro_provisioning.host.machines import Machines

_FILES = (b"etc/table-loader", b"etc/acpi/rsdp", b"etc/acpi/tables")
_SELECTOR, _DATA, _DIRECTORY = 0x510, 0x511, 0x19
_ENTRY = struct.Struct(">IH2x56s")
# Of commands in one argument to virsh, which Linux limits to 128 KiB.
_BATCH = 512
_REMEDY = "Check that the guest is still running, and try again."


def read_acpi(machines: Machines, name: str) -> tuple[bytes, bytes, bytes]:
    monitor = f"qemu-monitor-command {shlex.quote(f'otro-{name}')} --hmp"

    def read(key: int, size: int) -> bytes:
        machines.virsh(f"{monitor} 'o /h {_SELECTOR:#x} {key:#x}'")
        data = b""
        # Most of a file is padding. The caller compares the result with what was measured.
        while len(data) < size and not data.endswith(bytes(_BATCH)):
            count = min(_BATCH, size - len(data))
            output = machines.virsh(";".join([f"{monitor} 'i /b {_DATA:#x}'"] * count))
            if len(found := re.findall(r"= 0x([0-9a-f]{2})\b", output)) != count:
                raise ToolError(f"QEMU's monitor answered {output[:100]!r}", _REMEDY)
            data += bytes.fromhex("".join(found))
        return data.ljust(size, b"\0")

    entries = read(_DIRECTORY, 4 + _ENTRY.size * int.from_bytes(read(_DIRECTORY, 4)))[4:]
    directory = {path.rstrip(b"\0"): (key, size) for size, key, path in _ENTRY.iter_unpack(entries)}
    if not directory.keys() >= set(_FILES):
        raise ToolError("QEMU offers this guest no ACPI tables", _REMEDY)
    loader, rsdp, tables = (read(*directory[path]) for path in _FILES)
    return loader, rsdp, tables
