import json

import pytest
from typer.testing import CliRunner

from otro_service.local.cli import app
from tests.tuning.test_engines import save_tiny


@pytest.fixture(scope="module")
def tune(model, tmp_path_factory):
    tiny = save_tiny("llama", model, tmp_path_factory.mktemp("tiny"))
    command = ["tune", "--model", str(tiny.folder), "--engine", "embedded", "--cores", "64"]
    return lambda *more: CliRunner().invoke(app, [*command, "--context-length", "300", *more])


def test_it_shows_the_measurements_and_the_choice(tune):
    shown = tune().stdout
    assert shown.index("Prefill, in tokens: 16 in") < shown.index("Encode pool:")
    assert "Overlap: none" in shown


def test_json(tune):
    tuning = json.loads(tune("--json", "--longest-epoch", "512").stdout)
    assert tuning["plan"]["pool"]["encode_epoch"] == 512
    assert tuning["measurements"]["engine"]["prefill"][0][0] == 16


def test_a_budget_that_cannot_keep_up(tune):
    result = tune("--memory-mb", "1")
    assert result.exit_code == 1
    assert "Raise memory_mb from 1 to" in result.output


def test_a_wrong_budget_is_refused_before_the_model_loads(tune):
    result = tune("--smallest-chunk", "1000")
    assert result.exit_code == 2
    assert "multiple of 256" in result.output
    assert "==>" not in result.output
