import hashlib
import json
import re
import threading
import tomllib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from otro_base.errors import ToolError, UsageError
from otro_images.builder import Builder
from otro_images.fetch import fetch
from otro_images.lock import Package, read_lock, write_lock
from otro_images.sbom import sbom
from otro_images.settings import Settings, read_settings
from tests.data import REPOSITORY

LOCKS = sorted((REPOSITORY / "images/locks").iterdir())
SETTINGS = Settings(name="test", serial=1)
PACKAGE = Package(
    archive="debian",
    name="libc++",
    version="1:2.0~rc1",
    path="pool/main/libc++_2.0~rc1_amd64.deb",
    sha256=hashlib.sha256(b"contents").hexdigest(),
)


@pytest.fixture
def mirrored(tmp_path, monkeypatch):
    """Where PACKAGE belongs in a mirror on loopback."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("DEBIAN_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        path = tmp_path / "mirror" / PACKAGE.path
        path.parent.mkdir(parents=True)
        yield path
        server.shutdown()


@pytest.mark.parametrize("path", LOCKS, ids=lambda path: path.stem)
def test_a_lock_is_as_written_and_names_no_host(path, tmp_path):
    write_lock(tmp_path / "lock", reversed(read_lock(path)))
    assert (tmp_path / "lock").read_bytes() == path.read_bytes()
    assert "://" not in path.read_text()


def test_the_proxys_image_has_the_clients_dependencies_as_they_are_tested():
    pins = dict(re.findall(r"^(\S+)==(\S+)", (REPOSITORY / "locks/dev.txt").read_text(), re.M))
    locked = read_lock(REPOSITORY / "images/locks/proxy.txt")
    wheels = {p.name: p.version for p in locked if p.is_wheel}
    project = tomllib.loads((REPOSITORY / "attestation/pyproject.toml").read_text())["project"]
    needed = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"] if ";" not in line}
    assert needed <= wheels.keys(), "run `make lock-image`"
    assert wheels.items() <= pins.items(), "run `make lock-image`"


@pytest.mark.parametrize("profile", ["rehearsal", "h100"])
def test_the_guest_has_the_wheels_that_the_tests_run_with(profile):
    pins = dict(re.findall(r"^(\S+)==(\S+)", (REPOSITORY / "locks/dev.txt").read_text(), re.M))
    # The container's lock has what only the client needs.
    paths = (REPOSITORY / f"images/locks/{name}.txt" for name in ("container", profile))
    wheels = {p.name: p.version for path in paths for p in read_lock(path)}
    needed = re.findall(r"^(\S+)==", (REPOSITORY / "locks/run.txt").read_text(), re.M)
    for name in set(needed) - {"triton", "setuptools"}:
        assert wheels.get(name) == pins[name], f"{name} differs: run `make lock-image`"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version 1", "version 2", "not a lock file of version 1"),
        ("pool/", "../", "line 2: path"),
        (PACKAGE.sha256, "", "line 2: expected five fields"),
        (PACKAGE.sha256, PACKAGE.sha256[1:], "line 2: sha256"),
    ],
)
def test_a_damaged_lock_is_refused(tmp_path, old, new, message):
    write_lock(path := tmp_path / "lock", [PACKAGE])
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UsageError, match=message):
        read_lock(path)


def test_a_download_is_kept(mirrored, tmp_path):
    mirrored.write_bytes(b"contents")
    fetch([PACKAGE], tmp_path / "downloads", SETTINGS)
    mirrored.unlink()
    fetch([PACKAGE], tmp_path / "downloads", SETTINGS)
    assert (tmp_path / "downloads" / PACKAGE.cached).read_bytes() == b"contents"


def test_a_dropped_package_names_the_ways_out(mirrored, tmp_path):
    with pytest.raises(ToolError, match=r"no longer has libc\+\+ 1:2.0~rc1") as raised:
        fetch([PACKAGE], tmp_path / "downloads", SETTINGS)
    assert all(way in raised.value.remedy for way in ("snapshot", "downloads", "make lock"))


def test_a_download_with_another_hash_is_not_kept(mirrored, tmp_path):
    mirrored.write_bytes(b"Contents")
    with pytest.raises(ToolError, match="does not have its locked SHA-256"):
        fetch([PACKAGE], tmp_path / "downloads", SETTINGS)
    assert not list((tmp_path / "downloads").iterdir())


def test_a_missing_docker_or_daemon_is_named_with_its_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    builder = Builder([], tmp_path, "cache", tmp_path)
    with pytest.raises(ToolError, match="docker is not installed") as raised:
        builder.exists()
    assert "apt-get install docker.io" in raised.value.remedy
    (tmp_path / "docker").write_text("#!/bin/sh\necho Cannot connect to the daemon >&2; exit 1")
    (tmp_path / "docker").chmod(0o755)
    with pytest.raises(ToolError, match="Cannot connect") as raised:
        builder.exists()
    assert "systemctl start docker" in raised.value.remedy


def test_the_sbom_names_packages_by_url_and_hash():
    (component,) = json.loads(sbom("1", [PACKAGE], []))["components"]
    assert component["purl"] == "pkg:deb/debian/libc%2B%2B@1:2.0~rc1?distro=debian-13"
    assert component["hashes"] == [{"alg": "SHA-256", "content": PACKAGE.sha256}]


def settings_from(folder, data):
    (folder / "images").mkdir(exist_ok=True)
    (folder / "images/image.toml").write_bytes(data)
    return read_settings(folder)


def test_settings_saved_on_windows_read_the_same(tmp_path):
    clean = (REPOSITORY / "images/image.toml").read_bytes()
    saved = b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n")
    assert settings_from(tmp_path, saved) == read_settings(REPOSITORY)


@pytest.mark.parametrize(
    ("line", "message"),
    [('profil = "h100"', "profil: unknown key"), ("profile = h100", "line 3")],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, line, message):
    with pytest.raises(UsageError, match=message):
        settings_from(tmp_path, f'name = "a"\nserial = 1\n{line}\n'.encode())


def test_the_profile_is_rehearsal_until_an_inventory_exists(tmp_path):
    assert SETTINGS.choose_profile(tmp_path) == "rehearsal"
    (tmp_path / "inventory.yml").touch()
    assert SETTINGS.choose_profile(tmp_path) == "h100"
