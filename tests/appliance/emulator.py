"""Boots a release in QEMU's emulation. The guest reaches nothing, and is reached on loopback."""

import socket
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from otro_attestation.release import Release
from otro_base import files


@dataclass
class Guest:
    process: subprocess.Popen
    folder: Path
    tenants: str
    operator: str

    @property
    def console(self):
        return (self.folder / "console.log").read_text(errors="replace")

    def wait_for(self, text):
        while self.process.poll() is None and text not in self.console:
            time.sleep(1)
        assert text in self.console, self.console

    def last_words(self):
        """The console of a guest that must stop by itself, without having served."""
        while self.process.poll() is None and "otro: serving" not in self.console:
            time.sleep(1)
        assert "otro: serving" not in self.console
        assert self.process.returncode == 0, self.console
        return self.console


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def booted(folder, dist, model, configuration, *, append=None, initrd=None, root=None, options=()):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "configuration.json").write_bytes(configuration)
    release = files.load(Release, dist / "release.json")
    tenants, operator = free_port(), free_port()
    forwards = f"hostfwd=tcp:127.0.0.1:{tenants}-:8443,hostfwd=tcp:127.0.0.1:{operator}-:9090"
    command = [
        *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot"),
        *("-machine", "q35,accel=tcg,smm=off", "-cpu", "max", "-m", "4096", "-smp", "1"),
        *("-bios", dist / "firmware.fd", "-kernel", dist / "kernel"),
        *("-initrd", initrd or dist / "initrd"),
        *("-append", append or release.command_line_for(configuration)),
        *("-fw_cfg", f"name=opt/otro/configuration.json,file={folder / 'configuration.json'}"),
        *("-fw_cfg", f"name=opt/otro/release.json,file={dist / 'release.json'}"),
        *("-drive", f"if=none,id=root,format=raw,readonly=on,file={root or dist / 'root.img'}"),
        *("-device", "virtio-blk-pci,drive=root,serial=otro-root"),
        *("-drive", f"if=none,id=model,format=raw,readonly=on,file={model}"),
        *("-device", "virtio-blk-pci,drive=model,serial=otro-model"),
        *("-netdev", f"user,id=net,restrict=on,ipv6=off,{forwards}"),
        *("-device", "virtio-net-pci,netdev=net,romfile="),
        *("-object", f"filter-dump,id=dump,netdev=net,file={folder / 'traffic.pcap'}"),
        *("-serial", "stdio", *options),
    ]
    with (folder / "console.log").open("wb") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield Guest(process, folder, f"https://127.0.0.1:{tenants}", f"http://127.0.0.1:{operator}")
    finally:
        process.kill()
        process.wait()
