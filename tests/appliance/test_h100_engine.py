"""vLLM in the h100 root, on this machine's kernel and CPU, confined as the guest's service is."""

import json
import os
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
import tokenizers

from otro_provisioning.rehearsal_model import WORDS, write_tiny_model
from tests.appliance.conftest import run
from tests.service.vllm_on_cpu import otro_on_cpu

CACHE = os.environ.get("OTRO_BUILD_CACHE") or "otro-build-cache"
ROOT = "/cache/root-h100"
UNIT = f"{ROOT}/usr/lib/systemd/system/otro.service"
# The mounts of the initrd, and the cache folder that systemd adds.
ENTER = f"""
cd {ROOT}
mount -t tmpfs -o nosuid,nodev,mode=755 tmpfs var
mount -t tmpfs -o nosuid,nodev,noexec,mode=1777 tmpfs tmp
mkdir -p var/cache/otro var/test
chown 900:900 var/cache/otro
for folder in dev proc sys; do mount --rbind /$folder $folder; done
mount --bind /test var/test
mount --bind /test/model model
exec chroot . "$@"
"""


def in_builder(*command, options=()):
    """Any of the builder's images will do, as only its shell and mount are used."""
    image = run("docker", "images", "--quiet", "otro-builder").split()[0]
    volume = f"--volume={CACHE}:/cache:ro"
    return run("docker", "run", "--rm", "--network=none", volume, *options, image, *command)


@pytest.fixture(scope="module")
def in_root(h100, tmp_path_factory, tokenizer_folder):
    unit = defaultdict(list)
    for line in in_builder("sh", "-c", f"cat {UNIT} {UNIT}.d/*.conf").splitlines():
        key, _, values = line.partition("=")
        unit[key] += values.split()

    folder = tmp_path_factory.mktemp("root") / "test"
    # vLLM's attention on a CPU takes no narrower head.
    model = write_tiny_model(folder / "model", tokenizer_folder("smollm2"), width=32)
    shutil.copytree(Path(otro_on_cpu.__file__).parent, folder / "vllm_on_cpu")
    shutil.copy(Path(__file__).with_name("in_h100_root.py"), folder)
    otro_on_cpu.environment(folder)
    run("chmod", "-R", "a+rX", folder)
    favourites = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json")).encode(WORDS).ids

    def call(function):
        (user,) = unit["User"]
        limits = [unit["SystemCallFilter"], unit["RestrictAddressFamilies"]]
        output = in_builder(
            *("sh", "-ec", ENTER, "enter"),
            *("setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--no-new-privs"),
            *("env", "-i", f"USER={user}", *unit["Environment"]),
            *("python3", "-I", "/var/test/in_h100_root.py", function),
            *map(json.dumps, [limits, favourites]),
            options=[
                *(f"--volume={folder}:/test:ro", "--shm-size=1g", "--cap-add=SYS_ADMIN"),
                *("--security-opt=seccomp=unconfined", "--security-opt=apparmor=unconfined"),
            ],
        )
        return json.loads(output.splitlines()[-1])

    return call


@pytest.fixture(scope="module")
def starts(in_root):
    """Each has passed the guest's known-answer test."""
    return in_root("answer"), in_root("answer")


def test_vllm_answers_read_only_offline_and_as_the_service(starts):
    for start in starts:
        assert (start["user"], start["read-only"], start["interfaces"]) == (900, True, ["lo"])
        assert not start["IPv6"]
        assert int(start["filters"]) >= 2
        assert len(start["unseeded"]) == 8


def test_two_starts_give_different_answers_unless_seeded(starts):
    first, second = starts
    assert first["unseeded"] != second["unseeded"]
    assert first["seeded"] == second["seeded"]


def test_fp8_kernels_link_and_triton_compiles(in_root):
    found = in_root("compile_kernels")
    assert found["versions"] == 13_13_13  # Of NVRTC, cuBLAS and cuBLASLt.
    assert found["triton"] == "ELF"
