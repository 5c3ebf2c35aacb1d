"""The fleet, as Ansible's inventory describes it. docs/inventory.md explains each setting."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    StrictInt,
    StringConstraints,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from otro_base.errors import UsageError
from otro_base.schema import Document, Name, describe
from otro_protocol.configuration import TokenizerBudget
from otro_provisioning import playbooks

HOSTS, BALANCERS = "otro_hosts", "otro_balancers"
MAX_HOSTS = 256

_REMEDY = "Correct the inventory. docs/inventory.md lists its settings."
_HOST_NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"

D = TypeVar("D", bound=Document)


def _pci_address(value: object) -> str:
    """Without quotes, YAML reads 17:00.0 as a number in base 60."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if not (match := re.fullmatch(r"(?:0{3,7}([0-9a-f]):)?([0-9a-f]{2}):00\.0", text)):
        raise ValueError('expected a PCI address in quotes, such as "0000:17:00.0"')
    return f"000{match[1] or 0}:{match[2]}:00.0"


def _ipv4(value: object) -> str:
    try:
        return str(IPv4Address(str(value).strip()))
    except ValueError:
        raise ValueError("expected an IPv4 address") from None


def _expected(words: str) -> WrapValidator:
    """Says what is wanted in words, in place of a pattern."""

    def validate(value: object, check: ValidatorFunctionWrapHandler) -> object:
        try:
            return check(value.strip() if isinstance(value, str) else value)
        except ValidationError:
            raise ValueError(f"expected {words}") from None

    return WrapValidator(validate)


Address = Annotated[str, BeforeValidator(_ipv4)]
Port = Annotated[int, Field(ge=1, le=65535)]
Seconds = Annotated[int, Field(ge=0, le=86400)]
Url = Annotated[
    str,
    StringConstraints(pattern=r"^https?://[A-Za-z0-9._:/~-]+$"),
    _expected("an address that begins with https:// or http://"),
]
ShapeName = Annotated[
    str,
    StringConstraints(pattern=f"^{_HOST_NAME}$"),
    _expected("a name of letters, digits, dots, - and _"),
]
MachineType = Annotated[
    str,
    StringConstraints(pattern=r"^(q35|pc-q35-[a-z0-9.-]+)$"),
    _expected("a version of q35, such as pc-q35-10.1"),
]
TenantUrl = Annotated[
    str,
    StringConstraints(pattern=r"^https://[A-Za-z0-9.-]+(:[0-9]{1,5})?/?$"),
    _expected("https:// and a host with no path, such as https://llm.example.com:8443"),
]
Folder = Annotated[
    str,
    StringConstraints(pattern=r"^(/[\w.+-]+)+$"),
    _expected("a path without spaces, such as /var/lib/otro"),
]


class VmShape(Document):
    memory_gib: Annotated[StrictInt, Field(ge=3, le=4096)]
    vcpus: Annotated[StrictInt, Field(ge=1, le=255)]
    # A version, so that an update of QEMU leaves the ACPI tables as they were recorded.
    machine: MachineType = "pc-q35-10.1"


class Settings(Document):
    """The same for every host. Paths are relative to the working directory."""

    url: TenantUrl
    model_name: Annotated[Name, _expected("a name without spaces, in ASCII, such as Qwen3-8B")]
    model_volume: Path = Path("dist/model.img")
    context_length: Annotated[StrictInt, Field(ge=2, lt=2**31)] | None = None
    tokenizer: TokenizerBudget | None = TokenizerBudget()
    minimum_tenants_version: Annotated[StrictInt, Field(ge=0)] = 0
    shapes: Mapping[ShapeName, VmShape] = {"h100-128g": VmShape(memory_gib=128, vcpus=16)}
    policy: Path | None = None
    pccs_url: Url | None = None
    pccs_ca: Path | None = None
    rim_url: Url | None = None
    ocsp_url: Url | None = None
    offline: bool = False
    boot_seconds: Seconds = 1800
    drain_seconds: Seconds = 600
    canary_seconds: Seconds = 120


class Host(Document):
    address: Address
    folder: Folder = "/var/lib/otro"
    # If false, nothing is installed, and the daemons run from this Python without systemd.
    managed: bool = True

    gpus: Annotated[
        tuple[Annotated[str, BeforeValidator(_pci_address)], ...], Field(max_length=16)
    ] = ()
    shape: ShapeName = "h100-128g"
    first_port: Annotated[int, Field(ge=1024, le=65000)] = 20000
    libvirt: Literal["qemu:///system", "qemu:///session"] = "qemu:///system"

    listen: Address = "0.0.0.0"
    port: Port = 8443
    stats_port: Port = 8404
    connections_per_address: Annotated[int, Field(ge=1, le=100_000)] = 2048


