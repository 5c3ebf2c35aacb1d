"""The operator's tenants.toml. Commands edit it in place, and keep its comments."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tomlkit
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from otro_base import files
from otro_base.errors import UsageError
from otro_base.reasons import Reason
from otro_protocol.tenants import Limits, SignedTenants, Tenant, Tenants, TenantTable

MAX_FILE_BYTES = 1 << 20

TEMPLATE = f"""\
# Who may use the service. `otro tenants apply` signs this file and hands it to the replicas.
version = 1

# For each tenant on each replica, unless the tenant's own table says otherwise.
[defaults]
{"".join(f"{name} = {value:_}{chr(10)}" for name, value in Limits())}"""

_REMEDY = "Correct the file. docs/tenants.md lists its keys."


class _File(TenantTable):
    defaults: Limits = Limits()


def load(path: Path) -> dict[str, Tenant]:
    return _parse(_read(path), path)


def edit(path: Path, change: Callable[[Any, Mapping[str, Tenant]], None]) -> None:
    """`change` gets the table to edit and what it means now. An invalid result is not written."""
    text = _read(path)
    tenants = _parse(text, path)
    document = tomlkit.parse(text)
    change(document.setdefault("tenants", tomlkit.table(is_super_table=True)), tenants)
    text = tomlkit.dumps(document)
    try:
        _parse(text, path)
    except UsageError as error:
        raise UsageError(error.detail, "The file was not changed.") from error
    files.write(path.resolve(), text.encode())


def signed_path(path: Path) -> Path:
    return path.with_suffix(".signed.json")


def last_signed(path: Path) -> Tenants | None:
    """The operator's own copy, so its signature is not in question."""
    if not signed_path(path).exists():
        return None
    signed = files.load(SignedTenants, signed_path(path))
    return Tenants.parse(signed.document, Reason.TENANTS_MALFORMED)


def sign(path: Path, key: Ed25519PrivateKey, serial: int | None = None) -> tuple[Tenants, bytes]:
    """Writes the signed document beside the file. The serial rises only if something changed."""
    tenants, last = load(path), last_signed(path)
    lowest = last.serial + (last.tenants != tenants) if last else 1
    if serial is not None and serial < lowest:
        raise UsageError(f"serial {serial} is already used", f"Give {lowest} or higher.")
    document = Tenants(serial=serial or lowest, tenants=tenants)
    signed = SignedTenants.sign(document, key).to_bytes()
    files.write(signed_path(path), signed)
    return document, signed


def _read(path: Path) -> str:
    if not path.exists():
        raise UsageError(f"there is no {path}", "Run `otro tenants init`, or give --file.")
    return files.read_text(path, MAX_FILE_BYTES)


def _parse(text: str, path: Path) -> dict[str, Tenant]:
    parsed = files.parse_toml(_File, text, path, _REMEDY)
    # An empty or cut-off file would otherwise revoke everyone.
    if "version" not in parsed.model_fields_set:
        raise UsageError(f"{path} does not begin with `version = 1`", _REMEDY)
    return {
        name: Tenant(**parsed.defaults.model_dump() | tenant.model_dump(exclude_unset=True))
        for name, tenant in parsed.tenants.items()
    }
