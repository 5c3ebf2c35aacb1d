"""Vectors equal those of sentence-transformers, and lm-eval's scores those with transformers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from otro_service.model import find_model
from tests.clients.conftest import NO_TELEMETRY, PROGRAMS
from tests.conftest import HUB
from tests.data import REPOSITORY
from tests.service.servers import command, user
from tests.service.vllm_on_cpu import otro_on_cpu

pytestmark = pytest.mark.full

REAL = "sentence-transformers/all-distilroberta-v1"
TEXTS = [
    "Where is the key kept?",
    "",
    "  患者の記録 🦦 naïve </s> café\n",
    "The guest verifies its GPU, and only then serves. " * 4,
    "It is longer than any of these models can take. " * 50,
]
QUESTIONS = [
    ("The capital of France is", ["Paris", "a large potato", "Berlin"], 0),
    ("Two plus two equals", ["five", "four"], 1),
    ("Snow is", ["hot and 紫", "white", "made of iron, mostly"], 1),
    ("The opposite of up is", ["down", "the", "up"], 0),
]
TASK = """
task: ours
dataset_path: json
dataset_kwargs: {data_files: {test: questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}, {metric: acc_norm}]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs Python in an environment that has the references, and nothing of ours."""
    folder, uv = tmp_path_factory.mktemp("references"), [sys.executable, "-m", "uv", "--quiet"]
    lock = ["--require-hashes", "-r", REPOSITORY / "locks/references.txt"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run([*uv, "pip", "install", "--python", folder, *lock], check=True)
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "data"), "NO_PROXY": "*"}

    def run(*arguments, **options):
        options |= {"env": os.environ | NO_TELEMETRY | offline, "capture_output": True}
        result = subprocess.run([folder / "bin/python", *arguments], text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.fixture(scope="module")
def models(run, tmp_path_factory):
    arguments = PROGRAMS / "references.py", find_model(REAL), tmp_path_factory.mktemp("models")
    return json.loads(run(*arguments, input=json.dumps(TEXTS)))


def serving(folder, engine, scratch):
    if engine == "embedded":
        program, variables = [Path(sys.executable).with_name("otro")], None
    else:
        program = [sys.executable, otro_on_cpu.__file__]
        variables = otro_on_cpu.environment(scratch)
    arguments = [*program, "serve", "--model", folder, "--engine", engine]
    return command(arguments, scratch / "log", env=variables)


@pytest.mark.parametrize("name", ["real", "gemma", "qwen", "qwen as published", "roberta"])
@pytest.mark.parametrize("engine", ["embedded", "vllm"])
def test_vectors_equal_those_of_sentence_transformers(models, engine, name, tmp_path):
    def vectors(given, **more):
        answer = served.client.embeddings.create(model="default", input=given, extra_body=more)
        return np.array([item.embedding for item in answer.data])

    expected = models[name]
    with serving(expected["folder"], engine, tmp_path) as served:
        ours = vectors(TEXTS, truncate_prompt_tokens=-1)
        print("The largest difference:", np.abs(ours - expected["vectors"]).max())
        assert ours == pytest.approx(np.array(expected["vectors"]), abs=1e-4)
        query = vectors(TEXTS[0], prompt_name="query")[0]
        assert query == pytest.approx(expected["query"], abs=1e-4)
        with httpx.Client(base_url=served.url, trust_env=False, timeout=60) as http:
            ids = http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"]
            assert vectors(ids)[0] == pytest.approx(ours[0], abs=1e-4)
            chat = http.post("/v1/chat/completions", json={"messages": user("Hi")})
            assert (chat.status_code, "Use /v1/embeddings" in chat.text) == (400, True)
            assert "context_length" in http.post("/v1/embeddings", json={"input": TEXTS}).text


def test_lm_eval_scores_a_task_as_it_does_with_transformers(run, tmp_path):
    def evaluate(kind, settings):
        arguments = ["--model", kind, "--model_args", settings, "--device", "cpu"]
        arguments += ["--include_path", ".", "--tasks", "ours", "--batch_size", "4"]
        run("-m", "lm_eval", *arguments, "--log_samples", "--output_path", kind, cwd=tmp_path)
        (results,), (samples,) = (tmp_path.glob(f"{kind}/*/{n}_*") for n in ("results", "samples"))
        rows = [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]
        scores, greedy = zip(*(choice for row in rows for choice in row), strict=True)
        return json.loads(results.read_text())["results"], [*map(float, scores)], greedy

    rows = (dict(zip(["question", "choices", "answer"], row, strict=True)) for row in QUESTIONS)
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "ours.yaml").write_text(TASK)
    folder = find_model(HUB["smollm2"])
    results, scores, greedy = evaluate("hf", f"pretrained={folder},dtype=float32")
    with serving(folder, "embedded", tmp_path) as served:
        address = f"model=default,base_url={served.url}/v1/completions,tokenizer={folder}"
        ours = evaluate("local-completions", f"{address},tokenizer_backend=huggingface")
    assert len(scores) == 11
    assert ours == (results, pytest.approx(scores, abs=1e-3), greedy)
