"""The newest tenants document that this host has seen. It never goes back to an older one."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from otro_base import files
from otro_base.errors import AdvisedError
from otro_base.reasons import Reason
from otro_protocol.tenants import SignedTenants
from otro_provisioning.operator_port import OperatorPort

_PEER_SECONDS = 3


class NewestTenants:
    def __init__(self, folder: Path, operator_key: bytes) -> None:
        self.serial, self.signed = 0, b""
        self._kept, self._shipped = folder / "tenants.newest.json", folder / "tenants.signed.json"
        self._operator_key, self._lock = operator_key, threading.Lock()
        with suppress(AdvisedError):
            self._offer(files.read(self._kept))

    def read_shipped(self) -> None:
        self._offer(files.read(self._shipped))

    def ask(self, peers: Iterable[str]) -> None:
        """So that a host which missed a revocation learns of it from any guest that did not."""
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(self._ask_one, peers))

    def _ask_one(self, url: str) -> None:
        port = OperatorPort(url, _PEER_SECONDS)
        with suppress(AdvisedError):
            if (port.status().tenants_serial or 0) > self.serial:
                self._offer(port.get("tenants"))

    def _offer(self, signed: bytes) -> None:
        if signed == self.signed:
            return
        document = SignedTenants.parse(signed, Reason.TENANTS_MALFORMED).open(self._operator_key)
        with self._lock:
            if document.serial > self.serial:
                self.signed, self.serial = signed, document.serial
                files.write(self._kept, signed)
