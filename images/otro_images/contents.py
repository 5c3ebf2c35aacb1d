"""Which of OTRO's own files each product is built from."""

from pathlib import Path

_NATIVE = (
    "CMakeLists.txt",
    "otro/native/**/CMakeLists.txt",
    "otro/native/**/*.cpp",
    "otro/native/**/*.h",
)
_PYTHON = ("otro/*.py", "otro/*.json", "attestation/otro_*/**/*.py", "service/otro_service/**/*.py")
# The guest runs none of these, so a change to them leaves its measurements as they are.
_NOT_IN_THE_GUEST = (
    *("attestation/otro_client/", "service/otro_service/local/", "otro/cli.py"),
    *(
        f"attestation/otro_attestation/{released}/"
        for released in ("client", "commands", "gateway", "tenants")
    ),
)


def native(source: Path) -> dict[str, bytes]:
    return read(source, *_NATIVE)


def guest(source: Path) -> dict[str, bytes]:
    found = read(source, *_PYTHON)
    return {name: data for name, data in found.items() if not name.startswith(_NOT_IN_THE_GUEST)}


def container(source: Path) -> dict[str, bytes]:
    return read(source, *_PYTHON, "pyproject.toml", "LICENSE")


def proxy(source: Path) -> dict[str, bytes]:
    return read(source / "attestation", "otro_*/**/*.py", "pyproject.toml")


def read(folder: Path, *patterns: str) -> dict[str, bytes]:
    paths = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
