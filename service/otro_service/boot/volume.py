"""Opens the model's disk under dm-verity."""

import struct
from bisect import bisect_left
from pathlib import Path

from otro_base.errors import UsageError
from otro_service.boot.system import GuestSystem, run

_SERIAL = "otro-model"
_BLOCK, _SECTOR, _HASHES_A_BLOCK = 4096, 512, 128
_EROFS_BLOCKS = struct.Struct("<1060xI")
_REMEDY = "Attach the volume whose root hash the configuration names, or pack it again."


def open_model(system: GuestSystem, root_hash: bytes) -> None:
    table = verity_table(system, root_hash)
    _dmsetup("create", "model", "--readonly", "--table", table)
    _dmsetup("mknodes", "model")
    device = system.root / "dev/mapper/model"
    read_through(device)
    # Libraries fall back on defaults if they can't read a file, and the host could choose which.
    fatal = f"{table} 2 panic_on_corruption panic_on_error"
    _dmsetup("reload", "model", "--readonly", "--table", fatal)
    _dmsetup("resume", "model")
    options = "ro,nosuid,nodev,noexec"
    run("mount", "-t", "erofs", "-o", options, device, system.model, remedy=_REMEDY)


def verity_table(system: GuestSystem, root_hash: bytes) -> str:
    """The disk's size alone says where the data ends and the hash tree begins."""
    serials = system.root.glob("sys/block/vd*/serial")
    disks = [path.parent for path in serials if path.read_bytes() == _SERIAL.encode()]
    if len(disks) != 1:
        raise UsageError(f"the guest has {len(disks)} virtio disks named {_SERIAL}", _REMEDY)
    size = int((disks[0] / "size").read_text()) * _SECTOR
    blocks = bisect_left(range(size // _BLOCK), size, key=_size_with_tree)
    if blocks < 2 or _size_with_tree(blocks) != size:
        raise UsageError(f"a model's volume can't have {size} bytes", _REMEDY)
    disk = f"/dev/{disks[0].name}"
    return (
        f"0 {blocks * _BLOCK // _SECTOR} verity 1 {disk} {disk} {_BLOCK} {_BLOCK} "
        f"{blocks} {blocks} sha256 {root_hash.hex()} -"
    )


def _size_with_tree(blocks: int) -> int:
    total = blocks
    while blocks > 1:
        blocks = -(-blocks // _HASHES_A_BLOCK)
        total += blocks
    return total * _BLOCK


def _dmsetup(*arguments: str) -> None:
    run("dmsetup", "--noudevsync", *arguments, remedy=_REMEDY)


def read_through(device: Path) -> None:
    """The kernel checks every later read too, but then stops with no advice for the operator."""
    with device.open("rb", buffering=0) as volume:
        try:
            (blocks,) = _EROFS_BLOCKS.unpack_from(volume.read(_BLOCK))
            while volume.read(4 << 20):
                pass
        except OSError as error:
            raise UsageError("the model's disk does not match its root hash", _REMEDY) from error
        # A root hash also fits a volume that lacks its last blocks.
        if volume.tell() != blocks * _BLOCK:
            raise UsageError("the model's disk is not as long as its file system", _REMEDY)
