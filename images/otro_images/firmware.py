"""Looks into the built firmware for the parts that would let a host boot unmeasured code.

It reads the finished file and not the recipe, so that it also sees what a new edk2 pulls in by
itself. The layout is that of the UEFI Platform Initialization specification, volume 3.
"""

import lzma
import re
import struct
from collections.abc import Iterator
from uuid import UUID

from otro_base.errors import UsageError

_LZMA = UUID("ee4e5898-3914-4259-9d6e-dc7bd79403cf").bytes_le
_GUID_DEFINED, _NAME, _VOLUME = 0x02, 0x15, 0x17
_RAW_FILE, _PAD_FILE = 0x01, 0xF0
_FILE_HEADER = 24

_NEEDED = {"SecMain", "DxeCore", "BdsDxe", "TdTcg2Dxe", "SecurityStubDxe"}
_MODULES = {
    "a TPM driver, into which Linux would measure instead of RTMR2": r"Tcg(2?)(Config)?(Pei|Dxe).*",
    "a shell": r"Shell",
    "a driver for disks": r"Fat|DiskIoDxe|PartitionDxe|VirtioFsDxe",
    "edk2's reader of kernels": r"QemuKernelLoaderFsDxe",
    "variables in the host's flash": r"FvbServicesRuntimeDxe",
}
# These are libraries, which have no names. One checks a bzImage's magic, and one opens this file.
_CODE = {"the legacy kernel loader": b"HdrS", "variables from a disk": "NvVars".encode("utf-16-le")}


def check_firmware(image: bytes) -> None:
    remedy = "Correct images/recipe/firmware/. docs/firmware.md says why it must not."
    modules = dict(modules_of(image))
    if missing := _NEEDED - modules.keys():
        raise UsageError(f"the firmware lacks {', '.join(sorted(missing))}", remedy)
    found = [
        what
        for what, pattern in _MODULES.items()
        if any(re.fullmatch(pattern, name) for name in modules)
    ]
    found += [what for what, mark in _CODE.items() if any(mark in m for m in modules.values())]
    if found:
        raise UsageError(f"the firmware holds {'; '.join(found)}", remedy)


def modules_of(volumes: bytes) -> Iterator[tuple[str, bytes]]:
    """The name and the bytes of each module, in volumes that lie one after another."""
    while volumes[40:44] == b"_FVH":
        length, at = struct.unpack_from("<Q8xH", volumes, 32)
        while at + _FILE_HEADER <= length:
            kind, size = volumes[at + 18], int.from_bytes(volumes[at + 20 : at + 23], "little")
            if not _FILE_HEADER <= size <= length - at:
                break  # Free space, or the variable store.
            if kind not in (_RAW_FILE, _PAD_FILE):
                yield from _in_sections(volumes[at + _FILE_HEADER : at + size])
            at += size + -size % 8
        volumes = volumes[length:]


def _in_sections(data: bytes) -> Iterator[tuple[str, bytes]]:
    at = 0
    while at + 4 <= len(data):
        size, kind, header = int.from_bytes(data[at : at + 3], "little"), data[at + 3], 4
        if size == 0xFFFFFF:
            size, header = int.from_bytes(data[at + 4 : at + 8], "little"), 8
        body = data[at + header : at + size]
        if kind == _NAME:
            yield body.decode("utf-16-le").rstrip("\0"), data
        elif kind == _VOLUME:
            yield from modules_of(body)
        elif kind == _GUID_DEFINED and body.startswith(_LZMA):
            yield from _in_sections(lzma.decompress(body[20:], lzma.FORMAT_ALONE))
        at += max(size + -size % 4, 4)
