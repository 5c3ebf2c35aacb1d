"""Tables to steer a model with."""

import random

from otro_protocol import automaton


def random_table(seed, states=40, width=12, dead=0.3, may_end=0.0, at_least=0):
    """What it allows changes with every byte, so that a state which is off shows at once."""
    rng = random.Random(seed)
    classes = [rng.randrange(1, width) for _ in range(automaton.SYMBOLS)]
    classes[automaton.END] = 0

    def cell(is_alive):
        return rng.randrange(1, states) if is_alive else automaton.DEAD

    rows = [
        [cell(rng.random() < may_end), *(cell(rng.random() > dead) for _ in range(width - 1))]
        for _ in range(1, states)
    ]
    return automaton.pack(classes, [[0] * width, *rows], at_least)


def spelling_table(symbols):
    """Allows these symbols, in this order, and nothing else."""
    used = [None, *dict.fromkeys(symbols)]
    classes = [used.index(s) if s in used else 0 for s in range(automaton.SYMBOLS)]
    rows = [[at + 2 if s == wanted else 0 for s in used] for at, wanted in enumerate(symbols)]
    return automaton.pack(classes, [[0] * len(used), *rows])


def hostile_tables():
    """Indices far past the end, a dead state with a way out, and nothing allowed at all."""
    smallest, largest = automaton.SIZES[0], automaton.SIZES[-1]
    sparse = bytes(random.Random(2).choices([0, 0, 255, 77], k=smallest))
    return [b"\xff" * smallest, random.Random(1).randbytes(largest), sparse, bytes(smallest)]
