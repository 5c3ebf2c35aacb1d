"""Each check on the TDX platform, failing alone."""

import struct
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from otro_attestation.certificates import to_pem
from otro_attestation.simulator import intel
from otro_attestation.simulator.pki import issue
from otro_attestation.tdx.authenticate import TCB_SIGNER
from otro_attestation.tdx.verify import SEPT_VE_DISABLE
from otro_base.reasons import Reason
from tests.attestation.scene import NOW, changed, flipped, refused

YESTERDAY = NOW - timedelta(days=1)
ROGUE_ROOT = issue("Rogue root", ec.SECP256R1(), authority=True)
ADVISORIES = ("INTEL-SA-01192", "INTEL-SA-01245")


def pck(issuer, **options):
    extensions = [intel.pck_extension(bytes(16))]
    return issue("Intel SGX PCK Certificate", issuer, extensions=extensions, **options)


def pck_authority(root, **options):
    return issue("Intel SGX PCK Platform CA", root, **{"authority": True} | options)


FAULTS = {
    "debug": ({"attributes": SEPT_VE_DISABLE | 1}, Reason.TD_DEBUG),
    "profiling": ({"attributes": SEPT_VE_DISABLE | 1 << 4}, Reason.TD_ATTRIBUTES),
    "migratable": ({"attributes": SEPT_VE_DISABLE | 1 << 29}, Reason.TD_ATTRIBUTES),
    "perfmon": ({"attributes": SEPT_VE_DISABLE | 1 << 63}, Reason.TD_ATTRIBUTES),
    "EPT violations reach the guest": ({"attributes": 0}, Reason.TD_ATTRIBUTES),
    "processor trace": ({"xfam": 0x603E7}, Reason.TD_FEATURES),
    "last-branch records": ({"xfam": 0x682E7}, Reason.TD_FEATURES),
    "out of date": ({"tcb_status": "OutOfDate"}, Reason.TCB_STATUS),
    "needs hardening": ({"tcb_status": "SWHardeningNeeded"}, Reason.TCB_STATUS),
    "needs configuration": ({"tcb_status": "ConfigurationNeeded"}, Reason.TCB_STATUS),
    "revoked TCB": ({"tcb_status": "Revoked"}, Reason.TCB_REVOKED),
    "old microcode": ({"required_platform_svn": 6}, Reason.TCB_UNKNOWN),
    "old TDX module": ({"required_module_svn": 6}, Reason.TDX_MODULE),
    "old quoting enclave": ({"required_qe_svn": 6}, Reason.QUOTING_ENCLAVE),
    "superseded collateral": ({"tcb_evaluation": 16}, Reason.COLLATERAL_SUPERSEDED),
    "revoked PCK": ({"revoked": (intel.PCK,)}, Reason.PCK_REVOKED),
    "revoked PCK authority": ({"revoked": (intel.PCK_AUTHORITY,)}, Reason.PCK_REVOKED),
    "revoked TCB signer": ({"revoked": (intel.SIGNER,)}, Reason.PCK_REVOKED),
    "expired PCK": ({"pck": pck(intel.PCK_AUTHORITY, expires=YESTERDAY)}, Reason.PCK_CHAIN),
    "expired PCK authority": (
        {"pck": pck(pck_authority(intel.ROOT, expires=YESTERDAY))},
        Reason.PCK_CHAIN,
    ),
    "PCK under another root": ({"pck": pck(pck_authority(ROGUE_ROOT))}, Reason.PCK_CHAIN),
    "PCK issued by a leaf": (
        {"pck": pck(pck_authority(intel.ROOT, authority=False))},
        Reason.PCK_CHAIN,
    ),
}


@pytest.mark.parametrize(("fault", "reason"), FAULTS.values(), ids=FAULTS)
def test_platform_fault(scene, fault, reason):
    scene.platform(**fault)
    with refused(reason):
        scene.verify()


@pytest.mark.parametrize("document", ["tcb_info_signer", "qe_identity_signer"])
@pytest.mark.parametrize(
    "signer",
    [
        pytest.param(intel.PCK, id="a PCK leaf"),
        pytest.param(issue("Another service", intel.ROOT), id="another leaf of the root"),
        pytest.param(issue(TCB_SIGNER, intel.PCK_AUTHORITY), id="the name, under the PCK CA"),
        pytest.param(issue(TCB_SIGNER, ROGUE_ROOT), id="the name, under another root"),
        pytest.param(issue(TCB_SIGNER, intel.ROOT, expires=YESTERDAY), id="expired"),
    ],
)
def test_collateral_signed_by(scene, document, signer):
    scene.platform(**{document: signer})
    with refused(Reason.COLLATERAL_SIGNER):
        scene.verify()


def test_collateral_signed_by_a_pck_leaf_but_sent_with_intels_chain(scene):
    scene.platform(tcb_info_signer=intel.PCK)
    forged = scene.guest.platform.collateral(NOW)
    forged = changed(forged, tcb_info_issuer_chain=to_pem(intel.SIGNER.chain).decode())
    with refused(Reason.COLLATERAL_SIGNATURE):
        scene.verify(scene.bundle(intel=forged))


