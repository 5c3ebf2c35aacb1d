"""Shows that a long step is still running, in a terminal and in a log alike."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

import typer

SECONDS_BETWEEN_LINES = 30.0


@contextmanager
def progress(title: str, detail: Callable[[], str] = lambda: "running") -> Iterator[None]:
    """Prints whole lines to standard error. `detail` says how far the step has come."""
    start, ended = monotonic(), threading.Event()

    def report() -> None:
        while not ended.wait(SECONDS_BETWEEN_LINES):
            typer.echo(f"    {monotonic() - start:.0f} s: {detail()}", err=True)

    typer.secho(f"==> {title}", bold=True, err=True)
    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        ended.set()
        reporter.join()
    if (seconds := monotonic() - start) >= 5:
        typer.echo(f"    done in {seconds:.0f} s", err=True)
