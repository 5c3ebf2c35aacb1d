"""The tenant's commands and transports."""

import asyncio
import json
import stat

import httpx
import openai
import pytest

from otro_client import AsyncTransport, Transport
from otro_protocol.http.server import listen
from otro_service.inference.prefill import Overlap
from tests.onboarding.site import complete, otro
from tests.service.servers import user, wait_until


def test_keygen_keeps_a_private_key(site):
    assert site.keygen("acme") == site.keygen("acme") != site.keygen("other")
    assert stat.S_IMODE((site.folder / "acme" / "key.pem").stat().st_mode) == 0o600


def test_verify_trusts_only_what_it_is_told_to(site):
    guest, url = site.boot(apply=False), site.relay.url

    def reason(*options, status=1):
        return json.loads(otro("verify", *options, "--json", status=status).stdout)["reason"]

    assert reason(url, *guest.trust[:-1]) == "simulated"
    assert reason(url, *guest.trust[2:]) == "release_untrusted"
    assert reason(url, *guest.trust[:2], guest.trust[-1]) == "model_untrusted"
    assert reason(url.removeprefix("https://"), *guest.trust, status=0) is None
    for wrong in (
        [],
        [guest.operator],
        [url + "/x"],
        [url, "--release", "1"],
        [url, "--policy", "x"],
    ):
        assert reason(*wrong, status=2) == "usage"
    assert reason(guest.operator.replace("http:", "https:"), status=3) == "unavailable"

    (policy := site.folder / "policy.toml").write_text(
        f'releases = ["{guest.release_digest}"]\nmodels = ["{guest.model_root_hash}"]\n'
        "unsafe_allow_simulated = true"
    )
    assert "SIMULATED" in otro("verify", url, "--policy", policy, "--save", "record.json").stdout
    otro("evidence", "bundle", "record.json", "--policy", policy)
    guest.stop()
    assert reason(url, "--policy", policy, status=3) == "unavailable"


def test_nothing_is_remembered_until_the_key_is_admitted(site):
    site.boot()
    assert "otro keygen" in site.onboard("acme", status=2).output
    site.keygen("acme")
    assert "not admitted" in site.onboard("acme", status=1).output
    assert "otro onboard" in otro("chat", "Hi", status=2).output


def test_an_address_with_options_replaces_the_earlier_trust(site, guest):
    otro("verify")
    otro("verify", site.relay.url)
    assert "simulated" in otro("onboard", site.relay.url, *guest.trust[:-1], status=1).output


def test_chat(site, guest, caplog):
    guest.engine.say("Hello\x1b[2J there")
    assert otro("chat", "Hi").stdout == "Hello[2J there\n"
    assert "NOT CONFIDENTIAL" in caplog.text
    guest.engine.script = None
    assert "piped in" in otro("chat", "--max-tokens", 12, input="piped in").stdout


@pytest.mark.parametrize("way", ["client", "proxy"])
def test_a_reboot_goes_unnoticed(site, guest, way):
    client = getattr(site, way)()
    for _ in range(3):
        assert complete(client) == "HiHi"
        assert len(site.guest.engine.jobs) == 1
        site.guest.stop()
        site.boot()


def test_two_replicas_serve_one_client_at_once(site, guest):
    client = site.client()
    held = client.completions.create(model="", prompt="One", max_tokens=8000, stream=True)
    second = site.boot()
    assert complete(client, "Two") == "TwoTwo"
    assert next(held).choices[0].text == "One"
    assert len(guest.engine.jobs) == len(second.engine.jobs) == 1


def test_a_guest_with_another_fault_is_not_offered_for_approval(site, guest):
    (policy := site.folder / "policy.toml").write_text("minimum_release = 1")
    otro("onboard", "--policy", policy)
    site.boot(release_serial=0)
    shown = otro("verify", status=1).output
    assert "release_too_old" in shown
    assert "approve" not in shown


def test_the_proxy_refuses_web_pages(site, guest):
    url = f"{site.proxy().base_url}completions"
    for headers in {"origin": "https://example.com"}, {"host": "example.com"}:
        response = httpx.post(url, json={"prompt": "Hi"}, headers=headers, trust_env=False)
        assert response.status_code == 403
    assert not guest.engine.jobs


def test_a_busy_port(site, guest):
    with listen() as taken:
        assert "already in use" in otro("proxy", "--port", taken.getsockname()[1], status=2).output


@pytest.mark.parametrize("kind", [httpx.Client, openai.DefaultHttpxClient])
def test_the_transport_streams_and_cancels(site, guest, kind):
    with openai.OpenAI(api_key="unused", http_client=kind(transport=Transport())) as client:
        guest.engine.say("Good day")
        chunks = client.chat.completions.create(model="", messages=user("Hi"), stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Good day"

        guest.engine.script = None
        with client.completions.create(model="", prompt="Hi", max_tokens=8000, stream=True) as held:
            assert next(held).choices[0].text == "Hi"
        wait_until(lambda: not guest.engine.running_jobs)
        with pytest.raises(openai.APITimeoutError):
            complete(client.with_options(timeout=0.2, max_retries=0), max_tokens=8000)
        wait_until(lambda: not guest.engine.running_jobs)
        assert guest.engine.steps_taken < 8000


@pytest.mark.parametrize("kind", [httpx.AsyncClient, openai.DefaultAsyncHttpxClient])
def test_the_async_transport_streams_and_cancels(site, guest, kind):
    async def use():
        http_client = kind(transport=AsyncTransport())
        async with openai.AsyncOpenAI(api_key="unused", http_client=http_client) as client:
            ask = client.completions.create
            answers = await asyncio.gather(*(ask(model="", prompt=p, max_tokens=2) for p in "abcd"))
            assert [answer.choices[0].text for answer in answers] == ["aa", "bb", "cc", "dd"]
            async with await ask(model="", prompt="Hi", max_tokens=8000, stream=True) as held:
                assert (await anext(held)).choices[0].text == "Hi"
            await asyncio.to_thread(wait_until, lambda: not guest.engine.running_jobs)

    asyncio.run(use())
    assert guest.engine.steps_taken < 8000
    assert 'otro_sessions_total{outcome="opened"} 2.0' in guest.http.get("/metrics").text


def test_a_guest_that_goes_away_ends_the_stream_with_an_error(site, guest):
    client = site.client()
    chunks = client.completions.create(model="", prompt="Hi", max_tokens=8000, stream=True)
    guest.stop()
    with pytest.raises(openai.APIError, match="connection to"):
        list(chunks)
    with pytest.raises(openai.InternalServerError, match="connection to"):
        complete(client)


def test_overlap_is_the_tenants_choice(site):
    guest = site.boot(tokenizer={"cores": 256, "memory_mb": 1024})
    site.admit("acme")
    assert "otro_pool_fresh_replicas" in guest.http.get("/metrics").text
    guest.pipeline.prefill.overlap = Overlap(chunk_tokens=256, from_bytes=0)
    usages = []
    for overlap in False, True:
        guest.engine.jobs.clear()
        ask = site.client(overlap=overlap).completions.create
        usages.append(ask(model="", prompt="word " * 2000, max_tokens=1).usage)
        assert any(job.is_prefix for job in guest.engine.jobs) == overlap
    assert usages[0] == usages[1]
