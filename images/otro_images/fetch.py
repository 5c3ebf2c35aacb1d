"""Downloads locked packages. It is the only part of a build that uses the network."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from otro_base.errors import ToolError
from otro_client.commands.progress import progress
from otro_images import programs
from otro_images.lock import Package
from otro_images.mirrors import mirror
from otro_images.resolve import GLIBC, PYTHON
from otro_images.settings import Settings

_PARALLEL_DOWNLOADS = 4
_MAX_DEB_BYTES = 4 << 30
_DROPPED = (
    "Mirrors drop superseded versions. To build this very release, point DEBIAN_MIRROR and "
    "DEBIAN_SECURITY_MIRROR at Debian's snapshot service for the date of the locks, or copy the "
    "downloads of a machine that has built it into {downloads}. To build a new release from "
    "current packages, run `make lock`."
)
_PLATFORMS = [
    f"--platform={name}_x86_64"
    for name in ("linux", "manylinux2014", *(f"manylinux_2_{n}" for n in range(5, GLIBC + 1)))
]


def downloads_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("OTRO_DOWNLOADS") or caches / "otro/downloads").resolve()


def fetch(packages: Iterable[Package], downloads: Path, settings: Settings) -> None:
    missing = {p.cached: p for p in packages if not (downloads / p.cached).exists()}.values()
    if not missing:
        return
    downloads.mkdir(parents=True, exist_ok=True)
    mirrors = {a: mirror(a, settings) for a in {p.archive for p in missing if not p.is_wheel}}

    def fetch_one(package: Package) -> None:
        with tempfile.TemporaryDirectory(dir=downloads) as folder:
            draft = Path(folder, Path(package.path).name)
            if package.is_wheel:
                _download_wheel(package, draft.parent)
            else:
                _download_deb(client, f"{mirrors[package.archive]}/{package.path}", draft)
            _keep(package, draft, downloads)

    def fetched() -> str:
        return f"{sum((downloads / p.cached).exists() for p in missing)} of {len(missing)}"

    with (
        progress(f"Downloading {len(missing)} locked packages", fetched),
        httpx.Client(follow_redirects=True, timeout=180) as client,
    ):
        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            list(pool.map(fetch_one, missing))
        finally:
            pool.shutdown(cancel_futures=True)


def _download_deb(client: httpx.Client, url: str, draft: Path) -> None:
    """Leaves no file if the mirror has none."""
    remedy = "Check the network and the mirror. Finished downloads are kept."
    try:
        with client.stream("GET", url) as response:
            if response.status_code in (httpx.codes.NOT_FOUND, httpx.codes.GONE):
                return
            with draft.open("wb") as file:
                for chunk in response.raise_for_status().iter_bytes():
                    file.write(chunk)
                    if file.tell() > _MAX_DEB_BYTES:
                        raise ToolError(f"{draft.name} is larger than 4 GiB", remedy)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ToolError(f"can't download {draft.name}: {error}", remedy) from error


def _download_wheel(package: Package, folder: Path) -> None:
    """Through pip, which knows this machine's index, proxy and certificates."""
    requirement = folder / "requirement.txt"
    requirement.write_text(f"{package.name}=={package.version} --hash=sha256:{package.sha256}\n")
    programs.run(
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-cache-dir"),
        *("--only-binary=:all:", f"--python-version={PYTHON}", *_PLATFORMS),
        *("--requirement", requirement, "--dest", folder),
        remedy=f"Check pip's index. If it has dropped {package.path}, set PIP_FIND_LINKS to a "
        "folder with a copy, or run `make lock` to build a new release.",
        # Constraints in pip's settings are for what this machine installs, not for the guest.
        environment=os.environ | {"PIP_CONSTRAINT": os.devnull},
    )


def _keep(package: Package, draft: Path, downloads: Path) -> None:
    if not draft.exists():
        detail = f"the mirror no longer has {package.name} {package.version}"
        raise ToolError(detail, _DROPPED.format(downloads=downloads))
    with draft.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != package.sha256:
            detail = f"{draft.name} does not have its locked SHA-256"
            raise ToolError(detail, "The mirror's copy is damaged or forged. Use another.")
    (downloads / package.sha256).mkdir(exist_ok=True)
    draft.replace(downloads / package.cached)
