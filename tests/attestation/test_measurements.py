"""Replay and prediction, against real boot logs and published vectors."""

import gzip
import hashlib
import json
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from otro_attestation.boot.firmware import Firmware, td_hob_digest
from otro_attestation.boot.kernel import authenticode, command_line_digest, patch_like_qemu
from otro_attestation.boot.log import Event, parse_log, replay, sha384
from otro_attestation.boot.sequence import check_replay, differences, direct_boot, events_of
from otro_attestation.boot.shape import Shape
from otro_attestation.certificates import to_pem
from otro_attestation.simulator.boot import FIRMWARE, KERNEL, SHAPE, encode_log
from otro_attestation.simulator.pki import issue
from otro_attestation.tdx.quote import parse_quote
from otro_base.errors import UsageError
from otro_base.reasons import Reason
from tests.attestation.recordings import Case, cases
from tests.attestation.scene import flipped, refused
from tests.images.ovmf import debians_ovmf

TD_HOB_ADDRESS = 0x809000


def hexes(values):
    return [value.hex() for value in values]


def dstack_events(case):
    """dstack publishes its log as JSON, and leaves out the digests of its own events."""
    events = []
    for entry in json.loads(case.read("event_log.json")):
        payload = bytes.fromhex(entry["event_payload"])
        own = b":".join([struct.pack("<I", entry["event_type"]), entry["event"].encode(), payload])
        events.append(Event(entry["imr"], bytes.fromhex(entry["digest"]) or sha384(own), payload))
    return events


def test_every_real_boot_log_replays_as_recorded():
    for case in cases("measure/ccel-*"):
        expected, log = case["expected"], parse_log(case.read("ccel.bin"))
        assert (len(log.events), log.size) == (expected["events"], expected["used_bytes"]), case
        assert hexes(replay(log.events)) == expected["replayed_rtmr"], case
        if "matches" not in expected:
            continue
        rtmrs = parse_quote(case.read("quote.bin")).rtmrs
        if all(expected["matches"]):
            check_replay(log.events, rtmrs)
        else:
            with refused(
                Reason.BOOT_LOG_MISMATCH, f"quote's RTMR{expected['matches'].index(False)}$"
            ):
                check_replay(log.events, rtmrs)


def test_dstacks_logs_replay_to_their_quotes():
    for case in cases("measure/dstack-*"):
        assert replay(dstack_events(case)) == parse_quote(case.read("quote.bin")).rtmrs


def test_td_hob():
    for vector in Case("measure/td-hob")["expected"]:
        digest = td_hob_digest(vector["memory_bytes"], vector["accepted_ranges"], TD_HOB_ADDRESS)
        assert digest.hex() == vector["td_hob_sha384"]


def test_rtmr1_and_rtmr2_are_predicted_from_three_digests():
    case = Case("measure/predict-rtmr12")
    inputs = {key: bytes.fromhex(value) for key, value in case["inputs"].items()}
    steps = direct_boot(
        td_hob=bytes(48),
        variable_store=bytes(48),
        acpi=SHAPE.acpi,
        boot_variables=(),
        kernel=[inputs["kernel_authenticode"]],
        command_line=inputs["cmdline_sha384"],
        initrd=inputs["initrd_sha384"],
    )
    assert hexes(replay(events_of(steps))[1:3]) == list(case["expected"].values())


def steps_for(name, events):
    """Takes from a real log only what a release would list; all the rest is predicted."""
    (hob,) = (vector for vector in Case("measure/td-hob")["expected"] if vector["case"] == name)
    debian_13 = Case("measure/mrtd-debian")["expected"][1]
    order, option = parse_log(Case("measure/ccel-qemu-direct").read("ccel.bin")).events[12:14]
    return direct_boot(
        td_hob=td_hob_digest(hob["memory_bytes"], hob["accepted_ranges"], TD_HOB_ADDRESS),
        variable_store=bytes.fromhex(debian_13["cfv_sha384"]),
        acpi=[event.digest for event in events[8:11]],
        boot_variables=[order.data[-2:], option.data[48:]],
        kernel=[events[11].digest],
        command_line=events[16].digest,
        initrd=events[17].digest,
    )


