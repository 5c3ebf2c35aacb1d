"""Compiles regular expressions over characters to automata over bytes, with outlines-core."""

from collections import defaultdict
from functools import lru_cache

from outlines_core import Index, Vocabulary  # type: ignore[import-untyped]

from otro_client.grammars.effort import spend
from otro_client.grammars.languages import Language, Machine
from otro_client.grammars.machines import trimmed

_END_TOKEN = 256
_BYTES = Vocabulary(_END_TOKEN, {bytes([byte]): [byte] for byte in range(256)})


@lru_cache(maxsize=512)
def terminal(regex: str) -> Language:
    """In the syntax of Rust's `regex`. Raises ValueError.

    The library has no limit on size, so of a tenant's pattern it only gets single classes.
    """
    # Unanchored, it would stop at the first alternative that matches. It also refuses an
    # expression that matches nothing. So it gets "x", and each match between "x" and a NUL.
    index = Index(rf"x(?:(?:{regex})\x00)?\z", _BYTES)
    transitions = index.get_transitions()
    spend(40 * len(transitions))
    start = transitions[index.get_initial_state()][ord("x")]
    numbers = {state: number for number, state in enumerate(dict.fromkeys([start, *transitions]))}
    rows = []
    for state in numbers:
        by_target: dict[int, int] = defaultdict(int)
        for byte, target in transitions.get(state, {}).items():
            if byte != _END_TOKEN and target in numbers:
                by_target[numbers[target]] |= 1 << byte
        rows.append(tuple((symbols, target) for target, symbols in by_target.items()))
    final = index.get_final_states()
    accepting = frozenset(numbers[s] for s, row in transitions.items() if row.get(0) in final)
    return trimmed(Machine(tuple(rows), accepting))
