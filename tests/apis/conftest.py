"""An attested proxy in front of a replica with Qwen3's tokenizer and a scripted engine."""

import json
import os
from contextlib import ExitStack, chdir, contextmanager
from functools import cache
from unittest.mock import patch

import anthropic
import httpx
import pytest
import tokenizers

from otro import Tokenizer
from otro_client.proxy import serving_proxy
from otro_protocol.http.server import listen
from otro_protocol.tenants import Limits
from otro_service.engines.scripted import ScriptedEngine
from otro_service.model import read_model
from tests.onboarding.site import Site
from tests.service.servers import client_for

CONTEXT = 32768
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}


def call(name="weather", **arguments):
    """As Qwen3 writes one."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def events(response):
    """Of a stream whose events are named."""
    assert response.status_code == 200, response.text
    pairs = [block.split("\n") for block in response.text.strip().split("\n\n")]
    parsed = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in parsed]
    return parsed


class RecordingEngine(ScriptedEngine):
    """Keeps its jobs. `respond` may choose what to say from the prompt's text."""

    def __init__(self, model, replies):
        super().__init__(model, replies)
        self.reference = tokenizers.Tokenizer.from_file(str(model.folder / "tokenizer.json"))
        self.replies, self.jobs, self.respond = replies, [], None

    def text_of(self, job):
        return self.reference.decode(job.prompt.reveal(), skip_special_tokens=False)

    def generate(self, job):
        self.jobs.append(job)
        if self.respond:
            self.replies.write_text(self.respond(self.text_of(job)))
        return super().generate(job)


class Service:
    def __init__(self, site, **limits):
        self.site, self.engine = site, site.boot().engine
        site.admit("acme", **limits)
        self.profile = site.folder / "acme"
        self.url = site.run(serving_proxy(self.profile, listen()))
        keep = site.stack.enter_context
        self.http = keep(httpx.Client(base_url=self.url, trust_env=False, timeout=120))
        self.openai = keep(client_for(self.url))
        self.anthropic = keep(anthropic.Anthropic(base_url=self.url, api_key="any", max_retries=0))
        # Every answer must then fit the SDK's own types.
        self.openai._strict_response_validation = True
        self.anthropic._strict_response_validation = True

    def reset(self):
        self.engine.jobs, self.engine.respond, self.engine.alive = [], None, True
        self.say("Hello.")
        return self

    def say(self, text):
        self.engine.replies.write_text(text)

    @property
    def prompt(self):
        return self.engine.text_of(self.engine.jobs[-1])

    @contextmanager
    def another_proxy(self, **options):
        with ExitStack() as stack, patch.object(self.site, "stack", stack):
            url = self.site.run(serving_proxy(self.profile, listen(), **options))
            yield stack.enter_context(httpx.Client(base_url=url, trust_env=False, timeout=120))


@pytest.fixture(scope="package")
def service_of(tokenizer_folder, tmp_path_factory):
    """Maps a family of tokenizers to its running service."""

    @cache
    def start(family):
        files, folder = tokenizer_folder(family), tmp_path_factory.mktemp(family)
        model = read_model(files, f"acme/{family}", CONTEXT if family != "smollm2" else 8192)
        tokenizer = stack.enter_context(Tokenizer.from_pretrained(files))
        # All but the number of answers at once, which a batch has to queue for.
        limits = {name: 10**9 for name in Limits.model_fields if name != "concurrent_answers"}
        with chdir(folder), patch.dict(os.environ, OTRO_PROFILE=str(folder / "acme")):
            site = Site(
                stack, folder, model, tokenizer, lambda: RecordingEngine(model, folder / "replies")
            )
            return Service(site, **limits)

    with ExitStack() as stack:
        yield lambda family: start(family).reset()


@pytest.fixture
def service(service_of):
    return service_of("qwen3")
