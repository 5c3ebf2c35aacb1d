"""The limits on one rendering of a chat template, which is a program that came with the model."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from jinja2.exceptions import SecurityError

SECONDS = 10.0
MAX_VALUE = 16 << 20  # Characters in one value; an item of a list or mapping counts as 8.
MAX_TOTAL = 128 << 20  # The same, over all the values that a rendering makes.
MAX_INTEGER_BITS = 1024
_ITEM = 8

T = TypeVar("T")


@dataclass
class _Allowance:
    deadline: float
    left: int


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


@contextmanager
def within_allowance() -> Iterator[None]:
    token = _allowance.set(_Allowance(time.monotonic() + SECONDS, MAX_TOTAL))
    try:
        yield
    finally:
        _allowance.reset(token)


def spend(size: int) -> None:
    """Accounts for a value of `size` characters. Call it first where the size can explode."""
    allowance = _allowance.get()
    allowance.left -= max(size, 0)
    if size > MAX_VALUE or allowance.left < 0:
        raise SecurityError("it needs more memory than a template may use")
    if time.monotonic() > allowance.deadline:
        raise SecurityError(f"it ran for more than {SECONDS:g} seconds")


def printed_size(value: object) -> int:
    """Counts shared items each time that they occur, and stops once past the limit."""
    size, pending = 0, [value]
    while pending and size <= MAX_VALUE:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 3
        elif isinstance(item, Collection) and not isinstance(item, range):
            size += _ITEM * len(item)
            pending.extend(item)
            if isinstance(item, Mapping):
                pending.extend(item.values())
    return size


def accounted(value: T) -> T:
    """Passes on a value that the template has made, if it is within the limits."""
    if isinstance(value, str):
        spend(len(value))
    elif isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise SecurityError("it makes too large a number")
    elif isinstance(value, Collection):
        size = printed_size(value)
        spend(size if size > MAX_VALUE else _ITEM * len(value))
    else:
        spend(0)
    return value
