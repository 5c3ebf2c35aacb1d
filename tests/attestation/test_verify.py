"""The whole verification: roots, binding, release, boot and model."""

import json
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from otro_attestation import guest, simulator
from otro_attestation.boot.kernel import authenticode, patch_like_qemu
from otro_attestation.boot.log import Event, sha384
from otro_attestation.bundle import gpu_nonce, report_data
from otro_attestation.certificates import fingerprint
from otro_attestation.collateral import IntelCollateral
from otro_attestation.release import Release
from otro_attestation.roots import SIMULATED_ROOTS
from otro_attestation.signing import SignedRelease
from otro_attestation.simulator import intel, nvidia
from otro_attestation.simulator.boot import INITRD, KERNEL, encode_log
from otro_base.reasons import Reason
from tests.attestation.recordings import COMPLETE_H100, Case
from tests.attestation.scene import (
    MODEL,
    NONCE,
    NOW,
    OTHER_NONCE,
    TLS_KEY,
    Scene,
    changed,
    configuration,
    flipped,
    refused,
)

TRUSTED, OPERATOR = (Ed25519PrivateKey.from_private_bytes(seed * 32) for seed in (b"t", b"o"))
SIGNERS = [f"ed25519:{TRUSTED.public_key().public_bytes_raw().hex()}"]


def test_a_trusted_guest_is_verified_and_labelled_as_simulated(scene):
    verified = scene.verify()
    assert verified.simulated
    assert (verified.release.serial, verified.release_digest) == (7, scene.release.digest)
    assert verified.configuration.model.root_hash == MODEL
    assert (verified.tls_key, verified.shape) == (TLS_KEY, "synthetic")
    assert [c.component for c in verified.checks if c.waived] == ["Trust roots", "Release"]


def test_one_quote_answers_each_nonce_in_its_batch(scene):
    assert scene.verify(nonce=OTHER_NONCE).tcb_status == "UpToDate"


def test_the_test_roots_are_the_published_ones():
    roots = intel.ROOT, nvidia.DEVICE_ROOT, nvidia.RIM_ROOT
    assert tuple(fingerprint(root.certificate) for root in roots) == SIMULATED_ROOTS


def test_simulated_evidence_is_refused_by_default_even_for_a_production_release(scene):
    scene.pin(changed(scene.manifest, profile="h100"))
    assert scene.verify().simulated
    with refused(Reason.SIMULATED, "test keys"):
        scene.verify(unsafe_allow_simulated=False)


def test_a_rehearsal_release_is_refused_under_the_vendors_roots_too(scene, monkeypatch):
    monkeypatch.setattr("otro_attestation.verify.choose_roots", lambda *_: SIMULATED_ROOTS)
    with refused(Reason.SIMULATED, "rehearsal image"):
        scene.verify(unsafe_allow_simulated=False)


def test_a_real_gpu_does_not_mix_with_a_simulated_platform(scene):
    case = Case(COMPLETE_H100)
    real = changed(
        scene.guest.gpu(NONCE), report=case.read("report.bin"), chain=case.read("chain.pem")
    )
    scene.guest.gpu = lambda nonce: real
    with refused(Reason.GPU_CHAIN, "pinned root"):
        scene.verify()


def test_a_real_quote_from_another_guest_does_not_vouch_for_a_bundle():
    case = Case("tdx/confai-v4-3ab56d")
    scene = Scene(now=case.at)
    bundle = scene.bundle(intel=IntelCollateral.model_validate_json(case.read("collateral.json")))
    with refused(Reason.BINDING_MISMATCH):
        scene.verify(changed(bundle, quote=case.read("quote.bin")))


def test_a_time_without_a_zone_is_a_programming_error(scene):
    with pytest.raises(ValueError, match="time zone"):
        scene.verify(at=NOW.replace(tzinfo=None))


