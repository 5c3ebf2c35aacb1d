"""Collects quotes and the boot log from Linux, inside a TDX guest. Both need root's rights."""

import secrets
from pathlib import Path

from otro_attestation.boot.log import parse_log
from otro_base.errors import UnavailableError

REPORTS = Path("/sys/kernel/config/tsm/report")
BOOT_LOG = Path("/sys/firmware/acpi/tables/data/CCEL")

_NOT_TDX = "Start the guest as a TDX VM, load tdx_guest and mount configfs."
_NO_QUOTE = "Check that the host's quote service (qgsd) runs and that the platform is registered."


def read_quote(report_data: bytes, reports: Path = REPORTS) -> bytes:
    """Blocks for about a second, while the host's quote service signs."""
    if len(report_data) != 64:
        raise ValueError("report_data must have 64 bytes")
    # Each request has an entry of its own, so that concurrent ones can't overwrite each other.
    entry = reports / f"otro-{secrets.token_hex(8)}"
    try:
        entry.mkdir()
    except OSError as error:
        raise UnavailableError(f"can't use {reports}: {error.strerror}", _NOT_TDX) from error
    try:
        try:
            return _request(entry, report_data)
        finally:
            entry.rmdir()
    except OSError as error:
        raise UnavailableError(f"no TDX quote: {error.strerror}", _NO_QUOTE) from error


def _request(entry: Path, report_data: bytes) -> bytes:
    provider = (entry / "provider").read_text().strip()
    if provider != "tdx_guest":
        raise UnavailableError(f"this guest's provider is '{provider}', not TDX", _NOT_TDX)
    generation = int((entry / "generation").read_text())
    (entry / "inblob").write_bytes(report_data)
    quote = (entry / "outblob").read_bytes()
    if int((entry / "generation").read_text()) != generation + 1:
        raise UnavailableError("another process wrote to the quote request", "Restart the guest.")
    if not quote:
        raise UnavailableError("the host returned an empty quote", _NO_QUOTE)
    return quote


def read_boot_log(path: Path = BOOT_LOG) -> bytes:
    """The used part of the firmware's log area."""
    try:
        area = path.read_bytes()
    except OSError as error:
        raise UnavailableError(f"can't read {path}: {error.strerror}", _NOT_TDX) from error
    return area[: parse_log(area).size]
