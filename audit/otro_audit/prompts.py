"""Reads the prompts, finds their public values, and draws the sample that is traced."""

import json
import random
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from otro import SecretText, TextRefusedError, Tokenizer
from otro.secret import PADDING
from otro_base import files
from otro_base.errors import UsageError

MAX_FILE_BYTES = 32 << 20
MAX_PROMPTS = 100_000
COST_A_PROMPT = 1024  # The sample's mean, in the bytes of ordinary text that `on_cost` counts.

_FORMAT = 'Write one prompt a line, as {"text": "..."}, {"prompt": "..."} or a JSON string.'


@dataclass(frozen=True, repr=False)
class Prompt:
    text: str
    sealed: SecretText
    cost: int | None
    """None if the tokenizer refuses it."""
    escapes: bool


class _CostKnownError(Exception):
    """Ends an encoding before its ORAM work."""


def read_texts(path: Path) -> list[str]:
    """Without repeats, which no observer could tell apart."""
    lines = enumerate(files.read_text(path, MAX_FILE_BYTES).split("\n"), 1)
    texts = dict.fromkeys(_text_of(line, f"{path}, line {n}") for n, line in lines if line.strip())
    if not 2 <= len(texts) <= MAX_PROMPTS:
        raise UsageError(
            f"the audit needs 2 to {MAX_PROMPTS:,} different prompts; {path} has {len(texts):,}",
            _FORMAT,
        )
    return list(texts)


def _text_of(line: str, place: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        raise UsageError(f"{place} is not JSON", _FORMAT) from None
    if isinstance(value, dict):
        if "text" in value and "prompt" in value:
            raise UsageError(f'{place} has both "text" and "prompt"', _FORMAT)
        value = value.get("text", value.get("prompt"))
    if not isinstance(value, str):
        raise UsageError(f"{place} holds no prompt", _FORMAT)
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UsageError(f"{place} has half of a surrogate pair", "Remove it.") from None
    return value


def assess(texts: list[str], tokenizer: Tokenizer) -> list[Prompt]:
    """A text takes an escape if it is refused, or costs more than a blank of its size."""

    def cost_of(sealed: SecretText) -> int | None:
        def stop(cost: int) -> None:
            raise _CostKnownError(cost)

        with suppress(TextRefusedError):
            try:
                tokenizer.encode_secret(sealed, on_cost=stop)
            except _CostKnownError as known:
                return int(known.args[0])
        return None

    usual_cost = cache(lambda size: cost_of(SecretText(PADDING * size)))
    prompts = []
    for text in texts:
        cost = cost_of(sealed := SecretText.seal(text))
        prompts.append(Prompt(text, sealed, cost, cost is None or cost != usual_cost(len(sealed))))
    return prompts


def draw(prompts: list[Prompt], most: int) -> list[Prompt]:
    """A seeded sample. Of long prompts it takes fewer, so that `most` bounds the time."""
    sample: list[Prompt] = []
    cost_left = most * COST_A_PROMPT
    for prompt in random.Random(0).sample(prompts, len(prompts)):
        if len(sample) < most and prompt.cost is not None and prompt.cost <= cost_left:
            sample.append(prompt)
            cost_left -= prompt.cost
    if sum(not prompt.escapes for prompt in sample) < 2:
        raise UsageError(
            "the sample has fewer than two prompts that take no escape",
            f"Add ordinary prompts or raise --sample, which allows {COST_A_PROMPT:,} bytes each.",
        )
    return sample
