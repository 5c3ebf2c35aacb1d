"""One line of the doctor's report."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "fail"]
    component: str
    detail: str
    remedy: str | None = None


def check(holds: object, component: str, good: str, bad: str, remedy: str) -> Finding:
    return Finding("ok", component, good) if holds else Finding("fail", component, bad, remedy)
