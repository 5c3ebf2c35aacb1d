import os
import subprocess

from otro_attestation.release import Release
from otro_base import files
from otro_images.builder import Builder
from otro_images.lock import read_lock
from otro_images.settings import read_settings
from tests.appliance.conftest import WORK
from tests.appliance.emulator import booted, initrd_running
from tests.audit.conftest import tracer  # noqa: F401
from tests.data import REPOSITORY
from tests.driver.exchange import check_module


def test_it_refuses_to_serve_without_tdx_and_says_why(h100, site, tmp_path):
    with booted(tmp_path, h100, site.model, site.configuration) as guest:
        assert "otro: refused: this is not a TDX guest" in guest.last_words()


def test_past_that_check_the_sandboxed_service_gets_no_evidence(h100, site, tmp_path):
    skip = """
unit=/root/usr/lib/systemd/system/otro-prepare.service
sed 's|-m otro_service.boot prepare|/var/prepare.py|' $unit >/root/var/unit
mount --bind /root/var/unit $unit
echo 'from otro_service.boot.system import GuestSystem
GuestSystem().accept_configuration(); GuestSystem().accept_release()' >/root/var/prepare.py
"""
    initrd = initrd_running(skip, h100, tmp_path)
    with booted(tmp_path, h100, site.model, site.configuration, initrd=initrd) as guest:
        console = guest.last_words()
    assert "Verifying the GPU" in console
    assert "refused: can't use /sys/kernel/config/tsm/report" in console


def test_debians_driver_makes_it_not_deployable(h100):
    reasons = files.load(Release, h100 / "release.json").not_deployable
    too_old = any("580 or newer" in reason for reason in reasons)
    assert too_old == (read_settings(REPOSITORY).nvidia is None)


def test_the_modules_load(h100, site, tmp_path):
    """The driver gets as far as looking for a GPU."""
    checks = """
mount --bind /dev /root/dev; mount --bind /proc /root/proc; mount --bind /sys /root/sys
chroot /root /bin/sh <<'END'
export PATH=/usr/bin:/usr/sbin HOME=/tmp VLLM_NO_USAGE_STATS=1
python3 -I -c 'from otro_service.boot import driver
driver.load_ciphers(driver.GuestSystem()); print("ciphers loaded")'
modinfo --field depends nvidia | grep -qw otro_p384 && echo redirected
modprobe gcm 2>/dev/null || modprobe ghash_generic 2>/dev/null || echo no tables
modprobe nvidia_uvm
cd /lib/firmware && ls $(modinfo --field firmware nvidia) && echo firmware found
ldd /usr/bin/nvidia-persistenced /usr/lib/*/libnvidia*.so.* /usr/lib/*/libcuda.so.1 |
    grep "not found"
python3 -I -c 'import ctypes; ctypes.CDLL("libcuda.so.1"); print("libcuda opened")'
END
poweroff -f
"""
    initrd = initrd_running(checks, h100, tmp_path)
    with booted(tmp_path, h100, site.model, site.configuration, initrd=initrd) as guest:
        console = guest.last_words()
    assert "ciphers loaded" in console
    assert "No such device" in console
    assert "Unknown symbol" not in console
    assert "not found" not in console
    assert "firmware found" in console
    assert {"libcuda opened", "redirected", "no tables"} <= set(console.splitlines())


def test_the_shipped_key_exchange_gives_equal_traces(h100, tracer, tmp_path):  # noqa: F811
    script = "cat /cache/root-h100/usr/lib/modules/*/extra/otro_p384.ko"
    builder = Builder(read_lock(REPOSITORY / "images/locks/builder.txt"), WORK, "", WORK)
    cache = os.environ.get("OTRO_BUILD_CACHE") or "otro-build-cache"
    docker = "docker", "run", "--rm", "--network=none", f"--volume={cache}:/cache:ro", builder.tag
    (module := tmp_path / "otro_p384.ko").write_bytes(
        subprocess.check_output([*docker, "sh", "-c", script])
    )
    check_module(tracer, module, tmp_path)
