"""Bounds the work for one request's grammar, however it is spread over the parts of its schemas."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from otro_client.grammars.errors import TooLargeError

# A step is one state visited. This many take a few seconds.
MAX_STEPS = 2_000_000

_left: ContextVar[list[int] | None] = ContextVar("steps_left", default=None)


@contextmanager
def bounded() -> Iterator[None]:
    token = _left.set([MAX_STEPS])
    try:
        yield
    finally:
        _left.reset(token)


def spend(steps: int) -> None:
    if left := _left.get():
        left[0] -= steps
        if left[0] < 0:
            raise TooLargeError("takes too long to compile")
