"""The tenant's side of onboarding, in the order of docs/onboarding.md."""

import asyncio
import secrets
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError

from otro_attestation.bundle import MAX_BUNDLE_BYTES, NONCE_BYTES, Record
from otro_attestation.caveats import note_experts
from otro_attestation.checklist import Checklist
from otro_attestation.verify import Verified
from otro_base import files, keys
from otro_base.errors import RefusedError
from otro_base.reasons import Reason
from otro_client.session.changes import summary, verify_approved
from otro_client.session.connection import Connection
from otro_client.session.profile import Profile, load_key
from otro_protocol import experts, features, onboarding
from otro_protocol.onboarding import MAX_MESSAGE_BYTES, Proof, Session


async def attest(
    connection: Connection, profile: Profile, checklist: Checklist, save: Path | None = None
) -> Verified:
    """Sends only a nonce. `save` gets the evidence, whatever the verdict."""
    nonce = secrets.token_bytes(NONCE_BYTES)
    status, bundle, headers = await connection.exchange(
        onboarding.EVIDENCE_ROUTE, nonce, MAX_BUNDLE_BYTES
    )
    if status != 200:
        raise connection.unexpected(status, bundle)
    record = Record(nonce=nonce, tls_key=connection.tls_key, bundle=bundle)
    if save:
        files.write(save, record.to_bytes())
    verified = await asyncio.to_thread(verify_approved, record, profile, checklist)
    note_experts(checklist, experts.are_routed(headers))
    return replace(verified, warnings=tuple(checklist.warnings))


async def open_session(connection: Connection, guest: Verified, key: Ed25519PrivateKey) -> Session:
    if connection.tls_key != guest.tls_key:
        raise RefusedError(Reason.TLS_KEY_MISMATCH, "this connection's key was not attested")
    status, answer, _ = await connection.exchange(
        onboarding.CHALLENGE_ROUTE, b"", MAX_MESSAGE_BYTES
    )
    if status != 200 or len(answer) != onboarding.CHALLENGE_BYTES:
        raise connection.unexpected(status, answer)
    proof = Proof.make(key, answer, guest.tls_key).to_bytes()
    status, answer, _ = await connection.exchange(
        onboarding.SESSION_ROUTE, proof, MAX_MESSAGE_BYTES, features.announcement()
    )
    if status == 403:
        detail = f"ed25519:{keys.public(key)} is not admitted, or was revoked"
        raise RefusedError(Reason.NOT_ADMITTED, detail)
    try:
        return Session.model_validate_json(answer)
    except ValidationError:
        raise connection.unexpected(status, answer) from None


async def verify_service(profile: Profile, checklist: Checklist, save: Path | None) -> Verified:
    profile.policy()  # A mistake in the tenant's own file is reported before any in the network.
    connection = await Connection.open(profile.url)
    try:
        return await attest(connection, profile, checklist, save)
    finally:
        await connection.close()


async def onboard(profile: Profile, folder: Path, checklist: Checklist) -> Profile:
    """Saves the profile, and returns it, only if the guest passes and admits the folder's key."""
    key = load_key(folder)
    profile.policy()
    async with AsyncExitStack() as stack:
        connection = await Connection.open(profile.url)
        stack.push_async_callback(connection.close)
        guest = await attest(connection, profile.model_copy(update={"model": None}), checklist)
        session = await open_session(connection, guest, key)
    limits = ", ".join(f"{name} = {value:,}" for name, value in session.limits)
    checklist.passed("Tenant", f"admitted as '{session.tenant}' with {limits}")
    checklist.facts.update(
        tenant=session.tenant, limits=session.limits.model_dump(), features=[*session.features]
    )
    model = guest.configuration.model.root_hash.hex()
    profile = profile.model_copy(update={"model": model, "seen": summary(guest)})
    profile.save(folder)
    return profile
