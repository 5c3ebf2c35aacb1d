"""Checks NVIDIA's certificates against stapled OCSP responses (RFC 6960)."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import pairwise

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509 import ocsp

from otro_attestation.certificates import Chain, check_dates, common_name, ecdsa_key
from otro_base.errors import RefusedError, refusing
from otro_base.reasons import Reason

MAX_RESPONSE_BYTES = 16 << 10

_CLOCK_SKEW = timedelta(minutes=5)

_CertId = tuple[bytes, bytes, int]


def request_for(certificate: x509.Certificate, issuer: x509.Certificate) -> ocsp.OCSPRequest:
    """Without a nonce: one response serves every tenant, and its dates bound its age."""
    return ocsp.OCSPRequestBuilder().add_certificate(certificate, issuer, hashes.SHA384()).build()


def _cert_id(message: ocsp.OCSPRequest | ocsp.OCSPResponse) -> _CertId:
    return message.issuer_name_hash, message.issuer_key_hash, message.serial_number


def check_revocation(
    chains: Iterable[Chain], responses: Sequence[bytes], at: datetime, grace: timedelta
) -> datetime:
    """Requires good status for all but the roots of these authenticated chains.

    Returns the time at which the first of the responses falls due.
    """
    about: dict[_CertId, list[ocsp.OCSPResponse]] = {}
    for der in responses:
        # What is not a response vouches for nothing, and its certificate is refused below.
        with suppress(RefusedError), refusing(Reason.OCSP_MISSING, "not a response"):
            response = ocsp.load_der_ocsp_response(der)
            about.setdefault(_cert_id(response), []).append(response)
    issued = dict.fromkeys(pair for chain in chains for pair in pairwise(chain))
    return min(
        _check(
            certificate,
            issuer,
            about.get(_cert_id(request_for(certificate, issuer)), []),
            at,
            grace,
        )
        for certificate, issuer in issued
    )


def _check(
    certificate: x509.Certificate,
    issuer: x509.Certificate,
    responses: list[ocsp.OCSPResponse],
    at: datetime,
    grace: timedelta,
) -> datetime:
    name = common_name(certificate)
    if not responses:
        raise RefusedError(Reason.OCSP_MISSING, f"there is no OCSP response for '{name}'")
    with refusing(Reason.OCSP_SIGNATURE, f"the OCSP response for '{name}' is not authentic"):
        issued = [r for r in responses if r.this_update_utc - _CLOCK_SKEW <= at]
        if not issued:
            raise RefusedError(Reason.OCSP_EXPIRED, f"the response for '{name}' is from the future")
        # NVIDIA puts certificates on hold and releases them, so its latest word counts.
        good = ocsp.OCSPCertStatus.GOOD
        response = max(issued, key=lambda r: (r.this_update_utc, r.certificate_status != good))
        signer = _signer(response, issuer)
        algorithm = ec.ECDSA(hashes.SHA384())
        ecdsa_key(signer).verify(response.signature, response.tbs_response_bytes, algorithm)
        status, due = response.certificate_status, response.next_update_utc
    if status != good:
        raise RefusedError(Reason.OCSP_REVOKED, f"NVIDIA reports '{name}' as {status.name.lower()}")
    if due is None or at - due > grace:
        raise RefusedError(Reason.OCSP_EXPIRED, f"the response for '{name}' expired at {due}")
    check_dates(signer, at, Reason.OCSP_EXPIRED)
    return due


def _signer(response: ocsp.OCSPResponse, issuer: x509.Certificate) -> x509.Certificate:
    """The issuer itself, or a responder to which it has delegated."""
    signer = next(iter(response.certificates), issuer)
    if signer != issuer:
        signer.verify_directly_issued_by(issuer)
        usages = signer.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
        if x509.oid.ExtendedKeyUsageOID.OCSP_SIGNING not in usages:
            raise ValueError("its signer is not an OCSP responder")
    return signer
