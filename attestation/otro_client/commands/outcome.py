"""Shows how a command ended, and exits with the matching status."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

from otro_attestation.checklist import Checklist
from otro_base.errors import AdvisedError, RefusedError, ToolError, UnavailableError

REFUSED, WRONG_USAGE, UNAVAILABLE = 1, 2, 3


def exit_status(error: AdvisedError) -> int:
    if isinstance(error, RefusedError):
        return REFUSED
    return UNAVAILABLE if isinstance(error, UnavailableError | ToolError) else WRONG_USAGE


def complain(error: AdvisedError, subject: str = "Error") -> None:
    typer.secho(f"{subject}: {error.detail}", fg="red", err=True)
    typer.echo(error.remedy, err=True)


@contextmanager
def exiting_on_error() -> Iterator[None]:
    try:
        yield
    except AdvisedError as error:
        complain(error)
        raise typer.Exit(exit_status(error)) from error


def judge(verification: Callable[[Checklist], object], *, scope: str, as_json: bool) -> None:
    """Runs a verification and reports it. `scope` says what a success does and does not prove."""
    checklist = Checklist()
    try:
        verification(checklist)
    except AdvisedError as error:
        checklist.warnings.clear()  # They qualify a success.
        if as_json:
            _print_json(checklist, _failure(error))
        elif isinstance(error, RefusedError):
            print_checks(checklist)
            _print_line("FAIL", "red", error.reason.component, error.detail)
            typer.secho(f"\nRefused ({error.reason.code}). {error.remedy}", bold=True)
        else:
            complain(error)
        raise typer.Exit(exit_status(error)) from error
    if as_json:
        _print_json(checklist, {"verified": True, "reason": None})
    else:
        print_checks(checklist)
        label = " (SIMULATED, not confidential)" if checklist.facts.get("simulated") else ""
        typer.secho(f"\nVerified{label}: {scope}", bold=True)


def _failure(error: AdvisedError) -> dict[str, object]:
    if isinstance(error, RefusedError):
        cause = {"reason": error.reason.code, "component": error.reason.component}
    else:
        cause = {
            "reason": "unavailable" if isinstance(error, UnavailableError | ToolError) else "usage"
        }
    return {"verified": False, **cause, "detail": error.detail, "remedy": error.remedy}


def _print_json(checklist: Checklist, verdict: dict[str, object]) -> None:
    checks = [check._asdict() for check in checklist.checks]
    lists = {"checks": checks, "warnings": [caveat._asdict() for caveat in checklist.warnings]}
    typer.echo(json.dumps({"version": 1, **verdict, **checklist.facts, **lists}, indent=1))


def print_checks(checklist: Checklist) -> None:
    for check in checklist.checks:
        mark, colour = ("WARN", "yellow") if check.waived else ("ok", "green")
        _print_line(mark, colour, check.component, check.detail)
    for caveat in checklist.warnings:
        _print_line("WARN", "yellow", caveat.component, caveat.detail)


def _print_line(mark: str, colour: str, component: str, detail: str) -> None:
    typer.echo(f"{typer.style(mark.ljust(4), fg=colour)}  {component:<19} {detail}")
