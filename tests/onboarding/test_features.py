"""Peers of different releases, with a later one played by subclasses of today's messages."""

import json
from dataclasses import replace
from typing import Annotated
from unittest.mock import AsyncMock

import openai
import pytest
from pydantic import ValidationError

from otro_client.requests.composer import Composer
from otro_client.session.guest import read_card
from otro_protocol import features, onboarding, wire
from otro_protocol.features import Needs
from otro_service.inference.pipeline import Pipeline
from tests.gateway.test_template import CARD
from tests.onboarding.site import complete, otro


class LaterSampling(wire.Sampling):
    typical_p: Annotated[float, Needs("typical")] = 1.0


class LaterEnvelope(wire.Envelope):
    hidden: Annotated[bool, Needs("hiding")] = False
    sampling: LaterSampling = LaterSampling()


class LaterCard(wire.ModelCard):
    languages: Annotated[tuple[str, ...], Needs("features")] = ()


def test_a_later_field_is_sent_only_if_it_is_used():
    def packed(**fields):
        envelope = LaterEnvelope(prompt_kind="text", prompt_size=256, **fields)
        return features.relied_on(envelope), wire.Request(envelope, wire.pad(b"Hi")).pack()

    relied_on, data = packed()
    assert not relied_on
    assert wire.Request.unpack(data).pack() == data
    for fields, feature in (
        ({"hidden": True}, "hiding"),
        ({"sampling": {"typical_p": 0}}, "typical"),
    ):
        relied_on, data = packed(**fields)
        assert relied_on == {feature}
        with pytest.raises(wire.ApiError, match="invalid envelope"):
            wire.Request.unpack(data)


def test_no_prompt_goes_to_a_guest_that_lacks_a_feature(site, guest, monkeypatch):
    completion = Composer.completion

    def hiding(*arguments):
        padded = (composed := completion(*arguments)).request
        envelope = LaterEnvelope(**padded.envelope.model_dump(), hidden=True)
        return replace(composed, request=replace(padded, envelope=envelope))

    client = site.client()
    complete(client)
    site.relay.sent.clear()
    monkeypatch.setattr(Composer, "completion", hiding)
    with pytest.raises(openai.APIStatusError, match="lacks: hiding") as refused:
        complete(client, "secret " * 1000)
    assert (refused.value.status_code, refused.value.code) == (501, "unsupported_by_guest")
    assert len(site.relay.sent) < 1000

    monkeypatch.setattr(Pipeline, "features", AsyncMock(return_value=("hiding",)))
    monkeypatch.setattr(wire.Envelope, "model_validate_json", LaterEnvelope.model_validate_json)
    assert complete(site.client()) == "HiHi"


def test_a_guest_tells_more_only_to_a_client_that_asks(site):
    card = LaterCard(**site.model.card.model_dump(), languages=["fr"])
    site.boot(replace(site.model, card=card))
    site.admit("acme")
    by_hand, acme = site.by_hand(), site.folder / "acme"

    def told(**headers):
        session = by_hand.call(onboarding.SESSION_ROUTE, by_hand.proof(acme), **headers).json()
        headers["authorization"] = f"Bearer {session['token']}"
        card = by_hand.call(wire.MODEL_ROUTE, method="GET", **headers).json()
        return session.get("features"), card.get("languages")

    assert told() == (None, None)
    listed, languages = told(otro_features="unheard-of, features")
    assert (sorted(listed), languages) == (sorted(features.Feature), ["fr"])
    assert complete(site.client()) == "HiHi"
    assert "heartbeat" in json.loads(otro("onboard", "--json").stdout)["features"]


def test_unknown_fields_are_ignored_at_any_depth_but_not_a_new_version():
    card = CARD.model_dump() | {"new": 1}
    card["sampling"]["new"] = 1
    assert read_card(json.dumps(card)) == CARD
    with pytest.raises(wire.ApiError, match="Update this client"):
        read_card(json.dumps(card | {"version": 2}))

    session = {"token": "00", "seconds": 1, "tenant": "a", "limits": {"new": 1}, "new": 1}
    assert onboarding.Session.model_validate_json(json.dumps(session)).tenant == "a"
    with pytest.raises(ValidationError):
        onboarding.Session.model_validate_json(json.dumps(session | {"version": 2}))


def test_a_frame_of_an_unknown_kind_fails_the_answer():
    head = wire.AnswerHead(4, 4, 0, 1)
    with pytest.raises(wire.ApiError, match="unknown kind 99"):
        head.unpack_frame(head.pack_frame(wire.Frame(99)))
