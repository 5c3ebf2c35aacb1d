"""Pairs of texts with the same public values, so that every audit tries the escapes and overlap.

Few sets of prompts hold two long ones, or two that take an escape, with the same lengths.
"""

import random

_WORDS = [" the", " information", " a", " 7", " hospital,", " 患者", " Zoë's", " (yes)"]


def _in_two_orders(words: list[str]) -> list[str]:
    return ["Say" + "".join(random.Random(seed).sample(words, len(words))) for seed in (0, 1)]


ESCAPING = _in_two_orders([*_WORDS, " " + "a" * 300]) + _in_two_orders([*_WORDS, " cafe\u0301"])
LONG = _in_two_orders(_WORDS * 100)
