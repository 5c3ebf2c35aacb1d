"""The observers of the answer's length, by hand and on a real model."""

import json

import pytest
from typer.testing import CliRunner

from otro_audit import answers, lengths
from otro_audit.answers import Exchange
from otro_audit.cli import app
from otro_protocol.wire import bucket
from tests.audit.test_audit import PINS, write
from tests.conftest import HUB


def test_each_observer_sees_its_buckets():
    counts = [(60, 64), (60, 65), (60, 128), (60, 129), (60, 193), (64, 64), (65, 64), (60, 200)]
    exchanges = [Exchange(256, *each) for each in counts] + [Exchange(512, 60, 64)]
    chats = lengths.observe(exchanges, max_tokens=200)
    assert {name: each.suspects.tolist() for name, each in chats.observers.items()} == {
        "chat": [1, 1, 1, 1, 1, 1, 1, 1, 1],
        "chat_prompt_hidden": [2, 1, 1, 1, 1, 2, 1, 1, 1],
        "chat_answer_hidden": [1, 2, 2, 1, 2, 1, 1, 2, 1],
        "chat_answer_doubling": [1, 2, 2, 3, 3, 1, 1, 3, 1],
        "chat_answer_fixed": [6, 6, 6, 6, 6, 1, 1, 6, 1],
        "chat_both_hidden": [2, 2, 2, 1, 2, 2, 1, 2, 1],
        "chat_both_doubling": [2, 2, 2, 3, 3, 2, 1, 3, 1],
        "chat_both_fixed": [7, 7, 7, 7, 7, 7, 1, 7, 1],
    }
    assert chats.answers_at_limit == 1


@pytest.mark.full
def test_a_batch_answers_as_transformers_does_one_by_one():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    texts = ["What is the capital of France?", "Tell me a long story about an otter, please.", "Hi"]
    tokenizer = AutoTokenizer.from_pretrained(HUB["smollm2"])
    network = AutoModelForCausalLM.from_pretrained(HUB["smollm2"], dtype="float32")
    expected = []
    for text in texts:
        messages = [{"role": "user", "content": text}]
        chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = tokenizer(chat, return_tensors="pt")
        total = network.generate(**ids, do_sample=False, max_new_tokens=14).shape[1]
        size = ids["input_ids"].shape[1]
        expected.append(Exchange(bucket(len(chat.encode())), size, total - size))
    assert answers.answer(texts, HUB["smollm2"], 14, lambda _: None) == expected
    assert len({each.answer_tokens for each in expected}) > 1


@pytest.mark.full
def test_the_command_adds_the_observers(tmp_path):
    options = ["--answers", "3", "--max-tokens", "4", "--json", "--plot", tmp_path / "plot.svg"]
    result = CliRunner().invoke(app, ["--prompts", write(tmp_path, PINS), *options])
    report = json.loads(result.stdout)
    assert (report["chat"]["prompts"], report["chat"]["answers_at_limit"]) == (3, 3)
    assert report["chat_both_fixed"]["recovered"] == pytest.approx(1 / 3)
    assert "chat_both_fixed" in (tmp_path / "plot.svg").read_text()


@pytest.mark.full
def test_a_tokenizer_without_weights_cannot_answer(tmp_path, tokenizer_folder):
    options = ["--answers", "2", "--model", tokenizer_folder("phi3")]
    result = CliRunner().invoke(app, ["--prompts", write(tmp_path, PINS), *options])
    assert (result.exit_code, "model with weights" in result.output) == (2, True), result.output
