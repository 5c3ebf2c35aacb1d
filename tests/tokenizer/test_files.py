"""Loading: what is refused by name, and files as people save them."""

import copy
import json
import random

import pytest
import tokenizers

from otro import Tokenizer, TokenizerNotFoundError, UnsupportedTokenizerError
from tests.tokenizer import generated

SAMPLE = "ae 'LL  <s>\u00e9\u4e2d 0123\n"


def load(file, tmp_path):
    return Tokenizer.from_pretrained(generated.write(file, tmp_path), workers=0)


def change(file, path, value):
    *parents, last = path
    for key in parents:
        file = file[key]
    file[last] = value


@pytest.mark.parametrize(
    ("base", "path", "value", "named"),
    [
        ("like-gpt2", ["model", "type"], "Unigram", "model Unigram"),
        ("like-gpt2", ["model", "dropout"], 0.1, "dropout"),
        ("like-gpt2", ["model", "end_of_word_suffix"], "</w>", "end_of_word_suffix"),
        ("like-smollm2", ["model", "unk_token"], "a", "unk_token"),
        ("like-gpt2", ["normalizer"], {"type": "NFKC"}, "normalizer.*NFKC"),
        ("like-gpt2", ["pre_tokenizer"], {"type": "Whitespace"}, "pre_tokenizer.*Whitespace"),
        ("like-gpt2", ["pre_tokenizer"], generated.split(r"(a)\1"), r"back-reference.*\(a\)"),
        ("like-gpt2", ["decoder"], {"type": "WordPiece"}, "decoder.*WordPiece"),
        ("like-gpt2", ["post_processor"], {"type": "Other"}, "post_processor.*Other"),
        ("like-gpt2", ["added_tokens", 0, "single_word"], True, "single_word.*<s>"),
        ("like-gpt2", ["added_tokens", 0, "content"], "x" * 256, "over 255 bytes"),
        ("like-llama2", ["added_tokens", 0, "content"], "\n", "one-byte added token"),
        ("like-llama2", ["model", "byte_fallback"], False, "byte_fallback"),
        ("like-llama2", ["model", "ignore_merges"], True, "ignore_merges"),
        ("like-gpt2", ["model", "merges", 4], ["a", "nothing"], "merge 5 names a token"),
        ("like-gpt2", ["model", "merges"], ["a e", "ae"], "merge 2 is not two tokens"),
        ("like-gpt2", ["model", "vocab", "a"], "x", "damaged at model.vocab.a"),
        ("like-gpt2", ["model", "vocab", "a"], 2**21, "id is above"),
        ("like-gpt2", ["model", "vocab", "a"], 7, "two tokens have the id 7"),
        ("like-gpt2", ["model"], None, "damaged at model"),
    ],
)
def test_what_we_cannot_run_is_named(tmp_path, base, path, value, named):
    file = generated.content(base)
    change(file, path, value)
    with pytest.raises(UnsupportedTokenizerError, match=named):
        load(file, tmp_path)


@pytest.mark.parametrize(
    "damage",
    [b"", b"{", b"\xff\xfe{}", b"[" * 100_000, b"version https://git-lfs.github.com/spec/v1\n"],
    ids=["empty", "cut", "utf-16", "deep", "lfs pointer"],
)
def test_a_file_that_is_not_json(tmp_path, damage):
    (tmp_path / "tokenizer.json").write_bytes(damage)
    with pytest.raises(UnsupportedTokenizerError, match=r"tokenizer\.json: it is not valid JSON"):
        Tokenizer.from_pretrained(tmp_path)


def test_a_missing_file(tmp_path):
    for source in (tmp_path, str(tmp_path / "absent")):
        with pytest.raises(TokenizerNotFoundError, match=r"no tokenizer\.json in"):
            Tokenizer.from_pretrained(source)


def test_a_hub_id(pair):
    with Tokenizer.from_pretrained("openai-community/gpt2") as tokenizer:
        assert tokenizer.encode(SAMPLE) == pair("gpt2")[1].encode(SAMPLE).ids


def test_a_file_saved_on_windows_with_merges_as_strings(tmp_path, pair):
    file = generated.content("like-gpt2")
    file["model"]["merges"] = ["#version: 0.2", *map(" ".join, file["model"]["merges"])]
    text = json.dumps(file, indent=1, ensure_ascii=False)
    (tmp_path / "tokenizer.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    with Tokenizer.from_pretrained(tmp_path / "tokenizer.json") as tokenizer:
        assert tokenizer.encode(SAMPLE) == pair("like-gpt2")[1].encode(SAMPLE).ids


@pytest.mark.parametrize("direction", ["left", "right"])
def test_truncation_and_padding_that_a_fine_tune_saved(tmp_path, folder, direction):
    reference = tokenizers.Tokenizer.from_file(str(folder("like-roberta") / "tokenizer.json"))
    reference.enable_truncation(9, direction=direction)
    reference.enable_padding(direction=direction, pad_id=5, length=5, pad_to_multiple_of=3)
    reference.save(str(tmp_path / "tokenizer.json"))
    with Tokenizer.from_pretrained(tmp_path) as ours:
        for text in ("", "a", SAMPLE * 3):
            for special in (True, False):
                expected = reference.encode(text, add_special_tokens=special).ids
                assert ours.encode(text, special) == expected


def paths(node, prefix=()):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in list(keys)[:12]:
        yield (*prefix, key)
        yield from paths(node[key], (*prefix, key))


@pytest.mark.parametrize("base", ["like-roberta", "like-qwen", "like-llama2", "like-mistral"])
def test_a_damaged_file_is_refused_or_agrees_with_the_reference(tmp_path, base):
    rng = random.Random(base)
    original = generated.content(base)
    values = [None, True, False, 0, -1, 2**70, 1.5, "", "a", "\ud800", [], [[]], {}, {"type": 3}]
    compared = 0
    for _ in range(100):
        file = copy.copy(original)
        path = rng.choice(list(paths(file)))
        file[path[0]] = json.loads(json.dumps(file[path[0]]))
        change(file, path, rng.choice(values))
        try:
            ours = load(file, tmp_path)
        except UnsupportedTokenizerError:
            continue
        with ours:
            ids = ours.encode(SAMPLE)
        try:
            reference = tokenizers.Tokenizer.from_str(json.dumps(file))
        except Exception:
            continue  # It also checks fields that affect no id.
        assert ids == reference.encode(SAMPLE).ids, path
        compared += 1
    assert compared > 0
