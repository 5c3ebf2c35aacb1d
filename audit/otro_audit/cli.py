"""A subcommand of `otro`. It imports its libraries when it runs, so that `--help` is quick."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from otro import OtroError
from otro.tokenizer import LARGEST_CHUNK
from otro_base.errors import AdvisedError, UsageError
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
    answered: Annotated[
        int | None,
        typer.Option(
            "--answers",
            min=2,
            max=100_000,
            help="Have the model answer this many prompts, for the observers of answers' lengths.",
        ),
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="For each of those answers.")] = 256,
) -> None:
    """Trace the tokenizer as a host could, and try to recover the prompts. Exits 1 on a leak."""
    from rich.console import Console
    from rich.progress import Progress

    from otro.tokenizer_file import locate
    from otro_audit import answers, lengths, plot, report
    from otro_audit.prompts import read_texts
    from otro_audit.study import conduct

    errors = Console(stderr=True)
    with exiting_on_error():
        texts = read_texts(prompts)
        if picture:
            plot.check_can_plot(picture)
        with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
            chats = None
            if answered:
                asked = answers.choose(texts, answered)
                advance = partial(
                    progress.advance, progress.add_task("Answering", total=len(asked))
                )
                exchanges = answers.answer(asked, tokenizer, max_tokens, advance)
                chats = lengths.observe(exchanges, max_tokens)
            task = progress.add_task("Tracing", total=None)

            def on_case(total: int) -> None:
                progress.update(task, total=total, advance=1)

            try:
                study = conduct(texts, locate(tokenizer, None), sample, chunk, on_case)
            except AdvisedError:
                raise
            except OtroError as error:
                raise UsageError(str(error), "See docs/tokenizer.md.") from error
        if as_json:
            typer.echo(json.dumps(report.as_json(study, chats), indent=1))
        else:
            report.show(study, chats, Console(highlight=False))
        if picture:
            plot.plot(study, chats, picture)
    raise typer.Exit(1 if study.leaks else 0)
