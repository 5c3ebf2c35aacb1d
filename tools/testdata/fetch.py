"""Downloads a manifest's sources by their hashes, and builds the folder of test data from them."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx

from tools.testdata.assemble import OWN, assemble

MANIFEST = Path(__file__).parent / "manifest.json"
LARGEST_SOURCE = 64 << 20
STAMP = "MADE-FROM"


class FetchError(Exception):
    pass


@dataclass(frozen=True)
class Source:
    url: str
    sha256: str
    licence: str


def fetch(manifest: Path, folder: Path, cache: Path) -> None:
    """`folder` is whole or left as it was: the tests take a missing file for a failure.

    Sources that arrived stay in `cache`, so another try asks only for the rest.
    """
    if folder.exists() and not (folder / STAMP).exists():
        raise FetchError(f"{folder} was not made by this command; move it away first")
    stamp = _fingerprint(manifest)
    if folder.exists() and (folder / STAMP).read_text() == stamp:
        return
    listed = json.loads(manifest.read_bytes())
    sources = {name: Source(**source) for name, source in listed["sources"].items()}
    cache.mkdir(parents=True, exist_ok=True)
    distinct = {source.sha256: source for source in sources.values()}.values()
    with httpx.Client(follow_redirects=True, timeout=30) as client, ThreadPoolExecutor(8) as pool:
        # A failure cancels the downloads that have not begun.
        list(pool.map(lambda source: _download(client, source, cache), distinct))

    def read(name: str) -> bytes:
        return (cache / sources[name].sha256).read_bytes()

    staged = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(staged, ignore_errors=True)
    for name, recipe in listed["files"].items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).write_bytes(assemble(name, recipe, read))
    (staged / STAMP).write_text(stamp)
    shutil.rmtree(folder, ignore_errors=True)
    staged.rename(folder)


def _fingerprint(manifest: Path) -> str:
    """Of everything that decides what the folder holds."""
    paths = [manifest, *sorted(OWN.iterdir()), *sorted(OWN.parent.glob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _download(client: httpx.Client, source: Source, cache: Path) -> None:
    kept = cache / source.sha256
    if kept.exists() and hashlib.sha256(kept.read_bytes()).hexdigest() == source.sha256:
        return
    content = bytearray()
    try:
        with client.stream("GET", source.url) as response:
            if not response.is_success:
                raise FetchError(f"{source.url} answered with status {response.status_code}")
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) > LARGEST_SOURCE:
                    raise FetchError(f"{source.url} is larger than {LARGEST_SOURCE:,} bytes")
    except httpx.HTTPError as error:
        raise FetchError(f"{source.url} could not be downloaded: {error!r}") from error
    if (found := hashlib.sha256(content).hexdigest()) != source.sha256:
        raise FetchError(f"{source.url} has the SHA-256 {found}, and not {source.sha256}")
    kept.write_bytes(content)
