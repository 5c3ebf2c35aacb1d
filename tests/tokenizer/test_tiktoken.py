"""`otro convert-tokenizer` on folders in Kimi's form, against tiktoken itself."""

import base64
import json
import random

import pytest
import tiktoken
import tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from typer.testing import CliRunner

from otro import Tokenizer, TokenizerNotFoundError
from otro.cli import app
from otro.tiktoken_file import KIMI_PATTERN
from tests.data import data_path
from tests.tokenizer import generated
from tests.tokenizer.test_reference import first_difference

CODE = f"""
raise SystemExit("this file must not be run")

class TikTokenTokenizer:
    num_reserved_special_tokens = 256
    pat_str = "|".join({KIMI_PATTERN.split("|")!r})
"""


def save(source, folder):
    """Writes the vocabulary of `source` as Kimi's folder holds one, and opens it with tiktoken."""
    vocab = json.loads((source / "tokenizer.json").read_bytes())["model"]["vocab"]
    byte = {letter: value for value, letter in bytes_to_unicode().items()}
    ranks = {bytes(map(byte.get, token)): vocab[token] for token in sorted(vocab, key=vocab.get)}
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text(CODE)
    first = len(ranks)
    named = {first: {"content": "[BOS]"}, first + 2: {"content": "<think>", "special": False}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": named}))
    added = {"[BOS]": first, f"<|reserved_token_{first + 1}|>": first + 1, "<think>": first + 2}
    return tiktoken.Encoding("", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=added)


def convert(folder):
    return CliRunner().invoke(app, ["convert-tokenizer", str(folder)])


@pytest.mark.parametrize("family", ["like-gpt2", pytest.param("llama3", marks=pytest.mark.full)])
def test_ids_are_tiktokens(folder, tmp_path, family):
    oracle, rng = save(folder(family), tmp_path), random.Random(0)
    with pytest.raises(TokenizerNotFoundError, match="otro convert-tokenizer"):
        Tokenizer.from_pretrained(tmp_path)
    assert convert(tmp_path).exit_code == 0
    added = sorted(oracle.special_tokens_set)
    text = "".join(generated.text(rng, rng.choice([1, 3, 20]), added) for _ in range(4000))
    if family == "llama3":
        text += "".join(path.read_text() for path in sorted(data_path("text").rglob("*.txt")))
    expected = oracle.encode(text, allowed_special="all")
    reference = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert first_difference(reference.encode(text).ids, expected) is None
    with Tokenizer.from_pretrained(tmp_path) as ours:
        assert first_difference(ours.encode(text), expected) is None
        assert ours.decode(ours.encode("[BOS]a<think>")) == "a<think>"


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("tokenization_kimi.py", CODE.replace("{1,3}", "{1,3}+"), "pat_str"),
        ("tokenization_kimi.py", CODE.replace("256", "258"), "num_reserved_special_tokens"),
        ("tokenization_kimi.py", "(", "tokenization_kimi.py, line 1"),
        ("tokenization_kimi.py", None, "no tokenization_kimi.py"),
        ("tiktoken.model", "YQ== 0\nYQ== 1\n", "line 2 of tiktoken.model"),
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1\n", "line 1"),
        ("tokenizer_config.json", "{}", "added_tokens_decoder"),
        ("tokenizer.json", "mine", "exists already"),
    ],
    ids=range(8),
)
def test_another_folder_is_refused_and_left_as_it_was(folder, tmp_path, name, content, named):
    save(folder("like-gpt2"), tmp_path)
    (tmp_path / name).write_text(content) if content else (tmp_path / name).unlink()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = convert(tmp_path)
    assert (result.exit_code, named in result.stderr) == (1, True), result.output
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
