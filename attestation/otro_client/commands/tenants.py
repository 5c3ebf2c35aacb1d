"""`otro tenants`: the operator admits, limits and revokes tenants."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from otro_base.errors import AttestationError, UsageError
from otro_client.commands.options import Json
from otro_client.commands.outcome import complain, exit_status, exiting_on_error

if TYPE_CHECKING:
    from otro_protocol.tenants import Tenant

app = typer.Typer(help="As the operator, admit, limit and revoke tenants.", no_args_is_help=True)

_FILE, _KEY = Path("tenants.toml"), Path("operator.key")
File = Annotated[Path, typer.Option("--file", envvar="OTRO_TENANTS", help="The tenants file.")]
OperatorKey = Annotated[
    Path, typer.Option(envvar="OTRO_OPERATOR_KEY", help="The private key that signs the file.")
]
Name = Annotated[str, typer.Argument(help="The tenant's name.")]
PublicKey = Annotated[str, typer.Argument(help="What the tenant's `otro keygen` printed.")]
Limit = Annotated[int | None, typer.Option(help="Default: as in the file's defaults.")]


@app.command()
def init(file: File = _FILE, operator_key: OperatorKey = _KEY) -> None:
    """Make the file and your signing key, where missing, and print the public key."""
    from otro_base import files, keys
    from otro_client.operator.tenants_file import TEMPLATE

    with exiting_on_error():
        exists = operator_key.exists()
        key = keys.load(operator_key, "Name another file.") if exists else keys.create(operator_key)
        if not file.exists():
            files.create(file, TEMPLATE.encode())
    typer.echo(f"Tenants are in {file}. Keep {operator_key} secret. Its public key:", err=True)
    typer.echo(f"ed25519:{keys.public(key)}")


@app.command()
def add(
    name: Name,
    key: PublicKey,
    requests_per_minute: Limit = None,
    tokens_per_minute: Limit = None,
    text_bytes_per_minute: Limit = None,
    concurrent_answers: Limit = None,
    file: File = _FILE,
) -> None:
    """Add a tenant to the file."""
    limits = {
        "requests_per_minute": requests_per_minute,
        "tokens_per_minute": tokens_per_minute,
        "text_bytes_per_minute": text_bytes_per_minute,
        "concurrent_answers": concurrent_answers,
    }

    def change(table: Any, tenants: Mapping[str, "Tenant"]) -> None:
        if name in tenants:
            remedy = "Change its key with `otro tenants rotate`, and its limits in the file."
            raise UsageError(f"'{name}' is already a tenant", remedy)
        table[name] = {"keys": [_spelled(key)]} | {k: v for k, v in limits.items() if v is not None}

    _edit(file, change, f"Added {name}")


@app.command()
def rotate(
    name: Name,
    key: PublicKey,
    keep_old: Annotated[
        bool, typer.Option("--keep-old", help="Admit the new key beside the present ones.")
    ] = False,
    file: File = _FILE,
) -> None:
    """Replace a tenant's keys with this one."""

    def change(table: Any, tenants: Mapping[str, "Tenant"]) -> None:
        present = _find(name, tenants).keys
        table[name]["keys"] = [_spelled(k) for k in (*(present if keep_old else ()), key)]

    _edit(file, change, f"{'Added a' if keep_old else 'Replaced the'} key of {name}")


@app.command()
def revoke(
    name: Name,
    key: Annotated[str | None, typer.Option(help="Remove only this one of its keys.")] = None,
    file: File = _FILE,
) -> None:
    """Remove a tenant, or one of its keys, from the file."""

    def change(table: Any, tenants: Mapping[str, "Tenant"]) -> None:
        present = [_spelled(k) for k in _find(name, tenants).keys]
        if key is not None and _spelled(key) not in present:
            raise UsageError(f"that is not a key of '{name}'", "See `otro tenants list`.")
        if kept := [k for k in present if key is not None and k != _spelled(key)]:
            table[name]["keys"] = kept
        else:
            del table[name]

    _edit(file, change, f"Removed {name}" if key is None else f"Removed that key of {name}")


@app.command("list")
def list_tenants(file: File = _FILE, as_json: Json = False) -> None:
    """Show each tenant's limits and keys, as the file has them."""
    from otro_client.operator import tenants_file
    from otro_protocol.tenants import Limits

    with exiting_on_error():
        tenants, signed = tenants_file.load(file), tenants_file.last_signed(file)
    if as_json:
        listed = {name: tenant.model_dump() for name, tenant in tenants.items()}
        typer.echo(json.dumps({"version": 1, "tenants": listed}, indent=1))
    else:
        width = max(map(len, ["tenant", *tenants]))
        typer.echo("  ".join(["tenant".ljust(width), *Limits.model_fields, "keys"]))
        for name, tenant in tenants.items():
            limits = [f"{value:,}".rjust(len(limit)) for limit, value in tenant.limits]
            typer.echo("  ".join([name.ljust(width), *limits, *map(_spelled, tenant.keys)]))
    if (signed.tenants if signed else {}) != tenants:
        typer.echo("The file has changes that are not applied yet.", err=True)


@app.command()
def apply(
    replicas: Annotated[
        list[str] | None,
        typer.Argument(envvar="OTRO_REPLICAS", help="The address of each replica's operator port."),
    ] = None,
    sign_only: Annotated[
        bool, typer.Option("--sign-only", help="Write the signed document, and send it nowhere.")
    ] = False,
    serial: Annotated[
        int | None, typer.Option(min=1, max=2**53 - 1, help="Default: one more for each change.")
    ] = None,
    file: File = _FILE,
    operator_key: OperatorKey = _KEY,
) -> None:
    """Sign the file and hand it to the replicas, where it takes effect at once."""
    from otro_base import keys
    from otro_client.operator import tenants_file
    from otro_client.operator.replicas import hand_in

    with exiting_on_error():
        if not replicas and not sign_only:
            raise UsageError("no replica is named", "Give addresses, or run `otro fleet apply`.")
        key = keys.load(operator_key, "Give the key from `otro tenants init` as --operator-key.")
        document, signed = tenants_file.sign(file, key, serial)
    typer.echo(f"Signed serial {document.serial} in {tenants_file.signed_path(file)}.")
    statuses = [0]
    for replica in () if sign_only else replicas or ():
        try:
            hand_in(replica, signed, document.serial)
            typer.echo(f"{replica}: applied. Tenants: {len(document.tenants)}.")
        except AttestationError as error:
            complain(error, replica)
            statuses.append(exit_status(error))
    raise typer.Exit(max(statuses))


def _edit(file: Path, change: Callable[[Any, Mapping[str, "Tenant"]], None], done: str) -> None:
    from otro_client.operator.tenants_file import edit

    with exiting_on_error():
        edit(file, change)
    typer.echo(f"{done} in {file}. Apply that with `otro fleet apply` or `otro tenants apply`.")


def _find(name: str, tenants: Mapping[str, "Tenant"]) -> "Tenant":
    if name not in tenants:
        raise UsageError(f"there is no tenant '{name}'", "See `otro tenants list`.")
    return tenants[name]


def _spelled(key: str) -> str:
    return f"ed25519:{key.strip().lower().removeprefix('ed25519:')}"
