"""What one tenant can use, learn and take from the others."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from otro_client import AsyncTransport
from otro_client.session.profile import load_key
from otro_protocol import onboarding, wire
from otro_protocol.http import server, streaming
from otro_protocol.tenants import Limits
from otro_service.tenancy import quotas
from otro_service.tenancy.quotas import WINDOW_BYTES, Quota
from tests.onboarding.site import complete, otro
from tests.service.servers import user, wait_until


def over_limit(client, limit, *prompt, **parameters):
    with pytest.raises(openai.RateLimitError, match=limit) as refused:
        complete(client, *prompt, **parameters)
    return int(refused.value.response.headers["retry-after"])


@pytest.fixture
def clock(monkeypatch):
    """The quotas' time, which stands still."""
    now = [0.0]
    monkeypatch.setattr(quotas, "monotonic", lambda: now[0])
    return now


def test_requests_are_limited_and_retry_after_is_right(clock, site, guest):
    site.admit("small", requests_per_minute=2)
    client = site.proxy("small")
    complete(client)
    complete(client)
    assert over_limit(client, "requests_per_minute = 2") == 30
    assert complete(site.client("acme")) == "HiHi"
    clock[0] += 29
    assert over_limit(client, "requests_per_minute") == 1
    clock[0] += 1.001
    assert complete(client) == "HiHi"


def test_tokens_are_counted_and_an_overdraft_is_paid_back(clock, site, guest):
    site.admit("small", tokens_per_minute=60)
    client = site.client("small")
    usage = client.completions.create(model="", prompt=[5] * 30, max_tokens=25, n=2).usage
    assert over_limit(client, "tokens_per_minute") == 21
    counted = guest.http.get("/usage").json()["tenants"]["small"]
    assert (counted["prompt_tokens"], counted["completion_tokens"]) == (30, 50)
    assert (usage.prompt_tokens, usage.completion_tokens) == (30, 50)

    Path("tenants.toml").write_text(Path("tenants.toml").read_text().replace("= 60\n", "= 99\n"))
    site.apply()
    assert complete(client) == "HiHi"
    metrics = guest.http.get("/metrics").text
    assert 'otro_tenant_errors_total{code="rate_limit_exceeded",tenant="small"} 1.0' in metrics
    assert 'otro_tenant_requests_total{tenant="small"} 2.0' in metrics


def test_each_choice_holds_a_place_until_its_client_leaves(site, guest):
    site.admit("small", concurrent_answers=3)
    client = site.client("small")
    with pytest.raises(openai.BadRequestError, match="concurrent_answers = 3"):
        complete(client, n=4)
    with client.completions.create(model="", prompt="Hi", max_tokens=8000, n=2, stream=True):
        over_limit(client, "concurrent_answers", n=2)
        assert complete(client) == "HiHi"
    wait_until(lambda: 'answers{tenant="small"} 0.0' in guest.http.get("/metrics").text)
    assert complete(client, n=3) == "HiHi"


def test_an_unbreakable_run_counts_for_what_it_costs(clock, site, guest):
    site.admit("small", text_bytes_per_minute=16_000)
    client = site.client("small")
    for _ in range(2):
        complete(client, "word " * 800)
    assert guest.http.get("/usage").json()["tenants"]["small"]["text_bytes"] == 2 * 4096
    complete(client, "a" * 4000)
    over_limit(client, "text_bytes_per_minute")


def test_a_tenants_backlog_does_not_hold_up_anothers_prompt(site, guest, tokenizer, monkeypatch):
    site.admit("busy")
    busy, acme, go, begin = site.client("busy"), site.client(), threading.Event(), tokenizer._begin

    def slow_if_long(text, *rest):
        assert len(text) == 256 or go.wait(60)
        return begin(text, *rest)

    monkeypatch.setattr(tokenizer, "_begin", slow_if_long)
    with ThreadPoolExecutor(12) as threads:
        backlog = [threads.submit(complete, busy, "word " * 100) for _ in range(12)]
        try:
            wait_until(lambda: 'answers{tenant="busy"} 12.0' in guest.http.get("/metrics").text)
            assert complete(acme, timeout=30) == "HiHi"
        finally:
            go.set()
        assert {job.result() for job in backlog} == {"word word"}


def test_a_tenants_prompts_enter_the_engine_a_window_at_a_time():
    async def run():
        quota, inside, seen = Quota(Limits()), [], []

        async def prefill(size):
            async with quota.window(size):
                inside.append(size)
                seen.append([*inside])
                await asyncio.sleep(0.01)
                inside.remove(size)

        await asyncio.gather(*map(prefill, [1, 2, 3 * WINDOW_BYTES, 4]))
        return seen

    assert asyncio.run(run()) == [[1], [1, 2], [3 * WINDOW_BYTES], [4]]


def test_prefix_caches_go_by_the_tenants_key(site, guest):
    site.admit("beta")
    otro("tenants", "rotate", "acme", site.keygen("operators"), "--keep-old")
    site.apply()
    site.onboard("operators")

    def cached(name):
        ask, key = site.client(name).completions.create, {"prompt_cache_key": "same"}
        answer = ask(model="", prompt=[5] * 40, max_tokens=1, extra_body=key)
        return answer.usage.prompt_tokens_details.cached_tokens

    assert [*map(cached, ["acme", "beta", "operators", "acme"])] == [0, 0, 0, 32]


