"""OpenAI's Responses API, through its own SDK where that can say it."""

import openai
import pytest

from otro_client.apis.responses import store
from tests.apis.conftest import CITY, call, events
from tests.service.servers import user

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
BODY = {"model": "default", "input": "Hi"}
LOOKING = f"<think>\nLook.\n</think>\n\nOne moment.\n{call(city='Oslo')}"


def create(service, stream=False, **given):
    if not stream:
        return service.openai.responses.create(**BODY | given)
    with service.openai.responses.stream(**BODY | given) as streaming:
        return streaming.get_final_response()


def post(service, **given):
    return service.http.post("/v1/responses", json=BODY | given)


def result(call_id, kind="function_call_output"):
    return {"type": kind, "call_id": call_id, "output": "Rain"}


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_a_response(service, stream):
    service.say("<think>\nHm, so.\n</think>\n\nHello.")
    response = create(service, stream, instructions="Be brief.", metadata={"a": "b"})
    assert (response.output_text, response.status) == ("Hello.", "completed")
    assert (response.output[0].content[0].text, response.metadata) == ("Hm, so.", {"a": "b"})
    usage, length = response.usage, len(service.engine.jobs[0].prompt)
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (
        length,
        12,
        length + 12,
    )
    assert usage.output_tokens_details.reasoning_tokens == 7
    assert service.prompt == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@both_ways
@pytest.mark.parametrize("reasoning", [{}, {"summary": "auto"}])
def test_every_form_of_a_history_gives_the_prompt_of_the_same_chat(service, stream, reasoning):
    service.say(LOOKING)
    function = {"name": "weather", "parameters": CITY, "strict": False}
    tools = [{"type": "function", "function": function}]
    chat = service.openai.chat.completions.create
    made = chat(model="", messages=user("Hi"), tools=tools).choices[0].message
    output = {"role": "tool", "tool_call_id": made.tool_calls[0].id, "content": "Rain"}
    chat(model="", messages=[*user("Hi"), made, output], tools=tools)
    expected = service.prompt
    assert "<think>\nLook.\n</think>" in expected

    asked = {"tools": [WEATHER], "reasoning": reasoning}
    first = create(service, stream, include=["reasoning.encrypted_content"], **asked)
    thought, text, made = first.output
    assert (made.name, made.arguments) == ("weather", '{"city": "Oslo"}')
    packed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    foreign = thought.to_dict() | {"encrypted_content": "gAAAA"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for items in first.output, [packed, text, made], [foreign, text, made], references:
        create(service, input=[*user("Hi"), *items, result(made.call_id)], **asked)
        assert service.prompt == expected
    second = create(service, input=[result(made.call_id)], previous_response_id=first.id, **asked)
    assert service.prompt == expected
    create(service, input=[result("next")], previous_response_id=second.id, **asked)
    assert service.prompt.startswith(expected + "<think>\nLook.")


def test_the_order_of_events(service):
    service.say(f"<think>a</think>b{call(city='Oslo')}")
    got = events(post(service, stream=True, tools=[WEATHER]))
    assert [event["sequence_number"] for event in got] == [*range(len(got))]

    def text(name):
        return ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]

    arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
    assert [event["type"].removeprefix("response.") for event in got] == [
        *("created", "in_progress"),
        *(
            name
            for inner in (text("reasoning_text"), text("output_text"), arguments)
            for name in ("output_item.added", *inner, "output_item.done")
        ),
        "completed",
    ]
    done = [event["item"] for event in got if event["type"] == "response.output_item.done"]
    assert done == got[-1]["response"]["output"]


