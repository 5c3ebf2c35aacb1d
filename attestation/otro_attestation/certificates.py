"""Certificate chains of a known order that end at a pinned root.

These are not web chains: they have no host names and carry vendors' extensions, which
`cryptography.x509.verification` has no profile for.
"""

from collections.abc import Sequence
from datetime import datetime
from itertools import pairwise

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtensionOID, NameOID

from otro_base.errors import RefusedError, refusing
from otro_base.reasons import Reason

MAX_CHAIN_BYTES = 16 << 10

_UNDERSTOOD = {ExtensionOID.BASIC_CONSTRAINTS, ExtensionOID.KEY_USAGE}

Chain = Sequence[x509.Certificate]


def load_chain(pem: bytes, malformed: Reason) -> Chain:
    if len(pem) > MAX_CHAIN_BYTES:
        raise RefusedError(malformed, f"the chain is larger than {MAX_CHAIN_BYTES} bytes")
    try:
        return x509.load_pem_x509_certificates(pem)
    except (ValueError, x509.InvalidVersion) as error:
        raise RefusedError(malformed, "the chain is not a list of PEM certificates") from error


def to_pem(chain: Chain) -> bytes:
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in chain)


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def common_name(certificate: x509.Certificate) -> str:
    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return ", ".join(str(name.value) for name in names)


def ecdsa_key(certificate: x509.Certificate) -> ec.EllipticCurvePublicKey:
    key = certificate.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("the certificate's key is not an ECDSA key")
    return key


def check_dates(certificate: x509.Certificate, at: datetime, reason: Reason) -> None:
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= at <= end:
        raise RefusedError(
            reason, f"'{common_name(certificate)}' is valid only from {start} to {end}"
        )


def verify_chain(chain: Chain, *, length: int, root: str, at: datetime, reason: Reason) -> None:
    """`chain` runs from a leaf to the certificate whose fingerprint is `root`."""
    if len(chain) != length:
        raise RefusedError(reason, f"the chain has {len(chain)} certificates, not {length}")
    if fingerprint(chain[-1]) != root:
        raise RefusedError(reason, "the chain does not end at the pinned root")
    with refusing(reason, "the chain does not hold"):
        for depth, (certificate, issuer) in enumerate(pairwise(chain)):
            certificate.verify_directly_issued_by(issuer)
            if not _may_issue(issuer, depth):
                raise RefusedError(reason, f"'{common_name(issuer)}' may not issue certificates")
        for certificate in chain:
            check_dates(certificate, at, reason)
            if any(e.critical and e.oid not in _UNDERSTOOD for e in certificate.extensions):
                name = common_name(certificate)
                raise RefusedError(reason, f"'{name}' has an unknown critical extension")


def _may_issue(issuer: x509.Certificate, authorities_below: int) -> bool:
    constraints = issuer.extensions.get_extension_for_class(x509.BasicConstraints).value
    usage = issuer.extensions.get_extension_for_class(x509.KeyUsage).value
    deep_enough = constraints.path_length is None or authorities_below <= constraints.path_length
    return constraints.ca and usage.key_cert_sign and deep_enough
