"""The embedded engine on a tiny random network, with transformers as the reference."""

import asyncio
import json
from contextlib import closing
from dataclasses import replace
from typing import Literal

import openai
import pydantic
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from otro import SecretIds
from otro_client.grammars.answers import GrammarError
from otro_client.grammars.errors import TooLargeError
from otro_protocol.wire import ApiError, Sampling
from otro_service.engines import Job
from otro_service.engines.embedded import PREFILL_TOKENS_A_STEP, EmbeddedEngine
from otro_service.engines.sampler import Sampler
from tests.service.servers import service, user, wait_until

PROMPT = list(range(1000, 1010 + PREFILL_TOKENS_A_STEP["cpu"]))
OPT_IN = {"unsafe_structured_output": True}


@pytest.fixture(scope="module")
def network(model):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=model.vocab_size, num_hidden_layers=2, initializer_range=0.5, **shape
    )
    return LlamaForCausalLM(config).eval()


@pytest.fixture(scope="module")
def embedded(network, model, tokenizer, tmp_path_factory):
    network.save_pretrained(folder := tmp_path_factory.mktemp("tiny"))
    (folder / "tokenizer.json").symlink_to(model.folder / "tokenizer.json")
    with (
        closing(EmbeddedEngine(tiny := replace(model, folder=folder))) as engine,
        service(tiny, tokenizer, engine) as running,
    ):
        yield running


def complete(embedded, **parameters):
    return embedded.client.completions.create(model="", prompt=PROMPT, **parameters)


def test_greedy_text_and_logprobs_equal_transformers(embedded, network, reference):
    ids = network.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False)
    logprobs = network(ids).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1).max(-1).values

    (choice,) = complete(embedded, temperature=0, max_tokens=8, logprobs=3).choices
    assert choice.text == reference.decode(ids[0, len(PROMPT) :].tolist())
    assert choice.logprobs.token_logprobs == pytest.approx(logprobs.tolist(), abs=1e-3)
    assert {len(top) for top in choice.logprobs.top_logprobs} == {3}


def test_a_token_that_the_network_lacks_is_refused(embedded, model):
    job = Job(SecretIds.seal([5, model.vocab_size]), 1, b"salt")
    with pytest.raises(ApiError, match="this model lacks"):
        asyncio.run(anext(embedded.engine.generate(job)))
    assert embedded.engine.alive


def test_a_seed_repeats_the_answers_and_choices_differ(embedded):
    first, again, other = (
        [choice.text for choice in complete(embedded, seed=seed, n=2, max_tokens=4).choices]
        for seed in (1, 1, -1)
    )
    assert first == again != other
    assert first[0] != first[1]


def test_without_a_seed_no_answer_or_choice_comes_again(embedded):
    def choices():
        torch.manual_seed(0)
        answer = complete(embedded, temperature=2, n=2, max_tokens=8)
        return [choice.text for choice in answer.choices]

    assert len({*choices(), *choices()}) == 4


@pytest.mark.parametrize(("ignore_eos", "expected"), [(False, ("stop", 1)), (True, ("length", 3))])
def test_the_end_token(embedded, ignore_eos, expected):
    extra = {"ignore_eos": ignore_eos}
    answer = complete(embedded, logit_bias={"2": 100}, max_tokens=3, extra_body=extra)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == expected


def test_a_disconnect_frees_the_job(embedded):
    with complete(embedded, max_tokens=7000, stream=True, temperature=0) as chunks:
        next(chunks)
        assert embedded.engine.running_jobs == 1
    wait_until(lambda: embedded.engine.running_jobs == 0, 5)


class Colour(pydantic.BaseModel):
    name: Literal["red", "green"]


class Paint(pydantic.BaseModel):
    colour: Colour
    dry: bool


def test_a_json_schema_is_followed(embedded):
    answer = embedded.client.chat.completions.parse(
        model="", messages=user("Hi"), response_format=Paint, seed=0, reasoning_effort="none"
    )
    assert isinstance(answer.choices[0].message.parsed, Paint)


