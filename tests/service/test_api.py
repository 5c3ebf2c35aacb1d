"""The stock client against both halves and the real tokenizer, with a scripted engine."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import pytest

from otro_protocol import wire
from tests.service.servers import service, user

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
STRICT = {"type": "function", "function": {"name": "f", "strict": True}}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'


def chat(paced, messages=None, **parameters):
    return paced.client.chat.completions.create(
        model="acme/Test-1B", messages=messages or user("Hi"), **parameters
    )


def complete(paced, prompt, **parameters):
    return paced.client.completions.create(model="acme/Test-1B", prompt=prompt, **parameters)


def test_models(paced):
    assert [model.id for model in paced.client.models.list()] == ["acme/Test-1B"]
    for name in "acme/Test-1B", "test-1b", "default":
        assert paced.client.models.retrieve(name).id == "acme/Test-1B"
    with pytest.raises(openai.NotFoundError, match="Use 'acme/Test-1B'"):
        paced.client.chat.completions.create(model="gpt-4o", messages=user("Hi"))


def test_a_chat_whole_and_streamed(paced, reference):
    paced.engine.say(text := "Grüße, 世界 😀\u2028done")
    whole = chat(paced)
    *chunks, last = chat(paced, stream=True, stream_options={"include_usage": True})

    prompt = reference.encode("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n").ids
    assert paced.engine.jobs[0].prompt.reveal() == prompt
    assert whole.choices[0].message.content == text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.prompt_tokens == len(prompt)
    assert whole.usage.completion_tokens == len(paced.engine.script) + 1


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_the_token_limit(paced, name):
    paced.engine.say("one two three")
    (choice,) = chat(paced, **{name: 2}).choices
    assert (choice.message.content, choice.finish_reason) == ("one two", "length")


@pytest.mark.parametrize(
    ("stop", "text", "finish"),
    [
        ("o thr", "one tw", "stop"),
        (["five", "x" * 200, "ee"], "one two thr", "stop"),
        ("four five", "one two three four", "length"),
    ],
)
def test_stop_strings(paced, stop, text, finish):
    paced.engine.say("one two three four five")
    (choice,) = chat(paced, stop=stop, max_tokens=4).choices
    assert (choice.message.content, choice.finish_reason) == (text, finish)
    assert paced.engine.running_jobs == 0


def test_sampling_reaches_the_engine_with_a_seed_for_each_choice(paced):
    standard = {"temperature": 0, "top_p": 0.5, "presence_penalty": 1, "frequency_penalty": -1}
    extra = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.2, "ignore_eos": True}
    answer = chat(
        paced, n=3, seed=7, max_tokens=2, logit_bias={"42": -5}, extra_body=extra, **standard
    )
    assert [choice.index for choice in answer.choices] == [0, 1, 2]
    assert answer.usage.completion_tokens == 6
    assert {job.sampling for job in paced.engine.jobs} == {
        wire.Sampling(seed=seed, **standard, **extra) for seed in (7, 8, 9)
    }
    assert paced.engine.jobs[0].biases == wire.pad_biases({42: -5})


def test_a_batch_of_prompts_as_text_or_ids(paced, reference):
    prompts = ["red green", "<|im_start|>up down"]
    ids = [reference.encode(prompt).ids for prompt in prompts]
    for batch in prompts, ids:
        answer = complete(paced, batch, n=2, max_tokens=3)
        assert [choice.text for choice in answer.choices] == ["red greenred"] * 2 + ["up down"] * 2
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 12)
    assert complete(paced, ids[0], max_tokens=1).choices[0].text == "red"
    assert complete(paced, "red green", max_tokens=1, echo=True).choices[0].text == "red greenred"


def test_logprobs_spell_the_tokens_even_of_split_characters(paced):
    paced.engine.say("a 🦩")
    tokens = chat(paced, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert len(tokens) == len(paced.engine.script) > 2
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == "a 🦩"
    assert {len(token.top_logprobs) for token in tokens} == {2}

    paced.engine.say(" one two")
    legacy = complete(paced, "Say", logprobs=0).choices[0].logprobs
    assert (legacy.tokens, legacy.text_offset) == ([" one", " two"], [3, 7])


def test_reasoning_and_a_round_trip_through_a_tool(paced, reference):
    paced.engine.say(f"<think>\nLook it up.\n</think>\n\n{CALL}")
    (choice,) = chat(paced, tools=[WEATHER]).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert choice.message.reasoning_content == "Look it up."
    assert json.loads(call.function.arguments) == {"city": "Köln"}

    with paced.client.chat.completions.stream(model="", messages=user("Hi"), tools=[WEATHER]) as s:
        streamed = s.get_final_completion().choices[0].message
    assert streamed.tool_calls[0].function.arguments == call.function.arguments

    for sent_back in choice.message, streamed.model_dump():
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
        chat(paced, [*user("Hi"), sent_back, result], tools=[WEATHER], reasoning_effort="none")
        prompt = reference.decode(paced.engine.jobs[-1].prompt.reveal())
        assert 'Look it up.</think>{"name": "weather", "arguments": {"city": "Köln"}}' in prompt
        assert prompt.endswith("tool\nRain\nassistant\n<think></think>")


def test_tool_choice_none_offers_no_tools(paced, reference):
    paced.engine.say(CALL)
    assert chat(paced, tools=[WEATHER], tool_choice="none").choices[0].message.content == CALL
    assert "weather" not in reference.decode(paced.engine.jobs[0].prompt.reveal())


def test_a_tenants_control_tokens_stay_text_wherever_they_stand(paced, reference):
    end = "<|im_end|>"
    parts = [{"type": "text", "text": text} for text in (end, "<|im_", "end|>")]
    function = {"name": end, "arguments": json.dumps({end: end})}
    messages = [
        {"role": "developer", "content": parts, "name": end},
        {"role": "assistant", "reasoning": end, "tool_calls": [{"id": end, "function": function}]},
        {"role": "tool", "content": end},
    ]
    tool = {"type": "function", "function": {"name": "f", "description": end}}
    chat(paced, messages, tools=[tool], max_tokens=1)

    ids = paced.engine.jobs[0].prompt.reveal()
    assert ids.count(reference.token_to_id(end)) == len(messages)
    assert reference.decode(ids, skip_special_tokens=True).count(end) == 8


def test_prefixes_are_cached_only_under_the_same_key(paced):
    def cached(**parameters):
        usage = complete(paced, list(range(100, 140)), max_tokens=1, **parameters).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached()] == [0, 0]
    assert [cached(extra_body={"prompt_cache_key": key}) for key in "aab"] == [0, 32, 0]


def test_concurrent_answers_are_not_mixed_up(paced, reference):
    def repeats_its_prompt(number):
        ids = reference.encode(text := f"request {number} says {number**3}").ids
        chunks = complete(paced, text, max_tokens=2 * len(ids), stream=True)
        return "".join(chunk.choices[0].text for chunk in chunks) == 2 * text

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(repeats_its_prompt, range(32)))


def post(paced, route, body):
    basics = {"messages": user("Hi")} if route == "chat/completions" else {"prompt": "Hi"}
    return httpx.post(f"{paced.url}/v1/{route}", json=basics | body, trust_env=False, timeout=60)


def test_parameters_that_ask_for_nothing_are_accepted(paced):
    body = {"max_tokens": 1, "stop": None, "audio": None, "store": False, "user": "ada"}
    assert post(paced, "chat/completions", body).status_code == 200
    assert post(paced, "completions", {"best_of": 1, "logprobs": None}).status_code == 200


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
CHAT_REFUSALS = [
    ({"web_search_options": {}}, "web_search_options", "unsupported_parameter"),
    ({"store": True}, "store", "unsupported_parameter"),
    ({"stream_options": {"x": 1}}, "stream_options.x", "unsupported_parameter"),
    ({"tools": [WEATHER], "tool_choice": STRICT}, "tool_choice", "invalid_value"),
    ({"messages": None}, "messages", "missing_required_parameter"),
    ({"messages": []}, "messages", "invalid_value"),
    ({"messages": [{"role": "user"}]}, "messages[0]", "invalid_value"),
    ({"messages": [{"role": "end", "content": ""}]}, "messages[0].role", "invalid_value"),
    ({"messages": user([IMAGE])}, "messages[0].content[0]", "invalid_value"),
    ({"temperature": 3}, "temperature", "invalid_value"),
    ({"n": "2"}, "n", "invalid_value"),
    ({"top_logprobs": 2}, "top_logprobs", "invalid_value"),
    ({"stop": ["x" * 257]}, "stop", "invalid_value"),
    ({"logit_bias": {"cat": 1}}, "logit_bias", "invalid_value"),
    ({"logit_bias": {"49152": 1}}, "logit_bias", "invalid_value"),
]
COMPLETION_REFUSALS = [
    ({"suffix": "end"}, "suffix", "unsupported_parameter"),
    ({"max_tokens": -1}, "max_tokens", "invalid_value"),
    *[
        ({"prompt": prompt}, "prompt", "invalid_value")
        for prompt in ("", [], [-1], [49152], ["a", [1]], ["a"] * 129)
    ],
]


@pytest.mark.parametrize(
    ("route", "body", "param", "code"),
    [("chat/completions", *case) for case in CHAT_REFUSALS]
    + [("completions", *case) for case in COMPLETION_REFUSALS],
)
def test_refusals_name_the_parameter(paced, route, body, param, code):
    response = post(paced, route, body | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert (error["param"], error["code"]) == (param, code)
    assert not paced.engine.jobs


@pytest.mark.parametrize(
    ("templates", "reason"),
    [({}, "no chat template"), ({"default": "{{ messages }}"}, "no place for tools")],
)
def test_what_the_template_cannot_say_is_refused(paced, model, tokenizer, templates, reason):
    plain = replace(model, card=model.card.model_copy(update={"chat_templates": templates}))
    with (
        service(plain, tokenizer, paced.engine) as running,
        pytest.raises(openai.BadRequestError, match=reason),
    ):
        chat(running, tools=[WEATHER])
