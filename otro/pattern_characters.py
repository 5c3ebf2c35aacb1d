"""Sets of characters. The reference is asked what each one holds, so its Unicode is ours."""

import re
from array import array
from collections.abc import Iterable
from functools import cache, lru_cache

from tokenizers import Regex, decoders

CODE_POINTS = 0x110000

# The code points at which membership changes, going up from outside the set.
Characters = frozenset[int]

ANY: Characters = frozenset({0, CODE_POINTS})

_PLANE = 0x10000
_USED_PLANES = (1, 2, 3, 14)
_NAMES_HIGH_POINTS = re.compile(r"\\x\{|[\U00040000-\U0010ffff]")
_SEPARATOR = "ba"  # It can't occur among ascending characters.


def of_ranges(ranges: Iterable[tuple[int, int]]) -> Characters:
    """Each is a first and a last code point, and they don't overlap."""
    changes: set[int] = set()
    for first, last in ranges:
        changes ^= {first, last + 1}
    return frozenset(changes)


def of(characters: str) -> Characters:
    return of_ranges((ord(each), ord(each)) for each in set(characters))


def holds(characters: Characters, character: str) -> bool:
    return sum(change <= ord(character) for change in characters) % 2 == 1


@lru_cache(256)
def matching(expression: str) -> Characters:
    """The expression must match one character at a time."""
    text = _ascending(abridged=not _NAMES_HIGH_POINTS.search(expression))
    # Unlike the reference's other stages, a decoder keeps no offsets, which makes it quick.
    rest = decoders.Replace(Regex(f"(?:{expression})++"), _SEPARATOR).decode([text])
    return ANY ^ of_ranges((ord(run[0]), ord(run[-1])) for run in rest.split(_SEPARATOR) if run)


def in_any_case(character: str) -> Characters:
    if not character.isascii():
        return matching(rf"(?i:\x{{{ord(character):x}}})")
    kin = character.lower() + character.upper() + "\N{LATIN SMALL LETTER LONG S}\N{KELVIN SIGN}"
    return of("".join(each for each in kin if each.casefold() == character.casefold()))


@cache
def long_folds() -> dict[str, str]:
    """The characters that equal several others if case is ignored, as U+00DF equals "ss"."""
    folds = ((chr(point), chr(point).casefold()) for point in range(_PLANE))
    return {character: fold for character, fold in folds if len(fold) > 1}


@cache
def _ascending(abridged: bool) -> str:
    """No property changes inside a plane that has no characters, so its ends can stand for it."""
    points = array("I", range(0xD800)) + array("I", range(0xE000, _PLANE))
    for start in range(_PLANE, CODE_POINTS, _PLANE):
        whole = not abridged or start // _PLANE in _USED_PLANES
        end = start + _PLANE
        points.extend(range(start, end) if whole else (start, end - 3, end - 2, end - 1))
    return points.tobytes().decode("utf-32-le")
