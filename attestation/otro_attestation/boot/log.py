"""Parses and replays the firmware's boot log (CCEL), a TCG crypto-agile event log."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

from otro_attestation.binary import Reader
from otro_base.errors import RefusedError
from otro_base.reasons import Reason

MAX_LOG_BYTES = 1 << 20
MAX_EVENTS = 4096

NO_ACTION = 3
SHA384_ID = 0x0C
SPEC_ID = b"Spec ID Event03\0"


class Event(NamedTuple):
    """Only `register` and `digest` reach the quote. `data` is the log's unproven word."""

    register: int
    digest: bytes
    data: bytes = b""


class BootLog(NamedTuple):
    events: tuple[Event, ...]
    # The bytes in use, without the padding of the firmware's log area.
    size: int


def sha384(data: bytes) -> bytes:
    return hashlib.sha384(data).digest()


def parse_log(raw: bytes) -> BootLog:
    reader = Reader(raw, Reason.BOOT_LOG_MALFORMED)
    reader.require(len(raw) <= MAX_LOG_BYTES, f"the log is over {MAX_LOG_BYTES} bytes")
    digest_sizes = _read_header(reader)
    events: list[Event] = []
    for _ in range(MAX_EVENTS + 1):
        if _is_padding(reader.peek(8)):
            reader.require(_is_padding(reader.rest), "data follows the end of the log")
            return BootLog(tuple(events), reader.offset)
        index, kind = reader.number(4, "an event"), reader.number(4, "an event")
        count = reader.number(4, "an event")
        reader.require(count == len(digest_sizes), "an event has the wrong number of digests")
        digests = {}
        for _ in range(count):
            algorithm = reader.number(2, "an event")
            reader.require(algorithm in digest_sizes, "an event uses an undeclared hash")
            digests[algorithm] = reader.take(digest_sizes[algorithm], "a digest")
        data = reader.counted(4, "an event's data")
        if kind != NO_ACTION:
            # The log counts MRTD as register 0.
            reader.require(1 <= index <= 4, f"an event extends register {index}")
            reader.require(SHA384_ID in digests, "an event has no SHA-384 digest")
            events.append(Event(index - 1, digests[SHA384_ID], data))
    raise RefusedError(Reason.BOOT_LOG_MALFORMED, f"the log has more than {MAX_EVENTS} events")


def replay(events: Iterable[Event]) -> tuple[bytes, ...]:
    """RTMR0 to RTMR3 after these events."""
    registers = [bytes(48)] * 4
    for event in events:
        registers[event.register] = sha384(registers[event.register] + event.digest)
    return tuple(registers)


def _read_header(reader: Reader) -> dict[int, int]:
    reader.take(28, "the log's header")
    header = reader.nested(4, "the log's header")
    header.require(header.take(24, "the header").startswith(SPEC_ID), "this is not a TCG event log")
    count = header.number(4, "the header")
    header.require(count <= 8, "the log declares too many hashes")
    sizes = {header.number(2, "the header"): header.number(2, "the header") for _ in range(count)}
    header.require(sizes.get(SHA384_ID) == 48, "the log has no SHA-384 digests")
    return sizes


def _is_padding(data: bytes) -> bool:
    return not data.strip(b"\xff") or not data.strip(b"\0")
