"""Ed25519 keys, as tenants, operators and release signers all keep them."""

from pathlib import Path

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from otro_base import files
from otro_base.errors import UsageError


def create(path: Path) -> Ed25519PrivateKey:
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    files.create(path, pem, mode=0o600)
    return key


def load(path: Path, remedy: str) -> Ed25519PrivateKey:
    if not path.exists():
        raise UsageError(f"there is no key at {path}", remedy)
    wrong_key = UsageError(f"{path} is not an unencrypted Ed25519 key", remedy)
    try:
        key = serialization.load_pem_private_key(files.read(path), password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise wrong_key from error
    if not isinstance(key, Ed25519PrivateKey):
        raise wrong_key
    return key


def public(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()


def signed(public_key: bytes, signature: bytes, message: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except InvalidSignature:
        return False
    return True
