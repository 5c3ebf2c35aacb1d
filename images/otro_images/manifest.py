"""Turns a build's files into a release: the hash tree, the SBOM and the predicted measurements."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from otro_attestation import simulator
from otro_attestation.release import ImageProfile, Release, Shape
from otro_base import files
from otro_images.driver import locked_version
from otro_images.lock import Package
from otro_images.sbom import sbom
from otro_images.settings import Settings
from otro_images.verity import append_hash_tree

NAME = "release.json"
# CUDA 13, which vLLM's wheels use, needs it.
MINIMUM_DRIVER = 580

_COMMAND_LINE = (
    # The host reads the console, so it shows errors only. A break on it is no SysRq.
    "console=ttyS0 loglevel=4 sysctl.kernel.sysrq=0 systemd.log_target=null",
    "systemd.show_status=no",
    # A crash would otherwise raise the level, and show the CPU's registers.
    "printk.console_no_auto_verbose=1",
    "panic=-1 oops=panic nohibernate ipv6.disable=1",
    # The host can inject interrupts, and number 0x80 would be a 32-bit system call.
    "ia32_emulation=0",
    "random.trust_cpu=on random.trust_bootloader=off",
    # systemd would otherwise take credentials, and even units, from SMBIOS and fw_cfg.
    "systemd.import_credentials=no",
)
# The host can't set the TSC of a TD. The GPU's traffic needs 1 GiB of bounce buffers.
_H100_COMMAND_LINE = ("tsc=reliable no-kvmclock swiotlb=524288",)


def read_shapes(source: Path, settings: Settings, profile: ImageProfile) -> list[Shape]:
    if profile == "rehearsal":
        return [simulator.SHAPE]
    return [files.load(Shape, source / path) for path in settings.shapes]


def complete(
    folder: Path,
    settings: Settings,
    profile: ImageProfile,
    shapes: Sequence[Shape],
    contents: Sequence[Package],
    tools: Sequence[Package],
) -> Release:
    root = append_hash_tree(folder / "root.img")
    (folder / "sbom.json").write_bytes(sbom(settings.name, contents, tools))
    hardware = _H100_COMMAND_LINE if profile == "h100" else ()
    verity = f"roothash={root.root_hash.hex()} rootblocks={root.data_blocks}"
    return Release.predict(
        name=settings.name,
        serial=settings.serial,
        profile=profile,
        # Emulation measures no firmware, so a rehearsal's MRTD and RTMR0 are synthetic.
        firmware=(folder / "firmware.fd").read_bytes() if profile == "h100" else simulator.FIRMWARE,
        kernel=(folder / "kernel").read_bytes(),
        initrd=(folder / "initrd").read_bytes(),
        command_line=" ".join([*_COMMAND_LINE, *hardware, verity]),
        shapes=shapes,
        models=settings.models,
        artifacts={path.name: sha256_of(path) for path in folder.iterdir()},
        not_deployable=_obstacles(contents, shapes) if profile == "h100" else (),
    )


def sha256_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _obstacles(contents: Sequence[Package], shapes: Sequence[Shape]) -> list[str]:
    driver = locked_version(contents)
    obstacles = []
    if int(driver.partition(".")[0]) < MINIMUM_DRIVER:
        obstacles.append(f"NVIDIA's driver is {driver}, and vLLM needs {MINIMUM_DRIVER} or newer")
    if not shapes:
        obstacles.append("it lists no VM shape, so no tenant could verify it")
    return obstacles
