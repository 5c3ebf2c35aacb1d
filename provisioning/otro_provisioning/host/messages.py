"""What the operator's machine and a host tell each other, and what the host stores."""

from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from otro_base.schema import Base64, Bytes32, Document, Sha256
from otro_protocol.configuration import Configuration
from otro_provisioning.ledger import Row


class Revision(Document):
    """One way to boot one replica. The XML names each file by its hash."""

    host: str
    replica: str
    xml: str
    files: tuple[str, ...]
    release: str
    release_digest: Sha256
    configuration: Configuration
    simulated: bool
    tenant_url: str
    operator_url: str


class ReplicaState(Document):
    version: Literal[1] = 1
    current: Revision
    # The last revision that passed attestation here.
    good: Revision | None = None

    @property
    def is_admitted(self) -> bool:
        """Only then does the keeper hand in tenants, which lets the balancer use the guest."""
        return self.current == self.good


class Vendors(Document):
    pccs: str | None = None
    ca_file: str | None = None
    rim_url: str | None = None
    ocsp_url: str | None = None
    nvidia_service_key: str | None = Field(default=None, repr=False)


class KeeperSettings(Document):
    version: Literal[1] = 1
    operator_key: Bytes32
    # The operator port of every replica in the fleet.
    peers: tuple[str, ...]
    boot_seconds: int
    # None: collateral is carried in, and never fetched.
    vendors: Vendors | None


class Request(Document):
    """Carried out in this order."""

    version: Literal[1] = 1
    retire: tuple[str, ...] = ()
    boot: tuple[Revision, ...] = ()
    admit: tuple[str, ...] = ()
    prune: bool = False
    read_acpi: str | None = None
    read_console: str | None = None
    read_usage: bool = False


class Machine(Document):
    record: ReplicaState
    running: bool
    # OTRO's own lines of the present or the last boot.
    console: tuple[str, ...]
    # What the keeper last failed to do for it.
    problem: str | None


class Reply(Document):
    version: Literal[1] = 1
    machines: Mapping[str, Machine] = {}
    keeper_runs: bool = False
    acpi: tuple[Base64, Base64, Base64] | None = None
    console: str = ""
    usage: tuple[Row, ...] = ()
