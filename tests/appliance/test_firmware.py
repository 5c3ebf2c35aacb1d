"""What a host can hand the firmware. Debian's general OVMF is the control."""

import re
import subprocess
import time

import pytest

from tests.appliance.emulator import initrd_running
from tests.images.ovmf import debians_ovmf

LOOK = """
echo "TPM logs: $(dmesg | grep -c -e TPMEventLog= -e TPMFinalLog=)"
echo "SMBIOS tables: $(dmesg | grep -c 'SMBIOS.* present')"
cat /sys/bus/pci/devices/0000:01:00.0/resource || true
poweroff -f
"""


@pytest.fixture
def tpm(tmp_path):
    """QEMU's options for an emulated TPM."""
    control = tmp_path / "tpm.socket"
    options = "--tpm2", f"--tpmstate=dir={tmp_path}", f"--ctrl=type=unixio,path={control}"
    with subprocess.Popen(["swtpm", "socket", *options]) as process:
        while not control.exists():
            assert process.poll() is None
            time.sleep(0.1)
        yield (
            *("-chardev", f"socket,id=socket,path={control}"),
            *("-tpmdev", "emulator,id=tpm,chardev=socket", "-device", "tpm-tis,tpmdev=tpm"),
        )
        process.kill()


@pytest.mark.parametrize("ours", [True, False])
def test_linux_finds_no_tpm_and_no_smbios_through_the_firmware(
    boot, rehearsal, tpm, tmp_path, ours
):
    firmware = rehearsal / "firmware.fd" if ours else debians_ovmf(tmp_path / "ovmf")
    initrd = initrd_running(LOOK, rehearsal, tmp_path)
    with boot(firmware=firmware, initrd=initrd, options=tpm) as guest:
        console = guest.last_words()
    assert f"TPM logs: {int(not ours)}" in console
    assert f"SMBIOS tables: {int(not ours)}" in console


@pytest.mark.parametrize(
    ("ours", "mark"),
    [(True, b"MZ"), (True, b"PE\0\0"), (False, b"MZ")],
    ids=["MZ", "PE", "control"],
)
def test_a_kernel_that_is_no_pe_image_does_not_start(boot, rehearsal, tmp_path, ours, mark):
    """It is still a whole bzImage, which the legacy loader starts."""
    firmware = rehearsal / "firmware.fd" if ours else debians_ovmf(tmp_path / "ovmf")
    image = (rehearsal / "kernel").read_bytes().replace(mark, bytes(len(mark)), 1)
    (kernel := tmp_path / "kernel").write_bytes(image)
    initrd = initrd_running("poweroff -f", rehearsal, tmp_path)
    with boot(firmware=firmware, kernel=kernel, initrd=initrd) as guest:
        console = guest.last_words()
    assert ("otro: refused: the kernel is no PE image" in console) is ours
    assert ("The kernel has started" in console) is not ours


def test_an_oversized_initrd_is_refused(boot, tmp_path):
    with (initrd := tmp_path / "initrd").open("wb") as file:
        file.truncate((128 << 20) + 1)
    with boot(initrd=initrd) as guest:
        assert "refused: the host gave no initrd, or one of over 128 MiB" in guest.last_words()


def test_tables_that_name_another_file_of_the_host_are_refused(boot):
    with boot(options=("-device", "vmgenid")) as guest:
        assert "refused: the host's ACPI tables" in guest.last_words()


def test_a_second_program_from_the_host_is_ignored_and_a_large_bar_is_placed(
    boot, rehearsal, tmp_path
):
    """edk2's own loader would start the shim. An H100's memory is a BAR of 128 GiB, and
    emulation's 40 address bits leave room for half of that."""
    options = (
        *("-fw_cfg", "name=etc/boot/shim,string=MZ"),
        *("-cpu", "max,phys-bits=40", "-global", "q35-pcihost.pci-hole64-size=512G"),
        *("-device", "pcie-root-port,id=bridge,chassis=1,hotplug=off"),
        *("-device", "pci-testdev,bus=bridge,membar=64G"),
    )
    with boot(initrd=initrd_running(LOOK, rehearsal, tmp_path), options=options) as guest:
        ranges = re.findall(r"^(0x\w+) (0x\w+) 0x", guest.last_words(), re.MULTILINE)
    assert 64 << 30 in {
        int(end, 16) - int(start, 16) + 1 for start, end in ranges if int(start, 16)
    }
