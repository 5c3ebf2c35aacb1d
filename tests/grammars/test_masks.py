"""The guest's masks for our tables, against those that outlines-core itself gives."""

import random

import numpy as np
import pytest
from outlines_core import Index, Vocabulary
from outlines_core.json_schema import INTEGER

from otro_protocol import automaton
from otro_service.engines.steering import token_symbols
from otro_service.model import read_model
from tests.grammars.sampling import table_of
from tests.service import masks

# The same languages, written out as one expression each.
CHARACTER = r"""(?:[^"\\\x00-\x1f]|\\["\\bfnrt])"""
HEX = "[0-9a-fA-F]"
ESCAPE = (
    rf"\\u(?:[0-9a-cefA-CEF]{HEX}|[dD][0-7]){HEX}{{2}}"
    rf"|\\u[dD][89abAB]{HEX}{{2}}\\u[dD][c-fC-F]{HEX}{{2}}"
)
STRING = f'"(?:{CHARACTER}|{ESCAPE})*"'
LINE = r"""\{ ?"sku": ?"[A-Z]{2}-[0-9]+"(?:, ?"gift": ?(?:true|false))? ?\}"""
CASES = [
    (
        {
            "type": "object",
            "properties": {
                "city": {"type": "string"},
                "unit": {"enum": ["°C", "°F", None]},
                "days": {"type": "integer", "minimum": 1, "maximum": 14},
            },
            "required": ["city", "days"],
        },
        rf"""\{{ ?"city": ?{STRING}(?:, ?"unit": ?(?:"°C"|"°F"|null))?"""
        r""", ?"days": ?(?:[1-9]|1[0-4]) ?\}""",
    ),
    (
        {
            "type": "array",
            "maxItems": 2,
            "items": {
                "type": "object",
                "properties": {
                    "sku": {"type": "string", "pattern": r"^[A-Z]{2}-\d+$"},
                    "gift": {"type": "boolean"},
                },
                "required": ["sku"],
            },
        },
        rf"\[(?:{LINE}(?:, ?{LINE})?)?\]",
    ),
    (
        {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "integer", "minimum": 0}]},
        f'"{CHARACTER}{{0,3}}"|{INTEGER.removeprefix("(-)?")}',
    ),
]


def library_walk(index, symbols, ends, rng):
    """Short tokens are as likely as long ones, so that a walk gets out of its strings."""
    state, tokens, rows = index.get_initial_state(), [], []
    while True:
        row = np.zeros(len(symbols), bool)
        row[index.get_allowed_tokens(state)] = True
        row[ends] = row[ends[0]]
        rows.append(row)
        options = [token for token in np.flatnonzero(row) if token not in ends]
        if not options or len(tokens) == 24:
            return tokens, np.array(rows)
        closing = [token for token in options if ord('"') in symbols[token]]
        tokens.append(int(rng.choice(closing if closing and rng.random() < 0.3 else options)))
        state = index.get_next_state(state, tokens[-1])


@pytest.mark.parametrize(
    ("family", "implementation"),
    [
        ("smollm2", masks.in_torch),
        *(
            pytest.param(family, implementation, marks=pytest.mark.full)
            for family in ("llama3", "qwen3", "gemma3")
            for implementation in (masks.in_torch, masks.in_interpreter)
        ),
    ],
)
def test_masks_are_the_librarys(tokenizer_folder, family, implementation):
    folder = tokenizer_folder(family)
    ends = sorted(read_model(folder, family, 64).end_ids)
    symbols = token_symbols(folder, ends, SIZES[family])
    by_bytes = {}
    for token, spelling in enumerate(symbols):
        if len(spelling) and max(spelling) < automaton.END:
            by_bytes.setdefault(bytes(list(spelling)), []).append(token)
    vocabulary, rng = Vocabulary(ends[0], by_bytes), random.Random(0)

    walks, expected = [], []
    for schema, regex in CASES:
        tokens, rows = library_walk(Index(rf"(?:{regex})\z", vocabulary), symbols, ends, rng)
        walks.append((table_of(schema), tokens))
        expected.append(rows)

    for found, rows in zip(implementation(symbols, walks), expected, strict=True):
        assert np.array_equal(found, rows)


SIZES = {"smollm2": 49152, "llama3": 128256, "qwen3": 151936, "gemma3": 262208}
