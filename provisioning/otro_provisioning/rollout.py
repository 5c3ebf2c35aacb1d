"""Brings replicas to new revisions without losing a request, or puts them back.

A guest gets its tenants, and with them traffic, only after it has passed attestation.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from prometheus_client.parser import text_string_to_metric_families

from otro_base.errors import AdvisedError, UnavailableError
from otro_client.commands.outcome import complain
from otro_protocol.drain import DrainOrder
from otro_provisioning.fleet import Fleet, say, step
from otro_provisioning.host.messages import Machine, Request, Revision
from otro_provisioning.operator_port import OperatorPort

POLL_SECONDS = 1.0
# Longer than a tenant's client keeps an idle connection.
QUIET_SECONDS = 12.0
CONSOLE_SECONDS = 30.0
READY_SECONDS = 120.0

_GUEST_FAULTS = ("internal_error", "engine_failed")
_SEE_STATUS = "See `otro fleet status` and `otro doctor`."


@dataclass
class Rollout:
    fleet: Fleet
    operator_key: Ed25519PrivateKey

    def run(
        self,
        wanted: Mapping[str, Revision],
        found: Mapping[str, Machine],
        update_balancers: Callable[[], None],
    ) -> None:
        before = {name: machine.record.good for name, machine in found.items()}
        self.retire([m.record.current for name, m in found.items() if name not in wanted])

        kept, idle, serving = [], [], []
        for name, revision in wanted.items():
            machine = found.get(name)
            if not (machine and machine.running and machine.record.is_admitted):
                idle.append(revision)
            elif machine.record.current == revision:
                kept.append(revision)
            elif OperatorPort(machine.record.current.operator_url).state() == "ready":
                serving.append((machine.record.current, revision))
            else:
                idle.append(revision)
        for revision in kept:
            self.await_guest(revision)
            self.resume(revision)

        touched: list[Revision] = []
        with self._rolling_back(touched, before):
            # These serve no one, so they go first and together. That also adds capacity.
            if idle:
                step(f"Starting {', '.join(revision.replica for revision in idle)}")
                touched += idle
                self.boot(idle)
                for revision in idle:
                    self._prove(revision)
        update_balancers()
        with self._rolling_back(touched, before):
            if serving and len(wanted) == 1:
                say("There is one replica, so the service is down while it restarts.")
            for index, (old, revision) in enumerate(serving):
                step(f"Upgrading {revision.replica}")
                with self.drained([old]):
                    touched.append(revision)
                    self.boot([revision])
                self._prove(revision)
                self._await_rotation(revision, True)
                if index == 0:
                    self._watch_canary(revision)
        for revision in wanted.values():
            self._await_rotation(revision, True)

    def boot(self, revisions: Iterable[Revision], *, admit: bool = False) -> None:
        self.fleet.changes += 1
        self.fleet.call(
            {
                host: Request(boot=tuple(own), admit=_names(own) if admit else ())
                for host, own in _by_host(revisions).items()
            }
        )

    def retire(self, revisions: list[Revision]) -> None:
        if revisions:
            step(f"Removing {', '.join(_names(revisions))}")
            self.fleet.changes += 1
            with self.drained(revisions):
                by_host = _by_host(revisions).items()
                self.fleet.call({host: Request(retire=_names(own)) for host, own in by_host})

    def restore(self, tried: Revision, good: Revision | None) -> None:
        """The earlier revision is admitted whatever it proves now, as it was before."""
        if good is None:
            self.retire([tried])
            return
        step(f"Putting {good.replica} back on {good.release}")
        with self.drained([tried]):
            self.boot([good], admit=True)
        self.await_guest(good)
        self.resume(good)
        self._await_rotation(good, True)
        self.fleet.attest(good)
        say(f"{good.replica} serves {good.release} again")

    @contextmanager
    def drained(self, revisions: list[Revision]) -> Iterator[None]:
        """Enters once their answers have ended. If the block fails, they return to service."""
        ports = {r.replica: OperatorPort(r.operator_url) for r in revisions}
        serving = [r for r in revisions if ports[r.replica].state() in ("ready", "draining")]
        try:
            for revision in serving:
                say(f"Draining {revision.replica}")
                self._order(revision, draining=True)
            deadline = time.monotonic() + self.fleet.inventory.settings.drain_seconds
            for revision in serving:
                self._await_rotation(revision, False)
                with suppress(UnavailableError):
                    while ports[revision.replica].status().quiet_seconds < QUIET_SECONDS:
                        if time.monotonic() > deadline:
                            say(f"otro_drain_seconds have passed. {revision.replica} may be busy.")
                            break
                        time.sleep(POLL_SECONDS)
            yield
        except BaseException:
            for revision in serving:
                with suppress(AdvisedError):
                    self._order(revision, draining=False)
            raise

    def resume(self, revision: Revision) -> None:
        """Ends a drain, and waits until the keeper has handed in the tenants."""
        port = OperatorPort(revision.operator_url)
        if port.status().draining:
            say(f"Returning {revision.replica} to service")
            self.fleet.changes += 1
            self._order(revision, draining=False)
        if not _eventually(lambda: port.state() == "ready"):
            problem = self._machine(revision).problem or _SEE_STATUS
            raise UnavailableError(f"{revision.replica} is not ready: {port.state()}", problem)

    def await_guest(self, revision: Revision, *, patient: bool = False) -> None:
        """Until it can be attested. Shows its console meanwhile, and fails if it stops."""
        name, port = revision.replica, OperatorPort(revision.operator_url, 5)
        started = asked = time.monotonic()
        shown: set[str] = set()
        while True:
            with suppress(UnavailableError):
                if port.status().collateral_expires:
                    return
            is_late = time.monotonic() - started > self.fleet.inventory.settings.boot_seconds
            if is_late or port.state() == "down" or time.monotonic() - asked > CONSOLE_SECONDS:
                machine, asked = self._machine(revision), time.monotonic()
                for line in filter(None, (*machine.console, machine.problem)):
                    if line not in shown:
                        say(f"{name}: {line.removeprefix('otro: ')}")
                        shown.add(line)
                # The keeper starts an admitted guest again, after a reboot of its host too.
                if not machine.running and not (patient and machine.record.is_admitted):
                    words = "".join(machine.console[-1:]) or "its console is empty"
                    raise UnavailableError(f"{name} stopped: {words}", _SEE_STATUS)
                if is_late:
                    remedy = f"Check that this machine reaches {port.url}. {_SEE_STATUS}"
                    raise UnavailableError(f"{name} did not start in otro_boot_seconds", remedy)
            time.sleep(POLL_SECONDS)

    @contextmanager
    def _rolling_back(
        self, touched: list[Revision], before: Mapping[str, Revision | None]
    ) -> Iterator[None]:
        try:
            yield
        except AdvisedError as error:
            if touched:
                step(f"Rolling back, because {error.detail}")
            for revision in reversed(touched):
                # One that was merely down stays with the keeper, which goes on trying.
                if (good := before.get(revision.replica)) != revision:
                    try:
                        self.restore(revision, good)
                    except AdvisedError as failure:
                        complain(failure, f"Rolling back {revision.replica}")
            raise

    def _prove(self, revision: Revision) -> None:
        self.await_guest(revision)
        self.fleet.attest(revision)
        say(f"{revision.replica} passed attestation")
        self.fleet.call({revision.host: Request(admit=(revision.replica,))})
        self.resume(revision)

    def _watch_canary(self, revision: Revision) -> None:
        seconds = self.fleet.inventory.settings.canary_seconds
        say(f"Watching {revision.replica} as the canary for {seconds} s")
        port, deadline = OperatorPort(revision.operator_url), time.monotonic() + seconds
        boot = port.status().boot
        while True:
            if (state := port.state()) != "ready" or port.status().boot != boot:
                raise UnavailableError(f"the canary did not last: it is {state}", _SEE_STATUS)
            for family in text_string_to_metric_families(port.get("metrics").decode()):
                if any(s.labels.get("code") in _GUEST_FAULTS and s.value for s in family.samples):
                    raise UnavailableError("the canary failed tenants' requests", _SEE_STATUS)
            if time.monotonic() >= deadline:
                break
            time.sleep(POLL_SECONDS)
        self.fleet.attest(revision)
        served = sum(counts.requests for counts in port.usage().tenants.values())
        say(f"The canary lasted. Requests that it served: {served:,}")

    def _await_rotation(self, revision: Revision, expected: bool) -> None:
        def agrees(balancer: str) -> bool:
            try:
                return self.fleet.in_rotation(balancer).get(revision.replica, expected) == expected
            except UnavailableError:
                return not expected

        if not _eventually(lambda: all(map(agrees, self.fleet.inventory.balancers))):
            raise UnavailableError(
                f"a balancer does not see {revision.replica} as {'up' if expected else 'down'}",
                f"Check that each balancer reaches {revision.operator_url}, and that this "
                "machine reaches its otro_stats_port.",
            )

    def _order(self, revision: Revision, *, draining: bool) -> None:
        port = OperatorPort(revision.operator_url)
        order = DrainOrder.sign(port.status().boot, draining, self.operator_key)
        port.put("drain", order.to_bytes())

    def _machine(self, revision: Revision) -> Machine:
        return self.fleet.machines([revision.host])[revision.replica]


def _eventually(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + READY_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


def _names(revisions: Iterable[Revision]) -> tuple[str, ...]:
    return tuple(revision.replica for revision in revisions)


def _by_host(revisions: Iterable[Revision]) -> dict[str, list[Revision]]:
    hosts = defaultdict(list)
    for revision in revisions:
        hosts[revision.host].append(revision)
    return hosts
