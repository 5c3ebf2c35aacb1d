import json
import os
import random
import shutil
import subprocess
from pathlib import PurePosixPath

import pytest
from typer.testing import CliRunner

from otro_base.errors import UsageError
from otro_images import model
from otro_images.cli import app
from otro_images.erofs import write_erofs
from otro_images.verity import BLOCK, append_hash_tree
from otro_provisioning.rehearsal_model import write_tiny_model


def needs(program, package):
    reason = f"{program} is not on the PATH: sudo apt-get install {package}"
    return pytest.mark.skipif(not shutil.which(program), reason=reason)


@pytest.fixture(scope="module")
def original(tmp_path_factory, tokenizer_folder):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny", tokenizer_folder("smollm2"))


@pytest.fixture
def tiny(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


@needs("veritysetup", "cryptsetup-bin")
@pytest.mark.parametrize("blocks", [2, 128, 129, 128 * 128 + 1])
def test_the_hash_tree_is_that_of_veritysetup(tmp_path, blocks):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    with ours.open("wb") as file:
        file.write(random.Random(blocks).randbytes(2 * BLOCK))
        file.truncate(blocks * BLOCK)
    command = ["veritysetup", "format", "--no-superblock", "--salt=-", ours, theirs]
    printed = subprocess.check_output(command, text=True)
    assert append_hash_tree(ours).root_hash.hex() in printed
    assert ours.read_bytes()[blocks * BLOCK :] == theirs.read_bytes()


@needs("fsck.erofs", "erofs-utils")
def test_erofs_utils_read_the_volume(tmp_path):
    """With enough names to fill several blocks of a folder."""
    generator = random.Random(1)
    names = ["-first", "é", "a/b/c", *(f"model-{n:05}-of-00300.safetensors" for n in range(300))]
    contents = {name: generator.randbytes(generator.choice([0, 1, 4096, 4097])) for name in names}
    for number, data in enumerate(contents.values()):
        (tmp_path / str(number)).write_bytes(data)
    with (tmp_path / "image").open("wb") as image:
        write_erofs({PurePosixPath(n): tmp_path / str(i) for i, n in enumerate(names)}, image)
    out = tmp_path / "out"
    subprocess.run(["fsck.erofs", f"--extract={out}", tmp_path / "image"], check=True)
    read = {str(p.relative_to(out)): p.read_bytes() for p in out.rglob("*") if p.is_file()}
    assert read == contents


def test_the_root_hash_depends_on_the_models_files_alone(original, tiny, tmp_path):
    def pack(folder):
        arguments = ["model", "pack", str(folder), "--output", str(tmp_path / "model.img")]
        result = CliRunner().invoke(app, arguments)
        assert result.exit_code == 0, result.output
        return result.stdout, (tmp_path / "model.img").read_bytes()

    for name in ("modeling.py", "pytorch_model.bin", "README.md", "._config.json"):
        (tiny / name).write_text("left out")
    (tiny / "config.json").chmod(0o600)
    os.utime(tiny / "config.json", (1, 1))
    (tiny / "model.safetensors").unlink()
    (tiny / "model.safetensors").symlink_to(original / "model.safetensors")
    expected = pack(original)
    assert pack(tiny) == expected
    (tiny / "chat_template.jinja").write_text("{{ messages }}")
    assert pack(tiny)[0] != expected[0]


def test_an_unsupported_tokenizer_is_refused_and_the_old_volume_kept(tiny, tmp_path):
    description = json.loads((tiny / "tokenizer.json").read_text())
    description["model"] = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    (tiny / "tokenizer.json").write_text(json.dumps(description))
    (tmp_path / "model.img").write_text("old")
    with pytest.raises(UsageError, match=r"the tokenizer is refused: .*WordLevel"):
        model.pack(str(tiny), None, tmp_path / "model.img")
    assert (tmp_path / "model.img").read_text() == "old"


def test_an_architecture_that_was_not_read_is_refused_by_name(tiny, tmp_path):
    config = json.loads((tiny / "config.json").read_text())
    config |= {"architectures": ["ArceeForCausalLM"], "model_type": "arcee"}
    (tiny / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match="its architecture is ArceeForCausalLM"):
        model.pack(str(tiny), None, tmp_path / "model.img")
    assert not (tmp_path / "model.img").exists()


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file_is_named(tiny, tmp_path, name):
    (tiny / name).unlink()
    with pytest.raises(UsageError, match=f"has no .*{name.removeprefix('model')}"):
        model.pack(str(tiny), None, tmp_path / "model.img")


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda _: b"version https://git-lfs"])
def test_incomplete_weights_are_refused(tiny, tmp_path, damage):
    weights = tiny / "model.safetensors"
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(UsageError, match="not a whole safetensors file"):
        model.pack(str(tiny), None, tmp_path / "model.img")


@pytest.mark.parametrize("revision", [None, "main", "12fd25f"])
def test_a_hub_model_needs_a_whole_commit(tmp_path, revision):
    with pytest.raises(UsageError, match="needs a pinned revision"):
        model.pack("acme/model", revision, tmp_path / "model.img")
