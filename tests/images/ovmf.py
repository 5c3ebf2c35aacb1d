"""Debian's general build of edk2, which the tests compare ours with."""

import subprocess

import pytest

from otro_base.errors import AdvisedError
from otro_images.fetch import downloads_folder, fetch
from otro_images.lock import read_lock
from otro_images.settings import read_settings
from tests.data import REPOSITORY


def debians_ovmf(folder):
    (package,) = (p for p in read_lock(REPOSITORY / "images/locks/tests.txt") if p.name == "ovmf")
    try:
        fetch([package], downloads_folder(), read_settings(REPOSITORY))
    except AdvisedError as error:
        pytest.skip(f"Debian's OVMF needs a Debian mirror: {error.detail}")
    subprocess.run(["dpkg-deb", "-x", downloads_folder() / package.cached, folder], check=True)
    return folder / "usr/share/ovmf/OVMF.fd"
