"""Predicts what a TDVF image contributes: MRTD, the variable store and the TD HOB.

The layouts are those of Intel's TDX Virtual Firmware Design Guide and of QEMU's q35 machine.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple
from uuid import UUID

from otro_attestation.boot.log import sha384
from otro_base.errors import UsageError

FOOTER_GUID = UUID("96b582de-1fb2-45f7-baea-a366c55a082d").bytes_le
METADATA_GUID = UUID("e47a6535-984a-4798-865e-4685a7bf8ec2").bytes_le
SECTION = struct.Struct("<IIQQII")
EXTENDED, ADDED_LATER = 1, 2

_PAGE, _CHUNK = 4096, 256
_MAX_SECTIONS, _MAX_SECTION_BYTES = 64, 256 << 20
_SYSTEM_MEMORY, _UNACCEPTED_MEMORY = 0, 7


class Kind(IntEnum):
    CODE = 0
    VARIABLE_STORE = 1
    TD_HOB = 2
    TEMPORARY_MEMORY = 3


class Section(NamedTuple):
    file_offset: int
    file_size: int
    address: int
    size: int
    kind: int
    attributes: int


class Firmware:
    def __init__(self, image: bytes) -> None:
        self._image = image
        try:
            self._sections = _sections(image)
        except (ValueError, struct.error) as error:
            raise _unusable(str(error)) from error

    def mrtd(self, *, two_pass: bool = False) -> bytes:
        """QEMU 9 and later measure each page as they add it; older ones add a section first."""
        digest = hashlib.sha384()
        for section in self._sections:
            pages = range(0, section.size, _PAGE)
            for batch in [pages] if two_pass else ([page] for page in pages):
                for record in self._records(section, batch):
                    digest.update(record)
        return digest.digest()

    def variable_store(self) -> bytes:
        store = self._only(Kind.VARIABLE_STORE)
        return sha384(self._image[store.file_offset : store.file_offset + store.file_size])

    def td_hob(self, memory_bytes: int) -> bytes:
        kinds = Kind.TD_HOB, Kind.TEMPORARY_MEMORY
        accepted = [(s.address, s.size) for s in self._sections if s.kind in kinds]
        return td_hob_digest(memory_bytes, accepted, self._only(Kind.TD_HOB).address)

    def _records(self, section: Section, pages: range | list[int]) -> Iterator[bytes]:
        if not section.attributes & ADDED_LATER:
            for page in pages:
                yield struct.pack("<16sQ104x", b"MEM.PAGE.ADD", section.address + page)
        if section.attributes & EXTENDED:
            for chunk in (c for page in pages for c in range(page, page + _PAGE, _CHUNK)):
                yield struct.pack("<16sQ104x", b"MR.EXTEND", section.address + chunk)
                start = section.file_offset + chunk
                yield self._image[start : start + _CHUNK]

    def _only(self, kind: Kind) -> Section:
        found = [section for section in self._sections if section.kind == kind]
        if len(found) != 1:
            raise _unusable(f"it has {len(found)} {kind.name} sections")
        return found[0]


def low_memory(memory_bytes: int) -> int:
    """How much of a q35 machine's memory lies below 4 GiB."""
    return 0x8000_0000 if memory_bytes >= 0xB000_0000 else memory_bytes


def td_hob_digest(memory_bytes: int, accepted: Iterable[tuple[int, int]], address: int) -> bytes:
    """The memory map that QEMU leaves at `address`; `accepted` holds starts and sizes."""
    low = low_memory(memory_bytes)
    ranges, cursor = [], 0
    for start, size in sorted(accepted):
        ranges += [(_UNACCEPTED_MEMORY, cursor, start - cursor), (_SYSTEM_MEMORY, start, size)]
        cursor = start + size
    ranges.append((_UNACCEPTED_MEMORY, cursor, low - cursor))
    ranges.append((_UNACCEPTED_MEMORY, 1 << 32, memory_bytes - low))
    if any(size < 0 for _, _, size in ranges):
        raise _unusable("its sections overlap or lie outside the guest's memory")
    # Resource descriptors (type 3), each present, initialised and tested (7).
    resources = b"".join(
        struct.pack("<HH20xIIQQ", 3, 48, kind, 7, start, size)
        for kind, start, size in ranges
        if size
    )
    # The hand-off table (type 1, version 9) points past the end marker, which is not hashed.
    handoff = struct.pack("<HH4xI36xQ", 1, 56, 9, address + 56 + len(resources) + 8)
    return sha384(handoff + resources)


def _sections(image: bytes) -> list[Section]:
    start = _metadata_offset(image)
    magic, _, version, count = struct.unpack_from("<4sIII", image, start)
    if (magic, version) != (b"TDVF", 1) or not 0 < count <= _MAX_SECTIONS:
        raise ValueError("its TDVF descriptor is not of version 1")
    sections = [
        Section(*SECTION.unpack_from(image, start + 16 + SECTION.size * i)) for i in range(count)
    ]
    for section in sections:
        in_file = section.size if section.attributes & EXTENDED else section.file_size
        if (
            (section.address | section.size) % _PAGE
            or section.size > _MAX_SECTION_BYTES
            or section.address + section.size > 1 << 52
            or section.file_offset + in_file > len(image)
        ):
            raise ValueError("a section is misaligned or out of bounds")
    return sections


def _metadata_offset(image: bytes) -> int:
    """Walks OVMF's table backwards. Each entry ends with its length and its GUID."""
    end = len(image) - 32
    if end < 18 or image[end - 16 : end] != FOOTER_GUID:
        raise ValueError("it has no OVMF footer")
    start = max(0, end - int.from_bytes(image[end - 18 : end - 16], "little"))
    end -= 18
    while end - start >= 22:
        from_end, length, guid = struct.unpack_from("<IH16s", image, end - 22)
        if guid == METADATA_GUID and from_end <= len(image):
            return len(image) - int(from_end)
        end -= max(length, 18)
    raise ValueError("it has no TDX metadata")


def _unusable(why: str) -> UsageError:
    return UsageError(f"the firmware can't boot a TDX guest: {why}", "Use a TDX build of OVMF.fd.")
