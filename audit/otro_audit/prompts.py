"""Reads the prompts, finds their public values, and draws the sample that is traced."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

from otro import SecretText
from otro_audit.public import USUAL_MARKS, USUAL_RUN, Escapes, Reference
from otro_base import files
from otro_base.errors import UsageError

MAX_FILE_BYTES = 32 << 20
MAX_PROMPTS = 100_000
COST_A_PROMPT = 1024  # The most that the sample's mean may be.

_FORMAT = 'Write one prompt a line, as {"text": "..."}, {"prompt": "..."} or a JSON string.'


@dataclass(frozen=True, repr=False)
class Prompt:
    text: str
    sealed: SecretText
    escapes: Escapes

    @property
    def takes_escape(self) -> bool:
        return self.escapes != Escapes()

    @property
    def cost(self) -> int:
        """Roughly the work of encoding it, in bytes of ordinary text.

        That of a text which the tokenizer may refuse is more than any sample allows.
        """
        size = len(self.sealed) * (3 if self.escapes.normalises else 1)
        beyond_usual = self.escapes.run + self.escapes.marks - USUAL_RUN - USUAL_MARKS
        return size + size * beyond_usual // 1024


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


def assess(texts: list[str], reference: Reference) -> list[Prompt]:
    return [Prompt(text, SecretText.seal(text), reference.escapes(text)) for text in texts]


def draw(prompts: list[Prompt], most: int) -> list[Prompt]:
    """A seeded sample. Of long prompts it takes fewer, so that `most` bounds the time."""
    sample: list[Prompt] = []
    cost_left = most * COST_A_PROMPT
    for prompt in random.Random(0).sample(prompts, len(prompts)):
        if len(sample) < most and prompt.cost <= cost_left:
            sample.append(prompt)
            cost_left -= prompt.cost
    if sum(not prompt.takes_escape for prompt in sample) < 2:
        raise UsageError(
            "the sample has fewer than two prompts that take no escape",
            f"Add ordinary prompts or raise --sample, which allows {COST_A_PROMPT:,} bytes each.",
        )
    return sample
