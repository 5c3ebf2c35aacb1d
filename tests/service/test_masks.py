"""Both implementations of a grammar against the plain reference, on real vocabularies."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tokenizers

from otro_protocol.automaton import CONTROL, END
from otro_service.engines.steering import token_symbols
from tests.data import REPOSITORY
from tests.service import masks, tiny
from tests.service.tables import hostile_tables, random_table, spelling_table
from tests.tokenizer.families import REAL

END_ID = 2


def read(folder):
    """With spare rows, as a network may have."""
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return reference, token_symbols(folder, [END_ID], reference.get_vocab_size() + 5)


@pytest.mark.parametrize(
    "family", [REAL[0], *(pytest.param(name, marks=pytest.mark.full) for name in REAL[1:])]
)
def test_masks_equal_the_references(tokenizer_folder, family):
    _, symbols = read(tokenizer_folder(family))
    tables = [
        random_table(1, dead=0.1, may_end=0.5),
        random_table(2, states=40_000, width=12, dead=0.1),
        spelling_table([*b'{"a": 1}', END]),
        *hostile_tables(),
    ]
    steps = [9, 3, 9, 1, 2, 2, 1]
    pairs = [masks.random_walk(symbols, *each) for each in zip(tables, steps, strict=True)]
    walks, expected = zip(*pairs, strict=True)
    assert len({mask.tobytes() for mask in expected[0]}) > 5
    for found in masks.in_torch(symbols, walks), masks.in_interpreter(symbols, walks):
        assert all(np.array_equal(*pair) for pair in zip(found, expected, strict=True))


@pytest.mark.parametrize("family", ["smollm2", "qwen3", "phi3"])
def test_symbols_spell_the_text_and_name_the_control_tokens(tokenizer_folder, family):
    reference, symbols = read(tokenizer_folder(family))
    ids = reference.encode(tiny.TEXT, add_special_tokens=False).ids
    prefix = b" " if family == "phi3" else b""  # SentencePiece puts it there.
    assert b"".join(symbols[token] for token in ids) == prefix + tiny.TEXT.encode()
    added = reference.get_added_tokens_decoder().items()
    control = {n: (CONTROL, *token.content.encode()) for n, token in added if token.special}
    assert {n: s for n, s in enumerate(symbols) if max(s, default=0) > 255} == control | {
        END_ID: (END,)
    }
    assert symbols[-5:] == [b""] * 5


def test_the_kernels_compile_for_an_h100(tmp_path):
    variables = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.service.compile_kernels"]
    output = subprocess.check_output(command, cwd=REPOSITORY, env=variables, text=True)
    assert output.split() == ["_advance", "ELF", "_mask", "ELF"]
