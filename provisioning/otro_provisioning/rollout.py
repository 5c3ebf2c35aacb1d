"""Brings replicas to new revisions without losing a request, or puts them back.

A guest gets its tenants, and with them traffic, only after it has passed attestation. At most
one replica that serves is out at a time, and one that can't be asked counts as serving.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from prometheus_client.parser import text_string_to_metric_families

from otro_base.errors import AdvisedError, ToolError, UnavailableError
from otro_client.commands.outcome import complain
from otro_client.commands.progress import progress
from otro_protocol.drain import DrainOrder
from otro_provisioning.fleet import Fleet, say, step
from otro_provisioning.host.messages import Machine, Request, Revision
from otro_provisioning.operator_port import OperatorPort

POLL_SECONDS = 1.0
# Longer than a tenant's client keeps an idle connection.
QUIET_SECONDS = 12.0
CONSOLE_SECONDS = 30.0
READY_SECONDS = 120.0

# Tenants may be connected in each of these, though a balancer prefers the first.
_SERVING = ("ready", "no_evidence", "collateral_expired", "platform_refused")
_NO_ANSWER = ("down", "silent", "unknown")
_GUEST_FAULTS = ("internal_error", "engine_failed")
_SEE_STATUS = "See `otro fleet status` and `otro doctor`."


@dataclass
class Rollout:
    fleet: Fleet
    operator_key: Ed25519PrivateKey
    # The replicas that tenants rely on, each as it runs now.
    serving: dict[str, Revision] = field(default_factory=dict)
    _upgrading: set[str] = field(default_factory=set)
    _update_balancers: Callable[[], None] = lambda: None

    def run(
        self,
        wanted: Mapping[str, Revision],
        found: Mapping[str, Machine],
        update_balancers: Callable[[], None],
    ) -> None:
        self._update_balancers = update_balancers
        before = {name: machine.record.good for name, machine in found.items()}
        present = {name: machine.record.current for name, machine in found.items()}
        # One without a record may run all the same, unless another is at its address.
        taken = {revision.operator_url for revision in present.values()}
        present = {n: r for n, r in wanted.items() if r.operator_url not in taken} | present
        states = self._states(present.values())
        self.serving = {name: r for name, r in present.items() if states[name] in _SERVING}

        kept = [
            revision
            for name, revision in wanted.items()
            if name in found and found[name].running and present[name] == before[name] == revision
        ]
        changing = [revision for revision in wanted.values() if revision not in kept]
        leaving = [revision for name, revision in present.items() if name not in wanted]
        # They make room first, unless no other replica would serve meanwhile.
        others_serve, urls = self.serving.keys() & wanted, {r.operator_url for r in changing}
        first = [revision for revision in leaving if others_serve or revision.operator_url in urls]
        self.retire(first)
        for revision in kept:
            self.await_guest(revision)
            self.resume(revision)
            self._enlist(revision)

        # A keeper may have brought one back meanwhile.
        states = self._states(present[name] for name in _names(changing) if name in present)
        self.serving |= {name: present[name] for name in states if states[name] in _SERVING}
        outdated = [revision for revision in changing if states.get(revision.replica) in _SERVING]
        idle = [revision for revision in changing if revision not in outdated]
        self._upgrading, touched = set(_names(outdated)), list[Revision]()
        # These serve no one, so they go first and together. That also adds capacity.
        if idle:
            with self._rolling_back(touched, before):
                step(f"Starting {', '.join(_names(idle))}")
                with self.drained([present[n] for n in _names(idle) if n in present]):
                    touched += idle
                    self.boot(idle)
                for revision in idle:
                    self._prove(revision)
        update_balancers()
        if last := [revision for revision in leaving if revision not in first]:
            for revision in idle:
                self._await_rotation(revision, True)
            self.retire(last)
            update_balancers()

        if outdated and len(wanted) == 1:
            say("There is one replica, so the service is down while it restarts.")
        for index, revision in enumerate(outdated):
            step(f"Upgrading {revision.replica}")
            self._await_others(revision, self.fleet.inventory.settings.boot_seconds)
            with self._rolling_back(touched, before):
                with self.drained([present[revision.replica]]):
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

    def retire(self, revisions: list[Revision], *, failed: bool = False) -> None:
        if revisions:
            step(f"Removing {', '.join(_names(revisions))}")
            self.fleet.changes += 1
            with self.drained(revisions, failed=failed):
                by_host = _by_host(revisions).items()
                self.fleet.call({host: Request(retire=_names(own)) for host, own in by_host})
            # One that an upgrade took out, and has no record to go back to, still counts as out.
            for name in set(_names(revisions)) - self._upgrading:
                self.serving.pop(name, None)

    def restore(self, tried: Revision, good: Revision | None) -> None:
        """The earlier revision is admitted whatever it proves now, as it was before."""
        if good is None:
            self.retire([tried], failed=True)
            return
        step(f"Putting {good.replica} back on {good.release}")
        with self.drained([tried], failed=True):
            self.boot([good], admit=True)
        self.await_guest(good)
        self.resume(good)
        self._enlist(good)
        self._await_rotation(good, True)
        self.fleet.attest(good)
        say(f"{good.replica} serves {good.release} again")

    @contextmanager
    def drained(self, revisions: list[Revision], *, failed: bool = False) -> Iterator[None]:
        """Enters once their answers have ended. If the block fails, they return to service.

        One that has `failed` its trial may be silent, as long as no balancer uses it.
        """
        states = self._states(revisions, failed=failed)
        serving = [r for r in revisions if states[r.replica] in (*_SERVING, "draining")]
        try:
            for revision in serving:
                self._order(revision, draining=True)
            deadline = time.monotonic() + self.fleet.inventory.settings.drain_seconds
            for revision in serving:
                with progress(f"Draining {revision.replica}", lambda: "it is still answering"):
                    self._await_rotation(revision, False)
                    while not self._is_quiet(revision):
                        if time.monotonic() > deadline:
                            say(f"otro_drain_seconds have passed. {revision.replica} may be busy.")
                            break
                        time.sleep(POLL_SECONDS)
            yield
        except BaseException:
            for revision in (r for r in serving if states[r.replica] != "draining"):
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
        started = asked = told = time.monotonic()
        shown: set[str] = set()
        while True:
            with suppress(UnavailableError):
                if port.status().collateral_expires:
                    return
            is_late = time.monotonic() - started > self.fleet.inventory.settings.boot_seconds
            if is_late or port.state() == "down" or time.monotonic() - asked > CONSOLE_SECONDS:
                machine, asked = self._machine(revision), time.monotonic()
                if asked - told > CONSOLE_SECONDS:
                    say(f"{name}: starting for {asked - started:.0f} s")
                    told = asked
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
                        if self._may_serve(revision):
                            self._await_others(revision, READY_SECONDS)
                        self.restore(revision, good)
                    except AdvisedError as failure:
                        complain(failure, f"Rolling back {revision.replica}")
            raise

    def _states(self, revisions: Iterable[Revision], *, failed: bool = False) -> dict[str, str]:
        """Raises if one does not answer, unless its host is sure that it serves no one."""
        ports = [(revision, OperatorPort(revision.operator_url)) for revision in revisions]
        with ThreadPoolExecutor(32) as pool:
            states = dict(pool.map(lambda pair: (pair[0].replica, pair[1].state()), ports))
        mute = [revision for revision, _ in ports if states[revision.replica] in _NO_ANSWER]
        replies = self.fleet.ask(_by_host(mute))
        unknown = [r for r in mute if r.replica in replies[r.host].may_serve]
        if unknown := [r for r in unknown if not failed or self._is_in_rotation(r)]:
            raise UnavailableError(
                f"{', '.join(_names(unknown))} may be serving, but can't be asked or drained",
                f"Check that this machine reaches {', '.join(r.operator_url for r in unknown[:3])}."
                " If a guest hangs, its keeper restarts it within minutes.",
            )
        return states

    def _may_serve(self, revision: Revision) -> bool:
        if (state := OperatorPort(revision.operator_url).state()) in _NO_ANSWER:
            return revision.replica in self.fleet.ask([revision.host])[revision.host].may_serve
        return state in _SERVING

    def _is_quiet(self, revision: Revision) -> bool:
        try:
            status = OperatorPort(revision.operator_url).status()
        except UnavailableError:
            return not self._may_serve(revision)
        if not status.draining and status.tenants_serial:
            self._order(revision, draining=True)  # Its keeper has restarted it meanwhile.
            return False
        return status.quiet_seconds >= QUIET_SECONDS

    def _is_in_rotation(self, revision: Revision) -> bool:
        for balancer in self.fleet.inventory.balancers:
            with suppress(ToolError):
                if self.fleet.in_rotation(balancer).get(revision.replica):
                    return True
        return False

    def _await_others(self, revision: Revision, seconds: float) -> None:
        """Another may have crashed since the rollout began."""
        deadline = time.monotonic() + seconds
        for name, other in self.serving.items():
            port = OperatorPort(other.operator_url)
            if name != revision.replica and port.state() not in _SERVING:
                with progress(f"Waiting for {name} to serve again", port.state):
                    while port.state() not in _SERVING:
                        if time.monotonic() > deadline:
                            detail = f"{revision.replica} stays as it is, since {name} is out"
                            raise UnavailableError(detail, f"{_SEE_STATUS} Then deploy again.")
                        time.sleep(POLL_SECONDS)
                return self._await_others(revision, deadline - time.monotonic())
        return None

    def _enlist(self, revision: Revision) -> None:
        old = self.serving.get(revision.replica, revision)
        self.serving[revision.replica] = revision
        if old.operator_url != revision.operator_url:
            self._update_balancers()

    def _prove(self, revision: Revision) -> None:
        self.await_guest(revision)
        self.fleet.attest(revision)
        say(f"{revision.replica} passed attestation")
        self.fleet.call({revision.host: Request(admit=(revision.replica,))})
        self.resume(revision)
        self._enlist(revision)

    def _watch_canary(self, revision: Revision) -> None:
        seconds = self.fleet.inventory.settings.canary_seconds
        with progress(f"Watching {revision.replica} as the canary for {seconds} s"):
            self._outlast(revision, seconds)

    def _outlast(self, revision: Revision, seconds: int) -> None:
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
            except ToolError:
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
        if not (machine := self.fleet.machines([revision.host]).get(revision.replica)):
            raise UnavailableError(f"the record of {revision.replica} is damaged", "Deploy again.")
        return machine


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
