"""Finds any of several fixed texts, such as a model's control tokens."""

import re
from collections.abc import Iterable


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Where several begin at one place, the longest matches. An empty one never does."""
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
