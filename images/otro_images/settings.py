"""images/image.toml: the few choices that a release's builder makes."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StrictInt, StringConstraints

from otro_attestation.release import ImageProfile
from otro_base import files
from otro_base.schema import Bytes32, Document, Name

_MAX_BYTES = 1 << 20


class NvidiaRepository(Document):
    url: Annotated[str, StringConstraints(pattern=r"^https?://[!-~]+$")]
    keyring: Path
    # None takes the repository's newest, for which NVIDIA may not have published a manifest yet.
    driver: Annotated[str, StringConstraints(pattern=r"^[0-9]+(\.[0-9]+){1,2}$")] | None = None


class Settings(Document):
    """Paths are relative to the top of the source tree."""

    version: Literal[1] = 1
    name: Name
    serial: Annotated[StrictInt, Field(ge=0)]
    profile: Literal["auto", "h100", "rehearsal"] = "auto"
    inventory: Path = Path("inventory.yml")
    shapes: tuple[Path, ...] = ()
    models: tuple[Bytes32, ...] = ()
    nvidia: NvidiaRepository | None = None

    def choose_profile(self, source: Path) -> ImageProfile:
        if self.profile != "auto":
            return self.profile
        return "h100" if (source / self.inventory).exists() else "rehearsal"


def read_settings(source: Path) -> Settings:
    path = source / "images/image.toml"
    text = files.read_text(path, _MAX_BYTES)
    return files.parse_toml(Settings, text, path, "docs/image.md lists the settings.")
