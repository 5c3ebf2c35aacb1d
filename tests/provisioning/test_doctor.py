import json

import pytest

from otro_provisioning import doctor, probe
from otro_provisioning.doctor import GuestView
from tests.provisioning.fake_host import DEVICE, GPU
from tests.provisioning.site import otro

KVM_OFF = {"sys/module/kvm_intel/parameters/tdx": "N\n"}
OLD_MODULE = "[9.1] virt/tdx: frame pointer (RBP) clobber bug present, upgrade TDX module\n"
IN_USE = {"proc/7/cmdline": f'/usr/bin/qemu-system-x86_64\0-device\0{{"host":"{GPU}"}}'}


def faults(findings):
    return {f.component: f"{f.detail}. {f.remedy}" for f in findings if f.verdict == "fail"}


def test_a_healthy_host_passes_and_its_firmware_is_unknown_until_a_guest_runs(host):
    findings = host.findings()
    assert [(f.verdict, f.component) for f in findings if f.verdict != "ok"] == [
        ("warn", "GPU firmware")
    ]
    assert ("ok", "TDX module", "TDX module version: 1.5.24", None) in findings


@pytest.mark.parametrize(
    ("change", "component", "words"),
    [
        ({"dev/sgx_provision": None}, "SGX", "In the BIOS, enable SGX"),
        ({"proc/cmdline": "ro intel_iommu=on"}, "Kernel", "without kvm_intel.tdx=1 nohibernate"),
        (KVM_OFF | {"dmesg": OLD_MODULE}, "TDX module", "upgrade TDX module. Update the BIOS"),
        (KVM_OFF, "TDX module", "KVM has not started it"),
        ({"sys/kernel/iommu_groups/0": None}, "IOMMU", "enable VT-d"),
        ({"domcapabilities": "<tdx supported='no'/>"}, "libvirt", "offers no TDX"),
        ({"etc/sgx_default_qcnl.conf": None}, "PCCS", "names no PCCS"),
        ({"proc/meminfo": f"MemTotal: {127 << 20} kB"}, "Memory", "need 128 of 127 GiB"),
        ({f"{DEVICE}/device": "0x20b0"}, "GPU", "no H100 or H200"),
        ({f"{DEVICE}/vendor": "0x8086"}, "GPU", "Correct otro_gpus"),
        ({"CC": "off"}, "GPU mode", "CC off. Run `otro fleet prepare --reset-gpus`"),
        ({"CC": "devtools"}, "GPU mode", "CC devtools"),
        ({"CC": "off", "PPCIe": "on"}, "GPU mode", "multi-GPU"),
        ({probe.GPU_TOOL: None}, "GPU mode", "can't read the mode"),
        (lambda host: host.bind("nouveau"), "GPU driver", "nouveau. Run `otro fleet prepare --"),
        (lambda host: host.set_register(0xCE, 1 << 27), "BIOS", "pre-production"),
        (lambda host: host.register(0, 0), "Registration", "not registered. Run"),
        (lambda host: host.register(1, 0x87), "Registration", "error 0x87"),
        (lambda host: host.quote_service.close(), "Quote service", "Connection refused"),
        (lambda host: host.pccs.routes.clear(), "PCCS", "404"),
    ],
)
def test_each_fault_is_named_alone_with_its_remedy(host, change, component, words):
    change(host) if callable(change) else host.write(change)
    found = faults(host.findings())
    assert list(found) == [component]
    assert words in found[component]


@pytest.mark.parametrize(
    ("register", "value", "words"),
    [(0x982, 1, "(TME) and TME-MT."), (0x1401, 0, "SEAM loader."), (0x87, 63, "above zero.")],
)
def test_the_bios_setting_that_keeps_tdx_off_is_named(host, register, value, words):
    host.write(KVM_OFF)
    host.set_register(register, value)
    remedy = faults(host.findings())["BIOS"]
    assert words in remedy
    assert ";" not in remedy


@pytest.mark.parametrize(
    ("guest", "components"),
    [
        (None, []),
        (GuestView("96.00.74.00.1C", "on", "ready"), []),
        (GuestView("96.00.30.00.01", "on", "ready"), ["GPU firmware"]),
        (GuestView("96.00.74.00.1C", "on", "no_evidence"), ["Quote service"]),
    ],
)
def test_a_gpu_that_a_guest_holds_is_judged_by_the_guest_alone(host, guest, components):
    host.write(IN_USE | {"CC": "off"})
    assert list(faults(host.findings(guest))) == components


def test_the_command_exits_with_the_verdict(host, folder, monkeypatch):
    read = probe.probe
    monkeypatch.setattr(probe, "probe", lambda _, gpus: read(host.root, gpus))
    assert f"{GPU} has CC on" in otro("doctor").stdout
    host.write({"CC": "off"})
    (findings,) = json.loads(otro("doctor", "--json", status=1).stdout)["hosts"].values()
    assert list(faults(doctor.Finding(**finding) for finding in findings)) == ["GPU mode"]
