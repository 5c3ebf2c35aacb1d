"""From messages to the ids that the engine gets, against transformers and tokenizers."""

import json
from types import SimpleNamespace

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from otro import SecretText, Tokenizer
from otro_client.templates.template import ChatTemplate
from otro_protocol import wire
from otro_service.model import read_model
from tests.data import data_path
from tests.gateway.conversations import FAMILIES, conversations, render_as_transformers


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tokenizer_folder):
    folder = tokenizer_folder(request.param)
    card = read_model(folder, request.param, 4096).card
    with Tokenizer.from_pretrained(folder) as tokenizer:
        yield SimpleNamespace(
            card=card,
            template=ChatTemplate(card.chat_templates["default"], card),
            tokenizer=tokenizer,
            reference=tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
        )


def encode(family, rendering):
    padded = wire.pad(rendering.text.encode())
    text = SecretText(padded, rendering.bitmap(len(padded)))
    return family.tokenizer.encode_secret(text, add_special_tokens=False).reveal()


def draw_conversation(family, data, hostile):
    return data.draw(conversations(family.card, "tools" in family.template.variables, hostile))


def test_vectors(family):
    vectors = map(json.loads, data_path("vectors/chat.generated.jsonl").read_text().splitlines())
    vectors = [vector for vector in vectors if vector["family"] == family.card.name]
    assert vectors
    for vector in vectors:
        rendering = family.template.render(
            vector["messages"], add_generation_prompt=vector["add_generation_prompt"]
        )
        assert (rendering.text, encode(family, rendering)) == (vector["text"], vector["ids"])


@settings(max_examples=30)
@given(data=st.data())
def test_ids_equal_the_references(family, data):
    messages, tools = draw_conversation(family, data, hostile=False)
    text = render_as_transformers(family.template.source, family.card, messages, tools)
    expected = family.reference.encode(text, add_special_tokens=False).ids
    assert encode(family, family.template.render(messages, tools)) == expected


@settings(max_examples=30)
@given(data=st.data())
def test_the_only_control_ids_are_the_templates(family, data):
    rendering = family.template.render(*draw_conversation(family, data, hostile=True))
    tokens = map(family.reference.id_to_token, encode(family, rendering))
    assert [token for token in tokens if token in family.card.control_tokens] == [
        rendering.text[start:end] for start, end in rendering.controls
    ]
