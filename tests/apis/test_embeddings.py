"""/v1/embeddings through the attested proxy, with vectors that the scripted engine makes up."""

import numpy as np
import pytest

from tests.apis.conftest import CONTEXT
from tests.apis.test_tokens import post, tickets  # noqa: F401

ROUTE = "/v1/embeddings"


def vectors(service, given, **options):
    answer = service.openai.embeddings.create(model="default", input=given, **options)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data])


@pytest.fixture
def service(service_of, monkeypatch):
    service = service_of("qwen3")
    # The SDK asks for base64, which its own types don't allow.
    monkeypatch.setattr(service.openai, "_strict_response_validation", False)
    return service


def test_texts_ids_and_both_encodings_agree(service):
    texts = ["red apples", "long " * 99, "green apples", "患者"]
    ids = [service.engine.reference.encode(text).ids for text in texts]
    batch = vectors(service, texts)
    assert np.array_equal(batch, vectors(service, ids, encoding_format="float"))
    assert np.array_equal(batch, [vectors(service, text)[0] for text in texts])
    assert np.array_equal(batch[:1], vectors(service, ids[0]))
    assert (batch @ batch[0]).round(1).tolist() == pytest.approx([1, 0, 0.5, 0], abs=0.11)
    short = vectors(service, texts, dimensions=8)
    assert short == pytest.approx(batch[:, :8] / np.linalg.norm(batch[:, :8], axis=1)[:, None])
    assert "made up" in post(service, ROUTE, input="a")["warning"]


def test_a_large_batch_takes_few_requests_and_is_charged_its_tokens(service, tickets):  # noqa: F811
    texts = [f"page {number}" for number in range(300)]
    usage = post(service, ROUTE, input=texts, dimensions=1)["usage"]
    tokens = sum(len(service.engine.reference.encode(text).ids) for text in texts)
    assert usage == {"prompt_tokens": tokens, "total_tokens": tokens}
    assert sorted(ticket.envelope.embed for ticket in tickets) == [44, 128, 128]
    assert tickets[0].quota.usage.prompt_tokens == tickets[0].before.prompt_tokens + tokens


def test_an_input_past_the_context_costs_no_tokens_or_is_cut_if_asked(service, tickets):  # noqa: F811
    long = [[5] * (CONTEXT + 1)]
    assert post(service, ROUTE, 400, input=long)["error"]["code"] == "context_length_exceeded"
    assert tickets[0].quota.usage.prompt_tokens == tickets[0].before.prompt_tokens
    cut = post(service, ROUTE, input="one two three", truncate_prompt_tokens=2)
    assert cut == post(service, ROUTE, input="one two")


@pytest.mark.parametrize(
    ("status", "body"),
    [
        *((400, {"input": given}) for given in ([], [[]], "", ["a", [1]], [2**30], ["a"] * 2049)),
        (400, {"dimensions": 5000}),
        (400, {"prompt_name": "query"}),
        (400, {"truncate_prompt_tokens": 0}),
        (400, {"encoding_format": "int8"}),
        (501, {"hide_lengths": True}),
    ],
)
def test_a_refusal_names_its_parameter(service, status, body):
    assert [post(service, ROUTE, status, **{"input": "a"} | body)["error"]["param"]] == [*body]


def test_a_text_limit_admits_a_request_whole_and_the_next_waits(service, tickets):  # noqa: F811
    post(service, ROUTE, input="a")
    size = (text := tickets.pop().quota.text).size
    text.resize(60_000)
    try:
        text.charge(text.charge(0) - 300)
        answer = post(service, ROUTE, input=["a", "b", "c", "d " * 200], dimensions=1)
    finally:
        text.resize(size)
    assert len(answer["data"]) == 4


def test_a_chat_model_is_sent_no_text(service, tickets, monkeypatch):  # noqa: F811
    monkeypatch.setattr(service.engine, "embedding", None)
    with service.another_proxy() as client:
        error = client.post(ROUTE, json={"input": "a"}).json()["error"]
    assert (error["code"], tickets) == ("unsupported_by_model", [])
