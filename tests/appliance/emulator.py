"""Boots a release in QEMU's emulation. As in production, passt forwards two ports to it."""

import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from otro_attestation.release import Release
from otro_base import files
from tests.data import REPOSITORY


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
def running(command, log, connection):
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[connection.fileno()]
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def booted(folder, dist, model, configuration, *, append=None, options=(), **replaced):
    """`replaced` names other files as the firmware, kernel, initrd or root."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "configuration.json").write_bytes(configuration)
    release = files.load(Release, dist / "release.json")
    names = {"firmware": "firmware.fd", "kernel": "kernel", "initrd": "initrd", "root": "root.img"}
    path = {part: dist / name for part, name in names.items()} | replaced
    tenants, operator = free_port(), free_port()
    inside, outside = socket.socketpair()
    # With the options that libvirt gives it.
    passt = [
        *("passt", "--foreground", "--one-off", "--fd", str(outside.fileno())),
        *("--address", "10.0.2.15", "--netmask", "24"),
        *("--tcp-ports", f"127.0.0.1/{tenants}:8443,{operator}:9090"),
    ]
    qemu = [
        *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-no-reboot"),
        *("-machine", "q35,accel=tcg,smm=off,hpet=off", "-cpu", "max", "-m", "4096", "-smp", "1"),
        *("-bios", path["firmware"], "-kernel", path["kernel"], "-initrd", path["initrd"]),
        *("-append", append or release.command_line_for(configuration)),
        *("-fw_cfg", f"name=opt/otro/configuration.json,file={folder / 'configuration.json'}"),
        *("-fw_cfg", f"name=opt/otro/release.json,file={dist / 'release.json'}"),
        *("-drive", f"if=none,id=root,format=raw,readonly=on,file={path['root']}"),
        *("-device", "virtio-blk-pci,drive=root,serial=otro-root"),
        *("-drive", f"if=none,id=model,format=raw,readonly=on,file={model}"),
        *("-device", "virtio-blk-pci,drive=model,serial=otro-model"),
        *("-netdev", f"socket,id=net,fd={inside.fileno()}"),
        *("-device", "virtio-net-pci,netdev=net,romfile="),
        *("-object", f"filter-dump,id=dump,netdev=net,file={folder / 'traffic.pcap'}"),
        *("-serial", "stdio", *options),
    ]
    with ExitStack() as stack, inside, outside:
        logs = (stack.enter_context((folder / f"{n}.log").open("wb")) for n in ("passt", "console"))
        stack.enter_context(running(passt, next(logs), outside))
        process = stack.enter_context(running(qemu, next(logs), inside))
        yield Guest(process, folder, f"https://127.0.0.1:{tenants}", f"http://127.0.0.1:{operator}")


def cpio_entry(name, content):
    fields = [0, 0o100755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0]
    head = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
    return head + bytes(-len(head) % 4) + content + bytes(-len(content) % 4)


def initrd_running(commands, dist, folder):
    """The release's initrd, with a script that runs these commands just before systemd."""
    script = (REPOSITORY / "images/recipe/initrd/init").read_text()
    init = cpio_entry("init", script.replace('step="start systemd"', commands).encode())
    original = (dist / "initrd").read_bytes()
    (folder / "initrd").write_bytes(original + bytes(-len(original) % 4) + init)
    return folder / "initrd"
