"""Brings up NVIDIA's driver. CUDA can't use the GPU until it has been verified and set ready."""

import os
import re
import stat

from otro_service.boot.system import GuestSystem, run

# For the driver's encrypted session with the GPU. With no udev to load AES-NI, Linux would use its
# generic AES, which looks up tables by the key where the host can watch.
CIPHERS = ("aesni_intel", "ecdsa_generic", "ecdh")
_NVIDIA_MAJOR = 195
_REMEDY = "Pass one H100 in CC mode to the guest."


def start_driver(system: GuestSystem) -> None:
    run("modprobe", "--all", *CIPHERS, remedy="Build the image again.")
    run("modprobe", "--all", "nvidia", "nvidia_uvm", remedy=_REMEDY)
    devices = (system.root / "proc/devices").read_text()
    (uvm_major,) = re.findall(r"^ *(\d+) nvidia-uvm$", devices, re.MULTILINE)
    nodes = {
        "nvidia0": os.makedev(_NVIDIA_MAJOR, 0),
        "nvidiactl": os.makedev(_NVIDIA_MAJOR, 255),
        "nvidia-uvm": os.makedev(int(uvm_major), 0),
        "nvidia-uvm-tools": os.makedev(int(uvm_major), 1),
    }
    for name, number in nodes.items():
        node = system.root / "dev" / name
        os.mknod(node, stat.S_IFCHR, number)
        node.chmod(0o666)
    # The session can't be opened a second time without a reset of the GPU.
    run("nvidia-persistenced", "--uvm-persistence-mode", remedy=_REMEDY)
