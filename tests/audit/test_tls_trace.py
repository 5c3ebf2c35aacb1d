"""The guest's TLS key leaves no mark in a trace, as it would in plain base64."""

import random
import ssl
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from otro_service import tls
from tests.audit import traced_tls
from tests.audit.traced_tls import LOAD_AND_SIGN, MAKE, READ_PLAIN, WRITE_PLAIN
from tests.audit.traces import differing

# Each is a key and then a password.
SECRETS = [random.Random(0).randbytes(64), random.Random(1).randbytes(64), bytes(64), b"\xff" * 64]


@pytest.fixture(scope="module")
def traces(tracer):
    parts = MAKE, LOAD_AND_SIGN, WRITE_PLAIN, READ_PLAIN
    requests = [bytes([part]) + secrets for part in parts for secrets in SECRETS]
    recorded = iter(list(tracer.run([traced_tls.__file__], requests)))
    return {part: [next(recorded) for _ in SECRETS] for part in parts}


def test_making_and_encrypting_looks_alike_for_all_keys(traces):
    assert differing(traces[MAKE]) == []


def test_loading_and_signing_looks_alike_for_all_keys(traces):
    assert differing(traces[LOAD_AND_SIGN]) == []
    functions = set(traces[LOAD_AND_SIGN][0].accesses["function"])
    assert {b"EVP_DigestSign", b"X509_check_private_key"} <= functions


@pytest.mark.parametrize("part", [WRITE_PLAIN, READ_PLAIN], ids=["written", "read"])
def test_a_key_in_plain_base64_shows(traces, part):
    assert differing(traces[part][:2])


def test_what_goes_through_base64_needs_a_fresh_password(monkeypatch):
    loaded = {}

    def load(_, path, password):
        loaded[password] = Path(path).read_bytes()

    monkeypatch.setattr(ssl.SSLContext, "load_cert_chain", load)
    tls.new_identity(), tls.new_identity()
    assert [len(password) for password in loaded] == [32, 32]
    for password, text in loaded.items():
        load_pem_private_key(text, password)
        with pytest.raises(TypeError, match="encrypted"):
            load_pem_private_key(text, None)
