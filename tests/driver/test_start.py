"""Starting the driver, on a folder that stands in for Linux."""

import os

import pytest

from otro_base.errors import UnavailableError
from otro_service.boot import driver
from otro_service.boot.system import GuestSystem

AES_NI = {
    "gcm(aes)": ["generic-gcm-vaes-avx10_512", "generic-gcm-aesni-avx", "generic-gcm-aesni"],
    "__gcm(aes)": ["__generic-gcm-aesni"],
    "aes": ["aes-aesni", "aes-generic"],
}
TABLES = "gcm_base(ctr-aes-aesni,ghash-generic)"
LOG = """\
6,1,100,-;virtio_blk virtio1: [vda] 8 512-byte logical blocks
4,2,200,-;NVRM: loading NVIDIA UNIX Open Kernel Module
 SUBSYSTEM=pci
4,3,300,-;NVRM: GPU 0000:01:00.0: RmInitAdapter failed!
"""


def offer(system, algorithms):
    entries = (
        f"name         : {name}\ndriver       : {each}\nmodule       : some\n\n"
        for name, drivers in algorithms.items()
        for each in drivers
    )
    (system.root / "proc/crypto").write_text("".join(entries))


@pytest.fixture
def system(tmp_path):
    for folder in ("dev", "proc/77/fd", "run/nvidia-persistenced"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "dev/kmsg").write_text(LOG)
    (tmp_path / "proc/devices").write_text("195 nvidia\n241 nvidia-uvm\n")
    (tmp_path / "run/nvidia-persistenced/nvidia-persistenced.pid").write_text("77\n")
    (tmp_path / "proc/77/fd/2").symlink_to("/dev/nvidiactl")
    (tmp_path / "proc/77/fd/4").symlink_to("/dev/nvidia0")
    offer(system := GuestSystem(tmp_path), AES_NI)
    return system


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    ran = []
    monkeypatch.setattr(driver, "run", lambda *command, remedy: ran.append(command))
    monkeypatch.setattr(os, "mknod", lambda path, *_: path.touch())
    return ran


def test_the_ciphers_come_before_the_driver(system, ran):
    driver.start_driver(system)
    assert [command[-1] for command in ran] == ["otro_p384", "nvidia_uvm", "--uvm-persistence-mode"]


@pytest.mark.parametrize(
    ("drivers", "named"),
    [([], "none"), ([TABLES], "ghash"), (["generic-gcm-aesni", TABLES], "ghash")],
)
def test_the_driver_is_not_loaded_if_it_could_get_tables(system, ran, drivers, named):
    offer(system, AES_NI | {"gcm(aes)": drivers})
    with pytest.raises(UnavailableError, match=f"without tables, and Linux offers .*{named}"):
        driver.start_driver(system)
    assert ran == [("modprobe", "--all", *driver.CIPHERS)]


@pytest.mark.parametrize("gone", ["proc/77/fd/4", "proc/77", "run/nvidia-persistenced"])
def test_a_daemon_without_the_gpu_stops_the_boot_with_the_drivers_reason(system, gone):
    (system.root / gone).rename(system.root / "elsewhere")
    with pytest.raises(UnavailableError, match=r"does not hold the GPU.*RmInitAdapter failed!$"):
        driver.start_driver(system)