def test_no_answer_is_lost_or_mixed_up(site, guest, reference):
    names = [f"t{number}" for number in range(20)]
    for name in names:
        otro("tenants", "add", name, site.keygen(name))
        Path(name, "profile.json").write_bytes(Path("acme/profile.json").read_bytes())
    site.apply()
    everyone = asyncio.Barrier(200)

    async def stream(client, prompt):
        tokens = 3 * len(reference.encode(prompt).ids)
        ask = client.completions.create
        chunks = await ask(model="", prompt=prompt, max_tokens=tokens, stream=True)
        await everyone.wait()
        assert "".join([chunk.choices[0].text async for chunk in chunks]) == 3 * prompt
        return tokens

    async def tenant(name):
        http_client = openai.DefaultAsyncHttpxClient(transport=AsyncTransport(name))
        async with openai.AsyncOpenAI(
            api_key="x", http_client=http_client, max_retries=0
        ) as client:
            return sum(await asyncio.gather(*(stream(client, f"{name}/{n};") for n in range(10))))

    async def run():
        return await asyncio.gather(*map(tenant, names))

    received, usage = asyncio.run(run()), guest.http.get("/usage").json()["tenants"]
    assert [usage[name]["completion_tokens"] for name in names] == received
    assert not guest.engine.running_jobs


def test_slow_and_oversized_requests_over_tls(site, guest, monkeypatch):
    site.admit("small", concurrent_answers=1)
    session = site.by_hand().session(site.folder / "small")
    monkeypatch.setattr(streaming, "BODY_SECONDS", 0.1)
    for length, status in (1000, 408), (wire.MAX_REQUEST_BYTES + 1, 413):
        headers = {"authorization": session, "content_type": wire.MEDIA_TYPE}
        response = site.by_hand().call(wire.GENERATE_ROUTE, content_length=length, **headers)
        assert response.status_code == status
    assert site.by_hand().call(onboarding.SESSION_ROUTE, bytes(5000)).status_code == 413
    assert complete(site.client("small")) == "HiHi"
    monkeypatch.setattr(server, "STALL_SECONDS", 0.1)
    assert site.by_hand().http.sock.recv(1) == b""


CANARY, CANARY_ID = "Zanzibar7canary", 48611


def test_a_canary_reaches_no_log_or_metric(site, guest, monkeypatch, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.WARNING, "openai")  # The tenant's own SDK.
    caplog.handler.setLevel(logging.DEBUG)
    site.admit("small", requests_per_minute=1)
    client, connection = site.proxy(unsafe_structured_output=True), site.by_hand()
    session, codes = connection.session(site.folder / "acme"), set()
    tool = {"type": "function", "function": {"name": CANARY, "description": CANARY}}
    schema = {"type": "json_schema", "json_schema": {"name": CANARY, "schema": {"type": CANARY}}}

    def send(client=client, **body):
        route = "/completions" if "prompt" in body else "/chat/completions"
        body = {"max_tokens": 40} | ({} if "prompt" in body else {"messages": user(CANARY)}) | body
        try:
            return client.post(route, body=body, cast_to=str)
        except openai.APIStatusError as error:
            codes.add(error.code)

    assert CANARY in send(prompt=CANARY, echo=True, user=CANARY, metadata={CANARY: CANARY})
    assert CANARY in send(logprobs=True, top_logprobs=2, n=2, seed=1, prompt_cache_key=CANARY)
    assert send(stream=True, stream_options={"include_usage": True}, stop=[CANARY], tools=[tool])
    assert send(prompt=[CANARY_ID], logit_bias={str(CANARY_ID): 1}, logprobs=1)
    guest.engine.say(
        f'<think>{CANARY}</think><tool_call>{{"name": "{CANARY}", "arguments": {{}}}}</tool_call>'
    )
    assert "tool_calls" in send(tools=[tool], max_tokens=99)
    send(response_format=schema)
    send(tools=[tool], tool_choice=tool)
    send(prompt=f"{CANARY} " * 4000)
    send(prompt=CANARY + "a" * 500_000)
    send(prompt=[CANARY_ID, 10**6])
    send(model=CANARY)
    send(**{CANARY: CANARY})
    small = site.client("small")
    send(small), send(small)

    headers = {"authorization": session, "content_type": wire.MEDIA_TYPE}
    envelope = b'OTRO\1\0{"%s": 1}' % CANARY.encode()
    shown = [
        connection.call(f"/{CANARY}?{CANARY}", x_canary=CANARY),
        connection.call(wire.GENERATE_ROUTE, CANARY, authorization=f"Bearer {CANARY}"),
        connection.call(wire.GENERATE_ROUTE, CANARY, authorization=session, content_type=CANARY),
        connection.call(wire.GENERATE_ROUTE, envelope.ljust(2048, b"\0"), **headers),
        connection.call(onboarding.SESSION_ROUTE, f'{{"{CANARY}": 1}}'),
        connection.call(onboarding.EVIDENCE_ROUTE, CANARY),
    ]
    connection.http.sock.sendall(f"{CANARY}\0 / {CANARY}\r\n\r\n".encode())
    assert b" 400 " in connection.http.sock.recv(99)

    def fail(*_):
        raise KeyError(CANARY)

    with monkeypatch.context() as patch:
        patch.setattr(guest.engine, "generate", fail)
        send()
        patch.setattr(wire.Request, "unpack", fail)
        send()
    guest.engine.close()
    send()

    assert codes == {
        *("invalid_schema", "context_length_exceeded", "text_refused", "invalid_value"),
        *("model_not_found", "unsupported_parameter", "rate_limit_exceeded"),
        *("internal_error", "engine_failed"),
    }
    shown += map(guest.http.get, ["/metrics", "/usage", "/status", "/ready"])
    seen = "".join([*(response.text for response in shown), caplog.text, *capfd.readouterr()])
    assert "KeyError" in seen
    assert 'code="text_refused"' in seen
    private = load_key(site.folder / "acme").private_bytes_raw().hex()
    for secret in CANARY, CANARY.encode().hex(), f"[{CANARY_ID}", session[-64:], private:
        assert secret not in seen
