"""Anthropic's Messages API, through its own SDK where that can say it."""

import anthropic
import pytest

from otro_client.apis import reply
from tests.apis.conftest import CITY, CONTEXT, call, events
from tests.service.servers import user

WEATHER = {"name": "weather", "description": "Now.", "input_schema": CITY}
THINKING = {"type": "enabled", "budget_tokens": 1024}
BODY = {"model": "default", "max_tokens": 200, "messages": user("Hi")}


def create(service, stream=False, **given):
    if not stream:
        return service.anthropic.messages.create(**BODY | given)
    with service.anthropic.messages.stream(**BODY | given) as streaming:
        return streaming.get_final_message()


def post(service, route="/v1/messages", **given):
    return service.http.post(route, json=BODY | given)


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_a_message(service, stream):
    message = create(service, stream, system="Be brief.")
    assert [(block.type, block.text) for block in message.content] == [("text", "Hello.")]
    assert (message.model, message.stop_reason) == ("acme/qwen3", "end_turn")
    usage = message.usage
    assert (usage.input_tokens, usage.output_tokens) == (len(service.engine.jobs[0].prompt), 3)
    assert service.prompt == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_gives_the_prompt_of_the_same_chat(service, stream, display):
    asked = {"tools": [WEATHER], "thinking": THINKING | {"display": display}}
    service.say(f"<think>\nLook.\n</think>\n\nOne moment.\n{call(city='Oslo')}\n{call(city='Rio')}")
    first = create(service, stream, **asked)
    thought, text, oslo, rio = first.content
    assert thought.thinking == ("Look." if display == "summarized" else "")
    assert (text.text, oslo.input, rio.input) == ("One moment.", {"city": "Oslo"}, {"city": "Rio"})
    assert first.stop_reason == "tool_use"

    results = [
        {"type": "tool_result", "tool_use_id": oslo.id, "content": "Rain"},
        {"type": "tool_result", "tool_use_id": rio.id, "content": "Down", "is_error": True},
    ]
    history = [*user("Hi"), {"role": "assistant", "content": first.content}, *user(results)]
    create(service, stream, messages=history, **asked)
    prompt = service.prompt

    function = {"name": "weather", "description": "Now.", "parameters": CITY}
    tools = [{"type": "function", "function": function}]
    chat = service.openai.chat.completions.create
    made = chat(model="", messages=user("Hi"), tools=tools).choices[0].message
    outputs = [
        {"role": "tool", "tool_call_id": made_call.id, "content": content}
        for made_call, content in zip(made.tool_calls, ["Rain", "Error: Down"], strict=True)
    ]
    chat(model="", messages=[*user("Hi"), made, *outputs], tools=tools)
    assert prompt == service.prompt
    assert "<think>\nLook.\n</think>" in prompt


