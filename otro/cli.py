"""The `otro` command. Other parts add their subcommands through an entry point."""

import json
import sys
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from otro import OtroError, SecretIds, TextRefusedError, Tokenizer
from otro.tiktoken_file import convert

app = typer.Typer(
    help="Confidential LLM serving with an oblivious tokenizer.",
    no_args_is_help=True,
    add_completion=False,
    # A traceback's local variables could hold a prompt.
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"otro {version('otro')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


@app.command()
def tokenize(
    text: Annotated[str | None, typer.Argument(help="By default, standard input.")] = None,
    tokenizer: Annotated[
        str, typer.Option("--tokenizer", "--model", help="A folder or a Hugging Face Hub id.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    special_tokens: Annotated[bool, typer.Option(help="Add the model's own, such as BOS.")] = True,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the list of ids.")] = False,
) -> None:
    """Try the oblivious tokenizer on a text, and show each id with its token."""
    try:
        with Tokenizer.from_pretrained(tokenizer) as loaded:
            ids = loaded.encode(_standard_input() if text is None else text, special_tokens)
            if as_json:
                typer.echo(json.dumps(ids))
                return
            spelled = loaded.spell(SecretIds.seal(ids))
            for number, start in zip(ids, range(0, len(spelled), loaded.token_size), strict=True):
                token = spelled[start + 1 : start + 1 + spelled[start]]
                typer.echo(f"{number:>7}  {_quoted(token)}")
    except OtroError as error:
        _fail(error)


@app.command()
def convert_tokenizer(
    folder: Annotated[Path, typer.Argument(help="A Kimi model's, with its tiktoken.model.")],
) -> None:
    """Add a tokenizer.json to a model that has only a tiktoken.model."""
    target, staged = folder / "tokenizer.json", folder / "tokenizer.json.partial"
    try:
        if target.exists():
            raise OtroError(f"{target} exists already")
        content = json.dumps(convert(folder))
        staged.write_text(content)
        staged.rename(target)
    except (OtroError, OSError) as error:
        _fail(error)
    typer.echo(f"Wrote {target}")


def _fail(error: Exception) -> NoReturn:
    typer.echo(f"error: {error}", err=True)
    raise typer.Exit(1) from None


def _standard_input() -> str:
    try:
        return sys.stdin.buffer.read().decode()
    except UnicodeDecodeError as error:
        raise TextRefusedError(f"standard input is not UTF-8 at byte {error.start}") from None


def _quoted(token: bytes) -> str:
    """A token may be only part of a character."""
    try:
        return repr(token.decode())
    except UnicodeDecodeError:
        return repr(token)


def main() -> None:
    for part in entry_points(group="otro.commands"):
        app.add_typer(part.load())
    app()
