"""Compiled pre-tokenizers cut where the reference does, and what is beyond them is named."""

import json
import random
import re
from itertools import product

import pytest
import tokenizers

from otro import PoolSettings, Tokenizer, UnsupportedTokenizerError
from otro import pattern_characters as characters
from otro.tokenizer_file import TokenizerFile
from tests.tokenizer import expressions, generated
from tests.tokenizer.expressions import ALPHABET, PUBLISHED, split
from tests.tokenizer.test_reference import check
from tools.unicode_tables import CHARACTERS

POOL = PoolSettings(workers=0, encode_replicas=1, encode_epoch=8192)


@pytest.fixture(scope="module")
def load():
    """Any two or three characters of ALPHABET are a token, so most wrong cuts change an id."""
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    letters = sorted({to_bytes.pre_tokenize_str(each)[0][0] for each in ALPHABET})
    merges = [(each[:at], each[at]) for each in letters for at in range(1, len(each))]
    merges += product(letters, repeat=2)
    merges += [(a + b, c) for a, b, c in product(letters, repeat=3)]
    tokens = [*sorted(to_bytes.alphabet()), *dict.fromkeys(map("".join, merges))]
    vocab = {token: number for number, token in enumerate(tokens)}
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, list(dict.fromkeys(merges))))
    reference.decoder = tokenizers.decoders.ByteLevel()
    reference.add_special_tokens(["<s>"])
    base = json.loads(reference.to_str())

    def load(*splits, regex=False):
        file = json.dumps(base | {"pre_tokenizer": generated.then_bytes(*splits, regex=regex)})
        ours = Tokenizer(TokenizerFile.model_validate_json(file), POOL)
        return ours, tokenizers.Tokenizer.from_str(file)

    return load


def compare(pair, rng, count=300):
    """An added token ends a text, as far as a pattern can tell. In longer texts the reference
    would backtrack until it gives up."""
    pools = (rng.sample(ALPHABET, rng.choice([2, 3, 5, 18])) for _ in range(count))
    texts = ["".join(rng.choices(pool, k=rng.choice([1, 2, 5, 9, 14]))) for pool in pools]
    with pair[0]:
        check(pair, "<s>".join(texts), decode=False)


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 1200), marks=pytest.mark.full)], ids=str
)
def test_generated_patterns(load, seeds):
    compared = 0
    for seed in seeds:
        splits = expressions.random_splits(rng := random.Random(seed))
        try:
            pair = load(*splits, regex=rng.random() < 0.1)
        except UnsupportedTokenizerError as error:
            if not re.search("can be empty|ignoring case|more than|can't compile", str(error)):
                raise
            continue
        try:
            compare(pair, rng)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {splits}") from error
        compared += 1
    assert compared > 0.7 * len(seeds)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behaviour", expressions.BEHAVIOURS)
def test_each_behaviour_with_gaps_neighbours_and_empty_matches(load, behaviour, invert):
    compare(load(split(r"ab?|(?= )|\p{Han}", behaviour, invert)), random.Random(0))


@pytest.mark.parametrize(
    "expression",
    [
        r"'(?i:[dmt]|ll)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
        r"\d{1,3}(?=(?:\d{3})*\b)",
        r"(?=(\d{3})+(?!\d))",
        r"(?>a|ab)(?>b|bb)s|(?>(?>a+)b|a)a",
        r"a(?i)s|b",
        r"(?i)\p{L}\P{Lu}|[^s]",
        r" ?[^(\s|[.,!?])]+",
        r"a{,}|b{|(?<name>s)|[\x{1f600}-\x{10fffd}]",
        r"\n^|\A.|.\Z",
        "",
    ],
)
def test_corners_of_the_syntax(load, expression):
    compare(load(split(expression)), random.Random(0), 400)


@pytest.mark.parametrize("expression", ["a{1,250}", "(?=a{200}b).", "[ab]{6}b|a{1,20}"])
def test_machines_with_many_states_across_blocks(load, expression):
    ours, reference = load(split(expression))
    rng = random.Random(0)
    with ours:
        runs = ("a" * rng.choice([0, 1, 3, rng.randrange(600)]) for _ in range(200))
        check((ours, reference), "b".join(runs))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_patterns_where_every_cut_shows(tmp_path, name):
    file = generated.content("like-gpt2") | {"pre_tokenizer": generated.split(*PUBLISHED[name])}
    path = generated.write(file, tmp_path) / "tokenizer.json"
    rng, extra = random.Random(name), ["/", "\u01c5", "\u02b0", "\u30a2", "\u3005", "<s>"]
    with Tokenizer.from_pretrained(path, pool=POOL) as ours:
        text = "".join(generated.text(rng, rng.choice([1, 3, 10]), extra) for _ in range(8000))
        check((ours, tokenizers.Tokenizer.from_file(str(path))), text)


@pytest.mark.parametrize("expression", [r"\p{Cn}", r"\p{Co}", r"[^\p{L}\x{50001}]", r"[\0-\uffff]"])
def test_a_class_has_the_members_that_the_reference_gives_it(expression):
    others = tokenizers.decoders.Replace(tokenizers.Regex(f"(?!{expression})(?m:.)"), "")
    bounds = sorted(characters.matching(expression))
    ours = (chr(p) for run in zip(bounds[::2], bounds[1::2], strict=True) for p in range(*run))
    same = others.decode(["".join(CHARACTERS)]) == re.sub("[\ud800-\udfff]", "", "".join(ours))
    assert same


@pytest.mark.full
def test_the_cases_of_ascii_are_the_references():
    for point in range(128):
        assert characters.in_any_case(chr(point)) == characters.matching(rf"(?i:\x{point:02x})")


@pytest.mark.parametrize(
    ("expression", "named"),
    [
        (r"(a)\1", "back-reference"),
        (r"(?<n>a)\g<n>", "call of a group"),
        (r"(a)?(?(1)b|c)", "condition"),
        (r"(?x) a", "option other than i and m"),
        (r"\Ga", r"the escape at '\\\\Ga'"),
        (r"\X", "the escape"),
        (r"[\xc3\xa9]", "the escape"),
        (r"(?~a)", "the group"),
        (r"(?<=ab)c", "look-behind"),
        (r"(a|b*)+", "can be empty"),
        (r"a{3,1}", "descending"),
        (r"(?i:ss)", "'\u00df' would equal 'ss'"),
        (r"(?i:[\p{L}])", "ignoring case"),
        (r"(a", "can't compile"),
        ("(" * 33 + "a" + ")" * 33, "more than 32 deep"),
        ("a" + "{1}" * 2000, "more than 32 deep"),
        ("a" * 16_385, "more than 16,384 characters"),
        ("(a{1000}){100}", "more than 512 steps"),
        ("(?=a{300})", "more than 256 states"),
        ("[ab]{20}a", "more than 65,536 entries"),
        ("".join(f"[a{n}]" for n in range(65)), "more than 64 different classes"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_is_beyond_is_refused_by_name(load, expression, named):
    with pytest.raises(UnsupportedTokenizerError, match=f"pre_tokenizer with .*{named}"):
        load(split(expression))


def test_sixteen_splits_are_the_most(load):
    splits = [split(re.escape(each) + ".", "MergedWithNext") for each in ALPHABET[:16]]
    compare(load(*splits), random.Random(0))
    with pytest.raises(UnsupportedTokenizerError, match="more than 16 splits"):
        load(*splits, regex=True)
