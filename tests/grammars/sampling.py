"""Compiles schemas, and writes random answers that their tables allow."""

import json
import random
import struct
from decimal import Decimal
from functools import lru_cache

import jsonschema
import numpy as np

from otro_client.grammars.answers import grammar_table
from otro_client.replies.controls import Controls
from otro_client.replies.parser import ReplyFormat
from otro_protocol import automaton, wire

PLAIN = ReplyFormat(Controls((), "", are_marked=True))


def table_of(schema):
    return grammar_table(PLAIN, {"allOf": [schema]} if isinstance(schema, bool) else schema, False)


def accepts(schema, value):
    text = value if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False).encode()
    return _reference(table_of(schema)).accepts(text)


def is_valid(schema, text):
    """By jsonschema, and exactly: as doubles, 0.07 is no multiple of 0.01."""
    value = json.loads(text)
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    errors = jsonschema.Draft202012Validator(schema, format_checker=checker).iter_errors(value)
    return all(
        e.validator == "multipleOf"
        and not Decimal(repr(e.instance)) % Decimal(repr(e.validator_value))
        for e in errors
    )


def answers(table, count, seed=0):
    """Each class of symbols is as likely as another, until the answer heads for its end."""
    rng, (classes, rows, distances) = random.Random(seed), _graph(table)
    members = [np.flatnonzero(classes == each) for each in range(rows.shape[1])]
    for _ in range(count):
        state, symbols, patience = automaton.START, [], rng.choice([0, 5, 20, 80, 300])
        while not symbols or symbols[-1] != automaton.END:
            options = np.flatnonzero(rows[state])
            assert len(options), "a dead end"
            if len(symbols) >= patience:
                options = options[distances[rows[state, options]] < distances[state]]
            target = rng.choice(sorted(set(rows[state, options])))
            chosen = rng.choice(options[rows[state, options] == target])
            symbols.append(int(rng.choice(members[chosen])))
            state = target
        spelled = (wire.CONTROL_MARK[0] if s == automaton.CONTROL else s for s in symbols[:-1])
        yield bytes(spelled), symbols[:-1]


def texts(schema, count=12):
    return [text.decode() for text, _ in answers(table_of(schema), count)]


@lru_cache(maxsize=8)
def _reference(table):
    return automaton.Automaton(table)


def _graph(table):
    words = np.frombuffer(table, "<u2").astype(np.int64)
    (width,) = struct.unpack_from("<H", table, 2 * automaton.WIDTH_AT)
    classes, cells = words[: automaton.SYMBOLS], words[automaton.ROWS_AT :]
    ended = cells.max()
    rows = cells[: (ended + 1) * width].reshape(-1, width)
    distances = np.full(ended + 1, 10**6)
    distances[ended] = 0
    while True:
        nearer = np.minimum(distances, distances[rows].min(axis=1) + 1)
        if (nearer == distances).all():
            assert distances[automaton.START :].max() < 10**6, "a state from which no answer ends"
            return classes, rows, distances
        distances = nearer
