"""What Linux shows of the guest, and what the host hands in."""

import hashlib
import subprocess
from dataclasses import dataclass
from pathlib import Path

from otro_attestation.release import Release
from otro_attestation.signing import SignedRelease
from otro_base import files
from otro_base.errors import UnavailableError, UsageError
from otro_base.reasons import Reason
from otro_protocol.configuration import Configuration

_FIRMWARE_SUFFIX = " initrd=initrd"


@dataclass(frozen=True)
class GuestSystem:
    root: Path = Path("/")

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def checked(self) -> Path:
        """Where `prepare` leaves what it has checked, since the host could answer differently."""
        return self.root / "run/otro"

    @property
    def is_rehearsal(self) -> bool:
        """Read from the measured root, so the host can't ask for simulated evidence."""
        return (self.root / "usr/lib/otro/profile").read_text().strip() == "rehearsal"

    def command_line(self) -> str:
        return (self.root / "proc/cmdline").read_text().strip().removesuffix(_FIRMWARE_SUFFIX)

    def require_tdx(self) -> None:
        if "tdx_guest" not in (self.root / "proc/cpuinfo").read_text().split():
            remedy = "Start it as a TDX VM. Only a rehearsal image runs without TDX."
            raise UnavailableError("this is not a TDX guest", remedy)

    def accept_configuration(self) -> Configuration:
        data = self._handed_in("configuration.json")
        measured = [w for w in self.command_line().split() if w.startswith("otro.configuration=")]
        if measured != [f"otro.configuration={hashlib.sha256(data).hexdigest()}"]:
            raise UsageError(
                "the configuration does not match the hash on the kernel's command line",
                "Start the guest with the command line that belongs to this configuration.",
            )
        configuration = Configuration.parse(data, Reason.CONFIGURATION_MALFORMED)
        self._keep("configuration.json", data)
        return configuration

    def accept_release(self) -> None:
        """Tenants judge the release. This check only tells the operator of a mix-up early."""
        self._keep("release.json", self._handed_in("release.json"))
        if self._item("release.json.sig").exists():
            self._keep("release.json.sig", self._handed_in("release.json.sig"))
        release = Release.parse(self.release().manifest, Reason.RELEASE_MALFORMED)
        if release.command_line_for(self.configuration()) != self.command_line():
            remedy = "Hand in the release.json that was built with this image."
            raise UsageError("the kernel's command line is not the release's", remedy)

    def configuration(self) -> bytes:
        return files.read(self.checked / "configuration.json")

    def release(self) -> SignedRelease:
        return SignedRelease.load(self.checked / "release.json")

    def _item(self, name: str) -> Path:
        return self.root / "sys/firmware/qemu_fw_cfg/by_name/opt/otro" / name / "raw"

    def _handed_in(self, name: str) -> bytes:
        if not self._item(name).exists():
            remedy = f"Pass it as the fw_cfg item opt/otro/{name}."
            raise UsageError(f"the host handed in no {name}", remedy)
        return files.read(self._item(name))

    def _keep(self, name: str, data: bytes) -> None:
        files.write(self.checked / name, data)


def run(*command: str | Path, remedy: str) -> None:
    result = subprocess.run(command, capture_output=True, errors="replace")
    if result.returncode:
        why = result.stderr.strip() or f"exit status {result.returncode}"
        raise UnavailableError(f"{command[0]} failed: {why}", remedy)