@pytest.mark.parametrize(
    ("choice", "parallel"),
    [
        ("required", True),
        ("required", False),
        ({"type": "function", "function": {"name": "Paint"}}, True),
    ],
)
@pytest.mark.parametrize("is_safe", [True, False])
def test_a_forced_tool_is_called(embedded, choice, parallel, is_safe, monkeypatch):
    def refuse(*_):
        raise GrammarError(TooLargeError("is too large"), "a tool", "tools")

    if extra := {} if is_safe else OPT_IN:
        monkeypatch.setattr("otro_client.requests.composer.grammar_table", refuse)
    tools = [openai.pydantic_function_tool(Colour), openai.pydantic_function_tool(Paint)]
    (answer,) = embedded.client.chat.completions.create(
        model="",
        messages=user("Hi"),
        tools=tools,
        tool_choice=choice,
        parallel_tool_calls=parallel,
        seed=0,
        reasoning_effort="none",
        extra_body=extra,
    ).choices
    assert answer.finish_reason == "tool_calls"
    for call in answer.message.tool_calls:
        allowed = {"Paint": Paint} | ({"Colour": Colour} if choice == "required" else {})
        allowed[call.function.name].model_validate(json.loads(call.function.arguments))


def test_the_unsafe_grammar_takes_what_an_automaton_cannot_and_only_when_asked(embedded):
    schema = {"type": "array", "items": {"const": 1}, "maxItems": 1, "minItems": 1}
    for _ in range(40):
        schema = {"type": "array", "items": schema, "maxItems": 1, "minItems": 1}
    asked = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    with pytest.raises(openai.BadRequestError, match=r"nested more than.*unsafe_structured_output"):
        complete(embedded, extra_body=asked)
    (choice,) = complete(embedded, extra_body=OPT_IN | asked, max_tokens=40, seed=0).choices
    assert ("[" * 41 + "1" + "]" * 41).startswith("".join(choice.text.split()) or "?")


def test_a_bad_schema_is_refused_without_being_quoted(embedded):
    response_format = {"type": "json_schema", "json_schema": {"schema": {"$ref": "canary"}}}
    with pytest.raises(openai.BadRequestError, match="cannot follow this JSON schema") as refusal:
        complete(embedded, extra_body=OPT_IN | {"response_format": response_format})
    assert "canary" not in str(refusal.value)


def draws(count, **sampling):
    job = Job(None, count, b"", Sampling(**{"seed": 0} | sampling))
    sampler = Sampler(job, torch.tensor([0]), 4)
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    return [int(sampler.choose(logits)) for _ in range(count)]


@pytest.mark.parametrize(
    ("sampling", "possible"),
    [
        ({}, {0, 1, 2, 3}),
        ({"temperature": 0.01}, {0}),
        ({"top_k": 2}, {0, 1}),
        ({"top_p": 0.75}, {0, 1, 2}),
        ({"top_k": 3, "top_p": 0.75}, {0, 1}),
        ({"min_p": 0.6}, {0, 1}),
    ],
)
def test_truncation(sampling, possible):
    assert set(draws(100, **sampling)) == possible


def test_unseeded_draws_follow_the_weights(monkeypatch):
    """The OS gives evenly spaced numbers here, and then its two extremes."""
    numbers = iter([*((2 * n + 1) * 2**53 // 180 for n in range(90)), 0, 2**64 - 1])
    monkeypatch.setattr("secrets.token_bytes", lambda size: next(numbers).to_bytes(size, "little"))
    assert draws(92, seed=None, top_k=3) == [0] * 40 + [1] * 30 + [2] * 20 + [0, 2]


def test_penalties():
    assert draws(4, temperature=0, presence_penalty=0.5) == [0, 1, 0, 0]
    assert draws(4, temperature=0, frequency_penalty=0.5) == [0, 1, 0, 2]
    assert draws(4, temperature=0, repetition_penalty=2) == [1, 2, 0, 0]