def test_the_sdks_tool_runner_does_without_threads(service):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Now."""
        return f"Rain in {city}"

    service.engine.respond = lambda prompt: (
        "Wet." if "Rain in Oslo" in prompt else call(city="Oslo")
    )
    runner = service.anthropic.beta.messages.tool_runner(**BODY, tools=[weather])
    assert runner.until_done().content[0].text == "Wet."


def test_the_order_of_events(service):
    service.say(f"<think>a</think>b{call(city='Oslo')}")
    got = events(post(service, stream=True, tools=[WEATHER], thinking=THINKING))
    start, stop = "content_block_start", "content_block_stop"
    assert [event.get("delta", {}).get("type", event["type"]) for event in got] == [
        *("message_start", start, "thinking_delta", "signature_delta", stop),
        *(start, "text_delta", stop, start, "input_json_delta", stop),
        *("message_delta", "message_stop"),
    ]


def test_a_call_that_is_held_back_keeps_the_stream_alive(service, monkeypatch):
    monkeypatch.setattr(reply, "QUIET_SECONDS", 0)
    service.say(call(city="Oslo"))
    assert {"type": "ping"} in events(post(service, stream=True, tools=[WEATHER]))


@both_ways
@pytest.mark.parametrize(
    ("script", "text", "reason", "matched"),
    [
        ("one two END three", "one two ", "stop_sequence", "END"),
        ("one\n\nHuman: two END", "one", "stop_sequence", "\n\nHuman:"),
        ("one two EN", "one two EN", "end_turn", None),
    ],
)
def test_it_says_which_stop_sequence_matched(service, stream, script, text, reason, matched):
    service.say(script)
    message = create(service, stream, stop_sequences=["END", "\n\nHuman:"])
    assert (message.content[0].text, message.stop_reason) == (text, reason)
    assert message.stop_sequence == matched


def test_hidden_lengths_leave_the_reasons_for_the_end_as_they_are(service):
    service.say("one two END three")
    hidden = {"hide_lengths": True, "stop_sequences": ["STOP", "END"]}
    assert post(service, **hidden).json()["stop_sequence"] == "END"
    assert post(service, **hidden, max_tokens=2).json()["stop_reason"] == "max_tokens"
    service.say("one two")
    assert post(service, **hidden, max_tokens=CONTEXT - 1).json()["stop_reason"] == "end_turn"
    fixed = post(service, hide_lengths={"answer": "fixed"}, max_tokens=CONTEXT - 1)
    assert fixed.json()["error"]["code"] == "context_length_exceeded"


def test_a_last_message_of_the_assistant_is_continued(service):
    service.say(" Oslo.")
    message = create(service, messages=[*user("Where?"), {"role": "assistant", "content": "In"}])
    assert service.prompt.endswith("In")
    assert message.content[0].text == " Oslo."


def test_max_tokens_is_only_a_ceiling(service):
    service.say("one two three four five six seven eight nine ten " * 3)
    assert create(service, max_tokens=2).stop_reason == "max_tokens"
    for too_many in CONTEXT - 1, 64000:
        assert post(service, max_tokens=too_many).json()["stop_reason"] == "end_turn"
    full = post(service, messages=user("1" * (CONTEXT - 20))).json()
    assert full["stop_reason"] == "model_context_window_exceeded"
    assert full["usage"]["input_tokens"] + full["usage"]["output_tokens"] == CONTEXT
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(service, messages=user("1" * CONTEXT))


def test_an_empty_answer_and_a_broken_string_are_accepted_as_history(service):
    for script in "", call(city="\ud800"):
        service.say(script)
        content = post(service, tools=[WEATHER]).json()["content"]
        assert len(content) == 1
        history = [*user("Hi"), {"role": "assistant", "content": content}, *user("And?")]
        assert post(service, messages=history, tools=[WEATHER]).status_code == 200


def test_counted_tokens_are_those_of_the_message(service):
    asked = {"model": "default", "messages": user("Hi"), "system": "Be brief.", "tools": [WEATHER]}
    counted = service.anthropic.messages.count_tokens(**asked).input_tokens
    assert counted == create(service, **asked).usage.input_tokens > 50


def test_a_request_in_the_form_of_claude_code(service):
    marked = {"cache_control": {"type": "ephemeral"}}
    searched = {"type": "tool_use", "id": "t", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "withdrawn"}}
    body = BODY | {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2;"},
            {"type": "text", "text": "Be brief.", **marked},
        ],
        "messages": [
            *user([{"type": "text", "text": "Hi", **marked}]),
            {"role": "system", "content": "Passing.", "clear_at": "next_user_message"},
            {
                "role": "assistant",
                "content": [{"type": "redacted_thinking", "data": "?"}, searched],
            },
            *user([{"type": "tool_result", "tool_use_id": "t", "content": found, **marked}]),
            {"role": "system", "content": [removal], "output_config": {"effort": "low"}},
            {"role": "system", "content": [{"type": "text", "text": "On Linux.", **marked}]},
        ],
        "tools": [WEATHER | {"defer_loading": True}, WEATHER | {"name": "withdrawn"}],
        "metadata": {"user_id": "device"},
        "max_tokens": 64000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "stream": True,
    }
    headers = {"anthropic-beta": "claude-code-20250219,effort-2025-11-24", "x-api-key": "any"}
    got = events(service.http.post("/v1/messages?beta=true", json=body, headers=headers))
    assert got[-1] == {"type": "message_stop"}
    assert all(text in service.prompt for text in ("Be brief.", "On Linux.", "call weather"))
    assert not any(text in service.prompt for text in ("billing", "Passing", "withdrawn", "device"))


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"container": "c"}, "'container'"),
        ({"max_tokens": None}, "'max_tokens' is required"),
        ({"messages": user([IMAGE])}, "'messages[0].content[0]': the type 'image'"),
        ({"messages": user([{"type": "thinking", "thinking": ""}])}, "belongs in a message of"),
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "web_search_20250305"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "x"}}, "'tool_choice'"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"stop_sequences": ["x" * 257]}, "'stop_sequences'"),
    ],
)
def test_refusals_name_the_parameter(service, given, named):
    response = post(service, stream=True, **given)
    assert (response.status_code, response.json()["type"]) == (400, "error")
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert named in response.json()["error"]["message"]
    assert not service.engine.jobs


def test_errors_and_models_have_anthropics_form(service):
    with pytest.raises(anthropic.NotFoundError) as raised:
        create(service, model="claude-opus-5")
    assert raised.value.body["error"]["type"] == "not_found_error"
    (model,) = service.anthropic.models.list()
    assert (model.id, model.max_input_tokens) == ("acme/qwen3", CONTEXT)

    service.say("word " * 5000)
    stream = service.anthropic.messages.create(**BODY | {"max_tokens": 5000}, stream=True)
    next(stream)
    service.engine.close()
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(stream)
