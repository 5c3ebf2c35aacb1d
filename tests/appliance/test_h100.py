from otro_attestation.release import Release
from otro_base import files
from otro_images.settings import read_settings
from otro_service.boot.driver import CIPHERS
from tests.appliance.emulator import booted, initrd_running
from tests.data import REPOSITORY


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


def test_the_modules_load_and_vllm_imports(h100, site, tmp_path):
    """The driver gets as far as looking for a GPU."""
    checks = f"""
mount --bind /dev /root/dev; mount --bind /proc /root/proc; mount --bind /sys /root/sys
chroot /root /bin/sh <<'END'
export PATH=/usr/bin:/usr/sbin HOME=/tmp VLLM_NO_USAGE_STATS=1
modprobe --all {" ".join(CIPHERS)} && grep -q gcm-aesni /proc/crypto && echo ciphers loaded
modprobe nvidia_uvm
cd /lib/firmware && ls $(modinfo --field firmware nvidia) && echo firmware found
ldd /usr/bin/nvidia-persistenced /usr/lib/*/libnvidia*.so.* | grep "not found"
python3 -I -c 'import ctypes, vllm, pynvml; ctypes.CDLL("libcuda.so.1"); print("imported")'
# As FlashInfer links its kernels.
export $(grep -o 'CUDA_HOME=.*' /usr/lib/systemd/system/otro.service.d/h100.conf)
c++ -shared -L$CUDA_HOME/lib64 -lcudart -lcuda -o /tmp/kernel.so && echo linked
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
    assert {"imported", "linked"} <= set(console.split())
