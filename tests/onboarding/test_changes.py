"""What a tenant meets when the operator changes the release or the model."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import openai
import pytest

from otro_attestation import simulator
from otro_attestation.signing import SignedRelease
from otro_base import keys
from otro_base.errors import UnavailableError
from otro_client.commands import client as commands
from otro_client.session import connection, failures
from otro_client.session.profile import Profile
from tests.onboarding.site import Gate, complete, otro
from tests.service.servers import user


def other_model(site):
    changes = {
        "name": "acme/Other",
        "chat_templates": {"default": "Other {{ messages[0].content }}"},
    }
    return replace(site.model, card=site.model.card.model_copy(update=changes))


def chat(client, model="default"):
    """The engine repeats the prompt, so the answer shows which template was used."""
    answer = client.chat.completions.create(model=model, messages=user("Hi"), max_tokens=2)
    return answer.model, answer.choices[0].message.content


OLD, NEW = ("acme/Test-1B", "user"), ("acme/Other", "Other Hi")


@pytest.fixture
def nonces(monkeypatch):
    """The routes of the clients' requests for evidence."""
    sent, exchange = [], connection.Connection.exchange

    def recording(self, route, *rest):
        sent.extend([route] * route.endswith("/evidence"))
        return exchange(self, route, *rest)

    monkeypatch.setattr(connection.Connection, "exchange", recording)
    return sent


def refusals_of_twelve(client):
    def refusal(_):
        with pytest.raises(openai.APIStatusError) as refused:
            complete(client)
        return refused.value

    with ThreadPoolExecutor(12) as threads:
        return list(threads.map(refusal, range(12)))


def approve(message):
    otro(*message.splitlines()[-1].split()[1:])


def test_a_new_release_stops_until_it_is_approved(site, guest):
    client = site.proxy()
    guest.stop()
    new = site.boot(release_serial=2)
    with pytest.raises(openai.PermissionDeniedError) as refused:
        complete(client)

    message = refused.value.body["message"]
    assert "- Release: simulated-1 (serial 1, rehearsal)\n  + Release: simulated-2" in message
    assert f"+ Release digest: sha256:{new.release_digest}" in message
    assert "Kernel" not in message
    assert not new.engine.jobs
    approve(message)
    assert complete(client) == "HiHi"


@pytest.mark.parametrize("way", ["client", "proxy"])
def test_requests_to_an_unapproved_release_share_one_quote(site, guest, way, nonces):
    client = getattr(site, way)()
    guest.stop()
    site.boot(release_serial=2)
    nonces.clear()
    refusals = refusals_of_twelve(client) + refusals_of_twelve(client)
    assert {refusal.code for refusal in refusals} == {"release_untrusted"}
    assert len(nonces) == 1
    approve(refusals[-1].body["message"])
    assert complete(client) == "HiHi"


def test_another_refusal_is_shared_for_a_short_time_only(site, guest, nonces, monkeypatch):
    (policy := site.folder / "policy.toml").write_text("")
    otro("onboard", "--policy", policy)
    policy.write_text("minimum_release = 2")
    nonces.clear()
    now, client = failures.monotonic, site.client()
    monkeypatch.setattr(failures, "REFUSED_SECONDS", 600)
    assert {refusal.code for refusal in refusals_of_twelve(client)} == {"release_too_old"}
    assert len(nonces) == 1

    client = site.client()
    monkeypatch.setattr(failures, "monotonic", lambda: now() - 600)
    for asked in 2, 3:
        with pytest.raises(openai.PermissionDeniedError):
            complete(client)
        assert len(nonces) == asked


def test_a_step_that_got_no_answer_fails_only_those_who_waited_for_it():
    shared, before = failures.Failures(), failures.monotonic() - 1
    with pytest.raises(UnavailableError), shared.sharing(b"guest", "trust", before):
        raise UnavailableError("no answer", "")

    def is_tried(*asked):
        with suppress(UnavailableError), shared.sharing(*asked):
            return True
        return False

    assert not is_tried(b"guest", "trust", before)
    assert is_tried(b"guest", "trust", failures.monotonic())
    assert is_tried(b"other guest", "trust", before)


def test_a_new_model_stops_until_it_is_approved(site, guest):
    client = site.client()
    assert chat(client) == OLD
    guest.stop()
    new = site.boot(other_model(site))
    with pytest.raises(openai.PermissionDeniedError) as refused:
        chat(client)

    message = refused.value.body["message"]
    assert "- Model: acme/Test-1B\n  + Model: acme/Other" in message
    assert not new.engine.jobs
    approve(message)
    assert chat(client, "acme/Other") == NEW


@pytest.mark.parametrize("way", ["client", "proxy"])
def test_a_model_that_was_approved_ahead_loses_no_request(site, guest, way):
    client = getattr(site, way)()
    new, site.relay.target = site.boot(other_model(site)), guest.tenants
    otro("onboard", "--model", new.model_root_hash)

    # Each open stream holds its connection, so the next request goes where the relay says.
    held = []
    Gate(guest.engine, 2), Gate(new.engine, 2)
    for replica, expected in (guest, OLD), (new, NEW), (guest, OLD), (new, NEW):
        site.relay.target = replica.tenants
        assert chat(client) == expected
        ask = client.completions.create
        held.append(ask(model="", prompt="Hi", max_tokens=8000, stream=True))
        assert next(held[-1]).model == expected[0]

    assert [model.id for model in client.models.list()] == ["acme/Other"]
    with pytest.raises(openai.NotFoundError, match="Use 'acme/Other'"):
        chat(client, "acme/Test-1B")


def test_approvals_at_the_same_time_are_all_kept(site, guest):
    digests, folder = [f"{number:064x}" for number in range(4)], site.folder / "acme"
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda digest: commands.onboard(release=[digest]), digests))
    assert set(Profile.load(folder).releases) == {guest.release_digest, *digests}


def test_a_signer_alone_cannot_change_the_model(site, monkeypatch):
    signer, rehearsal = keys.create(site.folder / "signer.pem"), simulator.rehearsal
    first, second = site.boot(), site.boot(other_model(site))
    vouched = tuple(bytes.fromhex(replica.model_root_hash) for replica in (first, second))

    def signed_rehearsal(*arguments, **options):
        source, release = rehearsal(*arguments, **options)
        manifest = json.loads(release.manifest) | {"models": [root.hex() for root in vouched]}
        return source, SignedRelease(manifest=json.dumps(manifest).encode()).signed_by(signer)

    monkeypatch.setattr(simulator, "rehearsal", signed_rehearsal)
    otro("tenants", "add", "acme", site.keygen("acme"))
    new, old = site.boot(other_model(site)), site.boot()
    (policy := site.folder / "policy.toml").write_text(f'signers = ["{keys.public(signer)}"]')
    otro("onboard", site.relay.url, "--policy", policy, "--unsafe-allow-simulated")

    site.relay.target = new.tenants
    with pytest.raises(openai.PermissionDeniedError, match="not the model you onboarded with"):
        chat(site.client())
    site.relay.target = old.tenants
    otro("onboard", "--model", new.model_root_hash)
    assert chat(site.client()) == OLD
    site.relay.target = new.tenants
    assert chat(site.client()) == NEW
