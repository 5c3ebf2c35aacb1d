from contextlib import ExitStack
from functools import cache

import pytest
import tokenizers

from otro import PoolSettings, Tokenizer
from tests.tokenizer import generated


@pytest.fixture(scope="session")
def folder(tokenizer_folder, tmp_path_factory):
    @cache
    def find(name):
        if name not in generated.STAGES:
            return tokenizer_folder(name)
        return generated.write(generated.content(name), tmp_path_factory.mktemp(name))

    return find


@pytest.fixture(scope="session")
def pair(folder):
    """Maps a family's name to our tokenizer and the reference."""
    pool = PoolSettings(workers=0, encode_replicas=1, encode_epoch=8192)
    with ExitStack() as stack:

        @cache
        def load(name):
            ours = stack.enter_context(Tokenizer.from_pretrained(folder(name), pool=pool))
            return ours, tokenizers.Tokenizer.from_file(str(folder(name) / "tokenizer.json"))

        yield load
