"""The guest's routes, as someone who sees only sizes on the connection would see them."""

import json
import socket
from dataclasses import replace

import httpx
import pytest

from otro_client.apis.parameters import CompletionParameters
from otro_client.apis.prompts import Prompts
from otro_protocol import wire
from otro_protocol.http.server import listen, serving
from otro_service.routes.common import create_guest
from tests.service.servers import in_thread


@pytest.fixture(scope="module")
def guest(shared_service):
    with in_thread(serving(create_guest(shared_service.pipeline), listen())) as url:
        yield httpx.URL(url)


def request(model, **body):
    (padded,) = Prompts(model.card).completion(
        CompletionParameters.parse(json.dumps(body).encode())
    )
    return padded


def write_sizes(guest, padded):
    """Each write of the guest is one HTTP chunk."""
    body = padded.pack()
    head = f"POST {wire.GENERATE_ROUTE} HTTP/1.1\r\nHost: guest\r\nContent-Length: {len(body)}\r\n"
    with socket.create_connection((guest.host, guest.port), 60) as client:
        client.sendall(f"{head}Content-Type: {wire.MEDIA_TYPE}\r\n\r\n".encode() + body)
        answer, sizes = client.makefile("rb"), []
        while answer.readline().strip():
            pass
        while size := int(answer.readline(), 16):
            sizes.append(size)
            answer.read(size + 2)
    return sizes


@pytest.mark.parametrize("options", [{}, {"stop": "never"}, {"logprobs": 3}])
def test_answers_with_equal_token_counts_have_equal_writes(paced, guest, model, reference, options):
    longest = reference.token_to_id(max(reference.get_vocab(), key=len))
    scripts = [[longest] * 4, reference.encode("🦩🦩").ids[:4], reference.encode("a.b").ids]
    observed = []
    for script in scripts:  # The last one ends with an end-of-sequence token.
        paced.engine.script = script
        observed.append(write_sizes(guest, request(model, prompt="Hi", max_tokens=4, **options)))

    frame = observed[0][1]
    assert observed == [[wire.AnswerHead.SIZE] + [frame] * 5] * len(scripts)


def test_the_guest_refuses_what_no_gateway_would_send(guest, model):
    def send(content, media_type=wire.MEDIA_TYPE):
        url, headers = guest.join(wire.GENERATE_ROUTE), {"content-type": media_type}
        response = httpx.post(url, content=content, headers=headers, trust_env=False, timeout=60)
        assert "canary" not in response.text
        return response.status_code, response.json()["error"]["code"]

    good = request(model, prompt="canary", logit_bias={"5": 1})
    assert send(good.pack(), "text/plain") == (415, "malformed_request")
    assert send(good.pack()[:-1]) == (400, "malformed_request")
    assert send(replace(good, prompt=wire.pad(b"canary\xc3")).pack()) == (400, "text_refused")
    not_a_number = wire.BIAS.pack(5, float("nan"))
    assert send(replace(good, biases=not_a_number).pack()) == (400, "invalid_value")
