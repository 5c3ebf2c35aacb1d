"""Builds and boots the image. It needs Docker and QEMU, so only `make test-appliance` runs it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from otro_images.builder import DOCKER_REMEDY
from tests.appliance.emulator import booted
from tests.data import REPOSITORY

if not os.environ.get("OTRO_TEST_APPLIANCE"):
    collect_ignore_glob = ["test_*.py"]

WORK = REPOSITORY / "build/appliance"
PACKAGES = {
    "docker": "docker.io",
    "qemu-system-x86_64": "qemu-system-x86",
    "gpg": "gnupg",
    "passt": "passt",
    "swtpm": "swtpm",
}


def run(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout


def images(*arguments, **options):
    return run(sys.executable, "-m", "otro_images", *arguments, **{"cwd": REPOSITORY} | options)


def otro(*arguments, **options):
    return run(Path(sys.executable).with_name("otro"), *arguments, **options)


@pytest.fixture(scope="session", autouse=True)
def prerequisites():
    if missing := [package for program, package in PACKAGES.items() if not shutil.which(program)]:
        pytest.exit(f"On Debian or Ubuntu, first run: sudo apt-get install {' '.join(missing)}")
    if subprocess.run(["docker", "version"], capture_output=True).returncode:
        pytest.exit(f"Docker's daemon does not answer.\n{DOCKER_REMEDY}")


@pytest.fixture
def source(tmp_path):
    """A copy of the source tree, with other modes and times."""
    copy = tmp_path / "another folder"
    listed = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY)
    for name in listed.strip("\0").split("\0"):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(REPOSITORY / name, copy / name).chmod(0o600)
    yield copy
    shutil.rmtree(copy)


@pytest.fixture(scope="session")
def rehearsal():
    images("image", "--profile", "rehearsal", "--output", WORK / "rehearsal")
    return WORK / "rehearsal"


@pytest.fixture(scope="session")
def h100():
    images("image", "--profile", "h100", "--output", WORK / "h100")
    return WORK / "h100"


@pytest.fixture
def boot(tmp_path, rehearsal, site):
    def start(model=site.model, configuration=site.configuration, **options):
        return booted(tmp_path, rehearsal, model, configuration, **options)

    return start


@pytest.fixture(scope="session")
def site(tmp_path_factory, tokenizer_folder):
    """An operator's folder, with a packed model and the configuration that names it."""
    from otro_protocol.configuration import Configuration, Model
    from otro_provisioning.rehearsal_model import write_tiny_model

    folder = tmp_path_factory.mktemp("site")
    tiny = write_tiny_model(folder / "tiny", tokenizer_folder("smollm2"))
    root_hash = otro("model", "pack", tiny, "--output", folder / "model.img").strip()
    key = otro("tenants", "init", cwd=folder).strip().removeprefix("ed25519:")
    configuration = Configuration(model=Model(name="tiny", root_hash=root_hash), operator_key=key)
    return SimpleNamespace(
        folder=folder,
        tiny=tiny,
        model=folder / "model.img",
        root_hash=root_hash,
        configuration=configuration.to_bytes(),
    )
