"""Stops a build that would fill a disk, before it has taken its minutes."""

import os
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from otro_base.errors import UsageError

GB = 10**9


def require_space(needs: Mapping[Path, int]) -> None:
    """`needs` has the bytes that will be written beneath each folder. Some may share a disk."""
    by_disk, folders = Counter[int](), {}
    for path, size in needs.items():
        # A folder may not exist yet, and Docker's is closed to its users.
        folder = next(
            p for p in (path.absolute(), *path.absolute().parents) if os.access(p, os.F_OK)
        )
        by_disk[disk := folder.stat().st_dev] += size
        folders[disk] = folder
    for disk, size in by_disk.items():
        if (free := shutil.disk_usage(folders[disk]).free) < size:
            raise UsageError(
                f"the build needs {size / GB:.0f} GB on the disk of {folders[disk]}, "
                f"which has {free / GB:.0f} GB free",
                "Free some space. docs/image.md says what a build keeps, and where.",
            )
