"""The report of one boot. It holds no key and no tenant's data, so it can be sent to others."""

from typing import Literal

import typer

from otro_attestation.bundle import GpuEvidence
from otro_base.schema import Base64, Document, Hex


class Measurement(Document):
    name: str
    # Any of these will do. Empty for an event that no boot of the release should have.
    predicted: tuple[Hex, ...]
    measured: Hex | None
    # What the boot log calls the event, which the quote does not cover.
    label: str = ""
    verdict: Literal["equal", "differs", "missing", "unexpected", "unknown"]


class Finding(Document):
    verdict: Literal["ok", "warn", "fail"]
    component: str
    detail: str


class Evidence(Document):
    """As the guest and QEMU gave it, for whoever examines the report."""

    quote: Base64 | None = None
    boot_log: Base64 | None = None
    acpi: tuple[Base64, Base64, Base64] | None = None
    gpu: GpuEvidence | None = None


class Report(Document):
    version: Literal[1] = 1
    release: str
    release_digest: str
    simulated: bool
    findings: tuple[Finding, ...]
    measurements: tuple[Measurement, ...]
    # The firmware's, the kernel's and OTRO's lines, up to where the boot ended.
    console: tuple[str, ...]
    domain: str
    evidence: Evidence

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == "fail"]

    def show(self) -> None:
        typer.echo(f"    {'':10} {'':40} {'predicted':16} measured")
        for row in self.measurements:
            predicted = row.measured if row.verdict == "equal" else next(iter(row.predicted), None)
            digests = " ".join(
                f"{(d or b'').hex()[:16] or '-':16}" for d in (predicted, row.measured)
            )
            typer.echo(f"    {row.verdict:10} {row.name[:40]:40} {digests}")
        colours = {"ok": "green", "warn": "yellow", "fail": "red"}
        for finding in self.findings:
            mark = typer.style(finding.verdict.ljust(4), fg=colours[finding.verdict])
            typer.echo(f"    {mark}  {finding.component:<19} {finding.detail}")
