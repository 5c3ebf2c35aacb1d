"""The recipes of the docs, as they stand there, with every way round them leading to a detour."""

import re
import subprocess

import pytest

from tests.apis.detour import detour
from tests.clients.model import HELLO, responding
from tests.data import REPOSITORY

pytestmark = pytest.mark.full


def recipe(page, needle):
    blocks = re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs" / page).read_text(), re.S)
    (found,) = [block for block in blocks if needle in block]
    return found


@pytest.fixture
def run(service, python, tmp_path):
    service.engine.respond = responding("get_weather", city="Oslo")

    def run_program(source):
        with detour() as elsewhere:
            variables = elsewhere.variables | {
                "HOME": str(tmp_path),
                "OTRO_PROFILE": str(service.profile),
                "OPENAI_API_KEY": "a key that the user happens to have",
                **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], elsewhere.url),
            }
            result = subprocess.run(
                [python, "-c", source],
                cwd=tmp_path,
                env=variables,
                capture_output=True,
                text=True,
                timeout=400,
            )
        assert not elsewhere.received
        return result

    return run_program


@pytest.mark.parametrize(
    ("page", "needle", "answers"),
    [
        ("tenant.md", "chat.completions.create", [HELLO]),
        ("tenant.md", "from agents import", ["Seen: Rain in Oslo"]),
        ("clients.md", "ChatOpenAI(", [HELLO] * 2),
        ("clients.md", "OpenAILike(", [HELLO] * 2),
        ("clients.md", "OpenAIProvider(", [HELLO]),
    ],
)
def test_a_recipe(run, page, needle, answers):
    result = run(recipe(page, needle))
    assert result.stdout.splitlines() == answers, result.stderr


def test_the_recipe_for_rag(run, service, tmp_path):
    for name in "embedding", "chat":
        (tmp_path / name).symlink_to(service.profile)
    result = run(recipe("tenant.md", "InMemoryVectorStore"))
    assert result.stdout.splitlines() == [HELLO], result.stderr
    assert "closed on Fridays" in service.prompt
    assert "Invoices" not in service.prompt


def test_langchain_without_its_asynchronous_client_fails_closed(run):
    source = recipe("clients.md", "ChatOpenAI(").replace(
        "for_langchain()", 'for_langchain() | {"http_async_client": None, "max_retries": 0}'
    )
    result = run(source)
    assert result.stdout.splitlines() == [HELLO]
    assert "UnsupportedProtocol" in result.stderr
