"""Runs under the tracer: makes the TLS key from a request's bytes, loads it and signs with it.

Between its encryption and the call for its password only ciphertext and the certificate are
handled. They are public and differ from key to key, so one trace ends and the other starts there.
"""

import os
import ssl
from contextlib import suppress
from types import SimpleNamespace

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from otro_audit.stretches import trace_requests
from otro_service import tls

MAKE, LOAD_AND_SIGN, WRITE_PLAIN, READ_PLAIN = range(4)
_WHOLE = 4

pem, load_cert_chain = tls._pem, ssl.SSLContext.load_cert_chain


def first_flight(context, received=b"", **options):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    incoming.write(received)
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(incoming, outgoing, **options).do_handshake()
    return outgoing.read()


def end(_):
    os.access("otro-tracer:end", os.F_OK)
    os._exit(0)


def begin_at_password(context, path, password):
    def begin():
        os.access("otro-tracer:begin", os.F_OK)
        return password

    load_cert_chain(context, path, password=begin)


def plain(key):
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def read_plain(key):
    memory = os.memfd_create("key")
    os.write(memory, plain(key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    os.access("otro-tracer:begin", os.F_OK)
    # It decodes the key as it looks for a certificate.
    with suppress(ssl.SSLError):
        load_cert_chain(context, f"/proc/self/fd/{memory}")


def work(request):
    part, key = request[0], Ed25519PrivateKey.from_private_bytes(request[1:33])
    if part == WRITE_PLAIN:
        plain(key)
    elif part == READ_PLAIN:
        read_plain(key)
    else:
        tls.Ed25519PrivateKey = SimpleNamespace(generate=lambda: key)
        tls.secrets = SimpleNamespace(token_bytes=lambda _: request[33:])
        tls._pem = end if part == MAKE else pem
        context, _ = tls.new_identity()
        assert first_flight(context, HELLO, server_side=True)


if __name__ == "__main__":
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.set_ecdh_curve("X25519")  # A machine's settings may prefer one that the guest refuses.
    HELLO = first_flight(client, server_hostname="guest")
    ssl.SSLContext.load_cert_chain = begin_at_password
    x509.random_serial_number = lambda: 1
    trace_requests(work, [bytes([part]) + bytes(64) for part in (_WHOLE, READ_PLAIN)])