@pytest.mark.parametrize("name", ["ccel-qemu-direct", "dstack-2g", "dstack-1gpu-64g"])
def test_real_direct_boots_follow_the_template(name):
    case = Case(f"measure/{name}")
    events = dstack_events(case) if "dstack" in name else parse_log(case.read("ccel.bin")).events
    steps = steps_for(name, events)
    assert differences([event for event in events if event.register < 3], steps) == []
    assert replay(events_of(steps))[:3] == parse_quote(case.read("quote.bin")).rtmrs[:3]


def test_a_real_boot_from_disk_does_not_follow_it():
    direct, disk = (
        parse_log(Case(f"measure/ccel-qemu-{n}").read("ccel.bin")).events for n in ("direct", "uki")
    )
    steps = steps_for("ccel-qemu-direct", direct)
    assert [found.reason for found in differences(disk, steps)] == [Reason.BOOT_SEQUENCE]
    # That firmware has a SecureBoot variable, whose digest is the template's second choice.
    assert disk[2].digest == steps[2].digests[1]


def test_mrtd_of_googles_synthetic_firmware():
    case = Case("measure/mrtd-synthetic")
    firmware = Firmware(gzip.decompress(case.read("firmware.bin.gz")))
    assert firmware.mrtd().hex() == case["expected"]["mrtd_single_pass"]


def test_mrtd_of_debians_firmware(tmp_path):
    vectors = {vector["sha256"]: vector for vector in Case("measure/mrtd-debian")["expected"]}
    image = debians_ovmf(tmp_path).read_bytes()
    if not (vector := vectors.get(hashlib.sha256(image).hexdigest())):
        pytest.skip("the test data has no values for the locked version of Debian's OVMF")
    firmware = Firmware(image)
    assert firmware.mrtd().hex() == vector["mrtd_single_pass"]
    assert firmware.mrtd(two_pass=True).hex() == vector["mrtd_two_pass"]
    assert firmware.variable_store().hex() == vector["cfv_sha384"]
    if vector["cfv_equals_real_logs"]:
        real = parse_log(Case("measure/ccel-qemu-direct").read("ccel.bin")).events
        assert firmware.td_hob(2 << 30) == real[0].digest


@pytest.mark.full
@pytest.mark.parametrize(
    ("sha256", "two_pass", "mrtd"),
    [
        pytest.param(
            "9e807cb2cd4313406a3aa4becc0836671a5c64ca7bdc08a45e15260184b446bf",
            False,
            "7357a10d2e2724dffe68813e3cc4cfcde6814d749f2fb62e3953e54f6e0b50a2"
            "19786afe2cd478f684b52c61837e1114",
            id="Ubuntu's ovmf 2025.02-3ubuntu2, by virtee/tdx-measure",
        ),
        pytest.param(
            "76888ce69c91aed86c43f840b913899b40b981964b7ce6018667f91ad06301f0",
            True,
            "f06dfda6dce1cf904d4e2bab1dc370634cf95cefa2ceb2de2eee127c93826980"
            "90d7a4a13e14c536ec6c9c3c8fa87077",
            id="dstack 0.5.9",
        ),
    ],
)
def test_mrtd_of_published_firmware(sha256, two_pass, mrtd):
    paths = filter(None, os.environ.get("OTRO_TEST_OVMF", "").split(os.pathsep))
    images = {hashlib.sha256(i).hexdigest(): i for i in (Path(p).read_bytes() for p in paths)}
    if sha256 not in images:
        pytest.skip(f"OTRO_TEST_OVMF names no firmware with the SHA-256 {sha256}")
    assert Firmware(images[sha256]).mrtd(two_pass=two_pass).hex() == mrtd


def test_mrtd_covers_the_code_and_rtmr0_the_variable_store():
    genuine, code, store = (
        Firmware(i) for i in (FIRMWARE, flipped(FIRMWARE, 0x1800), flipped(FIRMWARE, 0))
    )
    assert code.mrtd() != genuine.mrtd() == store.mrtd()
    assert code.variable_store() == genuine.variable_store() != store.variable_store()


