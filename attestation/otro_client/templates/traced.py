"""Strings that remember which of their characters the chat template wrote itself.

A traced string carries a shadow of equal length: the template's own characters, with NUL in place
of all others. Only the template's literals, the model's token names and the fixed role names start
out as its own. Operations that move characters do the same to the shadow, and any other operation
returns a plain `str`, which has no own characters. So a control token that stands in the shadow of
the output owes no character to a tenant, whatever the template did on the way.
"""

from collections.abc import Iterable
from typing import Any, Self, SupportsIndex

from otro_client.templates.allowance import spend

_ENTITIES = (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("'", "&#39;"), ('"', "&#34;"))


class Traced(str):
    # The sandbox hides attributes that begin with an underscore.
    __slots__ = ("_shadow",)
    _shadow: str

    def __new__(cls, text: str, shadow: str) -> Self:
        self = super().__new__(cls, text)
        self._shadow = shadow
        return self

    def __str__(self) -> Self:
        return self

    def __add__(self, other: str) -> "Traced":
        if type(other) not in (str, Traced):
            return NotImplemented
        return Traced(str.__add__(self, other), self._shadow + shadow(other))

    def __radd__(self, other: str) -> "Traced":
        return traced(other) + self if type(other) is str else NotImplemented

    def __mul__(self, count: SupportsIndex) -> "Traced":
        return Traced(str.__mul__(self, count), self._shadow * count)

    __rmul__ = __mul__

    def __getitem__(self, key: "SupportsIndex | slice[Any, Any, Any]") -> "Traced":
        return Traced(str.__getitem__(self, key), self._shadow[key])

    def lstrip(self, chars: str | None = None, /) -> "Traced":
        return self[len(self) - len(str.lstrip(self, chars)) :]

    def rstrip(self, chars: str | None = None, /) -> "Traced":
        return self[: len(str.rstrip(self, chars))]

    def strip(self, chars: str | None = None, /) -> "Traced":
        return self.lstrip(chars).rstrip(chars)

    def join(self, pieces: Iterable[str], /) -> "Traced":
        kept, size = [], 0
        for piece in pieces:
            kept.append(piece)
            size += len(self) + len(piece)
            spend(0)
        spend(size)
        return Traced(str.join(self, kept), self._shadow.join(map(shadow, kept)))

    def split(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._locate(str.split(self, sep, maxsplit), sep)

    def rsplit(self, sep: str | None = None, maxsplit: SupportsIndex = -1) -> list[str]:
        return self._locate(str.rsplit(self, sep, maxsplit), sep)

    def replace(self, old: str, new: str, count: SupportsIndex = -1, /) -> str:
        if not old:
            spend(len(self) * (1 + len(new)))
            return str.replace(self, old, new, count)
        return traced(new).join(self.split(old, count))

    def _locate(self, pieces: list[str], separator: str | None) -> list[str]:
        spend(8 * len(pieces))
        located: list[str] = []
        start = 0
        for piece in pieces:
            if separator is None:
                start = self.index(piece, start)
            located.append(self[start : start + len(piece)])
            start += len(piece) + len(separator or "")
        return located


class Safe(Traced):
    """Adds as Jinja's `Markup` does, which escapes the other side for HTML."""

    __slots__ = ()

    def __add__(self, other: str) -> "Safe":
        return _safely_joined(self, other) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> "Safe":
        return _safely_joined(other, self) if isinstance(other, str) else NotImplemented

    def __str__(self) -> Traced:  # type: ignore[override]
        return Traced(str.__str__(self), self._shadow)


def _safely_joined(*sides: str) -> Safe:
    pieces = []
    for side in sides:
        for character, entity in () if isinstance(side, Safe) else _ENTITIES:
            side = traced(side).replace(character, entity)
        pieces.append(side)
    return Safe("".join(pieces), "".join(map(shadow, pieces)))


def own(text: str) -> Traced:
    return Traced(text, text)


def traced(text: str) -> Traced:
    return text if isinstance(text, Traced) else Traced(text, shadow(text))


def shadow(text: str) -> str:
    return text._shadow if isinstance(text, Traced) else "\0" * len(text)
