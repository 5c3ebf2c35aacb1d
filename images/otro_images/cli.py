"""Subcommands of `otro`. Each imports its libraries when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from otro_client.commands.outcome import exiting_on_error

app = typer.Typer()
model = typer.Typer(help="Prepare a model for the guest.", no_args_is_help=True)
app.add_typer(model, name="model")


@model.command()
def pack(
    source: Annotated[str, typer.Argument(help="A folder or a Hugging Face Hub id.")],
    revision: Annotated[str | None, typer.Option(help="The commit on the Hub.")] = None,
    output: Annotated[Path, typer.Option(help="The volume to write.")] = Path("dist/model.img"),
) -> None:
    """Pack a model as a reproducible dm-verity volume, and print its root hash."""
    from rich.console import Console

    from otro_images.model import pack

    with exiting_on_error(), Console(stderr=True).status("Packing the model"):
        packed = pack(source, revision, output)
    typer.echo(f"Packed {len(packed.files)} files into {output}. The root hash is:", err=True)
    typer.echo(packed.root_hash.hex())
