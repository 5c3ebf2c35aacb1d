import json
import mmap
import shutil
import ssl
import struct
from contextlib import contextmanager, nullcontext

import httpx
import pytest

from otro_attestation.boot.log import parse_log
from otro_attestation.boot.sequence import check_replay
from otro_attestation.release import Release
from otro_attestation.signing import SignedRelease
from otro_attestation.tdx.quote import parse_quote
from otro_base import files
from otro_base.errors import RefusedError
from otro_protocol.console import split_evidence
from otro_service.boot.known_answer import ANSWER
from tests.appliance.conftest import otro
from tests.appliance.emulator import booted

MARK = "the host's unit ran"
UNITS = {
    "systemd.extra-unit.h.service": "[Unit]\nDefaultDependencies=no\n"
    f'[Service]\nExecStart=/bin/echo "{MARK}"\nStandardOutput=tty\n',
    "systemd.unit-dropin.target": "[Unit]\nWants=h.service\n",
}
# The firmware passes on no SMBIOS tables, which would be systemd's other source.
CREDENTIALS = [
    word
    for name, unit in UNITS.items()
    for word in ("-fw_cfg", f"name=opt/io.systemd.credentials/{name},string={unit}")
]


@pytest.fixture
def command_line(rehearsal, site):
    return files.load(Release, rehearsal / "release.json").command_line_for(site.configuration)


@pytest.fixture(scope="module")
def trust(rehearsal, site):
    digest = SignedRelease.load(rehearsal / "release.json").digest
    return "--release", digest, "--model", site.root_hash, "--profile", site.folder / "acme"


@contextmanager
def flipped(path, text):
    """In place, since the root has several GB."""
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as image:
        at = image.find(text)
        assert at >= 0
        image[at] ^= 0x20
        try:
            yield
        finally:
            image[at] ^= 0x20


def guest_packets(capture):
    """Ethernet frames from the guest's address, in a pcap file."""
    data, at = capture.read_bytes(), 24
    while at + 16 <= len(data):
        (size,) = struct.unpack_from("<I", data, at + 8)
        frame, at = data[at + 16 : at + 16 + size], at + 16 + size
        if frame[6:12] == bytes.fromhex("525400123456"):
            yield frame


class TestServingGuest:
    @pytest.fixture(scope="class")
    def guest(self, tmp_path_factory, rehearsal, site):
        folder = tmp_path_factory.mktemp("guest")
        with booted(
            folder, rehearsal, site.model, site.configuration, options=CREDENTIALS
        ) as guest:
            guest.wait_for("otro: serving")
            key = otro("keygen", "--profile", site.folder / "acme").strip()
            otro("tenants", "add", "acme", key, cwd=site.folder)
            otro("tenants", "apply", guest.operator, cwd=site.folder)
            yield guest

    def test_a_tenant_verifies_onboards_and_gets_a_completion(self, guest, site, trust):
        verdict = otro("verify", guest.tenants, *trust, "--unsafe-allow-simulated", "--json")
        assert json.loads(verdict)["verified"]
        otro("onboard", guest.tenants, *trust, "--unsafe-allow-simulated")
        answer = otro("chat", "A canary?", "--max-tokens=4", "--profile", site.folder / "acme")
        assert answer.strip() == ANSWER.strip()
        assert "canary" not in guest.console

    def test_a_tenant_who_has_not_opted_in_refuses_it(self, guest, trust):
        verdict = otro("verify", guest.tenants, *trust, "--json", status=1)
        assert json.loads(verdict)["reason"] == "simulated"

    def test_the_steps_run_in_order(self, guest):
        steps = ["configuration", "Opening the model", "Verifying the GPU", "embedded engine"]
        places = [guest.console.index(step) for step in (*steps, "known-answer", "otro: serving")]
        assert places == sorted(places)

    @pytest.mark.parametrize("group", ["X25519", "prime256v1", "secp384r1"])
    def test_tls_takes_only_groups_with_constant_time_code(self, guest, group):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.set_ecdh_curve(group)
        with pytest.raises(httpx.ConnectError) if group == "secp384r1" else nullcontext():
            httpx.get(f"{guest.tenants}/health", verify=context, timeout=60, trust_env=False)

    def test_its_own_log_reaches_the_console(self, guest):
        guest.wait_for("otro: Applied tenants serial 1")

    def test_a_unit_from_the_host_does_not_run(self, guest):
        assert MARK not in guest.console

    def test_it_only_ever_answers(self, guest):
        ip = [f for f in guest_packets(guest.folder / "traffic.pcap") if f[12:14] != b"\x08\x06"]
        assert ip
        for frame in ip:
            kind, protocol, port, flags = struct.unpack_from("!12xH9xB10xH11xB", frame)
            assert (kind, protocol) == (0x0800, 6)
            assert port in (8443, 9090)
            assert flags & 0x12 != 0x02


