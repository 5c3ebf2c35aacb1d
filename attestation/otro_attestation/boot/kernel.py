"""Predicts the digests that the firmware and Linux's EFI stub take in a direct kernel boot."""

import hashlib
import struct

from otro_attestation.boot.firmware import low_memory
from otro_attestation.boot.log import sha384
from otro_base.errors import UsageError

_PE32_PLUS = 0x20B
_CERTIFICATE_DIRECTORY = 4
_QEMU_ACPI_RESERVE = 0x28000


def authenticode(image: bytes) -> bytes:
    """The PE image's SHA-384 without its checksum and signatures, as UEFI measures it."""
    try:
        parts = _hashed_parts(image)
    except (ValueError, struct.error) as error:
        raise _unusable(str(error)) from error
    digest = hashlib.sha384()
    for start, end in parts:
        digest.update(image[start:end])
    return digest.digest()


def patch_like_qemu(kernel: bytes, initrd_size: int, memory_bytes: int) -> bytes:
    """QEMU up to 10.1 fills in the kernel's setup header before the firmware measures it."""
    if len(kernel) < 0x238 or kernel[0x202:0x206] != b"HdrS":
        raise _unusable("it has no Linux setup header")
    protocol, load_flags, initrd_max, extended_flags = struct.unpack_from(
        "<H9xB26xI6xH", kernel, 0x206
    )
    if protocol < 0x20C or not load_flags & 1:
        raise _unusable("its boot protocol is older than 2.12")
    can_load_above_4g = extended_flags & 2
    ceiling = min(
        0xFFFF_FFFF if can_load_above_4g else initrd_max,
        low_memory(memory_bytes) - _QEMU_ACPI_RESERVE - 1,
    )
    if initrd_size >= ceiling:
        raise UsageError("the initrd does not fit in the guest's memory", "Use a larger shape.")
    patched = bytearray(kernel)
    patched[0x210] = 0xB0  # type_of_loader
    patched[0x211] |= 0x80  # CAN_USE_HEAP
    struct.pack_into("<II", patched, 0x218, (ceiling - initrd_size) & ~0xFFF, initrd_size)
    struct.pack_into("<H", patched, 0x224, 0xFE00)  # heap_end_ptr
    struct.pack_into("<I", patched, 0x228, 0x20000)  # cmd_line_ptr
    return bytes(patched)


def command_line_digest(command_line: str) -> bytes:
    """`command_line` is what QEMU's -append gets; the firmware adds the initrd's name."""
    return sha384(f"{command_line} initrd=initrd\0".encode("utf-16-le"))


def _hashed_parts(image: bytes) -> list[tuple[int, int]]:
    (pe,) = struct.unpack_from("<I", image, 0x3C)
    signature, section_count, optional_size, magic = struct.unpack_from("<4s2xH12xH2xH", image, pe)
    if (image[:2], signature, magic) != (b"MZ", b"PE\0\0", _PE32_PLUS):
        raise ValueError("it is not a 64-bit PE image")
    optional = pe + 24
    headers_size, directories = struct.unpack_from("<I44xI", image, optional + 60)
    if directories <= _CERTIFICATE_DIRECTORY:
        raise ValueError("it has no certificate directory")
    checksum, directory = optional + 64, optional + 112 + 8 * _CERTIFICATE_DIRECTORY
    _, signatures_size = struct.unpack_from("<II", image, directory)

    table = optional + optional_size
    extents = [struct.unpack_from("<II", image, table + 40 * i + 16) for i in range(section_count)]
    sections = sorted((start, start + size) for size, start in extents if size)
    hashed = headers_size + sum(end - start for start, end in sections)
    parts = [(0, checksum), (checksum + 4, directory), (directory + 8, headers_size), *sections]
    parts.append((hashed, len(image) - signatures_size))
    if not all(start <= end <= len(image) for start, end in parts):
        raise ValueError("it is cut short")
    return parts


def _unusable(why: str) -> UsageError:
    return UsageError(f"the kernel can't be measured: {why}", "Use an x86-64 EFI-stub bzImage.")
