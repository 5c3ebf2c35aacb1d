"""Ids and text equal those of `tokenizers`."""

import json
import lzma
import random

import pytest
import tokenizers

from otro import unicode
from tests.data import data_path
from tests.tokenizer import generated
from tests.tokenizer.families import ALL, GENERATED, NEWER, NEWER_IN_FULL, REAL
from tools import unicode_tables


def rows(name):
    return [json.loads(line) for line in data_path(name).read_bytes().splitlines()]


def first_difference(got, expected):
    """Keeps a failure short: pytest would compare a million ids line by line."""
    if got == expected:
        return None
    pairs = enumerate(zip(got, expected, strict=False))
    at = next((i for i, (a, b) in pairs if a != b), min(len(got), len(expected)))
    return at, got[max(0, at - 3) : at + 4], expected[max(0, at - 3) : at + 4]


def check(pair, text, special=True, decode=True):
    ours, reference = pair
    ids = reference.encode(text, add_special_tokens=special).ids
    assert first_difference(ours.encode(text, special), ids) is None, ascii(text[:200])
    if decode:
        assert first_difference(ours.decode(ids), reference.decode(ids)) is None


def test_the_reference_is_the_pinned_release():
    assert tokenizers.__version__ == "0.23.3"


@pytest.mark.parametrize("family", [*REAL, *NEWER_IN_FULL])
def test_texts_in_many_scripts(pair, family):
    paths = sorted(data_path("text").rglob("*.txt"))
    assert len(paths) == 22
    for path in paths:
        check(pair(family), path.read_bytes().decode())


@pytest.mark.parametrize(
    ("family", "together"),
    [
        *((family, 25) for family in REAL),
        *(pytest.param(family, 1, marks=pytest.mark.full) for family in REAL),
        *(pytest.param(family, 25, marks=pytest.mark.full) for family in NEWER),
    ],
)
def test_public_prompts(pair, family, together):
    prompts = [row["text"] for row in rows("text/prompts.jsonl")]
    assert len(prompts) == 2932
    for start in range(0, len(prompts), together):
        check(pair(family), "\n".join(prompts[start : start + together]), decode=False)


@pytest.mark.parametrize("family", ["gpt2", "llama3", "qwen3", "gemma3", "phi3"])
def test_public_vectors(pair, family):
    vectors = rows(f"vectors/{family}.jsonl")
    assert len(vectors) == 46
    for row in vectors:
        assert pair(family)[0].encode(row["text"], add_special_tokens=False) == row["ids"]
        check(pair("smollm2"), row["text"])


@pytest.mark.parametrize("family", [*REAL, *NEWER_IN_FULL])
def test_known_mistakes_and_rendered_chats(pair, family):
    ours, reference = pair(family)
    for row in rows("vectors/known-mistakes.jsonl") + rows("vectors/chat.generated.jsonl"):
        if "text" in row:
            check(pair(family), row["text"], special=False)
        elif row["family"] == family:
            assert ours.decode(row["ids"]) == reference.decode(row["ids"])


@pytest.mark.parametrize("family", [*REAL, *NEWER_IN_FULL])
def test_unicode_normalization_test(pair, family):
    lines = lzma.decompress(data_path("text/unicode/NormalizationTest.txt.xz").read_bytes())
    cases = [
        "".join(chr(int(point, 16)) for point in column.split())
        for line in lines.decode().splitlines()
        if line[:1] not in "#@"
        for column in line.split(";")[:5]
    ]
    assert len(cases) > 90_000
    check(pair(family), " ".join(cases), decode=False)


def test_the_quick_check_passes_only_normalized_text(pair):
    """In a batch, one case that needs normalizing would hide a miss on all the others."""
    rng = random.Random(0)
    tables = unicode.unicode_tables()
    marks = [chr(point) for point in tables["combining"][::2]]
    triples = list(zip(*[map(chr, tables["compositions"])] * 3, strict=True))
    for first, second, composite in triples:
        for text in (first + second, first + rng.choice(marks) + second, composite + second):
            check(pair("like-qwen"), text, decode=False)
    for point in tables["decompositions"][::5]:
        check(pair("like-qwen"), chr(point) + rng.choice(marks), decode=False)


def check_code_points(pair, characters, pattern, decode=True):
    for start in range(0, len(characters), 20_000):
        batch = characters[start : start + 20_000]
        check(pair, "".join(pattern.format(character) for character in batch), decode=decode)


@pytest.mark.parametrize("family", REAL)
def test_a_sample_of_code_points(pair, family):
    characters = unicode_tables.CHARACTERS
    check_code_points(pair(family), characters[:0x3100] + characters[0x3100::97], "a{0}1{0} ")


@pytest.mark.full
@pytest.mark.parametrize("family", [*REAL, *NEWER, "like-smollm2", "like-llama3", "like-qwen"])
def test_every_code_point(pair, family):
    check_code_points(pair(family), unicode_tables.CHARACTERS, "a{0}1'{0}s ", family not in NEWER)


def test_unicode_tables_are_those_of_the_reference():
    assert unicode.unicode_tables() == (unicode_tables.tables())


@pytest.mark.parametrize("family", [*ALL, *NEWER])
def test_generated_texts(pair, family):
    rng = random.Random(family)
    added = [token.content for token in pair(family)[1].get_added_tokens_decoder().values()]
    for _ in range(600 if family in GENERATED else 150):
        extra = rng.sample(added, min(len(added), 10))
        extra += [token[: rng.randrange(1, len(token) + 1)] for token in extra[:3]]
        sizes = [rng.choice([0, 1, 3, 10, 40, 100]) for _ in range(rng.choice([1, 1, 3, 20]))]
        text = "".join(generated.text(rng, size, extra) for size in sizes)
        check(pair(family), text, special=rng.random() < 0.5)


@pytest.mark.parametrize("family", GENERATED)
def test_words_of_every_length_at_stripe_borders(pair, family):
    rng = random.Random(family)
    for _ in range(60):
        size = rng.choice([256, 512, 4096, 4352, 8192]) - rng.choice([0, 0, 1, 2])
        lengths = rng.choice([(2, 256), (250, 256), (255, 255), (255, 257)])
        text = ""
        while len(text) < size:
            text += " " + "".join(rng.choices("ael", k=rng.randint(*lengths)))
        check(pair(family), text[len(text) - size :])


@pytest.mark.parametrize("family", [*ALL, *NEWER_IN_FULL])
def test_decoding_any_ids(pair, family):
    ours, reference = pair(family)
    assert ours.vocab_size == max(reference.get_vocab().values()) + 1
    rng = random.Random(family)
    awkward = reference.encode("\u3042\U0001d160\U000e0041\n \ufffd\u0800\ud7ff").ids
    awkward += [*list(reference.get_added_tokens_decoder())[:12], ours.vocab_size, 2**32 - 1]
    for _ in range(300):
        pool = rng.choice([awkward, range(600), range(ours.vocab_size)])
        ids = rng.choices(pool, k=rng.choice([0, 1, 2, 5, 40]))
        skip = rng.random() < 0.5
        assert ours.decode(ids, skip) == reference.decode(ids, skip), ids


@pytest.mark.parametrize("family", [*REAL, *NEWER_IN_FULL])
def test_every_token_decodes(pair, family):
    ours, reference = pair(family)
    ids = list(range(ours.vocab_size))
    assert first_difference(ours.decode(ids, False), reference.decode(ids, False)) is None
