"""Establishes that Intel vouches for a quote, and how Intel rates the platform."""

import json
from dataclasses import dataclass
from datetime import datetime

import dcap_qvl  # type: ignore[import-untyped]
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from otro_attestation.certificates import (
    Chain,
    common_name,
    ecdsa_key,
    load_chain,
    to_pem,
    verify_chain,
)
from otro_attestation.collateral import IntelCollateral
from otro_attestation.tdx.quote import Quote
from otro_base.errors import RefusedError, refusing
from otro_base.reasons import Reason

TCB_SIGNER = "Intel SGX TCB Signing"

# dcap-qvl fails with a message only. The first phrase found names the refusal; a message that
# has none of them is refused all the same.
_FAILURES = (
    ("qe report validation", Reason.QUOTING_ENCLAVE),
    ("debug mode is enabled", Reason.TD_DEBUG),
    ("sept_ve_disable", Reason.TD_ATTRIBUTES),
    ("td attributes", Reason.TD_ATTRIBUTES),
    ("td migration", Reason.TD_ATTRIBUTES),
    ("td profiling", Reason.TD_ATTRIBUTES),
    ("service td", Reason.TD_ATTRIBUTES),
    ("servtd", Reason.TD_ATTRIBUTES),
    ("revoked", Reason.TCB_REVOKED),
    ("expired", Reason.COLLATERAL_EXPIRED),
    ("failed to decode tcbinfo", Reason.COLLATERAL_MALFORMED),
    ("failed to decode qeidentity", Reason.COLLATERAL_MALFORMED),
    ("certificate chain", Reason.PCK_CHAIN),
    ("quote_collateral", Reason.COLLATERAL_SIGNATURE),
    ("fmspc mismatch", Reason.COLLATERAL_MISMATCH),
    ("non-tdx tcb info", Reason.COLLATERAL_MISMATCH),
    ("unsupported qe identity", Reason.COLLATERAL_MISMATCH),
    ("no matching tcb level", Reason.TCB_UNKNOWN),
    ("tdx module", Reason.TDX_MODULE),
    ("qe report hash", Reason.QUOTE_SIGNATURE),
    ("qe vendor", Reason.QUOTE_MALFORMED),
    ("qe ", Reason.QUOTING_ENCLAVE),
)


@dataclass(frozen=True)
class Platform:
    ppid: str
    tcb_status: str
    advisories: tuple[str, ...]
    tcb_evaluation: int


def authenticate_quote(
    quote: Quote, collateral: IntelCollateral, root: str, at: datetime
) -> Platform:
    verify_chain(quote.pck_chain, length=3, root=root, at=at, reason=Reason.PCK_CHAIN)
    pck, authority, root_certificate = quote.pck_chain
    tcb_chain = _tcb_signer(collateral.tcb_info_issuer_chain, root, at)
    qe_chain = _tcb_signer(collateral.qe_identity_issuer_chain, root, at)
    collateral.check_dates(at)
    _check_crl(collateral.root_ca_crl, root_certificate, [authority, tcb_chain[0], qe_chain[0]])
    _check_crl(collateral.pck_crl, authority, [pck])

    # Chains are encoded afresh, so that dcap-qvl's PEM parser can't find other certificates in
    # them than ours did.
    checked = dcap_qvl.QuoteCollateralV3(
        pck_crl_issuer_chain=to_pem(quote.pck_chain[1:]).decode(),
        root_ca_crl=collateral.root_ca_crl,
        pck_crl=collateral.pck_crl,
        tcb_info_issuer_chain=to_pem(tcb_chain).decode(),
        tcb_info=collateral.tcb_info,
        tcb_info_signature=collateral.tcb_info_signature,
        qe_identity_issuer_chain=to_pem(qe_chain).decode(),
        qe_identity=collateral.qe_identity,
        qe_identity_signature=collateral.qe_identity_signature,
    )
    now = int(at.timestamp())
    verifier = dcap_qvl.QuoteVerifier(root_certificate.public_bytes(Encoding.DER))
    try:
        # `claims_only` checks every signature and leaves the TCB status to our policy.
        result = verifier.verify_with_policy(
            quote.raw, checked, now, dcap_qvl.QuotePolicy.claims_only(now)
        )
    except ValueError as error:
        message = " ".join(str(error).split()).removeprefix("Verification failed: ")
        named = (reason for phrase, reason in _FAILURES if phrase in message.lower())
        raise RefusedError(next(named, Reason.QUOTE_SIGNATURE), message) from error
    if any(quote.padding):
        raise RefusedError(Reason.QUOTE_MALFORMED, "unsigned data follows the quote")
    claims = json.loads(result.to_json())
    return Platform(
        ppid=bytes(claims["platform"]["pck"]["ppid"]).hex(),
        tcb_status=claims["tcb"]["status"],
        advisories=tuple(claims["tcb"]["advisory_ids"]),
        tcb_evaluation=claims["tcb"]["eval_data_number"],
    )


def _tcb_signer(pem: str, root: str, at: datetime) -> Chain:
    """dcap-qvl takes any certificate under the root, even a PCK leaf whose key has leaked."""
    reason = Reason.COLLATERAL_SIGNER
    with refusing(Reason.COLLATERAL_MALFORMED, "the issuer chain does not parse"):
        chain = load_chain(pem.encode(), Reason.COLLATERAL_MALFORMED)
        signer = common_name(chain[0])
    if signer != TCB_SIGNER:
        raise RefusedError(reason, f"the collateral is signed by '{signer}', not '{TCB_SIGNER}'")
    verify_chain(chain, length=2, root=root, at=at, reason=reason)
    return chain


def _check_crl(der: bytes, issuer: x509.Certificate, issued: Chain) -> None:
    """dcap-qvl checks this again, but gives one message for every fault of a chain."""
    name = common_name(issuer)
    with refusing(Reason.COLLATERAL_MALFORMED, f"the CRL of '{name}' does not parse"):
        crl = x509.load_der_x509_crl(der)
        if crl.issuer != issuer.subject:
            raise RefusedError(Reason.COLLATERAL_MISMATCH, f"there is no CRL from '{name}'")
        if not crl.is_signature_valid(ecdsa_key(issuer)):
            raise RefusedError(Reason.COLLATERAL_SIGNATURE, f"'{name}' did not sign its CRL")
        for certificate in issued:
            if crl.get_revoked_certificate_by_serial_number(certificate.serial_number) is not None:
                raise RefusedError(Reason.PCK_REVOKED, f"'{common_name(certificate)}' is revoked")
