"""A simulated guest and a tenant who trusts it. Tests change one thing and expect one refusal."""

from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from otro_attestation import guest, simulator
from otro_attestation.policy import Policy
from otro_attestation.release import Release
from otro_attestation.signing import SignedRelease
from otro_attestation.verify import verify
from otro_base.errors import RefusedError
from otro_protocol.configuration import Configuration, Model

NOW = datetime(2026, 6, 1, 12, tzinfo=UTC)
NONCE, OTHER_NONCE = b"n" * 32, b"o" * 32
TLS_KEY = b"the guest's SubjectPublicKeyInfo"
MODEL = b"m" * 32


@contextmanager
def refused(reason, match=None):
    with pytest.raises(RefusedError, match=match) as caught:
        yield
    assert caught.value.reason is reason, caught.value.detail


def changed(document, **fields):
    return document.model_copy(update=fields)


def flipped(data, offset, bit=0):
    damaged = bytearray(data)
    damaged[offset] ^= 1 << bit
    return bytes(damaged)


def configuration(root_hash=MODEL):
    model = Model(name="example/model", root_hash=root_hash)
    return Configuration(model=model, operator_key=b"k" * 32).to_bytes()


class Scene:
    def __init__(self, settings=None, now=NOW):
        self.now = now
        self.configuration = settings or configuration()
        self.guest, self.release = simulator.rehearsal(self.configuration, serial=7)
        self.rules = {
            "releases": [self.release.digest],
            "models": [MODEL.hex()],
            "unsafe_allow_simulated": True,
        }

    @property
    def manifest(self):
        return Release.model_validate_json(self.release.manifest)

    def pin(self, manifest):
        self.release = SignedRelease(manifest=manifest.to_bytes())
        self.rules["releases"] = [self.release.digest]

    def platform(self, **fields):
        self.guest.platform = replace(self.guest.platform, **fields)

    def gpu(self, **fields):
        self.guest.device = replace(self.guest.device, **fields)

    def bundle(self, nonces=(OTHER_NONCE, NONCE), **collateral):
        return guest.attest(
            self.guest,
            nonces=nonces,
            tls_key=TLS_KEY,
            configuration=self.configuration,
            release=self.release,
            collateral=changed(self.guest.collateral(self.now), **collateral),
        )

    def verify(self, bundle=None, *, nonce=NONCE, tls_key=TLS_KEY, at=None, **rules):
        evidence = bundle if isinstance(bundle, bytes) else (bundle or self.bundle()).to_bytes()
        policy = Policy(**self.rules | rules)
        return verify(evidence, nonce=nonce, tls_key=tls_key, policy=policy, at=at or self.now)