class TestBinding:
    def test_stale_nonce(self, scene):
        with refused(Reason.NONCE_MISMATCH):
            scene.verify(scene.bundle(nonces=[OTHER_NONCE]))

    def test_nonce_added_to_an_old_bundle(self, scene):
        old = scene.bundle(nonces=[OTHER_NONCE])
        with refused(Reason.BINDING_MISMATCH):
            scene.verify(changed(old, nonces=(OTHER_NONCE, NONCE)))

    def test_another_tls_key(self, scene):
        with refused(Reason.TLS_KEY_MISMATCH):
            scene.verify(tls_key=b"a relay's key")

    def test_relay_that_writes_its_own_key_into_the_bundle(self, scene):
        with refused(Reason.BINDING_MISMATCH):
            scene.verify(changed(scene.bundle(), tls_key=b"relay"), tls_key=b"relay")

    def test_gpu_evidence_swapped_for_other_valid_evidence(self, scene):
        bundle = scene.bundle()
        other = scene.guest.gpu(gpu_nonce(bundle.nonces, TLS_KEY))
        with refused(Reason.BINDING_MISMATCH):
            scene.verify(changed(bundle, gpu=other))

    def test_gpu_evidence_removed(self, scene):
        with refused(Reason.BINDING_MISMATCH):
            scene.verify(changed(scene.bundle(), gpu=None))

    def test_guest_with_no_gpu(self, scene):
        scene.guest.gpu = lambda nonce: None
        with refused(Reason.GPU_MISSING):
            scene.verify()

    def test_gpu_evidence_made_for_another_key(self, scene):
        scene.guest.gpu = lambda _: scene.guest.device.evidence(
            gpu_nonce([OTHER_NONCE, NONCE], b"x")
        )
        with refused(Reason.GPU_NONCE_MISMATCH):
            scene.verify()

    def test_devtools_flag_cleared_on_the_way(self, scene):
        scene.gpu(mode=replace(nvidia.CONFIDENTIAL, devtools=True))
        bundle = scene.bundle()
        with refused(Reason.BINDING_MISMATCH):
            scene.verify(changed(bundle, gpu=changed(bundle.gpu, mode=nvidia.CONFIDENTIAL)))

    def test_configuration_swapped_on_the_way(self, scene):
        with refused(Reason.BINDING_MISMATCH):
            scene.verify(changed(scene.bundle(), configuration=scene.configuration + b" "))

    def test_bytes_can_not_move_between_fields(self):
        assert report_data([NONCE], OTHER_NONCE + b"k", None, b"") != report_data(
            [NONCE, OTHER_NONCE], b"k", None, b""
        )
        assert report_data([NONCE], b"ab", None, b"c") != report_data([NONCE], b"a", None, b"bc")

    @pytest.mark.parametrize("nonces", [[], [b"short"], [NONCE] * 257])
    def test_the_guest_takes_only_well_formed_nonces(self, scene, nonces):
        with pytest.raises(ValueError, match="nonces"):
            scene.bundle(nonces=nonces)


class TestRelease:
    def test_nothing_is_trusted_by_default(self, scene):
        scene.release = scene.release.signed_by(OPERATOR)
        with refused(Reason.RELEASE_UNTRUSTED, scene.release.digest):
            scene.verify(releases=[])

    def test_a_chosen_signer_stands_in_for_a_pin(self, scene):
        scene.release = scene.release.signed_by(OPERATOR).signed_by(TRUSTED)
        assert scene.verify(releases=[], signers=SIGNERS).release.serial == 7

    def test_altered_release_signed_by_the_operator(self, scene):
        genuine = scene.release.signed_by(TRUSTED)
        scene.guest, altered = simulator.rehearsal(scene.configuration, serial=8)
        signatures = genuine.signatures + altered.signed_by(OPERATOR).signatures
        scene.release = changed(altered, signatures=signatures)
        assert scene.verify(releases=[altered.digest]).release.serial == 8
        with refused(Reason.RELEASE_UNTRUSTED):
            scene.verify(signers=SIGNERS)

    def test_minimum_release(self, scene):
        scene.verify(minimum_release=7)
        with refused(Reason.RELEASE_TOO_OLD):
            scene.verify(minimum_release=8)

    def test_manifest_of_a_later_format(self, scene):
        scene.release = SignedRelease(manifest=scene.release.manifest.replace(b": 1,", b": 2,", 1))
        with refused(Reason.RELEASE_MALFORMED, "version"):
            scene.verify(releases=[scene.release.digest])


class TestModel:
    def test_another_model(self):
        with refused(Reason.MODEL_UNTRUSTED, (b"x" * 32).hex()):
            Scene(configuration(b"x" * 32)).verify()

    def test_only_a_chosen_signer_can_vouch_for_a_model(self, scene):
        scene.pin(changed(scene.manifest, models=(MODEL,)))
        scene.release = scene.release.signed_by(TRUSTED)
        scene.verify(models=[], signers=SIGNERS)
        with refused(Reason.MODEL_UNTRUSTED):
            scene.verify(models=[])

    def test_the_tenants_own_list_overrides_the_signers(self, scene):
        scene.pin(changed(scene.manifest, models=(MODEL,)))
        scene.release = scene.release.signed_by(TRUSTED)
        with refused(Reason.MODEL_UNTRUSTED):
            scene.verify(models=["00" * 32], signers=SIGNERS)

    def test_a_setting_that_this_client_does_not_know(self):
        settings = json.dumps(json.loads(configuration()) | {"log_prompts": True}).encode()
        with refused(Reason.CONFIGURATION_MALFORMED, "log_prompts"):
            Scene(settings).verify()


