"""A folder of collateral, one file a machine. A failed update leaves the old file in place."""

from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from otro_attestation.collateral import Collateral
from otro_attestation.collateral.fetch import Services
from otro_attestation.collateral.sample import Sample
from otro_base import files
from otro_base.errors import AttestationError, UnavailableError, UsageError
from otro_base.schema import Document

__all__ = ["Archive", "Cache", "Entry"]

MAX_ARCHIVE_BYTES = 64 << 20
# Half the life of NVIDIA's OCSP responses, which are the first to fall due.
REFRESH_MARGIN = timedelta(hours=12)


class Entry(Document):
    version: Literal[1] = 1
    sample: Sample
    collateral: Collateral

    def is_due(self, at: datetime) -> bool:
        return self.collateral.expires() - at < REFRESH_MARGIN


class Archive(Document):
    """A whole cache in one file, to carry to a site with no internet."""

    version: Literal[1] = 1
    entries: tuple[Entry, ...]


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def machines(self) -> list[str]:
        """The key of each entry."""
        return sorted(path.stem for path in self._folder.glob(f"{'[0-9a-f]' * 16}.json"))

    def entry(self, key: str) -> Entry:
        return files.load(Entry, self.path(key))

    def path(self, key: str) -> Path:
        return self._folder / f"{key}.json"

    def get(self, sample: Sample, at: datetime) -> Collateral:
        """Never uses the network. Whether the result is still current is for verifiers to say."""
        key = sample.key(at)
        if not self.path(key).exists():
            raise UnavailableError(
                "the cache has no collateral for this machine",
                "Run `otro collateral fetch` or `otro collateral import`.",
            )
        return self.entry(key).collateral

    def fetch(self, sample: Sample, services: Services, at: datetime) -> str:
        key = sample.key(at)
        entry = Entry(sample=sample, collateral=services.fetch(sample, at))
        with self._editing(key):
            files.write(self.path(key), entry.to_bytes())
        return key

    def export(self) -> Archive:
        if not self.machines():
            raise UsageError(f"{self._folder} holds no collateral", "Run `otro collateral fetch`.")
        return Archive(entries=tuple(self.entry(key) for key in self.machines()))

    def adopt(self, entry: Entry, at: datetime) -> str:
        """Stores an imported entry that is authentic and current, unless ours is newer."""
        key = entry.sample.key(at)
        entry.sample.check(entry.collateral, at)
        with self._editing(key):
            # An entry of ours that is missing or unreadable is not worth keeping.
            with suppress(AttestationError):
                if self.entry(key).collateral.expires() > entry.collateral.expires():
                    return key
            files.write(self.path(key), entry.to_bytes())
        return key

    def _editing(self, key: str) -> AbstractContextManager[None]:
        """So that an import can't put its entry over a newer one that has just been fetched."""
        return files.locked(self.path(key)) if self._folder.is_dir() else nullcontext()
