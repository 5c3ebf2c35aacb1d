"""`make deploy` and `make undeploy`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import typer
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from otro_attestation.policy import Policy
from otro_base import files, keys
from otro_base.errors import RefusedError, UnavailableError, UsageError
from otro_client.operator import tenants_file
from otro_client.operator.replicas import hand_in
from otro_provisioning import doctor, hosts, usage
from otro_provisioning.fleet import Fleet, say, step
from otro_provisioning.host.messages import Machine, Request
from otro_provisioning.operator_port import OperatorPort
from otro_provisioning.playbooks import require_no_failures
from otro_provisioning.rollout import Rollout
from otro_provisioning.shipment import Shipment


@dataclass(frozen=True)
class Operator:
    """The files of `otro tenants`."""

    tenants: Path
    key_file: Path

    @property
    def key(self) -> Ed25519PrivateKey:
        return keys.load(self.key_file, "Restore it or, for a new fleet, run `otro tenants init`.")

    @property
    def public_key(self) -> bytes:
        return self.key.public_key().public_bytes_raw()

    @property
    def signed_tenants(self) -> Path:
        return tenants_file.signed_path(self.tenants)


def deploy(fleet: Fleet, operator: Operator, shipment: Shipment) -> None:
    inventory = fleet.inventory
    shipment.require_deployable(inventory)
    wanted = shipment.revisions(inventory)
    found = stage(fleet, operator, shipment, list(inventory.hosts))

    Rollout(fleet, operator.key).run(wanted, found, partial(hosts.balance, fleet))

    step("Verifying each replica as a tenant would")
    document, signed = tenants_file.sign(operator.tenants, operator.key)
    for name, revision in wanted.items():
        hand_in(revision.operator_url, signed, document.serial)
        verified = fleet.attest(revision)
        label = ", SIMULATED" if verified.simulated else ""
        say(f"{name}: {revision.release}, TCB {verified.tcb_status}{label}")
    for name, balancer in inventory.balancers.items():
        fleet.attest(next(iter(wanted.values())), f"https://{balancer.address}:{balancer.port}")
        say(f"The balancer on {name} passes TLS through")
    fleet.call(dict.fromkeys(inventory.hosts, Request(prune=True)))
    _write_scrape_targets(fleet)


def stage(
    fleet: Fleet, operator: Operator, shipment: Shipment, names: Sequence[str]
) -> dict[str, Machine]:
    """Everything short of touching a guest. Returns what these hosts run now."""
    document, _ = tenants_file.sign(operator.tenants, operator.key)
    if document.serial < (lowest := shipment.configuration.minimum_tenants_version):
        remedy = f"Lower it, or run `otro tenants apply --sign-only --serial {lowest}`."
        raise UsageError("otro_minimum_tenants_version is above the tenants' serial", remedy)
    if policy := fleet.inventory.settings.policy:
        Policy.load(policy)

    step(f"Preparing {', '.join(names)}")
    hosts.prepare(fleet, names, confidential=not shipment.is_rehearsal)
    if not shipment.is_rehearsal:
        findings = doctor.examine_fleet(fleet, names)
        if sick := {host: own for host, own in findings.items() if doctor.has_failure(own)}:
            doctor.show(sick)
            detail = f"{', '.join(sick)} can't run confidential guests yet"
            raise UnavailableError(detail, "No guest was touched. Follow the remedies above.")
    found = fleet.machines(names)
    _require_own(found, operator)

    step("Shipping the image, the model and the tenants")
    hosts.ship(fleet, names, shipment, operator.signed_tenants)
    return found


def apply_tenants(fleet: Fleet, operator: Operator) -> None:
    """To the guests first, which is immediate, and then to the hosts, for later boots."""
    document, signed = tenants_file.sign(operator.tenants, operator.key)
    missed = {}
    for replica in fleet.inventory.replicas:
        port = OperatorPort(replica.operator_url)
        try:
            # A guest with no tenants may not have passed attestation, which its keeper knows.
            if port.state() in ("down", "no_collateral") or not port.status().tenants_serial:
                say(f"{replica.name} is not serving. Its keeper will hand the tenants in.")
            else:
                hand_in(port.url, signed, document.serial)
                say(f"{replica.name} holds serial {document.serial}")
        except UnavailableError as error:
            missed[replica.name] = error.detail
        except RefusedError as error:
            missed[replica.name] = f"{error.detail}. {error.remedy}"
    values = {"supplies": hosts.supplies(fleet, operator.signed_tenants)}
    outcome = fleet.try_to_play("supply", dict.fromkeys(fleet.inventory.hosts, values))
    if missed := missed | dict(outcome.failures):
        causes = "\n".join(f"  {name}: {cause}" for name, cause in missed.items())
        raise UnavailableError(
            f"serial {document.serial} did not reach {', '.join(missed)}",
            f"{causes}\nThey admit the old keys until their keeper reaches a replica that has it. "
            "Apply again once they are back.",
        )
    typer.echo(f"Applied serial {document.serial}. Tenants: {len(document.tenants)}.")


def undeploy(fleet: Fleet, operator: Operator, names: Sequence[str]) -> None:
    """With every host, the balancers go too. Usage is collected first."""
    inventory = fleet.inventory
    found = fleet.machines(names)
    is_all = set(names) == set(inventory.hosts)
    if is_all:
        step("Stopping the guests")
        retiring = {
            host: Request(
                retire=tuple(n for n, m in found.items() if m.record.current.host == host)
            )
            for host in names
        }
        fleet.call(retiring)
    else:
        Rollout(fleet, operator.key).retire([m.record.current for m in found.values()])
    require_no_failures(usage.collect(fleet, names))

    step("Removing the daemons and files")
    balancers = list(inventory.balancers) if is_all else []
    inputs = {
        name: {"daemons": ["keeper"] * (name in names) + ["balancer"] * (name in balancers)}
        for name in dict.fromkeys([*names, *balancers])
    }
    fleet.play("remove", inputs)


def _require_own(found: Mapping[str, Machine], operator: Operator) -> None:
    for name, machine in found.items():
        if machine.record.current.configuration.operator_key != operator.public_key:
            raise UsageError(
                f"{name} was deployed with another operator's key than {operator.key_file}",
                "Restore that key and its tenants files or, to start afresh, run `make undeploy`.",
            )


def _write_scrape_targets(fleet: Fleet) -> None:
    """For Prometheus's file_sd_configs."""
    targets = [
        {
            "targets": [f"{replica.host.address}:{replica.operator_port}"],
            "labels": {"otro": "replica", "replica": replica.name},
        }
        for replica in fleet.inventory.replicas
    ] + [
        {"targets": [f"{host.address}:{host.stats_port}"], "labels": {"otro": "balancer"}}
        for host in fleet.inventory.balancers.values()
    ]
    files.write(fleet.state / "targets.json", json.dumps(targets, indent=1).encode() + b"\n")