@dataclass(frozen=True)
class Replica:
    """Its name and ports follow from its GPU's bus, so they outlast changes to the other GPUs."""

    host_name: str
    host: Host
    gpu: str

    @property
    def slot(self) -> int:
        return int(self.gpu[:7].replace(":", ""), 16)

    @property
    def name(self) -> str:
        return f"{self.host_name}-{self.slot:02x}"

    @property
    def tenant_port(self) -> int:
        return self.host.first_port + 2 * self.slot

    @property
    def operator_port(self) -> int:
        return self.tenant_port + 1

    @property
    def tenant_url(self) -> str:
        return f"https://{self.host.address}:{self.tenant_port}"

    @property
    def operator_url(self) -> str:
        return f"http://{self.host.address}:{self.operator_port}"


@dataclass(frozen=True)
class Inventory:
    path: Path
    settings: Settings
    hosts: Mapping[str, Host]
    balancers: Mapping[str, Host]

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(path, playbooks.list_inventory(path))

    @classmethod
    def parse(cls, path: Path, listing: Mapping[str, Any]) -> Self:
        """`listing` is what `ansible-inventory --list` prints."""
        groups = {group: _members(listing, group) for group in (HOSTS, BALANCERS)}
        for group, names in groups.items():
            if not 0 < len(names) <= MAX_HOSTS:
                raise UsageError(f"{path}: {group} needs 1 to {MAX_HOSTS} hosts", _REMEDY)
        machines, settings = {}, {}
        for name in dict.fromkeys(groups[HOSTS] + groups[BALANCERS]):
            if not re.fullmatch(_HOST_NAME, name):
                raise UsageError(f"{path}: {name!r} is not a host name", _REMEDY)
            variables = listing["_meta"]["hostvars"].get(name, {})
            own = _own_variables(variables, f"{path}: {name}")
            own.setdefault("address", variables.get("ansible_host", name))
            shared = {key: own.pop(key) for key in Settings.model_fields if key in own}
            machines[name] = _validate(Host, own, f"{path}: {name}")
            settings[name] = _validate(Settings, shared, f"{path}: {name}")
        first, *others = settings.values()
        for key, value in first:
            if any(getattr(other, key) != value for other in others):
                remedy = "Set it once, in the vars of the group `all`."
                raise UsageError(f"{path}: otro_{key} differs between hosts", remedy)
        hosts, balancers = ({name: machines[name] for name in names} for names in groups.values())
        inventory = cls(path, first, hosts, balancers)
        inventory._check()
        return inventory

    @property
    def replicas(self) -> list[Replica]:
        return [Replica(name, host, gpu) for name, host in self.hosts.items() for gpu in host.gpus]

    def choose(self, names: list[str] | None) -> list[str]:
        """These hosts, or else all."""
        for name in names or ():
            if name not in self.hosts:
                remedy = f"The hosts are {', '.join(self.hosts)}."
                raise UsageError(f"{self.path} has no host {name!r}", remedy)
        return list(dict.fromkeys(names or self.hosts))

    def _check(self) -> None:
        for name, host in self.hosts.items():
            if not host.gpus:
                remedy = "List their addresses, which `lspci -D -d 10de:` shows on the host."
                raise UsageError(f"{self.path}: {name} has no otro_gpus", remedy)
            if host.shape not in self.settings.shapes:
                raise UsageError(f"{self.path}: otro_shapes has no {host.shape!r}", _REMEDY)
        owners: dict[str, str] = {}
        for replica in self.replicas:
            if replica.operator_port > 65535:
                raise UsageError(f"{self.path}: otro_first_port is too high", _REMEDY)
            if other := owners.get(replica.tenant_url):
                detail = f"{replica.name} and {other} have the same address and GPU"
                raise UsageError(f"{self.path}: {detail}", _REMEDY)
            owners[replica.tenant_url] = replica.name


def _members(listing: Mapping[str, Any], group: str) -> list[str]:
    entry = listing.get(group, {})
    nested = (name for child in entry.get("children", ()) for name in _members(listing, child))
    return list(dict.fromkeys([*entry.get("hosts", ()), *nested]))


def _own_variables(variables: Mapping[str, Any], subject: str) -> dict[str, Any]:
    """Without their prefix. Hyphens and capitals don't matter, and a near miss is an error."""
    own: dict[str, Any] = {}
    known = [f"otro_{setting}" for setting in (*Settings.model_fields, *Host.model_fields)]
    for written, value in variables.items():
        key = re.sub(r"[\W_]+", "_", written.lower()).strip("_")
        if key.startswith("otro_"):
            if own.setdefault(key.removeprefix("otro_"), value) != value:
                raise UsageError(
                    f"{subject}: {key} is spelled in two ways, with two values", _REMEDY
                )
        elif meant := difflib.get_close_matches(key, known, 1, cutoff=0.88):
            raise UsageError(f"{subject}: {written} is no setting", f"Did you mean {meant[0]}?")
    return own


def _validate(kind: type[D], values: Mapping[str, Any], subject: str) -> D:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = "; ".join(f"otro_{problem}" for problem in describe(error).split("; "))
        problems = problems.replace("a valid tuple", "a list in [brackets]")
        raise UsageError(f"{subject}: {problems}", _REMEDY) from error