def test_a_flipped_bit_in_the_root_stops_the_kernel(boot, rehearsal):
    text = b"Description=Configuration, model and GPU driver"
    with flipped(rehearsal / "root.img", text), boot() as guest:
        console = guest.last_words()
    assert "is corrupted" in console
    assert "Kernel panic" in console
    assert "Call Trace" not in console


def test_a_failed_read_of_the_root_stops_the_kernel(boot, rehearsal, tmp_path):
    """Of a file that its reader could do without."""
    with (rehearsal / "root.img").open("rb") as file:
        image = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        sector = image.find(b"# No memory leaves a process") // 512
    assert sector > 0
    rules = tmp_path / "errors.conf"
    rules.write_text(f'[inject-error]\nevent = "read_aio"\nerrno = "5"\nsector = "{sector}"\n')
    with boot(root=f"blkdebug:{rules}:{rehearsal / 'root.img'}") as guest:
        assert "dm-verity device has I/O error" in guest.last_words()


def test_a_flipped_bit_in_the_model_is_refused(boot, site, tmp_path):
    copy = shutil.copyfile(site.model, tmp_path / "model.img")
    with flipped(copy, b"lm_head.weight"), boot(model=copy) as guest:
        assert "refused: the model's disk does not match its root hash" in guest.last_words()


def test_a_bit_that_flips_after_the_model_was_checked_stops_the_kernel(boot, site, tmp_path):
    copy = shutil.copyfile(site.model, tmp_path / "model.img")
    with boot(model=copy) as guest:
        guest.wait_for("Verifying the GPU")
        with flipped(copy, b"<|im_start|>"):
            assert "Kernel panic - not syncing: dm-verity device corrupted" in guest.last_words()


def test_a_changed_configuration_is_refused(boot, site, command_line):
    changed = site.configuration.replace(b'"tiny"', b'"tine"')
    with boot(configuration=changed, append=command_line) as guest:
        assert "refused: the configuration does not match the hash" in guest.last_words()


@pytest.mark.parametrize("guarded", [True, False])
def test_only_the_measured_command_line_keeps_out_credentials(boot, command_line, guarded):
    """With systemd's log on the console, which changes the command line and so ends the boot."""
    append = command_line.replace("log_target=null", "log_target=console")
    if not guarded:
        append = append.replace("systemd.import_credentials=no", "")
    with boot(append=append, options=CREDENTIALS) as guest:
        console = guest.last_words()
    assert "refused: the kernel's command line is not the release's" in console
    assert ("systemd.extra-unit.h.service" in console) is not guarded
    assert MARK not in console


def test_the_registers_come_from_what_was_booted(boot, rehearsal, site, tmp_path):
    """zstd ignores this bit of its header, so the guest starts, with the release's manifest."""
    changed = bytearray((rehearsal / "initrd").read_bytes())
    changed[4] ^= 0x10
    (initrd := tmp_path / "initrd").write_bytes(changed)
    with boot(initrd=initrd) as guest:
        guest.wait_for("Choosing an engine")
        shown, _ = split_evidence(guest.console)
    quote, events = parse_quote(shown["quote"]), parse_log(shown["boot_log"]).events
    check_replay(events, quote.rtmrs)
    with pytest.raises(RefusedError, match="measurement of the initrd"):
        files.load(Release, rehearsal / "release.json").match_boot(
            quote.mrtd, events, site.configuration
        )


def test_the_root_has_no_way_in(rehearsal):
    paths = {line.partition("  .")[2] for line in (rehearsal / "root.sha256").open()}
    names = {path.strip().rpartition("/")[2] for path in paths if "bin/" in path}
    assert "python3.13" in names
    assert any("/otro_protocol/" in path for path in paths)
    assert not any("/otro_client/" in path or "/otro_service/local/" in path for path in paths)
    assert not names & {"login", "su", "sudo", "sulogin", "agetty", "sshd", "qemu-ga"}
    units = [path for path in paths if "/systemd/system/" in path or "-generators/" in path]
    assert units
    assert all("/systemd/system/otro" in path for path in units)
