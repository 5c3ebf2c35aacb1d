"""`otro fleet record-shape` tells all that it can of a boot, whatever went wrong in it."""

from pathlib import Path

import pytest

from otro_attestation import simulator
from otro_attestation.boot.log import Event, parse_log, sha384
from otro_attestation.boot.shape import Shape
from otro_attestation.release import Release
from otro_base import files
from otro_base.errors import UnavailableError
from otro_provisioning import shapes
from otro_provisioning.first_boot.measurements import compare_events
from otro_provisioning.first_boot.report import Report
from otro_provisioning.host import main
from otro_provisioning.inventory import VmShape
from tests.provisioning import guest, virsh
from tests.provisioning.local import OPERATOR
from tests.provisioning.site import write_release
from tests.provisioning.test_deploy import gather

SHAPE = Path("shapes/h100-128g.json")


@pytest.fixture
def record(fleet, monkeypatch):
    """On a host that already serves, in the size of the simulator's shape."""
    acpi = tuple(virsh.ACPI[f"etc/{name}"] for name in ("table-loader", "acpi/rsdp", "acpi/tables"))
    monkeypatch.setattr(main, "read_acpi", lambda *_: acpi)
    monkeypatch.setattr(shapes, "stage", lambda *_: fleet.machines(["a"]))
    monkeypatch.setitem(
        fleet.inventory.settings.shapes, "h100-128g", VmShape(memory_gib=4, vcpus=2)
    )

    def record(dist):
        shipment = gather(fleet.inventory, dist)
        for item in shipment.items.values():
            (fleet.hosts["a"].folder / "store" / item.stored).write_bytes(item.source.read_bytes())
        return shapes.record_shape(fleet, OPERATOR, shipment, "a", SHAPE.parent)

    yield record
    assert fleet.releases() == ["one", "one"]


def report():
    return files.load(Report, Path("fleet/first-boot-a.json"))


def verdicts(rows):
    return {row.name: row.verdict for row in rows if row.verdict != "equal"}


def test_a_good_boot_gives_a_shape_and_a_whole_report(record):
    write_release("new", shapes=[])
    assert files.load(Shape, record("new")).acpi == simulator.SHAPE.acpi
    assert not report().failures
    assert not verdicts(report().measurements)
    assert len(report().measurements) == 1 + len(parse_log(report().evidence.boot_log).events)
    details = {finding.component: finding.detail for finding in report().findings}
    assert details["Platform TCB"] == "UpToDate"
    assert "VBIOS" in details["GPU versions"]
    assert report().evidence.gpu.report
    assert report().console == ("otro: serving",), "a crash's registers stay on the host"


def test_it_goes_on_past_a_mismatch(record, monkeypatch):
    read = guest.Domain.read

    def with_another_initrd(domain, path):
        is_on_trial = "release=new" in domain.tree.findtext("os/cmdline")
        return read(domain, path) + b"!" * (is_on_trial and path == "os/initrd")

    monkeypatch.setattr(guest.Domain, "read", with_another_initrd)
    write_release("new", shapes=[])
    with pytest.raises(UnavailableError, match="failed these checks: Measurements"):
        record("new")
    (wrong,) = (row for row in report().measurements if row.name == "RTMR2 initrd")
    assert wrong.predicted == (sha384(simulator.INITRD),)
    assert wrong.measured == sha384(simulator.INITRD + b"!")
    passed = {finding.component for finding in report().findings if finding.verdict == "ok"}
    assert passed >= {"Platform TCB", "GPU signature", "VM shape"}


def test_a_guest_that_stops_early_still_tells_what_was_measured(record):
    with pytest.raises(UnavailableError, match="failed these checks: Start"):
        record("refuses")
    assert guest.REFUSAL in report().console
    assert verdicts(report().measurements) == {
        f"RTMR0 ACPI {name}": "unknown" for name in ("table loader", "root pointer", "tables")
    }
    assert report().measurements[0].name == "MRTD"
    assert not SHAPE.exists()


def test_an_extra_or_missing_event_hides_no_other():
    source, signed = simulator.rehearsal(b"{}")
    release = Release.model_validate_json(signed.manifest)
    steps, events = release.steps(release.shapes[0], b"{}"), list(source.events)
    events.insert(2, Event(0, sha384(b"more"), "QEMU FW CFG".encode("utf-16-le")))
    del events[next(at for at, event in enumerate(events) if event.register == 2)]
    rows = list(compare_events(steps, events))
    assert verdicts(rows) == {
        "RTMR0 another event": "unexpected",
        "RTMR2 command line or configuration": "missing",
    }
    assert rows[2].label == "QEMU FW CFG"
