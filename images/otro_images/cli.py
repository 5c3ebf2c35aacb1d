"""Subcommands of `otro`. Each imports its libraries when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

from otro_client.commands.outcome import REFUSED, exiting_on_error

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


@model.command()
def check(
    source: Annotated[str, typer.Argument(help="A folder or a Hugging Face Hub id.")],
    revision: Annotated[str | None, typer.Option(help="A commit or branch on the Hub.")] = None,
    context_length: Annotated[
        int | None, typer.Option(min=1, max=1 << 30, help="By default, the model's own.")
    ] = None,
    gpu_memory_gib: Annotated[
        float, typer.Option(min=8, max=4096, help="That of one GPU. By default, an H100's.")
    ] = 79.6,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Say whether a guest will serve a model, and with which features. Downloads no weights."""
    from otro_images import model_check

    with exiting_on_error():
        report = model_check.check(source, revision, context_length, gpu_memory_gib)
    typer.echo(report.model_dump_json(indent=2) if as_json else "\n".join(report.lines()))
    if not report.will_run:
        raise typer.Exit(REFUSED)
