"""The guest's TLS key. It is made at start-up, lives in memory and is never saved."""

import os
import ssl
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from otro_protocol.onboarding import tls_key_of


def new_identity() -> tuple[ssl.SSLContext, bytes]:
    """A server's context, and its public key as evidence names it."""
    key = ec.generate_private_key(ec.SECP256R1())
    # Tenants trust the key through the evidence. The certificate only carries it.
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "OTRO guest")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime(2020, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC),
    ).sign(key, hashes.SHA256())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # No resumption: each connection proves the key anew.
    context.num_tickets = 0
    # `ssl` loads keys only from a path.
    with os.fdopen(os.memfd_create("otro-tls"), "wb", buffering=0) as memory:
        memory.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        memory.write(certificate.public_bytes(Encoding.PEM))
        context.load_cert_chain(f"/proc/self/fd/{memory.fileno()}")
    return context, tls_key_of(certificate)
