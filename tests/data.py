"""Finds the test data that is kept outside the repository."""

import tarfile
from pathlib import Path

import pytest

from tools.testdata import find_folder

REPOSITORY = Path(__file__).parent.parent
NO_DATA = "no test data: "


def data_path(name):
    """Skips the test if there is no test data at all, and fails it if only `name` is missing."""
    folder = find_folder()
    if not folder:
        pytest.skip(NO_DATA + name)
    if not (folder / name).exists():
        pytest.fail(f"{folder} lacks {name}; `make test-data` brings fetched data up to date")
    return folder / name


def unpack_tokenizer(family, into):
    """The folder of llama3, qwen3, gemma3 or phi3."""
    if not (into / family).exists():
        with tarfile.open(data_path(f"tokenizers/{family}.tar.xz")) as archive:
            archive.extractall(into, filter="data")
    return into / family
