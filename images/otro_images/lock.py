"""The lock files: every Debian package and wheel that goes into a build, by hash."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Annotated, Literal

from pydantic import StringConstraints, ValidationError

from otro_base import files
from otro_base.errors import UsageError
from otro_base.schema import Document, describe

_HEADER = "# OTRO image lock, version 1. Written by `make lock-image`."
_RELOCK = "Restore the file, or write it again with `make lock-image`."
_PART = r"[A-Za-z0-9][A-Za-z0-9._+~-]*"

Archive = Literal["debian", "security", "nvidia", "python"]


class Package(Document):
    # Only a label: each machine has its own address for an archive.
    archive: Archive
    name: Annotated[str, StringConstraints(pattern=f"^{_PART}$")]
    version: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9.+~:!-]+$")]
    # Within the archive.
    path: Annotated[str, StringConstraints(pattern=rf"^({_PART}/)*{_PART}\.(deb|whl|tar\.[gx]z)$")]
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]

    @property
    def is_wheel(self) -> bool:
        return self.archive == "python"

    @property
    def is_source(self) -> bool:
        return ".tar." in self.path

    @property
    def cached(self) -> str:
        """Its place in the folder of downloads."""
        return f"{self.sha256}/{PurePosixPath(self.path).name}"


def read_lock(path: Path) -> list[Package]:
    header, *lines = files.read(path).decode(errors="replace").splitlines() or [""]
    if header != _HEADER:
        raise UsageError(f"{path} is not a lock file of version 1", _RELOCK)
    packages = []
    for number, line in enumerate(lines, 2):
        try:
            fields = dict(zip(Package.model_fields, line.split(), strict=True))
            packages.append(Package.model_validate(fields))
        except ValueError as error:
            why = describe(error) if isinstance(error, ValidationError) else "expected five fields"
            raise UsageError(f"{path}, line {number}: {why}", _RELOCK) from error
    return packages


def write_lock(path: Path, packages: Iterable[Package]) -> None:
    ordered = sorted(packages, key=lambda package: (package.is_wheel, package.name, package.path))
    lines = [_HEADER, *(" ".join(package.model_dump().values()) for package in ordered), ""]
    files.write(path, "\n".join(lines).encode())
