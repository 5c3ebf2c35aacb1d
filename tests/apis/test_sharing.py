"""A proxy that a team shares: keys, names, TLS, aliases, the cache, and its log."""

import logging
import ssl
import sys
from datetime import UTC, datetime, timedelta
from functools import partial
from ipaddress import ip_address
from pathlib import Path

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from otro_client.api_keys import read_keys
from otro_client.apis.access import Access
from otro_protocol.http import server
from tests.onboarding.site import otro
from tests.service.servers import command, user

SECRET = "the_tenants_secret"
CHAT = {"messages": user("word " * 100), "max_tokens": 5}


@pytest.fixture
def keys(tmp_path):
    path = tmp_path / "keys.toml"
    made = {n: otro("api-key", n, "--api-keys", path).stdout.strip() for n in ("ann", "bob")}
    return {name: {"authorization": f"Bearer {key}"} for name, key in made.items()}


@pytest.fixture
def shared(service, keys, tmp_path):
    access = Access(partial(read_keys, tmp_path / "keys.toml"), frozenset(["llm.example.com"]))
    with service.another_proxy(
        access=access, aliases=["gpt-4o", "claude-*"], cache_key=tmp_path.name
    ) as http:
        yield http


def key_of(headers):
    return headers["authorization"].removeprefix("Bearer ")


def test_every_route_but_health_needs_a_key(service, shared, keys):
    key = key_of(keys["ann"])
    wrong = [{}, {"x-api-key": key[:-1]}, {"authorization": key}, {"authorization": b"Bearer \xff"}]
    for headers in wrong:
        for route in "/v1/chat/completions", "/v1/messages", "/ready", "/nowhere":
            assert shared.post(route, json=CHAT, headers=headers).status_code == 401
    assert not service.engine.jobs
    assert shared.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    assert shared.get("/health").status_code == 200
    for headers in keys["ann"], {"x-api-key": key, "authorization": "Bearer another"}:
        assert shared.post("/v1/messages", json=CHAT, headers=headers).status_code == 200


def test_the_file_of_keys_is_followed_and_fails_closed(shared, keys, tmp_path, caplog):
    def status(name):
        return shared.get("/v1/models", headers=keys[name]).status_code

    path = tmp_path / "keys.toml"
    assert key_of(keys["ann"]) not in path.read_text()
    otro("api-key", "ann", "--api-keys", path)
    assert (status("ann"), status("bob")) == (401, 200)
    path.write_text(path.read_text() + key_of(keys["bob"]))
    assert status("bob") == 503
    assert key_of(keys["bob"]) not in caplog.text
    otro("api-key", "cid", "--api-keys", path, status=2)
    path.unlink()
    assert status("bob") == 503


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "LLM.example.com:8443"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"host": "llm.example.com.example.org"}, 403),
        ({"origin": "https://llm.example.com"}, 403),
    ],
)
def test_only_its_own_names_are_answered(shared, keys, headers, status):
    assert shared.get("/v1/models", headers=keys["ann"] | headers).status_code == status


def test_keys_share_neither_responses_nor_the_prefix_cache(shared, keys):
    def cached(name, **more):
        answer = shared.post("/v1/chat/completions", json=CHAT | more, headers=keys[name]).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached("ann"), cached("ann"), cached("bob")] == [False, True, False]
    assert [cached(name, prompt_cache_key="own") for name in keys] == [False, False]
    assert [cached("ann", prompt_cache_key="") for _ in range(2)] == [False, False]

    made = shared.post("/v1/responses", json={"input": "Hi"}, headers=keys["ann"]).json()
    for name, statuses in {"bob": [400, 404, 404, 404], "ann": [200] * 4}.items():
        post = partial(shared.post, "/v1/responses", headers=keys[name])
        responses = [
            post(json={"input": "More", "previous_response_id": made["id"]}),
            post(json={"input": [{"id": made["output"][0]["id"]}]}),
            shared.get(f"/v1/responses/{made['id']}", headers=keys[name]),
            shared.delete(f"/v1/responses/{made['id']}", headers=keys[name]),
        ]
        assert [response.status_code for response in responses] == statuses


