"""`otro serve --engine scripted`, as the real command."""

import sys
from pathlib import Path

import openai
import pytest
from typer.testing import CliRunner

from otro_service.local.cli import app
from tests.service.servers import command, user


@pytest.fixture(scope="module")
def served(tokenizer_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    arguments = [Path(sys.executable).with_name("otro"), "serve", "--engine", "scripted"]
    arguments += ["--replies", folder / "replies", "--model", tokenizer_folder("smollm2")]
    with command([*arguments, "--context-length", "512"], folder / "log") as running:
        running.replies = folder / "replies"
        yield running


def ask(served, script, **parameters):
    served.replies.write_bytes(script)
    answer = served.client.chat.completions.create(model="", messages=user("Hi"), **parameters)
    return answer.choices[0].message.content, answer.choices[0].finish_reason


def test_each_answer_is_the_file_as_it_is_then(served):
    assert ask(served, b"One.") == ("One.", "stop")
    assert ask(served, "Två\r\nrader".encode()) == ("Två\r\nrader", "stop")
    assert ask(served, b"one two three", max_tokens=2) == ("one two", "length")


def test_special_tokens_act(served):
    assert ask(served, b"a<|im_start|>b<|im_end|>c") == ("ab", "stop")


def test_a_grammar_is_ignored(served):
    unsafe = {"unsafe_structured_output": True}
    asked = {"response_format": {"type": "json_object"}, "extra_body": unsafe}
    assert ask(served, b"No JSON.", **asked)[0] == "No JSON."


def test_a_file_that_is_not_text_fails_only_its_request(served):
    with pytest.raises(openai.InternalServerError, match="can't read its replies"):
        ask(served, b"\xff")
    assert ask(served, b"Fine.")[0] == "Fine."


@pytest.mark.parametrize("half", [["--engine", "scripted"], ["--replies", "file"]])
def test_the_engine_and_the_file_go_together(half):
    result = CliRunner().invoke(app, ["serve", *half])
    assert result.exit_code == 2
    assert "go together" in result.output