class TestBoot:
    def reboot(self, scene, *, kernel=KERNEL, initrd=INITRD, extra="", settings=None):
        line = scene.manifest.command_line_for(settings or scene.configuration) + extra
        scene.guest = simulator.Simulator.booted(kernel=kernel, initrd=initrd, command_line=line)

    def test_changed_command_line(self, scene):
        self.reboot(scene, extra=" init=/bin/sh")
        with refused(Reason.COMMAND_LINE_MISMATCH):
            scene.verify()

    def test_booted_with_another_configuration_than_it_shows(self, scene):
        self.reboot(scene, settings=configuration(b"x" * 32))
        with refused(Reason.COMMAND_LINE_MISMATCH):
            scene.verify()

    def test_changed_kernel(self, scene):
        self.reboot(scene, kernel=flipped(KERNEL, -1))
        with refused(Reason.KERNEL_MISMATCH):
            scene.verify()

    def test_kernel_patched_by_an_older_qemu(self, scene):
        patched = patch_like_qemu(KERNEL, len(INITRD), simulator.SHAPE.memory_bytes)
        assert authenticode(patched) != authenticode(KERNEL)
        self.reboot(scene, kernel=patched)
        scene.verify()

    def test_changed_initrd(self, scene):
        self.reboot(scene, initrd=INITRD + b"!")
        with refused(Reason.INITRD_MISMATCH):
            scene.verify()

    def test_changed_firmware(self, scene):
        scene.guest.mrtd = sha384(b"other firmware")
        with refused(Reason.FIRMWARE_MISMATCH, "MRTD"):
            scene.verify()

    @pytest.mark.parametrize(
        ("positions", "reason"),
        [
            ([0, 12, 13], Reason.SHAPE_UNKNOWN),
            (range(1, 7), Reason.FIRMWARE_MISMATCH),
            ([8, 9, 10], Reason.ACPI_UNKNOWN),
            ([7, 14, 15, 18, 19], Reason.BOOT_SEQUENCE),
        ],
    )
    def test_every_other_event_is_pinned(self, scene, positions, reason):
        genuine = scene.guest.events
        for position in positions:
            scene.guest.events = list(genuine)
            scene.guest.events[position] = genuine[position]._replace(digest=sha384(b"the host's"))
            with refused(reason):
                scene.verify()

    def test_reordered_log(self, scene):
        events = list(scene.guest.events)
        events[8], events[10] = events[10], events[8]
        with refused(Reason.BOOT_LOG_MISMATCH, "RTMR0"):
            scene.verify(changed(scene.bundle(), boot_log=encode_log(events)))

    def test_log_reordered_across_registers(self, scene):
        scene.guest.events.sort(key=lambda event: event.register)
        with refused(Reason.BOOT_SEQUENCE):
            scene.verify()

    def test_known_digests_measured_in_another_order_under_the_right_labels(self, scene):
        events = scene.guest.events
        loader, tables = events[8], events[10]
        events[8] = loader._replace(digest=tables.digest)
        events[10] = tables._replace(digest=loader.digest)
        with refused(Reason.ACPI_UNKNOWN):
            scene.verify()

    @pytest.mark.parametrize("register", range(4))
    def test_an_extra_measurement_whether_logged_or_not(self, scene, register):
        log = scene.guest.boot_log()
        scene.guest.events.append(Event(register, sha384(b"an option ROM")))
        with refused(Reason.BOOT_SEQUENCE):
            scene.verify()
        with refused(Reason.BOOT_LOG_MISMATCH, f"RTMR{register}"):
            scene.verify(changed(scene.bundle(), boot_log=log))

    def test_shapes_match_whole_and_never_in_parts(self, scene):
        larger = changed(simulator.SHAPE, name="larger", memory_mib=8192, acpi=(sha384(b""),) * 3)
        scene.pin(
            Release.predict(
                name="two-shapes",
                serial=7,
                profile="rehearsal",
                firmware=simulator.FIRMWARE,
                kernel=KERNEL,
                initrd=INITRD,
                command_line=scene.manifest.command_line,
                shapes=[larger, simulator.SHAPE],
            )
        )
        assert scene.verify().shape == "synthetic"
        scene.guest.events[0] = Event(0, scene.manifest.shapes[0].td_hob)
        with refused(Reason.SHAPE_UNKNOWN, "memory map"):
            scene.verify()

    def test_release_with_no_shape(self, scene):
        scene.pin(changed(scene.manifest, shapes=()))
        with refused(Reason.SHAPE_UNKNOWN):
            scene.verify()


class TestActivation:
    def test_a_verified_gpu_becomes_ready(self, scene):
        guest.activate_gpu(scene.guest, scene.guest.collateral(NOW), NOW)
        assert scene.guest.gpu_ready

    @pytest.mark.parametrize(
        ("fault", "reason"),
        [
            ({"revoked": (nvidia.BOOT_ROM,)}, Reason.OCSP_REVOKED),
            ({"mode": replace(nvidia.CONFIDENTIAL, devtools=True)}, Reason.GPU_DEVTOOLS_ON),
        ],
    )
    def test_a_refused_gpu_does_not(self, scene, fault, reason):
        scene.gpu(**fault)
        with refused(reason):
            guest.activate_gpu(scene.guest, scene.guest.collateral(NOW), NOW)
        assert not scene.guest.gpu_ready
