"""Stock clients, given only an address and a key, through the attested proxy."""

import json
import logging
import re

import pytest

from tests.clients.conftest import PROGRAMS, URL
from tests.clients.model import HELLO, OSLO, responding
from tests.data import REPOSITORY

pytestmark = pytest.mark.full


@pytest.fixture(autouse=True)
def _nothing_is_refused(service, caplog):
    """A client may hide a refusal, by asking again in a poorer way."""
    service.engine.respond = responding("get_weather", city="Oslo")
    caplog.set_level(logging.INFO, "otro")
    yield
    lines = [record.getMessage() for record in caplog.get_records("call")]
    refusals = [line for line in lines if line.startswith("Refused")]
    # That one is the API's own way to say that a server keeps no threads.
    assert not [line for line in refusals if not line.endswith("(thread)")]


def assert_all_four(output):
    chat, pieces, loop, typed = json.loads(output.splitlines()[-1])
    assert (chat, loop, typed) == (HELLO, "Seen: Rain in Oslo", OSLO)
    assert pieces == OSLO or ("".join(pieces) == HELLO and len(pieces) > 1)


@pytest.mark.parametrize(
    "client",
    [
        *("openai_chat", "openai_responses", "anthropic", "openai_agents"),
        *("pydantic_ai", "pydantic_ai anthropic", "langchain", "langchain anthropic"),
        *("llama_index", "litellm", "instructor"),
    ],
)
def test_in_python(confined, python, client):
    assert_all_four(confined(python, PROGRAMS / "stock.py", *client.split()))


@pytest.mark.parametrize("provider", ["openai", "chat", "anthropic"])
def test_vercels_ai(confined, node_project, provider):
    program = node_project / "vercel.mjs"
    assert_all_four(confined("node", program, provider, ANTHROPIC_BASE_URL=f"{URL}/v1"))


def test_claude_code_reads_a_file(service, confined, node_project, tmp_path):
    (tmp_path / "sky.txt").write_text("Rain in Oslo")
    service.engine.respond = responding("Read", file_path=str(tmp_path / "sky.txt"))
    (program,) = node_project.glob("node_modules/@anthropic-ai/claude-code-*/claude")
    output = confined(program, "--print", "Weather in Oslo?", aliases=["claude-*"])
    assert re.match(r"Seen: .*Rain in Oslo", output, re.S)


SCRIPT = 'text((await tools.exec_command({cmd: "cat sky.txt"})).output)'


@pytest.mark.parametrize(
    ("model", "tool", "arguments"),
    [("default", "exec_command", {"cmd": "cat sky.txt"}), (None, "exec", {"input": SCRIPT})],
    ids=["as documented", "under the name of its own model"],
)
def test_codex_runs_a_command(service, confined, node_project, tmp_path, model, tool, arguments):
    (tmp_path / "sky.txt").write_text("Rain in Oslo")
    (settings,) = re.findall(
        r"```toml\n(.*?)```", (REPOSITORY / "docs/clients.md").read_text(), re.S
    )
    if not model:
        settings = settings.replace('model = "default"\n', "")
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(settings)
    service.engine.respond = responding(tool, **arguments)
    codex = node_project / "node_modules/.bin/codex", "exec", "--skip-git-repo-check"
    output = confined(*codex, "Weather in Oslo?", aliases=["gpt-*"])
    assert re.match(r"Seen: .*Rain in Oslo", output, re.S)
