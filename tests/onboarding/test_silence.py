"""A guest that is slow is waited for, and one that is silent is not."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from otro_client.session import connection, silence
from otro_protocol import features, wire
from tests.onboarding.site import Gate, complete
from tests.onboarding.test_handshake import generate, record_sizes
from tests.service.servers import wait_until


@pytest.fixture
def client(site, guest):
    client = site.client()
    complete(client)
    site.relay.received.clear()
    return client


@pytest.fixture
def quick_heart(monkeypatch):
    monkeypatch.setattr(features, "HEARTBEAT_SECONDS", 0.02)


def after_beats(site, gate, count, work):
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work)
        try:
            wait_until(lambda: len(record_sizes(site.relay.received)) > count or result.done())
        finally:
            gate.opened.set()
        return result.result()


@pytest.mark.parametrize("before_token", [0, 1])
def test_a_long_wait_is_not_silence(site, guest, client, before_token, quick_heart, monkeypatch):
    monkeypatch.setattr(silence, "SILENCE_SECONDS", 2)
    gate, beats = Gate(guest.engine, before_token), int(2.5 / features.HEARTBEAT_SECONDS)

    def ask():
        return client.completions.create(model="", prompt="Hi", max_tokens=2, logprobs=1)

    answer = after_beats(site, gate, beats, ask)
    assert (answer.choices[0].text, answer.usage.completion_tokens) == ("HiHi", 2)
    assert len(guest.engine.jobs) == 2, "the request was not sent again"
    sizes = record_sizes(site.relay.received)
    if before_token:
        assert len(set(sizes[-beats:-1])) == 1, "a beat has the size of a token's frame"


def test_a_refusal_after_a_long_wait_keeps_its_status(site, guest, client, quick_heart):
    gate = Gate(guest.engine, 0, wire.ApiError("Later.", status=429, retry_after=7))
    with pytest.raises(openai.RateLimitError) as refused:
        after_beats(site, gate, 5, lambda: complete(client))
    assert refused.value.response.headers["retry-after"] == "7"


@pytest.mark.parametrize("before_token", [0, 1])
def test_a_client_that_does_not_ask_gets_no_heartbeat(site, guest, before_token, quick_heart):
    by_hand = site.by_hand()
    session = by_hand.session(site.folder / "acme")
    threading.Timer(0.5, Gate(guest.engine, before_token).opened.set).start()
    answer = generate(site, by_hand, authorization=session)
    assert answer.status_code == 200
    head = wire.AnswerHead.unpack(answer.content[: wire.AnswerHead.SIZE])
    assert len(answer.content) == wire.AnswerHead.SIZE + (16 + 1) * head.frame_size


@pytest.mark.parametrize("has_heartbeat", [True, False])
def test_a_silent_replica_ends_its_streams(site, guest, has_heartbeat, monkeypatch):
    if not has_heartbeat:
        monkeypatch.setattr(features, "announcement", dict)
    client = site.client()
    complete(client)
    monkeypatch.setattr(silence, "SILENCE_SECONDS" if has_heartbeat else "UNHEARD_PAUSE_SECONDS", 2)
    chunks = client.completions.create(model="", prompt="Hi", max_tokens=8000, stream=True)
    site.relay.silent.add(guest.tenants)
    with pytest.raises(openai.APIError, match="gone silent"):
        list(chunks)


def test_a_request_that_waits_on_a_silent_replica_moves_on(site, guest, monkeypatch):
    monkeypatch.setattr(connection, "_IDLE_SECONDS", 600)
    client, other, site.relay.target = site.client(), site.boot(), guest.tenants
    complete(client)
    waits = iter([silence.Patience(0.5, 0.5), silence.Patience(60, 60)])
    monkeypatch.setattr(silence, "for_answer", lambda *_: next(waits))
    site.relay.silent.add(guest.tenants)
    site.relay.target = other.tenants
    assert complete(client) == "HiHi"
    assert len(other.engine.jobs) == 1


def test_without_a_heartbeat_a_long_queue_is_not_silence(site, guest, monkeypatch):
    monkeypatch.setattr(features, "announcement", dict)
    client = site.client()
    complete(client)
    monkeypatch.setattr(silence, "SILENCE_SECONDS", 0.1)
    gate = Gate(guest.engine, 0)
    threading.Timer(0.5, gate.opened.set).start()
    assert complete(client) == "HiHi"
    assert len(guest.engine.jobs) == 2
