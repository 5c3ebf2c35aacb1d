"""Keeps a host's guests serving with no one present.

It starts those that are down, hands in tenants and collateral, and writes down their usage.
"""

import fcntl
import logging
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from otro_base import files
from otro_base.errors import AdvisedError, UnavailableError
from otro_provisioning.host.collateral import CollateralSupply
from otro_provisioning.host.machines import Machines
from otro_provisioning.host.messages import KeeperSettings, ReplicaState
from otro_provisioning.host.tenants import NewestTenants
from otro_provisioning.operator_port import OperatorPort, Status

TICK_SECONDS = 2.0
PEER_SECONDS = 30.0
COLLATERAL_SECONDS = 60.0
HUNG_SECONDS = 300.0
# The first delay lets the balancer notice. It doubles with each boot that does not last.
RESTART_SECONDS, MAX_RESTART_SECONDS, LASTING_SECONDS = 5.0, 300.0, 600.0

log = logging.getLogger("otro")


class Keeper:
    def __init__(self, machines: Machines) -> None:
        self.machines = machines
        self.settings = files.load(KeeperSettings, machines.folder / "keeper.json")
        self.tenants = NewestTenants(machines.folder, self.settings.operator_key)
        self.collateral = CollateralSupply(machines.folder, self.settings.vendors)
        self.stopping = threading.Event()

    def run(self) -> None:
        """One thread for each replica, so that a silent guest delays no other."""
        threads: dict[str, threading.Thread] = {}
        peers_due = 0.0
        with (self.machines.folder / "keeper.alive").open("w") as alive:
            fcntl.flock(alive, fcntl.LOCK_EX)
            while not self.stopping.is_set():
                for name in self.machines.names():
                    if name not in threads or not threads[name].is_alive():
                        threads[name] = threading.Thread(target=Watch(self, name).run, daemon=True)
                        threads[name].start()
                if time.monotonic() >= peers_due:
                    self.tenants.ask(self.settings.peers)
                    peers_due = time.monotonic() + PEER_SECONDS
                self.stopping.wait(TICK_SECONDS)
            for thread in threads.values():
                thread.join()


def keeper_runs(folder: Path) -> bool:
    with suppress(FileNotFoundError), (folder / "keeper.alive").open() as alive:
        try:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Watch:
    """The keeper's care for one replica."""

    def __init__(self, keeper: Keeper, name: str) -> None:
        self._keeper, self._machines, self._name = keeper, keeper.machines, name
        self._delay = RESTART_SECONDS
        self._restart_at: float | None = None
        self._collateral_due = 0.0
        self._collateral_problem: AdvisedError | None = None
        self._started: int | None = None
        self._began = self._hung_at = 0.0

    def run(self) -> None:
        while self._machines.path(self._name, "json").exists():
            try:
                self.tick(time.monotonic())
                problem = self._collateral_problem
            except AdvisedError as error:
                problem = error
            if self._machines.note(self._name, problem) and problem:
                log.warning("%s: %s", self._name, problem.detail)
            if self._keeper.stopping.wait(TICK_SECONDS):
                return

    def tick(self, now: float) -> None:
        with self._machines.locked(self._name) as record:
            if record is None:
                return None
            self._notice_new_boot(now)
            port, status = OperatorPort(record.current.operator_url), None
            state = port.state()
            if state in ("down", "silent"):
                return self._revive(record, now)
            self._restart_at = None
            # A guest that waits for collateral to verify its GPU has no status yet.
            with suppress(UnavailableError):
                status = port.status()
            self._hung_at = now + (HUNG_SECONDS if status else self._keeper.settings.boot_seconds)
            if status and record.is_admitted:
                self._supply_tenants(port, status)
                self._machines.record_usage(port)
        # Outside the lock, since a vendor can be slow. A simulator makes its own collateral.
        is_due = state == "no_collateral" or now >= self._collateral_due
        if is_due and not record.current.simulated:
            self._supply_collateral(port, status, now)
        return None

    def _notice_new_boot(self, now: float) -> None:
        """Whoever starts the VM writes its XML anew."""
        xml = self._machines.path(self._name, "xml")
        started = xml.stat().st_mtime_ns if xml.exists() else 0
        if started != self._started:
            self._started, self._began, self._restart_at = started, now, None
            self._hung_at = now + self._keeper.settings.boot_seconds

    def _revive(self, record: ReplicaState, now: float) -> None:
        if not record.is_admitted:
            return  # A deployment is trying it, and reads why it stopped.
        if self._machines.is_running(self._name):
            if now >= self._hung_at:
                log.warning("%s does not answer. Stopping it.", self._name)
                self._machines.stop(record.current)
        elif self._restart_at is None:
            if now - self._began >= LASTING_SECONDS:
                self._delay = RESTART_SECONDS
            self._restart_at = now + self._delay
            words = "".join(self._machines.console(self._name)[-1:]) or "none"
            log.warning("%s is down for %.0f s. Last words: %s", self._name, self._delay, words)
            self._delay = min(2 * self._delay, MAX_RESTART_SECONDS)
        elif now >= self._restart_at:
            self._restart_at = now + self._delay
            log.info("Starting %s.", self._name)
            self._machines.start(record.current)

    def _supply_tenants(self, port: OperatorPort, status: Status) -> None:
        tenants = self._keeper.tenants
        tenants.read_shipped()
        if status.tenants_serial is None:
            tenants.ask(self._keeper.settings.peers)
        elif status.tenants_serial > tenants.serial:
            tenants.ask([port.url])
        if (status.tenants_serial or 0) < tenants.serial:
            port.put("tenants", tenants.signed)
            log.info("Handed tenants serial %d to %s.", tenants.serial, self._name)

    def _supply_collateral(self, port: OperatorPort, status: Status | None, now: float) -> None:
        self._collateral_due = now + COLLATERAL_SECONDS
        held_until = status.collateral_expires if status else None
        try:
            self._keeper.collateral.supply(port, held_until, datetime.now(UTC))
            self._collateral_problem = None
        except AdvisedError as error:
            self._collateral_problem = error
