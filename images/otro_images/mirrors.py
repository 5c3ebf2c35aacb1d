"""Where this machine gets each archive. The locks do not say, so any mirror will do."""

import os
import shutil

from otro_base.errors import UsageError
from otro_images import programs
from otro_images.lock import Archive
from otro_images.settings import Settings

_DEBIAN = {
    "debian": ("DEBIAN_MIRROR", "Debian"),
    "security": ("DEBIAN_SECURITY_MIRROR", "Debian-Security"),
}


def mirror(archive: Archive, settings: Settings) -> str:
    if archive == "nvidia":
        if settings.nvidia is None:
            raise UsageError(
                "the driver is locked from NVIDIA's repository, which the settings do not name",
                "Add [nvidia] to images/image.toml, or run `make lock-image`.",
            )
        return settings.nvidia.url.rstrip("/")
    variable, label = _DEBIAN[archive]
    remedy = f"Set {variable} to the address of a mirror of the {label} archive."
    if url := os.environ.get(variable):
        return url.rstrip("/")
    if shutil.which("apt-get"):
        query = "indextargets", "--format", "$(REPO_URI)", f"Label: {label}"
        for url in programs.run("apt-get", *query, remedy=remedy).split():
            if url.startswith(("http://", "https://")):
                return url.rstrip("/")
    raise UsageError(f"apt on this machine knows no mirror of the {label} archive", remedy)
