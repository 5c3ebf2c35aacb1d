import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otro_client.replies.parser import ReplyFormat, ReplyParser

TOOLS = frozenset(["f", "g"])
QWEN = ReplyFormat(can_think=True, tools=TOOLS, tagged_calls=True)
LLAMA = ReplyFormat(tools=TOOLS)
THINKING = ReplyFormat(can_think=True, starts_thinking=True)
F = '{"name": "f", "arguments": {"x": "é"}}'
G = '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", {"x": "é"}), ("g", {})


def parse(reply_format, pieces):
    parser = ReplyParser(reply_format)
    deltas = [*map(parser.feed, pieces), parser.feed("", last=True)]
    calls = [call for delta in deltas for call in delta.calls]
    assert [call.index for call in calls] == list(range(len(calls)))
    return (
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.content for delta in deltas),
        [(c.name, json.loads(c.arguments)) for c in calls],
    )


@pytest.mark.parametrize(
    ("reply_format", "text", "expected"),
    [
        (QWEN, "<think>\nhm, so\n</think>\n\n4 \n", ("hm, so", "4 \n", [])),
        (QWEN, "<think>\nout of tok", ("out of tok", "", [])),
        (THINKING, "hm</think>4", ("hm", "4", [])),
        (QWEN, f"On it.\n<tool_call>\n{F}\n</tool_call>\n", ("", "On it.", [CALL_F])),
        (QWEN, f"<tool_call>{F}</tool_call>\n<tool_call>{G}", ("", "", [CALL_F, CALL_G])),
        (LLAMA, f" {G}; {F}", ("", "", [CALL_G, CALL_F])),
        (LLAMA, f"[{F}, {G}]", ("", "", [CALL_F, CALL_G])),
        (ReplyFormat(tools=TOOLS, parallel_calls=False), f"[{F}, {G}]", ("", "", [CALL_F])),
    ],
)
def test_reasoning_and_calls(reply_format, text, expected):
    assert parse(reply_format, [text]) == parse(reply_format, text) == expected


@pytest.mark.parametrize(
    ("reply_format", "text"),
    [
        (ReplyFormat(), f" <think>a</think><tool_call>{F}</tool_call>"),
        (QWEN, " <thin"),
        (QWEN, "Write <think> first"),
        (QWEN, "a <tool_call>{broken</tool_call> b <tool_"),
        (QWEN, '<tool_call>{"name": "unknown"}</tool_call>'),
        (QWEN, '<tool_call>{"name": ["f"]}'),
        (LLAMA, '{"name": "Ada"}'),
        (LLAMA, F + " is how to call it"),
        (LLAMA, "[" * 5000),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_only_looks_like_markup_stays_content(reply_format, text):
    assert parse(reply_format, [text]) == parse(reply_format, text) == ("", text, [])


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<", "</t", F, G, " ", "\n", "a"]


@given(st.sampled_from([QWEN, LLAMA, THINKING]), st.lists(st.sampled_from(PIECES), max_size=12))
def test_the_cuts_make_no_difference(reply_format, pieces):
    text = "".join(pieces)
    assert parse(reply_format, pieces) == parse(reply_format, text) == parse(reply_format, [text])


def test_content_is_not_held_until_the_end():
    assert ReplyParser(QWEN).feed("Hello <").content == "Hello"
    assert ReplyParser(LLAMA).feed("Hello").content == "Hello"
