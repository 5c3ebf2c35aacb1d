"""Who gets a prompt, and who gets an answer."""

import json
import ssl

import openai
import pytest

from otro_client.apis.parameters import CompletionParameters
from otro_client.apis.prompts import Prompts
from otro_client.session import attesting
from otro_protocol import onboarding, wire
from otro_service.tenancy import admission
from otro_service.tls import new_identity
from tests.onboarding.site import Relay, any_key, complete, otro


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def generate(site, connection, **headers):
    (padded,) = Prompts(site.model.card).completion(CompletionParameters.parse(b'{"prompt": "Hi"}'))
    return connection.call(
        wire.GENERATE_ROUTE, padded.pack(), content_type=wire.MEDIA_TYPE, **headers
    )


def requests_in(plain):
    """Each request's line and the length of its body."""
    found = []
    while plain:
        head, _, plain = plain.partition(b"\r\n\r\n")
        line, *headers = head.decode().split("\r\n")
        headers = dict(header.split(": ") for header in headers)
        assert headers.keys() == {"host", "content-length"}
        found.append((line, length := int(headers["content-length"])))
        plain = plain[length:]
    return found


@pytest.mark.parametrize("already_connected", [False, True])
def test_a_relay_with_its_own_key_gets_only_nonces(site, guest, already_connected):
    client = site.client()
    if already_connected:
        assert complete(client) == "HiHi"
        guest.stop()
        guest = site.boot()
    middle = site.run(Relay(tls=new_identity()[0]).running())
    middle.target, site.relay.target = guest.tenants, middle.url

    with pytest.raises(openai.PermissionDeniedError, match="another TLS key") as refused:
        complete(client, "my secret")
    assert refused.value.code == "tls_key_mismatch"
    assert "tls_key_mismatch" in site.onboard("acme", status=1).output
    assert "another TLS key" in otro("proxy", "--port", 0, status=1).output
    assert "another TLS key" in otro("chat", "my secret", status=1).output

    assert b'"quote"' in middle.received, "the relay passed on genuine evidence"
    assert requests_in(middle.sent) == [(f"POST {onboarding.EVIDENCE_ROUTE} HTTP/1.1", 32)] * 4
    assert not guest.engine.jobs


def test_no_inference_without_the_handshake(site, guest):
    connection = site.by_hand()
    session = connection.session(site.folder / "acme")
    flipped = session[:-1] + ("1" if session[-1] == "0" else "0")
    for wrong in "", "Bearer sk-anything", "Bearer ", session[:71], flipped, session + "00":
        assert refusal(generate(site, connection, authorization=wrong)) == (401, "invalid_session")
    assert refusal(connection.call(wire.MODEL_ROUTE, method="GET")) == (401, "invalid_session")
    for route in wire.GENERATE_ROUTE, "/v1/completions":
        assert refusal(guest.http.post(route)) == (404, "unknown_route")
    assert not guest.engine.jobs
    assert generate(site, connection, authorization=session).status_code == 200


def test_a_proof_counts_once_for_one_key_and_one_boot(site, guest):
    first, other, acme = site.by_hand(), site.by_hand(site.boot()), site.folder / "acme"

    def answer(connection, proof):
        return connection.call(onboarding.SESSION_ROUTE, proof)

    proof = first.proof(acme)
    assert refusal(answer(other, proof)) == (401, "invalid_proof")
    assert answer(first, proof).status_code == 200
    assert refusal(answer(first, proof)) == (401, "invalid_proof")
    assert refusal(answer(site.by_hand(guest), proof)) == (401, "invalid_proof")
    assert refusal(answer(first, first.proof(acme, other.tls_key))) == (401, "invalid_proof")

    site.keygen("stranger")
    strangers = json.loads(first.proof(site.folder / "stranger"))
    assert refusal(answer(first, json.dumps(strangers))) == (403, "not_admitted")
    borrowed = strangers | {"key": json.loads(proof)["key"]}
    assert refusal(answer(first, json.dumps(borrowed))) == (401, "invalid_proof")
    assert refusal(answer(first, b"{}")) == (400, "malformed_request")


def test_a_session_is_good_for_its_own_boot_alone(site, guest):
    session = site.by_hand().session(site.folder / "acme")
    assert generate(site, site.by_hand(), authorization=session).status_code == 200
    rebooted = site.boot()
    assert refusal(generate(site, site.by_hand(), authorization=session)) == (
        401,
        "invalid_session",
    )
    assert not rebooted.engine.jobs


def test_challenges_and_sessions_expire_and_the_client_does_not_notice(site, guest, monkeypatch):
    client, connection, acme = site.client(), site.by_hand(), site.folder / "acme"
    complete(client)
    session, proof = connection.session(acme), connection.proof(acme)
    clock = admission.monotonic
    monkeypatch.setattr(admission, "monotonic", lambda: clock() + admission.SESSION_SECONDS)

    assert refusal(connection.call(onboarding.SESSION_ROUTE, proof)) == (401, "invalid_proof")
    assert refusal(generate(site, connection, authorization=session)) == (401, "invalid_session")
    assert complete(client) == "HiHi"


def test_a_known_key_is_attested_again_after_an_hour(site, guest, monkeypatch):
    client, path = site.client(), site.folder / "acme" / "profile.json"
    complete(client)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"releases": []}))
    assert complete(client) == "HiHi"

    monkeypatch.setattr(attesting, "ATTESTATION_SECONDS", 0)
    with pytest.raises(openai.PermissionDeniedError, match="neither pinned nor signed"):
        complete(client)
    assert len(guest.engine.jobs) == 2


def test_the_guest_speaks_only_tls_1_3(site, guest):
    old, connection = any_key(), site.by_hand()
    assert connection.http.sock.version() == "TLSv1.3"
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    connection.http.close()
    connection.http._context = old
    with pytest.raises((ssl.SSLError, ConnectionResetError)):
        connection.http.connect()


def record_sizes(stream):
    sizes = []
    while stream:
        sizes.append(int.from_bytes(stream[3:5]))
        stream = stream[5 + sizes[-1] :]
    return sizes


@pytest.mark.parametrize("options", [{}, {"stop": "never"}, {"logprobs": 3}])
def test_a_recording_relay_sees_the_same_records(site, guest, reference, options):
    client, relay = site.client(), site.relay
    complete(client)
    longest = reference.token_to_id(max(reference.get_vocab(), key=len))
    scripts = [[longest] * 4, reference.encode("🦩🦩").ids[:4], reference.encode("a.b").ids]
    seen, answers = [], set()
    for prompt, script in zip(["Hi", "東京 " * 30, "x"], scripts, strict=True):
        guest.engine.script = script
        relay.sent.clear()
        relay.received.clear()
        answers.add(complete(client, prompt, max_tokens=4, **options))
        seen.append((record_sizes(relay.sent), record_sizes(relay.received)))

    assert len({len(answer) for answer in answers}) == 3
    assert seen[0] == seen[1] == seen[2]
    headers_head_frames_and_end = 1 + 1 + 5 + 1
    assert len(seen[0][1]) == headers_head_frames_and_end
