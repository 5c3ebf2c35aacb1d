"""Judges whether a host can run confidential guests, and says what to do where it can't."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import urlsplit

import typer

from otro_attestation.policy import Policy
from otro_base.errors import AdvisedError
from otro_base.schema import Document
from otro_provisioning import tcb
from otro_provisioning.findings import Finding, check
from otro_provisioning.fleet import Fleet
from otro_provisioning.operator_port import OperatorPort

KERNEL_OPTIONS = ("kvm_intel.tdx=1", "nohibernate", "intel_iommu=on")
# The first with which NVIDIA supports confidential computing.
MINIMUM_VBIOS = "96.00.5E.00.00"

_H100_OR_H200 = re.compile(r"0x23(13|21|3[0156789bd])")
_PREPARE = "Run `otro fleet prepare`."
_REBOOT = "Run `otro fleet prepare --reboot`."
_RESET = "Run `otro fleet prepare --reset-gpus`."
_UPDATE_GPU = "Install the current GPU firmware from your server's maker."


class Gpu(Document):
    device: str
    driver: str | None
    in_use: bool
    cc: str | None
    ppcie: str | None


class HostState(Document):
    """What probe.py prints."""

    command_line: tuple[str, ...]
    memory_gib: int
    bios: Mapping[str, int | None]
    sgx: bool
    tdx_log: tuple[str, ...]
    kvm_tdx: bool
    iommu: bool
    iommufd: bool
    libvirt_tdx: bool
    libvirt_iommufd: bool
    vfio_type1: bool
    registration: Mapping[str, int] | None
    quote_service_error: str | None
    pccs_error: str | None
    pccs_on_loopback: bool = False
    gpus: Mapping[str, Gpu | None]


class GuestView(NamedTuple):
    """What only the guest that holds a GPU can read from it."""

    vbios: str
    cc: str
    state: str


def examine_fleet(fleet: Fleet, hosts: Sequence[str]) -> dict[str, list[Finding]]:
    inventory = fleet.inventory
    outcome = fleet.try_to_play("probe", {name: {} for name in hosts})
    states = {name: HostState.model_validate_json(text) for name, text in outcome.answers.items()}
    policy = Policy.load(path) if (path := inventory.settings.policy) else Policy()
    findings = {}
    for name in hosts:
        if name in outcome.failures:
            remedy = "Check that Ansible can log in to it and use sudo."
            findings[name] = [Finding("fail", "Access", outcome.failures[name], remedy)]
            continue
        host = inventory.hosts[name]
        replicas = [replica for replica in inventory.replicas if replica.host_name == name]
        guests = {replica.gpu: _ask(replica.operator_url) for replica in replicas}
        needed = inventory.settings.shapes[host.shape].memory_gib * len(host.gpus)
        findings[name] = examine(states[name], guests, needed)
        findings[name].append(
            tcb.examine([r.tenant_url for r in replicas if guests[r.gpu]], policy)
        )
        others = [state for other, state in states.items() if other != name]
        findings[name] += _shared_pccs(states[name], others, inventory.settings.pccs_url)
    return findings


def examine(
    host: HostState, guests: Mapping[str, GuestView | None], memory_gib: int = 0
) -> list[Finding]:
    findings = [*_bios(host), *_kernel(host), *_quotes(host, guests)]
    if memory_gib:
        detail = f"the guests need {memory_gib} of {host.memory_gib} GiB"
        remedy = "Choose a smaller otro_shape, or list fewer GPUs."
        findings.append(check(memory_gib < host.memory_gib, "Memory", detail, detail, remedy))
    if not host.gpus:
        findings.append(Finding("fail", "GPU", "there is no NVIDIA GPU", "Fit an H100 or H200."))
    for address, gpu in host.gpus.items():
        findings += _gpu(address, gpu, guests.get(address))
    return findings


def has_failure(findings: Sequence[Finding]) -> bool:
    return any(finding.verdict == "fail" for finding in findings)


def show(findings: Mapping[str, Sequence[Finding]]) -> None:
    marks = {"ok": ("ok", "green"), "warn": ("WARN", "yellow"), "fail": ("FAIL", "red")}
    for host, own in findings.items():
        typer.secho(host, bold=True)
        for verdict, component, detail, remedy in own:
            mark, colour = marks[verdict]
            typer.echo(f"  {typer.style(mark.ljust(4), fg=colour)}  {component:<14} {detail}")
            if remedy:
                typer.echo(f"{'':23}{remedy}")


def as_json(findings: Mapping[str, Sequence[Finding]]) -> dict[str, object]:
    hosts = {host: [finding._asdict() for finding in own] for host, own in findings.items()}
    return {"version": 1, "hosts": hosts}


def _bios(host: HostState) -> Iterator[Finding]:
    settings = {
        "tme": "enable Memory Encryption (TME) and TME-MT",
        "seam": "enable TDX and its SEAM loader",
        "tdx_keys": "set the TME-MT/TDX key split above zero",
    }
    wrong = [remedy for name, remedy in settings.items() if not host.bios[name]]
    if host.bios["pre_production"]:
        remedy = "Intel does not attest it. Use a production CPU."
        yield Finding("fail", "BIOS", "this is a pre-production CPU", remedy)
    elif all(value is None for value in host.bios.values()) and not host.kvm_tdx:
        remedy = "Run this as root after `modprobe msr`, on a Xeon with TDX."
        yield Finding("fail", "BIOS", "the CPU's registers can't be read", remedy)
    else:
        remedy = f"In the BIOS, {'; '.join(wrong)}. If there is no such setting, update the BIOS."
        yield check(host.kvm_tdx or not wrong, "BIOS", "TDX is on", "TDX is off", remedy)
    remedy = "In the BIOS, enable SGX, whose enclaves sign the quotes."
    yield check(host.sgx, "SGX", "on", "there is no /dev/sgx_provision", remedy)


def _kernel(host: HostState) -> Iterator[Finding]:
    missing = " ".join(option for option in KERNEL_OPTIONS if option not in host.command_line)
    yield check(not missing, "Kernel", "has its options", f"it booted without {missing}", _REBOOT)

    errors = [line for line in host.tdx_log if re.search("failed|upgrade|not loaded", line)]
    versions = [line for line in host.tdx_log if "version" in line]
    if errors and not host.kvm_tdx:
        remedy = "Update the BIOS, or put Intel's current TDX module in EFI/TDX/ and reboot."
        yield Finding("fail", "TDX module", "; ".join(errors[:2]), remedy)
    else:
        good = versions[-1] if versions else "initialised"
        remedy = "Correct what fails above. The host needs Linux 6.16 or newer."
        yield check(host.kvm_tdx, "TDX module", good, "KVM has not started it", remedy)

    if not host.iommu:
        remedy = "In the BIOS, enable VT-d, and boot with intel_iommu=on."
        yield Finding("fail", "IOMMU", "no device has an IOMMU group", remedy)
    elif host.iommufd and host.libvirt_iommufd:
        yield Finding("ok", "IOMMU", "on, with iommufd")
    else:
        good, bad = "on, with VFIO's type 1 container", "vfio_iommu_type1 is not loaded"
        yield check(host.vfio_type1, "IOMMU", good, bad, _PREPARE)

    bad = "it is not running, or offers no TDX guests"
    remedy = f"Correct what fails above. {_PREPARE} TDX needs libvirt 11.6 and QEMU 10.1."
    yield check(host.libvirt_tdx, "libvirt", "offers TDX guests", bad, remedy)


def _quotes(host: HostState, guests: Mapping[str, GuestView | None]) -> Iterator[Finding]:
    status = host.registration or {"done": 0, "error": 0}
    yield check(
        status["done"] and not status["error"],
        "Registration",
        "the platform is registered with Intel",
        "the platform is not registered"
        + (f" (error {status['error']:#x})" * bool(status["error"])),
        f"{_PREPARE} If this remains, read /var/log/mpa_registration.log, or enable SGX Factory "
        "Reset and Auto MP Registration in the BIOS.",
    )
    error = host.quote_service_error
    if not error and any(guest and guest.state == "no_evidence" for guest in guests.values()):
        error = "it listens, but a guest gets no quote"
    remedy = f"{_PREPARE} If this remains, read `journalctl -u qgsd`, and restart qgsd."
    yield check(not error, "Quote service", "listens", str(error), remedy)
    remedy = f"Check otro_pccs_url, otro_pccs_ca, and that the PCCS listens there. {_PREPARE}"
    yield check(not host.pccs_error, "PCCS", "answers", str(host.pccs_error), remedy)


def _shared_pccs(host: HostState, others: Sequence[HostState], url: str | None) -> list[Finding]:
    """Each host may have a PCCS of its own, under a name for loopback."""
    is_own = re.fullmatch(r"localhost|127\.[\d.]+|::1", urlsplit(url or "").hostname or "")
    if not host.pccs_on_loopback or (is_own and not any(other.pccs_error for other in others)):
        return []
    remedy = (
        'Set "hosts" to 0.0.0.0 in /opt/intel/sgx-dcap-pccs/config/default.json, restart pccs, and '
        "give otro_pccs_url this host's address."
    )
    return [
        Finding("warn", "PCCS", "it listens only on loopback, so no other host reaches it", remedy)
    ]


def _gpu(address: str, gpu: Gpu | None, guest: GuestView | None) -> Iterator[Finding]:
    if gpu is None or not _H100_OR_H200.fullmatch(gpu.device):
        remedy = "Correct otro_gpus. `lspci -D -d 10de:` lists the GPUs."
        yield Finding("fail", "GPU", f"there is no H100 or H200 at {address}", remedy)
        return
    yield check(
        gpu.driver == "vfio-pci",
        "GPU driver",
        f"{address} is bound to vfio-pci",
        f"{address} is bound to {gpu.driver or 'no driver'}",
        _RESET if gpu.driver else _PREPARE,
    )
    cc = guest.cc if guest else gpu.cc
    if gpu.ppcie == "on":
        yield Finding("fail", "GPU mode", f"{address} is in multi-GPU (PPCIe) mode", _RESET)
    elif cc:
        yield check(
            cc == "on", "GPU mode", f"{address} has CC on", f"{address} has CC {cc}", _RESET
        )
    elif gpu.in_use:
        yield Finding("warn", "GPU mode", f"a VM holds {address}, and does not answer yet")
    else:
        remedy = f"{_PREPARE} If this remains: {_UPDATE_GPU}"
        yield Finding("fail", "GPU mode", f"NVIDIA's tool can't read the mode of {address}", remedy)

    if guest is None:
        detail = f"only a running guest can read the VBIOS of {address}"
        yield Finding("warn", "GPU firmware", f"{detail}, which must be {MINIMUM_VBIOS} or newer")
    elif guest.vbios.upper() < MINIMUM_VBIOS:
        detail = f"{address} has VBIOS {guest.vbios}, older than {MINIMUM_VBIOS}"
        yield Finding("fail", "GPU firmware", detail, _UPDATE_GPU)
    elif guest.state == "no_collateral":
        detail = f"{address} has VBIOS {guest.vbios}, and no manifest from NVIDIA for it yet"
        remedy = f"`otro fleet status` says why. If NVIDIA has none: {_UPDATE_GPU}"
        yield Finding("warn", "GPU firmware", detail, remedy)
    else:
        yield Finding("ok", "GPU firmware", f"{address} has VBIOS {guest.vbios}")


def _ask(url: str) -> GuestView | None:
    port = OperatorPort(url, 5)
    with suppress(AdvisedError):
        sample = port.sample()
        mode = sample.gpu.mode
        cc = "devtools" if mode.devtools else "on" if mode.confidential else "off"
        return GuestView(sample.device(datetime.now(UTC)).report.vbios_version, cc, port.state())
    return None
