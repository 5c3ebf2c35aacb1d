import pytest

from otro_client.conversation import Tool, Turn
from tests.replies.families import FAMILIES
from tests.replies.replying import QUESTION, card_of, compose, marked, parse_at_any_split

TOOLS = (
    Tool("f", parameters={"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}),
    Tool("g", parameters={"properties": {"v": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}),
)
QWEN, LLAMA = FAMILIES["Hermes"].card(False), FAMILIES["bare JSON"].card()
XML, GEMMA = FAMILIES["Qwen3-Coder"].card(False), FAMILIES["Gemma 4"].card()
HARMONY, PYTHON = FAMILIES["Harmony"].card(), FAMILIES["Llama 4"].card()
THINKING = card_of("{{ tools }}{# </think> #}<think>\n")
F = '{"name": "f", "arguments": {"x": "é"}}'
G = '{"name": "g", "parameters": {}}'
CALL_F, CALL_G = ("f", {"x": "é"}), ("g", {})


def parse(card, text, tools=TOOLS, **more):
    return parse_at_any_split(compose(card, tools, **more), marked(text, card))


@pytest.mark.parametrize(
    ("card", "text", "expected"),
    [
        (QWEN, "<think>\nhm, so\n</think>\n\n4 \n", ("hm, so", "4 \n", [])),
        (QWEN, "<think>\nout of tok", ("out of tok", "", [])),
        (THINKING, "hm</think>4", ("hm", "4", [])),
        (QWEN, f"On it.\n<tool_call>\n{F}\n</tool_call>\n", ("", "On it.", [CALL_F])),
        (LLAMA, f" {G}; {F}", ("", "", [CALL_G, CALL_F])),
        (LLAMA, f"[{F}, {G}]", ("", "", [CALL_F, CALL_G])),
        (HARMONY, " to=functions.g<|channel|>commentary json<|message|>{}", ("", "", [CALL_G])),
        (HARMONY, "<|channel|>final<|message|>Use to=functions.g", ("", "Use to=functions.g", [])),
        (GEMMA, "Yes<|bos|>.", ("", "Yes.", [])),
        # A call in reasoning is a draft, unless the reasoning never ends.
        (
            QWEN,
            f"<think>Say <tool_call>{F}</tool_call>?</think>No.",
            (f"Say <tool_call>{F}</tool_call>?", "No.", []),
        ),
        (QWEN, f"<think>Hm.\n<tool_call>{F}</tool_call>", ("Hm.", "", [CALL_F])),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_reasoning_and_calls(card, text, expected):
    assert parse(card, text) == expected


def in_xml(name, body):
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("card", "text", "calls"),
    [
        (QWEN, f"<tool_call>{F}</tool_call>\n<tool_call>{G}", [CALL_F, CALL_G]),
        (QWEN, f"<tool_call>{F}\n<tool_call>{G}</tool_call>", [CALL_F, CALL_G]),
        (QWEN, '<tool_call>{"arguments": "{\\"n\\": 1}", "name": "f"}', [("f", {"n": 1})]),
        (QWEN, '<tool_call>{"name": "g",}</tool_call>', [CALL_G]),
        (
            QWEN,
            '<tool_call>{"name": "f", "arguments": {"s": "a\n</tool_call> \\d"}}</tool_call>',
            [("f", {"s": "a\n</tool_call> \\d"})],
        ),
        (XML, "<function=g></function>", [CALL_G]),
        (XML, in_xml("f", "<parameter=n>\n1.0\n<parameter=s>\n1\n"), [("f", {"n": 1, "s": "1"})]),
        (XML, in_xml("f", "<parameter=n>many</parameter>"), [("f", {"n": "many"})]),
        (XML, in_xml("g", "<parameter=v>None</parameter>"), [("g", {"v": None})]),
        (XML, in_xml("g", "<parameter=v>12</parameter>"), [("g", {"v": "12"})]),
        (
            GEMMA,
            '<|tool_call>call:f{n:<|"|>2<|"|>,s:two words}',
            [("f", {"n": 2, "s": "two words"})],
        ),
        (
            PYTHON,
            r"[f(s='it\'s \xe9', x=(1, None,)), g()]",
            [("f", {"s": "it's é", "x": [1, None]}), CALL_G],
        ),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_small_slips_are_forgiven(card, text, calls):
    assert parse(card, text) == ("", "", calls)


@pytest.mark.parametrize(
    ("card", "text"),
    [
        (LLAMA, f" <think>a</think><tool_call>{F}</tool_call>"),
        (QWEN, " <thin"),
        (QWEN, "Write <think> first"),
        (QWEN, "a <tool_call>{broken</tool_call> b <tool_"),
        (QWEN, '<tool_call>{"name": "unknown"}</tool_call>'),
        (QWEN, '<tool_call>{"name": ["f"]}'),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"n": 1e999}}'),
        (XML, "<tool_call>\n<function=f>\n<parameter=s>\nhalf a sen"),
        (LLAMA, '{"name": "Ada"}'),
        (LLAMA, F + " is how to call it"),
        (LLAMA, "[" * 300),
        (PYTHON, "[1] says f(x=1)"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_only_looks_like_markup_stays_content(card, text):
    assert parse(card, text) == ("", text, [])


def test_without_parallel_calls_only_the_first_counts():
    assert parse(LLAMA, f"[{F}, {G}]", parallel_calls=False) == ("", "", [CALL_F])


def test_json_may_quote_a_call():
    text = '{"how": "<function=g></function>"}'
    assert parse(XML, text, answer_schema={"type": "object"}) == ("", text, [])


def test_a_continued_turn_keeps_its_spaces_and_its_reasoning():
    card = card_of("{% for m in messages %}{{ m.content }}|{% endfor %}{# </think> #}")
    for begun, expected in ("First", ("", " a</think>b", [])), ("<think>Hm", (" a", "b", [])):
        turns = QUESTION, Turn("assistant", begun)
        assert parse(card, " a</think>b", (), turns=turns, continues=True) == expected


def test_nothing_is_held_longer_than_it_must_be():
    assert compose(QWEN, TOOLS).parser().feed("Hello <").content == "Hello"
    assert compose(LLAMA, TOOLS).parser().feed("Hello").content == "Hello"
    assert compose(QWEN, TOOLS).parser().feed(f"<tool_call>{F}</tool_call>").calls


@pytest.mark.parametrize(("name", "first_id"), [("Kimi", "functions.save_note:0"), ("Mistral", 9)])
def test_ids_have_the_form_that_the_template_needs(name, first_id):
    card = FAMILIES[name].card()
    call = compose(card).parser().feed(marked(FAMILIES[name].reply, card), last=True).calls[0]
    assert first_id in (call.id, call.id.isalnum() and len(call.id))
