"""The masks that the guest's two implementations of a grammar give, for comparing with others.

A walk is a table and the ids of an answer. Its masks are an array of bools, with a row before each
id and one after the last, and a column for each of `symbols`, which `token_symbols` gives.
"""

import os
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from otro_protocol import automaton
from otro_service.grammars.walk import Grammar, Vocabulary


def random_walk(symbols, table, steps, seed=0):
    """A walk, and its masks by the plain reference."""
    rng, reference, state = random.Random(seed), automaton.Automaton(table), automaton.START
    tokens, masks = [], [reference.allowed(symbols, state)]
    for _ in range(steps):
        tokens.append(int(rng.choice(np.flatnonzero(masks[-1]))))
        state = reference.walk(symbols[tokens[-1]], state)
        masks.append(reference.allowed(symbols, state))
    return (table, tokens), np.array(masks)


def in_torch(symbols, walks, device="cpu"):
    vocabulary, found = Vocabulary(symbols, device), []
    logits = torch.ones(len(symbols), device=device)
    for table, tokens in walks:
        grammar = Grammar(table, vocabulary)
        rows = [grammar.restrict(logits)]
        for token in tokens:
            grammar.advance(torch.tensor([token], device=device))
            rows.append(grammar.restrict(logits))
        found.append(torch.stack(rows).isfinite().cpu().numpy())
    return found


def in_kernel(symbols, walks, device):
    """All walks run as one batch, in slots of another order, beside a row without a grammar."""
    from otro_service.grammars.kernel import Grammars

    grammars, found = Grammars(Vocabulary(symbols, device), len(walks)), [[] for _ in walks]
    slots = np.arange(len(walks))[::-1]
    for slot, (table, _) in zip(slots, walks, strict=True):
        grammars.load(slot, table)
    for step in range(1 + max(len(tokens) for _, tokens in walks)):
        rows = np.array([row for row, (_, tokens) in enumerate(walks) if step <= len(tokens)])
        last = [tokens[step - 1] if 0 < step <= len(tokens) else 2**30 for _, tokens in walks]
        logits = torch.ones(len(walks) + 1, len(symbols), device=device)
        last_tokens = torch.tensor(last, dtype=torch.int32, device=device)
        grammars.restrict(logits, last_tokens, rows, slots[rows], np.full(len(rows), step))
        assert (np.delete(logits.cpu().numpy(), rows, axis=0) == 1).all()
        for row in rows:
            found[row].append(logits[row].isfinite().cpu().numpy())
    return [np.array(rows) for rows in found]


def in_interpreter(symbols, walks):
    """In a process of its own, because Triton chooses its interpreter as it is imported."""
    output = subprocess.check_output(
        [sys.executable, "-m", __name__],
        input=pickle.dumps((symbols, walks)),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"},
    )
    return pickle.loads(output)


if __name__ == "__main__":
    pickle.dump(in_kernel(*pickle.load(sys.stdin.buffer), "cpu"), sys.stdout.buffer)