@pytest.mark.parametrize("days", [-31, 1])
@pytest.mark.parametrize(
    "fields",
    [
        ["tcb_info", "tcb_info_signature"],
        ["qe_identity", "qe_identity_signature"],
        ["pck_crl"],
        ["root_ca_crl"],
    ],
)
def test_one_part_of_the_collateral_is_expired_or_from_the_future(scene, fields, days):
    current, other = (scene.guest.platform.collateral(NOW + timedelta(d)) for d in (0, days))
    mixed = changed(current, **{field: getattr(other, field) for field in fields})
    with refused(Reason.COLLATERAL_EXPIRED):
        scene.verify(scene.bundle(intel=mixed))


@pytest.mark.parametrize(
    "field", ["tcb_info_signature", "qe_identity_signature", "pck_crl", "root_ca_crl"]
)
def test_damaged_collateral_signature(scene, field):
    collateral = scene.guest.platform.collateral(NOW)
    damaged = changed(collateral, **{field: flipped(getattr(collateral, field), -1)})
    with refused(Reason.COLLATERAL_SIGNATURE):
        scene.verify(scene.bundle(intel=damaged))


@pytest.mark.parametrize(
    ("hidden", "shown"), [("pck_crl", "root_ca_crl"), ("root_ca_crl", "pck_crl")]
)
def test_a_revocation_list_can_not_be_replaced_with_the_other(scene, hidden, shown):
    collateral = scene.guest.platform.collateral(NOW)
    with refused(Reason.COLLATERAL_MISMATCH):
        scene.verify(
            scene.bundle(intel=changed(collateral, **{hidden: getattr(collateral, shown)}))
        )


@pytest.mark.parametrize("document", ["tcb_info", "qe_identity"])
def test_either_document_may_be_the_superseded_one(scene, document):
    current = scene.guest.platform.collateral(NOW)
    old = intel.SimulatedPlatform(tcb_evaluation=16).collateral(NOW)
    fields = {field: getattr(old, field) for field in (document, f"{document}_signature")}
    with refused(Reason.COLLATERAL_SUPERSEDED):
        scene.verify(scene.bundle(intel=changed(current, **fields)))


# In the header, MRTD, the signature, the attestation key and the quoting enclave's report.
@pytest.mark.parametrize("offset", [30, 200, 650, 720, 800])
def test_forged_quote(scene, offset):
    bundle = scene.bundle()
    with refused(Reason.QUOTE_SIGNATURE):
        scene.verify(changed(bundle, quote=flipped(bundle.quote, offset)))


@pytest.mark.parametrize("version", [3, 4])
def test_sgx_quote(scene, version):
    bundle = scene.bundle()
    with refused(Reason.QUOTE_NOT_TDX):
        scene.verify(changed(bundle, quote=struct.pack("<HHI", version, 2, 0) + bundle.quote[8:]))


def test_sgx_body_behind_a_tdx_header(scene):
    bundle = scene.bundle()
    quote = b"\5" + bundle.quote[1:48] + struct.pack("<HI384x", 1, 384) + bundle.quote[632:]
    with refused(Reason.QUOTE_NOT_TDX):
        scene.verify(changed(bundle, quote=quote))


def test_only_zeros_may_follow_a_quote(scene):
    bundle = scene.bundle()
    scene.verify(changed(bundle, quote=bundle.quote + bytes(70)))
    with refused(Reason.QUOTE_MALFORMED):
        scene.verify(changed(bundle, quote=bundle.quote + b"\0\1"))


def test_platform_allow_list(scene):
    scene.verify(platforms=["00" * 16, scene.verify().platform])
    with refused(Reason.PLATFORM_NOT_ALLOWED):
        scene.verify(platforms=["00" * 16])


class TestExceptions:
    @pytest.fixture(autouse=True)
    def out_of_date(self, scene):
        scene.platform(tcb_status="OutOfDate", advisories=ADVISORIES)

    def exception(self, **fields):
        return [{"status": "OutOfDate", "advisories": ADVISORIES, "expires": "2026-06-02"} | fields]

    def test_an_exception_is_shown_as_one(self, scene):
        verified = scene.verify(tcb_exceptions=self.exception())
        assert verified.tcb_status == "OutOfDate"
        assert "Platform TCB" in [check.component for check in verified.checks if check.waived]

    @pytest.mark.parametrize(
        "fields",
        [
            {"expires": "2026-06-01"},
            {"status": "SWHardeningNeeded"},
            {"advisories": ADVISORIES[:1]},
        ],
    )
    def test_an_exception_covers_only_what_it_names(self, scene, fields):
        with refused(Reason.TCB_STATUS):
            scene.verify(tcb_exceptions=self.exception(**fields))

    def test_a_refused_advisory_overrides_an_exception(self, scene):
        with refused(Reason.TCB_ADVISORY):
            scene.verify(tcb_exceptions=self.exception(), refused_advisories=ADVISORIES[1:])
