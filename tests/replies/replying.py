"""Composes chats for made-up cards, and parses replies as a guest would send them."""

import json
import re

from otro_client.conversation import Conversation, Tool, Turn
from otro_client.replies.controls import MARK
from otro_client.requests.composer import Composer
from otro_client.requests.generation import Generation
from otro_protocol.features import Feature
from otro_protocol.wire import ModelCard, Sampling
from tests.data import data_path

# What real tokenizers make special tokens of, and some that only a few do.
MARKER = re.compile(
    r"""<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|</?seed:\w+>"""
    r"|</?(?:tool_call|think|arg_key|arg_value)>|<(?:start|end)_of_turn>|<sep>"
)


def described(kind, **more):
    return {"type": kind, "description": "What it says", **more}


NOTE = Tool(
    "save_note",
    "Saves a note",
    {
        "type": "object",
        "properties": {
            "count": described("integer"),
            "done": described("boolean"),
            "tags": described("array", items={"type": "string"}),
            "text": described("string"),
            "zip": described("string"),
        },
        "required": ["text"],
    },
)
LIST = Tool("list-notes", "Lists them", {"type": "object", "properties": {}})
ARGUMENTS = {
    "count": 3,
    "done": True,
    "tags": ["a", "b c"],
    "text": 'Buy "milk" <now>,\n  {é}\\',
    "zip": "0150",
}
QUESTION = Turn("user", "Tidy my notes.")


def card_of(source, controls=(), features=tuple(Feature), **more):
    return ModelCard(
        name="test",
        context_length=4096,
        chat_templates={"default": source},
        template_tokens={"bos_token": "<|bos|>", "eos_token": "<|eos|>"},
        control_tokens=sorted({*controls, "<|bos|>", "<|eos|>"}),
        sampling=Sampling(),
        features=features,
        **more,
    )


def real_template(name):
    return data_path(f"templates/{name}.jinja").read_text()


def compose(card, tools=(NOTE, LIST), turns=(QUESTION,), **more):
    return Composer(card).chat(Conversation(turns, tools, **more), Generation())


def marked(text, card):
    """As if the model wrote each control token's name as that token."""
    names = "|".join(map(re.escape, sorted(card.control_tokens, key=len, reverse=True)))
    return re.sub(names, lambda name: MARK + name[0], text)


def parse(composed, pieces):
    parser = composed.parser()
    deltas = [*map(parser.feed, pieces), parser.feed("", last=True)]
    calls = [call for delta in deltas for call in delta.calls]
    assert [call.index for call in calls] == list(range(parser.calls))
    return (
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.content for delta in deltas),
        [(call.name, json.loads(call.arguments)) for call in calls],
    )


def parse_at_any_split(composed, text):
    whole = parse(composed, [text])
    assert parse(composed, text) == whole
    for cut in range(len(text)):
        assert parse(composed, [text[:cut], text[cut:]]) == whole, cut
    return whole
