"""A bundle to send to whoever helps. It holds only what is listed here, and nothing of tenants."""

import io
import json
import tarfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from otro_base import files
from otro_base.errors import UnavailableError
from otro_provisioning import doctor, status
from otro_provisioning.fleet import Fleet
from otro_provisioning.host.messages import Request
from otro_provisioning.operator_port import OperatorPort


def write_bundle(fleet: Fleet, path: Path, tenants_serial: int | None) -> list[str]:
    """Returns the names of its members."""
    replies, _ = fleet.try_to_call(dict.fromkeys(fleet.inventory.hosts, Request()))
    machines = {name: m for reply in replies.values() for name, m in reply.machines.items()}
    survey = asdict(status.survey(fleet, tenants_serial))
    members = {"status.json": json.dumps(survey, indent=1, default=str)}
    if not machines or not all(m.record.current.simulated for m in machines.values()):
        findings = doctor.examine_fleet(fleet, list(fleet.inventory.hosts))
        members["doctor.json"] = json.dumps(doctor.as_json(findings), indent=1)
    for name, machine in machines.items():
        revision = machine.record.current
        members[f"{name}/domain.xml"] = revision.xml
        members[f"{name}/configuration.json"] = revision.configuration.to_bytes().decode()
        members[f"{name}/console.txt"] = "\n".join(machine.console)
        with suppress(UnavailableError):
            lines = OperatorPort(revision.operator_url).get("metrics").decode().splitlines()
            members[f"{name}/metrics.txt"] = "\n".join(x for x in lines if 'tenant="' not in x)

    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, text in members.items():
            data, entry = f"{text}\n".encode(), tarfile.TarInfo(f"otro-support/{name}")
            entry.size, entry.mtime = len(data), int(time.time())
            archive.addfile(entry, io.BytesIO(data))
    files.write(path, buffer.getvalue())
    return list(members)
