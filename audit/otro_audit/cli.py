"""A subcommand of `otro`. It imports its libraries when it runs, so that `--help` is quick."""

import json
from pathlib import Path
from typing import Annotated

import typer

from otro import OtroError
from otro.tokenizer import LARGEST_CHUNK
from otro_base.errors import UsageError
from otro_client.commands.outcome import exiting_on_error

app = typer.Typer()


@app.command()
def audit(
    prompts: Annotated[Path, typer.Option(help='JSON lines, such as {"text": "Hello"}.')],
    tokenizer: Annotated[
        str, typer.Option("--tokenizer", "--model", help="A folder or a Hugging Face Hub id.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    sample: Annotated[
        int, typer.Option(min=2, max=5000, help="Trace at most this many prompts.")
    ] = 600,
    chunk: Annotated[
        int, typer.Option(min=1, max=LARGEST_CHUNK, help="Tokens in a chunk, with overlap.")
    ] = 1024,
    picture: Annotated[
        Path | None, typer.Option("--plot", help="Draw the result as .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Trace the tokenizer as a host could, and try to recover the prompts. Exits 1 on a leak."""
    from rich.console import Console
    from rich.progress import Progress

    from otro.tokenizer_file import locate
    from otro_audit import plot, report
    from otro_audit.prompts import read_texts
    from otro_audit.study import conduct

    errors = Console(stderr=True)
    with exiting_on_error():
        texts = read_texts(prompts)
        if picture:
            plot.check_can_plot(picture)
        with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
            task = progress.add_task("Tracing", total=None)

            def on_trace(total: int) -> None:
                progress.update(task, total=total, advance=1)

            try:
                study = conduct(texts, locate(tokenizer, None), sample, chunk, on_trace)
            except OtroError as error:
                raise UsageError(str(error), "See docs/tokenizer.md.") from error
        if as_json:
            typer.echo(json.dumps(report.as_json(study), indent=1))
        else:
            report.show(study, Console(highlight=False))
        if picture:
            plot.plot(study, picture)
    raise typer.Exit(1 if study.leaks else 0)
