"""A grammar as a padded table, which docs/wire.md specifies. Only its size is public.

`pack` and `Automaton` read the table, so they belong to the tenant's side and to tests. The guest
passes it to the accelerator unread.
"""

import struct
from collections.abc import Iterable, Sequence

from otro_base.errors import OtroError

SIZES = (32 << 10, 128 << 10, 512 << 10, 2 << 20)

# The symbols are the 256 bytes and these two. An end token is END alone. Any other control token
# is CONTROL and then the bytes of its name, and an ordinary token is its bytes.
END, CONTROL = 256, 257
SYMBOLS = 258

DEAD, START = 0, 1

# In words of 16 bits: each symbol's class, the number of classes, and a row for each state.
WIDTH_AT, ROWS_AT = SYMBOLS, SYMBOLS + 1
MAX_STATES = 1 << 16
MAX_CELLS = SIZES[-1] // 2 - ROWS_AT


class AutomatonTooLargeError(OtroError):
    """No size of table holds this many states and classes."""


def pack(classes: Sequence[int], rows: Sequence[Sequence[int]], at_least: int = 0) -> bytes:
    """A symbol leads from a state to `rows[state][classes[symbol]]`. Row 0 is the dead state's.

    The table gets the smallest size that holds it and is `at_least` bytes.
    """
    width = len(rows[DEAD])
    if len(classes) != SYMBOLS or max(classes) >= width or any(len(r) != width for r in rows):
        raise ValueError("each symbol needs a class, and each row a cell for every class")
    if len(rows) > MAX_STATES or len(rows) * width > MAX_CELLS:
        raise AutomatonTooLargeError(
            f"{len(rows):,} states of {width} classes are more than a table holds, "
            f"which is {MAX_STATES:,} states and {MAX_CELLS:,} cells"
        )
    row = struct.Struct(f"<{width}H")
    table = struct.pack(f"<{ROWS_AT}H", *classes, width) + b"".join(row.pack(*r) for r in rows)
    return table.ljust(min(size for size in SIZES if size >= max(len(table), at_least)), b"\0")


class Automaton:
    """The plain meaning of a table. Any bytes of a valid size have one."""

    def __init__(self, table: bytes) -> None:
        if len(table) not in SIZES:
            raise ValueError("a table has one of the sizes in SIZES")
        self._words: tuple[int, ...] = struct.unpack(f"<{len(table) // 2}H", table)

    def walk(self, symbols: Iterable[int], state: int = START) -> int:
        words = self._words
        for symbol in symbols:
            if state == DEAD:
                break
            state = words[(ROWS_AT + state * words[WIDTH_AT] + words[symbol]) % len(words)]
        return state

    def accepts(self, text: bytes) -> bool:
        """Whether an answer of ordinary tokens may end after this text."""
        return self.walk([*text, END]) != DEAD

    def allowed(self, tokens: Sequence[Sequence[int]], state: int) -> list[bool]:
        """For each token's symbols, whether it may come next. At a dead end, the end tokens may."""
        alive = [len(token) > 0 and self.walk(token, state) != DEAD for token in tokens]
        return alive if any(alive) else [list(token) == [END] for token in tokens]
