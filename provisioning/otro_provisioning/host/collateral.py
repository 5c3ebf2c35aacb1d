"""Keeps each guest's collateral current, from the vendors or from what was carried in."""

import threading
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from otro_attestation.collateral.cache import MAX_ARCHIVE_BYTES, Archive, Cache
from otro_attestation.collateral.fetch import Services
from otro_attestation.collateral.sample import Sample
from otro_base import files
from otro_base.errors import AdvisedError, UnavailableError
from otro_provisioning.host.messages import Vendors
from otro_provisioning.operator_port import OperatorPort

RETRY = timedelta(minutes=5)


class CollateralSupply:
    def __init__(self, folder: Path, vendors: Vendors | None) -> None:
        self._cache, self._archive = Cache(folder / "collateral"), folder / "collateral.json"
        self._services = _services(vendors) if vendors else None
        self._lock = threading.Lock()
        self._imported = 0
        self._attempts: dict[str, tuple[datetime, AdvisedError | None]] = {}

    def supply(self, port: OperatorPort, held_until: datetime | None, now: datetime) -> None:
        """Hands in whatever outlasts what the guest holds, and then raises if a fetch failed."""
        sample = port.sample()
        with self._lock:
            unreadable = self._import(now)
            failure = self._refresh(sample, now) or unreadable
        try:
            collateral = self._cache.get(sample, now)
        except AdvisedError as missing:
            if not isinstance(missing, UnavailableError):
                self._imported = 0  # The entry is damaged, and the archive may still have it.
            remedy = f"Carry in collateral for {port.url}/sample, and run `otro fleet apply`."
            raise failure or UnavailableError(missing.detail, remedy) from None
        if held_until is None or collateral.expires() > held_until:
            port.put("collateral", collateral.to_bytes())
        if failure:
            raise failure

    def _import(self, now: datetime) -> AdvisedError | None:
        if self._archive.exists() and (stamp := self._archive.stat().st_mtime_ns) != self._imported:
            try:
                archive = files.load(Archive, self._archive, MAX_ARCHIVE_BYTES)
            except AdvisedError as error:
                return UnavailableError(error.detail, "Run `otro fleet apply` to ship it again.")
            self._imported = stamp
            for entry in archive.entries:
                # It may hold expired entries, of machines that are long gone.
                with suppress(AdvisedError):
                    self._cache.adopt(entry, now)
        return None

    def _refresh(self, sample: Sample, now: datetime) -> AdvisedError | None:
        key = sample.key(now)
        with suppress(AdvisedError):
            if not self._cache.entry(key).is_due(now):
                return None
        tried, failure = self._attempts.get(key, (now - RETRY, None))
        if self._services and abs(now - tried) >= RETRY:
            try:
                self._cache.fetch(sample, self._services, now)
                failure = None
            except AdvisedError as error:
                failure = error
            self._attempts[key] = now, failure
        return failure


def _services(vendors: Vendors) -> Services:
    return Services(
        pccs=vendors.pccs,
        nvidia_rim=vendors.rim_url or Services.nvidia_rim,
        nvidia_ocsp=vendors.ocsp_url or Services.nvidia_ocsp,
        nvidia_service_key=vendors.nvidia_service_key,
        ca_file=Path(vendors.ca_file) if vendors.ca_file else None,
    )
