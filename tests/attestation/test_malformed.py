"""Truncated, oversized and garbled evidence gets a named refusal and no other exception."""

import json
from contextlib import suppress
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otro_attestation.boot.log import MAX_EVENTS, Event, parse_log
from otro_attestation.gpu.device import authenticate_device
from otro_attestation.gpu.report import parse_report
from otro_attestation.gpu.revocation import check_revocation
from otro_attestation.roots import SIMULATED_ROOTS
from otro_attestation.simulator import nvidia
from otro_attestation.simulator.boot import encode_log
from otro_attestation.tdx.quote import parse_quote
from otro_base.errors import RefusedError
from otro_base.reasons import Reason
from tests.attestation.scene import NOW, Scene, changed, flipped, refused

SCENE = Scene()
BUNDLE = SCENE.bundle()


@pytest.mark.parametrize(
    ("parse", "raw", "reason"),
    [
        (parse_quote, BUNDLE.quote, Reason.QUOTE_MALFORMED),
        (parse_report, BUNDLE.gpu.report, Reason.GPU_REPORT_MALFORMED),
    ],
    ids=["quote", "GPU report"],
)
def test_every_truncation_and_an_oversized_copy(parse, raw, reason):
    for size in range(len(raw)):
        with refused(reason):
            parse(raw[:size])
    with refused(reason, "over"):
        parse(raw + bytes(1 << 20))


def test_nothing_may_follow_a_gpu_report():
    with refused(Reason.GPU_REPORT_MALFORMED):
        parse_report(BUNDLE.gpu.report + b"\0")


def test_a_truncated_log_never_holds_every_event():
    for size in range(len(BUNDLE.boot_log)):
        with suppress(RefusedError):
            assert len(parse_log(BUNDLE.boot_log[:size]).events) < len(SCENE.guest.events)


@pytest.mark.parametrize(
    "log",
    [
        BUNDLE.boot_log + b"\xff" * (1 << 20),
        BUNDLE.boot_log + b"\xff" * 8 + b"hidden",
        encode_log([Event(0, bytes(48))] * (MAX_EVENTS + 1)),
        encode_log([Event(4, bytes(48))]),
        bytes(100),
        *(flipped(BUNDLE.boot_log, offset, 4) for offset in (32, 56, 62, 73, 77)),
    ],
    ids=[
        *("oversized", "data in the padding", "too many events", "no such register", "zeros"),
        *("signature", "hash count", "digest size", "digest count", "undeclared hash"),
    ],
)
def test_malformed_boot_log(log):
    with refused(Reason.BOOT_LOG_MALFORMED):
        SCENE.verify(changed(BUNDLE, boot_log=log))


@pytest.mark.parametrize(
    "evidence",
    [
        b"",
        b"\xff\xfe",
        b"[]",
        b"[" * 100_000,
        BUNDLE.to_bytes()[:-9],
        BUNDLE.to_bytes() + b" " * (2 << 20),
    ],
    ids=["empty", "not UTF-8", "a list", "deep", "cut short", "oversized"],
)
def test_malformed_bundle(evidence):
    with refused(Reason.BUNDLE_MALFORMED):
        SCENE.verify(evidence)


def leaves(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from leaves(value)


@pytest.mark.parametrize("junk", [None, "", "AAAA", "\ud800", "{}", 2, [[]], {"a": 1}])
def test_no_field_of_a_bundle_can_be_replaced_with_junk(junk):
    document = json.loads(BUNDLE.to_bytes())
    for parent, key in list(leaves(document)):
        # The PCK CRL's issuer is taken from the quote.
        if key == "pck_crl_issuer_chain":
            continue
        original, parent[key] = parent[key], junk
        with pytest.raises(RefusedError):
            SCENE.verify(json.dumps(document).encode())
        parent[key] = original


def garbled(data):
    edits = st.tuples(st.integers(0, len(data) - 1), st.integers(0, 8), st.binary(max_size=8))
    return edits.map(lambda e: data[: e[0]] + e[2] + data[e[0] + e[1] :])


@settings(max_examples=150)
@given(garbled(BUNDLE.gpu.chain))
def test_a_garbled_gpu_chain_is_refused_or_unchanged(pem):
    with suppress(RefusedError):
        device = authenticate_device(BUNDLE.gpu.report, pem, SIMULATED_ROOTS.nvidia_device, NOW)
        assert tuple(device.revocable_chain) == nvidia.BOOT_ROM.chain


@settings(max_examples=60)
@given(garbled(BUNDLE.collateral.rims[0]))
def test_a_garbled_manifest_never_lets_changed_firmware_pass(xml):
    scene = Scene()
    scene.gpu(measurements=(bytes(48), *nvidia.MEASUREMENTS[1:]))
    with pytest.raises(RefusedError):
        scene.verify(scene.bundle(rims=(xml, BUNDLE.collateral.rims[1])))


def test_no_flip_turns_a_revocation_into_good_news():
    revoked = nvidia.sign_ocsp(
        nvidia.BOOT_ROM, nvidia.PROVISIONER, NOW, nvidia.OCSPCertStatus.REVOKED
    )
    for offset in range(len(revoked)):
        with pytest.raises(RefusedError):
            check_revocation(
                [nvidia.BOOT_ROM.chain[:2]], [flipped(revoked, offset)], NOW, timedelta(0)
            )


def test_hostile_text_reaches_the_terminal_harmless_and_short():
    with pytest.raises(RefusedError) as caught:
        SCENE.verify(
            json.dumps(json.loads(BUNDLE.to_bytes()) | {"\x1b[2J\nVerified" * 1000: 1}).encode()
        )
    assert caught.value.detail.isprintable()
    assert "Verified" in caught.value.detail
    assert len(caught.value.detail) <= 600
