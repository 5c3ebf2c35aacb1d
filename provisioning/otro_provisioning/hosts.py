"""The inputs of the playbooks that set hosts up, and that ship files to them."""

import io
import os
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

import otro_attestation
import otro_base
import otro_protocol
from otro_attestation.collateral.cache import Cache
from otro_base import files
from otro_base.errors import UsageError
from otro_provisioning.fleet import Fleet
from otro_provisioning.host.messages import KeeperSettings, Vendors
from otro_provisioning.shipment import Shipment

_HERE = Path(__file__).parent


def prepare(
    fleet: Fleet,
    hosts: Sequence[str],
    *,
    confidential: bool,
    reboot: bool = False,
    reset_gpus: bool = False,
) -> None:
    settings = fleet.inventory.settings
    if confidential and not settings.pccs_url:
        remedy = "The quote service gets its certificates there. docs/operator.md explains it."
        raise UsageError(f"{fleet.inventory.path} has no otro_pccs_url", remedy)
    files.write(agent := fleet.state / "agent.zip", _agent())
    values = {
        "confidential": confidential,
        "reboot": reboot,
        "reset_gpus": reset_gpus,
        "pccs_url": (settings.pccs_url or "").partition("/sgx/")[0].rstrip("/"),
        "pccs_ca": files.read_text(settings.pccs_ca, 1 << 16) if settings.pccs_ca else "",
        "agent": agent.absolute(),
        "python": sys.executable,
    }
    fleet.play("prepare", dict.fromkeys(hosts, values))


def ship(fleet: Fleet, hosts: Sequence[str], shipment: Shipment, tenants: Path) -> None:
    inventory = fleet.inventory
    vendors = Vendors(
        pccs=inventory.settings.pccs_url,
        ca_file="/usr/local/share/ca-certificates/otro-pccs.crt"
        if inventory.settings.pccs_ca
        else None,
        rim_url=inventory.settings.rim_url,
        ocsp_url=inventory.settings.ocsp_url,
        nvidia_service_key=os.environ.get("NVIDIA_SERVICE_KEY"),
    )
    keeper = KeeperSettings(
        operator_key=shipment.configuration.operator_key,
        peers=tuple(replica.operator_url for replica in inventory.replicas),
        boot_seconds=inventory.settings.boot_seconds,
        vendors=None if shipment.is_rehearsal or inventory.settings.offline else vendors,
    )
    values = {
        "files": [vars(item) for item in shipment.items.values()],
        "supplies": supplies(fleet, tenants),
        "keeper": keeper.to_bytes().decode(),
    }
    fleet.play("ship", dict.fromkeys(hosts, values))


def supplies(fleet: Fleet, tenants: Path) -> list[dict[str, object]]:
    """The signed tenants and, for a site with no internet, the collateral that was carried in."""
    sources = {"tenants.signed.json": tenants}
    cache = Cache(
        Path(os.environ.get("OTRO_COLLATERAL") or "~/.cache/otro/collateral").expanduser()
    )
    if fleet.inventory.settings.offline and cache.machines():
        sources["collateral.json"] = fleet.state / "collateral.json"
        files.write(sources["collateral.json"], cache.export().to_bytes())
    return [{"name": name, "source": path.absolute()} for name, path in sources.items()]


def balance(fleet: Fleet) -> None:
    fleet.play("balance", {name: {"servers": servers(fleet)} for name in fleet.inventory.balancers})


def servers(fleet: Fleet) -> list[dict[str, object]]:
    return [
        {
            "name": replica.name,
            "address": f"{replica.host.address}:{replica.tenant_port}",
            "check_port": replica.operator_port,
        }
        for replica in fleet.inventory.replicas
    ]


def _agent() -> bytes:
    """The hosts' code as a program for Python. The same source gives the same bytes."""
    shared = [Path(package.__path__[0]) for package in (otro_base, otro_protocol, otro_attestation)]
    own = [_HERE / name for name in ("__init__.py", "ledger.py", "operator_port.py")]
    sources = {p.relative_to(folder.parent): p for folder in shared for p in folder.rglob("*.py")}
    sources |= {p.relative_to(_HERE.parent): p for p in (*own, *_HERE.glob("host/*.py"))}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        main = "from otro_provisioning.host.main import main\nmain()\n"
        archive.writestr(zipfile.ZipInfo("__main__.py"), main)
        for name, path in sorted(sources.items()):
            archive.writestr(zipfile.ZipInfo(str(name)), path.read_bytes())
    return buffer.getvalue()
