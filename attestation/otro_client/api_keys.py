"""The file of a shared proxy's API keys. It holds only their digests, so it need not be secret."""

import secrets
from functools import lru_cache
from pathlib import Path
from typing import Literal

import tomlkit
from pydantic import ValidationError

from otro_base import files
from otro_base.errors import UsageError
from otro_base.schema import Document, Name, Sha256, describe
from otro_client.apis.access import digest

_MAX_BYTES = 1 << 20
_EMPTY = "# Delete a line to revoke its key.\nversion = 1\n\n[keys]\n"


class ApiKeys(Document):
    version: Literal[1]
    keys: dict[Name, Sha256] = {}  # noqa: RUF012


def read_keys(path: Path) -> dict[str, str]:
    return _parse(files.read_text(path, _MAX_BYTES), path).keys


def new_key() -> str:
    return f"otro-{secrets.token_urlsafe(32)}"


def add_key(path: Path, name: str) -> str:
    """Returns the new key, which replaces any that `name` had."""
    entry = f"sha256:{digest(key := new_key())}"
    try:
        ApiKeys(version=1, keys={name: entry})
    except ValidationError as error:
        raise UsageError(describe(error), "Choose a name such as 'alice' or 'ci'.") from error
    with files.locked(path):
        text = files.read_text(path, _MAX_BYTES) if path.exists() else _EMPTY
        _parse(text, path)
        document = tomlkit.parse(text)
        document.setdefault("keys", tomlkit.table())[name] = entry
        files.write(path, tomlkit.dumps(document).encode())
    return key


@lru_cache(1)
def _parse(text: str, path: Path) -> ApiKeys:
    remedy = "Correct the file, or let `otro api-key` write a new one."
    try:
        return files.parse_toml(ApiKeys, text, path, remedy)
    except UsageError:
        # The details would quote a line, into which someone may have pasted the key itself.
        form = 'version = 1, and under [keys] lines of NAME = "sha256:DIGEST"'
        raise UsageError(f"{path} is not TOML with {form}", remedy) from None
