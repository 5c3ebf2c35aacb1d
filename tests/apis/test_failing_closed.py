"""The ready-made clients and `otro exec` let no prompt go anywhere else."""

import asyncio
import subprocess
import sys
from pathlib import Path

import anthropic
import openai
import pytest

from otro_client import Clients
from otro_client.child import environment
from tests.apis.detour import detour
from tests.service.servers import user, wait_until

CHAT = {"model": "default", "messages": user("Hi"), "max_tokens": 9}
PROGRAM = """
import anthropic, httpx, openai, os, sys
asked = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
print(openai.OpenAI().chat.completions.create(**asked).choices[0].message.content)
print(anthropic.Anthropic().messages.create(**asked).content[0].text)
print(httpx.get(os.environ["OPENAI_BASE_URL"] + "/models").status_code, *sys.argv[1:])
sys.exit(7)
"""


@pytest.fixture
def elsewhere(service, monkeypatch):
    with detour() as running:
        addresses = dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"], running.url)
        for name, value in (running.variables | addresses).items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture
def clients(service, elsewhere):
    with Clients(service.profile) as made:
        yield made
    assert not elsewhere.received


def test_an_ordinary_client_would_take_the_detour(service, elsewhere):
    client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="any", max_retries=0)
    with client, pytest.raises(openai.APIConnectionError):
        client.chat.completions.create(**CHAT)
    assert b"/v1/chat/completions" in elsewhere.received[0]


def test_all_four_clients_reach_the_service_from_any_loop(clients):
    with clients.openai() as client:
        first = client.responses.create(model="default", input="Hi")
    assert clients.anthropic().messages.create(**CHAT).content[0].text == first.output_text
    assert clients.anthropic().models.list().data[0].type == "model"
    one, other = clients.async_openai(), clients.async_anthropic()

    async def ask():
        async with other.messages.stream(**CHAT) as stream:
            text = await stream.get_final_text()
        return text, (await one.responses.retrieve(first.id)).output_text

    assert asyncio.run(ask()) == asyncio.run(ask()) == ("Hello.", "Hello.")


def test_a_client_that_has_lost_the_transport_connects_to_nothing(clients):
    bare = {"base_url": clients.for_langchain()["base_url"], "api_key": "any", "max_retries": 0}
    for ask in (
        lambda: openai.OpenAI(**bare).chat.completions.create(**CHAT),
        lambda: asyncio.run(openai.AsyncOpenAI(**bare).chat.completions.create(**CHAT)),
        lambda: anthropic.Anthropic(**bare).messages.create(**CHAT),
        lambda: asyncio.run(anthropic.AsyncAnthropic(**bare).messages.create(**CHAT)),
    ):
        with pytest.raises((openai.APIConnectionError, anthropic.APIConnectionError)) as raised:
            ask()
        assert "UnsupportedProtocol" in repr(raised.value.__cause__)


def test_an_asynchronous_client_that_leaves_frees_the_engine(service, clients):
    service.say("word " * 30_000)
    start = service.engine.steps_taken

    async def leave():
        async with await clients.async_openai().responses.create(input="Hi", stream=True) as stream:
            await anext(stream)

    asyncio.run(leave())
    wait_until(lambda: not service.engine.running_jobs)
    assert service.engine.steps_taken - start < 30_000


def execute(profile, *arguments):
    command = [Path(sys.executable).with_name("otro"), "exec", "--profile", profile, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_exec_gives_a_program_a_proxy_that_only_it_can_use(service, elsewhere):
    result = execute(service.profile, "--alias", "any", sys.executable, "-c", PROGRAM, "--port")
    assert (result.stdout, result.returncode) == ("Hello.\nHello.\n401 --port\n", 7), result.stderr
    assert not elsewhere.received


def test_exec_starts_nothing_without_an_attestation(tmp_path):
    assert execute(tmp_path, "touch", tmp_path / "ran").returncode == 2
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("inherited", "direct"), [({"NO_PROXY": ".corp"}, "127.0.0.1,.corp"), ({"no_proxy": "*"}, "*")]
)
def test_exec_keeps_the_exceptions_that_were_set(inherited, direct):
    variables = environment(inherited, "http://127.0.0.1:1", "key")
    assert variables["no_proxy"] == variables["NO_PROXY"] == direct
