"""The exact sequence of measurements in a direct kernel boot on QEMU and TDVF.

Events are matched by position, since their types and labels never reach the quote.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

from otro_attestation.boot.log import Event, replay, sha384
from otro_base.errors import RefusedError
from otro_base.reasons import Reason

_GLOBAL = UUID("8be4df61-93ca-11d2-aa0d-00e098032b8c")
_IMAGE_SECURITY = UUID("d719b2cb-3d3a-4596-a3bc-dad00e67656f")
_SEPARATOR = bytes(4)


class Step(NamedTuple):
    register: int
    name: str
    reason: Reason
    # Any of these will do. The first is what a current QEMU gives.
    digests: tuple[bytes, ...]


def direct_boot(
    *,
    td_hob: bytes,
    variable_store: bytes,
    acpi: Sequence[bytes],
    boot_variables: Sequence[bytes],
    kernel: Sequence[bytes],
    command_line: bytes,
    initrd: bytes,
) -> list[Step]:
    """The arguments are digests, apart from `boot_variables`, which are the variables' values."""
    # Without keys Secure Boot is off either way; firmware built without it lacks the variable.
    secure_boot = _variable(_GLOBAL, "SecureBoot"), _variable(_GLOBAL, "SecureBoot", b"\0")
    keys = (_GLOBAL, "PK"), (_GLOBAL, "KEK"), (_IMAGE_SECURITY, "db"), (_IMAGE_SECURITY, "dbx")
    blobs = zip(("table loader", "root pointer", "tables"), acpi, strict=True)
    firmware, shape = Reason.FIRMWARE_MISMATCH, Reason.SHAPE_UNKNOWN
    return [
        Step(0, "memory map", shape, (td_hob,)),
        Step(0, "variable store", firmware, (variable_store,)),
        Step(0, "SecureBoot variable", firmware, secure_boot),
        *(Step(0, f"{key} variable", firmware, (_variable(owner, key),)) for owner, key in keys),
        _marker(0, _SEPARATOR),
        *(Step(0, f"ACPI {name}", Reason.ACPI_UNKNOWN, (digest,)) for name, digest in blobs),
        Step(1, "kernel", Reason.KERNEL_MISMATCH, tuple(kernel)),
        *(Step(0, "boot option", shape, (sha384(value),)) for value in boot_variables),
        _marker(1, b"Calling EFI Application from Boot Option"),
        _marker(1, _SEPARATOR),
        Step(2, "command line or configuration", Reason.COMMAND_LINE_MISMATCH, (command_line,)),
        Step(2, "initrd", Reason.INITRD_MISMATCH, (initrd,)),
        _marker(1, b"Exit Boot Services Invocation"),
        _marker(1, b"Exit Boot Services Returned with Success"),
    ]


def events_of(steps: Sequence[Step]) -> list[Event]:
    return [Event(step.register, step.digests[0], step.name.encode()) for step in steps]


def check_replay(events: Sequence[Event], rtmrs: Sequence[bytes]) -> None:
    pairs = enumerate(zip(replay(events), rtmrs, strict=True))
    if differing := [f"RTMR{index}" for index, (ours, quoted) in pairs if ours != quoted]:
        detail = f"the log does not replay to the quote's {' and '.join(differing)}"
        raise RefusedError(Reason.BOOT_LOG_MISMATCH, detail)


def differences(events: Sequence[Event], steps: Sequence[Step]) -> list[RefusedError]:
    """Empty only if `events` are exactly the expected ones."""
    if [event.register for event in events] != [step.register for step in steps]:
        detail = f"the log's {len(events)} events are not the {len(steps)} of a direct kernel boot"
        return [RefusedError(Reason.BOOT_SEQUENCE, detail)]
    return [
        RefusedError(
            step.reason,
            f"the measurement of the {step.name} is {event.digest.hex()[:16]}..., "
            f"where the release expects {step.digests[0].hex()[:16]}...",
        )
        for event, step in zip(events, steps, strict=True)
        if event.digest not in step.digests
    ]


def _variable(owner: UUID, name: str, value: bytes = b"") -> bytes:
    lengths = struct.pack("<QQ", len(name), len(value))
    return sha384(owner.bytes_le + lengths + name.encode("utf-16-le") + value)


def _marker(register: int, text: bytes) -> Step:
    return Step(register, "firmware's progress", Reason.BOOT_SEQUENCE, (sha384(text),))
