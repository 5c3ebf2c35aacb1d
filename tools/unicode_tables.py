"""Writes otro/unicode.json by asking the reference tokenizer about every code point.

The reference's parts follow different Unicode versions, none of them Python's, so the tables come
from its behaviour. Run this after changing the pinned `tokenizers`; a test compares the two.
"""

import json
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from tokenizers import normalizers, pre_tokenizers

CHARACTERS = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]


def ranges(characters: Iterable[str]) -> list[int]:
    """First and last code point of each run."""
    bounds: list[int] = []
    for point in map(ord, characters):
        if bounds and bounds[-1] == point - 1:
            bounds[-1] = point
        else:
            bounds += [point, point]
    return bounds


def tables() -> dict[str, list[int]]:
    digits = pre_tokenizers.Digits(individual_digits=True)
    nfd, nfc = normalizers.NFD().normalize_str, normalizers.NFC().normalize_str
    combining: list[int] = []
    decompositions: list[int] = []
    compositions: list[int] = []
    for character in CHARACTERS:
        if "\uac00" <= character <= "\ud7a3":
            continue  # Hangul is arithmetic
        parts = nfd(character)
        # A mark that the reference knows is reordered against the highest class or the lowest.
        probe = f"\u0345{character}\u0334"
        if unicodedata.combining(character) and nfd(probe) != probe:
            combining += [ord(character), unicodedata.combining(character)]
        if parts != character:
            decompositions += map(ord, character + parts.ljust(4, "\0"))
            if nfc(character) == character:
                pair = unicodedata.decomposition(character).split()
                compositions += [*(int(part, 16) for part in pair), ord(character)]
    return {
        "numerics": ranges(c for c in CHARACTERS if len(digits.pre_tokenize_str(c + "a")) == 2),
        "combining": combining,
        "decompositions": decompositions,
        "compositions": compositions,
    }


if __name__ == "__main__":
    lines = (f'"{name}":{json.dumps(row, separators=(",", ":"))}' for name, row in tables().items())
    target = Path(__file__).parent.parent / "otro" / "unicode.json"
    target.write_text("{\n" + ",\n".join(lines) + "\n}\n")
