import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otro_client.conversation import Tool
from otro_client.grammars.answers import grammar_table
from otro_client.replies.controls import Controls
from otro_client.replies.formats import BARE_JSON, CALL_FORMATS, REASONING_FORMATS, respelled
from otro_client.replies.markers import MarkerParser
from otro_client.replies.parser import ReplyFormat
from otro_client.replies.recognition import MARKERS, translated
from otro_client.requests.composer import Composed
from otro_protocol.automaton import END, Automaton
from otro_protocol.wire import ApiError
from tests.grammars.sampling import answers, is_valid
from tests.replies.families import FAMILIES
from tests.replies.replying import LIST, MARKER, NOTE, compose, marked, parse, parse_at_any_split


@pytest.mark.parametrize("are_special", [True, False])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_reply_is_parsed_at_any_split(name, are_special):
    family = FAMILIES[name]
    card = family.card(are_special)
    assert parse_at_any_split(compose(card), marked(family.reply, card)) == family.expected


@pytest.mark.parametrize("name", [n for n, f in FAMILIES.items() if MARKER.search(f.reply)])
def test_the_letters_of_a_special_token_do_not_act(name):
    reply = FAMILIES[name].reply
    assert parse_at_any_split(compose(FAMILIES[name].card()), reply) == ("", reply, [])


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=25)
@given(data=st.data())
def test_the_cuts_make_no_difference_to_a_damaged_reply(name, data):
    card = FAMILIES[name].card(data.draw(st.booleans()))
    reply = marked(FAMILIES[name].reply, card)
    ends = st.integers(0, len(reply))
    spans = data.draw(st.lists(st.tuples(ends | st.just(0), ends | st.none()), max_size=3))
    text = "".join(reply[start:end] for start, end in spans)
    composed = compose(card)
    assert parse(composed, text) == parse(composed, [text])


def test_a_guest_that_drops_markers_gets_no_tools_that_need_them():
    with pytest.raises(ApiError, match="markers") as refusal:
        compose(FAMILIES["Gemma 4"].card(features=()))
    assert refusal.value.status == 501
    granite = FAMILIES["Granite 3"]
    composed = compose(granite.card(features=()))
    assert not composed.request.envelope.mark_controls
    assert parse(composed, granite.reply.removeprefix("<|tool_call|>")) == granite.expected


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"Harmony"}))
def test_a_strict_tool_allows_the_familys_own_reply(name):
    family = FAMILIES[name]
    card = family.card()
    table = compose(card, tools=(replace(NOTE, strict=True), LIST)).request.grammar
    reply = marked(family.reply.removesuffix("On it."), card)
    symbols = [257 if byte == 0xFE else byte for byte in reply.encode(errors="surrogateescape")]
    assert Automaton(table).walk([*symbols, END])


AWKWARD = Tool(
    "awkward",
    parameters={
        "type": "object",
        "properties": {
            "b": {"type": ["string", "null", "integer"], "minLength": 1, "minimum": 7},
            "a": {"type": "array", "items": {"enum": ["x y", 1.5, False]}, "minItems": 1},
            "c": {"properties": {"d": {"type": "string", "maxLength": 2}}, "type": "object"},
            "e": {"type": "string", "pattern": "^[ \\n]?[0-9][ \\n]?$"},
        },
        "required": ["b"],
        "additionalProperties": {"type": "boolean"},
    },
    strict=True,
)


@pytest.mark.parametrize("are_special", [True, False])
@pytest.mark.parametrize("calls", [BARE_JSON, *CALL_FORMATS], ids=lambda calls: calls.name)
def test_whatever_a_grammar_allows_is_read_as_valid_calls(calls, are_special):
    controls = Controls(MARKER.findall(MARKERS) * are_special, MARKERS, are_marked=True)
    reasoning = REASONING_FORMATS[0 if calls.name == "Harmony" else -1]
    tools = {tool.name: tool for tool in (AWKWARD, replace(LIST, strict=True))}
    reply = ReplyFormat(
        controls,
        respelled(reasoning, controls.translate),
        calls=translated(calls, controls),
        tools=tuple(tools.values()),
    )
    composed = Composed(None, lambda: MarkerParser(reply))
    for _, symbols in answers(grammar_table(reply, None, must_call=True), 25):
        pieces = bytes(min(symbol, 255) for symbol in symbols if symbol not in (254, 255))
        text = "\udcfe".join(piece.decode(errors="replace") for piece in pieces.split(b"\xff"))
        _, content, made = parse(composed, [text])
        assert (content, bool(made)) == ("", True), text
        for name, arguments in made:
            assert is_valid(tools[name].parameters, json.dumps(arguments)), text
