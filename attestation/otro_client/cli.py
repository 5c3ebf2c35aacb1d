"""Subcommands of `otro`. Each imports its libraries when it runs, so that `--help` is quick."""

import typer

from otro_client.commands import client, collateral, evidence, policy, release, tenants

app = typer.Typer(
    help="Verify an OTRO appliance before you trust it with a prompt.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback's local variables could hold a prompt or a key.
    pretty_exceptions_enable=False,
)
app.add_typer(client.app)
app.add_typer(tenants.app, name="tenants")
app.add_typer(evidence.app, name="evidence")
app.add_typer(policy.app, name="policy")
app.add_typer(release.app, name="release")
app.add_typer(collateral.app, name="collateral")