@pytest.mark.skipif(not shutil.which("osslsigncode"), reason="osslsigncode is not installed")
def test_authenticode_agrees_with_osslsigncode(tmp_path):
    signer, image = issue("Signer", ec.SECP256R1()), KERNEL + b"trailer."
    key = signer.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    for name, data in {"key": key, "chain": to_pem(signer.chain), "kernel": image}.items():
        (tmp_path / name).write_bytes(data)
    command = "osslsigncode sign -h sha384 -certs chain -key key -in kernel -out signed"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    signed = (tmp_path / "signed").read_bytes()
    assert authenticode(image) in signed
    assert authenticode(signed) == authenticode(image)


@pytest.mark.parametrize(("memory", "top"), [(1 << 30, 1 << 30), (64 << 30, 2 << 30)])
def test_qemu_puts_the_initrd_below_its_acpi_area(memory, top):
    patched = patch_like_qemu(KERNEL, 0x5000, memory)
    assert struct.unpack_from("<II", patched, 0x218) == (top - 0x28000 - 0x6000, 0x5000)
    assert patched[0x210:0x212] + patched[0x224:0x22C] == bytes.fromhex("b081 00fe0000 00000200")


@pytest.mark.skipif(not shutil.which("qemu-system-x86_64"), reason="QEMU is not installed")
@pytest.mark.parametrize("memory_mib", [1024, 2815, 2816])
def test_the_patched_header_is_the_one_that_qemu_offers_the_firmware(memory_mib, tmp_path):
    """Outside TDX every QEMU patches the header. Its test protocol reads fw_cfg without a boot."""
    kernel, initrd, size = KERNEL.ljust(0x2000, b"\0"), bytes(12345), 0x240
    (tmp_path / "kernel").write_bytes(kernel)
    (tmp_path / "initrd").write_bytes(initrd)
    command = (
        f"qemu-system-x86_64 -machine q35 -accel tcg -S -m {memory_mib} -nodefaults -display none "
        "-kernel kernel -initrd initrd -append ro -qtest stdio -qtest-log /dev/null"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command.split(), cwd=tmp_path, **pipes) as qemu:
        try:
            # Selects FW_CFG_SETUP_DATA, then reads it a byte at a time.
            print("outw 0x510 0x18", *["inb 0x511"] * size, sep="\n", file=qemu.stdin, flush=True)
            _, *answers = (qemu.stdout.readline() for _ in range(size + 1))
        finally:
            qemu.kill()
    offered = bytes(int(answer.removeprefix("OK"), 16) for answer in answers)
    assert offered == patch_like_qemu(kernel, len(initrd), memory_mib << 20)[:size]


def test_an_initrd_too_large_for_the_shape():
    with pytest.raises(UsageError, match="does not fit"):
        patch_like_qemu(KERNEL, 1 << 30, 1 << 30)


def test_the_command_line_is_measured_as_the_firmware_passes_it():
    utf16 = b"".join(bytes([byte, 0]) for byte in b"ro initrd=initrd\0")
    assert command_line_digest("ro") == sha384(utf16)


def test_files_that_are_not_firmware_or_a_kernel():
    for size in range(0, len(KERNEL), 7):
        with pytest.raises(UsageError, match="kernel"):
            authenticode(KERNEL[:size])
    for image in (b"", KERNEL, FIRMWARE[:-1], FIRMWARE[0x1000:], flipped(FIRMWARE, 0x1000)):
        with pytest.raises(UsageError, match="firmware"):
            Firmware(image)


def test_a_shape_is_recorded_only_with_the_tables_that_were_measured():
    events = list(parse_log(Case("measure/ccel-qemu-direct").read("ccel.bin")).events)
    tables = b"loader", b"rsdp", b"tables"
    events[8:11] = [Event(0, sha384(table)) for table in tables]
    boot = {"memory_mib": 2048, "vcpus": 2, "boot_log": encode_log(events)}
    shape = Shape.record("small", acpi=tables, **boot)
    assert shape.acpi == tuple(map(sha384, tables))
    assert shape.boot_variables[0] == bytes(2)
    assert "UiApp".encode("utf-16-le") in shape.boot_variables[1]
    with pytest.raises(UsageError, match="not those that the log measured"):
        Shape.record("small", acpi=(b"loader", b"rsdp", b"harmless tables"), **boot)