def test_aliases(shared, keys):
    shared.headers.update(keys["ann"])
    for name, served in {"gpt-4o": "acme/qwen3", "Claude-5": "acme/qwen3", "gpt-4": None}.items():
        assert (
            shared.post("/v1/messages", json=CHAT | {"model": name}).json().get("model") == served
        )
    assert [m["id"] for m in shared.get("/v1/models").json()["data"]] == ["acme/qwen3", "gpt-4o"]


def test_refusals_are_logged_without_keys_or_prompts(shared, keys, caplog):
    caplog.set_level(logging.INFO, "otro")
    caplog.clear()
    shared.post("/v1/responses", json={"input": SECRET}, headers={"x-api-key": SECRET})
    shared.headers.update(keys["bob"] | {"x-forwarded-for": SECRET})
    shared.post("/v1/chat/completions", json=CHAT | {"model": SECRET})
    shared.post("/v1/messages", json=CHAT | {"messages": user([{"type": SECRET}])})
    shared.post("/v1/responses", json={"input": SECRET, SECRET: 1})
    shared.post("/v1/completions", json={"prompt": SECRET, "max_tokens": 10**6})
    shared.get(f"/v1/responses/{SECRET}")
    shared.get(f"/{SECRET}?{SECRET}")
    assert [record.getMessage() for record in caplog.records if record.name == "otro"] == [
        "Refused a request of 127.0.0.1: 401 invalid_api_key",
        "Refused /v1/chat/completions of bob at 127.0.0.1: 404 model_not_found (model)",
        "Refused /v1/messages of bob at 127.0.0.1: 400 invalid_value (messages)",
        "Refused /v1/responses of bob at 127.0.0.1: 400 unsupported_parameter",
        "Refused /v1/completions of bob at 127.0.0.1: 400 context_length_exceeded",
        "Refused /v1/responses/{response_id} of bob at 127.0.0.1: 404 not_found",
        "Refused a request of bob at 127.0.0.1: 404 unknown_route",
    ]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--host 0.0.0.0", "needs API keys"),
        ("--host :: --unsafe-plain-http", "needs API keys"),
        ("--allowed-host llm.example.com", "needs API keys"),
        ("--host 0.0.0.0 --api-keys keys.toml", "plain text"),
        ("--api-keys missing.toml", "can't read"),
        ("--tls-key keys.toml", "--tls-certificate"),
        ("--tls-certificate keys.toml", "in PEM"),
        ("--length-buckets prompt=1", "buckets"),
    ],
)
def test_an_unsafe_or_wrong_proxy_never_listens(keys, tmp_path, monkeypatch, options, reason):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(server, "listen", lambda *_: pytest.fail("it listened"))
    assert reason in otro("proxy", *options.split(), status=2).output


def write_certificate(path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=proxy")
    dates = now - timedelta(days=1), now + timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, *dates)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.2"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path.write_bytes(certificate.public_bytes(pem))
    path.with_suffix(".key").write_bytes(key.private_bytes(pem, form, serialization.NoEncryption()))


def test_the_command_serves_tls_on_the_address_it_is_given(service, keys, tmp_path):
    write_certificate(certificate := tmp_path / "tls.pem")
    arguments = [Path(sys.executable).with_name("otro"), "proxy", "--profile", service.profile]
    arguments += ["--host", "127.0.0.2", "--api-keys", tmp_path / "keys.toml", "--alias", "*"]
    arguments += ["--tls-certificate", certificate, "--tls-key", tmp_path / "tls.key"]
    with command(arguments, tmp_path / "log") as proxy:
        assert proxy.url.startswith("https://127.0.0.2:")
        trust = ssl.create_default_context(cafile=certificate)
        post = partial(httpx.post, f"{proxy.url}/v1/messages", verify=trust, trust_env=False)
        answer = post(json=CHAT | {"model": "any"}, headers=keys["ann"], timeout=60)
        assert answer.json()["content"][0]["text"] == "Hello."
        assert post(json=CHAT).status_code == 401
    assert "401 invalid_api_key" in proxy.log.read_text()
