"""The pre-tokenizers of published models, and seeded random ones."""

from otro.tiktoken_file import KIMI_PATTERN

_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased(ending=""):
    return f"{_LEAD}[{_UPPER}]*[{_LOWER}]+{ending}|{_LEAD}[{_UPPER}]+[{_LOWER}]*{ending}"


def _rest(digits, after_marks=r"\r\n"):
    return rf"|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|{_SPACES}"


LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+" + _rest("{1,3}")
PUBLISHED = {
    "gptoss": [_cased(ending=f"{_CONTRACTION}?") + _rest("{1,3}", r"\r\n/")],
    "tekken": [_cased() + _rest("", r"\r\n/")],
    "kimi": [KIMI_PATTERN],
    "qwen3.5": [
        rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
        rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
    ],
    "deepseek_v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        rf"|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    ],
}

BEHAVIOURS = ["Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"]
ALPHABET = "aabbsS\u017f\u00df1\u0663  \n'.\u4e2d\u0301\U0001f600"

_CHARACTERS = [*"aabbS1 '\u4e2d\U0001f600", r"\n", r"\.", r"\x61", r"\x{17f}", r"\u0301", "."]
_CLASSES = [r"\s", r"\S", r"\d", r"\w", r"\W", r"\p{L}", r"\P{L}", r"\p{Lu}", r"\p{Han}", "[ab]"]
_CLASSES += [
    "[^a]",
    "[]a-s]",
    r"[^\s\p{N}]",
    r"[\p{L}&&[^b\p{Han}]]",
    "[[:punct:]1]",
    r"[\p{M}'-.]",
]
_ANCHORS = ["^", "$", r"\b", r"\B", r"\A", r"\z", r"\Z"]
_REPEATS = ["?", "*", "+", "??", "*?", "+?", "?+", "*+", "++"]
_REPEATS += ["{2}", "{1,3}", "{,2}", "{2,}", "{1,2}?", "{2}?", "{1,2}+"]


def split(expression, behaviour="Isolated", invert=False):
    pattern = {"Regex": expression}
    return {"type": "Split", "pattern": pattern, "behavior": behaviour, "invert": invert}


def random_splits(rng):
    def one():
        if rng.random() < 0.05:
            return {"type": "Digits", "individual_digits": rng.random() < 0.5}
        behaviour = rng.choice([*BEHAVIOURS, *["Isolated"] * 4])
        part = split(_either(rng, rng.choice([1, 2, 2])), behaviour, rng.random() < 0.25)
        if rng.random() < 0.05:
            part["pattern"] = {"String": rng.choice([".", "ab", " ", "a|b"])}
        return part

    return [one() for _ in range(rng.choice([1, 1, 1, 2, 3]))]


def _either(rng, depth):
    rows = (range(rng.choice([1, 2, 2, 3])) for _ in range(rng.choice([1, 1, 2, 3])))
    return "|".join("".join(_part(rng, depth) for _ in row) for row in rows)


def _part(rng, depth):
    kind = rng.random()
    if kind < 0.05:
        return rng.choice([*_ANCHORS, "(?i)"])
    if kind < 0.08:
        return f"(?<{rng.choice('=!')}{rng.choice(_CLASSES)})"
    if kind < 0.16 and depth:
        return f"(?{rng.choice('=!')}{_either(rng, depth - 1)})"
    if kind < 0.36 and depth:
        opening = rng.choice(["", "?:", "?>", "?>", "?i:", "?m:", "?-i:"])
        body = f"({opening}{_either(rng, depth - 1)})"
    else:
        body = rng.choice(rng.choice([_CHARACTERS, _CLASSES]))
    return body + rng.choice(_REPEATS) * (rng.random() < 0.45)
