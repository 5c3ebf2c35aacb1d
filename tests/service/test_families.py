"""A tiny random network of each main family gives transformers' greedy tokens on both engines."""

import asyncio
import json
import subprocess
import sys
from contextlib import closing

import pytest

from otro_protocol.architectures import check_architecture
from otro_service.engines.embedded import PREFILL_TOKENS_A_STEP, EmbeddedEngine
from otro_service.model import read_model
from tests.data import REPOSITORY
from tests.service import families
from tests.service.vllm_on_cpu.otro_on_cpu import environment

QUICK = "gemma3", "mistral3", "qwen3_5"
# Attention over the whole context, and no state. In vLLM, latent attention rules it out as well.
PADDED_ON_VLLM = {"glm4_moe", "granite", "llama", "mistral3", "phi3", "qwen3", "qwen3_moe"}
PADDED_ON_EMBEDDED = PADDED_ON_VLLM | {"deepseek_v3", "glm4_moe_lite", "kimi_k25"}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=() if k in QUICK else pytest.mark.full) for k in families.KINDS],
)
def test_on_the_embedded_engine(kind, tmp_path, monkeypatch):
    # The prompt takes several steps, so a state has to outlast one.
    monkeypatch.setitem(PREFILL_TOKENS_A_STEP, "cpu", 24)
    model, expected = families.save(kind, tmp_path)
    check_architecture(tmp_path)
    assert read_model(tmp_path, kind).card.context_length == (131072 if kind == "gemma3" else 256)
    with closing(EmbeddedEngine(model)) as engine:
        assert asyncio.run(families.answer(engine)) == expected
        assert asyncio.run(engine.can_pad_prompts()) == (kind in PADDED_ON_EMBEDDED)


@pytest.fixture(scope="module")
def on_vllm(request, tmp_path_factory):
    chosen = [test for test in request.session.items if "on_vllm" in test.fixturenames]
    kinds = [test.callspec.params["kind"] for test in chosen if test.module is request.module]
    folder = tmp_path_factory.mktemp("families")
    command = [sys.executable, "-m", "tests.service.families_on_vllm", folder, *kinds]
    subprocess.run(command, cwd=REPOSITORY, env=environment(folder), check=True)
    return folder


@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", families.KINDS)
def test_on_vllm(on_vllm, kind):
    path = on_vllm / f"{kind}.json"
    assert path.exists(), (on_vllm / f"{kind}.log").read_text()
    found = json.loads(path.read_text())
    assert found["vllm"] == found["transformers"]
    assert len(set(found["vllm"])) > 2, "a network that repeats itself shows little"
    assert found["can pad"] == (kind in PADDED_ON_VLLM)
