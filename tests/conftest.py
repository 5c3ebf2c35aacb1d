import os
from functools import cache

import pytest
from huggingface_hub import snapshot_download
from hypothesis import HealthCheck, settings

from tests.data import unpack_tokenizer

pytest_plugins = ["tests.skips"]

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

HUB = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    """Maps smollm2, gpt2, llama3, qwen3, gemma3 or phi3 to a folder with its tokenizer files."""
    unpacked = tmp_path_factory.mktemp("tokenizers")

    @cache
    def folder(family):
        if family in HUB:
            files = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
            return unpacked / snapshot_download(HUB[family], allow_patterns=files)
        return unpack_tokenizer(family, unpacked)

    return folder
