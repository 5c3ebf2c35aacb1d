import json
from contextlib import ExitStack
from functools import cache

import pytest
import tokenizers

from otro import PoolSettings, Tokenizer
from tests.data import data_path
from tests.tokenizer import generated
from tests.tokenizer.expressions import PUBLISHED
from tests.tokenizer.families import GRAFTED, UNFETCHED


@pytest.fixture(scope="session")
def folder(tokenizer_folder, tmp_path_factory):
    @cache
    def find(name):
        if name in UNFETCHED and not (data_path("tokenizers") / f"{name}.tar.xz").exists():
            pytest.skip(f"`make test-data` has no source for the tokenizer of {name}")
        if name in GRAFTED:
            file = json.loads((find(GRAFTED[name]) / "tokenizer.json").read_bytes())
            file["pre_tokenizer"] = generated.split(*PUBLISHED[name])
            return generated.write(file, tmp_path_factory.mktemp(name))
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
            path = folder(name) / "tokenizer.json"
            ours = stack.enter_context(Tokenizer.from_pretrained(path, pool=pool))
            return ours, tokenizers.Tokenizer.from_file(str(path))

        yield load
