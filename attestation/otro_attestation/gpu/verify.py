"""Judges a GPU's evidence against NVIDIA's manifests and a tenant's policy."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from otro_attestation.checklist import Checklist
from otro_attestation.gpu.device import Device, authenticate_device, check_firmware_id
from otro_attestation.gpu.report import Report
from otro_attestation.gpu.revocation import check_revocation
from otro_attestation.gpu.rim import Rim, authenticate_rim, claimed_version
from otro_attestation.policy import Policy
from otro_attestation.roots import Roots
from otro_base.errors import RefusedError
from otro_base.reasons import Reason


def verify_gpu(
    raw_report: bytes,
    chain: bytes,
    *,
    nonce: bytes,
    rims: Sequence[bytes],
    ocsp: Sequence[bytes],
    policy: Policy,
    roots: Roots,
    at: datetime,
    checklist: Checklist,
    unsafe_skip_ocsp: bool = False,
) -> Device:
    device = authenticate_device(raw_report, chain, roots.nvidia_device, at)
    report = device.report
    checklist.passed("GPU certificates", "a GH100, certified under the pinned root")
    if report.nonce != nonce:
        raise RefusedError(Reason.GPU_NONCE_MISMATCH, "the GPU's report carries another nonce")
    checklist.passed("GPU report", "signed by this GPU, for this nonce")
    checklist.facts.update(
        gpu=device.id, driver_version=report.driver_version, vbios_version=report.vbios_version
    )

    manifests = []
    for part, version, rim_id in (
        ("VBIOS", report.vbios_version, report.vbios_rim_id),
        ("driver", report.driver_version, report.driver_rim_id),
    ):
        manifests.append(_matching_rim(report, version, rim_id, rims, roots.nvidia_rim, at))
        checklist.passed("GPU firmware", f"{part} {version} matches its signed manifest")
    vbios, driver = manifests
    if shared := vbios.measurements.keys() & driver.measurements.keys():
        raise RefusedError(Reason.RIM_CONFLICT, f"both manifests claim indexes {sorted(shared)}")
    check_firmware_id(device)
    if report.multi_gpu:
        raise RefusedError(Reason.GPU_UNSUPPORTED, "the GPU reports a multi-GPU mode")

    if unsafe_skip_ocsp:
        checklist.waived("NVIDIA revocation", "NOT CHECKED: this GPU or firmware may be revoked")
    else:
        grace = timedelta(hours=policy.ocsp_grace_hours)
        due = check_revocation([device.revocable_chain, vbios.chain, driver.chain], ocsp, at, grace)
        if at > due:
            checklist.waived("NVIDIA revocation", f"overdue since {due}, within your grace period")
        else:
            checklist.passed("NVIDIA revocation", f"nothing is revoked; next update {due}")

    if policy.gpus is not None and device.id not in policy.gpus:
        raise RefusedError(Reason.GPU_NOT_ALLOWED, f"GPU {device.id} is not listed")
    checklist.passed("GPU identity", device.id)
    return device


def _matching_rim(
    report: Report, version: str, rim_id: str, files: Sequence[bytes], root: str, at: datetime
) -> Rim:
    """A manifest names its version but not its board, so several may have to be tried."""
    refusal = RefusedError(Reason.RIM_MISSING, f"there is no readable manifest {rim_id}")
    for xml in files:
        if claimed_version(xml) != version:
            continue
        try:
            rim = authenticate_rim(xml, root, at)
        except RefusedError as error:
            refusal = RefusedError(error.reason, f"{rim_id}: {error.detail}")
            continue
        mismatches = rim.mismatches(report)
        if rim.version == version and not mismatches:
            return rim
        refusal = RefusedError(
            Reason.GPU_MEASUREMENT, f"the GPU differs from {rim_id} at indexes {mismatches}"
        )
    raise refusal
