"""The rule for parameters, in all three APIs."""

import json
import random

import pytest

from tests.apis.conftest import CITY, call
from tests.service.servers import user

MARKED = {"cache_control": {"type": "ephemeral"}}
FUNCTION = {"name": "weather", "parameters": CITY}
MADE = {"name": "weather", "arguments": '{"city": "Oslo"}'}
BODIES = {
    "/v1/chat/completions": {
        "messages": [
            *user([{"type": "text", "text": "Hi"}]),
            {"role": "assistant", "tool_calls": [{"id": "c", "function": MADE}]},
            {"role": "tool", "tool_call_id": "c", "content": "Rain"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
    },
    "/v1/responses": {
        "input": [
            *user([{"type": "input_text", "text": "Hi"}]),
            {"type": "function_call", "call_id": "c", **MADE},
            {"type": "function_call_output", "call_id": "c", "output": "Rain"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
    },
    "/v1/messages": {
        "messages": [
            *user([{"type": "text", "text": "Hi"}]),
            {
                "role": "assistant",
                "content": [
                    {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}}
                ],
            },
            *user([{"type": "tool_result", "tool_use_id": "c", "content": "Rain"}]),
        ],
        "tools": [{"name": "weather", "input_schema": CITY}],
        "thinking": {"type": "adaptive"},
        "max_tokens": 100,
    },
}
_OPENAI = {"service_tier": "flex", "prompt_cache_retention": "24h", "user": "u", "metadata": {}}
HINTS = {
    "/v1/chat/completions": _OPENAI | {"verbosity": "low", "reasoning_effort": "xhigh"},
    "/v1/responses": _OPENAI | {"text": {"verbosity": "low"}, "reasoning": {"effort": "minimal"}},
    "/v1/messages": {"service_tier": "auto", "output_config": {"effort": "max"}, **MARKED},
}
each_api = pytest.mark.parametrize("route", BODIES)


def places(value):
    """Each container in a body, with one of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_one_conversation_is_one_prompt_whatever_the_api_or_its_hints(service):
    for route, body in BODIES.items():
        marked = json.loads(json.dumps(body).replace('"Hi"', f'"Hi", {json.dumps(MARKED)[1:-1]}'))
        for given in body, marked | HINTS[route]:
            assert service.http.post(route, json=given).status_code == 200
    assert len({service.engine.text_of(job) for job in service.engine.jobs}) == 1


@each_api
def test_what_is_unknown_is_refused_by_name(service, route):
    error = service.http.post(route, json=BODIES[route] | {"frobnicate": 1}).json()["error"]
    assert (error["param"], error["code"]) == ("frobnicate", "unsupported_parameter")


@each_api
def test_our_own_parameters_are_done(service, route):
    own = {"seed": 5, "top_k": 3, "chat_template_kwargs": {"enable_thinking": False}}
    own |= {"hide_lengths": False, "unsafe_structured_output": True}
    assert service.http.post(route, json=BODIES[route] | own).status_code == 200
    (job,) = service.engine.jobs
    assert (job.sampling.seed, job.sampling.top_k) == (5, 3)
    assert service.prompt.endswith("</think>\n\n")


@each_api
def test_a_wrong_value_anywhere_is_never_the_servers_error(service, route):
    service.say(call(city="Oslo"))
    choose = random.Random(route).choice
    for _ in range(60):
        body = json.loads(json.dumps(BODIES[route] | HINTS[route]))
        container, key = choose([*places(body)])
        container[key] = choose([None, 0, "", "x", [], [[]], {}, {"type": []}, {"type": "x"}, True])
        response = service.http.post(route, json=body)
        assert response.status_code in (200, 400), (body, response.text)


def test_a_404_names_the_route_and_those_that_exist(service):
    message = service.http.post("/chat/completions").json()["error"]["message"]
    assert message.startswith("There is no route POST /chat/completions.")
    assert all(f"POST {route}," in message for route in BODIES)
    assert service.http.get("/v1/responses").status_code == 405


SCHEMA = {"type": "json_schema", "schema": CITY}
TYPED = {
    "/v1/chat/completions": {
        "response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}
    },
    "/v1/responses": {"text": {"format": SCHEMA}},
    "/v1/messages": {"output_config": {"format": SCHEMA}},
}
FORCED = {
    "/v1/chat/completions": {"type": "function", "function": {"name": "weather"}},
    "/v1/responses": {"type": "function", "name": "weather"},
    "/v1/messages": {"type": "tool", "name": "weather"},
}


def test_a_schema_or_a_forced_call_is_one_grammar_whatever_the_api(service):
    service.say(call(city="Oslo"))
    for route, body in BODIES.items():
        for more in TYPED[route], {"tool_choice": FORCED[route]}:
            assert service.http.post(route, json=body | more).status_code == 200
    grammars = [job.grammar for job in service.engine.jobs]
    assert grammars == grammars[:2] * 3
    assert len({b"", *grammars}) == 3


@pytest.mark.parametrize(
    ("route", "param"),
    [*zip(BODIES, ["response_format", "text.format", "output_config.format"], strict=True)],
)
def test_a_wrong_schema_is_refused_under_the_apis_own_name(service, route, param):
    wrong = json.loads(json.dumps(TYPED[route]).replace('"string"', '"strung"'))
    error = service.http.post(route, json=BODIES[route] | wrong).json()["error"]
    assert (error["param"], error["code"]) == (param, "invalid_schema")


@each_api
def test_lengths_are_hidden_by_a_request_or_by_default(service, route):
    body = BODIES[route] | {"prompt_cache_key": "as Codex sends one"}
    usage = service.http.post(route, json=BODIES[route]).json()["usage"]
    with service.another_proxy(hide_lengths=True) as hiding:
        for http, more in (service.http, {"hide_lengths": True}), (hiding, {}):
            assert http.post(route, json=body | more).json()["usage"] == usage
        assert hiding.post(route, json=body | {"hide_lengths": False}).status_code == 400
    assert [len(job.prompt) % 64 == 0 for job in service.engine.jobs] == [False, True, True]
