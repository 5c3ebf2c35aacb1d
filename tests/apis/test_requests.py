"""Requests as stock clients send them with their default settings, which release 0.1.0 refused."""

import json
from pathlib import Path

import pytest

from tests.apis.conftest import call

*REQUESTS, STOPPED = map(
    json.loads, Path(__file__).with_name("requests.jsonl").read_text().splitlines()
)
OSLO = {"city": "Oslo", "population": 700000}


def expectation(body):
    """What the model is to say, and what the client must then find in the answer."""
    if body.get("tools") and body.get("tool_choice") != "none" and len(body["messages"]) == 1:
        function = body["tools"][0]["function"]
        arguments = {name: OSLO[name] for name in function["parameters"]["properties"]}
        made = {"name": function["name"], "arguments": json.dumps(arguments)}
        return call(function["name"], **arguments), made
    text = json.dumps(OSLO) if "response_format" in body else "Hello"
    return text, text


def found_in(route, response):
    if response.headers["content-type"].startswith("text/event-stream"):
        chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line[6:7] == "{"]
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        (made,) = [made for delta in deltas for made in delta.get("tool_calls", [])]
        return made["function"]
    answer = response.json()
    if route == "/v1/responses":
        return answer["output"][0]["content"][0]["text"]
    if route == "/v1/messages":
        return answer["content"][0]["text"]
    message = answer["choices"][0]["message"]
    return message["content"] or message["tool_calls"][0]["function"]


@pytest.mark.parametrize("asked", REQUESTS, ids=lambda asked: asked["client"])
def test_a_request_gets_its_result(service_of, asked):
    service, route, body = service_of(asked["model"]), asked["route"], asked["body"]
    script, expected = expectation(body)
    service.say(script)
    response = service.http.post(route, json=body)
    assert response.status_code == 200, response.text
    if route == "/v1/messages/count_tokens":
        assert response.json() == {"input_tokens": 15}
    elif route == "/tokenize":
        assert response.json()["tokens"] == service.engine.reference.encode(body["prompt"]).ids
    elif route == "/v1/embeddings":
        assert len(response.json()["data"]) == 1
    elif route == "/v1/completions":
        prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
        texts = [choice["text"] for choice in response.json()["choices"]]
        assert [text.endswith("Hello") for text in texts] == [body["max_tokens"] > 0] * len(prompts)
    else:
        assert found_in(route, response) == expected


def test_a_control_token_stops_an_answer(service):
    service.say(STOPPED["body"]["prompt"])
    (choice,) = service.http.post(STOPPED["route"], json=STOPPED["body"]).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("one two", "stop")
