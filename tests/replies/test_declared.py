"""A model's own `response_template`, against transformers' parser."""

import pytest
from transformers.utils.chat_parsing import parse_response

from otro_client.conversation import Conversation
from otro_client.templates import variables
from otro_protocol.wire import ApiError
from tests.replies.families import FAMILIES
from tests.replies.replying import LIST, MARKER, NOTE, card_of, compose, marked, parse_at_any_split


def function(name="{name}", arguments="{content}"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


THINK = {"open": "<think>", "close": "</think>"}
CASES = {
    "json": (
        FAMILIES["Hermes"].reply,
        THINK,
        {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
    ),
    "tags": (
        FAMILIES["Qwen3-Coder"].reply,
        THINK,
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[\w-]+)>",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>\w+)>\n(?P<value>.*?)\n</parameter>"
            },
            "transform": function(),
        },
    ),
    "delimited": (
        FAMILIES["Gemma 4"].reply,
        {"open": "<|channel>thought\n", "close": "<channel|>"},
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>[\w-]+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": function(),
        },
    ),
    "python": (
        FAMILIES["LFM"].reply,
        THINK,
        {
            "open": "<|tool_call_start|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
            "repeats": False,
            "transform_each": True,
            "transform": function(arguments="{arguments}"),
        },
    ),
    "lines": (
        "<think>Hm.</think>On it. [CALL] save_note\ncount: 3\nzip: 0150\n",
        THINK,
        {
            "open_pattern": r"\[CALL\] (?P<name>\w+)\n",
            "content": "kv-lines",
            "transform": function(),
        },
    ),
}


def described(name, prompt="<|bos|>"):
    reply, thinking, calls = CASES[name]
    fields = {"thinking": thinking, "tool_calls": {"repeats": True, **calls}, "content": {}}
    spec = {"start_anchor": "<|bos|>", "fields": fields}
    card = card_of("{{ tools }}" + prompt, MARKER.findall(reply), response_template=spec)
    return reply, spec, card


@pytest.mark.parametrize("name", CASES)
def test_a_reply_is_read_as_transformers_reads_it(name):
    reply, spec, card = described(name)
    tools = variables.tools(Conversation((), (NOTE, LIST)))
    message = parse_response(reply, spec, prefix="", tools=tools)
    calls = [(c["function"]["name"], c["function"]["arguments"]) for c in message["tool_calls"]]

    read = parse_at_any_split(compose(card), marked(reply, card))

    assert read == (message.get("thinking", ""), "On it.", calls)


@pytest.mark.parametrize("name", CASES)
def test_the_letters_of_a_special_token_do_not_act(name):
    reply, _, card = described(name)
    assert parse_at_any_split(compose(card), reply) == ("", reply.strip(), [])


def test_the_prompt_may_open_a_region():
    _, _, card = described("json", "<|bos|><think>")
    assert parse_at_any_split(compose(card), marked("Hm.</think>4", card)) == ("Hm.", "4", [])


def test_a_broken_call_stays_content():
    _, _, card = described("json")
    assert parse_at_any_split(compose(card), marked("<tool_call>{", card)) == ("", "{", [])


@pytest.mark.parametrize(
    "spec", [{"version": 2}, {"fields": {"a": {"open_pattern": "("}}, "start_anchor": "a"}]
)
def test_a_template_that_cannot_be_read_is_refused(spec):
    with pytest.raises(ApiError, match="response_template"):
        compose(card_of("{{ tools }}", response_template=spec))