def test_an_answer_that_is_cut_short(service):
    service.say("one two three")
    last = events(post(service, stream=True, max_output_tokens=2, top_logprobs=1))[-1]
    response = last["response"]
    assert (last["type"], response["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    (message,) = response["output"]
    assert message["status"] == "incomplete"
    assert [entry["token"] for entry in message["content"][0]["logprobs"]] == ["one", " two"]


def test_counted_tokens_are_those_of_the_response(service):
    counted = service.openai.responses.input_tokens.count(**BODY, tools=[WEATHER]).input_tokens
    assert counted == create(service, tools=[WEATHER]).usage.input_tokens > 50


def test_stored_responses_can_be_read_and_deleted(service):
    kept, unkept = create(service, instructions="Only now."), create(service, store=False)
    assert service.openai.responses.retrieve(kept.id) == kept
    create(service, input="More", previous_response_id=kept.id)
    assert "Hello." in service.prompt
    assert "Only now." not in service.prompt
    service.openai.responses.delete(kept.id)
    for gone in kept, unkept:
        with pytest.raises(openai.NotFoundError):
            service.openai.responses.retrieve(gone.id)
        with pytest.raises(openai.BadRequestError, match="not stored here"):
            create(service, previous_response_id=gone.id)
        with pytest.raises(openai.NotFoundError):
            create(service, input=[{"id": gone.output[0].id}])


def test_the_store_drops_what_was_used_longest_ago(service, monkeypatch):
    monkeypatch.setattr(store, "MAX_STORED_BYTES", 15_000)
    first, second = (create(service, input="word " * 1000).id for _ in range(2))
    service.openai.responses.retrieve(first)
    third = create(service, input="word " * 1000).id
    found = [service.http.get(f"/v1/responses/{id_}").status_code for id_ in (first, second, third)]
    assert found == [200, 404, 200]


def test_references_cannot_multiply_a_history_past_the_limit(service, monkeypatch):
    monkeypatch.setattr(store, "MAX_BODY_BYTES", 1000)
    references = [{"id": create(service).output[0].id}] * 10
    assert post(service, input=references).json()["error"]["code"] == "context_length_exceeded"


def test_requests_in_the_form_of_codex(service):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    patch = {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar}
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}

    def namespace(name, *tools):
        return {"type": "namespace", "name": name, "description": "", "tools": tools}

    added = [namespace("functions", patch), namespace("sky", WEATHER)]
    history = [
        {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": added},
        {"type": "message", "id": "m", "role": "developer", "content": "Be brief."},
        *user([{"type": "input_text", "text": "In /src."}]),
        *user([{"type": "input_text", "text": "Hi"}]),
    ]
    asked = {
        "tools": [search, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "reasoning": {"effort": "low", "summary": "auto", "context": "all_turns"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": "1"},
    }
    calls = call("apply_patch", input="*** A\n"), call("sky__weather", city="Oslo")
    service.say("\n".join([*calls, call("tool_search", query="moon")]))
    edit, look, find = output = events(post(service, input=history, stream=True, **asked))[-1][
        "response"
    ]["output"]
    assert (edit["type"], edit["input"]) == ("custom_tool_call", "*** A\n")
    assert (look["type"], look["namespace"], look["name"]) == ("function_call", "sky", "weather")
    assert (find["type"], find["arguments"]) == ("tool_search_call", {"query": "moon"})
    assert "start: PATCH" in service.prompt
    assert "web_search" not in service.prompt

    found = [namespace("moon", WEATHER | {"defer_loading": True})]
    history += [
        *output,
        result(edit["call_id"], "custom_tool_call_output"),
        result(look["call_id"]),
    ]
    history.append({"type": "tool_search_output", "call_id": find["call_id"], "tools": found})
    second = post(service, input=history, **asked | {"store": True}).json()
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > 0
    assert all(text in service.prompt for text in (*calls, '"name": "moon__weather"'))
    before = service.prompt
    assert post(service, previous_response_id=second["id"], **asked).status_code == 200
    assert service.prompt.startswith(before)


@pytest.mark.parametrize(
    ("given", "param", "named"),
    [
        ({"background": True}, "background", "'background'"),
        ({"conversation": "conv_1"}, "conversation", "'conversation'"),
        ({"input": None}, "input", "required"),
        ({"input": user([{"type": "input_image"}])}, "input[0].content[0]", "'input_image'"),
        ({"input": [{"type": "compaction"}]}, "input[0]", "'compaction'"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "'web_search'"),
        ({"tools": [{"type": "file_search"}]}, "tools[0]", "'file_search'"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "'tool_choice'"),
        ({"tool_choice": "required"}, "tool_choice", "'tool_choice'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
    ],
)
def test_refusals_name_the_parameter(service, given, param, named):
    response = post(service, stream=True, **given)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert named in response.json()["error"]["message"]
    assert not service.engine.jobs


def test_a_stream_that_breaks_ends_with_an_error_and_is_not_stored(service):
    service.say("word " * 5000)
    stream = service.openai.responses.create(**BODY, stream=True)
    begun = next(stream).response
    service.engine.close()
    with pytest.raises(openai.APIError, match="engine has failed"):
        list(stream)
    assert service.http.get(f"/v1/responses/{begun.id}").status_code == 404
