"""What a build checks and is built from, as far as that needs no Docker."""

import shutil
from types import SimpleNamespace

import pytest

from otro_attestation import simulator
from otro_base.errors import UsageError
from otro_client.commands import progress
from otro_images import contents, space
from otro_images.driver import require_locked_driver
from otro_images.firmware import check_firmware
from otro_images.lock import read_lock
from otro_images.settings import Settings
from tests.data import REPOSITORY
from tests.images.ovmf import debians_ovmf
from tests.service.servers import wait_until

CLIENT = ("attestation/otro_client", "attestation/pyproject.toml", "service/otro_service/local")


def test_debians_general_firmware_fails_the_build_for_each_way_in(tmp_path):
    with pytest.raises(UsageError) as raised:
        check_firmware(debians_ovmf(tmp_path).read_bytes())
    for part in ("TPM driver", "a shell", "legacy kernel loader", "variables from a disk"):
        assert part in raised.value.detail


def test_a_firmware_that_cannot_be_read_does_not_pass():
    with pytest.raises(UsageError, match=r"lacks .*TdTcg2Dxe"):
        check_firmware(simulator.FIRMWARE)


def edit_the_client(source):
    for part in (*CLIENT, "pyproject.toml", "otro/cli.py"):
        for path in [source / part, *(source / part).rglob("*.py")]:
            if path.is_file():
                path.write_text(path.read_text() + "# Changed.\n")
    (source / "attestation/otro_client/new_route.py").write_text("")


def test_no_file_of_the_client_goes_into_the_guest(tmp_path):
    def inputs():
        return contents.guest(tmp_path) | contents.native(tmp_path)

    for name in ("otro", "attestation", "service"):
        shutil.copytree(REPOSITORY / name, tmp_path / name)
    for name in ("pyproject.toml", "CMakeLists.txt"):
        shutil.copy(REPOSITORY / name, tmp_path)
    before, container = inputs(), contents.container(tmp_path)
    edit_the_client(tmp_path)
    assert inputs() == before
    assert contents.container(tmp_path) != container
    (tmp_path / "attestation/otro_protocol/wire.py").write_text("")
    assert inputs() != before


def test_folders_on_one_disk_need_room_together(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10 * space.GB))
    space.require_space({tmp_path / "not/yet": 6 * space.GB})
    with pytest.raises(UsageError, match=r"needs 12 GB .* has 10 GB free"):
        space.require_space({tmp_path / "not/yet": 6 * space.GB, tmp_path: 6 * space.GB})


def test_a_long_step_shows_in_a_log_while_it_runs(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.01)
    asked = []
    with progress.progress("Shipping", lambda: asked.append(1) or "3 of 7"):
        wait_until(lambda: len(asked) > 1)
        title, line, *_ = capsys.readouterr().err.splitlines()
    assert title == "==> Shipping"
    assert line.endswith(" s: 3 of 7")


def test_a_lock_of_another_driver_than_the_settings_name_is_not_built():
    def settings(driver):
        nvidia = {"url": "https://example.com", "keyring": "key", "driver": driver}
        return Settings(name="test", serial=1, nvidia=nvidia)

    locked = read_lock(REPOSITORY / "images/locks/driver.txt")
    (version,) = (p.version.partition("-")[0] for p in locked if p.name == "libcuda1")
    require_locked_driver(locked, settings(version))
    with pytest.raises(UsageError, match=f"name driver 1.2.3, and the lock has {version}"):
        require_locked_driver(locked, settings("1.2.3"))
