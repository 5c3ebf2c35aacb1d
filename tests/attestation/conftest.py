import pytest
from typer.testing import CliRunner

from otro_client.cli import app
from tests.attestation.scene import Scene


@pytest.fixture
def scene():
    return Scene()


@pytest.fixture
def otro():
    """Runs a command in this process. A traceback fails the test."""
    return lambda *words: CliRunner().invoke(app, [str(w) for w in words], catch_exceptions=False)
