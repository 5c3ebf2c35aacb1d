"""A tenant's folder: its key, where its service is, and what it has approved."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Literal, Self

import httpx
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import AfterValidator, StrictBool

from otro_attestation.policy import Policy
from otro_base import files, keys
from otro_base.errors import UsageError
from otro_base.schema import Document, Sha256

_KEY, _PROFILE = "key.pem", "profile.json"


def _address(text: str) -> str:
    try:
        url = httpx.URL(text.strip() if "://" in text else f"https://{text.strip()}")
    except httpx.InvalidURL as error:
        raise ValueError(str(error)) from None
    is_bare = url.raw_path.rstrip(b"/") in (b"", b"/v1") and not url.userinfo
    if url.scheme != "https" or not url.host or not is_bare or not 0 <= (url.port or 0) < 2**16:
        raise ValueError("expected an address such as https://llm.example.com:8443")
    return f"https://{url.netloc.decode()}"


class Profile(Document):
    version: Literal[1] = 1
    url: Annotated[str, AfterValidator(_address)]
    # Read anew for each attestation. The next three add to it.
    policy_file: Path | None = None
    releases: tuple[Sha256, ...] = ()
    models: tuple[Sha256, ...] = ()
    unsafe_allow_simulated: StrictBool = False
    # From the last onboarding: the model in use, and what to compare a change with.
    model: Sha256 | None = None
    seen: Mapping[str, str] = {}

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not has_profile(folder):
            raise UsageError(f"{folder} holds no profile yet", "Run `otro onboard URL` first.")
        return files.load(cls, folder / _PROFILE)

    def save(self, folder: Path) -> None:
        files.write(folder / _PROFILE, self.to_bytes())

    def policy(self) -> Policy:
        policy = Policy.load(self.policy_file) if self.policy_file else Policy()
        added = {
            "releases": policy.releases + self.releases,
            "models": policy.models + self.models,
            "unsafe_allow_simulated": policy.unsafe_allow_simulated or self.unsafe_allow_simulated,
        }
        return policy.model_copy(update=added)


def find_folder(given: str | os.PathLike[str] | None) -> Path:
    return Path(given or os.environ.get("OTRO_PROFILE") or "~/.config/otro").expanduser().absolute()


def has_profile(folder: Path) -> bool:
    return (folder / _PROFILE).exists()


def load_key(folder: Path) -> Ed25519PrivateKey:
    return keys.load(folder / _KEY, "Make one with `otro keygen`.")


def ensure_key(folder: Path) -> Ed25519PrivateKey:
    if (folder / _KEY).exists() and (folder / _KEY).stat().st_size:
        return load_key(folder)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"can't create {folder}: {error.strerror}", "Check the path.") from error
    with editing(folder):
        return load_key(folder) if (folder / _KEY).exists() else keys.create(folder / _KEY)


def editing(folder: Path) -> AbstractContextManager[None]:
    """Hold it from reading the profile until it is saved, or one of two approvals would be lost."""
    return files.locked(folder / _PROFILE) if folder.is_dir() else nullcontext()
