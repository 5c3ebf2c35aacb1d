"""The names that the `pair` and `folder` fixtures know."""

from tests.tokenizer.generated import STAGES

REAL = ["smollm2", "gpt2", "llama3", "qwen3", "gemma3", "phi3"]
GENERATED = list(STAGES)
ALL = REAL + GENERATED
