"""The names that the `pair` and `folder` fixtures know."""

import pytest

from tests.tokenizer.generated import STAGES

REAL = ["smollm2", "gpt2", "llama3", "qwen3", "gemma3", "phi3"]
GENERATED = list(STAGES)
ALL = REAL + GENERATED

# `make test-data` has no source for it, so its tests skip unless the data has it anyway.
UNFETCHED = ["tekken"]
# A model's pattern, on the real vocabulary of another.
GRAFTED = {"qwen3.5": "qwen3", "kimi": "llama3"}
NEWER = ["gptoss", "deepseek_v3", *UNFETCHED, *GRAFTED]
NEWER_IN_FULL = [pytest.param(family, marks=pytest.mark.full) for family in NEWER]
