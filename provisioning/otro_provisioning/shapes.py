"""Records a VM shape from one boot on a host that the operator trusts."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from otro_attestation.boot.shape import Shape
from otro_attestation.bundle import MAX_RECORD_BYTES, Bundle, Record
from otro_attestation.checklist import Checklist
from otro_base import files
from otro_base.errors import RefusedError, UsageError
from otro_base.reasons import Reason
from otro_client.session.handshake import verify_service
from otro_provisioning.deploy import Operator, stage
from otro_provisioning.fleet import Fleet, step
from otro_provisioning.host.messages import Request, Revision
from otro_provisioning.rollout import Rollout
from otro_provisioning.shipment import Shipment

ACPI_FILES = ("table-loader", "rsdp", "tables")

# What a genuine guest in a new shape is refused for. All other checks before it have then held.
_NEW_SHAPE = (Reason.SHAPE_UNKNOWN, Reason.ACPI_UNKNOWN, Reason.BOOT_SEQUENCE)


def record_shape(
    fleet: Fleet, operator: Operator, shipment: Shipment, host: str, output: Path
) -> Path:
    """Borrows the host's first GPU. Returns the shape's file, whose ACPI files lie beside it."""
    replica = next(r for r in fleet.inventory.replicas if r.host_name == host)
    name, size = replica.host.shape, fleet.inventory.settings.shapes[replica.host.shape]
    if (path := output / f"{name}.json").exists():
        raise UsageError(f"{path} exists", "Give the shape a new name, or delete that file.")
    revision = shipment.revision(replica, size)
    machine = stage(fleet, operator, shipment, [host]).get(replica.name)

    step(f"Booting {replica.name} in the shape {name}")
    with _on_trial(
        Rollout(fleet, operator.key), revision, machine.record.good if machine else None
    ):
        boot_log = _quoted_boot_log(fleet, revision)
        step("Reading its ACPI tables from QEMU")
        acpi = fleet.call({host: Request(read_acpi=replica.name)})[host].acpi
        assert acpi
        shape = Shape.record(
            name, memory_mib=size.memory_gib << 10, vcpus=size.vcpus, boot_log=boot_log, acpi=acpi
        )
        for file, data in zip(ACPI_FILES, acpi, strict=True):
            files.write(output / name / file, data)
        files.write(path, shape.to_bytes())
    return path


@contextmanager
def _on_trial(rollout: Rollout, revision: Revision, good: Revision | None) -> Iterator[None]:
    try:
        with rollout.drained([good] if good else []):
            rollout.boot([revision])
        rollout.await_guest(revision)
        yield
    finally:
        rollout.restore(revision, good)


def _quoted_boot_log(fleet: Fleet, revision: Revision) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "record.json")
        try:
            asyncio.run(verify_service(fleet.profile(revision), Checklist(), saved))
        except RefusedError as error:
            if error.reason not in _NEW_SHAPE:
                raise
        record = files.load(Record, saved, MAX_RECORD_BYTES)
    return Bundle.parse(record.bundle, Reason.BUNDLE_MALFORMED).boot_log
