"""A host's copies of releases and models. Each file's name begins with the hash of its content."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

MODEL = "model.img"

_BLOCK = 4096
_DIGESTS_A_BLOCK = _BLOCK // hashlib.sha256().digest_size


def is_intact(path: Path, stored: str) -> bool:
    """Whether `path` holds what belongs in the store under the name `stored`."""
    expected, _, name = stored.partition("-")
    with suppress(OSError), path.open("rb") as file:
        if name == MODEL:
            return _root_hash(file, path.stat().st_size) == expected
        return hashlib.file_digest(file, "sha256").hexdigest() == expected
    return False


def _root_hash(file: BinaryIO, size: int) -> str | None:
    """Of dm-verity data with its hash tree after it, top level first, if the two agree."""
    blocks = size // _BLOCK
    low, high = 0, blocks
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if middle + _tree_blocks(middle) < blocks else (low, middle)
    levels = [_padded(b"".join(hashlib.sha256(file.read(_BLOCK)).digest() for _ in range(low)))]
    while len(below := memoryview(levels[0])) > _BLOCK:
        digests = (hashlib.sha256(below[at : at + _BLOCK]) for at in range(0, len(below), _BLOCK))
        levels.insert(0, _padded(b"".join(digest.digest() for digest in digests)))
    return hashlib.sha256(levels[0]).hexdigest() if file.read() == b"".join(levels) else None


def _tree_blocks(blocks: int) -> int:
    total = 0
    while blocks > 1:
        total += (blocks := -(-blocks // _DIGESTS_A_BLOCK))
    return total


def _padded(level: bytes) -> bytes:
    return level + bytes(-len(level) % _BLOCK)
