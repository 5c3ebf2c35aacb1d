import hashlib

import pytest

from otro_attestation.boot.firmware import Firmware
from otro_attestation.simulator.boot import FIRMWARE, INITRD, KERNEL, SHAPE
from otro_base import files
from otro_base.errors import UsageError
from otro_images.lock import Package
from otro_images.manifest import complete
from otro_images.model import PackedModel
from otro_images.reproduce import model_differences, release_differences
from otro_images.settings import Settings

OTHER_FIRMWARE = FIRMWARE[:-2000] + b"x" + FIRMWARE[-1999:]


def build(folder, profile="rehearsal", driver="595.45.04-1", shapes=(SHAPE,), root=b"a", **more):
    folder.mkdir()
    listing = f"{hashlib.sha256(root).hexdigest()}  ./usr/bin/a b\n{'0' * 64}  ./same\n"
    for name, data in {
        "firmware.fd": OTHER_FIRMWARE,
        "kernel": KERNEL,
        "initrd": INITRD,
        "root.img": root * 8192,
        "root.sha256": listing.encode(),
    }.items():
        (folder / name).write_bytes(data)
    cuda = Package(archive="nvidia", name="libcuda1", version=driver, path="a.deb", sha256="0" * 64)
    settings = Settings(**{"name": "test", "serial": 1} | more)
    release = complete(folder, settings, profile, shapes, [cuda], [])
    files.write(folder / "release.json", release.to_bytes())
    return release


def test_the_root_is_measured_through_the_command_line(tmp_path):
    release = build(tmp_path / "a")
    tree = (tmp_path / "a/root.img").read_bytes()[8192:]
    assert f"roothash={hashlib.sha256(tree).hexdigest()} rootblocks=2" in release.command_line
    assert release.rtmrs(b"") != build(tmp_path / "b", root=b"b").rtmrs(b"")
    for name, digest in release.artifacts.items():
        assert hashlib.sha256((tmp_path / "a" / name).read_bytes()).digest() == digest


def test_only_a_rehearsal_has_synthetic_firmware(tmp_path):
    assert build(tmp_path / "a").mrtd[0] == Firmware(FIRMWARE).mrtd()
    assert build(tmp_path / "b", "h100").mrtd[0] == Firmware(OTHER_FIRMWARE).mrtd()
    assert Firmware(FIRMWARE).mrtd() != Firmware(OTHER_FIRMWARE).mrtd()


@pytest.mark.parametrize(
    ("driver", "deployable"), [("550.163.01-2", False), ("580.65.06-1", True), ("1:595.4-1", True)]
)
def test_an_old_driver_is_not_deployable(tmp_path, driver, deployable):
    reasons = build(tmp_path / "a", "h100", driver).not_deployable
    assert ["driver is 550.163.01," in reason for reason in reasons] == (
        [] if deployable else [True]
    )


def test_an_image_without_shapes_is_not_deployable(tmp_path):
    (reason,) = build(tmp_path / "a", "h100", shapes=()).not_deployable
    assert "no VM shape" in reason


class TestReproduce:
    @pytest.fixture
    def compare(self, tmp_path):
        build(tmp_path / "own")
        manifests = tmp_path / "own/release.json", tmp_path / "theirs/release.json"
        return lambda: release_differences(*manifests)

    def test_the_same_build(self, tmp_path, compare):
        build(tmp_path / "theirs")
        assert compare() == []

    def test_a_file_in_the_root(self, tmp_path, compare):
        build(tmp_path / "theirs", root=b"b")
        assert compare() == [
            "root.img differs",
            "root.sha256 differs",
            "root.img: /usr/bin/a b differs",
            "release.json differs in its command_line, artifacts",
        ]

    def test_a_manifest_that_lists_the_right_files_and_measures_others(self, tmp_path, compare):
        forged = build(tmp_path / "theirs").model_copy(update={"kernel": bytes(48)})
        files.write(tmp_path / "theirs/release.json", forged.to_bytes())
        assert compare() == ["release.json differs in its kernel"]

    def test_a_published_file_that_was_changed(self, tmp_path, compare):
        build(tmp_path / "theirs")
        (tmp_path / "theirs/initrd").write_bytes(b"other")
        assert compare() == [f"{tmp_path}/theirs/initrd is not the file that its manifest lists"]

    def test_a_model(self, tmp_path):
        def describe(folder, mark):
            digests = {"config.json": bytes(32), "chat_template.jinja": mark * 32}
            packed = PackedModel(root_hash=mark * 32, files=digests)
            files.write(tmp_path / folder / "model.img.json", packed.to_bytes())

        def compare(folder):
            return model_differences(tmp_path / "own/model.img", tmp_path / folder / "release.json")

        describe("own", b"a")
        build(tmp_path / "vouching", models=[b"a" * 32])
        assert compare("vouching") == []
        build(tmp_path / "other", models=[b"b" * 32])
        assert compare("other") == ["model.img is none of the release's models"]
        build(tmp_path / "silent")
        describe("other", b"a")
        with pytest.raises(UsageError, match="compared with itself"):
            model_differences(tmp_path / "other/model.img", tmp_path / "other/release.json")
        with pytest.raises(UsageError, match="lists no model"):
            compare("silent")
        describe("silent", b"a")
        assert compare("silent") == []
        describe("silent", b"b")
        assert compare("silent")[1:] == ["model.img: chat_template.jinja differs"]
